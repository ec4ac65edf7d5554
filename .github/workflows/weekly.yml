name: Weekly

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest-certbot:
    runs-on: ubuntu-24.04
    # The lab's programs are Debian's. The container is privileged, for the lab's namespaces.
    container:
      image: python:3.13-bookworm
      options: --privileged
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the tests run earlier releases
      - run: git config --global --add safe.directory "$PWD"
      - run: make compat ONLY="certbot-newest --full"

  live:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    concurrency: live
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install the dependencies, without access to the API key
        run: make .venv/installed
      - name: Run the conformance suite, which skips without the secret
        run: make test-live
        env:
          FREENS_API_KEY: ${{ secrets.FREENS_API_KEY }}
          FREENS_TEST_ZONE: ${{ vars.FREENS_TEST_ZONE }}
