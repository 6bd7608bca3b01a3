PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: install demo test test-slow test-ci test-all gpu-check lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[deepspeed,pretrained,voxtral,nf4,lm,onnx,onnx-asr,sherpa,ct2,ggml,serve,s3,gcs,azure,http,hub,demo,dev]'
	touch $@

demo: install
	bash egs/demo/run.sh

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m "slow and not exhaustive"

# Both of those in one session, so that they share their trained models.
test-ci: install
	$(PYTEST) -m "not exhaustive"

test-all: install
	$(PYTEST)

gpu-check: install
	@$(BIN)/python benchmarks/gpu_check.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
