# Every target sets up what it needs. Downloads and server builds are cached outside the checkout.
export TORCH_OTEL_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/torch-otel
export UV_SYSTEM_CERTS = 1
# Without bytecode, every rank of every test would spend five seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
UV := $(TORCH_OTEL_CACHE)/uv/bin/uv
BIN := .venv/bin
FRAMEWORKS := $(TORCH_OTEL_CACHE)/environments/frameworks

.PHONY: demo test test-unit test-frameworks test-gpu test-torch lint reference record bench bench-accuracy bench-compare bench-diagnosis bench-exits bench-false-alarms bench-gpu bench-layouts bench-long-runs bench-scale bench-serve bench-soak bench-watch versions servers simulated-gpu

demo: .venv/product
	$(BIN)/torch-otel demo

test: .venv/development servers simulated-gpu
	$(BIN)/pytest -n 4 --dist loadfile $(ARGS)

test-unit: .venv/development
	$(BIN)/pytest -n 2 --dist loadfile -q tests/unit $(ARGS)

# One job at a time, on a quiet host.
test-frameworks: $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(FRAMEWORKS)
	$(UV) pip install --quiet --python $(FRAMEWORKS) --editable . --group test --group large-frameworks
	$(FRAMEWORKS)/bin/pytest --live tests/unit/verdicts/test_frameworks.py $(ARGS)

test-gpu: .venv/development
	TORCH_OTEL_GPU=real $(BIN)/pytest --live tests/integration/gpu tests/unit/verdicts/test_gpu*.py benchmarks/accuracy/test_gpu.py $(ARGS)

test-torch: .venv/development
	TORCH_OTEL_TORCH_SUITE=all $(BIN)/pytest -s tests/integration/test_torch_suite.py $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: .venv/development
	$(BIN)/python docs/reference/generate.py

bench: .venv/development servers
	$(UV) pip install --quiet --python .venv psutil torchtel==0.0.3 traceml-ai==0.5.0
	$(BIN)/python -m benchmarks.overhead $(ARGS)
	$(BIN)/python -m benchmarks.stack_sampling

# One job at a time, on a quiet host.
bench-accuracy: .venv/development servers simulated-gpu
	$(BIN)/pytest --live tests/unit/verdicts benchmarks/accuracy $(ARGS)

record: .venv/development simulated-gpu
	$(BIN)/pytest --record tests/unit/verdicts $(ARGS)

bench-compare: .venv/development
	$(BIN)/python -m benchmarks.comparison $(ARGS)

bench-diagnosis: .venv/development
	$(UV) pip install --quiet --python .venv traceml-ai==0.5.0
	$(BIN)/python -m benchmarks.diagnosis
	$(BIN)/python -m benchmarks.bottlenecks $(ARGS)

bench-exits: .venv/development
	$(BIN)/python -m benchmarks.exits $(ARGS)

bench-false-alarms: .venv/development
	$(BIN)/python -m benchmarks.false_alarms $(ARGS)

bench-gpu: .venv/development
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench-layouts: .venv/development
	$(BIN)/python -m benchmarks.layouts $(ARGS)
	$(BIN)/python -m benchmarks.replay

bench-long-runs: .venv/development
	$(BIN)/python -m benchmarks.long_runs $(ARGS)
	$(BIN)/python -m benchmarks.large_trace

bench-scale: .venv/development servers
	$(BIN)/python -m benchmarks.scale $(ARGS)

bench-serve: .venv/development
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-soak: .venv/development
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench-watch: .venv/development servers
	$(BIN)/python -m benchmarks.watching

versions: $(UV)
	UV=$(UV) .ci/versions $(ARGS)

# Where they can't be had, the tests that need them skip and say why.
servers:
	-tests/servers/fetch
	-tests/servers/build

simulated-gpu: .venv/development
	-$(BIN)/python -m tests.support.gpu >/dev/null

$(UV):
	$(PYTHON) -m venv $(TORCH_OTEL_CACHE)/uv
	$(TORCH_OTEL_CACHE)/uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: | $(UV)
	$(UV) venv --quiet --python $(PYTHON) .venv

.venv/product: pyproject.toml .venv/pyvenv.cfg
	$(UV) pip install --python .venv --editable .
	touch $@

.venv/development: pyproject.toml .venv/pyvenv.cfg
	$(UV) pip install --python .venv --editable . --group lint --group test --group frameworks
	$(UV) pip install --python .venv --no-deps torchrec==1.9.2
	touch $@ .venv/product
