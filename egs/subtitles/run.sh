#!/usr/bin/env bash
# From recordings with plain text to a fine-tuned Whisper, subtitles and a faster-whisper folder. See README.md.
name=subtitles
source "$(dirname "$0")/../common.sh"

language="" base=openai/whisper-tiny
for each in ${overrides[@]+"${overrides[@]}"}; do
  case $each in
    model.language=*) language=${each#*=} ;;
    model.pretrained=*) base=${each#*=} ;;
  esac
done
[ -n "$corpus" ] || fail "pass a folder of recordings as --corpus, with each transcript beside its recording."
[ -n "$language" ] || fail "name the recordings' language, as in model.language=en."

if stage 1 "align"; then
  mkdir -p "$data"
  # Status 1 means that some recordings gave no cut, such as those that have no transcript.
  asr-train align "$base" "$corpus" "$data/cuts.jsonl" --format txt --language "$language" || [ $? = 1 ]
fi
if stage 2 "train"; then train model=whisper data.train="$data/cuts.jsonl" data.valid_share=0.1; fi
if stage 3 "write subtitles"; then
  asr-train transcribe "$output_dir" "$corpus" --format audio --output-format srt --output-dir "$output_dir/subtitles"
fi
if stage 4 "export"; then
  [ -d "$output_dir/faster-whisper" ] || asr-train export "$output_dir" "$output_dir/faster-whisper" --format ct2
fi
