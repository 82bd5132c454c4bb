PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080

# uv finds or fetches a Python that the newest mlx-lm runs on, whatever $(PYTHON) is.
UV := .venv-uv/bin/uv
SUITABLE_PYTHON := >=3.11,<3.14

.PHONY: serve test-unit test test-full test-slow test-agents lint compat bench docs clean

serve: .venv-serve/ready
	.venv-serve/bin/fixserve mlx-lm --model "$(MODEL)" --port "$(PORT)"

test-unit: .venv/ready
	.venv/bin/pytest -n 2 -m "not server and not full and not slow"

test: lint
	.venv/bin/pytest -n 3 --dist worksteal -m "not full and not slow"

test-full: test
	.venv/bin/pytest -n 3 --dist worksteal -m "full and not slow"

test-slow: .venv/ready
	.venv/bin/pytest -n 2 -m slow

test-agents: .venv/ready
	.venv/bin/pytest -n 2 -m "full or slow" tests/agents/test_real_agents.py tests/agents/test_connect.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict
	@echo 'A simulation of macOS, for the types alone:'
	.venv/bin/mypy --strict --platform darwin --cache-dir .mypy_cache/darwin

compat: .venv/ready
	.venv/bin/fixserve compat

bench: .venv/ready
	.venv/bin/fixserve bench

docs: .venv/ready
	.venv/bin/fixserve compat --json > .venv/matrix.json
	.venv/bin/fixserve compat --architectures --json > .venv/newest.json
	.venv/bin/fixserve compat --architectures --version 0.31.3 --json > .venv/older.json
	.venv/bin/python -m fixserve_compat.matrix.docs .venv/matrix.json .venv/newest.json .venv/older.json
	.venv/bin/python tests/memory_table.py

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet "uv>=0.8"

.venv-serve/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python "$(SUITABLE_PYTHON)" .venv-serve
	$(UV) pip install --quiet --python .venv-serve --editable ".[mlx-lm,cpu]"
	touch $@

.venv/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python "$(SUITABLE_PYTHON)" .venv
	$(UV) pip install --quiet --python .venv --editable . --group dev
	touch $@

clean:
	rm -rf .venv .venv-serve .venv-uv
