#!/usr/bin/env bash
# Whisper teaches a small Conformer on audio without transcripts. See README.md.
name=an4_distill
source "$(dirname "$0")/../common.sh"

every_nth_speaker=10
source "$checkout/egs/an4/data.sh"
if stage 2 "adapt the teacher to the labelled part, then distil"; then
  train_beside teacher +exp=an4_teacher data.train="$data/first.jsonl" data.valid="$data/valid.jsonl"
  train +exp=an4_distill objective.teacher="$output_dir/teacher" \
    data.train="$data/mixed.jsonl" data.valid="$data/valid.jsonl"
fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare with the teacher, and with as many steps on the labelled part alone"; then
  train_beside control +exp=an4_student data.train="$data/first.jsonl" data.valid="$data/valid.jsonl"
  compare "$data/test.jsonl" teacher control
fi
