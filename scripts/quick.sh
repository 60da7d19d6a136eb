#!/usr/bin/env bash
# Usage: quick.sh TARGET [FILTER]
# Runs the tests that take seconds. With a FILTER, it runs those of any length whose names hold it.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$1 filter=${2-} out=$PWD/target/quick

# This build reads templates/ when it starts, so cargo has nothing to do after an edit of a kernel.
export WARPSMITH_LIVE_TEMPLATES=1 PYO3_BUILD_EXTENSION_MODULE=1
cargo build --profile quick --locked --workspace --all-features
export WARPSMITH_EMULATOR=$out/libwarpsmith_emulator.so WARPSMITH_CACHE_DIR=$PWD/target/kernels

# The package is its sources and the native module, with no wheel in between.
rm -rf "$out/site" && mkdir "$out/site"
cp -r python/warpsmith "$out/site/"
cp "$out/lib_native.so" "$out/site/warpsmith/_native.abi3.so"
export PYTHONPATH=$out/site

unit_tests() { cargo test --profile quick --locked --all-features --lib -- --quiet "$@"; }
python_tests() { "$TEST_PYTHON" -m pytest --quiet -r fE "$@"; }
cases() { "$out/warpsmith" check --device "emulator:$target" "$@"; }

if [ -z "$filter" ]; then
  # These compile many kernels, or run those of other targets.
  unit_tests --skip compile_tests --skip chips:: --skip faults:: --skip system_scope --skip without_spills
  python_tests -m "not slow"
  cases --sample
else
  unit_tests "$filter"
  # pytest's status for no such test, and a list that is refused as empty, are no failures here.
  python_tests -k "${filter// / and }" || [ $? = 5 ]
  if cases --list --filter "$filter" >/dev/null 2>&1; then cases --pairwise --filter "$filter"; fi
fi
