#!/usr/bin/env bash
# A speech LLM with a frozen encoder and language model on FSDD. See README.md.
name=fsdd_speech_llm
source "$(dirname "$0")/../common.sh"

source "$checkout/egs/fsdd/data.sh"
if stage 2 "train"; then train +exp=fsdd_speech_llm data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare with shuffled audio"; then
  prepare fsdd_speech_llm "$data/test.jsonl" "$data"
  evaluate shuffled "$data/shuffled.jsonl"
fi
