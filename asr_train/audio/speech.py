"""Finds speech with Silero VAD, whose network comes with its package. All audio is mono, at 16 kHz."""

import os
from collections.abc import Iterator
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from asr_train.audio.levels import ReadSamples, part_of, runs
from asr_train.core.utterance import SAMPLE_RATE

FRAME = 512  # samples that the network judges at a time
_CONTEXT = 64  # samples before a frame, which it reads too

# The network misses quiet speech, so each frame is scaled by the peak of the last second.
_LEVEL_FRAMES = 32
_PEAK = 0.5
_LEAST_PEAK = 1e-6

# Speech is judged by the mean probability of a few frames, since a clatter can get a high one for a frame or two.
_MEAN_FRAMES = 4
_SPEECH = 0.5
_CLEAR_SPEECH = 0.7  # for a glance, in which the network has had no time to get used to the noise
_GLANCE_FRAMES = 10
_GLANCE_LEAD = 1  # frames before the loudest
# A frame is judged together with those before it, so speech is noticed this many samples late, and let go as late.
_DELAY = _MEAN_FRAMES * FRAME // 2

# After some seconds of noise, the network misses far and whispered speech. So a round without speech ends with a new
# state, which has heard only the round's last frames. One that has heard nothing would take clatter for speech.
_ROUND_FRAMES = 32
_WARM_UP_FRAMES = 16

# The network often takes the start of a beep for a vowel. No voice has nearly all its power in two spectral lines.
_TONE_LINES = 2
_LINE_BINS = np.arange(-2, 3)
_TONE_SHARE = 0.99
_WINDOW = np.hanning(_CONTEXT + FRAME).astype(np.float32)

_ROUND = _ROUND_FRAMES * FRAME
_BLOCK = 1024 * FRAME  # all that is in memory of a long recording
_MARGIN = 12_000  # around speech, for soft first and last sounds

LONG_PAUSE = 3.0  # seconds without speech, which no model is given
_SHORT_PAUSE = SAMPLE_RATE // 4  # a shorter one may lie within a word
_SHORTEST_PART = 3 * SAMPLE_RATE  # alone, a word or two is easily misheard
_TILE = 4 * SAMPLE_RATE
_ALWAYS_SEARCHED = 30 * SAMPLE_RATE  # a longer clip is searched for long pauses frame by frame

_MODEL_NAME = "silero_vad_16k_sequence.onnx"


def has_speech(samples: np.ndarray) -> bool:
    """Whether anyone speaks in a clip. A glance at its loudest part settles that for most clips of speech."""
    if _is_clear_at_a_glance(samples):
        return True
    tracker = SpeechTracker()
    for start in range(0, len(samples), _ROUND):
        if tracker.accept(samples[start : start + _ROUND]).any():
            return True
    return bool(tracker.finish().any())


def speech_parts(samples: np.ndarray) -> list[tuple[int, int]]:
    """The parts of a clip that a model should be given, as first and last samples: none, all of it, or its speech."""
    whole = [(0, len(samples))]
    if len(samples) < 2 * _TILE:
        return whole if has_speech(samples) else []
    # A glance at every few seconds costs far less than judging all frames, and finds any pause that is twice as long.
    tiles = (samples[start : start + _TILE] for start in range(0, len(samples) - _TILE + 1, _TILE))
    if len(samples) <= _ALWAYS_SEARCHED and all(map(has_speech, tiles)):
        return whole
    return parts_between_long_pauses(partial(part_of, samples), len(samples))


def parts_between_long_pauses(read: ReadSamples, total: int, window: int | None = None) -> list[tuple[int, int]]:
    """The parts of a recording that a model should be given. A short pause at either end stays with its part.

    A part that is longer than a `window` is cut at its short pauses too, as far as it has any.
    """
    spoken = _spoken(read, total)
    spans = _stretches(spoken, total, LONG_PAUSE)
    short = LONG_PAUSE * SAMPLE_RATE - _MARGIN
    if len(spans) and spans[0, 0] < short:
        spans[0, 0] = 0
    if len(spans) and total - spans[-1, 1] < short:
        spans[-1, 1] = total
    parts = [(start, end) for start, end in spans.tolist()]
    if window is None:
        return parts
    pauses = spoken.ravel()[1:-1].reshape(-1, 2) - _DELAY
    return [piece for start, end in parts for piece in cut_into_windows(start, end, pauses, window)]


def cut_into_windows(start: int, end: int, pauses: np.ndarray, window: int) -> Iterator[tuple[int, int]]:
    """Cuts a span in the middles of some of the [pauses, 2].

    Each cut is in the longest pause of a window's last third. If that has none, it is in the next one after that.
    """
    lengths = pauses[:, 1] - pauses[:, 0]
    middles = pauses.sum(1) // 2
    may_cut = (lengths >= _SHORT_PAUSE) & (middles < end - _SHORTEST_PART)
    lengths = lengths[may_cut]
    middles = middles[may_cut]
    while end - start > window:
        first, last = middles.searchsorted([start + 2 * window // 3, start + window], "right")
        if first == len(middles):
            break
        chosen = first + lengths[first : max(last, first + 1)].argmax()
        cut = int(middles[chosen])
        yield start, cut
        start = cut
    yield start, end


def speech_seconds(samples: np.ndarray) -> float:
    """For how long someone speaks in a clip."""
    return int(SpeechTracker().accept(samples).sum()) * FRAME / SAMPLE_RATE


def speech_spans(read: ReadSamples, total: int, min_pause: float = 1.0) -> np.ndarray:
    """[spans, 2]: the samples at which each stretch of speech starts and ends, with up to 0.75 s of margin.

    Only a pause of `min_pause` seconds or more parts two stretches.
    """
    return _stretches(_spoken(read, total), total, min_pause)


def _spoken(read: ReadSamples, total: int) -> np.ndarray:
    """[spans, 2]: the samples at which speech is noticed, and let go."""
    return runs(np.concatenate(list(_judged_blocks(read, total)))) * FRAME


def _stretches(spans: np.ndarray, total: int, min_pause: float) -> np.ndarray:
    if not len(spans):
        return spans
    pause = round(min_pause * SAMPLE_RATE)
    is_a_pause = spans[1:, 0] - spans[:-1, 1] >= pause
    margin = min(_MARGIN, pause // 2)
    starts = spans[np.r_[True, is_a_pause], 0] - margin
    ends = spans[np.r_[is_a_pause, True], 1] + margin
    spans = np.stack([starts, ends], 1) - _DELAY
    return np.asarray(spans.clip(0, total))


class SpeechTracker:
    """Judges one recording as it arrives. The answers do not depend on how it is cut into pieces."""

    def __init__(self) -> None:
        self._unread = np.zeros(_CONTEXT, np.float32)
        self._peaks = np.zeros(_LEVEL_FRAMES - 1, np.float32)
        self._probabilities = np.zeros(_MEAN_FRAMES - 1, np.float32)
        self._state = _first_state()
        self._round = np.zeros((0, _CONTEXT + FRAME), np.float32)  # its frames so far
        self._round_has_speech = False

    def accept(self, samples: np.ndarray) -> np.ndarray:
        """Takes any number of samples. Returns, for each `FRAME` that they complete, whether it is speech."""
        unread = np.concatenate([self._unread, samples], dtype=np.float32)
        count = (len(unread) - _CONTEXT) // FRAME
        self._unread = unread[count * FRAME :]
        if not count:
            return np.zeros(0, bool)
        frames = _frames(unread)
        peaks = np.concatenate([self._peaks, np.abs(frames).max(1)])
        self._peaks = peaks[count:]
        frames *= _gain(sliding_window_view(peaks, _LEVEL_FRAMES).max(1, keepdims=True))
        round_ends = range(_ROUND_FRAMES - len(self._round), count, _ROUND_FRAMES)
        return np.concatenate([self._judge(each) for each in np.split(frames, round_ends) if len(each)])

    def finish(self) -> np.ndarray:
        """Judges the rest, and a little silence after it, in which a last short word may yet be noticed."""
        return self.accept(np.zeros(_MEAN_FRAMES * FRAME, np.float32))

    def _judge(self, frames: np.ndarray) -> np.ndarray:
        """Whether each of these frames, which lie in one round, is speech."""
        if len(self._round) == _ROUND_FRAMES:
            self._start_round()
        new, self._state = _probabilities(frames, self._state)
        probabilities = np.concatenate([self._probabilities, new])
        self._probabilities = probabilities[len(frames) :]
        is_speech = _means(probabilities) > _SPEECH
        self._round = np.concatenate([self._round, frames])
        self._round_has_speech |= bool(is_speech.any())
        return is_speech

    def _start_round(self) -> None:
        if not self._round_has_speech:
            _, self._state = _probabilities(self._round[-_WARM_UP_FRAMES:], _first_state())
        self._round = self._round[:0]
        self._round_has_speech = False


def model_file() -> Path:
    """The network. Its package is not imported: that would import torch, and set it to one thread."""
    exported = Path(__file__).with_name(_MODEL_NAME)  # an export has copies of both files
    if exported.is_file():
        return exported
    return Path(str(distribution("silero-vad").locate_file(f"silero_vad/data/{_MODEL_NAME}")))


def _judged_blocks(read: ReadSamples, total: int) -> Iterator[np.ndarray]:
    tracker = SpeechTracker()
    for start in range(0, total, _BLOCK):
        yield tracker.accept(read(start, min(_BLOCK, total - start)))
    yield tracker.finish()


def _is_clear_at_a_glance(samples: np.ndarray) -> bool:
    count = (len(samples) - _CONTEXT) // FRAME
    if count < _GLANCE_FRAMES:
        return False
    whole = samples[: count * FRAME].reshape(count, FRAME)
    loudest = int(np.einsum("ij,ij->i", whole, whole).argmax())
    start = min(max(loudest - _GLANCE_LEAD, 0), count - _GLANCE_FRAMES) * FRAME
    frames = _frames(samples[start : start + _CONTEXT + _GLANCE_FRAMES * FRAME])
    frames *= _gain(np.abs(frames).max())
    first, state = _probabilities(frames[:_MEAN_FRAMES], _first_state())
    if first.mean() > _CLEAR_SPEECH:
        return True
    rest, _ = _probabilities(frames[_MEAN_FRAMES:], state)
    return bool(_means(np.concatenate([first, rest])).max() > _CLEAR_SPEECH)


def _frames(samples: np.ndarray) -> np.ndarray:
    """[frames, context + frame], each with a mean of 0."""
    frames = sliding_window_view(samples, _CONTEXT + FRAME)[::FRAME]
    return np.asarray(frames - frames.mean(1, keepdims=True), np.float32)


def _gain(peaks: np.ndarray) -> np.ndarray:
    return _PEAK / np.maximum(peaks, _LEAST_PEAK)


def _means(probabilities: np.ndarray) -> np.ndarray:
    return np.convolve(probabilities, np.full(_MEAN_FRAMES, 1 / _MEAN_FRAMES), "valid")


def _first_state() -> dict[str, np.ndarray]:
    zeros = np.zeros((1, 1, 128), np.float32)
    return {"h": zeros, "c": zeros}


def _probabilities(frames: np.ndarray, state: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each frame's probability of speech, and the network's state after the last."""
    probabilities, hidden, cell = _network(os.getpid()).run(["speech_probs", "hn", "cn"], {"input": frames, **state})
    return probabilities.ravel() * ~_are_tones(frames), {"h": hidden, "c": cell}


def _are_tones(frames: np.ndarray) -> np.ndarray:
    power = np.abs(np.fft.rfft(frames * _WINDOW)) ** 2
    total = power.sum(1)
    rows = np.arange(len(power))[:, None]
    for _ in range(_TONE_LINES):
        line = power.argmax(1)[:, None] + _LINE_BINS
        power[rows, np.minimum(np.abs(line), power.shape[1] - 1)] = 0
    return np.asarray(power.sum(1) < (1 - _TONE_SHARE) * total)


@cache
def _network(process: int) -> Any:
    """The network's session, which threads may share. A forked process makes its own, as a lock may have been held."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or its import starts a thread that reports to Microsoft
    import onnxruntime  # only now, since most commands never need it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(model_file()), options, providers=["CPUExecutionProvider"])
