"""A Conformer from scratch has defaults of its own. They reach no other run, and replace nothing that was chosen."""

import json
import re

import pytest

from asr_train.config.job import Command, training_job
from asr_train.config.stored import write_run_files
from asr_train.models.store.metadata import read_metadata
from asr_train.text.loading import load_tokenizer
from tests.config.test_stored_settings import edit, resolved
from tests.support.harness import Run, command, compose_config

SCRATCH, GENERAL = ("muon", 8e-3, 0.1, "linear"), ("adamw", 1e-3, 0.01, "inverse_sqrt")


def updates(settings):
    return tuple(settings[key] for key in ("optim.name", "optim.lr", "optim.weight_decay", "schedule.name"))


def new_run(*arguments):
    return resolved("train", *arguments, "resume=never")


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory, train_set):
    settings = "model=conformer_small", "optim=adamw", "schedule=inverse_sqrt"
    return Run(tmp_path_factory.mktemp("plain") / "run", train_set, *settings).train("train.max_steps=1").folder


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", SCRATCH),
        ("model=transducer_small_v2", SCRATCH),
        ("model=conformer_small", ("muon", 7e-3, 0.1, "linear")),
        ("model.freeze=[encoder]", GENERAL),
        ("model=conformer_medium", ("muon", 4e-3, 0.1, "linear")),
        ("model=conformer_large_v2", ("muon", 2e-3, 0.1, "linear")),
        ("optim.lr=1e-3 optim.weight_decay=0.01", ("muon", 1e-3, 0.01, "linear")),
        ("optim=muon schedule=inverse_sqrt", (*SCRATCH[:3], "inverse_sqrt")),
        ("train.early_stopping_patience=3 data.valid_share=0.1", (*SCRATCH[:3], "inverse_sqrt")),
        ("optim=adamw", (*GENERAL[:3], "linear")),
        ("optim.name=adamw schedule.name=cosine", (*GENERAL[:3], "cosine")),
        ("model=wav2vec2", ("adamw", 5e-5, 0.01, "inverse_sqrt")),
        ("model.family=wav2vec2", GENERAL),
    ],
)
def test_the_optimizer_and_the_schedule_of_a_new_run(arguments, expected):
    assert updates(new_run(*arguments.split())) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("defaults: [{override /optim: adamw}]", (*GENERAL[:3], "linear")),
        ("optim: {lr: 0.001}\nschedule: {name: inverse_sqrt}", ("muon", 1e-3, 0.1, "inverse_sqrt")),
    ],
)
def test_an_experiment_of_ones_own_stands(tmp_path, text, expected):
    assert updates(new_run(*own_experiment(tmp_path, text))) == expected


def test_a_deepspeed_json_that_names_adamw_keeps_it(tmp_path):
    (path := tmp_path / "zero.json").write_text(json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}))
    assert updates(new_run(f"deepspeed.config={path}")) == GENERAL


@pytest.mark.parametrize("heads", [count for count in range(1, 73) if 72 % count == 0])
def test_every_head_count_of_the_plain_model_still_works(heads):
    assert compose_config([f"model.heads={heads}"]).model.width == (144 if 64 % heads else 128)


def test_separable_subsampling_selects_the_plain_kind():
    assert new_run()["model.deep_subsampling"]
    assert not new_run("model.separable_subsampling=true")["model.deep_subsampling"]
    both = "model.separable_subsampling=true", "model.deep_subsampling=true"
    command("train", *both, "--cfg", "job").refused("Choose one")


def model_of(settings):
    return {key: value for key, value in settings.items() if key.startswith("model.")}


@pytest.mark.parametrize("arguments", ["", "model.streaming=true", "model.ctc_weight=0.4 model.consistency_weight=0.1"])
def test_the_default_is_the_small_transducer_with_a_beam(arguments):
    found = new_run(*arguments.split())
    assert found == new_run("model=transducer_small_v2", *arguments.split())
    assert (found["model.transducer.width"], found["decoding.method"]) == (192, "transducer_beam")


@pytest.mark.parametrize(
    "arguments",
    [
        "model.ctc_weight=1",
        "model.transducer.width=0",
        "model.decoder_layers=2 model.ctc_weight=0.3",
        "model.consistency_weight=0.2",
        "decoding.method=ctc_beam",
        "objective=distill objective.teacher=x",
        "objective=grpo",
    ],
)
def test_a_command_about_ctc_or_a_decoder_gets_no_transducer(arguments):
    assert new_run(*arguments.split()) == new_run("model=conformer_small_v2", *arguments.split())


class Runs:
    """Runs of one step, beside a default one."""

    def __init__(self, folder, train_set, valid_set):
        self.folder, self.default = folder, folder / "default"
        self.data = f"data.train={train_set}", f"data.valid={valid_set}", "train.max_steps=1", "data.step_seconds=4"
        self.log("default")

    def log(self, name, *arguments):
        return command("train", *self.data, *arguments, f"output_dir={self.folder / name}").succeeded().err

    def heads(self, name, *arguments):
        self.log(name, *arguments)
        stored = read_metadata(self.folder / name / "final")
        return stored.model["transducer"]["width"], stored.decoding["method"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_set, valid_set):
    return Runs(tmp_path_factory.mktemp("runs"), train_set, valid_set)


def test_a_run_that_starts_from_a_default_one_has_its_heads(runs):
    assert runs.heads("tuned", f"init_from.path={runs.default}") == (192, "transducer_beam")
    assert runs.heads("grpo", f"init_from.path={runs.default}", "objective=grpo") == (192, "ctc_greedy")
    as_ctc = "--from-config", runs.default / "config.yaml", "model=conformer_small_v2"
    assert runs.heads("ctc", *as_ctc) == runs.heads("tuned_ctc", f"init_from.path={runs.folder}/ctc") == (0, "greedy")


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        ("seed=1", "transducer_beam"),
        ("model.transducer.width=64", "transducer_beam"),
        ("model.transducer.width=0 model.ctc_weight=1", "greedy"),
        ("objective=grpo", "ctc_greedy"),
    ],
)
def test_a_copied_config_gets_the_method_that_suits_its_changes(runs, arguments, method):
    assert new_run("--from-config", runs.default / "config.yaml", *arguments.split())["decoding.method"] == method


def test_a_run_that_decodes_with_a_head_that_it_freezes_is_warned(runs):
    grpo = f"init_from.path={runs.default}", "objective=grpo"
    assert "Set decoding.method=ctc_greedy" in runs.log("stale", *grpo, "decoding.method=greedy")
    assert "Set decoding.method" not in runs.log("fresh", *grpo)


def test_a_default_student_learns_a_default_teachers_logits(runs, plain_run):
    teacher = f"objective.teacher={runs.default}", f"tokenizer.path={runs.default}"
    assert "logits for: ctc" in runs.log("student", "objective=distill", *teacher, "objective.targets=logits")
    copied = "--from-config", runs.folder / "student/config.yaml"
    assert new_run(*copied, "seed=1")["model.features"] == "sherpa"
    assert new_run(*copied, f"objective.teacher={plain_run}")["model.features"] == "auto"


def test_the_advice_for_a_new_vocabulary_works(runs):
    start, upper = f"init_from.path={runs.default}", "text.case=upper"
    warned = runs.log("half", start, upper, "init_from.excludes=[ctc]")
    other = command(
        "train",
        *runs.data,
        start,
        "tokenizer.kind=bpe",
        "tokenizer.vocab_size=20",
        "tokenizer.grow=false",
        f"output_dir={runs.folder}/other",
    )
    (advice,) = {*re.findall(r"init_from.excludes=\[.*?]", warned + other.refused("another tokenizer").err)}
    runs.log("anew", start, upper, advice)
    pieces = ["".join(load_tokenizer(runs.folder / name / "final").pieces()) for name in ("half", "anew")]
    assert "a" in pieces[0] and "a" not in pieces[1] and "A" in pieces[1]


def test_the_ctc_part_of_a_default_model_keeps_its_features(runs):
    part = f"init_from.path={runs.default}", "model=conformer_small_v2", "init_from.excludes=[transducer]"
    assert "only some output layers" not in runs.log("ctc_part", *part)
    assert read_metadata(runs.folder / "ctc_part/final").model["features"] == "sherpa"
    assert new_run(f"init_from.path={runs.folder}/ctc_part")["model.features"] == "sherpa"
    assert new_run(*part, "model.features=kaldi")["model.features"] == "kaldi"


def own_experiment(folder, text):
    (folder / "exp").mkdir(exist_ok=True)
    (folder / "exp/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    return "--config-dir", folder, "+exp=mine"


@pytest.mark.parametrize(
    ("experiment", "option"),
    [(None, "conformer_small"), ("aishell", "conformer_medium"), ("librispeech_960", "conformer_large")],
)
def test_a_plain_model_is_fine_tuned_with_the_plain_option_and_adamw(tmp_path, plain_run, experiment, option):
    expected = model_of(new_run(f"model={option}"))
    shipped = [f"+exp={experiment}"] if experiment else []
    for arguments in (shipped, own_experiment(tmp_path, f"defaults: [{experiment or ''}]")):
        found = new_run(*arguments, f"init_from.path={plain_run}")
        assert (model_of(found), updates(found)) == (expected, GENERAL)


def test_a_model_option_that_the_user_chose_is_never_exchanged(tmp_path, plain_run):
    own = own_experiment(tmp_path, "defaults: [{override /model: conformer_small_v2}]")
    for arguments in (own, ["model=conformer_small_v2"]):
        assert new_run(*arguments, f"init_from.path={plain_run}")["model.deep_subsampling"]


@pytest.mark.parametrize(
    "arguments",
    ["+exp=commonvoice model=whisper", "+exp=aishell model=wav2vec2", "+exp=librispeech_5 model.family=wav2vec2"],
)
def test_a_shipped_experiment_takes_another_family(arguments):
    assert "model.deep_subsampling" not in new_run(*arguments.split())


def test_an_experiment_that_shapes_a_conformer_is_named_when_another_family_is_chosen(tmp_path):
    own = own_experiment(tmp_path, "defaults: [an4]")
    for arguments, name in [(["+exp=librispeech_3h"], "+exp=librispeech_3h"), (own, "+exp=an4")]:
        for choice in ("model=whisper", "model.family=wav2vec2"):
            command("train", *arguments, choice, "--cfg", "job").refused(f"{name} is for another kind of model")
    command("train", "model=whisper", "model.layers=2", "--cfg", "job").refused("Unknown key 'model.layers'")


def test_a_width_in_ones_own_file_stands_and_an_inherited_one_follows_the_heads(tmp_path):
    inherits = own_experiment(tmp_path, "defaults: [librispeech_3h]\nmodel: {heads: 6}")
    assert new_run(*inherits)["model.width"] == 144
    states = own_experiment(tmp_path, "defaults: [librispeech_3h]\nmodel: {heads: 6, width: 128}")
    command("train", *states, "--cfg", "job").refused("model.width=128")
    command("train", "+exp=tiny", "model.heads=6", "--cfg", "job").refused("model.width=64")


def released_run(folder, *arguments):
    """The config.yaml of a run from before deep subsampling."""
    plain = "model=conformer_small", "optim=adamw", "schedule=inverse_sqrt", "train.max_epoch=5"
    (path := folder / "config.yaml").write_text(command("train", *plain, *arguments, "--cfg", "job").out)
    edit(path, lambda values: values["model"].pop("deep_subsampling"))
    return resolved("resume", folder)


@pytest.mark.parametrize("arguments", ["", "model=conformer_small", "+exp=librispeech_5"])
def test_a_run_from_before_deep_subsampling_resumes_as_it_was(tmp_path, arguments):
    """Its folder has no command.json, so nothing tells which files it was begun with."""
    stored = released_run(tmp_path)
    assert (updates(stored), stored["model.width"], stored["model.deep_subsampling"]) == (GENERAL, 144, False)
    assert resolved("resume", tmp_path, *arguments.split()) == stored


def test_such_a_run_takes_an_experiment_that_it_is_known_not_to_have_used(tmp_path):
    released_run(tmp_path)
    (tmp_path / "command.json").write_text(json.dumps({"bundles": {"model=conformer_small": {}}}))
    assert resolved("resume", tmp_path, "+exp=librispeech_5")["train.max_epoch"] == 10


@pytest.mark.parametrize("base", [None, "+exp=librispeech_5"])
def test_a_run_follows_ones_own_file_but_not_a_new_release_of_the_experiment_that_it_builds_on(tmp_path, base):
    stored = released_run(tmp_path)
    edit(tmp_path / "config.yaml", lambda values: values["model"].update(deep_subsampling=False))  # as a resume does
    record = {"bundles": {"+exp=mine": {"train.max_epoch": 5}}, "base": base}
    (tmp_path / "command.json").write_text(json.dumps(record))

    def resumed(text):
        return resolved("resume", tmp_path, *own_experiment(tmp_path, text))

    assert resumed("defaults: [librispeech_5]") == stored
    assert resumed("defaults: [librispeech_5]\ntrain: {max_epoch: 10}") == stored | {"train.max_epoch": 10}
    assert resumed("defaults: [librispeech_5, {override /schedule: cosine}]") == stored | {"schedule.name": "cosine"}


def test_a_run_follows_ones_own_file_to_another_shipped_experiment(tmp_path):
    first = own_experiment(tmp_path, "defaults: [librispeech_5]")
    job = training_job(Command(["+exp=mine", f"output_dir={tmp_path}"], config_dir=str(tmp_path)))
    write_run_files(tmp_path, job.config, job.record)
    assert resolved("resume", tmp_path, *first)["optim.lr"] == 8e-3
    assert resolved("resume", tmp_path, *own_experiment(tmp_path, "defaults: [tiny]"))["optim.lr"] == 3e-3
