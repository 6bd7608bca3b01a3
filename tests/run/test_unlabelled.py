"""Learning from audio without transcripts."""

import shutil

import numpy as np
import pytest
import soundfile
import torch

from asr_train import api
from asr_train.data.unlabelled import Label, agreement_of, reasons_to_leave_out
from asr_train.tools.models import _test_speech
from tests.support.corpora import read_rows, tone_corpus, write_rows
from tests.support.harness import PlainRun, assert_identical, command

LABELS = "model_labelled/unlabelled-0.labels.jsonl"
TWICE = "labelling.rounds=2"


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    """Clips without their transcripts, and those."""
    manifest = tone_corpus(tmp_path_factory.mktemp("unlabelled"), 20, seed=5)
    rows = read_rows(manifest)
    write_rows(manifest, [{key: value for key, value in row.items() if key != "text"} for row in rows])
    return manifest, {row["id"]: row["text"] for row in rows}


def self_training(folder, trained, audio, *settings):
    start = ("model.family=conformer", f"init_from.path={trained.folder}", f"data.unlabelled={audio}")
    return PlainRun(
        folder, "null", *start, "decoding.speech_detector=false", "optim.lr=1e-4", "train.max_steps=4", *settings
    )


def test_labels_without_words_at_an_odd_rate_or_in_doubt_are_left_out():
    labels = [Label("close the gate", 1.0, confidence, 1.0) for confidence in (0.9, 0.5, 0.8)]
    labels += [Label("close the gate", 1.0, 0.9, 0.4), Label("...", 1.0, 1.0, 1.0), Label("go " * 30, 1.0, 1.0, 1.0)]
    assert reasons_to_leave_out(labels, 0.5) == [None, "doubt", None, "doubt", "no words", "rate of speech"]
    assert agreement_of([("Go on.", -1.0), ("go on", -1.0)]) == 1
    assert agreement_of([("abcd", -1.0), ("abxy", -1.0), ("zzzz", -np.inf)]) == 0.75


@pytest.mark.slow
def test_each_round_labels_for_the_next_and_kills_change_nothing(tmp_path, trained, audio):
    manifest, truth = audio
    unbroken = self_training(tmp_path / "unbroken", trained, manifest, TWICE, f"data.cache_dir={tmp_path}/1").train()
    written = read_rows(unbroken.folder / "model_labelled/unlabelled-0.manifest.jsonl")
    assert all(row["model_labelled"] for row in written)
    kept = [row for row in written if not row["left_out"]]
    assert len(kept) == 16
    assert [row["doubt"] for row in kept] == sorted((row["doubt"] for row in kept), reverse=True)
    assert sum(row["text"] == truth[row["id"]] for row in kept) >= 12
    assert read_rows(unbroken.folder / LABELS) != read_rows(unbroken.folder / "rounds/1" / LABELS)
    assert (
        command("list", unbroken.folder / "model_labelled/unlabelled-0.manifest.jsonl").succeeded().out.count("\n")
        == 20
    )

    run = self_training(
        tmp_path / "run", trained, manifest, TWICE, f"data.cache_dir={tmp_path}/2", "checkpoint.interval=2"
    )
    assert run.attempt(fault="SIGKILL:3").status  # within the first round
    assert run.attempt(fault=f"decoding_after:{run.folder}/rounds/1/final").status  # in the labelling after it
    assert (run.folder / "rounds/1/final").exists()
    assert not run.steps()
    run.attempt("labelling.keep_share=0.5").refused("labelling.keep_share", "rounds")
    assert run.attempt(fault="SIGKILL:3").status
    shutil.rmtree(run.folder / "rounds")
    assert_identical(run.train(), unbroken)


@pytest.mark.slow
def test_two_ranks_label_long_recordings_beside_transcribed_data_as_one_does(
    tmp_path, real_data, trained, train_set, valid_set
):
    clips = [soundfile.read(path)[0] for path in sorted((real_data / "librispeech").rglob("*.flac"))[:8]]
    (tmp_path / "talks").mkdir()
    for number in range(3):
        soundfile.write(tmp_path / f"talks/{number}.wav", np.concatenate([*clips[number:], np.zeros(99_999)]), 16_000)
    more = (f"data.train={train_set}", f"data.valid={valid_set}", "train.max_steps=2")
    one = self_training(tmp_path / "one", trained, tmp_path / "talks", *more, f"data.cache_dir={tmp_path}/1")
    two = one.again(tmp_path / "two", f"data.cache_dir={tmp_path}/2").train(processes=2)
    one.train("train.accum_grad=2")
    cuts = read_rows(one.folder / LABELS)
    assert len(cuts) > 6
    assert max(cut["end"] - cut["start"] for cut in cuts) <= 20
    assert [(cut["start"], cut["text"]) for cut in read_rows(two.folder / LABELS)] == [
        (cut["start"], cut["text"]) for cut in cuts
    ]
    assert (one.folder / "rounds/0/final").exists()
    torch.testing.assert_close(two.weights(), one.weights(), rtol=0, atol=1e-4)

    rows = read_rows(one.folder / "model_labelled/unlabelled-0.manifest.jsonl")
    corrected = write_rows(tmp_path / "corrected.jsonl", [rows[0] | {"text": "ab"}])
    again = one.again(tmp_path / "again", f"data.train=[{train_set},{corrected}]", "labelling.teacher=start").train()
    assert len(read_rows(again.folder / LABELS)) == len(cuts) - 1


@pytest.mark.slow
def test_a_model_that_collapses_is_not_handed_over(tmp_path, trained, audio):
    run = self_training(tmp_path / "run", trained, audio[0], "optim.lr=0.5").train()
    assert "has collapsed" in run.last.err
    torch.testing.assert_close(run.final(), trained.final(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_that_teaches_itself_tries_more_of_its_start(tmp_path, trained, streaming, audio, valid_set):
    validated = (f"data.valid={valid_set}", "train.validate_first=auto", "train.max_steps=1")
    alone = self_training(tmp_path / "alone", trained, audio[0], *validated)
    (tmp_path / "text").write_text("ab cd\n")
    api.adapt(trained.folder, tmp_path / "adapted", text=tmp_path / "text")
    helped = alone.again(tmp_path / "helped", f"labelling.teacher={tmp_path / 'adapted'}", "train.max_steps=2")
    helped.train("train.max_minutes=1e-9")
    shutil.rmtree(tmp_path / "adapted")
    taught = alone.again(tmp_path / "taught", f"labelling.teacher={streaming.folder}")
    assert "mix_60" in alone.train().result()["candidates"]
    assert "mix_60" in helped.train().result()["candidates"]
    assert {"mix_30", "mix_60"} & set(taught.train().result()["candidates"]) == {"mix_30"}
    assert not (alone.folder / "rounds").exists()


def test_a_random_start_needs_a_teacher(tmp_path, trained, audio):
    run = PlainRun(tmp_path / "run", "null", f"data.unlabelled={audio[0]}", "train.max_steps=1")
    run.attempt().refused("labelling.teacher")
    run.train(f"labelling.teacher={trained.folder}")
    assert not (run.folder / "rounds/1/final").exists()
    assert len(_test_speech(None, run.folder / "final")) == 10
