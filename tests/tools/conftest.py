"""The tools check the triton backend, which these tests run in Triton's interpreter."""

from triton_interpreter import interpreted as interpreted
