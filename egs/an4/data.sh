# Stages 0 and 1 of every recipe on AN4. With `every_nth_speaker` set, stage 1 also runs split.py.
if [ -z "$corpus" ]; then
  corpus="$output_dir/download/an4"
  if stage 0 "download"; then
    download "$output_dir/download" \
      https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz \
      https://huggingface.co/datasets/espnet/an4/resolve/main/an4_sphere.tar.gz
  fi
fi
if stage 1 "prepare"; then
  prepare an4 "$corpus" "$data"
  [ -z "${every_nth_speaker:-}" ] || PYTHONPATH="$checkout/egs" python "$checkout/egs/an4/split.py" "$data" "$every_nth_speaker"
fi
