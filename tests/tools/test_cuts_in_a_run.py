"""A run cuts its long clips with its starting model."""

import random
import shutil

import numpy as np
import pytest

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.index.cache import index_of_files
from asr_train.data.index.derived import IndexWithParts, IndexWithTexts
from tests.support.corpora import add_clip, pause, read_rows, speak, tone_corpus
from tests.support.harness import PlainRun, assert_identical, command


def add_talk(data, key="talk", seed=0):
    """Adds over two minutes, which is more than a Conformer decodes at once, and returns their seconds."""
    draw = random.Random(seed)
    phrases = [" ".join("".join(draw.sample("abcd", 3)) for _ in range(4)) + " " for _ in range(40)]
    samples = np.concatenate([part for phrase in phrases for part in (speak(phrase), pause(0.8))])
    add_clip(data, key, "".join(phrases).strip(), samples)
    return len(samples) / 16000


def from_model(folder, data, start):
    return PlainRun(folder, data, "model.family=conformer", f"init_from.path={start}", "data.step_seconds=20")


@pytest.mark.slow
def test_cuts_are_the_same_on_two_ranks_and_a_run_resumes_without_its_start_or_cache(tmp_path, knows_pauses):
    data = tone_corpus(tmp_path, 4)
    seconds = add_talk(data) + add_talk(data, "other", 1)
    start = shutil.copytree(knows_pauses.folder / "final", tmp_path / "start")
    whole = from_model(tmp_path / "whole", data, start).train("train.max_steps=4", "checkpoint.final=last")
    cuts = whole.folder / "model_labelled/cuts-0.json"
    assert "2 long clips" in whole.last.err
    line = next(line for line in whole.last.err.splitlines() if "Training data" in line)
    assert float(line.partition("(")[2].partition(" s)")[0]) > 0.8 * seconds  # pauses are trimmed

    two = whole.again(tmp_path / "two", f"data.cache_dir={tmp_path / 'cache-two'}")
    two.train("train.max_steps=1", processes=2)
    assert (two.folder / "model_labelled/cuts-0.json").read_text() == cuts.read_text()

    broken = whole.again(tmp_path / "broken", "checkpoint.final=last").train("train.max_steps=2")
    shutil.rmtree(start)
    broken.train("train.max_steps=4", f"data.cache_dir={tmp_path / 'cache-later'}")
    assert_identical(broken, whole)


def test_a_model_from_scratch_takes_a_long_clip_whole(tmp_path):
    data = tone_corpus(tmp_path, 2)
    add_talk(data)
    run = PlainRun(tmp_path / "run", data, "model.layers=1").train("train.max_epoch=1")
    assert sum(run.column("utterances")) == 3
    assert "trained on whole" in run.last.err


def test_long_speech_that_cannot_be_aligned_stops_the_run(tmp_path, new_run):
    data = tone_corpus(tmp_path, 0)
    for number in range(9):
        add_clip(data, f"short{number}", "a", speak("a", number))
    add_clip(data, "long", "the quick brown fox", speak("abcd " * 6))
    run = new_run(tmp_path / "run", "whisper", data=data)
    run.attempt("train.max_steps=1").refused("could not be aligned", "data.max_skipped_share", "asr-train align")


def test_long_audio_without_speech_is_cut_without_a_model(tmp_path, new_run):
    data = tone_corpus(tmp_path, 1)
    add_clip(data, "hiss", "", pause(7))
    run = new_run(tmp_path / "run", "whisper", data=data).train("train.max_epoch=1")
    assert sum(run.column("utterances")) == 1 + 4  # its window has 2 s
    assert not read_rows(run.folder / "skipped.jsonl")


def test_check_does_not_call_a_clip_unusable_that_a_run_would_cut(tmp_path, hub):
    data = tone_corpus(tmp_path, 1)
    add_clip(data, "long", "abcd abcd", speak("abcd " * 6))
    assert "No problems" in command("check", data, "--model", hub / "whisper").succeeded().out


def test_parts_that_follow_each_other_know_their_gap(tmp_path):
    data = tone_corpus(tmp_path, 0)
    add_clip(data, "a", "", pause(3))
    path = str(tmp_path / "a.wav")
    with index_of_files([path]) as whole:
        parts = [Utterance("x", AudioRef(path, 0, 1), "a"), Utterance("y", AudioRef(path, 1.5, 1.25), "b")]
        index = IndexWithParts(whole, [(0, part) for part in parts])
        assert list(index) == [whole[0], *parts] == [index[row] for row in range(3)]
        assert index.samples.tolist() == [48000, 16000, 20000]
        assert index.columns["gap"].tolist() == [-1, -1, 8000]


def test_other_texts_are_stored_once_and_keep_the_rows(tmp_path):
    rows = read_rows(tone_corpus(tmp_path, 3))
    texts = ["é\nx", None, ""]
    with index_of_files([str(tmp_path / row["audio"]) for row in rows]) as source:
        IndexWithTexts(source, iter(texts), "1")
        index = IndexWithTexts(source, [], "1")
        expected = [each._replace(text=text) for each, text in zip(source, texts, strict=True)]
        assert list(index) == expected == [index[row] for row in range(3)]
        assert index.meta["fingerprint"] != source.meta["fingerprint"]
