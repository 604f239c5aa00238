PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt

# Each module is compiled once, when it is first imported. The tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

# The install is editable, so only these call for another.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find core/csrc -type f)

.PHONY: demo test-quick test test-full test-gpu gpu-peers test-release lint docs bench evidence

demo: $(VENV)/.has-hf
	$(BIN)/python recipes/hf_finetune.py $(ARGS)

# The core on the CPU: no framework, no second rank and no GPU kernel.
QUICK := conformance state options formats placement gradients checkpoint/test_golden.py \
	test_layers.py test_presets.py test_public_interface.py test_weights.py
test-quick: $(VENV)/.has-test
	$(PYTEST) --quick -k "not triton" $(addprefix tests/,$(QUICK))

test: lint docs $(VENV)/.has-fairseq-itself $(VENV)/.has-transformers-4 $(VENV)/.has-oldest-trainers
	$(PYTEST)
	LEANADAM_TEST_DEVICE=simulated $(PYTEST) tests/device

# The tests and the measurements on a real GPU.
test-gpu: $(VENV)/.has-test
	$(BIN)/python benchmarks/check_gpu.py --seconds 3600 $(ARGS)

# The peers' wheels, to take to a GPU machine that has no network. check_gpu.py finds them there.
gpu-peers:
	rm -rf build/peers
	$(PYTHON) -m pip download --quiet --constraint constraints.txt --dest build/peers --no-deps --only-binary :all: \
		--platform manylinux_2_24_x86_64 bitsandbytes flashoptim torchao
	du -sh build/peers

# Every combination of options, the kernel under sanitizers, and a tensor past 2^31 elements, which takes 14 GB.
test-full: lint docs $(VENV)/.has-fairseq-itself $(VENV)/.has-transformers-4 $(VENV)/.has-oldest-trainers
	$(BIN)/pytest --full
	LEANADAM_TEST_DEVICE=simulated $(BIN)/pytest --full tests/device

# Installs from a wheel, from git and with no compiler; the kernel for other systems; and the oldest Python and torch.
test-release: $(VENV)/.has-test $(VENV)/.has-fairseq-itself
	tests/release/check_installs.sh
	tests/release/check_arm.sh
	tests/release/check_windows_and_macos.sh
	tests/release/check_oldest.sh

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site. A broken link or a page that is in no menu fails it.
docs: $(VENV)/.has-test
	$(BIN)/mkdocs build

# Every published figure but those of `make evidence`. WIKITEXT is a folder: see docs/benchmarks.md.
# The timings run one at a time, and the others two at a time, the longest first.
TIMED := $(addprefix build/bench/,speed scale muon_speed monitor_cost host_time startup)
UNTIMED := $(addprefix build/bench/,finetuning fidelity checkpoints gain memory offload monitor lion_gain \
	release operations compiled_kernels)
bench: $(VENV)/.has-bench
	@test -f "$(WIKITEXT)/valid.txt" || { echo "Set WIKITEXT."; false; }
	-$(MAKE) --keep-going --jobs 1 $(TIMED)
	-$(MAKE) --keep-going --jobs 2 $(UNTIMED)
	$(BIN)/python -m benchmarks.publish
	@ls $(TIMED) $(UNTIMED) > /dev/null || { echo "Those failed: see build/bench/NAME.log, and run this again."; false; }
	rm -r build/bench

# Without this, glibc gives a step's temporaries back to the system, and the next step takes page faults.
KEEP_HEAP := MALLOC_TRIM_THRESHOLD_=2000000000 MALLOC_MMAP_THRESHOLD_=2000000000
TEXT = $(WIKITEXT)/valid.txt
environment.speed := OMP_NUM_THREADS=2
environment.scale := OMP_NUM_THREADS=2
environment.finetuning := $(KEEP_HEAP)
command.monitor_cost = monitor --cost
command.finetuning = finetuning $(WIKITEXT)
command.fidelity = fidelity --text $(TEXT)
command.gain = fidelity --long --seeds 1 --text $(TEXT)
command.memory = memory --text $(TEXT)
command.monitor = monitor --text $(TEXT)
command.lion_gain = lion_gain $(TEXT)
command.compiled_kernels = compiled_kernels --keep

# The file marks a benchmark as done, so an interrupted `make bench` goes on with the others.
build/bench/%:
	@mkdir -p $(@D)
	@echo "$$(date +%T) $*"
	@PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 $(environment.$*) \
		$(BIN)/python -m benchmarks.$(or $(command.$*),$*) > $@.log 2>&1
	@touch $@

# The training comparison. It goes on from the runs in build/evidence, so delete that folder to start again.
evidence: $(VENV)/.has-bench
	$(KEEP_HEAP) $(BIN)/python -m benchmarks.evidence --workers 2 --keep $(WIKITEXT)/valid.txt $(WIKITEXT)/test.txt \
		$(MULTI30K)/train.en $(MULTI30K)/train.de \
		--only int8 int4 factored "bitsandbytes 8-bit" "8-bit Lion" "8-bit Muon" $(ARGS)
	$(BIN)/python -m benchmarks.publish

$(VENV)/.has-torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	touch $@

# Without fairseq's own pins, which current pip can't meet. The `fairseq` extra has what it needs.
$(VENV)/.has-fairseq-itself: | $(VENV)/.has-test
	$(PIP) --no-deps fairseq fairscale
	touch $@

# In a folder of its own, which one test puts in front of the current version. The Trainer imports datasets, which TRL
# brings, and the current one needs a newer huggingface_hub.
$(VENV)/.has-transformers-4: | $(VENV)/.has-torch
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(VENV)/transformers-4 \
		transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1 requests urllib3 charset-normalizer certifi \
		datasets==4.0.0
	touch $@

# The oldest that pyproject.toml allows. One test puts them in front, together with transformers 4.
$(VENV)/.has-oldest-trainers: | $(VENV)/.has-torch
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(VENV)/oldest-trainers \
		accelerate==1.3.0 lightning==2.4.0 pytorch-lightning==2.4.0
	touch $@

$(VENV)/.has-%: $(BUILD_INPUTS) | $(VENV)/.has-torch
	$(PIP) --editable ".[$*]"
	touch $@
