"""Running conformance cases in a child process, for the probe, `attnmux check` and `attnmux doctor`.

This is the parent's side. The child's side is `attnmux.testing.runner.run_in_child`, which is named here only
by an import string, since `testing` imports torch and is built on selection.
"""

import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from attnmux.backends.gpu_registry import OFFLINE
from attnmux.backends.registry import Entry
from attnmux.errors import AttnmuxError, describe
from attnmux.isolation.causes import is_unreachable
from attnmux.isolation.fingerprint import Fingerprint, locate, origin_of
from attnmux.options import probe_timeout
from attnmux.selection.loading import LOAD_FAILURE
from attnmux.specs import Spec

MIXED = "mixed"
_NO_VERDICT = "could not be probed: "
UNREACHABLE = f"{_NO_VERDICT}a child process cannot use the device: "
"""The failure of a case that could not run begins like this. It says nothing about the backend."""
_IN_CHILD = "attnmux.testing.runner:run_in_child"


@dataclass(frozen=True)
class ConformanceCase:
    """One comparison of a backend with the reference, on the random batches of `testing.scenarios`.

    Attributes:
        stage: What the backend serves in this case: "prefill", "decode", or MIXED for both in one plan.
        key_ranges: Whether the backend declares this feature, so that it is tested too.
        thorough: Whether to add the slower batches, which the conformance suite runs and a probe does not.
        on_device: Whether the backend declares this feature.
        large_batch: A number of decoding sequences at which the backend takes another path, or 0.
        long: Whether to add the batches of thousands of tokens, which a probe runs. `thorough` implies it.
        long_prompt: The length of a prompt at which the backend takes another path, or 0.
        strict: As in the backend's `Entry`.
        trees: Whether the backend declares this feature.
        shared_keys, checkpoints: The same.
        share_prefixes: Whether to add batches with that option of `build`, if the backend can serve them.
        max_decode_len: As in the backend's `Limits`.
    """

    spec: Spec
    layout: str
    page_size: int
    stage: str
    key_ranges: bool
    thorough: bool = False
    on_device: bool = False
    large_batch: int = 0
    long: bool = False
    long_prompt: int = 0
    strict: bool = False
    trees: bool = False
    shared_keys: bool = False
    checkpoints: bool = False
    share_prefixes: bool = False
    max_decode_len: int = 1

    @classmethod
    def for_backend(
        cls, entry: Entry, spec: Spec, layout: str, page_size: int, stage: str, share_prefixes: bool = False
    ) -> Self:
        """The case that a probe runs, given what the backend declares.

        Sharing through key ranges is more than a plugin has declared, so it is tried only where it is wanted.
        """
        features = entry.limits.features
        return cls(
            spec,
            layout,
            page_size,
            stage,
            "key_ranges" in features,
            on_device="on_device" in features,
            large_batch=entry.large_batch,
            long=True,
            long_prompt=entry.long_prompt,
            strict=entry.strict,
            trees="trees" in features,
            shared_keys="shared_keys" in features,
            checkpoints="checkpoints" in features,
            share_prefixes=share_prefixes or entry.strict or "shared_keys" in features,
            max_decode_len=entry.limits.max_decode_len,
        )

    @property
    def stage_in_words(self) -> str:
        return "a batch of both phases" if self.stage == MIXED else self.stage

    def failed(self, cause: str) -> str:
        return f"failed in {self.stage_in_words}: {cause}"


class Outcome(NamedTuple):
    """The result of one case.

    Attributes:
        failure: What went wrong, or None for a pass.
        lasting: Whether the result holds for as long as the code's files stay the same, so that it may be
            remembered. It is false for a time-out, a lack of memory, a busy device and the like.
        detail: The backend's `detail`.
    """

    failure: str | None
    lasting: bool = True
    detail: str = ""


class CannotProbe(AttnmuxError):
    """The backend cannot be run in a child process, which is not its fault. The text says why."""


def stages_for(phases: Sequence[str]) -> list[str]:
    """The stages in which to test a backend that serves these phases."""
    return [*phases, MIXED] if len(set(phases)) > 1 else list(phases)


def run_cases(
    target: str,
    device: str,
    cases: Sequence[ConformanceCase],
    fingerprint: Fingerprint | None = None,
    begin_step: Callable[[str], None] = lambda _: None,
) -> Generator[Outcome, None, None]:
    """Yields an outcome for each case. A crash or a hang fails one case, and a new child runs the rest.

    The code that the children load is added to `fingerprint`, and `begin_step` is told what they are doing.
    Raises CannotProbe.
    """
    from attnmux.isolation.process import Child, ChildFailed, interpreter

    if missing := missing_package(target):
        yield from [Outcome(missing)] * len(cases)
        return
    if not interpreter():
        raise CannotProbe("this program has no Python interpreter to start")
    module, _, attribute = target.partition(":")
    pickled, seconds, done, is_from_files = pickle_if_unimportable(target), probe_timeout(), 0, True
    while remaining := cases[done:]:
        child = Child(_IN_CHILD, (pickled or target, device, remaining), module, seconds, OFFLINE)
        child.fingerprint = fingerprint or child.fingerprint
        # If the child ends now, this many cases fail, with a message that starts with this prefix.
        affected, prefix = len(remaining), _NO_VERDICT
        try:
            begin_step("starting a child process")
            with child:
                begin_step("importing the backend")
                prefix = LOAD_FAILURE
                match child.receive():
                    case ["unimportable", why, _] if pickled is not None:
                        raise CannotProbe(
                            f"a child process cannot import {module}, and unpickling gave {why}"
                        )
                    case ["absent" | "unimportable", _, _] if hasattr(sys.modules.get(module), attribute):
                        # This process has the backend nonetheless, so it was made in a way no file shows.
                        pickled, is_from_files = _pickle_by_value(target), False
                        continue
                    case ["absent", _, _]:
                        raise CannotProbe(f"only this process's import hooks can find {module}")
                    case ["unimportable", why, lasting]:
                        raise ChildFailed(why, lasting)
                for case in remaining:
                    affected, prefix = 1, case.failed("it ")
                    while isinstance(message := child.receive(), str):
                        begin_step(f"{case.stage_in_words}, {message}")
                    failure, lasting, detail, needs_new_child = message
                    if failure and failure.startswith(UNREACHABLE):
                        yield from [Outcome(failure, lasting=False)] * (len(cases) - done)
                        return
                    done += 1
                    yield Outcome(failure, lasting and is_from_files, detail)
                    if needs_new_child:
                        break
        except ChildFailed as ended:
            if is_unreachable(str(ended)):  # Another child would fare no better.
                affected, prefix = len(cases) - done, UNREACHABLE
            done += affected
            yield from [Outcome(f"{prefix}{ended}", ended.lasting and is_from_files)] * affected


def missing_package(target: str) -> str | None:
    """The failure of a backend whose package is not there at all. It takes no child to find that."""
    module = target.partition(":")[0]
    if module in sys.modules or locate(module) is not None:
        return None
    return f"{LOAD_FAILURE}ModuleNotFoundError: No module named {module.partition('.')[0]!r}"


def pickle_if_unimportable(target: str) -> bytes | None:
    """The pickled code of a backend that a child cannot import, such as one in a script or a notebook."""
    name = target.partition(":")[0]
    return None if name not in sys.modules or _is_importable(name) else _pickle_by_value(target)


def _is_importable(name: str) -> bool:
    """Whether a child would get the same module as this process has, simply by importing it."""
    spec, top = (getattr(sys.modules.get(x), "__spec__", None) for x in (name, name.partition(".")[0]))
    # Importing a module that is still running would run the caller's program again.
    if name == "__main__" or spec is None or getattr(spec, "_initializing", False):
        return False
    return bool(spec.has_location) and origin_of(top) == locate(name)


def _pickle_by_value(target: str) -> bytes:
    """Pickles the backend's code itself, where an ordinary pickle would hold only its name."""
    import cloudpickle

    name, _, attribute = target.partition(":")
    module = sys.modules[name]
    was_registered = module.__name__ in cloudpickle.list_registry_pickle_by_value()
    try:
        cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps(getattr(module, attribute)))
    except Exception as error:  # Any object's own code may run here.
        why = describe(error)
        raise CannotProbe(f"a child process cannot import {name}, and pickling gave {why}") from error
    finally:
        if not was_registered and module.__name__ in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(module)
