name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    env:
      # torch's default build for Linux brings gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  # Triton has no wheel for these systems, so they run the tests of the CPU backends.
  others:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    env:
      CXX: clang++
      CMAKE_GENERATOR: Ninja
      REQUIRE_ATTNMUX_KERNELS: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt '.[hf]' hypothesis pytest pytest-xdist
      - run: python tools/try_installed.py HuggingFaceTB/SmolLM2-135M-Instruct
      - run: >-
          python -m pytest --numprocesses auto -m 'not slow and not extended'
          tests/attention tests/functions tests/backends/cpu/test_cpu_kernels.py tests/selection/test_autotuning.py
