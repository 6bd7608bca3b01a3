# The stages of the recipes that train +exp=$name and then compare decoding methods.
source "$checkout/egs/an4/data.sh"
if stage 2 "train"; then train +exp="$name" data.train="$data/train.jsonl" data.valid="$data/valid.jsonl"; fi
if stage 3 "choose settings on the validation set, then decode the test set"; then
  asr-train ngram "$data/train.jsonl" "$output_dir/lm.arpa" >&2
  python "$checkout/egs/an4_decoding/compare.py" "$output_dir" | tee "$output_dir/test.result"
fi
