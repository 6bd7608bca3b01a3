"""Reads audio of any format, rate and channel count: with soundfile, or with PyAV where that fails."""

import errno
import io
import os
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr

from asr_train.audio import flac
from asr_train.core.problems import Problem, Reason
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.storage import parquet_cells, pieces

_SOUND = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".wma", ".sph", ".aiff")
USUAL_SUFFIXES = frozenset({*_SOUND, ".mp4", ".webm", ".mkv", ".mov", ".m4v"})
_RARER_SUFFIXES = (
    ".aif .aifc .ac3 .amr .ape .au .awb .caf .dts .eac3 .gsm .m4b .mka .mp2 .nist .rf64 .shn .snd .spx .tta .voc .w64 "
    ".wv .3g2 .3gp .asf .avi .flv .m2ts .mpeg .mpg .mts .mxf .ogv .rm .wmv"
)
AUDIO_SUFFIXES = USUAL_SUFFIXES.union(_RARER_SUFFIXES.split())
# FFmpeg also knows playlist formats, which would make it open other files and URLs.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,gsm,matroska,mov,mp3,mpeg,mpegts,mxf,nistsphere,ogg,rm,"
    "shn,tta,voc,w64,wav,wv"
)
_ONE_COMMAND_AT_A_TIME = threading.Lock()  # or threads that read one recording's segments would each run it
_DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EMFILE, errno.ENFILE)


class AudioError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason
        self.detail = detail

    def as_problem(self, utterance_id: str) -> Problem:
        return Problem(utterance_id, self.reason, self.detail)


class Unavailable(AudioError):
    """The bytes cannot be had at present. That may pass, unlike a fault in the bytes."""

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
            frames = rate = channels = 0
            for piece, rate in _decode_with_pyav(file, ref.whole()):  # noqa: B007
                frames = frames + len(piece)
                channels = piece.shape[1]
            return Recording(frames, rate, channels)
        with sound:
            try:
                return Recording(_true_frames(sound), sound.samplerate, sound.channels)
            except soundfile.LibsndfileError as error:
                raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.error_string}") from error


def read(ref: AudioRef) -> tuple[np.ndarray, int]:
    """[frames] of float32, and the rate at which they are played. A segment is reached by seeking."""
    samples, rate = _read_as_stored(ref.as_stored())
    if ref.is_changed:
        return (samples * np.float32(ref.gain), round(rate * ref.speed))
    return (samples, rate)


def _read_as_stored(ref: AudioRef) -> tuple[np.ndarray, int]:
    with opened(ref) as file:
        sound = _open_with_soundfile(file)
        if sound is None:
            decoded, (rate, *_) = zip(*_decode_with_pyav(file, ref), strict=True)
            samples = np.concatenate(decoded)
        else:
            with sound:
                rate = sound.samplerate
                first, count = Recording(sound.frames, rate, sound.channels).span(ref)
                is_usual = (sound.format, sound.subtype, sound.channels, sound.frames) == ("FLAC", "PCM_16", 1, count)
                if is_usual and (whole := flac.decode_whole(file, count)) is not None:
                    return whole, rate
                try:
                    # An MP3 frame draws on those before it, so the first ones after a seek decode wrongly.
                    lead = min(first, rate) if sound.format == "MP3" else 0
                    if first > lead:
                        _skip(sound, first - lead)
                    samples = sound.read(lead + count, dtype="float32", always_2d=True)[lead:]
                except soundfile.LibsndfileError as error:
                    raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.error_string}") from error
    Recording(len(samples), rate, samples.shape[1]).span(ref.whole()._replace(channel=ref.channel))
    mixed = ref.channel is None and samples.shape[1] > 1
    mono = samples.mean(axis=1) if mixed else np.ascontiguousarray(samples[:, ref.channel or 0])
    if not np.isfinite(mono).all():
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} holds samples that are NaN or infinite")
    return mono, rate


def load(ref: AudioRef, speed: float = 1.0) -> np.ndarray:
    """[samples] at 16 kHz, played `speed` times as fast."""
    samples, rate = read(ref)
    if rate * speed == SAMPLE_RATE:
        return samples
    return soxr.resample(samples, rate * speed, SAMPLE_RATE)


def open_bytes(ref: AudioRef) -> BinaryIO:
    """The whole recording that `ref` lies in, as stored."""
    if ref.command:
        with _ONE_COMMAND_AT_A_TIME:
            return io.BytesIO(_run(ref.path))
    try:
        file = pieces.open_recording(ref)
        if isinstance(file, io.BytesIO) or os.fstat(file.fileno()).st_size:
            return file
    except parquet_cells.DamagedGroup as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place} is damaged: {error}") from error
    except pieces.NotInTar as error:
        raise AudioError(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error}") from error
    except OSError as error:
        raise unavailable(ref, error) from error
    file.close()
    raise AudioError(Reason.EMPTY_AUDIO, f"{ref.place} has 0 bytes")


@contextmanager
def opened(ref: AudioRef) -> Iterator[BinaryIO]:
    try:
        with open_bytes(ref) as file:
            yield file
    except OSError as error:
        raise unavailable(ref, error) from error


def unavailable(ref: AudioRef, error: OSError) -> Unavailable:
    if isinstance(error, FileNotFoundError):
        doubt = ", which may never have been there, as only its manifest was indexed" * ref.is_unmeasured
        return Unavailable(Reason.MISSING_AUDIO, ref.path + doubt, ref.path)
    return Unavailable(Reason.UNREADABLE_AUDIO, f"{ref.place}: {error.strerror}", ref.path, error.errno in _DISK_FAULTS)


@lru_cache(maxsize=1)  # the segments of one recording follow each other
def _run(command: str) -> bytes:
    done = subprocess.run(command, shell=True, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()[-200:]
        raise Unavailable(
            Reason.UNREADABLE_AUDIO, f"its command ended with status {done.returncode}: {complaint}", command
        )
    return done.stdout


def _open_with_soundfile(file: BinaryIO) -> soundfile.SoundFile | None:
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
    """Telephone codecs such as GSM cannot seek, so they are decoded up to there."""
    if sound.seekable():
        sound.seek(frames)
        return
    for done in range(0, frames, 1 << 20):
        sound.read(min(frames - done, 1 << 20), dtype="int16")


def _states_mp3_length(file: BinaryIO) -> bool:
    place = file.tell()
    file.seek(0)
    tag = file.read(10)
    tag_size = sum(byte << shift for byte, shift in zip(tag[6:], (21, 14, 7, 0), strict=True))
    file.seek(10 + tag_size if tag.startswith(b"ID3") else 0)
    found = re.search(b"Xing|Info", file.read(64))
    file.seek(place)
    return found is not None


def _true_frames(sound: soundfile.SoundFile) -> int:
    """A truncated file's header overstates its length. For lossless formats, a seek to the end checks it."""
    if sound.format not in ("MP3", "OGG") and sound.seekable():
        sound.seek(sound.frames - 1)
        if len(sound.read(1)) == 1:
            return int(sound.frames)
        sound.seek(0)
    frames = 0
    while count := len(sound.read(1 << 20, dtype="float32")):
        frames += count
    return frames


def _decode_with_pyav(file: BinaryIO, ref: AudioRef) -> Iterator[tuple[np.ndarray, int]]:
    """The segment in at least one piece of [frames, channels], each with its rate."""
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
                    piece = np.asarray(converted.to_ndarray(), np.float32).T
                    if place + len(piece) > first:
                        yield piece[max(first - place, 0) : int(min(max(end - place, 0), len(piece)))], rate
                    place += len(piece)
                if place >= end:
                    break
    except (av.FFmpegError, ValueError, OSError) as error:
        raise AudioError(
            Reason.UNREADABLE_AUDIO, f"{ref.place} is damaged, or is not audio in a known format"
        ) from error
