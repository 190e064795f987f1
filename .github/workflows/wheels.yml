name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          # A wheel needs the glibc that it was built with, so Linux builds on the oldest runner.
          - { runner: ubuntu-22.04, compiler: g++-12 }
          - { runner: ubuntu-22.04-arm, compiler: g++-12 }
          - { runner: macos-15, compiler: clang++ }
          - { runner: windows-2025, compiler: clang++ }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    env:
      CXX: ${{ matrix.compiler }}
      CMAKE_GENERATOR: Ninja
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install build
      - if: runner.os == 'Linux'
        run: python -m pip install auditwheel patchelf
      - run: python tools/build_wheel.py
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/*.whl

  try:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist
      - run: python -m pip install --prefer-binary "$(echo dist/*.whl)[hf]"
      - run: python tools/try_installed.py HuggingFaceTB/SmolLM2-135M-Instruct
