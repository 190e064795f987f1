"""A mock of flash-linear-attention's gated linear attention."""

import torch
from mock_recurrence import recurrence
from mock_support import HALF, recorded


@recorded
def chunk_gla(
    q, k, v, g, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, cu_seqlens_cpu=None
):
    assert q.dtype in HALF, "float32 is multiplied as TF32"
    assert initial_state is None or initial_state.dtype is torch.float32
    assert cu_seqlens_cpu is None or cu_seqlens_cpu.tolist() == cu_seqlens.tolist()
    options = (scale, initial_state, output_final_state, False, cu_seqlens)
    return recurrence(q, k, v, g, None, *options, chunk=64, gate="channel")


@recorded
def fused_recurrent_gla(
    q, k, v, gk=None, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None
):
    options = (scale, initial_state, output_final_state, False, cu_seqlens)
    return recurrence(q, k, v, gk, None, *options, gate="channel")
