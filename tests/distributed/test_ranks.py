"""`Shard` is tested in this process, and the rest on real ranks: torchrun starts on_ranks.py on loopback."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from across_ranks import torchrun
from layers import EVERY_KIND

import attnmux as am
from attnmux.distributed import Ranks, Shard
from attnmux.distributed.striping import Striping
from attnmux.plan import Mode

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
GROUPED = am.DenseSpec(heads=12, kv_heads=3, head_dim=8, kv_dtype="fp8")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.extended)])
def test_on_real_ranks(ranks, tmp_path):
    assert torchrun(ranks, HERE / "on_ranks.py", tmp_path).count("every check passed") == ranks


@pytest.mark.slow
@pytest.mark.extended
def test_the_example():
    output = torchrun(2, ROOT / "examples/context_parallel.py", "--prompt=300", "--chunk=128")
    assert output.count("holds 196,608 of 393,216 bytes; same as one process") == 2


def test_a_ranks_plan_goes_to_the_device_in_one_copy_without_a_wait():
    spec = am.DenseSpec(heads=2, head_dim=8, alibi=True)
    striping = Striping(spec, am.build(spec, "meta", backend="reference", page_size=512), rank=1, ranks=2)
    with mock.patch.object(torch.Tensor, "copy_", autospec=True) as copy:
        plan = striping.plan(am.Batch([1000, 1], [1000, 2], [[0], [1]]), Mode.WRITE)
    assert [call.kwargs for call in copy.call_args_list] == [{"non_blocking": True}]
    tensors = plan.order, plan.alibi_offsets, plan.stored_rows, plan.locations
    assert all(x.is_meta and x.untyped_storage() is plan.order.untyped_storage() for x in tensors)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [(1, [(0, 3)]), (3, [(0, 1), (1, 2), (2, 3)]), (6, [(i // 2, i // 2 + 1) for i in range(6)])],
)
def test_kv_heads_and_their_scales_follow_the_heads(ranks, expected):
    for rank, (first, end) in enumerate(expected):
        shard = Shard(GROUPED, rank, ranks)
        assert shard.heads == slice(12 * rank // ranks, 12 * (rank + 1) // ranks)
        assert shard.kv_heads == slice(first, end) and shard.spec.kv_heads == end - first
        scales = shard.take(k_scale=[1, 2, 3], v_scale=0.5, k_sample=None)
        assert scales == {"k_scale": [1, 2, 3][first:end], "v_scale": 0.5, "k_sample": None}
        assert shard.take(bias=torch.zeros(2, 1, 3, 3))["bias"].shape == (2, 1, 3, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Shard(GROUPED, 0, 5), r"heads \(12\) cannot be shared evenly by 5"),
        (lambda: Shard(GROUPED, 0, 2), r"kv_heads \(3\) must be a multiple or a divisor"),
        (lambda: Shard(GROUPED, 3, 3), "no rank 3"),
        (lambda: Shard(EVERY_KIND[-2], 0, 8), r"value_heads \(4\)"),
        (lambda: Shard(EVERY_KIND[-3], 0, 2), "an indexer cannot be sharded"),
        (lambda: Shard(EVERY_KIND[-1], 0, 2), "a convolution has no heads"),
        (lambda: Shard("dense", 0, 2), "must be one of attnmux's specs"),
        (lambda: Shard(GROUPED, 0, 3).take(sinks=torch.ones(4)), "sinks must hold all 12 heads"),
        (lambda: Shard(GROUPED, 0, 3).take(k_scale=[1, 2]), "one for each of 3 KV heads"),
        (lambda: Shard(GROUPED, 0, 3).take(up_proj=torch.ones(12, 1)), "takes q, k, v.*got up_proj"),
        (Ranks, "init_process_group first"),
    ],
)
def test_refusals(mistake, message):
    with pytest.raises(am.InputError, match=message):
        mistake()
