#!/usr/bin/env bash
# Installs what building and testing need and this machine lacks. Nothing leaves .toolchain/, except
# rustup's components and, where there is no C linker or venv module, the system's packages.
set -euo pipefail
cd "$(dirname "$0")/.."

system_install() {
  if ! command -v apt-get >/dev/null || [ "$(id -u)" != 0 ]; then
    echo "setup: please install $*" >&2
    exit 1
  fi
  apt-get update -qq && apt-get install -y -qq "$@"
}

if ! command -v cargo >/dev/null; then
  echo "setup: please install Rust 1.88 or later, from https://rustup.rs" >&2
  exit 1
fi
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
command -v cc >/dev/null || system_install gcc libc6-dev
python3 -c 'import ensurepip, venv' 2>/dev/null || system_install python3 python3-venv

venv=.toolchain/venv
if ! cmp -s scripts/requirements.txt "$venv/requirements.txt"; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements.txt
  cp scripts/requirements.txt "$venv/requirements.txt"
fi
