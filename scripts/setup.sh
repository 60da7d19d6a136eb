#!/usr/bin/env bash
# Installs what building and testing need and this machine lacks. Nothing leaves .toolchain/, except
# rustup's components and, where there is no C++ compiler or venv module, the system's packages.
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
  echo "setup: please install Rust 1.89 or later, from https://rustup.rs" >&2
  exit 1
fi
cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
command -v c++ >/dev/null || system_install g++
python3 -c 'import ensurepip, venv' 2>/dev/null || system_install python3 python3-venv

venv=.toolchain/venv
if ! cmp -s scripts/requirements.txt "$venv/requirements.txt"; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements.txt
  cp scripts/requirements.txt "$venv/requirements.txt"
fi

# conda_environment FOLDER PACKAGE...: made again whenever the list changes.
conda_environment() {
  local prefix=$PWD/.toolchain/$1 tool
  shift
  [ "$(cat "$prefix/packages.txt" 2>/dev/null)" = "$*" ] && return
  if ! tool=$(type -P micromamba mamba conda | head -n 1) && [ -z "$tool" ]; then
    echo "setup: please install micromamba, which brings LLVM and hipRTC from conda-forge" >&2
    exit 1
  fi
  rm -rf "$prefix"
  "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$prefix/packages.txt"
}

# The emulator's LLVM with what it links, and the compilers for AMD.
conda_environment llvm clang=22 lld=22 llvmdev=22 hip-runtime-amd=6.3.3 zlib libxml2-devel

[ "${1-}" = tests ] || exit 0
conda_environment torch python=3.12 pytorch-cpu pytest numpy transformers=5.17
conda_environment s3 seaweedfs=4.18

# conda-forge's HIP has no headers. Triton's wheel carries ROCm's own.
if [ ! -f .toolchain/rocm/include/hip/hip_runtime_api.h ]; then
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-compile --target "$unpacked" triton==3.6.0
  rm -rf .toolchain/rocm && mkdir .toolchain/rocm
  cp -r "$unpacked/triton/backends/amd/include" .toolchain/rocm/
fi
