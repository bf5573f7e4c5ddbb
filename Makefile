# Each target sets up what it needs in $(VENV), from Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
LLAMA ?= $(VENV)/llama
PYTEST = PATH="$$PATH:$(abspath $(LLAMA))/only" $(VENV)/bin/python -m pytest -q

# Lets you choose PyTorch's build, as in TORCH=torch==2.13.0.
TORCH ?= torch

.PHONY: accelerator demo docs h100 llama server test test-all test-slow lint

demo: $(VENV)/.installed
	$(VENV)/bin/cpsbs sample --input=examples/demo.en --method=cpsbs --k=5 --temperature=0.3
	$(VENV)/bin/cpsbs estimate --input=examples/demo.en --references=examples/demo.fr \
		--metric=bleu,entropy --budget=64 --temperature=0.3

test: $(VENV)/.tools
	$(PYTEST) -n auto --maxprocesses=4 --dist=loadfile --quick-compile $(ARGS)

# In the files' own order: sorted by their count of tests, the real checkpoints would start last.
test-all: $(VENV)/.torch
	$(PYTEST) -n 2 --dist=loadfile --no-loadscope-reorder --quick-compile -m '' $(ARGS)

test-slow: $(VENV)/.tools
	$(PYTEST) -m slow $(ARGS)

# Installs nothing: it runs in the environment that has your device's JAX, and '.[test]'.
# With CHECKPOINT=FOLDER, it also runs the demo's estimate on that model.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(if $(CHECKPOINT),--checkpoint='$(CHECKPOINT)')

# Needs no GPU, but CUDA's ptxas on the PATH. The plugin stays in a folder that JAX does not search.
h100: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q --upgrade --no-deps --target $(VENV)/cuda \
		jax-cuda13-pjrt==$$($(VENV)/bin/python -c 'import jaxlib; print(jaxlib.__version__)')
	CUDA_PJRT=$(VENV)/cuda $(VENV)/bin/python -m benchmarks --benchmark=h100 $(ARGS)

# Installs llama.cpp, converts a small checkpoint, serves it on this machine, and asks it questions.
server: $(VENV)/.tools llama
	PATH="$(abspath $(LLAMA))/only:$$PATH" $(VENV)/bin/python -m benchmarks.llama \
		HuggingFaceTB/SmolLM2-135M-Instruct $(VENV)/bin/cpsbs answers --flagfile=examples/server.flags

llama: $(LLAMA)/only/llama-server

# Needs micromamba. The link leaves that environment's other programs off the PATH.
$(LLAMA)/only/llama-server:
	micromamba create -q -y -p $(abspath $(LLAMA))/env -c conda-forge 'llama.cpp=*=cpu*'
	mkdir -p $(@D) && ln -sf ../env/bin/llama-server $@

docs: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q --no-compile -e '.[docs]'
	$(VENV)/bin/python -m sphinx -q -W -c docs -d build/doctrees . build/docs
	@echo "open build/docs/docs/index.html"

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q --no-compile -e .
	touch $@

$(VENV)/.tools: $(VENV)/.installed
	$(VENV)/bin/python -m pip install -q --no-compile -e '.[test,lint]'
	touch $@

$(VENV)/.torch: $(VENV)/.tools
	$(VENV)/bin/python -m pip install -q --no-compile '$(TORCH)'
	$(VENV)/bin/python -m pip install -q --no-compile -e '.[transformers,lm-eval,inspect,trl]'
	touch $@
