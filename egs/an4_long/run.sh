#!/usr/bin/env bash
# The AN4 recipe with more time, consistency-regularised CTC and a language model. See README.md.
name=an4_long
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4_long data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "choose settings on the validation set, then decode the test set"; then
  asr-train ngram "$data/train.jsonl" "$output_dir/lm.arpa" >&2
  python "$checkout/egs/an4_decoding/compare.py" "$output_dir" | tee "$output_dir/test.result"
fi
