#!/usr/bin/env bash
# A Conformer from scratch on CMU's AN4. See README.md.
name=an4
source "$(dirname "$0")/../common.sh"

if [ -z "$corpus" ]; then
  corpus="$output_dir/download/an4"
  if stage 0 "download"; then
    download "$output_dir/download" \
      https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz \
      https://huggingface.co/datasets/espnet/an4/resolve/main/an4_sphere.tar.gz
  fi
fi
if stage 1 "prepare"; then prepare "$corpus" "$data"; fi
if stage 2 "train"; then train +exp=an4 data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
