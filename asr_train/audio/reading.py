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
from functools import lru_cache
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
import soundfile
import soxr

from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Problem, Reason
from asr_train.storage import containers, pieces
from asr_train.storage.retries import TransientError

T = TypeVar("T")

DURATION_TOLERANCE = 0.1  # seconds by which a manifest may be off
_ROUNDING_SAMPLES = SAMPLE_RATE // 100  # by which resampling may miss the planned length
_USUAL = ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .wma .sph .aiff .mp4 .webm .mkv .mov .m4v"
_RARER = (
    ".aif .aifc .ac3 .amr .ape .au .awb .caf .dts .eac3 .gsm .m4b .mka .mp2 .nist .rf64 .shn .snd .spx .tta .voc .w64 "
    ".wv .3g2 .3gp .asf .avi .flv .m2ts .mpeg .mpg .mts .mxf .ogv .rm .wmv"
)
USUAL_SUFFIXES = frozenset(_USUAL.split())
AUDIO_SUFFIXES = USUAL_SUFFIXES.union(_RARER.split())
# FFmpeg also knows playlist formats, which would make it open other files and URLs.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,gsm,matroska,mov,mp3,mpeg,mpegts,mxf,nistsphere,ogg,rm,"
    "shn,tta,voc,w64,wav,wv"
)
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
        if ref.channel is not None and ref.channel >= self.channels:
            raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} has no channel {ref.channel}; they count from 0")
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
    with opened(ref) as file:
        sound = _open_with_soundfile(file)
        if sound is None:
            return _measure_with_pyav(file, ref)
        with sound, _decoding(ref):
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
    is_disk_fault = error.errno in _DISK_FAULTS
    return Unavailable(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.strerror}", ref.path, is_disk_fault)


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
    with opened(ref) as file:
        sound = _open_with_soundfile(file)
        if sound is None:
            samples, rate = _read_with_pyav(file, ref)
        else:
            with sound, _decoding(ref):
                rate = sound.samplerate
                samples = _read_with_soundfile(sound, ref)
    frames, channels = samples.shape
    Recording(frames, rate, channels).span(ref.whole()._replace(channel=ref.channel))  # raises if either is lacking
    if ref.channel is None and channels > 1:
        mono = samples.mean(axis=1)
    else:
        mono = np.ascontiguousarray(samples[:, ref.channel or 0])
    if not np.isfinite(mono).all():
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} holds samples that are NaN or infinite")
    return mono, rate


@contextmanager
def _decoding(ref: AudioRef) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.error_string}") from error


def _read_with_soundfile(sound: soundfile.SoundFile, ref: AudioRef) -> np.ndarray:
    """The segment as [frames, channels]."""
    first, count = Recording(sound.frames, sound.samplerate, sound.channels).span(ref)
    lead = 0
    if sound.format == "MP3":  # a frame draws on those before it, so the first ones after a seek decode wrongly
        lead = min(first, sound.samplerate)
    if first > lead:
        _skip(sound, first - lead)
    return sound.read(lead + count, dtype="float32", always_2d=True)[lead:]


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


def _measure_with_pyav(file: BinaryIO, ref: AudioRef) -> Recording:
    recording = Recording(0, 0, 0)
    for part, rate in _decode_with_pyav(file, ref.whole()):
        recording = Recording(recording.frames + len(part), rate, part.shape[1])
    return recording


def _read_with_pyav(file: BinaryIO, ref: AudioRef) -> tuple[np.ndarray, int]:
    """The segment as [frames, channels], and its rate."""
    parts, rates = zip(*_decode_with_pyav(file, ref), strict=True)
    return np.concatenate(parts), rates[0]


def _decode_with_pyav(file: BinaryIO, ref: AudioRef) -> Iterator[tuple[np.ndarray, int]]:
    """The segment in at least one part of [frames, channels], each with its rate."""
    import av

    file.seek(0)
    try:
        with av.open(file, mode="r", container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} has no audio stream")
            stream = container.streams.audio[0]
            if not (stream.codec_context and stream.rate):
                advice = "Convert it to FLAC, with sph2pipe if it is a SPHERE file"
                raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} has a codec that cannot be decoded. {advice}")
            rate = stream.rate
            tick = stream.time_base or 1
            origin = stream.start_time or 0
            first = round(ref.start * rate)
            end = np.inf if ref.duration is None else first + round(ref.duration * rate)
            # Only MP4 seeks to an exact sample. A second's lead lets the decoder settle.
            seeks = ref.start > 1 and "mp4" in container.format.name
            if seeks:
                container.seek(origin + int((ref.start - 1) / tick), stream=stream)
            to_float = av.AudioResampler(format="fltp")
            yield np.zeros((0, stream.channels), np.float32), rate
            place = 0
            for frame in container.decode(stream):
                if seeks:
                    place = round(((frame.pts or 0) - origin) * tick * rate)
                    seeks = False
                for converted in to_float.resample(frame):
                    part = np.asarray(converted.to_ndarray(), np.float32).T
                    if place + len(part) > first:
                        start = max(first - place, 0)
                        stop = int(min(max(end - place, 0), len(part)))
                        yield part[start:stop], rate
                    place += len(part)
                if place >= end:
                    break
    except (av.FFmpegError, ValueError, OSError) as error:
        raise AudioError(
            Reason.UNREADABLE_AUDIO, f"{ref.place} is damaged, or is not audio in a known format"
        ) from error
