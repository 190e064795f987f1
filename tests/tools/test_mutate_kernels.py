"""A small part of `make mutation-check`."""

import pytest
from mutate_kernels import CAUGHT, HARMLESS, MISSED, NOT_REACHED, judge
from mutate_kernels_parts import running, steps

import attnmux as am
from attnmux.testing import comparing

DENSE = steps.Subject(
    am.DenseSpec(heads=2, kv_heads=1, head_dim=64, dtype="float16"), ("decode, with a cache",)
)
CONV = steps.Subject(am.ConvSpec(channels=16, width=4, dtype="float16"), ("decode, with a cache",))


@pytest.fixture
def verdicts(set_threads):
    set_threads(1)  # A forked process cannot use its parent's threads.

    def verdicts(part, subject, journal=None):
        (found,) = judge(["sm90"], part, [subject], journal)
        return {mutant.fault: verdict for mutant, (verdict, _) in found.items()}

    return verdicts


def test_the_probe_fails_if_the_unmasked_loop_never_runs(verdicts):
    assert verdicts("BLOCK_N)` never runs, where MASKED is 0", DENSE) == {"never runs": CAUGHT}


@pytest.mark.extended
def test_the_probe_of_prefill_alone_finds_a_fault_in_that_loop(verdicts):
    """No short prompt reaches it with these tiles."""
    prefill = DENSE._replace(scenarios=("prefill, with a chunk of",))
    assert verdicts("BLOCK_N)` skips the last of its turns, where MASKED is 0", prefill) == {
        "skips the last of its turns": CAUGHT
    }


@pytest.mark.extended
def test_a_mutant_that_changes_no_result_is_told_from_one_that_is_missed(verdicts, monkeypatch):
    assert verdicts("`if before >= length` is never", CONV) == {"is never taken": HARMLESS}
    assert verdicts("`if L2NORM` is never", CONV) == {"is never taken": NOT_REACHED}
    assert verdicts("`if bias is not None` is never", CONV) == {"is never taken": CAUGHT}
    monkeypatch.setitem(comparing.TOLERANCE, "bfloat16", 100)
    assert verdicts("`if bias is not None` is never", CONV) == {"is never taken": MISSED}


def test_a_run_resumes_from_its_journal(verdicts, monkeypatch, tmp_path):
    first = verdicts("`if bias is not None`", CONV, tmp_path / "journal")
    monkeypatch.delattr(running.Runner, "_here")
    assert verdicts("`if bias is not None`", CONV, tmp_path / "journal") == first and CAUGHT in first.values()
