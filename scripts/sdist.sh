#!/usr/bin/env bash
# Usage: sdist.sh FOLDER
# Builds the source package into FOLDER. Fails if cargo, which wants every target's file, cannot read it.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

.toolchain/venv/bin/maturin sdist --out "$scratch"
tar -xzf "$scratch"/*.tar.gz -C "$scratch" --strip-components 1
cargo fetch --quiet --target "$(rustc --print host-tuple)" --manifest-path "$scratch/Cargo.toml"
mkdir -p "$1"
mv "$scratch"/*.tar.gz "$1"
