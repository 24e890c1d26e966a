PYTHON ?= python3
PREFIX ?= $(HOME)/.local
INSTALLED = $(DESTDIR)$(PREFIX)
BIN := .venv/bin

.PHONY: run test test-quick lint client bench soak clean man binary install uninstall

run: .venv/.has-base
	$(BIN)/shunt run $(ARGS)

# Each file of tests goes to one worker. Many tests wait for a process, so it pays to have more
# workers than cores. Files are handed out in their own order, which puts the quick ones last.
WORKERS ?= 4
PYTEST = $(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

# The binary's tests skip until `make binary` has run; from then on it is kept fresh.
test: lint client $(wildcard dist/shunt)
	$(PYTEST) $(ARGS)

# The tests that run in process, less those with random input and the few that are marked slow.
test-quick: WORKERS = 2
test-quick: .venv/.has-dev
	$(PYTEST) $(addprefix --ignore tests/,cli e2e fuzz prefill soak) \
		--ignore-glob '*/test_fuzz.py' --ignore-glob '*/test_random_*.py' \
		-m 'not hypothesis and not slow' $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real Claude Code, Codex CLI and opencode, for tests/e2e. A test that lacks one is skipped.
client:
	-@test -x .tools/node_modules/.bin/claude -a -x .tools/node_modules/.bin/codex || \
		npm install --silent --prefix .tools @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4
	-@test -x .tools/opencode/node_modules/.bin/opencode || \
		npm install --silent --prefix .tools/opencode opencode-ai@1.19.5

# A real llama.cpp server and a small model, fetched once unless these two name your own.
.PHONY: test-local
LLAMA_SERVER ?= .tools/llama/bin/llama-server
LOCAL_MODEL ?= .tools/smollm2.gguf
test-local: .venv/.has-dev $(LLAMA_SERVER) $(LOCAL_MODEL)
	LLAMA_SERVER=$(LLAMA_SERVER) LOCAL_MODEL=$(LOCAL_MODEL) \
		$(BIN)/pytest tests/e2e/test_local_server.py $(ARGS)

.tools/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama -c conda-forge 'llama.cpp=*=cpu*'

.tools/smollm2.gguf:
	$(PYTHON) -m venv .tools/gguf
	.tools/gguf/bin/pip install --quiet gguf huggingface_hub safetensors
	.tools/gguf/bin/python -P tests/support/openai_local_model.py $@.part
	mv $@.part $@

# `prefill_router` with a real model, in a venv of its own. pip takes the CPU build of this torch if
# PIP_FIND_LINKS or PIP_EXTRA_INDEX_URL offers one, and otherwise a CUDA build of several GB.
.PHONY: test-prefill
TORCH ?= torch==2.13.0
PREFILL := .venv/prefill
test-prefill: client $(PREFILL)/.has-packages $(PREFILL)/.has-model
	$(PREFILL)/bin/pytest tests/prefill $(ARGS)

$(PREFILL)/.has-packages: pyproject.toml
	$(PYTHON) -m venv $(PREFILL)
	$(PREFILL)/bin/pip install --quiet '$(TORCH)' --editable '.[prefill,test]'
	@touch $@

$(PREFILL)/.has-model: | $(PREFILL)/.has-packages
	$(PREFILL)/bin/hf download --quiet --cache-dir $(PREFILL)/models \
		HuggingFaceTB/SmolLM2-135M-Instruct config.json model.safetensors \
		tokenizer.json tokenizer_config.json special_tokens_map.json
	@touch $@

bench: .venv/.has-dev .venv/.has-bench
	$(BIN)/python -m tests.bench $(ARGS)

soak: .venv/.has-dev
	$(BIN)/python -m tests.soak $(ARGS)

binary: dist/shunt

dist/shunt: .venv/.has-binary packaging/shunt.spec packaging/launch.py \
		$(shell find shunt_trio -type f -not -name '*.pyc')
	$(BIN)/pyinstaller --noconfirm --log-level WARN packaging/shunt.spec
	@touch $@

man: .venv/.has-base
	$(BIN)/python packaging/manual.py man

# The `install` of macOS has no -D, so the folders are made first.
install: dist/shunt
	mkdir -p "$(INSTALLED)/bin" "$(INSTALLED)/share/man/man1" "$(INSTALLED)/share/man/man5"
	install -m 755 dist/shunt "$(INSTALLED)/bin/shunt"
	install -m 644 man/shunt.1 "$(INSTALLED)/share/man/man1/shunt.1"
	install -m 644 man/shunt.toml.5 "$(INSTALLED)/share/man/man5/shunt.toml.5"
	@echo 'Installed. Run `shunt claude` in a project; after an upgrade, `shunt restart` first.'
	@case ":$$PATH:" in *":$(PREFIX)/bin:"*) ;; *) \
		echo 'That needs this line in your shell: export PATH="$(PREFIX)/bin:$$PATH"';; esac

# The gateway is stopped first, since nothing could stop it afterwards. The user's data stays.
uninstall:
ifeq ($(DESTDIR),)
	-if test -x "$(PREFIX)/bin/shunt"; then "$(PREFIX)/bin/shunt" stop; fi
	-if test -f "$${XDG_CONFIG_HOME:-$$HOME/.config}/systemd/user/shunt.service"; then \
		"$(PREFIX)/bin/shunt" service uninstall; fi
endif
	rm -f "$(INSTALLED)/bin/shunt" "$(INSTALLED)/share/man/man1/shunt.1" \
		"$(INSTALLED)/share/man/man5/shunt.toml.5"
	@echo 'Your own files were kept. To remove them too, delete these folders:'
	@echo "  $${XDG_CONFIG_HOME:-$$HOME/.config}/shunt  (the config and keys)"
	@echo "  $${XDG_STATE_HOME:-$$HOME/.local/state}/shunt  (the ledger, logins, pins and logs)"
	@echo "  $${XDG_CACHE_HOME:-$$HOME/.cache}/shunt  (settings for Claude Code)"
	@echo 'If you used `shunt env`, take it out of your shell and Claude Code'"'s settings."

clean:
	rm -rf .venv .tools build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@
