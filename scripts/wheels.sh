#!/usr/bin/env bash
# Usage: wheels.sh x86_64 | aarch64
# Builds that kind of wheel into dist/, on an x86-64 machine. Zig links against glibc 2.28.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh wheels
export PATH=$PWD/.toolchain/wheels/bin:$PATH
bin=$PWD/.toolchain/venv/bin

package() {
  rm -f dist/warpsmith*"$1".whl
  "$bin/maturin" build --release --locked --zig --compatibility manylinux_2_28 --target "$1-unknown-linux-gnu" --out dist
}

# Fails if a library needs more than glibc 2.28.
audit() {
  local wheel report
  for wheel in dist/warpsmith*"$1".whl; do
    report=$(auditwheel show "$wheel" | tr '\n' ' ')
    if [[ $report != *"consistent with the following platform tag: \"manylinux_2_28_$1\""* ]]; then
      echo "$report" >&2
      exit 1
    fi
  done
}

case ${1-} in
  x86_64)
    package x86_64
    cargo build --release --locked --package warpsmith-emulator
    (cd emulator && "$bin/hatchling" build --target wheel --directory ../dist)
    audit x86_64
    ;;
  aarch64)
    # This Rust has the standard library for Arm, which the machine's own may lack.
    scripts/setup.sh arm
    PATH=$PWD/.toolchain/arm/bin:$PATH CARGO_TARGET_DIR=target/arm package aarch64
    audit aarch64
    ;;
  *)
    echo "usage: wheels.sh x86_64 | aarch64" >&2
    exit 2
    ;;
esac
