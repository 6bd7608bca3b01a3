"""The settings that a fine-tune chooses for itself."""

import pytest
import torch
import yaml

from asr_train.cli.main import train_main
from asr_train.config.job import Command, training_job
from asr_train.run.auto_settings import Task, epochs, peak_rate
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import assert_identical, tensors

OPEN = ("optim.lr=auto", "objective.anchor_weight=auto")


def stored(run):
    return yaml.safe_load((run.folder / "config.yaml").read_text())


def train_as_if_understood(arguments):
    from asr_train.run import starting_model

    starting_model._LEAST_AGREEMENT = 0
    train_main(arguments)


def train_as_if_large_and_understood(arguments):
    from asr_train.run import auto_settings

    auto_settings._LARGE_PARAMETERS = 1000
    train_as_if_understood(arguments)


def test_more_weights_get_a_lower_rate_and_more_data_fewer_epochs_but_more_steps():
    for task in Task:
        rates = [peak_rate(size, 1, task) for size in (38e6, 73e6, 242e6, 1550e6)]
        assert rates == sorted(set(rates), reverse=True)
        assert peak_rate(1000, 1, task) == rates[0]
        hours = [0.01, 0.1, 1, 10, 1000]
        counts = [epochs(each, task) for each in hours]
        assert counts == sorted(counts, reverse=True)
        seen = [each * count for each, count in zip(hours, counts, strict=True)]
        assert seen == sorted(seen)


def test_more_data_lower_the_rate_only_for_speech_that_the_model_knows():
    hours = (0.1, 0.5, 1, 1.25, 1000)
    assert [peak_rate(38e6, each, Task.DOMAIN) for each in hours] == pytest.approx([1e-4, 1e-4, 5e-5, 4e-5, 4e-5])
    assert len({peak_rate(38e6, each, Task.LANGUAGE) for each in hours}) == 1
    assert len({peak_rate(600e6, each, Task.DOMAIN, of_adapters=True) for each in hours}) == 1


def test_the_choices_are_printed_stored_and_kept(tmp_path, new_run):
    unbroken = new_run(tmp_path / "unbroken", "whisper", *OPEN).train(entry=train_as_if_understood)
    config = stored(unbroken)
    rate = config["optim"]["lr"]
    count = config["train"]["default_epochs"]
    assert f"optim.lr={rate:g} train.default_epochs={count} objective.anchor_weight=" in unbroken.last.err
    assert max(unbroken.column("lr")) == pytest.approx(rate)
    assert unbroken.column("epoch")[-1] == count - 1
    run = unbroken.again(tmp_path / "run").train("train.max_minutes=1e-9", entry=train_as_if_understood)
    assert run.steps() == [1]
    assert_identical(run.train(), unbroken)  # which would choose otherwise, if it chose again


def test_a_new_language_gets_a_higher_rate_and_no_mix_that_was_not_tried(tmp_path, new_run, hub):
    known = new_run(tmp_path / "known", "whisper", *OPEN, "train.max_steps=2")
    new = known.again(tmp_path / "new").train()
    known.train(entry=train_as_if_understood)
    assert "speech that is new to the model" in new.last.err
    assert stored(new)["optim"]["lr"] > 2 * stored(known)["optim"]["lr"]
    torch.testing.assert_close(new.final(), new.weights(), rtol=0, atol=0)

    share = known.result()["start_share"]
    assert share == pytest.approx(stored(known)["checkpoint"]["start_share"])
    name = "model.encoder.conv1.weight"
    expected = share * tensors(hub / "whisper")[name] + (1 - share) * known.weights()[f"whisper.{name}"]
    torch.testing.assert_close(known.final()[f"whisper.{name}"], expected, rtol=0, atol=1e-6)
    known.train("checkpoint.final=last")
    torch.testing.assert_close(known.final(), known.weights(), rtol=0, atol=0)


def test_a_large_model_gets_lora_unless_it_is_told_otherwise(tmp_path, new_run):
    adapted = new_run(tmp_path / "adapted", "whisper", *OPEN, "train.max_steps=1")
    whole = adapted.again(tmp_path / "whole", "model.lora.rank=0")
    for run in (adapted, whole):
        run.train(entry=train_as_if_large_and_understood)
    assert all(".lora_" in name for name in adapted.final())
    assert not any(".lora_" in name for name in whole.final())
    assert stored(adapted)["optim"]["lr"] == pytest.approx(10 * stored(whole)["optim"]["lr"])
    assert adapted.train("train.max_steps=2").steps()[-1] == 2


def test_a_model_that_is_told_no_language_is_not_anchored_to_one_that_it_lacks(tmp_path, general_run, train_set):
    rows = [row | {"audio": str(train_set.parent / row["audio"]), "text": "zz"} for row in read_rows(train_set)]
    data = write_rows(tmp_path / "new.jsonl", rows)
    run = general_run(tmp_path / "run", "parakeet_ctc", *OPEN, "train.max_steps=1", data=data).train()
    assert stored(run)["objective"]["anchor_weight"] == 0


@pytest.mark.parametrize("setting", ["optim.lr=1e-5", "model.freeze_encoder=true"])
def test_settings_that_are_meant_for_the_models_own_weights_bring_no_lora(tmp_path, general_run, setting):
    run = general_run(tmp_path, "parakeet_ctc", *OPEN, setting, "train.max_steps=1")
    assert stored(run.train(entry=train_as_if_large_and_understood))["model"]["lora"]["rank"] == 0


def test_a_model_with_adapters_is_continued_by_the_same_arguments(tmp_path, new_run):
    first = new_run(tmp_path / "first", "whisper", *OPEN, "train.max_steps=1")
    first.train(entry=train_as_if_large_and_understood)
    second = first.again(tmp_path / "second", f"init_from.path={first.folder}").train()
    assert stored(second)["model"]["lora"] == stored(first)["model"]["lora"]


def test_a_copied_config_chooses_again_for_other_data(tmp_path, new_run, valid_set):
    run = new_run(tmp_path, "whisper", "optim.lr=auto", "train.max_steps=1").train().train("train.max_steps=2")

    def copied(*arguments):
        command = Command(["output_dir=elsewhere", *arguments], from_config=str(run.folder / "config.yaml"))
        return training_job(command).config

    assert copied("seed=1").optim.lr == stored(run)["optim"]["lr"]
    other = copied(f"data.train={valid_set}")
    assert (other.optim.lr, other.model.lora.rank, other.train.max_steps) == ("auto", "auto", 2)


def test_a_resume_does_not_ignore_auto_in_place_of_a_given_value(tmp_path, new_run):
    run = new_run(tmp_path, "whisper", "optim.lr=2e-4", "checkpoint.start_share=0.5", "train.max_steps=1").train()
    run.attempt("optim.lr=auto").refused("optim.lr=0.0002", "only a new run")
    resumed = training_job(Command([*run.settings, "checkpoint.start_share=auto"]))
    assert resumed.config.checkpoint.start_share == "auto"


def test_a_transducer_is_mixed_with_its_start_and_not_anchored(tmp_path, general_run):
    run = general_run(tmp_path, "parakeet_tdt", *OPEN, "train.max_steps=1").train(entry=train_as_if_understood)
    assert stored(run)["objective"]["anchor_weight"] == 0
    assert run.result()["start_share"] == pytest.approx(0.3)
