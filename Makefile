PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= What is the capital of France?
DEVICE ?= auto
MAX_NEW_TOKENS ?= 256
# Some shells set HOST to the machine's name, so only `make serve HOST=...` changes it.
HOST = 127.0.0.1
PORT ?= 8000

# The prompt reaches the program through the environment, unexpanded, so that it may hold quotes and dollar signs.
override PROMPT := $(value PROMPT)
export MODEL PROMPT
export ORT_DISABLE_TELEMETRY := 1
export PYTHONPATH := python:models

BIN := .venv/bin
VENV := .venv/requirements.txt
CARGO := $(BIN)/python scripts/cargo.py
NATIVE_SOURCES = $(shell find kernels tests examples -regextype egrep -regex '.*\.(c|cc|cpp|cu|cuh|h|hpp)')

.PHONY: build run serve wheel tables test lint

build: $(VENV)
	$(CARGO) build --release --locked

run: build
	@$(BIN)/python -m onnxruntime_ep_nibble run "$$MODEL" --prompt="$$PROMPT" --device="$(DEVICE)" \
		--max-new-tokens="$(MAX_NEW_TOKENS)" </dev/null

serve: build
	@exec $(BIN)/python -m onnxruntime_ep_nibble serve "$$MODEL" --host="$(HOST)" --port="$(PORT)" --device="$(DEVICE)"

wheel: $(VENV)
	$(BIN)/python -m hatchling build --target wheel

tables: $(VENV)
	$(BIN)/python scripts/tables.py
	$(BIN)/python -m onnxruntime_ep_nibble bench --serving --plot docs/serving.png \
		--load docs/figures/h100-serving.jsonl --load docs/figures/h100-serving-llama.jsonl >/dev/null
	$(BIN)/python -m onnxruntime_ep_nibble bench --plot docs/h100.png --only 'b[0-9]+( w4a8)?$$' \
		--load docs/figures/h100-peers.jsonl --load docs/figures/h100.jsonl >/dev/null

# The tests' dependencies turn on features in ours, so a plain build first would compile the plugin once more.
test: lint
	$(CARGO) build --release --locked --lib --bins --tests --examples
	$(CARGO) test --release --locked
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

# Clippy compiles no CUDA, and has a folder of its own so that it leaves the build's kernel libraries alone.
lint: $(VENV)
	cargo fmt --check
	NIBBLE_BACKENDS=cpu cargo clippy --release --locked --all-targets --target-dir target/clippy -- -D warnings
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy $(wildcard python models scripts examples)

# The copy of the pins is made last, so an interrupted install starts again.
$(VENV): requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Nibble needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --requirement $<
	cp $< $@
