"""Random batches on the device, to compare the triton backend's planning kernel with plan/device.py."""

import torch

import attnmux as am
from attnmux.backends.triton import load
from attnmux.plan import Mode
from attnmux.plan.builders import RangeBuilder, SparseBuilder, StateBuilder

CPU = torch.device("cpu")
EXTREMES = [-(1 << 63), -(1 << 31), (1 << 31) - 1, 1 << 31, (1 << 32) + 1, (1 << 63) - 1]


def random_planning(random, device=CPU):
    """A builder, and a recipe for tensors of any type and stride in which some values are bad."""
    count, faults = random.choice([1, 2, 3, 11]), random.choice([0, 0.1, 0.4])

    def spoilt(values, faults=faults):
        values = torch.as_tensor(values)
        for i in range(values.numel()):
            if random.random() < faults:
                values.view(-1)[i] = random.choice([random.randint(-3, 40), random.choice(EXTREMES)])
        values = values.to(device, random.choice([torch.int32, torch.int64]))
        return torch.stack([values, values], -1)[..., 0] if random.random() < 0.5 else values

    def numbers(most):
        return torch.tensor([random.randint(0, most) for _ in range(count)])

    def batch(kv_lens, **drafts):
        width, bounds = random.choice([3, 12]), {"max_query_len": 10, "max_kv_len": random.choice([20, 99])}
        table = torch.arange(count * width).view(count, width)
        return am.Batch.on_device(
            *map(spoilt, (starts.clone(), kv_lens, table)), slots=spoilt(numbers(9)), **bounds, **drafts
        )

    def by_row(of_sequence):
        """A value for each row of the call. A fault spoils a whole sequence, so these have fewer."""
        own = [x for length in query_lens.tolist() for x in of_sequence(length)]
        return spoilt([0] * int(starts[0]) + own + [0] * 10, faults / 8)

    def parents(length):
        reach = random.choice([1, 2, 10])
        return [max(i - random.randint(1, reach), -1) for i in range(length)]

    def snapshots(length):
        gaps = random.choice([0, 0, 0.3, 1])
        return [-1 if random.random() < gaps else random.randint(8, 40) for _ in range(length)]

    query_lens = numbers(random.choice([2, 11]))
    starts = torch.cat([torch.tensor([random.randint(0, 2)]), query_lens]).cumsum(0)
    mode, size = random.choice(list(Mode)), random.choice([3, 4])
    window, chunk, ratio = (random.choice([None, x]) for x in (5, 4, 3))
    entries = batch(numbers(20)) if ratio and random.random() < 0.8 else None
    builder = random.choice(
        [
            RangeBuilder(mode, size, random.random() < 0.5, window, chunk),
            RangeBuilder(mode, size, ratio=3),
            SparseBuilder(mode, size, window, ratio, window is None, entries, 2),
            StateBuilder(),
        ]
    )
    rows = max(int(starts[-1]) + random.randint(-2, 10), 1), random.randint(0, 20 * count)
    takes_trees = isinstance(builder, StateBuilder) or builder.ratio == 1
    drafts = {"snapshots": by_row(snapshots)} if random.random() < 0.6 else {}
    drafts |= {"parents": by_row(parents)} if takes_trees and random.random() < 0.6 else {}
    given = batch(query_lens + numbers(14) - random.choice([0, 3]), **drafts)._device_tensors
    return builder, builder.recipe(given, rows)


def assert_the_kernel_plans_as_torch_does(builder, recipe, device=CPU):
    wanted, found = builder.on_device(recipe), builder.on_device(recipe)
    for tensor, right in zip(found.tensors(), wanted.tensors()):
        tensor.copy_(~right)
    load(am.DenseSpec(heads=1, head_dim=16), device)._planning_kernel(recipe, found)()
    assert [x.tolist() for x in found.tensors()] == [x.tolist() for x in wanted.tensors()]
