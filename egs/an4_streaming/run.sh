#!/usr/bin/env bash
# A streaming transducer from scratch on AN4, and its export to sherpa-onnx. See README.md.
name=an4_streaming
source "$(dirname "$0")/../common.sh"

# A model this small makes better use of two cores with two processes than with two threads.
command -v nvidia-smi >/dev/null || processes=${processes:-2}

source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp=an4_streaming data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "evaluate, whole and as a stream"; then
  evaluate test "$data/test.jsonl"
  for size in 640 320; do evaluate "test_${size}ms" "$data/test.jsonl" --chunk-ms "$size"; done
fi
if stage 4 "export, and compare sherpa-onnx's transcripts"; then
  python "$checkout/egs/an4_streaming/in_sherpa.py" "$output_dir" | tee "$output_dir/sherpa.result"
fi
