PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080

# uv finds or fetches a Python that the newest mlx-lm runs on, whatever $(PYTHON) is.
UV := .venv-uv/bin/uv
SUITABLE_PYTHON := >=3.11,<3.14

# A test often waits for its server, so two cores have room for three.
WORKERS ?= 3
# With SHARD=2/3, only the second of three parts of the tests is run.
SHARD ?= 1/1
# tests/conftest.py groups the tests and sets their order.
PYTEST := .venv/bin/pytest -n $(WORKERS) --dist loadgroup --no-loadscope-reorder --shard $(SHARD)

.PHONY: serve test-unit test test-full test-slow test-agents pytest-quick pytest-full llama.cpp
.PHONY: lint compat bench docs clean

serve: .venv-serve/ready
	.venv-serve/bin/fixserve mlx-lm --model "$(MODEL)" --port "$(PORT)"

test-unit: .venv/ready
	$(PYTEST) -m "not server and not full and not slow"

test: .venv/ready
	$(MAKE) --no-print-directory -j lint pytest-quick

test-full: .venv/ready
	$(MAKE) --no-print-directory -j lint llama.cpp pytest-full

test-slow: .venv/ready
	$(PYTEST) -n 2 -m slow

test-agents: .venv/ready
	$(PYTEST) -n 2 -m "full or slow" tests/agents/test_real_agents.py tests/agents/test_connect.py \
		tests/agents/test_streamed_calls.py tests/agents/test_launch.py \
		tests/agents/test_least_context.py
	$(PYTEST) -n 0 -s -m slow tests/agents/test_trained_tasks.py

pytest-quick: .venv/ready
	$(PYTEST) -m "not full and not slow"

pytest-full: .venv/ready
	$(PYTEST) -m "not slow"

# Beside the tests, the compile takes the time in which they leave a core idle.
llama.cpp: .venv/ready
	nice -n 19 .venv/bin/python tests/install_releases.py '1!1.0.0'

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
	.venv/bin/python tests/field_table.py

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
