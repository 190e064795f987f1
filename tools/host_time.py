"""Measures what the triton backend costs the host, for each family.

    python tools/host_time.py [--counts] [family ...]

It runs on the GPU if there is one. Otherwise Triton's real compiler and launcher run over a driver that
launches nothing, so the times lack the driver's share. A count above its limit is a failure. A time never is.
"""

import argparse
import contextlib
import sys
from unittest import mock

import torch
from host_time_parts.driver import recording_driver
from host_time_parts.measures import LIMITS, Counts, Times, counts_of, times_of
from host_time_parts.models import MODELS


def _row(name: str, *cells: object) -> None:
    print(f"{name:12}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def _empty_like(x: torch.Tensor, dtype: torch.dtype | None = None, **_: object) -> torch.Tensor:
    """On the meta device alone, torch's own is written in Python, and takes as long as a whole layer."""
    return x.new_empty(x.shape, dtype=dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="family", help=", ".join(MODELS))
    parser.add_argument("--counts", action="store_true", help="time nothing")
    options, faults = parser.parse_args(), []
    if unknown := set(options.families) - set(MODELS):
        parser.error(f"unknown family: {', '.join(sorted(unknown))}")
    has_gpu = torch.cuda.is_available()
    # Tensors have to be copied to the meta device, as to a GPU, and waiting for their values is an error.
    device = torch.empty(0, device="cuda" if has_gpu else "meta").device
    with contextlib.ExitStack() as stack:
        if not has_gpu:
            stack.enter_context(recording_driver())
            stack.enter_context(mock.patch.object(torch, "empty_like", _empty_like))
        _row("family", *Counts._fields, *(() if options.counts else Times._fields))
        for name in options.families or MODELS:
            counts = counts_of(MODELS[name], device)
            times = () if options.counts else times_of(MODELS[name], device)
            _row(name, *counts, *(f"{x:.1f} us" for x in times))
            found = zip(Counts._fields, counts, LIMITS)
            faults += [
                f"{name}: {count} {what}, above the limit of {most}"
                for what, count, most in found
                if count > most
            ]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
