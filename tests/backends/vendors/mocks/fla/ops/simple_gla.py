"""A mock of flash-linear-attention's simple GLA, which has one gate for each head."""

from mock_recurrence import recurrence
from mock_support import HALF, recorded


@recorded
def chunk_simple_gla(
    q,
    k,
    v,
    g=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
):
    assert q.dtype in HALF, "float32 is multiplied as TF32"
    assert cu_seqlens_cpu is None or cu_seqlens_cpu.tolist() == cu_seqlens.tolist()
    options = (scale, initial_state, output_final_state, False, cu_seqlens)
    return recurrence(q, k, v, g, None, *options, chunk=64)


@recorded
def fused_recurrent_simple_gla(
    q, k, v, g=None, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None
):
    options = (scale, initial_state, output_final_state, False, cu_seqlens)
    return recurrence(q, k, v, g, None, *options)
