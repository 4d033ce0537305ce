#!/usr/bin/env bash
# Trains the bundled mcsnet-lite: train_mcsnet_lite.sh DUTS-TR PHOTOS OUT
# docs/models.md says what PHOTOS holds. Run it again to resume.
set -euo pipefail
duts=$1 photos=$2 out=$3
model=$out/mcsnet-lite-stage.onnx

saledge train mcsnet-lite --data "$duts" -o "$out/mcsnet-lite"
previous=$out/mcsnet-lite/best.safetensors
# Each further stage starts from the last one's model, which also helps to label the photos.
for recipe in mcsnet-lite-refine mcsnet-lite-finish; do
    labelled=$out/$recipe-labelled
    saledge export "$previous" -o "$model"
    [[ -d $labelled/masks ]] || saledge label "$photos" --data "$duts" -o "$labelled" \
        --recipe "$recipe" --model "$model" --size 320
    saledge train "$recipe" --from "$model" --data "$duts" --extra "$labelled" -o "$out/$recipe"
    previous=$out/$recipe/best.safetensors
done
saledge export "$model" "$out"/mcsnet-lite-finish/{best,last}.safetensors -o "$out/mcsnet-lite.onnx"
