#!/usr/bin/env bash
# Adapts whisper-tiny without transcribed speech: from text, from audio, and from both. See README.md.
name=adapt
source "$(dirname "$0")/../common.sh"

[ -n "$corpus" ] || fail "name a folder with train.jsonl, dev.jsonl and test.jsonl as --corpus."
start=openai/whisper-tiny

# from_text MODEL FOLDER
from_text() {
  [ -d "$2" ] || asr-train adapt "$1" "$2" --text "$corpus/train.jsonl" --valid "$corpus/dev.jsonl"
}

if stage 2 "adapt to the text, learn from the audio, and adapt that model too"; then
  from_text "$start" "$output_dir/text"
  train_beside audio model=whisper data.unlabelled="$corpus/train.jsonl" data.valid="$corpus/dev.jsonl"
  from_text "$output_dir/audio" "$output_dir/both"
fi
if stage 3 "compare"; then
  asr-train compare "$start" "$output_dir"/{text,audio,both} --on "$corpus/test.jsonl" | tee "$output_dir/test.result"
fi
