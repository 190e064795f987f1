"""Checks an installed attnmux on this system: that the cpu backend serves, on several threads, and is right.

    python tools/try_installed.py [MODEL]

With a model, which needs the extra `hf`, it also requires stock transformers' answer from that.
"""

import sys

import torch

import attnmux as am
from attnmux import _native


def try_kernels() -> None:
    assert _native.has_threads, "torch's threads were not found"
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
        spec = am.DenseSpec(heads=8, kv_heads=2, head_dim=64, dtype=dtype)
        attn, reference = (
            am.build(spec, backend=x, page_size=512, strict=True) for x in ("cpu", "reference")
        )
        q, (k, v) = torch.randn(301, 8, 64).to(dtype), torch.randn(2, 301, 2, 64).to(dtype)
        batch = am.Batch([300, 1], [300, 1], [[0], [1]])
        out, expected = (x(q, k, v, batch, x.new_cache(2)) for x in (attn, reference))
        torch.testing.assert_close(out, expected, atol=tolerance, rtol=0)
        print(repr(am.select(spec)))


def try_model(name: str) -> None:
    import transformers

    from attnmux import hf

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    hf.enable(model, backend="cpu", strict=True)
    assert model.generate(**inputs, max_new_tokens=16, do_sample=False).equal(expected)
    print(ascii(tokenizer.decode(expected[0])))


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {_native.__file__}")
    try_kernels()
    for model_name in sys.argv[1:]:
        try_model(model_name)
