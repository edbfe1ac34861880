PYTHON ?= python3
BIN := .venv/bin
# PyPI's torch for Linux brings 3 GB of CUDA libraries. TORCH=cuda or TORCH=cpu chooses.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),cuda,cpu)
CPU_TORCH := --find-links https://download.pytorch.org/whl/cpu/torch/
INSTALL := $(BIN)/python -m pip install --constraint requirements.lock

.PHONY: serve setup test lock

serve: .venv/serve
	exec $(BIN)/hopmix serve $(ARGS)

setup: .venv/all

test: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q app worker models training  # once, for the many processes
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

# Pins what .venv holds. torch's own pins cover its CUDA libraries, which differ by platform.
lock:
	$(BIN)/python -m pip freeze --exclude-editable \
		| sed -E -e 's/\+[a-z0-9]+$$//' -e '/^(nvidia-|cuda-|triton)/d' > requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

# By itself, since pip would look for every other package on torch's page too.
.venv/torch: requirements.lock | $(BIN)/python
	$(INSTALL) --no-deps $(if $(filter cpu-Linux,$(TORCH)-$(shell uname)),$(CPU_TORCH)) torch
	touch $@

.venv/serve: pyproject.toml .venv/torch
	$(INSTALL) --editable '.[video]'
	touch $@

.venv/all: pyproject.toml .venv/torch
	$(INSTALL) --editable '.[train,export,video,dev]'
	touch $@ .venv/serve
