PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test test-nvrtc13 lint docs bench

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --dist worksteal

# NVRTC 13 needs its own environment, since cuda-bindings supports one major version at a time.
test-nvrtc13:
	$(MAKE) VENV=$(VENV)-nvrtc13 $(VENV)-nvrtc13/.nvrtc13
	$(VENV)-nvrtc13/bin/python -m pytest -q -n auto --dist worksteal \
		tests/backends/test_kernels_compile.py -k variant_compiles

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	rm -rf docs/api build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning docs build/docs

bench: $(VENV)/.bench
	$(BIN)/python -m bench --quick

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.docs $(VENV)/.bench $(VENV)/.nvrtc13: $(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
