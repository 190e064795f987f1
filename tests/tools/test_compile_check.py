import subprocess
import sys

import compile_check
import pytest
from compile_calls import MAIN_GPUS, Call
from compile_check import KernelStats, faults_of


@pytest.mark.slow
def test_every_kernel_compiles_for_every_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    done = subprocess.run([sys.executable, compile_check.__file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"\n{generation} " in done.stdout for generation in MAIN_GPUS)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"shared_memory": 65537}, "shared memory"),
        ({"tensor_memory": 1024}, "tensor memory"),
        ({"matrix": ""}, "matrix instructions"),
        ({"spilled": 4}, "spills"),
        ({"uses_tf32": True}, "TF32"),
    ],
)
def test_each_fault_is_found(change, fault):
    sound, call = KernelStats("a_kernel", 65536, 512, 255, 0, "v_mfma", False), Call("a", print, ["a_kernel"])
    assert not list(faults_of(sound, call, "gfx942"))
    [found] = faults_of(sound._replace(**change), call, "gfx942")
    assert fault in found
