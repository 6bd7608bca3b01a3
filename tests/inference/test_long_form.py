"""Whisper on long audio, on silence and on speech that makes it loop."""

import json
from itertools import combinations, pairwise

import jiwer
import numpy as np
import pytest
import soundfile

from asr_train.audio.reading import load
from asr_train.core.batch import Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.loading.evaluation import EvaluationBatch, LongClip
from asr_train.inference.corpus import transcribe_batch
from asr_train.inference.options import ModelChoice
from asr_train.inference.transcribing import open_for_decoding
from asr_train.longform.decoding import _Cursor, _WindowResult
from asr_train.search.hypothesis import Hypothesis
from asr_train.search.word_times import attended_words, monotonic_edges
from tests.support.batches import create
from tests.support.corpora import speak
from tests.support.harness import command


def heard_in(model, *paths, options=("--language", "en")):
    printed = command("transcribe", model, *paths, "--json", *options).succeeded().out
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize("seed", range(10))
def test_the_monotonic_path_is_the_best_of_all(seed):
    affinity = np.random.default_rng(seed).normal(size=(4, 9))

    def total(edges):
        return sum(affinity[row, start:end].sum() for row, (start, end) in enumerate(pairwise(edges)))

    assert monotonic_edges(affinity).tolist() == max(
        ([0, *cuts, 9] for cuts in combinations(range(1, 9), 3)), key=total
    )


def test_a_word_before_a_pause_stays_there_though_its_full_stop_attends_beyond(hub):
    tokenizer, quiet = create("whisper", hub / "whisper_timed").tokenizer, np.repeat([False, True, False], 20)
    tokens, attention = tokenizer.plain("a. b"), np.zeros((1, 6, 60))
    for row, (start, end) in enumerate(pairwise([0, 10, 20, 55, 56, 59, 60])):
        attention[0, row, start:end] = 1
    first, _ = attended_words(attention, tokens, [0.0] * 4, quiet, tokenizer)
    assert first[:3] == ("a.", 0.2, 0.4)


@pytest.mark.parametrize(("name", "method"), [("whisper_timed", "attention_beam"), ("whisper_english", "greedy")])
def test_a_model_that_writes_nonsense_still_ends_and_a_batch_changes_nothing(tmp_path, hub, name, method):
    paths = [tmp_path / f"{number}.wav" for number in range(3)]
    for path, text in zip(paths, ("abcd " * 6, "ba", "dc a" * 5), strict=True):
        soundfile.write(path, speak(text), 16000)
    options = ["--method", method, *["--beam", 2] * (method != "greedy")]
    together = heard_in(hub / name, *paths, options=options)
    alone = heard_in(hub / name, *paths, options=[*options, "--batch-seconds", 1])
    assert any(each["segments"] for each in together)
    assert [each["segments"] for each in together] == [each["segments"] for each in alone]
    for path, each in zip(paths, together, strict=True):
        times = [moment for segment in each["segments"] for moment in (segment["start"], segment["end"])]
        assert 0 <= min(times, default=0) <= max(times, default=0) <= soundfile.info(path).duration + 0.02


@pytest.mark.slow
def test_whisper_tiny_on_a_long_clip_on_silence_on_noise_and_on_single_words(tmp_path, real_data):
    transcript = next(real_data.glob("librispeech/**/7367-86737.trans.txt"))
    said = dict(line.split(" ", 1) for line in transcript.read_text().splitlines()[:7])
    clips = [soundfile.read(transcript.parent / f"{key}.flac")[0] for key in said]
    eight = np.pad(load(AudioRef(str(real_data / "fsdd/recordings/8_jackson_0.wav"))), (0, 3200))
    hiss = np.random.default_rng(0).normal(0, 0.002, 35 * 16000)
    audio = {"long": np.concatenate(clips), "eights": np.tile(eight, 8), "silence": np.zeros(60 * 16000), "hiss": hiss}
    for name, samples in audio.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16000)
    paths = [tmp_path / f"{name}.wav" for name in audio]
    paths += [real_data / f"fsdd/recordings/{name}_5.wav" for name in ("0_theo", "2_theo")]  # it takes them for silence
    paths.append(real_data / "noise/running_tap.flac")
    long, eights, silence, hissing, zero, two, tap = heard_in("openai/whisper-tiny", *paths)
    assert [bool(each["text"]) for each in (zero, two, tap)] == [True, True, False]
    assert (silence["text"], silence["segments"], hissing["text"]) == ("", [], "")
    assert 1 <= len(eights["text"].split()) <= 12
    assert long["segments"][-1]["end"] > 40
    assert " ".join(each["text"] for each in long["segments"]) == long["text"]
    words = [jiwer.RemovePunctuation()(each["word"].upper()) for each in long["words"]]
    compared = jiwer.process_words(" ".join(said.values()), " ".join(words))
    assert compared.wer < 0.25
    edges = np.cumsum([0, *map(len, clips)]) / 16000
    spans = [span for span, text in zip(pairwise(edges), said.values(), strict=True) for _ in text.split()]
    for chunk in (each for each in compared.alignments[0] if each.type == "equal"):
        own = zip(spans[chunk.ref_start_idx : chunk.ref_end_idx], long["words"][chunk.hyp_start_idx :], strict=False)
        assert all(start - 0.2 < word["start"] < word["end"] < end + 0.2 for (start, end), word in own)


@pytest.mark.slow
def test_the_parts_of_a_recording_share_a_batch_and_are_read_forwards(real_data):
    clips = sorted(real_data.glob("librispeech/**/7367-86737-*.flac"))[:8]
    samples = np.concatenate([soundfile.read(each, dtype="float32")[0] for each in clips])
    opened = open_for_decoding(ModelChoice("openai/whisper-tiny"))
    transcriber = opened.transcriber({"language": "en"})
    rows = []
    reads = []

    def forward(compute, batch):
        rows.append(len(batch.rows))
        return opened.forward(compute, batch)

    def read(start, count):
        reads.append(start)
        return samples[start : start + count]

    def heard(batch_seconds):
        rows.clear()
        reads.clear()
        clip = LongClip(Row(Utterance("talk", AudioRef(""), language="en"), len(samples)), read)
        found = transcribe_batch(EvaluationBatch(None, [clip], []), transcriber, forward, batch_seconds=batch_seconds)
        (transcript,) = found.transcripts.values()
        return transcript.segments

    alone = heard(30)
    assert set(rows) == {1}
    assert heard(120) == alone
    assert rows[0] > 1
    after_the_detector = reads[reads.index(0, 1) :]
    assert after_the_detector == sorted(after_the_detector)


def test_a_recording_that_is_a_little_shorter_than_stated_is_read_to_its_end():
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 479_900).astype(np.float32)

    def read(start, count):
        assert start < len(samples)
        return np.pad(samples, (0, 420))[start : start + count]

    cursor = _Cursor(LongClip(Row(Utterance("talk", AudioRef("")), 480_320), read), 480_000, detects_speech=False)
    cursor.take(_WindowResult(Hypothesis([], 0.0), [], [], 448_000), cursor.next_window())
    assert np.array_equal(cursor.next_window()[:31_900], samples[448_000:])
