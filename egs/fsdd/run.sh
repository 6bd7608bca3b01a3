#!/usr/bin/env bash
# A small Conformer on the Free Spoken Digit Dataset. See README.md.
name=fsdd
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/fsdd/data.sh"
if stage 2 "train"; then train +exp=fsdd data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
