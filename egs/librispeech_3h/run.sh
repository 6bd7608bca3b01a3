#!/usr/bin/env bash
# A small Conformer on three hours of LibriSpeech, with an open vocabulary. See README.md.
name=librispeech_3h
source "$(dirname "$0")/../common.sh"

[ -n "$corpus" ] || fail "pass --corpus FOLDER, with train.jsonl, dev.jsonl and test.jsonl in it. See $recipe/README.md."
for split in train dev test; do
  [ -f "$corpus/$split.jsonl" ] || fail "--corpus: $corpus/$split.jsonl is missing."
done

if stage 1 "check"; then asr-train check --quick "$corpus"/{train,dev,test}.jsonl >&2; fi
if stage 2 "train"; then train +exp=librispeech_3h data.train="$corpus/train.jsonl" data.valid="$corpus/dev.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$corpus/test.jsonl"; fi
if stage 4 "evaluate with a trigram of the training text"; then
  asr-train ngram "$corpus/train.jsonl" "$output_dir/lm.arpa" >&2
  evaluate test_lm "$corpus/test.jsonl" --beam 32 --lm "$output_dir/lm.arpa"
fi
