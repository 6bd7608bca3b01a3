"""A Conformer from scratch has defaults of its own. They reach no other run, and replace nothing that was chosen."""

import json

import pytest
import yaml

from tests.run.test_stored_settings import edit, resolved
from tests.support.harness import Run, command, compose_config

SCRATCH, GENERAL = ("muon", 8e-3, 0.1, "linear"), ("adamw", 1e-3, 0.01, "inverse_sqrt")


def updates(settings):
    return tuple(settings[key] for key in ("optim.name", "optim.lr", "optim.weight_decay", "schedule.name"))


def new_run(*arguments):
    return resolved("train", *arguments, "resume=never")


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory, train_set):
    settings = "model.family=conformer", "optim=adamw", "schedule=inverse_sqrt"
    return Run(tmp_path_factory.mktemp("plain") / "run", train_set, *settings).train("train.max_steps=1").folder


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", SCRATCH),
        ("model=transducer_small", SCRATCH),
        ("model=conformer_medium", ("muon", 4e-3, 0.1, "linear")),
        ("model=conformer_large", ("muon", 2e-3, 0.1, "linear")),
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
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    assert updates(new_run("--config-dir", tmp_path, "+exp=mine")) == expected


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


def test_fine_tuning_keeps_the_general_defaults_and_the_shape_of_a_plain_model(plain_run):
    found = new_run(f"init_from.path={plain_run}")
    assert updates(found) == GENERAL
    assert (found["model.deep_subsampling"], found["model.width"], found["model.macaron"]) == (False, 32, True)
    assert (found["model.dropout"], found["model.specaugment.frequency_masks"]) == (0.1, 2)
    assert new_run(f"init_from.path={plain_run}", "model.width=64")["model.width"] == 64


@pytest.mark.parametrize("arguments", ["", "model=conformer_small", "+exp=librispeech_3h"])
def test_a_run_from_before_deep_subsampling_resumes_as_it_was(tmp_path, arguments):
    """Its folder has no command.json, so nothing tells which files it was begun with."""
    stored = command("train", "model=conformer_plain", "optim=adamw", "schedule=inverse_sqrt", "--cfg", "job").out
    (path := tmp_path / "config.yaml").write_text(stored)
    edit(path, lambda values: values["model"].pop("deep_subsampling"))
    found = resolved("resume", tmp_path, *arguments.split())
    assert updates(found) == GENERAL
    assert {key: found[f"model.{key}"] for key in ("width", "kernel", "deep_subsampling")} == {
        key: yaml.safe_load(stored)["model"][key] for key in ("width", "kernel", "deep_subsampling")
    }
