#!/usr/bin/env bash
# A Conformer on one language of Common Voice. See README.md.
name=commonvoice
source "$(dirname "$0")/../common.sh"

[ -n "$corpus" ] || fail "Common Voice cannot be fetched without accepting its terms. Download a language from" \
  "https://commonvoice.mozilla.org, unpack it, and pass the folder that holds train.tsv as --corpus."
splits=("$corpus/train.tsv" "$corpus/dev.tsv" "$corpus/test.tsv")
# Status 1 means that some clips are unusable. Training skips those by name, and stops if they are too many.
if stage 1 "check"; then asr-train check --quick "${splits[@]}" >&2 || [ $? = 1 ]; fi
if stage 2 "train"; then train +exp=commonvoice data.train="${splits[0]}" data.valid="${splits[1]}"; fi
if stage 3 "evaluate"; then evaluate test "${splits[2]}"; fi
