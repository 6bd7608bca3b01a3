# What every recipe's run.sh shares: its options, and the commands for its stages.
# Set `name` before sourcing this. Stages: 0 download, 1 prepare, 2 train, 3 evaluate, 4 compare.
set -euo pipefail

recipe=$(cd "$(dirname "$0")" && pwd)
checkout=$(cd "$recipe/../.." && pwd)
[ ! -x "$checkout/.venv/bin/python" ] || [ -n "${VIRTUAL_ENV:-}" ] || PATH="$checkout/.venv/bin:$PATH"

first_stage=0 last_stage=4 corpus="" output_dir="exp/$name" processes="" overrides=()
usage="usage: $0 [--corpus FOLDER] [--output-dir FOLDER] [--stage N] [--stop-stage N] [--processes N] [KEY=VALUE ...]"

fail() { echo "error: $*" >&2; exit 2; }

while [ $# -gt 0 ]; do
  case $1 in
    -h | --help) echo "$usage"; exit 0 ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
    --*) [ $# -gt 1 ] || fail "$1 needs a value. $usage"
      case $1 in
        --corpus) corpus=$2 ;;
        --output-dir) output_dir=$2 ;;
        --stage) first_stage=$2 ;;
        --stop-stage) last_stage=$2 ;;
        --processes) processes=$2 ;;
        *) fail "unknown option $1. $usage" ;;
      esac
      shift ;;
    output_dir=*) output_dir=${1#*=} ;;
    *) overrides+=("$1") ;;
  esac
  shift
done
[[ $first_stage$last_stage${processes} =~ ^[0-9]+$ ]] || fail "--stage, --stop-stage and --processes take numbers."
[ -n "$output_dir" ] || fail "--output-dir is empty. Is a shell variable not set?"
[ -z "$corpus" ] || [ -d "$corpus" ] || fail "--corpus: there is no folder at $corpus."
command -v asr-train >/dev/null || fail "asr_train is not installed. Run 'make install' in $checkout."
data="$output_dir/data"

# stage NUMBER TITLE: true if that stage is to run.
stage() {
  [ "$first_stage" -le "$1" ] && [ "$1" -le "$last_stage" ] && echo "Stage $1: $2" >&2
}

# download FOLDER URL...: unpacks the first archive that can be fetched into FOLDER, once.
download() {
  local folder=$1 url
  [ ! -d "$folder" ] || return 0
  rm -rf "$folder.partial" && mkdir -p "$folder.partial"
  for url in "${@:2}"; do
    if curl --fail --location --progress-bar --output "$folder.tar.gz" "$url" &&
      tar -xzf "$folder.tar.gz" -C "$folder.partial" --no-same-owner; then
      mv "$folder.partial" "$folder" && rm "$folder.tar.gz"
      return 0
    fi
  done
  fail "cannot download $2. Fetch and unpack it yourself, and pass --corpus FOLDER."
}

# train KEY=VALUE...: on every GPU, or in one process on all cores. The user's overrides come last, and so win.
train() {
  local count=${processes:-$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)} several=()
  [ -z "${CUDA_VISIBLE_DEVICES+set}" ] || count=${processes:-$(awk -F, '{print NF}' <<<"$CUDA_VISIBLE_DEVICES")}
  [ "$count" -gt 1 ] && several=(--multi_gpu) || count=1
  # nproc counts only the cores that a scheduler has given this job. macOS lacks it.
  local threads=$(($(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN) / count))
  # Beyond 8 threads, models of this size get no faster.
  threads=${OMP_NUM_THREADS:-$((threads > 8 ? 8 : threads < 1 ? 1 : threads))}
  accelerate launch ${several[@]+"${several[@]}"} --num_processes "$count" --num_cpu_threads_per_process "$threads" \
    --num_machines 1 --mixed_precision no --dynamo_backend no \
    "$checkout/train.py" "$@" output_dir="$output_dir" ${overrides[@]+"${overrides[@]}"}
  [ -d "$output_dir/final" ] || { echo "Training is not finished. The same command resumes it." >&2; exit 1; }
}

# train_beside NAME KEY=VALUE...: a teacher, a start or a control in the folder NAME, without the user's objective.*
train_beside() (
  local each kept=()
  for each in ${overrides[@]+"${overrides[@]}"}; do [[ $each == objective* ]] || kept+=("$each"); done
  output_dir="$output_dir/$1" overrides=(${kept[@]+"${kept[@]}"})
  train "${@:2}"
)

# compare DATA NAME...: evaluates the runs beside this one too, and tests this one's difference from each.
compare() {
  local name
  for name in "${@:2}"; do
    (output_dir="$output_dir/$name" && echo "$name" && evaluate test "$1")
    asr-train score "$1" "$output_dir/$name/test.hyp" "$output_dir/test.hyp" --normaliser lower |
      tee "$output_dir/$name/difference.result"
  done
}

# evaluate NAME DATA [OPTION...]
evaluate() {
  local result
  result=$(asr-train evaluate "$output_dir" "${@:2}" --hypotheses "$output_dir/$1.hyp")
  echo "$1: $result" | tee "$output_dir/$1.result"
}

# before MODEL DATA [OPTION...]: how the pretrained model does without training.
before() {
  local result
  result=$(asr-train evaluate "$@" --normaliser basic)
  echo "before training: $result" | tee "$output_dir/before.result"
}

# prepare RECIPE ARGUMENT...: runs that recipe's prepare.py.
prepare() {
  PYTHONPATH="$checkout/egs${PYTHONPATH:+:$PYTHONPATH}" python "$checkout/egs/$1/prepare.py" "${@:2}"
}
