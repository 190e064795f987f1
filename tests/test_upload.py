"""A plan's tensors reach the device in one copy. Here the device is the CPU, whose values can be compared."""

import collections

import pytest
import torch
from host_time_parts.counting import TorchWork

from attnmux import InputError, upload
from attnmux.upload import Upload, to_device

TENSORS = [
    torch.tensor([True, False, True]),
    torch.arange(12, dtype=torch.int32).view(3, 4).T,
    torch.empty(0, 4, dtype=torch.int32),
    torch.arange(300) << 33,
    torch.tensor(7),
]


@pytest.mark.parametrize("reserve", [0, 300, 1 << 16])
def test_tensors_arrive_aligned_and_whole_even_if_they_outgrow_the_buffer(reserve):
    with Upload(torch.device("cpu"), reserve) as gathered:
        sent = [gathered.add(x) for x in TENSORS]
    torch.testing.assert_close(sent, TENSORS)
    assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in sent)


def test_copies_are_gathered_only_inside_the_block():
    device = torch.device("meta")
    with TorchWork(counts := collections.Counter()):
        with Upload(device, 1 << 16):
            for x in TENSORS:
                to_device(x, device)
        to_device(TENSORS[0], device)
    assert counts == {"copies": 2, "waits": 0}


def test_nothing_is_sent_during_a_capture_which_would_leave_it_unfilled(monkeypatch):
    monkeypatch.setattr(upload, "is_capturing", lambda device: True)
    with pytest.raises(InputError, match="before the capture"):
        to_device(TENSORS[0], torch.device("meta"))
