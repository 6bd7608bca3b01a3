# The stages of the DPO and GRPO recipes: a model of half the speakers is improved on the other half.
every_nth_speaker=2
source "$checkout/egs/an4/data.sh"
if stage 2 "train the start, then improve it"; then
  train_beside start +exp=an4_start data.train="$data/first.jsonl" data.valid="$data/valid.jsonl"
  train +exp="$name" init_from.path="$output_dir/start" data.train="$data/rest.jsonl" data.valid="$data/valid.jsonl"
fi
if stage 3 "evaluate"; then evaluate test "$data/test.jsonl"; fi
if stage 4 "compare with the start, and with as many supervised steps"; then
  train_beside control +exp=an4_improve init_from.path="$output_dir/start" \
    data.train="$data/rest.jsonl" data.valid="$data/valid.jsonl"
  compare "$data/test.jsonl" start control
fi
