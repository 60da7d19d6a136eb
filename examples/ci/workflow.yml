name: kernels

on: [push, pull_request]

permissions:
  contents: read

jobs:
  four-targets:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    defaults:
      run:
        # A login shell activates the environment.
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: kernels
          create-args: -c conda-forge python=3.12 pip pytorch-cpu numpy pytest clang=22 lld=22
          cache-environment: true
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/pip
            ~/.cache/warpsmith
          key: kernels-${{ github.sha }}
          restore-keys: kernels-
      # These two come only from Warpsmith's release.
      - run: pip install --no-index --find-links "$WHEELS" 'warpsmith[emulator]'
        env:
          WHEELS: ${{ vars.WARPSMITH_WHEELS }}
      - run: pip install nvidia-cuda-nvrtc
      - run: WARPSMITH_RECORD=used.toml pytest
      - run: warpsmith spills used.toml
