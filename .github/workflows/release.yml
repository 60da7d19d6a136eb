name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: make dist
      - name: The tag names this version, and the source package builds
        run: pip wheel --no-deps --wheel-dir "$RUNNER_TEMP" "dist/warpsmith-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  try:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # It has glibc 2.28.
    container: almalinux:8
    timeout-minutes: 30
    steps:
      - run: dnf install -y bzip2 tar
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: user
          create-args: -c conda-forge python=3.10 clang=22 lld=22
      - run: scripts/try-wheels.sh dist
        shell: bash -el {0}

  draft:
    needs: [test, try]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file CHANGELOG.md dist/*
        env:
          GH_TOKEN: ${{ github.token }}
