#!/usr/bin/env bash
# Starts DeepSeek-V3's MoE layer twice: with an empty cache, and with the one that this leaves.
set -euo pipefail
cd "$(dirname "$0")/.."
warpsmith=target/release/warpsmith
WARPSMITH_CACHE_DIR=$(mktemp -d)
export WARPSMITH_CACHE_DIR
trap 'rm -rf "$WARPSMITH_CACHE_DIR"' EXIT

$warpsmith doctor
if [[ $($warpsmith doctor --json) == *'"sms"'* ]]; then
  start=(target/release/examples/moe_layer)
  $warpsmith check --filter layer:
  rm -rf "${WARPSMITH_CACHE_DIR:?}"/*
else
  printf '\nThere is no GPU, so a small layer of this kind runs on the emulator and is checked:\n'
  for target in sm_90a sm_100a gfx942 gfx950; do
    $warpsmith check --device "emulator:$target" --filter 'gate, 1x512x256'
  done
  printf "\nThe real layer's kernels are compiled but not run.\n"
  start=("$warpsmith" prewarm --model examples/deepseek-v3.json)
fi
printf '\nFirst start:\n'
"${start[@]}"
printf '\nSecond start:\n'
"${start[@]}"
