"""`make vendor-check`: runs the conformance suite on fla's own kernels, in Triton's interpreter.

    python tools/fla_interpreted.py FOLDER

Unlike the other libraries' sources in FOLDER, these are imported and run.
"""

import importlib
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
import vendor_sources

from attnmux.backends import registry
from attnmux.selection.probe_runner import ConformanceCase
from attnmux.testing.runner import CaseRunner
from attnmux.testing.suite import cases_for, title_of

NEEDED = vendor_sources.FLA, "einops==0.8.2"


class LoopIndex(int):
    """The interpreter counts a loop in plain integers, and fla converts one as if it were a tensor."""

    def to(self, dtype: object) -> object:
        import triton.language as tl

        return tl.full([], int(self), dtype)


def _for_interpreter(case: ConformanceCase) -> ConformanceCase:
    """The interpreter is too slow for long batches, and its matrix product is wrong in bfloat16."""
    spec = replace(case.spec, dtype="float16") if case.spec.dtype == "bfloat16" else case.spec
    return replace(case, spec=spec, thorough=False)


def _adapt_the_interpreter() -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # There is nothing to time, so each kernel takes its first settings.
    pruned = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, arguments: pruned(self, arguments)[:1]
    Autotuner._bench = lambda *_, **__: [0.0]
    for module in ("chunk_delta_h", "chunk_h"):
        importlib.import_module(f"fla.ops.common.{module}").range = lambda *x: map(LoopIndex, range(*x))
    # The interpreter turns a comparison of scalars into integers when it broadcasts that.
    load = InterpreterBuilder.create_masked_load
    InterpreterBuilder.create_masked_load = lambda self, pointers, mask, *rest: load(
        self, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest
    )


def main(folder: str) -> None:
    sources = Path(folder).resolve()
    sources.mkdir(parents=True, exist_ok=True)
    sys.path[:0] = [str(vendor_sources.download(source, sources, {})) for source in NEEDED]
    os.environ |= {"TRITON_INTERPRET": "1", "FLA_CACHE_RESULTS": "0"}
    _adapt_the_interpreter()

    entry, failures = registry.find("fla", "linear"), 0
    for case in dict.fromkeys(map(_for_interpreter, cases_for(entry, "cuda", "sm90"))):
        runner = CaseRunner(entry.target, torch.device("cpu"), case)
        try:
            runner.run()
            print(f"fla, {title_of(case)}: passed", flush=True)
        except Exception as error:
            failures += 1
            print(f"fla, {title_of(case)}: {runner.failure(error)}", flush=True)
    sys.exit(failures and f"{failures} cases failed on fla's own kernels")


if __name__ == "__main__":
    main(*sys.argv[1:])
