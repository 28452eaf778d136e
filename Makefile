PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
SEEDS ?= 10000
FIRST ?= 0

# Or each test process would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test lint test-slow test-real wheel soak kills takeovers bench bench-service evidence probe

$(VENV)/.core: pyproject.toml constraints.txt
	@echo "Installing into $(VENV), which takes a minute or two the first time." >&2
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.real: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt -e '.[real]'
	touch $@

demo: $(VENV)/.core
	$(BIN)/conjure demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m 'slow and not real'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m tests.project.generated

# One at a time: these start real programs, which starve each other on a small machine.
# A test's time includes installing its program.
test-real: $(VENV)/.real
	$(BIN)/pytest -q -m real --timeout 1200

wheel: $(VENV)/.dev
	rm -rf dist
	$(BIN)/python -m build -q
	dir=$$(mktemp -d) && trap 'rm -rf "$$dir"' EXIT && $(PYTHON) -m venv "$$dir/venv" \
	  && "$$dir/venv/bin/pip" install -q -c constraints.txt dist/*.whl \
	  && cp README.md DESIGN.md "$$dir" && cd "$$dir" && venv/bin/conjure demo

soak: $(VENV)/.dev
	$(BIN)/python -m tests.simulation.soak $(SEEDS) $(FIRST)

kills: $(VENV)/.dev
	$(BIN)/python -m tests.simulation.kills 200

takeovers: $(VENV)/.dev
	$(BIN)/python -m tests.service.takeovers $(ARGS)

probe: $(VENV)/.real
	$(BIN)/python -m tests.probe $(ARGS)

# Its own environment, without the pins: autogen-core needs an older protobuf than the tests do.
.venv-bench/.bench: pyproject.toml
	test -x .venv-bench/bin/python || $(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -e '.[bench]'
	touch $@

bench: .venv-bench/.bench
	@.venv-bench/bin/python -m benchmarks $(ARGS)

bench-service: .venv-bench/.bench
	@.venv-bench/bin/python -m benchmarks.service $(ARGS)

.venv-evidence/.evidence: pyproject.toml
	test -x .venv-evidence/bin/python || $(PYTHON) -m venv .venv-evidence
	.venv-evidence/bin/pip install -q -c constraints.txt -e '.[evidence]'
	touch $@

evidence: .venv-evidence/.evidence
	@.venv-evidence/bin/python -m benchmarks.evidence $(ARGS)
