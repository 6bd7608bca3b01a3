"""A run's folder: a finished run stays as it is, what is replaced is set aside, and the same command resumes."""

import errno
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from asr_train import api
from asr_train.cli.main import train_main
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import CHECKOUT, Run, assert_identical, command, contents, tensors


@pytest.fixture(scope="module")
def unbroken(once, train_set, two_clips):
    settings = f"""data.valid={two_clips} train.max_steps=8 train.validate_interval=4 checkpoint.interval=2
        checkpoint.metric=loss model.dropout=0.1"""
    return once("run_folder-unbroken", lambda folder: Run(folder, train_set, *settings.split()).train())


@pytest.fixture
def finished(tmp_path, unbroken):
    return unbroken.again(shutil.copytree(unbroken.folder, tmp_path / "run"))


def assert_same_weights(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.parametrize("removed", [None, "checkpoints", "checkpoints/step-000000008", "result.json"])
def test_a_finished_runs_command_changes_nothing(finished, removed):
    (finished.folder / "final/README.md").write_text("mine")
    if removed:
        path = finished.folder / removed
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(finished.folder)
    finished.train("data.num_workers=1", processes=1 + (removed is None))
    assert "already finished, at step 8" in finished.last.err
    assert finished.last.out == f"Model: {finished.folder}/final\n"
    assert "already finished" in command("resume", finished.folder).succeeded().err
    assert contents(finished.folder) == before


def test_a_finished_run_without_checkpoints_cannot_go_on(finished):
    shutil.rmtree(finished.folder / "checkpoints")
    before = contents(finished.folder)
    finished.attempt("train.max_steps=9").refused("train.max_steps", "init_from.path")
    assert contents(finished.folder) == before


def test_a_finished_run_does_not_take_new_data_for_its_own(tmp_path):
    run = Run(tmp_path / "run", data := tone_corpus(tmp_path / "data", 6), "train.max_steps=1").train()
    write_rows(data, [*read_rows(data), read_rows(data)[0] | {"id": "added"}])
    run.attempt().refused("no longer the same run", "added")
    run.attempt("seed=1").refused("seed was 0")
    assert run.result() == {"state": "finished", "step": 1, "chosen": [1], "start_share": 0}


def test_a_result_that_is_replaced_is_set_aside(finished, unbroken):
    folder = finished.folder
    (folder / "final/README.md").write_text("mine")
    assert "optim.lr has no effect" in finished.train("optim.lr=0.1").last.err
    finished.train("checkpoint.avg_nbest_model=1")
    assert (folder / "final.earlier/README.md").read_text() == "mine"
    assert len(json.loads((folder / "final/model.json").read_text())["averaged_steps"]) == 1
    finished.train(f"resume={finished.checkpoint(4)}", "train.max_steps=4")
    assert_same_weights(finished.final(), unbroken.weights(4))
    assert_same_weights(tensors(folder / "final.earlier"), unbroken.final())
    assert (folder / "final.earlier-2").is_dir()
    assert (folder / "metrics.jsonl.earlier").read_bytes() == (unbroken.folder / "metrics.jsonl").read_bytes()


def test_a_limit_that_is_raised_in_the_config_counts(finished):
    config = finished.folder / "config.yaml"
    config.write_text(config.read_text().replace("max_steps: 8", "max_steps: 9"))
    assert "step 9/9" in command("resume", finished.folder).succeeded().err


def test_a_start_from_nothing_keeps_the_earlier_log(finished, unbroken):
    for name in ("checkpoints", "final"):
        shutil.rmtree(finished.folder / name)
    assert_identical(finished.train(), unbroken)
    assert (finished.folder / "metrics.jsonl.earlier").read_bytes() == (unbroken.folder / "metrics.jsonl").read_bytes()


def test_a_run_shares_its_folder_with_other_files(tmp_path, train_set):
    for name in ("notes.txt", "train.log"):
        (tmp_path / name).write_text("mine")
    run = Run(tmp_path, train_set, "checkpoint.keep_nbest_models=1", "train.report=true").train("train.max_steps=1")
    for path in (run.checkpoint(1) / "model/notes.txt", tmp_path / "report.html"):
        path.write_text("mine")
    run.train("train.max_steps=2")
    kept = {
        str(path.relative_to(tmp_path))
        for path in tmp_path.rglob("*")
        if path.is_file() and path.read_bytes() == b"mine"
    }
    assert kept == {
        "notes.txt",
        "train.log.earlier",
        "report.html.earlier",
        "checkpoints/step-000000001.pruned/model/notes.txt",
    }
    assert not list(tmp_path.glob("checkpoints/*.pruned/*/*.safetensors"))


@pytest.mark.parametrize("own_folder", [True, False])
def test_a_command_that_names_a_checkpoint_gets_further_each_time(tmp_path, unbroken, own_folder):
    source = unbroken.again(shutil.copytree(unbroken.folder, tmp_path / "source"))
    run, start = source if own_folder else source.again(tmp_path / "fork"), source.checkpoint(2)
    for step in (3, 5):
        run.train(f"resume={start}", f"train.max_minutes={step}", fault=f"SIGTERM:{step}")
        assert (run.result()["step"], "step 3/8" in run.last.err) == (step, step == 3)
    assert run.train("train.max_minutes=1e-6").result()["step"] == 6
    shutil.rmtree(start)  # as pruning does
    assert "step 7/8" in run.train(f"resume={start}", "data.num_workers=1").last.err
    assert "step 6/8" not in run.last.err
    assert_same_weights(run.final(), unbroken.final())
    assert "already finished" in run.train(f"resume={start}").last.err


def test_other_settings_go_back_to_the_checkpoint_again(finished):
    for rate in (0.1, 0.2):
        assert "step 3/8" in finished.train(f"resume={finished.checkpoint(2)}", f"optim.lr={rate}").last.err


@pytest.mark.parametrize("damage", [b"\0" * 300 + b"\n", b"\0" * 300, b'{"step": \xff}\n[]\n{}\n'])
def test_damaged_logs_do_not_stop_a_resume(tmp_path, unbroken, damage):
    run = unbroken.again(tmp_path).train("train.max_steps=4")
    for name in ("metrics.jsonl", "events.jsonl", "skipped.jsonl"):
        first, *rest = (tmp_path / name).read_bytes().splitlines(keepends=True) or [b""]
        (tmp_path / name).write_bytes(first + damage + b"".join(rest) + b'{"split": "tr')
    for name in ("config.yaml", "command.json", "diagnosis.json", "result.json", "measured/train-0.npz"):
        (tmp_path / name).write_bytes(b"\0" * 100)
    assert_identical(run.train("train.report=true"), unbroken)
    assert damage in (tmp_path / "metrics.jsonl.damaged").read_bytes()
    assert (tmp_path / "report.html").exists()


def test_a_validation_that_was_broken_off_reaches_its_checkpoint(tmp_path, unbroken):
    unbroken = unbroken.again(tmp_path / "unbroken", "train.max_steps=4").train()
    run = unbroken.again(tmp_path / "run").train(fault="SIGTERM:valid")
    assert run.result() == {"state": "stopped", "step": 4, "cause": "SIGTERM"}
    assert_identical(run.train(), unbroken)
    assert "[4]" in command("average", run.folder, tmp_path / "best", "--best", 1).succeeded().out
    assert "already finished" in run.train().last.err


@pytest.mark.parametrize("change", [{"files": []}, {"files": {}}, {"identity": 1}, {"format_version": None}, []])
def test_a_meta_file_of_the_wrong_form_is_damage(finished, unbroken, change):
    shutil.rmtree(finished.folder / "final")
    meta = finished.checkpoint(8) / "meta.json"
    meta.write_text(json.dumps(change and json.loads(meta.read_text()) | change))
    command("average", finished.folder, finished.folder / "last", "--last", 1).refused("damaged")
    assert_identical(finished.train(), unbroken)


def zero_some_weights(folder):
    file = sorted(folder.glob("*.safetensors"))[0]
    stored = file.read_bytes()
    file.write_bytes(stored[:-1100] + bytes(1000) + stored[-100:])
    return file


@pytest.mark.parametrize("model", ["final", "checkpoints/step-000000008/model", "format 1"])
def test_damaged_weights_are_refused_by_whatever_loads_them(tmp_path, finished, valid_set, model):
    if model == "format 1":
        model = (
            shutil.copytree(CHECKOUT / "tests/fixtures/version-1/run", tmp_path / "old")
            / "checkpoints/step-000000150/model"
        )
    file = zero_some_weights(folder := finished.folder / model)
    for arguments in (
        ("evaluate", folder, valid_set),
        ("transcribe", folder, valid_set),
        ("check", valid_set, "--model", folder),
        ("export", folder, tmp_path / "out", "--format", "onnx"),
    ):
        command(*arguments).refused(file, "damaged")
    with pytest.raises(api.UserError, match="damaged"):
        api.load(folder)
    new = finished.again(tmp_path / "new")
    for settings in ([f"init_from.path={file}"], ["objective=distill", f"objective.teacher={folder}"]):
        new.attempt(*settings).refused(file, "damaged")
    assert new.result()["state"] == "failed"


def test_a_damaged_final_is_made_again_and_an_edited_one_still_loads(finished, unbroken, valid_set):
    file = zero_some_weights(finished.folder / "final")
    assert_same_weights(finished.train().final(), unbroken.final())
    assert (finished.folder / "final.damaged").is_dir()
    save_file({name: weight / 2 for name, weight in load_file(file).items()}, file)
    command("evaluate", finished.folder, valid_set).succeeded()


def train_without_room_for_final(arguments):
    def fill_the_disk(event, details):
        if event == "open" and str(details[0]).endswith("content/model.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(fill_the_disk)
    train_main(arguments)


def test_a_full_disk_in_the_final_average(tmp_path, unbroken):
    run = unbroken.again(tmp_path)
    run.attempt(entry=train_without_room_for_final).refused("Cannot write", "final", "Free some space")
    assert (run.result()["state"], run.result()["step"]) == ("failed", 8)
    assert_identical(run.train(), unbroken)
    assert run.result().items() >= {"state": "finished", "step": 8}.items()


def test_a_setting_that_a_finished_run_cannot_use_is_named_and_not_stored(finished):
    before = contents(finished.folder)
    assert (
        "new value of optim.lr, train.max_steps has no effect"
        in finished.train("optim.lr=0.1", "train.max_steps=4").last.err
    )
    assert contents(finished.folder) == before


def test_a_change_that_leaves_the_training_as_it_is_does_not_undo_going_back_once(finished):
    going_back = f"resume={finished.checkpoint(2)}"
    finished.train(going_back).train("checkpoint.avg_nbest_model=1")
    assert "already finished" in finished.train(going_back).last.err


def test_a_final_without_its_tokenizer_is_made_again(finished, valid_set):
    (finished.folder / "final/characters.json").unlink()
    command("transcribe", finished.folder, valid_set).refused("has no tokenizer")
    assert (finished.train().folder / "final/characters.json").exists()


@pytest.mark.parametrize("names", [(".lock", "result.json"), ("checkpoints/step-000000100/weights", "config.yaml")])
def test_another_programs_folder_that_resembles_a_run_is_left_alone(tmp_path, train_set, names):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("lr: 1")
    before = contents(tmp_path)
    Run(tmp_path, train_set).attempt().refused(names[1], "of ours")
    assert contents(tmp_path) == before
