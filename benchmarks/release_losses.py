"""Does the checkout train as a release did, when both are given the same full settings?

Each family and objective is trained for 20 steps without dropout by the code of COMMIT, on made-up tones. The checkout
then trains from that run's config.yaml. The status is 1 if any loss differs by more than 1e-5.
"""

import argparse
import math
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the tests' tones and tiny models

from tests.releases import freeze
from tests.releases.any_commit import CHECKOUT, CommandFailed, commands_of, unpack_commit
from tests.support.corpora import read_rows

STEPS = 20
TOLERANCE = 1e-5

COMMON = f"{freeze.COMMON} optim.lr=1e-3 train.max_steps={STEPS} train.validate_interval=10"
CTC = "+exp=tiny model.width=16 model.feed_forward=16 model.mel_bins=16 model.subsampling_channels=4 model.dropout=0"
HYBRID = f"{CTC} model.decoder_layers=1 model.ctc_weight=0.5"
FROM_HYBRID = f"{HYBRID} init_from.path=exp/hybrid"
SPEECH_LLM = "model=speech_llm model.dropout=0"
PRETRAINED = "model=pretrained model.language=en model.dropout=0 optim.lr=1e-4"

# Later cases start from `hybrid`, or learn from it.
OF_EVERY_RELEASE = {
    "hybrid": f"{HYBRID} optim=adamw tokenizer=bpe tokenizer.vocab_size=12 data.train=data/shards",
    "default": "model.dropout=0",
    "ctc": f"{CTC} optim=adamw",
    "muon": f"{HYBRID} optim=muon",
    "consistency": f"{HYBRID} model.consistency_weight=0.2",
    "experts": f"{CTC} model.experts=4",
    "whisper": freeze.WHISPER,
    "whisper_lora": f"{freeze.WHISPER} model.lora.rank=2 model.window=full",
    "wav2vec2": "model=wav2vec2 model.pretrained=hub/wav2vec2 model.dropout=0 model.new_head=true",
    "speech_llm": f"{SPEECH_LLM} model.pretrained=hub/llama model.encoder=hub/whisper model.lora.rank=2",
    "speech_llm_experts": f"{SPEECH_LLM} model.pretrained=hub/mixtral model.encoder=exp/hybrid/final",
    "speech_llm_wav2vec2": f"{SPEECH_LLM} model.pretrained=hub/llama model.encoder=hub/wav2vec2",
    "own": "--config-dir=conf model=conv_ctc model.width=16",
    "distill_logits": f"{HYBRID} tokenizer.path=exp/hybrid objective=distill objective.teacher=exp/hybrid",
    "distill_transcripts": f"{CTC} objective=distill objective.teacher=hub/wav2vec2",
    "dpo_ctc": f"{FROM_HYBRID} objective=dpo",
    "dpo_decoder": f"{FROM_HYBRID} objective=dpo objective.head=decoder",
    "grpo_ctc": f"{FROM_HYBRID} objective=grpo objective.group=3",
    "grpo_decoder": f"{FROM_HYBRID} objective=grpo objective.group=3 objective.head=decoder",
}
FIRST_RELEASE = "314cd22"
OF_LATER_RELEASES = {
    "pruned_transducer": f"{freeze.SHRUNKEN} model.transducer.width=16 model.transducer.warmup_steps=8",
    "streaming": f"{freeze.SHRUNKEN} model.streaming=true model.chunks.shortest_ms=40",
    "own_encoder": "--config-dir=conf model=gated_conv model.width=16 model.layers=2 model.dropout=0",
    "whisper_windows": f"{freeze.WHISPER} model.pretrained=hub/whisper_timed model.timestamp_share=0.7 "
    "data.train=[data/train.jsonl,data/long.jsonl] data.step_seconds=16",
    "pretrained_ctc": f"{PRETRAINED} model.pretrained=hub/parakeet_ctc",
    "pretrained_new_head": f"{PRETRAINED} model.pretrained=hub/wav2vec2-bert model.new_head=true",
    "pretrained_rnnt": f"{PRETRAINED} model.pretrained=hub/parakeet_rnnt",
    "pretrained_tdt_grown": f"{PRETRAINED} model.pretrained=hub/parakeet_tdt model.lora.rank=2 "
    "data.train=data/accents.jsonl",
    "pretrained_encoder_decoder": f"{PRETRAINED} model.pretrained=hub/canary",
    "pretrained_audio_llm": f"{PRETRAINED} model.pretrained=hub/qwen3_asr",
}


def cases_of(commit: str) -> dict[str, str]:
    if commit.startswith(FIRST_RELEASE):
        return OF_EVERY_RELEASE
    return OF_EVERY_RELEASE | OF_LATER_RELEASES


def train_with_the_release(commit: str, project: Path, scratch: Path) -> None:
    """Makes the project's data, pretrained models and runs."""
    cases = cases_of(commit)
    code = unpack_commit(commit, scratch / "code")
    freeze.write_data(project / "data")
    freeze.write_long_clip(project / "data")
    freeze.write_pretrained_models(project / "hub", list(cases.values()))
    freeze.copy_own_models(code, project)
    with commands_of(code, project, scratch / "cache-of-the-release") as asr_train:
        asr_train("pack", "data/train.jsonl", "data/shards", "--shard-size", 3)
        for case, settings in cases.items():
            print(f"{commit} trains {case}", file=sys.stderr)
            asr_train("train", *COMMON.split(), *settings.split(), f"output_dir=exp/{case}")


def losses(run: Path) -> dict[tuple[str, int, str], float]:
    """Every loss of training and validation, by split, step and name."""
    return {
        (row["split"], row["step"], name): value
        for row in read_rows(run / "metrics.jsonl")
        for name, value in row.items()
        if name.startswith("loss") and value is not None
    }


def largest_difference(ours: Path, theirs: Path) -> float:
    found = losses(ours)
    expected = losses(theirs)
    if ("train", STEPS, "loss") not in expected or not expected.keys() <= found.keys():
        return math.inf
    return max(abs(found[key] - expected[key]) for key in expected)


def compare(cases: list[str], project: Path, scratch: Path) -> list[str]:
    """Prints each case's difference, and returns the cases that fail."""
    failed = []
    with commands_of(CHECKOUT, project, scratch / "cache") as asr_train:
        for case in cases:
            theirs = project / "exp" / case
            ours = scratch / case
            try:
                asr_train("train", "--from-config", theirs / "config.yaml", "--trust-code", f"output_dir={ours}")
                difference = largest_difference(ours, theirs)
            except CommandFailed as error:
                print(error, file=sys.stderr)
                difference = math.inf
            print(f"{case:28} {difference:.1e}", flush=True)
            if difference > TOLERANCE:
                failed.append(case)
            shutil.rmtree(ours, ignore_errors=True)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="of the release")
    parser.add_argument("--keep", type=Path, help="a folder for the release's runs, which a later call uses again")
    parser.add_argument("--cases", nargs="+", metavar="CASE", help="the cases to compare; by default all")
    arguments = parser.parse_args()
    known = list(cases_of(arguments.commit))
    cases = arguments.cases or known
    if not set(cases) <= set(known):
        parser.error(f"The cases of {arguments.commit} are: {' '.join(known)}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        project = (arguments.keep or scratch / "project").resolve()
        mark = project / "commit"  # says that all runs are there, and whose they are
        if not any(project.glob("*")):
            train_with_the_release(arguments.commit, project, scratch)
            mark.write_text(arguments.commit)
        elif not mark.is_file() or mark.read_text() != arguments.commit:
            parser.error(f"{project} holds something else than all runs of {arguments.commit}. Name an empty folder.")
        failed = compare(cases, project, scratch)
    print(f"{len(failed)} of {len(cases)} cases differ by more than {TOLERANCE:g}.", *failed)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
