"""Long utterances are taught to Whisper as several segments."""

import random
import shutil
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch

from asr_train.longform.pauses import segment_breaks
from asr_train.models.store.loading import open_model
from asr_train.search.hypothesis import Word
from tests.support import tiny_models
from tests.support.corpora import add_clip, pause, speak, write_rows
from tests.support.harness import assert_identical, command


def breaks_of(run_folder):
    (path,) = run_folder.glob("model_labelled/breaks-*.npz")
    return np.load(path)["breaks"].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_breaks_lie_in_pauses_and_leave_no_short_segment_and_no_long_one_with_a_pause(seed):
    draw, words, quiet, now = random.Random(seed), [], [], 0.0
    for _ in range(draw.randint(0, 60)):
        words.append(Word("word", now, now := now + draw.uniform(0.2, 0.5), 1.0))
        if draw.random() < 0.15:
            quiet.append((now, now := now + draw.uniform(0.12, 1)))
    breaks = segment_breaks(words, np.array(quiet).reshape(-1, 2), now)
    for count, end, start in breaks:
        assert words[count - 1].end < end <= start < words[count].start
    edges = [0, *(moment for _, *moments in breaks for moment in moments), now]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        assert end - start >= 2 or not breaks
        assert end - start <= 8 or not any(start + 2 < first and last < end - 2 for first, last in quiet)


def test_marks_stay_on_their_side_of_a_break_and_serve_where_there_is_no_pause():
    times = [(0, 3), (4, 4.1), (4.1, 4.2), (4.2, 7)]  # the marks seem to come after the pause
    words = [Word(text, *span, 1.0) for text, span in zip("好。「我", times, strict=True)]
    assert segment_breaks(words, np.array([[3.0, 4.0]]), 7) == [(2, 3.25, 3.75)]
    words = [Word(text, *span, 1.0) for text, span in zip(["a", "b,", "c"], pairwise([0, 3, 6, 9]), strict=True)]
    assert segment_breaks(words, np.zeros((0, 2)), 9) == [(2, 6, 6)]


@pytest.mark.slow
def test_whisper_tiny_breaks_joined_sentences_between_them(tmp_path, real_data):
    transcript = next(real_data.glob("librispeech/**/7367-86737.trans.txt"))
    said = dict(line.split(" ", 1) for line in transcript.read_text().lower().splitlines()[:7])
    clips = [(soundfile.read(transcript.parent / f"{key}.flac")[0], text) for key, text in said.items()]
    (first, one), (second, other) = sorted(
        (each for each in clips if len(each[0]) > 56_000), key=lambda each: len(each[0])
    )[:2]
    add_clip(
        data := write_rows(tmp_path / "train.jsonl", []), "both", f"{one}. {other}.", np.concatenate([first, second])
    )
    settings = [
        "model=whisper",
        "model.language=en",
        "model.timestamp_share=1",
        "model.freeze_encoder=true",
        "use_bf16=true",
    ]
    limits = ["train.max_steps=1", "train.report=false", "train.estimate_time=false", "device=cpu"]
    command("train", *settings, *limits, f"data.train={data}", f"output_dir={tmp_path / 'run'}").succeeded()
    tokens = len(open_model("openai/whisper-tiny")[0].tokenizer.plain(f" {one}."))
    ((end, start),) = [(end, start) for _, token, end, start in breaks_of(tmp_path / "run") if token == tokens]
    assert (end, start) == pytest.approx([len(first) / 16000] * 2, abs=0.5)


@pytest.mark.slow
def test_a_run_with_breaks_is_the_same_when_resumed_extended_or_split(tmp_path, new_run, monkeypatch):
    torch.manual_seed(0)
    tiny_models.whisper(source := tmp_path / "source", timed=True, seconds=10)
    data = write_rows(tmp_path / "train.jsonl", [])
    for seed in range(8):
        spoken = [each for word in ["ab", "c", "da"] * 3 for each in (speak(word, seed), pause(0.6, seed))]
        add_clip(data, f"clip{seed}", "a, b, c, d, " * 3 + "a", np.concatenate(spoken))  # any word may end a segment
    add_clip(data, "no room for timestamps", "\u0d05" * 20, np.concatenate(spoken))
    settings = (f"model.pretrained={source}", "model.timestamp_share=0.7", "data.step_seconds=16", "train.max_epoch=2")
    settings += ("objective.anchor_weight=0",)  # with the anchor, every resume needs the source
    whole = new_run(tmp_path / "whole", "whisper", *settings, "model.no_speech_share=0.2", data=data).train()
    assert len(breaks_of(whole.folder)) >= 4
    unsplit = whole.again(tmp_path / "unsplit").train("model.split_seconds=null")
    assert unsplit.column("loss") != whole.column("loss")

    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "cache"))
    resumed = whole.again(tmp_path / "resumed").train("train.max_steps=1")
    assert len(breaks_of(resumed.folder)) < len(breaks_of(whole.folder))
    resumed.train(f"train.max_steps={len(whole.column('loss')) - 1}")
    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "another"))
    split = whole.again(tmp_path / "split").train("train.accum_grad=2", processes=2)
    assert breaks_of(split.folder) == breaks_of(whole.folder)
    assert split.column("loss") == pytest.approx(whole.column("loss"), rel=1e-4)
    early = whole.again(tmp_path / "early").train("train.max_steps=1")
    tiny_models.whisper(source, timed=True, seconds=10)
    early.attempt("train.max_steps=null").refused("not the ones that the run began with")
    shutil.rmtree(source)
    moved = whole.again(tmp_path / "moved").train(f"resume={resumed.checkpoint()}", "train.max_steps=null")
    torch.testing.assert_close(moved.weights(), whole.weights(), rtol=0, atol=0)
    assert_identical(resumed.train("train.max_steps=null"), whole)
    shutil.rmtree(resumed.folder / "model_labelled")
    resumed.attempt("train.max_epoch=3").refused("began with", "model.split_seconds")
