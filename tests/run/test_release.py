"""What the released commit made and offered still works, and gives the same results. Its code runs beside ours."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from asr_train import api
from asr_train.cli.main import main
from asr_train.core.schema import flatten
from tests.support.corpora import read_rows
from tests.support.harness import CHECKOUT, Job, command, finish, program
from tests.support.marks import exhaustive_but
from tests.support.tiny_models import FAMILIES

RELEASE = "314cd22"
STEPS = 20
COMMANDS = ["train", "check", "list", "pack", "transcribe", "evaluate", "score", "ngram", "average", "export", "report"]

CONFORMER = (
    "+exp=tiny model.width=16 model.feed_forward=16 model.mel_bins=16 model.subsampling_channels=4 model.dropout=0"
)
HYBRID = f"{CONFORMER} model.decoder_layers=1 model.ctc_weight=0.5"
FROM_HYBRID = f"{HYBRID} init_from.path={{runs}}/hybrid"
CASES = {
    "hybrid": f"{HYBRID} tokenizer=bpe tokenizer.vocab_size=12 data.train={{runs}}/shards decoding.method=rescoring",
    "muon": f"{HYBRID} optim=muon",
    "defaults": "model.dropout=0",
    "consistency": f"{HYBRID} model.consistency_weight=0.2",
    "experts": f"{CONFORMER} model.experts=4",
    "whisper": FAMILIES["whisper"],
    "whisper_lora": f"{FAMILIES['whisper']} model.lora.rank=2 model.window=full",
    "wav2vec2": FAMILIES["wav2vec2"],
    "speech_llm": f"{FAMILIES['speech_llm']} model.dropout=0",
    "speech_llm_experts": "model=speech_llm model.pretrained={hub}/mixtral model.encoder={runs}/hybrid/final "
    "model.dropout=0",
    "own": FAMILIES["own"],
    "distill_logits": f"{HYBRID} tokenizer.path={{runs}}/hybrid objective=distill objective.teacher={{runs}}/hybrid",
    "distill_transcripts": f"{CONFORMER} objective=distill objective.teacher={{hub}}/wav2vec2",
    "dpo_ctc": f"{FROM_HYBRID} objective=dpo",
    "dpo_decoder": f"{FROM_HYBRID} objective=dpo objective.head=decoder",
    "grpo_ctc": f"{FROM_HYBRID} objective=grpo objective.group=3",
    "grpo_decoder": f"{FROM_HYBRID} objective=grpo objective.group=3 objective.head=decoder",
    "speech_llm_wav2vec2": "model=speech_llm model.pretrained={hub}/llama model.encoder={hub}/wav2vec2 model.dropout=0",
}
# The release counted wav2vec2's time masks at 100 frames a second, where it has 50, and started every
# target of Whisper with a space. It also trained Whisper's token embeddings.
AS_RELEASED = {"wav2vec2": ["model.mask_frame_rate=100"]}
AS_RELEASED |= {
    case: ["model.decodable_targets=false", "model.freeze_embeddings=false"] for case in ("whisper", "whisper_lora")
}
# A Conformer from scratch had the optimizer and schedule of other runs, and the default one was conformer_small.
AS_RELEASED["muon"] = ["optim.weight_decay=0.01", "schedule=inverse_sqrt"]
AS_RELEASED["defaults"] = ["model=conformer_small", "optim=adamw", "schedule=inverse_sqrt"]
AS_RELEASED |= {
    case: ["optim=adamw", "schedule=inverse_sqrt"]
    for case in ("hybrid", "consistency", "experts", "distill_logits", "distill_transcripts")
}
NEW_RUNS = [case for case in CASES if case != "speech_llm_wav2vec2"]  # whose encoder has no setting for that

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release")]


class Release:
    """The released code, and what it makes of each case."""

    def __init__(self, folder, hub, train_set, valid_set):
        self.code, self.runs, self.hub = folder / "code", folder / "runs", hub
        self.common = [f"data.train={train_set}", f"data.valid={valid_set}", "data.step_seconds=3.5", "optim.lr=1e-3"]
        self.common += [f"train.max_steps={STEPS}", "train.validate_interval=10", "train.log_interval=1", "device=cpu"]
        self.common += ["schedule.warmup_steps=3", "train.report=false", "train.tensorboard=false"]
        self.common += ["train.validate_first=false"]
        self.fine_tune = [*self.common, f"init_from.path={self.runs / 'defaults'}", "train.max_steps=1"]
        archive = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout's history lacks the released commit {RELEASE}")
        self.code.mkdir()
        self.runs.mkdir()
        subprocess.run(["tar", "-x", "-C", self.code], input=archive.stdout, check=True)
        commands = {"pack": ["pack", train_set, self.runs / "shards", "--shard-size", 5]}
        commands |= {f"{name}.help": [name, "--help"] for name in COMMANDS}
        for case in CASES:
            commands[case] = ["train", *self.settings(case), f"output_dir={self.runs / case}"]
            commands[f"{case}.heard"] = ["transcribe", self.runs / case, valid_set, "--json", "--trust-code"]
        commands["fine_tuned"] = ["train", *self.fine_tune, f"output_dir={self.runs / 'fine_tuned'}"]
        listed = [[list(map(str, arguments)), f"{self.runs / name}.out"] for name, arguments in commands.items()]
        (folder / "commands.json").write_text(json.dumps(listed))
        # A user's own model stays as it was written for the release.
        variables = {
            "PYTHONPATH": f"{self.code}:{self.code}/egs/custom_model",
            "ASR_TRAIN_CACHE": str(folder / "cache"),
        }
        driver = program(
            sys.executable, CHECKOUT / "tests/support/release_driver.py", folder / "commands.json", env=variables
        )
        assert Path(finish(driver, 900).succeeded().out.split()[0]) == self.code

    def settings(self, case):
        own = CASES[case].format(hub=self.hub, runs=self.runs, checkout=self.code).split()
        return [*self.common, *own]

    def printed(self, name):
        return (self.runs / f"{name}.out").read_text()

    def ours(self, *arguments):
        return Job(_with_path, str(self.code / "egs/custom_model"), list(map(str, arguments))).wait().succeeded()


def _with_path(path, arguments):
    sys.path.insert(0, path)
    main(arguments)


@pytest.fixture(scope="module")
def release(tmp_path_factory, hub, train_set, valid_set):
    return Release(tmp_path_factory.mktemp("release"), hub, train_set, valid_set)


def assert_same_metrics(ours, theirs):
    found, expected = (read_rows(folder / "metrics.jsonl") for folder in (ours, theirs))
    assert len(expected) == STEPS + 2
    for one, other in zip(found, expected, strict=True):
        compared = [key for key in other if key.startswith("loss") or key in ("lr", "utterances", "wer", "cer")]
        assert other.keys() <= one.keys()
        assert [one[key] for key in compared] == pytest.approx([other[key] for key in compared], abs=1e-5)


@pytest.mark.parametrize("case", exhaustive_but(NEW_RUNS, "hybrid", "whisper", "wav2vec2", "speech_llm", "grpo_ctc"))
def test_a_new_run_has_the_releases_losses_and_config_keys(tmp_path, release, case):
    release.ours("train", *release.settings(case), *AS_RELEASED.get(case, []), f"output_dir={tmp_path}")
    assert_same_metrics(tmp_path, release.runs / case)
    ours, theirs = (
        flatten(yaml.safe_load((each / "config.yaml").read_text())) for each in (tmp_path, release.runs / case)
    )
    assert theirs.keys() <= ours.keys()


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_resumes_to_the_releases_losses(tmp_path, release, case):
    """By the command that began it, and every other one from its folder alone."""
    run = shutil.copytree(
        release.runs / case, tmp_path / "run", ignore=shutil.ignore_patterns("final", f"step-*{STEPS}")
    )
    by_command = list(CASES).index(case) % 2 == 0
    how = ["train", *release.settings(case), f"output_dir={run}"] if by_command else ["resume", run, "--trust-code"]
    said = release.ours(*how, f"data.cache_dir={tmp_path}/cache").err
    assert "step-000000010" in said
    assert not re.search(r"[1-9]\d* teacher's transcripts to make", said)
    assert_same_metrics(run, release.runs / case)
    kept = flatten(yaml.safe_load((run / "config.yaml").read_text()))
    assert [kept[key] for key in ("checkpoint.metric", "checkpoint.final", "train.default_epochs")] == [
        "wer",
        "average",
        50,
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_stored_model_gives_the_releases_transcripts(release, valid_set, case):
    heard = release.ours("transcribe", release.runs / case, valid_set, "--json", "--trust-code").out
    ours, theirs = (
        [json.loads(line) for line in text.splitlines()] for text in (heard, release.printed(f"{case}.heard"))
    )
    assert len(theirs) == 7
    for one, other in zip(ours, theirs, strict=True):
        rounded = {key: pytest.approx(other[key], rel=1e-4) for key in ("score", "confidence")}
        assert {key: one[key] for key in other} == other | rounded


def test_the_releases_default_model_is_fine_tuned_as_it_was(tmp_path, release):
    said = release.ours("train", *release.fine_tune, f"output_dir={tmp_path}")
    folders = tmp_path, release.runs / "fine_tuned"
    ours, theirs = (flatten(yaml.safe_load((each / "config.yaml").read_text())) for each in folders)
    compared = [key for key in theirs if key.startswith(("model.", "optim.", "schedule."))]
    assert [ours[key] for key in compared] == [theirs[key] for key in compared], said.err


def test_released_names_are_still_there(release):
    for pattern in ("conf/*/*.yaml", "egs/*/run.sh"):
        assert [
            path for path in release.code.glob(pattern) if not (CHECKOUT / path.relative_to(release.code)).exists()
        ] == []
    names = re.findall(r'^    "(\w+)",$', (release.code / "asr_train/api.py").read_text(), re.MULTILINE)
    assert {"load"} < set(names) <= set(api.__all__)
    for name in COMMANDS:
        theirs, ours = (
            set(re.findall(r"--[\w-]+", text))
            for text in (release.printed(f"{name}.help"), command(name, "--help").out)
        )
        assert {"--help"} <= theirs <= ours
