#!/usr/bin/env bash
# A Conformer on LibriSpeech. HOURS=100 or HOURS=960 chooses the size; see README.md.
name=librispeech
source "$(dirname "$0")/../common.sh"

if [ -d "$corpus/LibriSpeech" ]; then corpus="$corpus/LibriSpeech"; fi
if [ -d "$corpus/train-clean-5" ] && [ ! -d "$corpus/train-clean-100" ]; then HOURS=${HOURS:-5}; fi
valid=(dev-clean dev-other) tests=(test-clean test-other)
case ${HOURS:=100} in
  5) parts=(train-clean-5) valid=() tests=() ;;
  100) parts=(train-clean-100) ;;
  960) parts=(train-clean-100 train-clean-360 train-other-500) ;;
  *) fail "HOURS must be 5, 100 or 960." ;;
esac

# folder PART: where that part is, or will be downloaded to.
folder() { if [ -n "$corpus" ]; then echo "$corpus/$1"; else echo "$output_dir/download/$1/LibriSpeech/$1"; fi; }
# list PART...: their folders, as a Hydra list.
list() { local part entries=""; for part; do entries+=",'$(folder "$part")'"; done; echo "[${entries#,}]"; }

if [ -z "$corpus" ] && stage 0 "download"; then
  for part in "${parts[@]}" ${valid[@]+"${valid[@]}" "${tests[@]}"}; do
    download "$output_dir/download/$part" "https://www.openslr.org/resources/$((HOURS == 5 ? 31 : 12))/$part.tar.gz"
  done
fi
if stage 1 "check"; then
  for part in "${parts[@]}"; do asr-train check --quick "$(folder "$part")" >&2; done
fi
if stage 2 "train"; then
  train +exp="librispeech_$HOURS" data.train="$(list "${parts[@]}")" ${valid[@]+data.valid="$(list "${valid[@]}")"}
fi
if stage 3 "evaluate"; then
  for part in ${tests[@]+"${tests[@]}"}; do evaluate "$part" "$(folder "$part")"; done
  [ "$HOURS" != 5 ] || echo "No test set; held-out speakers:$(grep 'validation on' "$output_dir/train.log" | tail -n 1 | cut -d, -f3-)"
fi
