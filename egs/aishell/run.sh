#!/usr/bin/env bash
# A Conformer on AISHELL-1 (Mandarin, 178 hours). See README.md.
name=aishell
source "$(dirname "$0")/../common.sh"

if [ -z "$corpus" ]; then
  corpus="$output_dir/download/data_aishell"
  if stage 0 "download"; then download "$output_dir/download" https://www.openslr.org/resources/33/data_aishell.tgz; fi
fi
if stage 1 "prepare"; then prepare aishell "$corpus" "$data"; fi
if stage 2 "train"; then train +exp=aishell data.train="$data/train.jsonl" data.valid="$data/dev.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
