"""A mock of FlashQLA."""

import torch
from mock_recurrence import recurrence
from mock_support import HALF, check_vectors, from_kernel, recorded, runs_on

if not runs_on("sm90", "sm100", "sm103", "sm120", "sm121"):
    raise ValueError("no kernels for this GPU")


@recorded
def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    auto_cp=True,
):
    assert q.dtype in HALF and k.shape[-1] == v.shape[-1] == 128
    assert q.dtype is torch.bfloat16 or runs_on("sm90", "sm100", "sm103"), "it does not compile"
    # It copies what is not contiguous, and takes the rest where it lies.
    check_vectors(*(x.contiguous().flatten() for x in (q, k, v, g, beta)))
    options = (scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    out, states = recurrence(q, k, v, g, beta, *options, chunk=64)
    # A cost model decides whether to split prompts. On an H100 it splits a lone one from about these lengths.
    heads, longest = v.shape[2], cu_seqlens.diff().max()
    is_split = auto_cp and heads <= 32 and longest >= (8800 if heads <= 16 else 27400)
    return from_kernel("flashqla split prompts", out, is_split), states
