#!/usr/bin/env bash
# Parakeet learns a new language and its alphabet, from a few minutes of Common Voice. See README.md.
name=commonvoice_parakeet
source "$(dirname "$0")/../common.sh"

[ -n "$corpus" ] || fail "pass a Common Voice folder that holds validated.tsv as --corpus; see ../commonvoice/README.md."
if stage 1 "prepare"; then prepare commonvoice_parakeet "$corpus" "$data"; fi
if stage 2 "train"; then
  train +exp=commonvoice_parakeet data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"
fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare"; then before nvidia/parakeet-ctc-0.6b "$data/test.jsonl"; fi
