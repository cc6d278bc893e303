name: test

on:
  push:
    branches: [main]
  pull_request:
  # These two try the newest release of each library, past the caps in pyproject.toml.
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04] # macos-15 is arm64, and runs MLX on Metal
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Lift the caps on libraries
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: perl -pi -e 's/,<[0-9.]+//' pyproject.toml
      # Tests that need the reference data in ../shared skip here.
      - run: make test
      - name: List the installed releases
        if: "!cancelled()"
        run: .venv/bin/python -m pip freeze
      - run: .venv/bin/mlxmoe doctor
      - run: make test-real
      # A hosted runner's GPU is virtual and shared, so only the ratio to mlx-lm means much.
      - name: Benchmark beside mlx-lm
        if: runner.os == 'macOS' && !cancelled()
        env:
          MLXMOE_HOME: ${{ runner.temp }}/mlxmoe
        run: |
          mkdir -p "$MLXMOE_HOME/benchmarks"
          .venv/bin/mlxmoe doctor --json > "$MLXMOE_HOME/benchmarks/doctor.json"
          .venv/bin/mlxmoe bench --mlx-lm --rounds 3 --tag "${{ matrix.os }}"
      - uses: actions/upload-artifact@v4
        if: runner.os == 'macOS' && !cancelled()
        with:
          name: bench-${{ matrix.os }}
          path: ${{ runner.temp }}/mlxmoe/benchmarks
      - run: make lint
        if: runner.os == 'Linux'
