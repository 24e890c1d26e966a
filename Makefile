PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint client bench clean

run: .venv/.has-base
	$(BIN)/shunt run $(ARGS)

test: lint client
	$(BIN)/pytest $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real Claude Code client, for tests/e2e. Without it those tests skip and say why.
client:
	-@test -x .tools/node_modules/.bin/claude || \
		npm install --silent --prefix .tools @anthropic-ai/claude-code@2.1.358

bench: .venv/.has-dev .venv/.has-bench
	$(BIN)/python -m tests.bench $(ARGS)

clean:
	rm -rf .venv .tools build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@
