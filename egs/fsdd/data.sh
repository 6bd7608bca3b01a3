# Stages 0 and 1 of every recipe on FSDD.
if [ -z "$corpus" ]; then
  commit=26eb9aaf76e81b692f806f9140c2d2777410d7a1
  corpus="$output_dir/download/free-spoken-digit-dataset-$commit"
  if stage 0 "download"; then
    download "$output_dir/download" "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/$commit.tar.gz"
  fi
fi
if stage 1 "prepare"; then prepare fsdd "$corpus" "$data"; fi
