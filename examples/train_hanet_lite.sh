#!/usr/bin/env bash
# Trains the bundled hanet-lite, on the bundled mcsnet-lite: train_hanet_lite.sh DUTS-TR PAIRS OUT
# docs/models.md says what PAIRS holds. Run it again to resume.
set -euo pipefail
duts=$1 pairs=$2 out=$3

[[ -d $out/real/masks ]] || saledge label "$pairs" --data "$duts" -o "$out/real"
[[ -d $out/estimated/masks ]] || saledge add-depth "$duts" --pairs "$pairs" -o "$out/estimated"
saledge train hanet-lite --data "$out/estimated" --extra "$out/real" -o "$out/run"
# The validation images have estimated depth only, so they cannot choose an epoch.
saledge export "$out/run/last.safetensors" -o "$out/hanet-lite.onnx"
