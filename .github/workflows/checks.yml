name: Checks

on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-24.04
    # The lab's programs and the package are Debian's. Privileged, for the lab's namespaces.
    container:
      image: debian:12
      options: --privileged
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets: [lint test-full, test-dist, compat ONLY="lego-4.35 --full"]
    steps:
      - run: apt-get update && apt-get install --yes ca-certificates git make python3-venv
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the tests run earlier releases
      - run: git config --global --add safe.directory "$PWD"
      - run: make ${{ matrix.targets }}
      - if: matrix.targets == 'test-dist'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  certbots:
    runs-on: ubuntu-24.04
    # Debian 12, with the version of Python that tests/compat.py uses for this certbot.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --privileged
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { certbot: "1.12.0", python: "3.9" }
          - { certbot: "1.21.0", python: "3.10" }
          - { certbot: "2.1.0", python: "3.11" }
          - { certbot: "2.9.0", python: "3.12" }
          - { certbot: "newest", python: "3.13" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the tests run earlier releases
      - run: git config --global --add safe.directory "$PWD"
      - run: make compat ONLY="certbot-${{ matrix.certbot }} --full"

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build -f packaging/Dockerfile -t certbot-dns-freens .
      - run: docker run --rm certbot-dns-freens plugins | grep dns-freens
      - run: docker run --rm --entrypoint python certbot-dns-freens -c 'import certbot_dns_freens.relay.web'
