# Every target installs what it needs into .venv/ and .tools/. See docs/contributing.md.
# A distribution's Python is an optimised build, which saves the tests a sixth of their time.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
BIN := .venv/bin
VENV := .venv/installed
LAB := .tools/lab/installed
SEAL := tests/lab/seal
SHELLCHECK := .tools/shellcheck/usr/bin/shellcheck
SCRIPTS := $(shell grep -rlE '^.!(/bin/sh|/usr/bin/env bash)$$' .ci packaging tests/dist/run tests/lab/seal tests/lab/unpack-debs)

.PHONY: help demo test lint lab compat test-live bench dist test-dist lint-workflows clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: lab ## get certificates in the sealed lab, with no account
	@$(SEAL) $(BIN)/python -m tests.demo

test: lab ## unit, end-to-end and conformance tests
	$(BIN)/pytest

lint: $(VENV) $(SHELLCHECK) ## ruff on all code, strict mypy on the source, shellcheck on the scripts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(dir $(SHELLCHECK)):$$PATH" shellcheck --external-sources --check-sourced $(SCRIPTS)

lab: $(VENV) $(LAB) ## only install

compat: lab ## the tests on each supported certbot and lego, and on Traefik
	$(BIN)/python -m tests.compat $(ONLY)

test-live: $(VENV) ## conformance against the real FreeNS (FREENS_API_KEY, FREENS_TEST_ZONE)
	$(BIN)/pytest tests/conformance --live -n 0 -s --tb=short

bench: lab ## the figures in docs/performance.md
	@$(SEAL) $(BIN)/python -m tests.bench $(ONLY)

dist: $(VENV) ## wheel, sdist, Debian package and lego-freens.pyz in dist/
	packaging/build $(BIN)

test-dist: lab dist ## install those packages and follow the manual with them (needs root)
	tests/dist/run $(BIN)

lint-workflows: ## actionlint, from PATH or conda-forge
	@command -v actionlint >/dev/null || test -d .tools/actionlint || \
		micromamba create -q -y -p "$(CURDIR)/.tools/actionlint" -c conda-forge actionlint
	PATH="$$PATH:.tools/actionlint/bin" actionlint -verbose

clean: ## remove all that the other targets made
	rm -rf .venv .tools build dist *.egg-info

$(VENV): setup.cfg
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || packaging/apt-install python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

$(LAB): tests/lab/unpack-debs Makefile
	@if command -v apt-get >/dev/null; then \
		echo "Unpacking the lab's programs into $(@D)"; \
		$< $(@D) curl iproute2 lego nftables nginx nsd openssl pebble unbound && \
		$< $(@D) --suite trixie acme.sh promtool && touch $@; \
	else echo "No apt-get: put the programs that docs/contributing.md lists on PATH"; fi

$(SHELLCHECK):
	@if command -v apt-get >/dev/null; then tests/lab/unpack-debs .tools/shellcheck shellcheck; fi
