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
  printf '\nThere is no Hopper GPU, so the kernels are compiled but not run.\n'
  start=("$warpsmith" prewarm --model examples/deepseek-v3.json)
fi
printf '\nFirst start:\n'
"${start[@]}"
printf '\nSecond start:\n'
"${start[@]}"
