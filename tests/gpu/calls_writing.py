"""Cache writes, for compile_check.py."""

from functools import partial

import torch
from compile_check import Call

import attnmux as am
from attnmux.backends.triton.base import TritonBackend


class W(TritonBackend):
    def attend(self, prepared, call): ...


def write(kv_dtype, build):
    attn = am.build(am.DenseSpec(heads=8, head_dim=128, dtype="bfloat16", kv_dtype=kv_dtype))
    W(attn.spec, torch.device("cpu")).write(
        attn.new_cache(1), *torch.zeros(2, 2, 8, 128).bfloat16(), torch.arange(2)
    )


CALLS = [Call(f"write {x}", partial(write, x)) for x in ["auto", "fp8", "int8", "int4"]]
