name: test

on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # Kernels are found by the hash of their source, so old ones do no harm.
      - uses: actions/cache@v4
        with:
          path: |
            target/compiled
            target/kernels
          key: kernels-${{ github.sha }}
          restore-keys: kernels-
      - run: .ci/run
      - run: make demo
