name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The oldest and the newest Python and torch, and both releases of ExecuTorch. ExecuTorch 1.6
  # pins torch 2.15, so the newest torch runs without it and skips the tests of `.pte` files.
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: torch==2.13.0, pte: executorch==1.5.1, targets: test lint docs }
          - { python: "3.12", torch: torch==2.15.0, pte: executorch==1.6.0, targets: test }
          - { python: "3.14", torch: torch, pte: "", targets: test }
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements/*.txt
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: echo "${{ matrix.torch }}" > requirements/torch.txt
      - run: echo "${{ matrix.pte }}" > requirements/pte.txt
      - run: make --keep-going ${{ matrix.targets }}

  # The MPS tests on the real MPSGraph. `make test` would need QNN, which has no macOS wheel.
  apple-silicon:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-latest]
    runs-on: ${{ matrix.runner }}
    # On these runners macOS 26 has faults of its own, such as a linear layer that drops its bias.
    continue-on-error: ${{ matrix.runner != 'macos-15' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: pip install -r requirements/torch.txt ".[testing]" ./plugins/mps pytest pytest-xdist
      - run: offramp conform mps --report report.md
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: hardware-report-${{ matrix.runner }}
          path: report.md
      - name: Fail rather than pass on the simulator
        if: ${{ !cancelled() }}
        run: grep '^\*\*REAL ENGINE' report.md
      # In workers, so that an abort inside MPSGraph fails one test and names it.
      - run: python -m pytest -n 2 --max-worker-restart 100 plugins/mps tests/sdk/test_kernels.py
        if: ${{ !cancelled() }}
      - run: offramp conform mps --all
        if: ${{ !cancelled() }}
