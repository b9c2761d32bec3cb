#!/usr/bin/env bash
# The figures for published models in docs/results.md. A run that is already done or half done is continued.
# Usage: benchmarks/pretrained_runs.sh DL_DIR OUT_DIR [speechocean] [kerstin] [an4] [malayalam]
# DL_DIR holds those corpora and a part of LibriSpeech.
set -euo pipefail
corpora=$1 out=$2
whisper=openai/whisper-base parakeet=nvidia/parakeet-tdt-0.6b-v3 wav2vec2=facebook/wav2vec2-base-960h
mkdir -p "$out"

run() { python -m icefall_stable "$@"; }

trained() { # name, corpus, flags
    time run train --exp-dir "$out/$1" --data-dir "$out/data-$2" "${@:3}"
    run decode --exp-dir "$out/$1" | tee "$out/$1.txt"
}

as_published() { # name, corpus, model
    run decode --checkpoint "$3" --exp-dir "$out/$1-as-published" --data-dir "$out/data-$2" | tee "$out/$1-as-published.txt"
}

speechocean() {
    local source=$corpora/speechocean762 other=$corpora/LibriSpeech/train-clean-5
    run prepare "$source/train" --test-source "$source/test" --language en --data-dir "$out/data-speechocean"
    trained speechocean speechocean --pretrained $parakeet
    as_published speechocean speechocean $parakeet
    run decode "$other" --language en --exp-dir "$out/speechocean" | tee "$out/forgetting.txt"
    run decode "$other" --language en --checkpoint $parakeet --exp-dir "$out/speechocean-as-published" |
        tee "$out/forgetting-as-published.txt"
    run transcribe --checkpoint "$out/speechocean" "$(find "$other" -name '*.flac' | sort | sed -n 1p)"
}

kerstin() {
    run prepare-corpus german --dl-dir "$corpora" --data-dir "$out/data-kerstin"
    trained kerstin kerstin --pretrained $parakeet
    as_published kerstin kerstin $parakeet
}

an4() {
    run prepare-corpus an4 --dl-dir "$corpora" --data-dir "$out/data-an4"
    for model in parakeet whisper wav2vec2; do
        trained "an4-$model" an4 --pretrained "${!model}"
        as_published "an4-$model" an4 "${!model}"
    done
}

# The epochs give each run about 25 minutes on one core of a Zen 5.
malayalam() {
    run prepare "$corpora/malayalam/metadata.csv" --language ml --data-dir "$out/data-malayalam"
    trained malayalam-parakeet malayalam --pretrained $parakeet --num-epochs 2
    trained malayalam-whisper malayalam --pretrained $whisper --num-epochs 8
    trained malayalam-zipformer malayalam --model-size zipformer-tiny
    trained malayalam-conformer malayalam
}

for corpus in "${@:3}"; do
    "$corpus"
done
