PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# Workers and subprocesses start faster from cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo kernel test slow frameworks sanitize lint wheel-check conda-check lowest-check lock

demo: .venv/runtime
	$(BIN)/shardkit demo

# Installing compiles the decoding kernel. This does so again, after a change to its C sources.
kernel: .venv/runtime
	$(BIN)/python -m shardkit.loading.pixels.build

# Without a compiler the kernel's tests are skipped, except in CI, where they fail.
test: .venv/dev
	-$(BIN)/python -m shardkit.loading.pixels.build
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

# One at a time, since most of these start several processes.
slow: .venv/dev
	$(BIN)/pytest -q -m slow

# The training examples and other libraries' transforms, in an environment of their own: several GB.
frameworks: .venv-frameworks/installed
	.venv-frameworks/bin/pytest -q tests/frameworks

sanitize: .venv/dev
	$(BIN)/python -m tests.pixels.sanitize

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/dev
	bash .ci/check-install

conda-check: .venv/dev
	bash .ci/check-environment conda

lowest-check: .venv/dev
	bash .ci/check-environment lowest

# Pins every dependency for all platforms and Python versions, by name and version alone.
lock: .venv/dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dataflow --extra tensorflow --extra torch \
		--group dev --output-file constraints.txt pyproject.toml

.venv/runtime: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --upgrade "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/runtime
	$(INSTALL) --editable ".[dataflow,tensorflow,torch]" --group dev
	touch $@

.venv-frameworks/installed: pyproject.toml .ci/frameworks.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/python -m pip install --quiet --requirement .ci/frameworks.txt --editable .
	touch $@
