# `make demo` and `make test` set up all that they need, in .venv and build.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
OLDEST_TRANSFORMERS := 5.19.0
OLDEST := build/transformers-$(OLDEST_TRANSFORMERS)
NATIVE := $(shell find csrc tests/emulation -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint format bench clean

demo: $(VENV)/installed
	{ cat LICENSE; echo; echo 'Summarise the text above in two sentences.'; } | \
		$(VENV)/bin/attnmux generate $(MODEL) --prompt-file - --max-new-tokens 64 --compare

test: lint $(OLDEST)/installed
	$(VENV)/bin/pytest
	PYTHONPATH=$(OLDEST) $(VENV)/bin/pytest tests/hf

lint: $(VENV)/installed $(VENV)/tools
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE)
	$(VENV)/bin/mypy

format: $(VENV)/tools
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format
	$(VENV)/bin/clang-format -i $(NATIVE)

bench: $(VENV)/installed
	$(VENV)/bin/python benchmarks/attention.py
	$(VENV)/bin/python benchmarks/model.py $(MODEL)

clean:
	rm -rf $(VENV) build

$(VENV)/build-tools: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

# Without build isolation, so that a change to csrc recompiles only what it touches.
$(VENV)/installed: $(VENV)/build-tools pyproject.toml CMakeLists.txt $(NATIVE)
	$(PIP) --no-build-isolation --config-settings build-dir=build/native --editable '.[hf]'
	touch $@

$(VENV)/tools: $(VENV)/build-tools
	$(PIP) build clang-format hypothesis mypy pytest ruff
	touch $@

$(OLDEST)/installed: $(VENV)/build-tools
	$(PIP) --upgrade --no-warn-conflicts --target $(OLDEST) transformers==$(OLDEST_TRANSFORMERS)
	touch $@
