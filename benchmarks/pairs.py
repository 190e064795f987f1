"""What the benchmarks of single features share: each case is a pair of calls, timed in interleaved rounds."""

import argparse
from collections.abc import Callable, Mapping

import torch

from attnmux.bench.timer import finished, interleave

Step = Callable[[], object]
Pair = tuple[Step, Step]  # The baseline comes first.


def times_of(pair: Pair, rounds: int) -> list[float]:
    calls, cpu = dict(enumerate(pair)), torch.device("cpu")
    results = finished(interleave(calls, cpu, rounds, 0.03, lambda _, times: list(times))).values()
    if failures := [result.failure for result in results if result.failure]:
        raise SystemExit(failures[0])
    return [result.seconds for result in results]


def main(description: str, cases: Mapping[str, Callable[[torch.dtype], Pair]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=[""], help="the beginnings of the cases' names")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name in (name for name in cases if name.startswith(tuple(args.names))):
        columns = []
        for dtype in (torch.float32, torch.bfloat16):
            baseline, ours = times_of(cases[name](dtype), args.rounds)
            columns.append(
                f"{str(dtype).removeprefix('torch.')} {baseline / ours:5.2f}x {ours * 1e3:8.3f} ms"
            )
        print(f"{name:20}{'    '.join(columns)}", flush=True)
