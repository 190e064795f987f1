"""The adapters write caches with a Triton kernel, which these tests run in Triton's interpreter."""

from triton_interpreter import interpreted as interpreted
