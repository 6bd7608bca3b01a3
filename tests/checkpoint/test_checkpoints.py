"""Saving, resuming, keeping and averaging."""

import json
import math
import random
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import soundfile
import torch
from safetensors.torch import save_file

from asr_train.checkpoint.layout import ranked, retained
from asr_train.cli.main import train_main
from tests.support.corpora import read_rows, speak, tone_corpus, write_rows
from tests.support.harness import CHECKOUT, PlainRun, Run, assert_identical, command, tensors, train_with_small_files


def test_average_takes_the_best_the_last_or_a_list(tmp_path, trained):
    scores = {row["step"]: (row["wer"], -row["step"]) for row in trained.rows("valid")}
    choices = {
        "--best 2": sorted(sorted(scores, key=scores.get)[:2]),
        "--last 2": [160, 240],
        "--steps 240 80": [80, 240],
    }
    for number, (options, steps) in enumerate(choices.items()):
        command("average", trained.folder, out := tmp_path / str(number), *options.split()).succeeded()
        one, other = map(trained.weights, steps)
        torch.testing.assert_close(tensors(out), {name: (one[name] + other[name]) / 2 for name in one})
        assert json.loads((out / "model.json").read_text())["averaged_steps"] == steps
    for options in ("--last 9", "--steps 81"):
        command("average", trained.folder, tmp_path / "none", *options.split()).refused("[80, 160, 240]")


def test_killed_twice_in_the_second_epoch_equals_an_unbroken_run(tmp_path, train_set, valid_set):
    for kind, samples in (("noise", speak("abcd")), ("rooms", speak("a")[1500:2500])):
        (tmp_path / kind).mkdir()
        soundfile.write(tmp_path / kind / "one.wav", samples, 16000)
    settings = f"""data.valid={valid_set} train.max_epoch=3 checkpoint.interval=2 train.log_interval=3
        schedule=cosine data.augment.gain_db=6 data.augment.noise_dir={tmp_path}/noise model.layer_drop=0.2
        data.augment.reverb_dir={tmp_path}/rooms train.accum_grad=2 model.dropout=0.1""".split()
    unbroken = Run(tmp_path / "unbroken", train_set, *settings).train()
    first_epoch, second_epoch = unbroken.column("step", "valid")[:2]
    run = Run(tmp_path / "run", train_set, *settings)
    for step, workers in ((first_epoch + 3, 2), (second_epoch, 0)):
        assert run.attempt(f"data.num_workers={workers}", fault=f"SIGKILL:{step}").status == -signal.SIGKILL
        assert first_epoch < run.steps()[-1] < step
    assert_identical(run.train("data.num_workers=1"), unbroken)


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit(tmp_path, train_set):
    unbroken = Run(tmp_path / "unbroken", train_set, "model.dropout=0.1").train("train.max_steps=6", processes=3)
    run = unbroken.again(tmp_path / "run").train("train.max_steps=3", processes=3)
    assert_identical(run.train("train.max_steps=6", processes=3), unbroken)


def train_and_list_opened_audio(arguments):
    sys.addaudithook(lambda event, details: event == "open" and str(details[0]).endswith(".wav") and print(details[0]))
    train_main(arguments)


def test_a_resume_late_in_an_epoch_reads_no_earlier_audio(tmp_path):
    data = tone_corpus(tmp_path / "data", 70)
    whole = Run(tmp_path / "whole", data).train("train.max_epoch=1", fault=f"{tmp_path}/seen:*")
    stop = int(0.9 * whole.steps()[-1])
    run = Run(tmp_path / "run", data).train(f"train.max_steps={stop}")
    run.train("train.max_epoch=1", entry=train_and_list_opened_audio)
    opened = [Path(line).stem for line in run.last.out.splitlines() if line.endswith(".wav")]
    assert opened == [key for part in read_rows(tmp_path / "seen") if part["step"] > stop for key in part["ids"]]


@pytest.mark.slow
def test_a_run_passes_through_every_engine_and_process_count(tmp_path, valid_set):
    data = tone_corpus(tmp_path / "data", 60)
    settings = ("model.dropout=0", f"data.valid={valid_set}", "optim.lr=1e-3", "train.validate_interval=2")
    unbroken = Run(tmp_path / "unbroken", data, *settings).train("train.max_epoch=1")
    run, fault = Run(tmp_path / "run", data, *settings), f"{tmp_path}/seen:*"
    legs = [(2, "deepspeed=zero3"), (3, "fsdp=full"), (3, "fsdp=none"), (2, "deepspeed=zero2"), (1, "deepspeed=zero1")]
    for leg, (processes, engine) in enumerate([*legs, (2, "deepspeed=none")]):
        run.train(engine, f"train.max_steps={2 * leg + 2}", processes=processes, fault=fault)
    run.train("train.max_epoch=1", fault=fault)
    for split in ("train", "valid"):
        assert run.column("loss", split) == pytest.approx(unbroken.column("loss", split), rel=1e-4)
    seen = [key for part in read_rows(tmp_path / "seen") for key in part["ids"]]
    assert sorted(seen) == sorted(row["id"] for row in read_rows(data))
    assert run.steps() == unbroken.steps()
    assert distance_of(run.final(), unbroken.final()) < 1e-3


def distance_of(ours, theirs):
    assert ours.keys() == theirs.keys()
    return math.sqrt(
        sum((ours[k] - theirs[k]).square().sum() for k in ours) / sum(v.square().sum() for v in theirs.values())
    )


@pytest.mark.slow
def test_the_loss_scale_passes_between_engines(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "use_fp16=true", "loss_scale.initial_power=30")
    for steps, engine in ((3, "deepspeed=zero2"), (5, "fsdp=full"), (7, "deepspeed=zero3")):
        run.train(f"train.max_steps={steps}", engine)
    assert run.column("loss_scale") == [2**power for power in (30, 30, 29, 28, 27, 26, 25)]


def test_changed_data_or_model_is_refused_and_moved_data_is_not(tmp_path):
    data = tone_corpus(tmp_path / "data", 10)
    run = PlainRun(tmp_path / "run", data).train("train.max_steps=2")
    run.attempt("model.layers=3", "seed=1").refused("model.layers was 2 and is 3", "seed was 0 and is 1")
    run.attempt("resume=never").refused("already holds a run")
    rows = read_rows(data)
    changed = write_rows(data.with_name("changed.jsonl"), [rows[0] | {"text": "dd"}, *rows[1:]])
    assert "audio" not in run.attempt(f"data.train={changed}").refused("transcripts of data.train[0] changed").err
    run.attempt(f"data.train={write_rows(changed, rows[1:])}").refused("utterances was 10 and is 9")
    shutil.move(data.parent, tmp_path / "moved")
    run.train(f"data.train={tmp_path}/moved/train.jsonl", "train.max_steps=4", "optim.lr=0.5")
    assert run.column("step") == [1, 2, 3, 4]
    assert "warning: optim.lr was 0.003, and is 0.5" in run.last.err


def test_resume_from_a_named_checkpoint(tmp_path, train_set):
    run = Run(tmp_path / "run", train_set, "checkpoint.interval=2", "train.max_steps=6").train()
    rows, weights = run.rows(), run.final()
    fork = Run(tmp_path / "fork", train_set, "train.max_steps=6").train(f"resume={run.checkpoint(2)}")
    assert fork.rows() == rows[2:]
    fork.attempt(f"resume={run.checkpoint(4)}").refused("checkpoints of its own")
    run.train(f"resume={run.checkpoint(2)}")
    assert run.rows() == rows
    torch.testing.assert_close(run.final(), weights, rtol=0, atol=0)
    assert (run.folder / "checkpoints" / "step-000000006.superseded").is_dir()


@pytest.mark.parametrize(("processes", "engine"), [(1, "seed=0"), (2, "fsdp=full"), (2, "deepspeed=zero3")])
@pytest.mark.slow
def test_an_excluded_encoder_comes_back_from_its_source_or_not_at_all(tmp_path, trained, train_set, processes, engine):
    source = shutil.copytree(trained.folder / "final", tmp_path / "source")
    settings = (f"init_from.path={source}", "model.freeze=[encoder]", "checkpoint.excludes=[module.encoder]", engine)
    unbroken = PlainRun(tmp_path / "unbroken", train_set, *settings).train("train.max_steps=4", processes=processes)
    run = PlainRun(tmp_path / "run", train_set, *settings).train("train.max_steps=2", processes=processes)
    assert set(run.weights()) == set(run.final()) == {"ctc.weight", "ctc.bias"}
    assert_identical(run.train("train.max_steps=4", processes=processes), unbroken)
    if processes > 1:
        return
    assert json.loads(command("evaluate", run.folder, train_set, "--json", "--trust-code").out)["cer"] < 50
    moved = source.rename(tmp_path / "moved")
    run.attempt("train.max_steps=5").refused(source, "gone")
    run.train("train.max_steps=5", f"init_from.path={moved}")
    save_file({name: weight + 1 for name, weight in tensors(moved).items()}, moved / "model.safetensors")
    run.attempt("train.max_steps=6").refused("not the one that was trained with")


def test_weights_that_could_not_come_back_are_not_excluded(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "checkpoint.excludes=[encoder]")
    run.attempt().refused("model.freeze")
    run.attempt("model.freeze=[encoder]").refused("init_from.path")
    run.attempt("model.freeze=[encode]").refused("Did you mean 'encoder'")


def test_a_layer_excluded_at_the_start_keeps_what_it_learned(tmp_path, trained, train_set):
    settings = (f"init_from.path={trained.folder}", "init_from.excludes=[ctc]", "optim.lr=1e-4")
    unbroken = PlainRun(tmp_path / "unbroken", train_set, *settings).train("train.max_steps=4")
    run = PlainRun(tmp_path / "run", train_set, *settings).train("train.max_steps=2")
    log, source = (run.folder / "train.log").read_text(), trained.final()
    assert all(name in log for name in source)
    assert "init_from, excluded: 2 weights" in run.last.err
    for name, weight in run.weights().items():
        assert torch.allclose(weight, source[name], atol=1e-3) != name.startswith("ctc.")
    assert_identical(run.train("train.max_steps=4"), unbroken)


def test_init_from_refuses_a_mismatch_that_was_not_excluded(tmp_path, trained, train_set):
    run = PlainRun(tmp_path, train_set, f"init_from.path={trained.folder}", "train.max_steps=1")
    run.attempt("model.layers=3", "model.kernel=7").refused("missing from the source", "2 of another shape")
    run.attempt("model.layers=1").refused("not in the model (encoder.layers.1")
    run.attempt("tokenizer=bpe", "tokenizer.grow=false").refused("another tokenizer", "init_from.excludes=[ctc")
    run.train("model.layers=1", "tokenizer=bpe", "init_from.excludes=[encoder.layers.1,ctc]")


def test_saving_every_5_validating_every_2_and_keeping_1(tmp_path, train_set, valid_set):
    settings = f"""data.valid={valid_set} checkpoint.interval=5 train.validate_interval=2 train.max_steps=16
        checkpoint.keep_nbest_models=1 checkpoint.avg_nbest_model=3 checkpoint.metric=loss optim.lr=0.3""".split()
    unbroken = PlainRun(tmp_path / "unbroken", train_set, *settings).train()
    run = PlainRun(tmp_path / "run", train_set, *settings).train(fault="SIGTERM:7").train()
    assert_identical(run, unbroken)
    scores = {row["step"]: row["loss"] for row in run.rows("valid")}
    assert run.steps() == sorted({min(scores, key=scores.get), 16})
    assert json.loads((run.checkpoint() / "state.json").read_text())["scores"] == {str(k): v for k, v in scores.items()}
    assert len(run.result()["candidates"]["average"]["steps"]) == 1


def test_nan_scores_rank_nothing(tmp_path, train_set, valid_set):
    run = PlainRun(
        tmp_path, train_set, f"data.valid={valid_set}", "checkpoint.metric=loss", "train.validate_interval=1"
    )
    run.train("train.max_steps=3", fault="nan:valid")
    assert run.column("loss", "valid") == [None] * 3
    torch.testing.assert_close(run.final(), run.weights(3), rtol=0, atol=0)


def test_retention_keeps_the_best_and_the_newest_whatever_the_scores():
    draw = random.Random(0)
    for _ in range(300):
        keep, kept, scores = draw.randint(1, 4), set(), {}
        for step in range(1, draw.randint(2, 20)):
            if draw.random() < 0.7:
                scores[step] = draw.choice([None, math.nan, math.inf, 1.0, 1.0, 2.0, draw.random()])
            kept = retained(kept | {step}, scores, keep)
            finite = sorted(score for score in scores.values() if score is not None and math.isfinite(score))
            assert step in kept
            assert min(step, keep) <= len(kept) <= keep + 1
            assert [scores[best] for best in ranked(kept, scores)][:keep] == finite[:keep]


def test_averaging_takes_integer_and_boolean_buffers_from_the_newest(tmp_path, train_set, valid_set):
    settings = f"""model.family=tests.support.faulty:WithBuffers model.decoder_layers=1 model.ctc_weight=0.5
        data.valid={valid_set} train.validate_interval=1 train.max_steps=3 checkpoint.final=average""".split()
    run = PlainRun(tmp_path, train_set, *settings).train()
    final, parts = run.final(), [run.weights(step) for step in (1, 2, 3)]
    assert (final.pop("calls").item(), final.pop("odd").item()) == (3, True)
    torch.testing.assert_close(final, {name: torch.stack([part[name] for part in parts]).mean(0) for name in final})
    command("evaluate", run.folder, valid_set).refused("--trust-code")
    command("evaluate", run.folder, valid_set, "--trust-code").succeeded()


def test_early_stopping_remembers_its_patience(tmp_path, train_set, valid_set):
    settings = f"""data.valid={valid_set} train.validate_interval=2 train.early_stopping_patience=3 optim.lr=1e-12
        train.max_steps=100""".split()
    unbroken = Run(tmp_path / "unbroken", train_set, *settings).train()
    run = Run(tmp_path / "run", train_set, *settings).train(fault="SIGTERM:5").train()
    assert run.steps()[-1] == 8
    assert_identical(run, unbroken)
    assert run.train().steps()[-1] == 8


def train_and_die_in_a_save(arguments):
    def die(event, details):
        if event == "os.rename" and str(details[1]).endswith("step-000000004"):
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(die)
    train_main(arguments)


def test_a_save_that_fails_leaves_the_checkpoint_before_it(tmp_path, train_set):
    settings = ("checkpoint.interval=2", "checkpoint.keep_nbest_models=1", "train.max_steps=6")
    unbroken = Run(tmp_path / "unbroken", train_set, *settings).train()
    run = Run(tmp_path / "run", train_set, *settings).train("train.max_steps=2")
    run.attempt(entry=partial(train_with_small_files, 50_000)).refused("Cannot write the checkpoint", "step-000000004")
    assert run.attempt(entry=train_and_die_in_a_save).status == -signal.SIGKILL
    assert run.steps() == [2]
    assert_identical(run.train(), unbroken)
    assert [path.name for path in (run.folder / "checkpoints").iterdir()] == ["step-000000006"]


def test_damaged_checkpoints_are_named_and_passed_over(tmp_path, train_set):
    settings = ("checkpoint.interval=1", "train.max_steps=6")
    unbroken = Run(tmp_path / "unbroken", train_set, *settings).train()
    run = Run(tmp_path / "run", train_set, *settings).train("train.max_steps=5")
    (run.checkpoint(5) / "meta.json").write_text("{")
    (run.checkpoint(4) / "state.json").unlink()
    flipped = run.checkpoint(3) / "optimizer" / "optimizer.safetensors"
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"flip")
    assert_identical(run.train(), unbroken)
    assert all(f"step-00000000{step} is damaged" in run.last.err for step in (3, 4, 5))


def test_an_unknown_version_is_refused_and_left_alone(tmp_path, train_set):
    run = Run(tmp_path, train_set, "checkpoint.interval=1").train("train.max_steps=2")
    for path in (run.checkpoint(2) / "meta.json", run.folder / "final" / "model.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    run.attempt("train.max_steps=3").refused("format version 99")
    command("transcribe", run.folder, train_set).refused("format version 99")
    assert run.steps() == [1, 2]


def test_the_version_1_fixture_still_opens_and_trains_on(tmp_path):
    """Never write this fixture again: it stands for what users have stored."""
    fixture = shutil.copytree(CHECKOUT / "tests" / "fixtures" / "version-1", tmp_path / "fixture")
    expected = json.loads((fixture / "expected.json").read_text())
    data, checkpoint = fixture / "data" / "train.jsonl", fixture / "run" / "checkpoints" / "step-000000150"
    for model in (checkpoint, fixture / "run"):
        assert command("transcribe", model, data).succeeded().out == expected["transcripts"]
    run = PlainRun(fixture / "run", data, *expected["settings"]).train("train.max_steps=153", "deepspeed=none")
    assert run.column("loss") == pytest.approx(expected["losses"], rel=1e-3)


def test_a_run_of_the_first_readers_goes_on_once_with_data_that_read_differently(tmp_path):
    fixture = shutil.copytree(CHECKOUT / "tests" / "fixtures" / "version-1", tmp_path / "fixture")
    data = fixture / "data" / "train.jsonl"
    rows = read_rows(data)
    run = PlainRun(fixture / "run", data, *json.loads((fixture / "expected.json").read_text())["settings"])
    write_rows(data, rows[:2])
    assert "or has changed: data.train[0]" in run.train("train.max_steps=152", "deepspeed=none").last.err
    assert run.column("step") == [151, 152]
    write_rows(data, rows)
    run.attempt("train.max_steps=153").refused("no longer the same run")


def test_a_resume_warns_of_a_stored_setting_that_no_longer_acts(tmp_path, new_run):
    run = new_run(tmp_path, "wav2vec2").train("train.max_steps=1")
    path = run.checkpoint() / "meta.json"
    meta = json.loads(path.read_text())
    meta["identity"]["model"] |= {"thaw_step": 99, "mask_frame_rate": None}
    path.write_text(json.dumps(meta))
    assert run.train("train.max_steps=2").last.err.count("model.thaw_step=99") == 1


def test_averaging_reads_no_optimizer_state(tmp_path, trained):
    run = shutil.copytree(trained.folder, tmp_path / "run", ignore=shutil.ignore_patterns("optimizer"))
    command("average", run, tmp_path / "out", "--best", 2).succeeded()
    command("average", trained.folder, tmp_path / "expected", "--best", 2).succeeded()
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(tmp_path / "expected"), rtol=0, atol=0)
