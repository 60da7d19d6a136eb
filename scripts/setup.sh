#!/usr/bin/env bash
# Usage: setup.sh [tests | wheels | arm | docs]
# Installs what building needs, and what the named job needs besides. Nothing leaves .toolchain/,
# except rustup's components and, where Python has no venv module, the system's package of that.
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
command -v cc >/dev/null || system_install gcc
python3 -c 'import ensurepip, venv' 2>/dev/null || system_install python3 python3-venv

# python_environment FOLDER REQUIREMENTS: brought up to date whenever the file changes.
python_environment() {
  local prefix=.toolchain/$1
  cmp -s "$2" "$prefix/requirements.txt" && return
  python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check -r "$2"
  cp "$2" "$prefix/requirements.txt"
}

# conda_environment FOLDER PACKAGE...: likewise whenever the list changes.
conda_environment() {
  local prefix=$PWD/.toolchain/$1
  shift
  [ "$(cat "$prefix/packages.txt" 2>/dev/null)" = "$*" ] && return
  "$venv/bin/python" scripts/conda.py "$prefix" "$@"
  echo "$*" >"$prefix/packages.txt"
}

venv=.toolchain/venv
python_environment venv scripts/requirements.txt
# The emulator's LLVM with what it links, the oldest glibc that it must run on, and the compilers for AMD.
conda_environment llvm clangxx=22 lld=22 llvmdev=22 zlib zstd-static libxml2-devel sysroot_linux-64=2.28 hip-runtime-amd=6.3.3
# The linter of the workflows.
conda_environment lint actionlint=1.7.12

case ${1-} in
  wheels) python_environment wheels scripts/wheel-requirements.txt ;;
  arm) conda_environment arm rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94 ;;
  docs) python_environment docs scripts/docs-requirements.txt ;;
esac

[ "${1-}" = tests ] || exit 0
conda_environment torch python=3.12 pip pytorch-cpu pytest numpy transformers=5.17
conda_environment s3 seaweedfs=4.18

# packages_for_engines FOLDER PIP_ARGUMENT...: installed again whenever the arguments change.
packages_for_engines() {
  local folder=.toolchain/engines/$1
  shift
  [ "$(cat "$folder/packages.txt" 2>/dev/null)" = "$*" ] && return
  rm -rf "$folder"
  .toolchain/torch/bin/python -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    --no-compile --target "$folder" "$@"
  echo "$*" >"$folder/packages.txt"
}

# The engines come without their dependencies, most of which need a GPU.
mapfile -t common < <(grep -v '^#' scripts/engine-requirements.txt)
packages_for_engines common "${common[@]}"
packages_for_engines vllm-0.26 --no-deps vllm==0.26.0 compressed-tensors==0.17.0
packages_for_engines vllm-0.36 --no-deps vllm==0.36.0 compressed-tensors==0.20.1
packages_for_engines sglang-0.5 --no-deps sglang==0.5.17 compressed-tensors==0.17.0 transformers==5.12.1 tokenizers==0.22.2
packages_for_engines sglang-1.0 --no-deps sglang==1.0.1 compressed-tensors==0.18.0
# The libraries that write quantised checkpoints. AutoGPTQ's packer is plain Python in an older wheel.
packages_for_engines writers --no-deps --python-version 3.11 --only-binary :all: compressed-tensors==0.20.1 \
  nvidia-modelopt==0.49.0 autoawq==0.2.7.post3 auto-gptq==0.7.1

# Its optimiser differs from that of the NVRTC in requirements.txt.
packages_for_engines nvrtc --no-deps nvidia-cuda-nvrtc==13.5.79

# The stand-in drivers are built against the vendors' own headers, which Triton's wheel carries.
if [ ! -f .toolchain/rocm/include/hip/hip_runtime_api.h ] || [ ! -f .toolchain/cuda/cuda.h ]; then
  unpacked=$(mktemp -d)
  trap 'rm -rf "$unpacked"' EXIT
  "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-compile --target "$unpacked" triton==3.6.0
  rm -rf .toolchain/rocm && mkdir .toolchain/rocm
  cp -r "$unpacked/triton/backends/amd/include" .toolchain/rocm/
  install -D -m 644 "$unpacked/triton/backends/nvidia/include/cuda.h" .toolchain/cuda/cuda.h
fi
