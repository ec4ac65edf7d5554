# Every target installs what it needs into .venv/ and .tools/. See docs/contributing.md.
# The distribution's Python is an optimized build, which runs the tests about a sixth faster.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
BIN := .venv/bin
VENV := .venv/installed
LAB := .tools/lab/installed
SEAL := tests/lab/seal
SHELLCHECK := .tools/shellcheck/usr/bin/shellcheck
SCRIPTS := $(shell grep -rlE '^.!(/bin/sh|/usr/bin/env bash)$$' .ci packaging tests/dist/run tests/lab/seal tests/lab/unpack-debs)

.PHONY: help demo test test-full lint lab compat test-live bench dist test-dist lint-workflows clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: lab ## get certificates in the sealed lab, without a FreeNS account
	@$(SEAL) $(BIN)/python -m tests.demo

test: lab ## run the unit tests and the main end-to-end tests (about a minute)
	$(BIN)/pytest -n 2 tests/unit
	$(BIN)/pytest -n 6 -m smoke

test-full: lab ## run all unit, end-to-end and conformance tests
	$(BIN)/pytest

lint: $(VENV) $(SHELLCHECK) ## run ruff on all code, mypy on the source, and shellcheck on the scripts
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(dir $(SHELLCHECK)):$$PATH" shellcheck --external-sources --check-sourced $(SCRIPTS)

lab: $(VENV) $(LAB) ## install the virtual environment and the lab's programs

compat: lab ## run tests with each supported version of certbot and lego, and with Traefik
	$(BIN)/python -m tests.compat $(ONLY)

test-live: $(VENV) ## run the conformance tests against the real FreeNS (set FREENS_API_KEY, FREENS_TEST_ZONE)
	$(BIN)/pytest tests/conformance --live -n 0 -s --tb=short

bench: lab ## measure the figures in docs/performance.md
	@$(SEAL) $(BIN)/python -m tests.bench $(ONLY)

dist: $(VENV) ## build the wheel, sdist, Debian package and lego-freens.pyz in dist/
	packaging/build $(BIN)

test-dist: lab dist ## install those packages and follow the manual with them (needs root)
	tests/dist/run $(BIN)

lint-workflows: ## check the GitHub workflows with actionlint, from PATH or conda-forge
	@command -v actionlint >/dev/null || test -d .tools/actionlint || \
		micromamba create -q -y -p "$(CURDIR)/.tools/actionlint" -c conda-forge actionlint
	PATH="$$PATH:.tools/actionlint/bin" actionlint -verbose

clean: ## remove everything that the other targets created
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
