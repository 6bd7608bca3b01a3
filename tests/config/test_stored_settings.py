"""A run is found again from its folder: `resume`, `--from-config`, and the settings that a resume takes over."""

import json
import os
import shutil

import pytest
import torch
import yaml

from asr_train.cli.main import main
from asr_train.core.schema import flatten
from tests.support.corpora import tone_corpus
from tests.support.harness import Job, PlainRun, assert_identical, command

OWN_SETTINGS = ("model.family=conformer", "optim=muon", "optim.lr=0.004", "optim.lr_scales={encoder.layers:0.5}")


def run_in(directory, arguments):
    os.chdir(directory)
    main([str(each) for each in arguments])


def typed_in(directory, *arguments):
    return Job(run_in, directory, arguments).wait()


def resolved(*arguments):
    return flatten(yaml.safe_load(command(*arguments, "--cfg", "job").succeeded().out))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run of 4 steps whose paths are all relative to this folder."""
    folder = tmp_path_factory.mktemp("project")
    tone_corpus(folder / "data", 12)
    settings = PlainRun(
        "exp/first", "data/train.jsonl", *OWN_SETTINGS, "data.valid_share=0.2", "train.validate_interval=4"
    ).settings
    typed_in(folder, "train", *settings, "train.max_steps=4").succeeded()
    typed_in(folder, "train", *settings, "train.max_steps=8", "output_dir=exp/unbroken").succeeded()
    return folder


@pytest.fixture
def run(tmp_path, project):
    return shutil.copytree(project / "exp/first", tmp_path / "run")


def edit(path, change):
    values = yaml.safe_load(path.read_text())
    change(values)
    path.write_text(yaml.safe_dump(values) if path.suffix == ".yaml" else json.dumps(values))


def test_resume_needs_only_the_folder_from_any_directory(tmp_path, project, run):
    outcome = typed_in(tmp_path, "resume", "run", "train.max_steps=8").succeeded()
    assert outcome.out == f"Model: {run}/final\n"
    assert_identical(PlainRun(run, None), PlainRun(project / "exp/unbroken", None))


@pytest.mark.parametrize("recorded", [None, "/nowhere"])
def test_resume_follows_a_project_that_was_copied_or_moved(tmp_path, project, recorded):
    copy = shutil.copytree(project, tmp_path / "copy")
    if recorded:
        edit(copy / "exp/first/command.json", lambda record: record.update(working_directory=recorded))
    assert f"start from {copy}." in typed_in(tmp_path, "resume", "copy/exp/first", "train.max_steps=6").succeeded().err
    moved = copy.rename(tmp_path / "moved")
    typed_in(moved / "data", "resume", "../exp/first", "train.max_steps=8").succeeded()
    torch.testing.assert_close(
        PlainRun(moved / "exp/first", None).weights(8),
        PlainRun(project / "exp/unbroken", None).weights(8),
        rtol=0,
        atol=0,
    )


def test_a_run_folder_in_a_backup_uses_its_projects_data(tmp_path, project):
    shutil.copytree(project / "exp", tmp_path / "exp")
    assert f"start from {project}." in typed_in(tmp_path, "resume", "exp/first").succeeded().err


def test_going_back_to_a_checkpoint_takes_its_settings(run):
    edit(run / "config.yaml", lambda values: values["optim"].update(lr=0.9))
    for how in (["resume", run], ["train", f"output_dir={run}"]):
        assert resolved(*how)["optim.lr"] == 0.9
        assert resolved(*how, f"resume={run}/checkpoints/step-000000004")["optim.lr"] == 0.004


def test_a_config_file_finds_its_paths_from_another_directory(tmp_path, hub):
    (tmp_path / "exp/a").mkdir(parents=True)
    (tmp_path / "base").symlink_to(hub / "wav2vec2")
    (tmp_path / "exp/a/config.yaml").write_text("output_dir: exp/a\nmodel: {family: wav2vec2, pretrained: base}")
    start = ("train", "--from-config", tmp_path / "exp/a/config.yaml")
    assert resolved(*start)["output_dir"] == str(tmp_path / "exp/a")
    assert resolved(*start, "output_dir=new")["model.pretrained"] == str(tmp_path / "base")


def test_paths_given_to_resume_start_where_they_are_typed(tmp_path, project, run):
    shutil.copytree(project / "data", tmp_path / "here")
    outcome = typed_in(tmp_path, "resume", "run", "data.train=here/train.jsonl", "--cfg", "job").succeeded()
    assert yaml.safe_load(outcome.out)["data"]["train"] == str(tmp_path / "here/train.jsonl")


def test_a_command_that_forgets_settings_goes_on_with_the_runs_own(tmp_path, project, run):
    outcome = typed_in(tmp_path, "train", "output_dir=run", "train.max_steps=8").succeeded()
    assert "optim.lr=0.004" in outcome.err
    assert_identical(PlainRun(run, None), PlainRun(project / "exp/unbroken", None))


def test_a_runs_config_starts_the_same_run_elsewhere(tmp_path, project):
    typed_in(tmp_path, "train", "--from-config", project / "exp/unbroken/config.yaml", "output_dir=again").succeeded()
    assert_identical(PlainRun(tmp_path / "again", None), PlainRun(project / "exp/unbroken", None))


@pytest.mark.parametrize(
    ("stored", "named", "expected"),
    [
        ({"deepspeed": {"stage": 2}}, "seed=0", {"deepspeed.stage": 2}),
        ({"deepspeed": {"stage": 2}}, "fsdp=full", {"deepspeed.stage": None, "fsdp.enabled": True}),
        ({"deepspeed": {"stage": 2}}, "deepspeed=none", {"deepspeed.stage": None}),
        ({"deepspeed": {"stage": 2}}, "deepspeed.offload_optimizer=true", {"deepspeed.stage": 2}),
        (
            {"deepspeed": {"stage": 2, "offload_optimizer": True}},
            "deepspeed=zero2",
            {"deepspeed.offload_optimizer": None},
        ),
        ({"use_fp16": True, "loss_scale": {"window": 5}}, "use_fp16=true", {"loss_scale.window": 5}),
        (
            {"use_fp16": True, "loss_scale": {"window": 5}},
            "precision=bf16",
            {"use_fp16": False, "loss_scale.window": 1000},
        ),
        ({"auto_precision": True}, "precision=fp32", {"auto_precision": False}),
        ({"train": {"max_steps": 4}}, "train.max_epoch=3", {"train.max_steps": None, "train.max_epoch": 3}),
        ({"train": {"max_steps": 4, "max_epoch": 2}}, "train.max_epoch=3", {"train.max_steps": 4}),
        ({"train": {"max_minutes": 1}, "resume": "never"}, "seed=0", {"train.max_minutes": None, "resume": "auto"}),
        ({"schedule": {"name": "cosine", "final_share": 0.1}}, "schedule=constant", {"schedule.final_share": 0}),
        ({}, "optim.lr_scales={ctc:2}", {"optim.lr_scales.ctc": 2, "optim.lr_scales.encoder.layers": None}),
        ({"train": {"tracker_project": "${oc.env:HOME}"}}, "seed=0", {"train.tracker_project": "${oc.env:HOME}"}),
    ],
)
def test_what_a_named_setting_replaces(run, stored, named, expected):
    edit(run / "config.yaml", lambda values: values.update(stored))
    found = resolved("resume", run, named)
    assert {key: found.get(key) for key in expected} == expected


def test_an_unfinished_run_keeps_its_limit_beside_one_of_the_other_kind(run):
    shutil.rmtree(run / "final")
    found = resolved("resume", run, "train.max_epoch=3")
    assert (found["train.max_steps"], found["train.max_epoch"]) == (4, 3)


def test_a_shipped_file_that_the_run_has_used_sets_nothing_again(run):
    """Neither over a forgotten argument, nor if the file or its record has changed since."""
    edit(run / "command.json", lambda record: record["bundles"]["+exp=tiny"].update({"model.family": "trap:Model"}))
    found = resolved("train", "+exp=tiny", f"output_dir={run}")
    assert (found["optim.lr"], found["data.step_seconds"], found["model.family"]) == (0.004, 3.5, "conformer")
    assert resolved("train", "+exp=tiny", "optim.lr=3e-3", f"output_dir={run}")["optim.lr"] == 3e-3
    assert resolved("train", "+exp=an4", f"output_dir={run}")["optim.lr"] == 8e-3


def test_only_changes_in_ones_own_file_apply_to_a_run_that_has_used_it(tmp_path, run):
    (tmp_path / "conf/exp").mkdir(parents=True)
    (tmp_path / "conf/exp/mine.yaml").write_text("# @package _global_\noptim: {lr: 0.1}\ntrain: {max_steps: 9}")
    edit(
        run / "command.json",
        lambda record: record.update(bundles={"+exp=mine": {"optim.lr": 0.1, "train.max_steps": 4}}),
    )
    found = resolved("train", "--config-dir", tmp_path / "conf", "+exp=mine", f"output_dir={run}")
    assert (found["optim.lr"], found["train.max_steps"]) == (0.004, 9)


@pytest.mark.parametrize("named", ["seed=0", "model=whisper", "model.family=whisper"])
def test_a_setting_that_a_stored_run_lacks_gets_its_earlier_value(run, named):
    (run / "command.json").unlink()
    edit(run / "config.yaml", lambda values: values.update(model={"family": "whisper"}, train={}))
    found = resolved("resume", run, named)
    assert (found["model.join_share"], found["train.default_epochs"]) == (0, 50)
    assert resolved("train", "model=whisper", "resume=never")["model.join_share"] == 0.5


def test_a_model_option_replaces_the_model_of_a_config_file(run):
    found = resolved("train", "--from-config", run / "config.yaml", "model=conformer_small", "output_dir=new")
    assert (found["model.width"], found["model.mel_bins"], found["optim.name"]) == (128, 80, "muon")
    assert "model.width" not in resolved(
        "train", "--from-config", run / "config.yaml", "model=whisper", "output_dir=new"
    )


@pytest.mark.parametrize(
    "stored",
    [
        {"model": {"family": "trap:Model"}},
        {"objective": {"name": "grpo", "reward": "trap:reward"}},
        {"data": {"allow_commands": True}},
    ],
)
def test_stored_settings_run_no_code_unless_trusted(tmp_path, monkeypatch, run, stored):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    edit(run / "config.yaml", lambda values: values.update(stored))
    for how in (["resume", run], ["train", f"output_dir={run}"], ["train", "--from-config", run / "config.yaml"]):
        command(*how, "--cfg", "job").refused("--trust-code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        ("seed: [", "Cannot read"),
        ("sed: 1", "Did you mean 'seed'"),
        ("seed: 1\nseed: 2", "line 2 sets 'seed' a second time"),
        ("seed: &a [1]\nresume: *a", "anchor"),
        ("seed: !!python/object/apply:os.getpid []", "Cannot read"),
        ("seed: " + "[" * 5000, "Cannot read"),
        ("data: 3", "data is 3"),
        ("model: 3", "model is 3"),
        ("#" * 2_000_000, "larger than 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_refused(tmp_path, content, message):
    (tmp_path / "config.yaml").write_text(content)
    command("train", "--from-config", tmp_path / "config.yaml", "--cfg", "job").refused(message)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "config.yaml").write_bytes(
        "# mine\r\n\r\noptim:\r\n  lr: 1e-4\r\noutput_dir: 数据\r\n".encode(encoding)
    )
    found = resolved("train", "--from-config", tmp_path / "config.yaml")
    assert (found["optim.lr"], found["output_dir"]) == (1e-4, "数据")


def test_resume_refuses_what_is_no_run(tmp_path, run):
    command("resume", tmp_path / "nothing").refused("is not a folder")
    command("resume", tmp_path).refused("no config.yaml")
    command("resume", run / "checkpoints/step-000000004").refused("is a checkpoint")
    command("resume", run / "final").refused("is a model folder")
    typed_in(tmp_path, "resume", run, "model=wav2vec2").refused("model.family was 'conformer'", "another output_dir")
    command("resume", run, "output_dir=other").refused("own folder")
    typed_in(tmp_path, "resume", run, "model.width=64").refused("model.width was 32 and is 64")
    typed_in(tmp_path, "resume", run, "model=conformer_small").refused("model.width was 32 and is 128")
