#!/usr/bin/env bash
# A Conformer from scratch on CMU's AN4. See README.md.
name=an4
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4 data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl" --method ctc_beam --beam 4; fi
