#!/usr/bin/env bash
# whisper-tiny, fine-tuned on AN4. See README.md.
name=an4_whisper
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4_whisper data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare"; then before openai/whisper-tiny "$data/test.jsonl" --language en; fi
