"""The speech detector, on real speech under bad conditions and on other sounds."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from asr_train.audio.levels import audible, part_of
from asr_train.audio.listener import Listener
from asr_train.audio.reading import load
from asr_train.audio.speech import SpeechTracker, cut_into_windows, has_speech, speech_parts, speech_spans
from asr_train.core.utterance import AudioRef
from tests.support.corpora import read_rows, speak

RATE = 16000


def loaded(paths):
    return [load(AudioRef(str(path))) for path in paths]


@pytest.fixture(scope="module")
def sentences(real_data):
    """Adults and children, with many accents."""
    manifests = [real_data / "general/en-dev.jsonl", real_data / "speechocean/dev.jsonl"]
    return loaded(each.parent / row["audio"] for each in manifests for row in read_rows(each)[::20])


@pytest.fixture(scope="module")
def noises(real_data):
    return loaded(sorted(real_data.glob("noise/*.flac")))


def in_pieces(samples, seed):
    return np.split(samples, np.sort(np.random.default_rng(seed).integers(0, len(samples), 10**seed)))


@pytest.mark.parametrize("seconds", [0.03, 0.8, 9])
def test_silence_hiss_and_tones_are_not_speech(seconds):
    time = np.arange(int(seconds * RATE)) / RATE
    hiss = np.random.default_rng(0).normal(size=len(time))
    sounds = [0 * time, 0 * time + 0.2, hiss * 1e-5, hiss * 0.1, speak("ab cad")]
    for pitch in (50, 150, 220, 440, 1000):
        tone = 0.3 * np.sin(2 * np.pi * pitch * time)
        chord = tone + 0.3 * np.sin(2 * np.pi * pitch * 1.26 * time)
        sounds += [tone, tone + hiss * 0.003, tone * (time % 0.5 < 0.25), chord * (time % 0.5 < 0.25)]
    assert [speech_parts(sound.astype(np.float32)) for sound in sounds] == [[]] * len(sounds)


def test_no_part_of_a_noise_is_speech_at_any_level(noises):
    parts = [noise[start : start + 2 * RATE] for noise in noises for start in range(0, 9 * RATE, RATE)]
    assert not any(has_speech(each * gain) for each in [*noises, *parts] for gain in (1, 0.001))


def test_quiet_far_and_noisy_speech_is_found(real_data, sentences, noises):
    rooms = loaded(sorted(real_data.glob("rir/*.wav")))
    for number, clip in enumerate(sentences):
        size = len(clip) + RATE
        far = np.fft.irfft(np.fft.rfft(clip, size) * np.fft.rfft(rooms[number % len(rooms)], size)).astype(np.float32)
        noise = np.resize(noises[number % 3], len(far))
        after_a_bang = np.concatenate([noise[:1600] / noise.std() / 4, clip / 100])
        cases = [clip, clip / 10_000, clip / 100 + 0.1, far + noise * far.std() / noise.std() / 2, after_a_bang]
        assert list(map(has_speech, cases)) == [True] * len(cases), number


def test_single_words_are_found(real_data):
    assert all(map(has_speech, loaded(real_data.glob("fsdd/recordings/*_5.wav"))))


@pytest.mark.parametrize("pause", [9, 40])
def test_a_long_pause_is_cut_out_and_a_much_quieter_speaker_after_it_is_kept(real_data, noises, pause):
    first, second = loaded(sorted(real_data.glob("librispeech/**/*.flac"))[:2])
    first = first[RATE : 4 * RATE]
    second = second[RATE : 4 * RATE] / 100
    for noise in noises:
        samples = np.concatenate([first, np.resize(noise, pause * RATE) / 100, second])
        expected = [[0, 3.75], [pause + 2.25, pause + 6]]
        assert np.array(speech_parts(samples)) / RATE == pytest.approx(np.array(expected), abs=0.4)


def test_spans_part_only_at_pauses_of_the_length_asked_for(real_data):
    (word,) = loaded([real_data / "fsdd/recordings/7_jackson_5.wav"])
    samples = np.concatenate([word, np.zeros(2 * RATE, np.float32), word])
    read = partial(part_of, samples)
    assert [len(speech_spans(read, len(samples), pause)) for pause in (1, 3)] == [2, 1]


def test_a_stream_is_judged_and_raised_alike_however_it_is_cut(sentences):
    samples = np.concatenate([sentences[0] / 300, sentences[1]])
    results = []
    for seed in range(4):
        tracker = SpeechTracker()
        listener = Listener()
        pieces = in_pieces(samples, seed)
        results.append([np.concatenate([each.accept(piece) for piece in pieces]) for each in (tracker, listener)])
    for result in results[1:]:
        assert all(map(np.array_equal, result, results[0]))
    raised = results[0][1]
    assert np.abs(raised[: len(sentences[0])]).max() > 0.1
    assert np.array_equal(raised[-RATE:], samples[-RATE:])


def test_only_very_quiet_audio_is_raised():
    clip = speak("ab")
    assert audible(clip) is clip
    assert np.abs(audible(clip / 500)).max() == pytest.approx(0.25)
    assert not audible(clip * 0).any()


def test_an_offset_does_not_keep_quiet_speech_from_being_raised(sentences):
    quiet = sentences[0] / 300
    assert audible(quiet + 0.02) == pytest.approx(audible(quiet), abs=1e-4)
    assert Listener().accept(quiet + 0.02)[-RATE:] == pytest.approx(Listener().accept(quiet)[-RATE:], abs=1e-3)


def test_threads_and_forked_processes_agree(sentences, noises):
    clips = [*sentences, *noises]
    expected = list(map(speech_parts, clips))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(speech_parts, clips)) == expected
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert processes.map_async(speech_parts, clips).get(60) == expected


def test_it_needs_no_torch_and_starts_no_thread():
    """onnxruntime's telemetry would be one."""
    script = """
import os, sys, numpy, psutil
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
from asr_train.audio.speech import has_speech
threads = psutil.Process().num_threads()
has_speech(numpy.zeros(16000, "float32"))
assert psutil.Process().num_threads() == threads and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("seed", range(30))
def test_a_span_is_cut_only_in_pauses_and_into_windows_wherever_it_has_them(seed):
    draw = np.random.default_rng(seed)
    window = 30 * RATE
    lengths = draw.uniform((0.5, 0.05), (3 + 3 * seed, 2), (40, 2))  # of speech and of the pause after it
    pauses = (lengths.cumsum() * RATE).astype(int).reshape(-1, 2)
    start, end = sorted(draw.integers(pauses[-1, 1], size=2).tolist())
    pieces = list(cut_into_windows(start, end, pauses, window))
    assert (pieces[0][0], pieces[-1][1]) == (start, end)
    clear = [(first + last) // 2 for first, last in pauses.tolist() if last - first >= RATE / 4]
    for (first, cut), (after, last) in pairwise(pieces):
        assert cut == after
        assert cut in clear
        assert cut - first > 20 * RATE
        assert last - cut > 3 * RATE
    for first, last in pieces:
        if last - first > window:
            assert not [each for each in clear if first + 20 * RATE < each < min(last, end - 3 * RATE)]
