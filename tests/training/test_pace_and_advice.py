"""Defaults that follow a run's length, and the warnings of a run that is going badly."""

import random

import pytest

from asr_train.config.job import Command, training_job
from asr_train.training.config import TrainConfig
from asr_train.training.progress import Intervals
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import PlainRun, Run


def test_any_length_gets_enough_points_and_a_bounded_cost():
    draw = random.Random(0)
    for _ in range(2000):
        total, epoch = (round(10 ** draw.uniform(low, 6)) for low in (1, 0))
        valid_steps = min(10 ** draw.uniform(-1, 2.5), epoch / 10)
        intervals = Intervals.of(TrainConfig(), total, epoch, valid_steps)
        interval, validations = intervals.validate_interval or epoch, intervals.validations_after(0)
        assert 5 <= total // intervals.log_interval <= 10_000
        assert validations == len({*range(interval, total, interval), total}) <= 201
        assert interval <= 5000
        assert interval >= valid_steps
        assert validations >= 5 or interval <= max(10, valid_steps + 1)


@pytest.mark.parametrize(("total", "valid_steps", "validations"), [(103, 32, 1), (465, 57, 4), (2000, 32, 31)])
def test_costly_validations_are_spread_over_the_run(total, valid_steps, validations):
    assert Intervals.of(TrainConfig(), total, 26, valid_steps).validations_after(0) == validations


def test_patience_still_counts_epochs():
    assert Intervals.of(TrainConfig(early_stopping_patience=3), 70_000, 7, 1).validate_interval is None


def test_a_large_validation_set_is_sampled_alike_for_every_seed(tmp_path, train_set, valid_set):
    settings = (f"data.valid={train_set}", "data.max_valid_hours=0.002", "train.max_steps=1")
    runs = [Run(tmp_path / str(seed), valid_set, *settings, f"seed={seed}").train() for seed in (0, 1)]
    (first,), (second,) = (run.rows("valid") for run in runs)
    assert 3 < first["utterances"] < 14
    assert first["plain_characters"] == second["plain_characters"]
    assert f"{first['utterances']} of its 24 utterances" in runs[0].last.err
    runs[0].attempt("data.max_valid_hours=null", "train.max_steps=2").refused("data.max_valid_hours")


WARNINGS = ("writes next to nothing", "is diverging", "has turned", "too little to start from scratch")


def warnings_of(run):
    log = (run.folder / "train.log").read_text()
    return {words: log.count(words) for words in WARNINGS if words in log}


def test_blank_output_is_named_once_and_shown(tmp_path, train_set, valid_set):
    run = PlainRun(tmp_path, train_set, f"data.valid={valid_set}", "train.max_steps=32", "train.validate_interval=4")
    run.train(fault="SIGTERM:25").train()
    assert warnings_of(run) == {"writes next to nothing": 1, "too little to start from scratch": 1}
    assert 'heard: ""' in run.last.err


def test_a_run_that_goes_well_gets_no_advice(tmp_path, train_set, valid_set, trained):
    run = PlainRun(tmp_path, train_set, f"init_from.path={trained.folder}", f"data.valid={valid_set}", "optim.lr=1e-4")
    assert warnings_of(run.train("train.max_epoch=3", "train.validate_first=auto")) == {}


def test_divergence(tmp_path, train_set, trained):
    run = PlainRun(tmp_path, train_set, f"init_from.path={trained.folder}", "optim.lr=1", "train.max_steps=12")
    assert warnings_of(run.train()) == {"is diverging": 1}


def test_a_validation_loss_that_has_turned(tmp_path, valid_set, trained):
    data = tone_corpus(tmp_path, 12)
    write_rows(data, [row | {"text": row["text"].translate({97: "b", 98: "a"})} for row in read_rows(data)])
    run = PlainRun(tmp_path / "run", data, f"init_from.path={trained.folder}", f"data.valid={valid_set}")
    assert warnings_of(run.train("train.max_epoch=8", "train.validate_first=auto")) == {"has turned": 1}


@pytest.mark.parametrize(("family", "validated"), [("whisper", [0, 1]), ("wav2vec2", [1]), ("speech_llm", [1])])
def test_only_a_start_that_can_transcribe_is_validated(tmp_path, new_run, two_clips, family, validated):
    run = new_run(tmp_path, family, f"data.valid={two_clips}", "train.max_steps=1").train("train.validate_first=auto")
    assert run.column("step", "valid") == validated
    assert "from scratch" not in run.last.err


@pytest.mark.parametrize(("limit", "epochs"), [(["train.max_epoch=9"], 9), (["train.max_steps=4000"], None)])
def test_a_limit_replaces_a_fine_tunes_own_length(tmp_path, limit, epochs):
    job = training_job(Command(["model=whisper", *limit, f"output_dir={tmp_path}"]))
    assert job.config.train.epoch_limit == epochs


def test_a_run_that_fails_says_why_and_its_report_agrees(tmp_path, train_set, valid_set):
    run = PlainRun(tmp_path, train_set, f"data.valid={valid_set}", "optim.lr=1e6", "train.report=true")
    run.attempt("train.max_steps=40").refused("not finite")
    assert warnings_of(run).keys() == {"is diverging", "too little to start from scratch"}
    assert "failed" in (tmp_path / "report.html").read_text()


def test_a_start_with_a_new_head_is_not_validated(tmp_path, train_set, valid_set, trained):
    run = PlainRun(
        tmp_path, train_set, f"init_from.path={trained.folder}", f"data.valid={valid_set}", "train.max_steps=1"
    )
    assert run.train("init_from.excludes=[ctc]", "train.validate_first=auto").column("step", "valid") == [1]


def test_a_new_limit_that_moves_the_rate_is_named(tmp_path, train_set):
    run = Run(tmp_path, train_set, "schedule.warmup_steps=auto").train("train.max_steps=4")
    assert "warm-up ends at step 3" in run.train("train.max_steps=12").last.err


def test_no_more_is_held_out_than_is_validated_on(tmp_path, train_set):
    run = Run(tmp_path, train_set, "data.valid_share=0.6", "data.max_valid_hours=0.001", "train.max_epoch=1").train()
    assert sum(run.column("utterances")) + run.column("utterances", "valid")[0] >= 23
