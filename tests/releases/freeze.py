"""Freezes what a release stores as fixtures: python -m tests.releases.freeze COMMIT

The release's own code packs shards, trains a tiny run of each case on made-up tones, and transcribes with it. Freeze
each release once, and never again: a fixture stands for files that users have. The commands below are in the words
of the releases that ran them. A new release gets an entry in CASES.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from tests.releases import archive
from tests.releases.any_commit import commands_of, unpack_commit
from tests.support import tiny_models, tiny_recognisers
from tests.support.corpora import add_clip, read_rows, speak, tone_corpus, write_rows

STEPS_AFTER_CHECKPOINT = 3
STEPS_OF_EXTENSION = 3
COMPARED = ("split", "step", "lr", "utterances", "wer", "cer")  # with every loss


@dataclass(frozen=True)
class Case:
    settings: str
    checkpoint_step: int = 3
    extended: bool = False  # whether the last checkpoint is kept too, so that the finished run can go on


COMMON = (
    "data.train=data/train.jsonl data.valid=data/valid.jsonl data.step_seconds=3 optim.lr=3e-3 schedule.warmup_steps=2 "
    "train.log_interval=1 train.report=false train.tensorboard=false train.validate_first=false device=cpu"
)
SHRUNKEN = (
    "model.layers=1 model.width=8 model.heads=2 model.feed_forward=8 model.kernel=3 model.mel_bins=16 "
    "model.subsampling_channels=2 model.dropout=0 model.specaugment.frequency_width=2 model.specaugment.time_width=4"
)
CTC = f"+exp=tiny {SHRUNKEN}"
HYBRID = f"{CTC} model.width=16 model.decoder_layers=1 model.ctc_weight=0.5"
WHISPER = "model=whisper model.pretrained=hub/whisper model.language=en model.dropout=0"
PRETRAINED = "model=pretrained model.language=en model.dropout=0 optim.lr=1e-3"
ADAPTED = f"{PRETRAINED} model.lora.rank=2"

# Later cases start from earlier ones, or learn from them.
OF_314CD22 = {
    "ctc": Case(f"{CTC} optim.lr=0.02", checkpoint_step=150, extended=True),
    "hybrid": Case(
        f"{HYBRID} optim=muon optim.lr=0.02 tokenizer=bpe tokenizer.vocab_size=12 decoding.method=rescoring "
        "data.train={project}/data/shards output_dir={project}/exp/hybrid",
        checkpoint_step=300,
    ),
    "experts": Case(f"{CTC} model.experts=2 model.consistency_weight=0.2"),
    "frozen_encoder": Case(f"{CTC} init_from.path=exp/ctc model.freeze=[encoder] checkpoint.excludes=[encoder]"),
    "whisper": Case(WHISPER),
    "whisper_lora": Case(f"{WHISPER} model.lora.rank=2 model.window=full", extended=True),
    "wav2vec2": Case("model=wav2vec2 model.pretrained=hub/wav2vec2 model.dropout=0 model.new_head=true"),
    "speech_llm": Case(
        "model=speech_llm model.pretrained=hub/llama model.encoder=hub/whisper model.lora.rank=2 model.dropout=0 "
        "model.projector_width=8"
    ),
    "speech_llm_wav2vec2": Case(
        "model=speech_llm model.pretrained=hub/llama model.encoder=hub/wav2vec2 model.dropout=0 model.projector_width=8"
    ),
    "own": Case("--config-dir=conf model=conv_ctc model.width=8 model.layers=1"),
    "distill": Case(f"{CTC} objective=distill objective.teacher=exp/hybrid"),
    "distill_logits": Case(
        f"{CTC} objective=distill objective.teacher=exp/ctc tokenizer.path=exp/ctc objective.targets=logits"
    ),
    "distill_whisper": Case(f"{CTC} objective=distill objective.teacher=exp/whisper"),
    "distill_wav2vec2": Case(f"{CTC} objective=distill objective.teacher=hub/wav2vec2"),
    "dpo": Case(f"{HYBRID} init_from.path=exp/hybrid objective=dpo"),
    "grpo": Case(f"{CTC} init_from.path=exp/ctc objective=grpo objective.group=3"),
}
OF_76B645F = OF_314CD22 | {
    "default": Case(
        f"{SHRUNKEN} model.width=16 model.transducer.width=16 optim.lr=0.02", checkpoint_step=200, extended=True
    ),
    "streaming": Case(
        f"{SHRUNKEN} model.transducer.width=8 model.streaming=true model.chunks.shortest_ms=40 optim.lr=0.02",
        checkpoint_step=200,
    ),
    "small_v2": Case(f"model=conformer_small_v2 {SHRUNKEN}"),
    "own_encoder": Case("--config-dir=conf model=gated_conv model.width=8 model.layers=1 model.dropout=0"),
    "whisper_windows": Case(
        f"{WHISPER} model.pretrained=hub/whisper_timed model.lora.rank=2 model.timestamp_share=0.7 "
        "data.train=[data/train.jsonl,data/long.jsonl] data.step_seconds=16"
    ),
    "pretrained_ctc": Case(f"{PRETRAINED} model.pretrained=hub/parakeet_ctc model.freeze_encoder=true"),
    "pretrained_tdt_grown": Case(f"{ADAPTED} model.pretrained=hub/parakeet_tdt data.train=data/accents.jsonl"),
    "pretrained_encoder_decoder": Case(f"{PRETRAINED} model.pretrained=hub/moonshine"),
    "distill_transducer": Case(f"{CTC} objective=distill objective.teacher=exp/default objective.targets=transcripts"),
    "distill_pretrained": Case(f"{CTC} objective=distill objective.teacher=exp/pretrained_tdt_grown"),
}
CASES = {"314cd22": OF_314CD22, "76b645f": OF_76B645F}


def write_data(folder):
    train = tone_corpus(folder, 8, suffix=".flac")
    tone_corpus(folder, 2, seed=1, name="valid", suffix=".flac")
    accented = [row | {"text": row["text"].replace("d", "é")} for row in read_rows(train)]
    write_rows(folder / "accents.jsonl", accented)


def write_long_clip(folder):
    """One that Whisper's training splits into segments."""
    pause = np.zeros(9600)
    spoken = [part for word in ["ab", "c", "da"] * 3 for part in (speak(word), pause)]
    add_clip(write_rows(folder / "long.jsonl", []), "long", "a, b, c, d, " * 3 + "a", np.concatenate(spoken))


def write_pretrained_models(hub, commands):
    """Those that the commands name."""
    names = {word.partition("=hub/")[2] for command in commands for word in command.split()} - {""}
    hub.mkdir()
    for name in sorted(names):
        torch.manual_seed(0)
        if name == "whisper_timed":
            tiny_models.whisper(hub / name, timed=True, seconds=10)
        elif name in tiny_models.WRITERS:
            tiny_models.WRITERS[name](hub / name)
        else:
            tiny_recognisers.written(hub, name)


def copy_own_models(code, project):
    """A user's own model stays as it was written for the release."""
    example = code / "egs/custom_model"
    shutil.copytree(example / "conf", project / "conf")
    for path in example.glob("*.py"):
        shutil.copy(path, project)


def metrics_after(run, step):
    rows = [row for row in read_rows(run / "metrics.jsonl") if row["step"] > step]
    return [{key: row[key] for key in row if key in COMPARED or key.startswith("loss")} for row in rows]


def alter_teachers_transcripts(asr_train, command, scratch):
    """Puts transcripts in the cache that the teacher would not give again, so that a second pass changes the run."""
    asr_train("train", *command, "train.max_steps=1", "data.max_skipped_share=1", f"output_dir={scratch / 'first'}")
    shutil.rmtree(scratch / "first")
    for path in (scratch / "cache").glob("transcripts-*.jsonl"):
        write_rows(path, [row | {"text": "abcd"[row["row"] % 4]} for row in read_rows(path)])


def transcripts(asr_train, model):
    printed = asr_train("transcribe", model, "data/valid.jsonl", "--json", "--trust-code")
    return [json.loads(line) for line in printed.splitlines()]


def freeze_case(asr_train, name, case, project, scratch):
    """Trains the case's run, and returns what the tests need to know of it."""
    run = project / "exp" / name
    steps = case.checkpoint_step + STEPS_AFTER_CHECKPOINT
    intervals = f"train.validate_interval={case.checkpoint_step} checkpoint.interval={case.checkpoint_step}"
    written = f"{COMMON} output_dir=exp/{name} train.max_steps={steps} {intervals} {case.settings}"
    command = written.format(project=project).split()
    if "objective=distill" in command and "objective.targets=logits" not in command:
        alter_teachers_transcripts(asr_train, command, scratch)
    asr_train("train", *command)
    record = {
        "command": written,
        "checkpoint_step": case.checkpoint_step,
        "steps": steps,
        "transcripts": transcripts(asr_train, f"exp/{name}"),
        "transcripts_of_checkpoint": transcripts(asr_train, f"exp/{name}/checkpoints/step-{case.checkpoint_step:09d}"),
        "metrics": metrics_after(run, case.checkpoint_step),
    }
    if case.extended:
        finished = shutil.copytree(run, scratch / "finished")
        asr_train("train", *command, f"train.max_steps={steps + STEPS_OF_EXTENSION}")
        record["metrics_of_extension"] = metrics_after(run, steps)
        shutil.rmtree(run)
        finished.rename(run)
    else:
        shutil.rmtree(run / "checkpoints" / f"step-{steps:09d}")
    return record


def require_no_local_paths(project, *places):
    for path in project.rglob("*"):
        for place in places:
            if path.is_file() and str(place).encode() in path.read_bytes():
                sys.exit(f"{path} names {place}, which is a path of this machine.")


def freeze(release, scratch):
    cases = CASES[release]
    code = unpack_commit(release, scratch / "code")
    project = scratch / "project"
    write_data(project / "data")
    if "whisper_windows" in cases:
        write_long_clip(project / "data")
    write_pretrained_models(project / "hub", [case.settings for case in cases.values()])
    copy_own_models(code, project)
    records = {}
    with commands_of(code, project, scratch / "cache") as asr_train:
        asr_train("pack", "data/train.jsonl", "data/shards", "--shard-size", 3)
        for name, case in cases.items():
            print(name, flush=True)
            records[name] = freeze_case(asr_train, name, case, project, scratch)
    shutil.rmtree(project / "__pycache__", ignore_errors=True)
    archive.pack(release, project)
    text = json.dumps(records, indent=1, ensure_ascii=False).replace(str(project), "{project}")
    (archive.FIXTURES / f"{release}.json").write_text(text + "\n", encoding="utf-8")
    require_no_local_paths(project, scratch, sys.prefix, Path.home() / ".cache")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        freeze(sys.argv[1], Path(folder).resolve())
