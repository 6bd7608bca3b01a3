#!/usr/bin/env bash
# A tiny Conformer on the Free Spoken Digit Dataset. See README.md.
name=fsdd
source "$(dirname "$0")/../common.sh"

if [ -z "$corpus" ]; then
  commit=26eb9aaf76e81b692f806f9140c2d2777410d7a1
  corpus="$output_dir/download/free-spoken-digit-dataset-$commit"
  if stage 0 "download"; then
    download "$output_dir/download" "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/$commit.tar.gz"
  fi
fi
if stage 1 "prepare"; then prepare "$corpus" "$data"; fi
if stage 2 "train"; then train +exp=fsdd data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
