"""Only speech gets text, and all speech does."""

import json

import numpy as np
import pytest
import soundfile

from asr_train.api import load
from tests.support.corpora import read_rows, speak, write_rows
from tests.support.harness import STREAMING, PlainRun, command

RATE = 16000
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whisper():
    return load("openai/whisper-tiny")


@pytest.fixture(scope="module")
def sentence(real_data):
    path = sorted(real_data.glob("librispeech/**/7367-86737-*.flac"))[0]
    return soundfile.read(path, dtype="float32")[0]


@pytest.fixture(scope="module")
def noises(real_data):
    return [soundfile.read(path, dtype="float32")[0] for path in sorted(real_data.glob("noise/*.flac"))]


@pytest.fixture(scope="module")
def digits(once, real_data):
    """A streaming model of ours that has heard one speaker's digits, and nothing else."""

    def train(folder):
        paths = sorted(real_data.glob("fsdd/recordings/[167]_jackson_[12]?.wav"))
        rows = [{"id": path.stem, "audio": str(path), "text": path.name[0]} for path in paths]
        run = PlainRun(folder / "run", write_rows(folder / "train.jsonl", rows), "model.family=conformer", *STREAMING)
        return run.train("train.max_steps=100", "optim.lr=0.01")

    return load(once("digits", train).folder)


def streamed(model, samples, rate=RATE):
    stream = model.stream(sample_rate=rate)
    stream.accept(samples)
    return stream.finish()


def test_whisper_writes_nothing_for_noise_hiss_and_tones(whisper, noises):
    hiss = np.random.default_rng(0).normal(0, 0.01, 12800)
    tone = 0.3 * np.sin(2 * np.pi * 440 * np.arange(3 * RATE) / RATE)
    assert whisper.transcribe([*noises, hiss, tone]) == [""] * 5


def test_a_model_of_ours_writes_nothing_for_noise_in_a_file_or_a_stream(digits, noises, real_data):
    assert [streamed(digits, noise) for noise in noises] == [""] * 3
    assert digits.transcribe(noises) == [""] * 3
    assert streamed(digits, *soundfile.read(real_data / "fsdd/recordings/6_jackson_10.wav"))


def test_speech_that_peaks_at_minus_61_db_is_transcribed(tmp_path, whisper, sentence):
    path = tmp_path / "quiet.wav"
    soundfile.write(path, sentence / np.abs(sentence).max() * 10 ** (-61 / 20), RATE, "PCM_24")
    quiet, usual = (set(text.split()) for text in whisper.transcribe([path, sentence]))
    assert len(quiet & usual) >= 0.85 * len(usual) > 3


def test_noise_between_sentences_gets_no_text_and_the_times_stay(tmp_path, sentence, noises):
    sentence = np.pad(sentence, (0, 5 * RATE))[: 5 * RATE]
    path = tmp_path / "long.wav"
    soundfile.write(path, np.concatenate([sentence, np.tile(noises[0], 6), sentence, noises[0]]), RATE)
    found = json.loads(command("transcribe", "openai/whisper-tiny", path, "--json").succeeded().out)
    for spans in (found["segments"], found["words"]):
        first = [each for each in spans if each["end"] < 5.7]
        second = [each for each in spans if each["start"] > 64 and each["end"] < 70.7]
        assert first and second and first + second == spans
    assert first[1]["word"] == second[1]["word"]
    assert second[1]["start"] - first[1]["start"] == pytest.approx(65, abs=0.2)


def test_a_model_that_was_taught_other_sounds_writes_them_unless_the_detector_is_asked_for(trained):
    assert load(trained.folder).transcribe(speak("ab c"))
    assert not load(trained.folder, speech_detector=True).transcribe(speak("ab c"))


def test_the_detector_can_be_turned_off(real_data):
    dishes = real_data / "noise/doing_the_dishes.flac"
    printed = command("transcribe", "openai/whisper-tiny", dishes, "--json", "--no-speech-detector").succeeded().out
    assert json.loads(printed)["text"]


def test_validation_goes_through_the_detector(tmp_path, real_data):
    rows = [{"id": path.stem, "audio": str(path), "text": "1 6 7"} for path in sorted(real_data.glob("noise/*.flac"))]
    valid = write_rows(tmp_path / "valid.jsonl", rows)
    paths = sorted(real_data.glob("fsdd/recordings/[167]_jackson_1?.wav"))
    rows = [{"id": path.stem, "audio": str(path), "text": path.name[0]} for path in paths]
    run = PlainRun(tmp_path / "run", write_rows(tmp_path / "train.jsonl", rows), f"data.valid={valid}")
    run.train("train.max_steps=1", "train.validate_first=true")
    assert {row["cer"] for row in read_rows(run.folder / "metrics.jsonl") if "cer" in row} == {100}
