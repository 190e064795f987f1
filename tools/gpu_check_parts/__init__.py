"""The parts of gpu_check.py that import attnmux, which it can do only once it has set up its path."""
