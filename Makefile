# `make lab` and `make test` do all their own set-up. They need only Python 3.11 or newer.

BIN := .venv/bin
# Node.js is in the environment too, and npm's scripts look for it on PATH.
RUN := env PATH="$(CURDIR)/$(BIN):$$PATH"
NPM := $(RUN) npm --prefix extension

.PHONY: lab test lint environment viewer browser
.NOTPARALLEL:

lab: viewer
	$(RUN) python -m jupyterlab notebooks/tour.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS)

test: lint viewer browser
	$(NPM) test
	$(RUN) python -m pytest $(PYTEST_FLAGS)

lint: extension/node_modules/.package-lock.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(NPM) run check

# Bundling takes a second, so it is done every time and can never be stale.
viewer: extension/node_modules/.package-lock.json
	$(NPM) run build

# npm writes this file last.
extension/node_modules/.package-lock.json: extension/package.json extension/package-lock.json | environment
	$(NPM) ci --include=dev --no-audit --no-fund

environment:
	@sh scripts/environment.sh

browser: environment
	@sh scripts/browser.sh
