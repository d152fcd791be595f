name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  pinned:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-latest
            python: "3.11"
          - os: macos-latest
            python: "3.13"
          - os: windows-latest
            python: "3.13"
            # These fork, send signals or stand in for SLURM.
            options: >-
              --ignore tests/pipeline/test_clusters.py
              --ignore tests/pipeline/test_distributed.py
              --ignore tests/pipeline/test_faults.py
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install from wheels alone, and run the demo
        run: |
          python -m pip install --only-binary :all: --constraint constraints.txt .
          pmam demo "$RUNNER_TEMP/demo"
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - if: runner.os == 'Linux'
        run: ruff check . && ruff format --check . && mypy && lint-imports
      - run: pytest --numprocesses auto --dist worksteal ${{ matrix.options }}

  newest:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      # The tests' reference metrics hold pandas and NumPy back, so only a plain install has the newest of those.
      - name: Install as a user does, and run the demo
        run: |
          python -m venv "$RUNNER_TEMP/plain"
          "$RUNNER_TEMP/plain/bin/pip" install --no-cache-dir --only-binary :all: .
          "$RUNNER_TEMP/plain/bin/pmam" demo "$RUNNER_TEMP/demo"
          rm -r "$RUNNER_TEMP/plain"
      - run: make test-newest
