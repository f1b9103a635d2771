# `make lab` and `make test` do all their own set-up. They need only Python 3.11 or newer.

BIN := .venv/bin
# Node.js is in the environment too, and npm's scripts look for it on PATH.
RUN := env PATH="$(CURDIR)/$(BIN):$$PATH"
NPM := $(RUN) npm --prefix extension

.PHONY: lab test site lint environment viewer browser
.NOTPARALLEL:

lab: viewer
	$(RUN) python -m jupyterlab notebooks/tour.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS)

test: lint viewer browser
	$(NPM) test
	$(RUN) python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_FLAGS)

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
