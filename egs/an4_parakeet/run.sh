#!/usr/bin/env bash
# Parakeet TDT with LoRA, on AN4. See README.md.
name=an4_parakeet
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4_parakeet data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare"; then before nvidia/parakeet-tdt-0.6b-v3 "$data/test.jsonl"; fi
