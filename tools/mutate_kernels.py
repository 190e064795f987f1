"""`make mutation-check`: breaks each loop and branch of the Triton kernels, and requires the probe to fail.

    python tools/mutate_kernels.py [--gpu sm90] [--journal FILE] [part of a mutant's name]

With each GPU's tiles, every mutant gets one of these verdicts:

    caught        the probe fails, even with the tolerance of bfloat16
    missed        the probe passes, yet some result changes by more than rounding; this fails the check
    rounding      bits change, but the results stay within the far tighter tolerance of float16
    out of bounds it reads or writes beside its tensors, yet no bit changes even if garbage lies there
    harmless      it changes the kernel's path, but no bit of any output, LSE or cache
    not reached   it changes no kernel's path, like a branch that is made to do what it does anyway

The last four hold for the probe's batches, and for random ones that are no part of the probe. They are
listed, since no test can prove them for all inputs. A run that is interrupted resumes from its journal.
The check also fails if a kernel without a mutant leaves its tensors, or if two of its programs race.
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

VERDICTS = "caught", "missed", "rounding", "out of bounds", "harmless", "not reached"
CAUGHT, MISSED, ROUNDING, OUT_OF_BOUNDS, HARMLESS, NOT_REACHED = VERDICTS
GENERATIONS = sorted(GPUS.keys() - {"interpreter"}, key=lambda name: (name != "sm90", name))
_STEPS_BETWEEN_LINES = 20
Verdicts = dict[Mutant, tuple[str, str]]
"""Each mutant's verdict, with the step that decided it."""


def judge(
    generations: list[str], part: str, subjects: list[Subject], journal: Path | None = None
) -> Iterator[Verdicts]:
    """Gives, for each GPU, the verdicts of the mutants that have `part` in their names.

    The first GPU runs every step. The others run a long one only for the mutants that it reached there, if
    those are known to change a result.
    """
    steps, first = steps_of(subjects), GPUS[generations[0]]
    with interpreting(), instrumented(KERNELS) as switches:
        runner, harmful = Runner(switches, journal), set[int]()
        chosen = [i for i, mutant in enumerate(switches.mutants) if part in str(mutant)]
        for gpu in map(GPUS.__getitem__, generations):
            verdicts = dict.fromkeys(chosen, (NOT_REACHED, ""))
            for number, step in enumerate(steps, 1):
                if number % _STEPS_BETWEEN_LINES == 0:
                    caught = sum(verdict == CAUGHT for verdict, _ in verdicts.values())
                    print(
                        f"{gpu.generation}: step {number} of {len(steps)}, {caught} caught", file=sys.stderr
                    )
                settled = (CAUGHT, MISSED) if step.is_witness else (CAUGHT,)
                left = {i: verdict for i, (verdict, _) in verdicts.items() if verdict not in settled}
                if left and step.is_long and gpu is not first:
                    wanted = {i for i in left if i in harmful or left[i] == MISSED}
                    left = left if wanted and wanted.intersection(runner.run(first, step).reached) else {}
                verdicts |= _try(runner, gpu, step, left) if left else {}
            harmful |= {i for i, (verdict, _) in verdicts.items() if verdict in (CAUGHT, MISSED)}
            yield {switches.mutants[i]: verdict for i, verdict in verdicts.items()}


def _try(runner: Runner, gpu: Gpu, step: Step, so_far: dict[int, str]) -> dict[int, tuple[str, str]]:
    """Gives the verdicts that this step changes, of the mutants in `so_far`."""
    sound = runner.run(gpu, step)
    if fault := sound.failure or " and ".join(sound.faults):
        raise RuntimeError(f"without a mutant, {step} on {gpu.generation} {fault}")
    reached = sorted(so_far.keys() & sound.reached)
    verdicts = {i: (HARMLESS, "") for i in reached if so_far[i] == NOT_REACHED}
    # Those that have been harmless so far will mostly be so again, and share a run.
    together = [i for i in reached if so_far[i] == HARMLESS]
    for group in (together, *([i] for i in reached if i not in together)):
        for i, result in _those_that_show(runner, gpu, step, group):
            if result.failure and not step.is_witness:
                verdicts[i] = CAUGHT, str(step)
            elif not result.failure and result.digest == sound.digest:
                verdicts |= {i: (OUT_OF_BOUNDS, str(step))} if so_far[i] in (HARMLESS, NOT_REACHED) else {}
            elif result.failure or runner.run(gpu, step, [i], tight=True).failure:
                verdicts[i] = MISSED, str(step)
            elif so_far[i] != MISSED:
                verdicts[i] = ROUNDING, str(step)
    return verdicts


def _those_that_show(runner: Runner, gpu: Gpu, step: Step, group: list[int]) -> Iterator[tuple[int, Result]]:
    """The mutants of the group that show in the step's result, each with its result when it is on alone."""
    if not group:
        return
    result = runner.run(gpu, step, group)
    if not (result.failure or result.faults) and result.digest == runner.run(gpu, step).digest:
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

    found: dict[tuple[str, Mutant], list[str]] = collections.defaultdict(list)
    chosen = options.gpu or GENERATIONS
    for generation, verdicts in zip(chosen, judge(chosen, options.part, SUBJECTS, options.journal)):
        if not verdicts:
            parser.error(f"no mutant has {options.part!r} in its name")
        print(f"{generation}: {_counted([verdict for verdict, _ in verdicts.values()])}", flush=True)
        for mutant, (verdict, step) in verdicts.items():
            found[verdict, mutant].append(generation)
            if verdict == MISSED:
                print(f"    {mutant}\n        It changes the results of {step}", flush=True)
    for wanted in (NOT_REACHED, HARMLESS, OUT_OF_BOUNDS, ROUNDING, MISSED):
        for (verdict, mutant), generations in sorted(found.items()):
            where = "" if generations == chosen else f" on {', '.join(generations)}"
            if verdict == wanted:
                print(f"{verdict}{where}: {mutant}")
    print(f"In all, {_counted([key[0] for key, generations in found.items() for _ in generations])}")
    sys.exit(any(verdict == MISSED for verdict, _ in found))


if __name__ == "__main__":
    main()
