"""The child process: its messages, its ways of dying, and its fingerprint. No child here imports torch."""

import importlib
import textwrap

import pytest

from attnmux.isolation.causes import is_shortage
from attnmux.isolation.fingerprint import Fingerprint
from attnmux.isolation.process import Child, ChildFailed


@pytest.fixture
def child_running(tmp_path, monkeypatch):
    """Makes a child whose generator runs this code once it is ready."""
    monkeypatch.syspath_prepend(tmp_path)

    def make(code, *arguments, seconds=60, **options):
        header = "import os, signal, time\ndef run(*arguments):\n    yield 'ready'\n"
        (tmp_path / "job.py").write_text(header + textwrap.indent(code, "    "))
        return Child("job:run", arguments, "job", seconds, **options)

    return make


def test_arguments_and_variables_go_in_and_only_messages_come_out(child_running, children):
    code = "print('noise', end='')\nyield arguments\nyield os.environ['EXTRA']\ntime.sleep(1000)"
    with child_running(code, 1, "two", environment={"EXTRA": "set"}) as child:
        assert (child.receive(), child.receive()) == ([1, "two"], "set")
    assert children[0].poll() is not None


@pytest.mark.parametrize(
    ("code", "cause", "lasting"),
    [
        ("os.write(1, b'oops'); os.abort()", "crashed with SIGABRT after printing 'oops'", True),
        ("raise ValueError('bad')", "exit code 1 after printing 'ValueError: bad'", True),
        ("raise MemoryError", "exit code 1", False),
        ("raise OSError('CUDA-capable device(s) is/are busy or unavailable')", "exit code 1", False),
        ("os.write(1, b'HIPBLAS_STATUS_NOT_INITIALIZED'); os.abort()", "SIGABRT", False),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL", False),
    ],
)
def test_a_death_is_named_and_is_lasting_only_if_the_code_is_to_blame(child_running, code, cause, lasting):
    with child_running(code) as child, pytest.raises(ChildFailed, match=cause) as ended:
        child.receive()
    assert ended.value.lasting is lasting


def test_a_hang_ends_at_the_time_limit(child_running):
    with (
        child_running("time.sleep(1000)", seconds=0.2) as child,
        pytest.raises(ChildFailed, match="0.2 s") as ended,
    ):
        child.receive()
    assert not ended.value.lasting


@pytest.mark.parametrize("changed", ["job.py", "crasher.py", "optional.py"])
def test_a_crash_has_a_fingerprint_of_all_that_it_loaded_or_looked_for(child_running, tmp_path, changed):
    (tmp_path / "crasher.py").write_text("import os; os.abort()")
    with child_running("try: import optional\nexcept ImportError: import crasher") as child:
        with pytest.raises(ChildFailed, match="SIGABRT"):
            child.receive()
        stored = vars(child.fingerprint)
    assert Fingerprint.if_unchanged(stored) == child.fingerprint
    (tmp_path / changed).write_text("# Another version.")
    importlib.invalidate_caches()
    assert Fingerprint.if_unchanged(stored) is None


def test_a_shortage_is_found_in_an_errors_cause_and_not_in_its_source_line():
    def fail(cause):
        raise RuntimeError("the kernel failed") from cause  # This line says "out of memory" in vain.

    for cause, expected in [(OSError(28, "No space left on device"), True), (None, False)]:
        with pytest.raises(RuntimeError) as caught:
            fail(cause)
        assert is_shortage(caught.value) is expected
