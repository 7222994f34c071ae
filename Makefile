PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet
CORE_SOURCES := setup.py pyproject.toml $(wildcard csrc/* fastbatch/_core/*.pyx fastbatch/_core/*.pxd)
# A second environment, which has transformers 4 and takes everything else from the first, but for `kernels`,
# which needs a newer hub client than transformers 4 allows.
TRANSFORMERS_4 := $(VENV)/transformers4
# A third, with DeepSpeed, which accelerate would otherwise import in every test.
DEEPSPEED := $(VENV)/deepspeed
OLD_DEEPSPEED := $(VENV)/old-deepspeed
# A fourth, over the second, with the lowest torch and TRL that pyproject.toml allows.
LOWEST := $(VENV)/lowest
lowest = $(1)==$(shell sed -n 's/.*"$(1)>=\([0-9.]*\)".*/\1/p' pyproject.toml)
PACKAGES := 'import sysconfig; print(sysconfig.get_path("purelib"))'
IN_PARALLEL := --numprocesses 2 --dist loadfile
# pytest-benchmark warns beside xdist, and the tests time nothing.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -p no:benchmark
PYTEST_ON_4 := OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(TRANSFORMERS_4)/bin/python -m pytest -q -p timeout -p xdist
ON_4 := tests/models tests/adapters tests/comparing
PYTEST_ON_LOWEST := OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LOWEST)/bin/python -m pytest -q -p timeout
ON_LOWEST := $(wildcard tests/*/test_upstream.py) tests/adapters/test_versions.py
REMAKE_TABLES := $(if $(filter --record,$(ARGS)),$(BIN)/python bench/results.py)
SANITIZED := $(abspath build/sanitized)
VERSIONS ?= 3.10 3.11 3.12 3.13 3.14
PYTHONS ?= $(addprefix python,$(VERSIONS))

.PHONY: demo test test-all slow engines lint sanitize wheel wheels cross-wheels test-arm test-windows recipes bench races gpu

demo: $(VENV)/.package
	$(BIN)/fastbatch demo

test: $(VENV)/.tools
	$(PYTEST) $(IN_PARALLEL) -m "not slow" $(ARGS)

test-all: test slow lint sanitize wheel

# The slow tests, the others again on transformers 4, a few on the lowest torch and TRL, and ZeRO 3.
slow: $(VENV)/.tools $(TRANSFORMERS_4)/.installed $(LOWEST)/.installed $(DEEPSPEED)/.installed
	$(PYTEST) $(IN_PARALLEL) -m slow
	$(PYTEST_ON_4) $(IN_PARALLEL) -m "not slow" $(ON_4)
	$(PYTEST_ON_LOWEST) $(ON_LOWEST)
	$(DEEPSPEED)/bin/python -m pytest -q tests/adapters/test_engines.py tests/adapters/test_merged_ranks.py -k zero3

# What `make test-all` leaves out: ZeRO 1 and 2, and the slow tests on transformers 4.
engines: $(VENV)/.tools $(TRANSFORMERS_4)/.installed $(DEEPSPEED)/.installed $(OLD_DEEPSPEED)/.installed
	$(PYTEST_ON_4) $(IN_PARALLEL) -m slow $(ON_4)
	$(DEEPSPEED)/bin/python -m pytest -q tests/adapters/test_engines.py
	$(OLD_DEEPSPEED)/bin/python -m pytest -q tests/adapters/test_engines.py -k offload

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Linux with gcc. The core's tests under AddressSanitizer and UBSan, and the kernels' tests on the other SIMD path too.
sanitize: $(VENV)/.tools
	$(CC) -std=c11 -O2 -fsyntax-only -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Wvla -Werror csrc/*.c
	rm -rf $(SANITIZED)
	FASTBATCH_SANITIZE=1 $(BIN)/python setup.py --quiet build --build-lib $(SANITIZED) --build-temp $(SANITIZED)/objects
	cd $(SANITIZED) && for run in baseline:tests/core best:tests; do \
	  FASTBATCH_SIMD=$${run%:*} PYTHONPATH=$(SANITIZED) PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	  LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	  $(abspath $(BIN))/pytest -q --capture=sys $(CURDIR)/$${run#*:} --core-only || exit 1; \
	done

# A wheel built from the sdist, and the core's tests on it, outside the checkout and without torch.
wheel: $(VENV)/.tools
	.ci/check-wheel $(BIN)/python $(BIN)/python

# Every platform's wheels, in dist/release, as in: make wheels VERSIONS="3.10 3.14"
# This machine's are built and tested with PYTHONS, by default python3.10 and so on.
wheels: $(VENV)/.tools cross-wheels
	$(PIP) auditwheel patchelf
	.ci/check-wheel $(BIN)/python $(PYTHONS)
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist/release dist/*.whl

# Those for Arm Linux, Windows and macOS alone. It needs micromamba.
cross-wheels: $(VENV)/.tools
	$(PIP) ziglang 'wheel>=0.40'
	$(BIN)/python .ci/cross_build.py $(VERSIONS) $(if $(PLATFORMS),--platforms $(PLATFORMS))

# The core's tests on wheels of cross-wheels, under qemu and under wine. .ci/check-emulated names what they need.
test-arm: PLATFORM := linux-aarch64
test-windows: PLATFORM := win-64
test-arm test-windows: $(VENV)/.tools
	for version in $(VERSIONS); do .ci/check-emulated $(abspath $(BIN))/python $(PLATFORM) $$version $(ARGS) || exit 1; done

# Every recipe of the manual, outside the checkout, on the last commit as installed from a wheel and from a git URL.
recipes: $(VENV)/.tools
	.ci/check-recipes $(abspath $(BIN))/python

bench: $(VENV)/.bench
	$(BIN)/pytest -q bench/micro $(ARGS)
	$(REMAKE_TABLES)

# bench/README.md says where to get their data.
races: $(VENV)/.tools
	$(BIN)/pytest -q bench/races $(ARGS)
	$(REMAKE_TABLES)

# The CUDA tests and the GPU races. It installs nothing: `make gpu ARGS=--help` names what it needs.
gpu: GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	$(if $(filter --help,$(ARGS)),,$(GPU_PYTHON) -c 'import fastbatch._core.plans' || $(GPU_PYTHON) setup.py --quiet build_ext --inplace)
	PYTHONPATH="$(CURDIR):$(CURDIR)/bench$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m gpu $(ARGS)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0 'setuptools>=77' wheel 'Cython>=3.1'
	touch $@

$(VENV)/.package: $(VENV)/.created $(CORE_SOURCES)
	$(PIP) --no-build-isolation --editable '.[hf,plot]'
	touch $@

$(VENV)/.bench: $(VENV)/.package
	$(PIP) pytest pytest-timeout pytest-benchmark trl
	touch $@

$(VENV)/.tools: requirements-dev.txt $(VENV)/.package
	$(PIP) --requirement requirements-dev.txt
	touch $@

$(TRANSFORMERS_4)/.installed: $(VENV)/.tools
	$(BIN)/python -m venv --clear --without-pip $(TRANSFORMERS_4)
	echo "import site, sys; sys.modules['kernels'] = None; site.addsitedir('$$($(BIN)/python -c $(PACKAGES))')" >"$$($(TRANSFORMERS_4)/bin/python -c $(PACKAGES))/main.pth"
	$(TRANSFORMERS_4)/bin/python -m pip install --quiet --no-warn-conflicts transformers==4.57.6 'datasets==4.4.*'
	touch $@

$(LOWEST)/.installed: $(TRANSFORMERS_4)/.installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(TRANSFORMERS_4)/bin/python -c $(PACKAGES))')" >"$$($(@D)/bin/python -c $(PACKAGES))/main.pth"
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts --no-compile $(call lowest,torch) $(call lowest,trl) 'datasets==4.7.*'
	touch $@

$(DEEPSPEED)/.installed: VERSION := 0.20
$(OLD_DEEPSPEED)/.installed: VERSION := 0.18
$(DEEPSPEED)/.installed $(OLD_DEEPSPEED)/.installed: $(VENV)/.tools
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python -c $(PACKAGES))')" >"$$($(@D)/bin/python -c $(PACKAGES))/main.pth"
	$(@D)/bin/python -m pip install --quiet 'deepspeed==$(VERSION).*'
	touch $@
