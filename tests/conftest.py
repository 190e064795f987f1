import os

import hypothesis
import pytest
import torch
from PIL import Image, ImageDraw

import attnmux as am
from attnmux import _native
from attnmux.backends import catalog

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

CPU_BUILDS = [f"cpu-{name}" for name in _native.instruction_sets()]


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No settings from outside, a fixed seed, no gradients, and a catalog that a test may add to."""
    for name in [name for name in os.environ if name.startswith("ATTNMUX_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(catalog, "_entries", dict(catalog._entries))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def _builder(name, monkeypatch):
    backend, _, instruction_set = name.partition("-")
    monkeypatch.setenv("ATTNMUX_CPU_ISA", instruction_set)

    def build(layout=None, page_size=16, spec=am.DenseSpec, **fields):
        return am.build(spec(**fields), backend=backend, layout=layout, page_size=page_size, strict=True)

    return build


@pytest.fixture(params=["reference", "sdpa", *CPU_BUILDS])
def build(request, isolated, monkeypatch):
    """Builds a spec from its fields, on each backend and each instruction set in turn."""
    return _builder(request.param, monkeypatch)


@pytest.fixture(params=["reference", *CPU_BUILDS])
def build_native(request, isolated, monkeypatch):
    """For the families that sdpa does not serve."""
    return _builder(request.param, monkeypatch)


@pytest.fixture(params=CPU_BUILDS)
def build_cpu(request, isolated, monkeypatch):
    return _builder(request.param, monkeypatch)


def _downloaded(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


@pytest.fixture(scope="session")
def smollm():
    """The real model's name, once it is downloaded."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    _downloaded(name)
    return name


@pytest.fixture(scope="session")
def smolvlm():
    return _downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def vit():
    return _downloaded("google/vit-base-patch16-224")


@pytest.fixture
def red_disc():
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    return image
