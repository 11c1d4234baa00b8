# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
DEPLOY_VENV ?= .venv-deploy
PROGRAMS_VENV ?= .venv-programs
PYTEST_ARGS ?=
SOAK_ARGS ?=
FUZZ_ARGS ?=
CARDS ?= t4 a100 l4 h100 rtx5090
NEON_TESTS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints/tested.txt
# Installing compiles the C kernels, so a change to any of these installs again.
BUILD_INPUTS := pyproject.toml setup.py src/tokenmill/kernels/cpu/variants.py \
	$(wildcard src/tokenmill/kernels/cpu/native/*.[ch])

.PHONY: run test lint format docs surface test-cards test-neon test-batch test-soak soak test-ray test-training test-doctor test-deploy test-programs test-oldest
.PHONY: test-slow test-asan test-sanitizer test-lies fuzz

run: $(VENV)/.installed
	$(BIN)/python tools/first_run.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(PYTEST_ARGS)

# The rest of the suite: real weights, Triton's interpreter, a browser, and the longest tests of servers.
test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m slow $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python tools/reference_pages.py

surface: $(VENV)/.installed
	$(BIN)/python -m tools.surface

# Compiles the GPU kernels for each card, with no GPU, and checks their shared memory.
test-cards: $(VENV)/.installed-dev
	printf '%s\n' $(CARDS) | xargs -n 1 -P 2 $(BIN)/python -m tests.kernels.compile_for_card

# The C kernels for Arm, emulated. On Debian: apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
test-neon: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/kernels/neon/under_qemu.py -k "$(NEON_TESTS)" $(PYTEST_ARGS)

# Batch jobs that are killed and resumed, long files, and real engines.
test-batch: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/batch/survival.py $(PYTEST_ARGS)

# Replacing weights and sleep, over every family, with ranks and replicas, and in the server.
test-training: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/core/training/every_model.py $(PYTEST_ARGS)

# The C kernels under gcc's AddressSanitizer and UBSan. This and the next three are described in docs/testing.md.
test-asan: $(VENV)/.installed-dev
	$(BIN)/python -m tests.sanitizers.address $(PYTEST_ARGS)

# The GPU kernels under memcheck. It needs a card, and compute-sanitizer from the CUDA toolkit.
# cuda-bindings asks the driver for functions that it lacks, and each refusal would count as an error.
test-sanitizer: $(VENV)/.installed-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
		$(BIN)/python -m pytest tests/sanitizers/on_gpu.py $(PYTEST_ARGS)

# Checkpoints whose files disagree, of every family and format.
test-lies: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 tests/lies/every_lie.py $(PYTEST_ARGS)

fuzz: $(VENV)/.installed-dev
	$(INSTALL) "atheris>=3,<4"
	$(BIN)/python -m tests.fuzz.run $(FUZZ_ARGS)

# Ranks on a Ray cluster of two nodes, which it starts on loopback.
test-ray: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/core/ranks/on_ray.py $(PYTEST_ARGS)

# The doctor's figures beside those of starts with ranks, or with little memory.
test-doctor: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/doctor/beside_starts.py $(PYTEST_ARGS)

# A real server under hard traffic, such as: make soak SOAK_ARGS="--seconds 1800 --seed 1 --family gemma4_text"
soak: $(VENV)/.installed-dev
	$(BIN)/python -m tools.soak $(SOAK_ARGS)

# A few seconds of that, on a sound server and on servers with planted faults.
test-soak: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/soak/check_soak.py $(PYTEST_ARGS)

# The recipes in deploy/. On Debian: apt-get install prometheus python3-dev python3-venv
test-deploy: $(VENV)/.installed-dev $(DEPLOY_VENV)/.installed
	$(DEPLOY_VENV)/bin/python -m pytest tests/deploy/check_schemas.py $(PYTEST_ARGS)
	$(BIN)/python -m pytest tests/deploy/check_recipes.py tests/deploy/check_monitoring.py $(PYTEST_ARGS)

# lm-evaluation-harness, LangChain and TRL, unmodified.
test-programs: $(PROGRAMS_VENV)/.installed
	$(PROGRAMS_VENV)/bin/python -m pytest tests/programs/check_*.py $(PYTEST_ARGS)

# The lower bound of every dependency, on the oldest Python.
test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python -m pytest $(PYTEST_ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) constraints/tested.txt | $(BIN)/pip
	@echo "Installing Tokenmill and its dependencies in $(VENV); the first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

# A CUDA build of torch pins its own Triton. A CPU build brings none, and gets the one that the kernels are tested with.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip show --quiet triton 2>/dev/null || $(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	$(INSTALL) --editable ".[dev]"
	@touch $@

$(OLDEST_VENV)/.installed: $(BUILD_INPUTS) constraints/oldest.txt
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet --constraint constraints/oldest.txt \
		--editable ".[otel]" transformers pytest hypothesis scipy openai anthropic jsonschema
	@touch $@

$(DEPLOY_VENV)/.installed: tests/deploy/validators.txt
	$(PYTHON) -m venv $(DEPLOY_VENV)
	$(DEPLOY_VENV)/bin/python -m pip install --quiet --no-compile --requirement $<
	@touch $@

# A .pth file shows it the project's environment, so that torch is not downloaded twice.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(PROGRAMS_VENV)/.installed: tests/programs/requirements.txt | $(VENV)/.installed-dev
	$(BIN)/python -m venv $(PROGRAMS_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(PROGRAMS_VENV)/bin/python $(SITE_PACKAGES))/project.pth"
	$(PROGRAMS_VENV)/bin/python -m pip install --quiet --constraint constraints/tested.txt --requirement $<
	@touch $@
