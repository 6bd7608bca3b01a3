"""Reads audio of any format, rate and channel count: with soundfile, or with PyAV where that fails.

Audio whose bytes are at fault, which every run would skip, is told from audio that only cannot be had at present.
"""

import errno
import io
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar

import numpy as np
import soundfile
import soxr

from asr_train.audio.channels import block_frames, mixed
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Problem, Reason
from asr_train.storage import containers, pieces
from asr_train.storage.retries import TransientError

if TYPE_CHECKING:
    from asr_train.audio.tracks import Track

T = TypeVar("T")
ReadFrames = Callable[[int, int | None], np.ndarray]  # gives [frames, channels], from a frame to another or to the end

DURATION_TOLERANCE = 0.1  # seconds by which a manifest may be off
LOUDEST = 8.0  # of floating-point samples; filters and gains may overshoot 1
_INTEGER_SCALES = (2**15, 2**23, 2**31)
_PROBES = 16  # places at which a file of floats is read to learn its scale
_PROBED_FRAMES = 4096
_ROUNDING_SAMPLES = SAMPLE_RATE // 100  # by which resampling may miss the planned length
_USUAL = ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .wma .sph .aiff .mp4 .webm .mkv .mov .m4v"
_RARER = (
    ".aif .aifc .ac3 .amr .ape .au .awb .caf .dts .eac3 .gsm .m4b .mka .mp2 .nist .rf64 .shn .snd .spx .tta .voc .w64 "
    ".wv .3g2 .3gp .asf .avi .flv .m2ts .mpeg .mpg .mts .mxf .ogv .rm .wmv"
)
USUAL_SUFFIXES = frozenset(_USUAL.split())
AUDIO_SUFFIXES = USUAL_SUFFIXES.union(_RARER.split())
_ONE_COMMAND_AT_A_TIME = threading.Lock()  # or threads that read one recording's segments would each run it
_DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EMFILE, errno.ENFILE)


class AudioError(Exception):
    """A clip cannot be read."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail

    def as_problem(self, utterance_id: str) -> Problem:
        return Problem(utterance_id, self.reason, self.detail)


class Unavailable(AudioError, TransientError):
    """A clip's bytes cannot be had at present."""

    def __init__(self, reason: Reason, detail: str, path: str, is_disk_fault: bool = False) -> None:
        super().__init__(reason, detail)
        self.path = path
        self.is_disk_fault = is_disk_fault


class Recording(NamedTuple):
    frames: int
    rate: int
    channels: int

    def span(self, ref: AudioRef) -> tuple[int, int]:
        """The first frame and the number of frames that `ref` selects."""
        _require_channel(ref, self.channels)
        ref = ref.as_stored()
        first = round(ref.start * self.rate)
        count = self.frames - first
        if ref.duration is not None:
            count = min(count, round(ref.duration * self.rate))
        if count <= 0:
            lasts = f"lasts {self.frames / self.rate:g} s"
            raise AudioError(Reason.EMPTY_AUDIO, f"{ref.place} {lasts}, and holds nothing from {ref.start:g} s on")
        return first, count


def measure(ref: AudioRef) -> Recording:
    """The whole recording that `ref` lies in, with the length that really decodes."""
    with opened(ref) as file, _decoding(ref):
        sound = _open_with_soundfile(file)
        if sound is None:
            with _open_with_pyav(file, ref) as track:
                return Recording(track.frames(), track.rate, track.channels)
        with sound:
            return Recording(_true_frames(sound), sound.samplerate, sound.channels)


def read(ref: AudioRef) -> tuple[np.ndarray, int]:
    """A clip's samples, [frames] of float32, and the rate at which they are played. A segment is reached by seeking."""
    samples, rate = _read_as_stored(ref.as_stored())
    if ref.is_changed:
        return samples * np.float32(ref.gain), round(rate * ref.speed)
    return samples, rate


def load(ref: AudioRef, speed: float = 1.0) -> np.ndarray:
    """A clip's samples at 16 kHz, played `speed` times as fast."""
    samples, rate = read(ref)
    if rate * speed == SAMPLE_RATE:
        return samples
    return soxr.resample(samples, rate * speed, SAMPLE_RATE)


def load_measured(ref: AudioRef, expected: int, speed: float = 1.0) -> np.ndarray:
    """Loads a clip that was indexed before, and checks that it gives about `expected` samples."""
    tolerance: float = _ROUNDING_SAMPLES
    reason = Reason.AUDIO_CHANGED
    if ref.is_unmeasured:
        tolerance = DURATION_TOLERANCE * SAMPLE_RATE / speed
        reason = Reason.FALSE_DURATION

    def load_and_compare() -> np.ndarray:
        samples = load(ref, speed)
        if abs(len(samples) - expected) > tolerance:
            lengths = f"{len(samples) / SAMPLE_RATE:.2f} s, not {expected / SAMPLE_RATE:.2f} s"
            raise AudioError(reason, f"{ref.place} gives {lengths}")
        return samples

    try:
        return ruling_out_the_disk(load_and_compare, ref)
    except Unavailable:
        raise
    except AudioError:
        if not ref.command and _is_being_written(ref):
            raise Unavailable(Reason.AUDIO_CHANGED, f"{ref.place} is empty or is being written", ref.path) from None
        raise


def load_exactly(ref: AudioRef, count: int, speed: float = 1.0) -> np.ndarray:
    """As `load_measured`, with just that many samples."""
    samples = load_measured(ref, count, speed)
    if len(samples) >= count:
        return samples[:count]
    return np.pad(samples, (0, count - len(samples)))


def load_part(ref: AudioRef, start: int, count: int) -> np.ndarray:
    """Loads `count` samples from sample `start` of a clip, by seeking."""
    return load_exactly(ref._replace(start=ref.start + start / SAMPLE_RATE, duration=count / SAMPLE_RATE), count)


def ruling_out_the_disk(decode: Callable[[], T], ref: AudioRef) -> T:
    """Calls `decode`. Any AudioError but `Unavailable` is then a fault of the bytes, which every run would meet.

    Decoders take a failing disk for damaged audio, so after an error the bytes are read once by themselves.
    """
    try:
        return decode()
    except AudioError as error:
        if isinstance(error, Unavailable) or ref.command:
            raise
    with opened(ref) as file:
        while file.read(1 << 22):
            pass
    return decode()


def open_bytes(ref: AudioRef) -> BinaryIO:
    """The whole recording that `ref` lies in, as stored."""
    if ref.command:
        with _ONE_COMMAND_AT_A_TIME:
            return io.BytesIO(_run(ref.path))
    try:
        file = pieces.open_recording(ref)
        if isinstance(file, io.BytesIO) or os.fstat(file.fileno()).st_size:
            return file
    except containers.DamagedGroup as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} is damaged: {error}") from error
    except containers.NotInTar as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error}") from error
    except OSError as error:
        raise _unavailable(ref, error) from error
    file.close()
    raise AudioError(Reason.EMPTY_AUDIO, f"{ref.place} has 0 bytes")


@contextmanager
def opened(ref: AudioRef) -> Iterator[BinaryIO]:
    """Yields the file of `open_bytes`. An OSError in reading it becomes `Unavailable`."""
    try:
        with open_bytes(ref) as file:
            yield file
    except OSError as error:
        raise _unavailable(ref, error) from error


def _unavailable(ref: AudioRef, error: OSError) -> Unavailable:
    if isinstance(error, FileNotFoundError):
        detail = ref.path
        if ref.is_unmeasured:
            detail += ", which may never have been there, as only its manifest was indexed"
        return Unavailable(Reason.MISSING_AUDIO, detail, ref.path)
    # A store's refusal says nothing of the clip: a token may have expired.
    is_disk_fault = error.errno in _DISK_FAULTS or bool(ref.remote)
    unavailable = Unavailable(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.strerror}", ref.path, is_disk_fault)
    unavailable.pause = getattr(error, "seconds", 0.0)
    return unavailable


def _is_being_written(ref: AudioRef) -> bool:
    try:
        return pieces.is_being_written(ref)
    except OSError as error:
        raise _unavailable(ref, error) from error


@lru_cache(maxsize=1)  # the segments of one recording follow each other
def _run(command: str) -> bytes:
    done = subprocess.run(command, shell=True, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()[-200:]
        raise Unavailable(
            Reason.UNREADABLE_AUDIO, f"its command ended with status {done.returncode}: {complaint}", command
        )
    return done.stdout


def _read_as_stored(ref: AudioRef) -> tuple[np.ndarray, int]:
    with opened(ref) as file, _decoding(ref):
        sound = _open_with_soundfile(file)
        if sound is None:
            with _open_with_pyav(file, ref) as track:
                rate = track.rate
                mono = _one_channel(track.read, ref, rate, track.channels)
        else:
            with sound:
                rate = sound.samplerate
                Recording(sound.frames, rate, sound.channels).span(ref)  # raises if the segment is not there
                mono = _one_channel(partial(_read_with_soundfile, sound), ref, rate, sound.channels)
    if not len(mono):
        raise AudioError(Reason.EMPTY_AUDIO, f"{ref.place} holds nothing from {ref.start:g} s on")
    peak = np.abs(mono).max()
    if not np.isfinite(peak):
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} holds samples that are NaN or infinite")
    if peak > LOUDEST and _level(mono) > LOUDEST:
        advice = "Scale them to lie from -1 to 1"
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} holds samples of up to {peak:g}. {advice}")
    return mono, rate


def _one_channel(read_frames: ReadFrames, ref: AudioRef, rate: int, channels: int) -> np.ndarray:
    """The segment's chosen channel, or the mix of all. That is made of whole blocks, as the recording's own is."""
    _require_channel(ref, channels)
    first = round(ref.start * rate)
    end = None if ref.duration is None else first + round(ref.duration * rate)
    if ref.channel is not None or channels == 1:
        return np.ascontiguousarray(read_frames(first, end)[:, ref.channel or 0])
    block = block_frames(rate)
    lead = first % block
    if end is None:
        return mixed(read_frames(first - lead, None), rate)[lead:]
    return mixed(read_frames(first - lead, end + -end % block), rate)[lead : lead + end - first]


def _require_channel(ref: AudioRef, channels: int) -> None:
    if ref.channel is not None and ref.channel >= channels:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} has no channel {ref.channel}; they count from 0")


@contextmanager
def _decoding(ref: AudioRef) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.error_string}") from error


@contextmanager
def _open_with_pyav(file: BinaryIO, ref: AudioRef) -> Iterator["Track"]:
    from asr_train.audio import open_tracks, tracks  # PyAV is slow to import, and most corpora never need it

    try:
        with open_tracks.open_track(file, ref) as track:
            yield track
    except tracks.BadTrack as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} {error}") from error


def _read_with_soundfile(sound: soundfile.SoundFile, first: int, end: int | None) -> np.ndarray:
    count = min(end or sound.frames, sound.frames) - first
    scale = _full_scale(sound)
    lead = 0
    if sound.format == "MP3":  # a frame draws on those before it, so the first ones after a seek decode wrongly
        lead = min(first, sound.samplerate)
    if first > lead:
        _skip(sound, first - lead)
    samples = sound.read(lead + count, dtype="float32", always_2d=True)[lead:]
    if scale == 1:
        return samples
    return samples / np.float32(scale)


def _full_scale(sound: soundfile.SoundFile) -> int:
    """1, or the range of the integers whose values a file of floats holds. It is judged alike for every segment."""
    if sound.subtype not in ("FLOAT", "DOUBLE"):
        return 1
    probes = []
    for first in range(0, sound.frames, max(sound.frames // _PROBES, _PROBED_FRAMES)):
        sound.seek(first)
        probes.append(sound.read(_PROBED_FRAMES, dtype="float32"))
    sound.seek(0)
    samples = np.concatenate(probes)
    if not LOUDEST < np.abs(samples).max(initial=0) < np.inf:
        return 1
    level = _level(samples)
    if level <= LOUDEST:
        return 1
    return next((scale for scale in _INTEGER_SCALES if level <= scale), 1)


def _level(samples: np.ndarray) -> float:
    """The peak, but for a click or a bang, which a recorder of floats keeps far above full scale."""
    return float(np.percentile(np.abs(samples), 99))


def _open_with_soundfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """The opened file, or None if libsndfile cannot read all of it."""
    try:
        # Given a descriptor, libsndfile reads without calling back into Python, and so without its lock.
        sound = soundfile.SoundFile(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))
    except soundfile.LibsndfileError:
        return None
    # libsndfile stops at the length that it expects. That is 0 or endless for a WAV or FLAC that was written to a
    # pipe, and a guess for an MP3 without a length header.
    if 0 < sound.frames < 2**62 and (sound.format != "MP3" or _states_mp3_length(file)):
        return sound
    sound.close()
    return None


def _skip(sound: soundfile.SoundFile, frames: int) -> None:
    """Moves to a frame. Telephone codecs such as GSM cannot seek, so they are decoded up to there."""
    if sound.seekable():
        sound.seek(frames)
        return
    for done in range(0, frames, 1 << 20):
        sound.read(min(frames - done, 1 << 20), dtype="int16")


def _states_mp3_length(file: BinaryIO) -> bool:
    place = file.tell()
    file.seek(0)
    tag = file.read(10)
    first_frame = 0
    if tag.startswith(b"ID3"):  # the tag's size has 7 bits in each of 4 bytes
        first_frame = 10 + sum(byte << shift for byte, shift in zip(tag[6:], (21, 14, 7, 0), strict=True))
    file.seek(first_frame)
    found = re.search(b"Xing|Info", file.read(64))
    file.seek(place)
    return found is not None


def _true_frames(sound: soundfile.SoundFile) -> int:
    """The frames that decode. A truncated file's header overstates them; for lossless formats a seek checks it."""
    if sound.format not in ("MP3", "OGG") and sound.seekable():
        sound.seek(sound.frames - 1)
        if len(sound.read(1)) == 1:
            return int(sound.frames)
        sound.seek(0)
    frames = 0
    while count := len(sound.read(1 << 20, dtype="float32")):
        frames += count
    return frames
