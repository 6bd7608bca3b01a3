#!/usr/bin/env bash
# Adds an attention decoder to the AN4 recipe's model, and compares the decoding methods. See README.md.
name=an4_decoding
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4_decoding data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "choose settings on the validation set, then decode the test set"; then
  asr-train ngram "$data/train.jsonl" "$output_dir/lm.arpa" >&2
  python "$recipe/compare.py" "$output_dir" | tee "$output_dir/test.result"
fi
