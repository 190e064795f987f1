"""`make mutation-check`: breaks each loop and branch of the Triton kernels, and requires the probe to fail.

    python tools/mutate_kernels.py [--gpu sm90] [--journal FILE] [part of a mutant's name]

With each GPU's tiles, every mutant gets one of these verdicts:

    caught        the probe fails
    missed        the probe passes, yet a bit of some result changes; this fails the check
    harmless      it changes the kernel's path, but no bit of any output, LSE or cache
    not reached   it changes no kernel's path, like a branch that is made to do what it does anyway

The last two hold for the probe's batches, and for random ones that are no part of the probe. They are listed,
since no test can prove them for all inputs. A run that is interrupted resumes from its journal.
"""

import argparse
import collections
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from interpreted_kernels import KERNELS, interpreting
from mutate_kernels_parts.mutants import Mutant, instrumented
from mutate_kernels_parts.running import Result, Runner
from mutate_kernels_parts.steps import SUBJECTS, Step, Subject, steps_of

from attnmux.backends.triton.gpus import GPUS, Gpu

CAUGHT, MISSED, HARMLESS, NOT_REACHED = VERDICTS = "caught", "missed", "harmless", "not reached"
GENERATIONS = [name for name in GPUS if name != "interpreter"]
Verdicts = dict[Mutant, tuple[str, str]]
"""Each mutant's verdict, with the step that decided it."""


def judge(generation: str, part: str, subjects: list[Subject], journal: Path | None = None) -> Verdicts:
    """Gives the verdicts of the mutants that have `part` in their names."""
    gpu = GPUS[generation]
    with interpreting(), instrumented(KERNELS) as switches:
        runner = Runner(switches, journal)
        verdicts = {i: (NOT_REACHED, "") for i, mutant in enumerate(switches.mutants) if part in str(mutant)}
        for step in steps_of(subjects):
            settled = (CAUGHT, MISSED) if step.is_witness else (CAUGHT,)
            if not (open_ones := {i for i, (verdict, _) in verdicts.items() if verdict not in settled}):
                continue
            sound = runner.run(gpu, step)
            if sound.failure:
                raise RuntimeError(f"without a mutant, {step} on {generation} {sound.failure}")
            reached = sorted(open_ones.intersection(sound.reached))
            # Those that have been harmless so far will mostly be so again, and share a run.
            together = [i for i in reached if verdicts[i][0] == HARMLESS]
            verdicts |= {i: (HARMLESS, "") for i in reached if verdicts[i][0] == NOT_REACHED}
            for group in (together, *([i] for i in reached if i not in together)):
                for i, result in _those_that_show(runner, gpu, step, group):
                    is_caught = result.failure is not None and not step.is_witness
                    verdicts[i] = CAUGHT if is_caught else MISSED, str(step)
        return {switches.mutants[i]: verdict for i, verdict in verdicts.items()}


def _those_that_show(runner: Runner, gpu: Gpu, step: Step, group: list[int]) -> Iterator[tuple[int, Result]]:
    """The mutants of the group that change the step's results, each with its result when it is on alone."""
    if not group:
        return
    result = runner.run(gpu, step, group)
    if result.failure is None and result.digest == runner.run(gpu, step).digest:
        # One mutant may have led the kernel around another.
        yield from _those_that_show(runner, gpu, step, [i for i in group if i not in result.reached])
    elif len(group) == 1:
        yield group[0], result
    else:
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            yield from _those_that_show(runner, gpu, step, half)


def _counted(verdicts: Collection[str]) -> str:
    counts = collections.Counter(verdicts)
    return f"{len(verdicts)} mutants: {', '.join(f'{counts[x]} {x}' for x in VERDICTS)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", default="", help="only mutants with this in their names")
    parser.add_argument("--gpu", action="append", choices=GENERATIONS, help="the default is all")
    parser.add_argument("--journal", type=Path, default=Path(__file__).parents[1] / "build/mutants.jsonl")
    options = parser.parse_args()
    options.journal.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    # This fills new memory with NaN, where a mutant might otherwise find an earlier run's right results.
    torch.use_deterministic_algorithms(True)

    found: dict[tuple[str, Mutant, str], list[str]] = collections.defaultdict(list)
    for generation in options.gpu or GENERATIONS:
        if not (verdicts := judge(generation, options.part, SUBJECTS, options.journal)):
            parser.error(f"no mutant has {options.part!r} in its name")
        print(f"{generation}: {_counted([verdict for verdict, _ in verdicts.values()])}", flush=True)
        for mutant, (verdict, step) in verdicts.items():
            found[verdict, mutant, step * (verdict == MISSED)].append(generation)
    for wanted in (NOT_REACHED, HARMLESS, MISSED):
        for (verdict, mutant, step), generations in sorted(found.items()):
            where = "" if generations == (options.gpu or GENERATIONS) else f" on {', '.join(generations)}"
            if verdict == wanted:
                print(f"{verdict}{where}: {mutant}" + (step and f"\n    It changes the results of {step}"))
    print(f"In all, {_counted([key[0] for key, generations in found.items() for _ in generations])}")
    sys.exit(any(verdict == MISSED for verdict, _, _ in found))


if __name__ == "__main__":
    main()
