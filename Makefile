PYTHON ?= python3
BIN := .venv/bin
KERNEL := $(wildcard src/discreta/aquarius/lowbit/backends/native/csrc/*)

LONG_TESTS := tests/aquarius/conversion tests/training/test_processes.py tests/training/test_sharding.py
LONG_TESTS += tests/test_users_files.py
ON_EACH_CORE := -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-long test-release test-browser lint lint-web examples test-cuda test-cuda-paper test-cuda-simulated test-sanitizers test-other-cpus test-install test-oldest

demo: .venv/installed  ## train both models on the embedded digits
	$(BIN)/discreta didicm train
	$(BIN)/discreta aquarius train

test: .venv/installed  ## one process on each core, up to four
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(ON_EACH_CORE) $(addprefix --ignore=,$(LONG_TESTS))

test-long: .venv/installed  ## whole conversions, training on several ranks, and every command on a user's folder
	OMP_NUM_THREADS=1 $(BIN)/pytest -q $(ON_EACH_CORE) $(LONG_TESTS)

test-release: .venv/installed  ## what each release stored still opens, resumes and gives the same
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/release

test-browser: .venv/installed  ## the pages of `serve` and `export --web`; needs chromium, chromium-driver and npm
	$(BIN)/pytest -q tests/browser

lint: .venv/installed lint-web
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNEL) $(shell git ls-files 'tests/*.h' 'tests/*.cpp' 'benchmarks/*.cpp')
	$(BIN)/python .ci/kernel.py warnings
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lint-web: node_modules/installed  ## the exported page's types, lint and format; needs npm
	npm run --silent lint

examples: .venv/installed  ## the notebooks, examples/ and the README's Python, at reduced size
	$(BIN)/python .ci/examples.py

test-cuda-simulated: .venv/installed  ## compile the Triton kernels; run the `cuda` tests on a simulated device
	if $(BIN)/python -c 'import triton'; then $(BIN)/python .ci/gpu_kernels.py; else echo "skipped: the kernels need Triton"; fi
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -m cuda --simulate-cuda $(ON_EACH_CORE)

test-cuda: .venv/installed  ## on a GPU, within 10 minutes: the tests, both demos and each backend's speed
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

PIECE_SECONDS ?= 570
test-cuda-paper: .venv/installed  ## one piece of the paper's comparison; needs ARGS=/path/to/data
	timeout --foreground --preserve-status --signal=INT --kill-after=25 $(PIECE_SECONDS) $(BIN)/python benchmarks/gpu_paper.py $(ARGS)

test-sanitizers: .venv/installed  ## the native kernel's tests, under AddressSanitizer and UBSan
	$(BIN)/python .ci/kernel.py sanitizers

test-other-cpus: .venv/installed  ## its AMX, VNNI and ARM paths on x86; needs g++-aarch64-linux-gnu and qemu-user
	$(BIN)/python .ci/kernel.py emulated
	$(BIN)/python .ci/kernel.py arm

test-install: .venv/installed  ## both demos from a wheel and from a git URL, outside the checkout
	$(BIN)/python .ci/installs.py fresh

test-oldest: .venv/installed  ## the tests, on the lower bounds in pyproject.toml
	$(BIN)/python .ci/installs.py oldest

node_modules/installed: package.json
	npm install --no-package-lock --ignore-scripts
	touch $@

.venv/installed: pyproject.toml $(KERNEL)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
