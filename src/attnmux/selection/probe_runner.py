"""Comparing a backend with the reference in a child process: what the probe, `check` and `doctor` share."""

import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from attnmux.errors import AttnmuxError, describe
from attnmux.isolation.fingerprint import Sources, locate, origin_of
from attnmux.options import probe_timeout
from attnmux.selection.loading import LOAD_FAILURE
from attnmux.specs import Spec

MIXED = "mixed"  # The stage in which one backend gets both phases in one plan.


@dataclass(frozen=True)
class ConformanceCase:
    spec: Spec
    layout: str
    page_size: int
    stage: str  # A phase, or MIXED.
    key_ranges: bool  # Whether the backend declares them.
    thorough: bool = False  # The conformance suite's, with more than a probe needs.
    on_device: bool = False  # Whether the backend declares it.
    crowd: int = 0  # As the backend's entry has it.

    def failed(self, cause: str) -> str:
        return f"failed in {'a batch of both phases' if self.stage == MIXED else self.stage}: {cause}"


class Outcome(NamedTuple):
    failure: str | None
    lasting: bool = True  # False for a time-out, a lack of memory and the like.
    detail: str = ""  # The backend's own.


class OutOfReach(AttnmuxError):
    """No child can get at the backend's code. The text says why."""


def stages_for(phases: Sequence[str]) -> list[str]:
    return [*phases, MIXED] if len(set(phases)) > 1 else list(phases)


def by_value(target: str) -> bytes | None:
    """The pickled code of a backend that a child cannot import, such as one in a script or a notebook."""
    name = target.partition(":")[0]
    return None if name not in sys.modules or _is_importable(name) else _pickled(target)


def _pickled(target: str) -> bytes:
    import cloudpickle

    name, _, attribute = target.partition(":")
    module = sys.modules[name]
    is_new = module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    try:
        cloudpickle.register_pickle_by_value(module)
        pickled: bytes = cloudpickle.dumps(getattr(module, attribute))
    except Exception as error:  # Any object's own code may run here.
        raise OutOfReach(
            f"a child process cannot import {name}, and pickling gave {describe(error)}"
        ) from error
    finally:
        if is_new and module.__name__ in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(module)
    return pickled


def _is_importable(name: str) -> bool:
    spec, top = (getattr(sys.modules.get(x), "__spec__", None) for x in (name, name.partition(".")[0]))
    # Importing a module that is still running would run the caller's program again.
    if name == "__main__" or spec is None or getattr(spec, "_initializing", False):
        return False
    return bool(spec.has_location) and origin_of(top) == locate(name)


def absence(target: str) -> str | None:
    """The failure of a backend whose package is not there at all, which takes no child to find."""
    module = target.partition(":")[0]
    if module in sys.modules or locate(module) is not None:
        return None
    return f"{LOAD_FAILURE}ModuleNotFoundError: No module named {module.partition('.')[0]!r}"


def run_cases(
    target: str, device: str, trials: Sequence[ConformanceCase], sources: Sources | None = None
) -> Generator[Outcome, None, None]:
    """An outcome for each trial. A crash or a hang costs one trial, and a new child does the rest.

    The files that the children load are added to `sources`.
    """
    from attnmux.isolation.process import Child, Ended, interpreter

    if missing := absence(target):
        yield from [Outcome(missing)] * len(trials)
        return
    if not interpreter():
        raise OutOfReach("this program has no Python interpreter to start")
    module, _, attribute = target.partition(":")
    pickled, seconds, done, from_files = by_value(target), probe_timeout(), 0, True
    while done < len(trials):
        child = Child(
            "attnmux.testing.runner:examine", (pickled or target, device, trials[done:]), module, seconds
        )
        child.sources = sources or child.sources
        prefix, affected = "could not be probed: ", len(trials) - done
        try:
            with child:
                prefix = LOAD_FAILURE
                match child.receive():
                    case ["unimportable", cause, _] if pickled is not None:
                        raise OutOfReach(
                            f"a child process cannot import {module}, and unpickling gave {cause}"
                        )
                    case ["absent" | "unimportable", _, _] if hasattr(sys.modules.get(module), attribute):
                        # This process has it nonetheless, so it was made in a way that no file shows.
                        pickled, from_files = _pickled(target), False
                        continue
                    case ["absent", _, _]:
                        raise OutOfReach(f"only this process's import hooks can find {module}")
                    case ["unimportable", cause, lasting]:
                        raise Ended(cause, lasting)
                for trial in trials[done:]:
                    prefix, affected = trial.failed("it "), 1
                    failure, lasting, detail, is_spent = child.receive()
                    done += 1
                    yield Outcome(failure, lasting and from_files, detail)
                    if is_spent:
                        break
        except Ended as ended:
            done += affected
            yield from [Outcome(f"{prefix}{ended}", ended.lasting and from_files)] * affected
