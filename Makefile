# Each target but `accelerator` sets up a virtual environment of its own under .venv/ the first time it runs.
# `make test PYTHON=python3.13` chooses the interpreter; ARGS goes to the program that is run.
PYTHON ?= python3
VENV := .venv/$(shell $(PYTHON) -c 'import sys; print("py%d.%d" % sys.version_info[:2])')

.PHONY: accelerator gpu-counts bench-losses demo test test-slow test-optimised test-stacks lint docs bench bench-attribution bench-hessian bench-minsr bench-privacy study check-wheel
.PRECIOUS: $(VENV)-%/ready

demo: $(VENV)-examples/ready
	$(<D)/bin/python examples/demo.py $(ARGS)

test: $(VENV)-dev/ready
	$(<D)/bin/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: $(VENV)-dev/ready
	$(<D)/bin/python -m pytest -q -n 2 --dist loadfile -m slow $(ARGS)

# The quick tests, compiled as users compile. Otherwise XLA's optimisations are off, for speed.
test-optimised: $(VENV)-dev/ready
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 $(<D)/bin/python -m pytest -q -n 2 --dist loadfile -m "not slow" $(ARGS)

# Tunix and keras-hub, which bring TensorFlow. It downloads two pretrained models.
test-stacks: $(VENV)-stacks/ready
	$(<D)/bin/python -m pytest -q --disable-warnings tests/stacks $(ARGS)

lint: $(VENV)-dev/ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

docs: $(VENV)-docs/ready
	$(<D)/bin/mkdocs build --strict

bench: $(VENV)-bench/ready
	PYTHONPATH=benchmarks $(<D)/bin/python -m speed $(ARGS)

# Uses PYTHON as it is, since only its owner knows which build of JAX suits the device.
accelerator:
	PYTHONPATH=.:benchmarks$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m accelerator $(ARGS)

# Compiles for H100s without a card, on Linux with Python 3.12 or later.
gpu-counts: $(VENV)-gpu-counts/ready
	JAX_PLATFORMS=cpu PYTHONPATH=benchmarks $(<D)/bin/python -m accelerator.counts $(ARGS)

# Cuts random loss programs, and counts how many are right, refused and wrong.
bench-losses: $(VENV)-dev/ready
	$(<D)/bin/python benchmarks/losses.py $(or $(ARGS),1000:3000)

bench-hessian: $(VENV)-examples/ready
	$(<D)/bin/python benchmarks/hessian.py products $(ARGS)
	$(<D)/bin/python benchmarks/hessian.py memory $(ARGS)

bench-minsr: $(VENV)-bench/ready
	$(<D)/bin/python benchmarks/minsr.py $(ARGS)

bench-privacy: $(VENV)-examples/ready
	PYTHONPATH=.:benchmarks $(<D)/bin/python benchmarks/privacy.py $(ARGS)

bench-attribution: $(VENV)-bench-attribution/ready
	$(<D)/bin/python -m benchmarks.attribution $(ARGS)
	$(<D)/bin/python -m benchmarks.attribution.cost

study: $(VENV)-examples/ready
	$(<D)/bin/python -m benchmarks.study $(ARGS)

# Installs a wheel without extras, and takes a step with it outside the checkout.
check-wheel:
	rm -rf dist $(VENV)-wheel
	$(PYTHON) -m venv $(VENV)-wheel
	$(VENV)-wheel/bin/pip wheel -q --no-deps -w dist .
	$(VENV)-wheel/bin/pip install -q dist/*.whl
	cd / && "$(CURDIR)/$(VENV)-wheel/bin/python" -I "$(CURDIR)/examples/bare_array.py"

$(VENV)-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[$*]"
	touch $@
