#!/usr/bin/env bash
# wav2vec2-base, fine-tuned on AN4. See README.md.
name=an4_wav2vec2
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4_wav2vec2 data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare"; then before facebook/wav2vec2-base-960h "$data/test.jsonl"; fi
