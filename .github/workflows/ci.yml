name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      # A job for each stage, since a runner's disk does not hold three builds of torch.
      matrix:
        stage: [lint, oldest, newest, cuda, rocm, test]
    env:
      PIP_NO_CACHE_DIR: "1"
      CI_TOOLS: /tmp/ci-tools
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        if: matrix.stage != 'lint' && matrix.stage != 'rocm'
        with:
          path: /tmp/ci-tools/cache
          key: ${{ matrix.stage }}-${{ hashFiles('csrc/**', 'fused_wgrad/_build/*.py', '.ci/requirements-*') }}
      # Not for the other stages, where pip would prefer the CPU build to the CUDA one.
      - if: contains(fromJSON('["lint", "rocm", "test"]'), matrix.stage)
        run: echo PIP_FIND_LINKS=https://download.pytorch.org/whl/cpu/torch/ >> "$GITHUB_ENV"
      - if: matrix.stage == 'rocm'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run ${{ matrix.stage }}
