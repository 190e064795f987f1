"""Races another build of the kernels against the installed one, on the workloads of `attnmux bench`.

Each build has a process, and they take turns. ATTNMUX_CPU_ISA applies to both.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median

_SAMPLE_SECONDS = 0.03
_PAUSE_SECONDS = 0.02  # The other process's idle threads spin for a while.


def load_build(path: str | None) -> None:
    os.environ["ATTNMUX_AUTOTUNE"] = "0"
    if path is not None:
        spec = importlib.util.spec_from_file_location("attnmux._native", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


@functools.lru_cache(maxsize=1)
def call_for(workload: object) -> Callable[[], object]:
    import torch

    import attnmux
    from attnmux.bench import cold_cache
    from attnmux.bench.backends import prepare_call
    from attnmux.bench.cost import cost_of
    from attnmux.testing.problems import problem_for

    device, attn = torch.device("cpu"), attnmux.build(workload.spec, backend="cpu", strict=True)
    problem = problem_for(workload.spec, device, workload.scenario)
    copies = cold_cache.copies_for(cost_of(problem), cold_cache.cold_bytes(device) * workload.reads_memory)
    batch = problem.batch(attn.page_size)
    call = cold_cache.rotating([prepare_call(attn, problem, batch).call for _ in range(copies)])
    call()
    return call


def seconds_of(workload: object) -> float:
    call, times = call_for(workload), []
    time.sleep(_PAUSE_SECONDS)
    while sum(times) < _SAMPLE_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def main() -> None:
    from attnmux.bench import workloads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", help="the other build's _native module")
    parser.add_argument("names", nargs="*", help="the beginnings of the workloads' names")
    parser.add_argument("--dtype", action="append", help="the default is bfloat16 and float32")
    parser.add_argument("--kv-dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    args, spawn = parser.parse_intermixed_args(), multiprocessing.get_context("spawn")
    # Otherwise one process may take page faults for each large result, and the other not.
    os.environ["GLIBC_TUNABLES"] = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 34}"
    with (
        ProcessPoolExecutor(1, spawn, load_build, (None,)) as installed,
        ProcessPoolExecutor(1, spawn, load_build, (args.build,)) as other,
    ):
        for dtype in args.dtype or ["bfloat16", "float32"]:
            for workload in workloads.starting_with(args.names, workloads.standard(dtype, args.kv_dtype)):
                for prepared in [side.submit(seconds_of, workload) for side in (installed, other)]:
                    prepared.result()
                ratios = []
                for number in range(args.rounds):
                    order = (installed, other)[:: -1 if number % 2 else 1]
                    times = {side: side.submit(seconds_of, workload).result() for side in order}
                    ratios.append(times[installed] / times[other])
                print(f"{workload.name:18}{dtype:10}{median(ratios):5.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
