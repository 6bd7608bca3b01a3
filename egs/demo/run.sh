#!/usr/bin/env bash
# The demo: a tiny Conformer on synthetic speech. See README.md.
name=demo
source "$(dirname "$0")/../common.sh"

[ -z "$corpus" ] || fail "the demo makes its own corpus, so it takes no --corpus."
if stage 1 "synthesise a corpus with text-to-speech voices"; then prepare demo "$data"; fi
if stage 2 "train"; then train +exp=demo data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate on sentences that were not trained on"; then
  result=$(evaluate test "$data/test.jsonl")
  paste -d '\n' <(sed 's/.*"text": "\([^"]*\)".*/said:  \1/; 5q' "$data/test.jsonl") \
    <(sed 's/.*\t/heard: /; 5q' "$output_dir/test.hyp") /dev/null
  echo "$result"
  echo "This speech is synthetic and its vocabulary is 30 words, so the model will not understand people."
  echo "Report: $output_dir/report.html"
  echo "Model: $output_dir/final"
fi
