# `make lab` and `make test` do all their own set-up. They need only Python 3.11 or newer.

BIN := .venv/bin
# Node.js is in the environment too, and npm's scripts look for it on PATH.
RUN := env PATH="$(CURDIR)/$(BIN):$$PATH"
NPM := $(RUN) npm --prefix extension

PYTEST_OPTIONS = --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

# Keep these in step with pyproject.toml and nbtensor/common/torch_versions.py. A test checks that they are.
OLDEST_TORCH := 2.10.0
NEWEST_TORCH := 2.16.0
VERSION_TESTS := tests/capture tests/replay tests/findings tests/autodiff tests/sandbox tests/monitoring \
	tests/checks tests/why tests/file tests/device tests/test_untested_torch.py
# The tests of what nbtensor patches, which is where versions differ most.
QUICK_VERSION_TESTS := tests/capture/test_checkpoints.py tests/capture/test_custom_ops.py \
	tests/capture/test_function_aliases.py tests/autodiff/test_custom_gradients.py \
	tests/sandbox/test_trace.py tests/test_untested_torch.py

.PHONY: lab test test-versions site lint environment viewer browser
.NOTPARALLEL:

lab: viewer
	$(RUN) python -m jupyterlab notebooks/tour.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS)

test: lint viewer browser
	$(NPM) test
	$(RUN) python -m pytest $(PYTEST_OPTIONS)
	@sh scripts/other_torch.sh $(NEWEST_TORCH) $(QUICK_VERSION_TESTS)

test-versions: viewer
	@sh scripts/other_torch.sh $(OLDEST_TORCH) $(PYTEST_OPTIONS) $(VERSION_TESTS)
	@sh scripts/other_torch.sh $(NEWEST_TORCH) $(PYTEST_OPTIONS) $(VERSION_TESTS)

site: viewer
	$(RUN) python scripts/build_site.py build/site

lint: extension/node_modules/.package-lock.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(NPM) run check

# Bundling takes seconds, so it is done every time and can never be stale. Even an editable install holds
# a copy of the JupyterLab extension, which is renewed here.
viewer: extension/node_modules/.package-lock.json
	$(NPM) run build
	$(NPM) run build:lab
	rm -rf .venv/share/jupyter/labextensions/nbtensor
	cp -R extension/dist/labextensions .venv/share/jupyter/

# npm writes this file last.
extension/node_modules/.package-lock.json: extension/package.json extension/package-lock.json | environment
	$(NPM) ci --include=dev --no-audit --no-fund

environment:
	@sh scripts/environment.sh

browser: environment
	@sh scripts/browser.sh
