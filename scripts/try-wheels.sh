#!/usr/bin/env bash
# Usage: try-wheels.sh FOLDER
# Installs this machine's wheels from FOLDER as a user would, away from the checkout, and tries them.
# On x86-64 that needs clang-22 on the PATH.
set -euo pipefail
wheels=$(realpath "$1") examples=$(realpath "$(dirname "$0")/../examples")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv venv
export PATH=$scratch/venv/bin:$PATH WARPSMITH_CACHE_DIR=$scratch/cache PIP_DISABLE_PIP_VERSION_CHECK=1

pip install --quiet --no-index --only-binary :all: --find-links "$wheels" warpsmith
pip install --quiet 'warpsmith[cuda13]'
warpsmith doctor
warpsmith prewarm --model "$examples/deepseek-v3.json" --max-tokens 16
if [ "$(uname -m)" = x86_64 ]; then
  pip install --quiet --no-index --find-links "$wheels" 'warpsmith[emulator]'
  for target in sm_90a sm_100a gfx942 gfx950; do
    warpsmith check --device "emulator:$target" --filter 'gate, 1x512x256'
  done
fi
