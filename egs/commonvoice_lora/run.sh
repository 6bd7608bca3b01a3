#!/usr/bin/env bash
# whisper-tiny with LoRA on one language of Common Voice. See README.md.
name=commonvoice_lora
source "$(dirname "$0")/../common.sh"

[ -n "$corpus" ] || fail "pass a Common Voice folder that holds train.tsv as --corpus; see ../commonvoice/README.md."
language=$(basename "$corpus")
if stage 2 "train"; then
  train +exp=commonvoice_lora model.language="$language" data.train="$corpus/train.tsv" data.valid="$corpus/dev.tsv"
fi
if stage 3 "evaluate"; then evaluate test "$corpus/test.tsv"; fi
if stage 4 "compare"; then before openai/whisper-tiny "$corpus/test.tsv" --language "$language"; fi
