# Every target sets up what it needs, in a .venv* folder of its own.

PYTHON ?= python3
# The newest jax needs Python 3.12.
NEWER_PYTHON ?= $(shell .ci/newer-python)
# Compiling only the modules that get imported saves minutes, provided that Python keeps them.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST = .venv/bin/pytest --numprocesses=auto --maxprocesses=8 --dist=loadfile
# These compile for H100s, which takes the CUDA build of jax but no GPU.
H100_TESTS = tests/attention/test_h100_compile.py tests/attention/test_cudnn.py \
	tests/train/test_planning.py tests/generation/test_h100_compile.py
# Gives --NAME="VALUE", or nothing if the value is empty.
option = $(if $(2),--$(1)="$(2)")

.PHONY: benchmarks demo estimate gpu test test-all lint wheel-check wheels

demo: .venv-demo/ready
	PATH="$(CURDIR)/.venv-demo/bin:$$PATH" .ci/demo runs/demo

# Tests skip where SmolLM2 or ModernBERT-base does not download. With
# FLAXMODELS_REQUIRE_DOWNLOADS=1, as in CI, they fail instead.
test: .venv/ready
	$(PYTEST) -m "not slow"

# The slow tests run one at a time: some hold a full-size model twice.
test-all: test .venv/peers .venv-cuda/ready .venv-newest/ready
	.venv/bin/pytest -m slow
	JAX_PLATFORMS=cpu .venv-cuda/bin/pytest -m slow $(H100_TESTS)
	.venv-newest/bin/pytest tests/attention tests/ops

# Packs what an offline machine lacks for `make gpu`. docs/hardware-runs.md explains both targets.
wheels: .venv-wheels/ready
	@.venv-wheels/bin/python -m benchmarks.machine.wheels $(call option,packages,$(PACKAGES)) \
		$(call option,python-version,$(PYTHON_VERSION)) $(call option,architecture,$(ARCHITECTURE))

# Uses the Python at hand, and neither changes its packages nor needs a network.
gpu:
	@$(PYTHON) -m benchmarks.machine $(PARTS) $(call option,out,$(OUT)) \
		$(call option,minutes,$(MINUTES)) $(call option,rehearse,$(REHEARSE))

benchmarks: .venv/peers
	.venv/bin/python -m benchmarks $(ARGS)

estimate: .venv-cuda/ready
	.venv-cuda/bin/python -m benchmarks.estimate $(ARGS)

# import-linter and mypy do not follow setup.cfg's mapping of folders: they read an installed copy.
lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	rm -rf build/lib build/typed
	.venv/bin/python $(INSTALL) --no-deps --target build/typed .
	cd build/typed && ../../.venv/bin/lint-imports --no-cache --no-logo ../../setup.cfg
	cd build/typed && ../../.venv/bin/mypy --config-file ../../setup.cfg \
		--cache-dir ../../.mypy_cache --package flaxmodels

wheel-check:
	.ci/wheel-check "$(NEWER_PYTHON)"

# torch goes in first, or pip would pick another build to satisfy the packages that need it.
.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) torch==2.13.0
	.venv/bin/python $(INSTALL) --editable '.[test]'
	touch $@

.venv/peers: .venv/ready
	.venv/bin/python $(INSTALL) --editable '.[test,peers]'
	touch $@

.venv-demo/ready: setup.cfg
	$(or $(shell .ci/newer-python 2>/dev/null),$(PYTHON)) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable .
	touch $@

.venv-wheels/ready:
	$(PYTHON) -m venv .venv-wheels
	.venv-wheels/bin/python $(INSTALL) packaging
	touch $@

.venv-cuda/ready: setup.cfg
	"$(NEWER_PYTHON)" -m venv .venv-cuda
	.venv-cuda/bin/python $(INSTALL) --editable . 'jax[cuda13]==0.11.2' hypothesis pytest
	touch $@

# Only this jax interprets the Hopper kernels, and checks splash attention for races.
.venv-newest/ready: setup.cfg
	"$(NEWER_PYTHON)" -m venv .venv-newest
	.venv-newest/bin/python $(INSTALL) --editable . 'jax>=0.12.2' hypothesis pytest
	touch $@
