"""Decodes a file's default audio track with PyAV, on the clock that a player shows."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO

import av
import numpy as np

from asr_train.audio.channels import block_frames
from asr_train.audio.timeline import JITTER, Packet, placed

# FFmpeg also knows playlist formats, which would make it open other files and URLs.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,gsm,matroska,mov,mp3,mpeg,mpegts,mxf,nistsphere,ogg,rm,"
    "shn,tta,voc,w64,wav,wv"
)
_COUNTING_FROM_ZERO = {"mov", "matroska"}  # the clock of the others starts with their first track
_BROADCASTS = {"mpeg", "mpegts", "ogg"}  # whose clocks jump where programmes were joined
# Before version 19, PyAV refuses a file whose tags are not UTF-8 unless it is given this.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}

# In seconds.
_LONGEST_GAP = 1200.0
_LONGEST_BROADCAST_GAP = 60.0
_LONGEST_CODEC_DELAY = 0.5
_LATEST_START = 30.0  # a file in which every track starts later was cut from a longer stream
_LONGEST_KEPT = 130.0  # of a segment whose samples stay in memory

_Part = tuple[int, np.ndarray]  # [frames, channels], with their first frame


class BadTrack(Exception):
    """A file has no audio that can be decoded. The message follows the file's name."""


@contextmanager
def as_bad_track() -> Iterator[None]:
    """Turns any fault in opening or decoding a track into `BadTrack`."""
    try:
        yield
    except (av.FFmpegError, ValueError, OSError) as error:
        raise BadTrack("is damaged, or is not audio in a known format") from error


def _default_stream(container: Any) -> Any:
    streams = container.streams.audio
    if not streams:
        raise BadTrack("has no audio stream")
    stream = next((each for each in streams if each.disposition & av.stream.Disposition.default), streams[0])
    if not (stream.codec_context and stream.rate):
        raise BadTrack("has a codec that cannot be decoded. Convert it to FLAC, with sph2pipe if it is a SPHERE file")
    return stream


class Track:
    """A file's default audio track, or else its first, with silence before a late start and in its gaps.

    It is read forwards: no segment may start before the last one did. Closing it closes the file.
    """

    def __init__(self, file: BinaryIO) -> None:
        with ExitStack() as opened:
            opened.enter_context(file)
            file.seek(0)
            options = {"format_whitelist": _CONTAINERS}
            self._container: Any = opened.enter_context(av.open(file, "r", container_options=options, **ANY_TAGS))
            self._stream = _default_stream(self._container)
            decoded = self._container.decode(self._stream)
            head = list(islice(decoded, 1))
            self._opened = opened.pop_all()
        self.rate: int = self._stream.rate
        self.channels: int = self._stream.channels
        self.is_worth_keeping = False  # whether going on from here spares the next segment much decoding
        self._tick = float(self._stream.time_base or 1)
        self._format = self._container.format.name.partition(",")[0]
        self._longest_gap = _LONGEST_BROADCAST_GAP if self._format in _BROADCASTS else _LONGEST_GAP
        self._decoded = chain(head, decoded)
        self._origin = 0.0  # the timestamp of the clock's zero, in seconds
        if head:
            self.channels = head[0].layout.nb_channels
            first = (head[0].pts or 0) * self._tick
            self._origin = first - self._lead(first)
        self._first = 0  # of the block in which the last segment started
        self._recent: list[_Part] = []  # what has been decoded from there on
        self._reached = 0  # the frame after that
        self._rest: Iterator[_Part] | None = None

    def close(self) -> None:
        self._opened.close()

    def still_holds(self, seconds: float) -> bool:
        """Whether a segment that starts then can be read. Its mix of channels may start a block earlier."""
        first = round(seconds * self.rate)
        return first - first % block_frames(self.rate) >= self._first

    def frames(self) -> int:
        self.is_worth_keeping = False
        parts = chain(self._recent, self._rest or self._parts(0))
        return max((start + len(samples) for start, samples in parts), default=0)

    def read(self, first: int, end: int | None) -> np.ndarray:
        """[frames, channels]: from frame `first` to `end`, or to the track's end."""
        self._decode_until(first, end)
        length = max(min(self._reached, end or self._reached) - first, 0)
        whole = np.zeros((length, self.channels), np.float32)
        for start, samples in self._recent:
            wanted = samples[max(first - start, 0) :]
            room = whole[max(start - first, 0) :][: len(wanted)]
            room[:] = wanted[: len(room)]
        is_short = end is not None and length <= _LONGEST_KEPT * self.rate
        self.is_worth_keeping = is_short and self._reached > first + length and not self._seeks_exactly()
        return whole

    def _decode_until(self, first: int, end: int | None) -> None:
        """Decodes beyond `end`, and forgets what lies before the block of frame `first`."""
        self._first = first - first % block_frames(self.rate)
        self._rest = self._rest or self._parts(first)
        self._recent = [(start, samples) for start, samples in self._recent if start + len(samples) > self._first]
        while end is None or self._reached <= end:
            part = next(self._rest, None)
            if part is None:
                break
            self._reached = part[0] + len(part[1])
            if self._reached > self._first:
                self._recent.append(part)

    def _lead(self, first: float) -> float:
        """The seconds of silence before the first samples, which have this timestamp. A codec's delay makes none."""
        if self._container.start_time is None:
            return 0.0
        zero = self._container.start_time / 1e6
        if self._format in _COUNTING_FROM_ZERO and _LONGEST_CODEC_DELAY <= zero <= _LATEST_START:
            zero = 0.0
        lead = first - max(zero, 0.0)
        covers = av.stream.Disposition.attached_pic
        has_film = any(not each.disposition & covers for each in self._container.streams.video)
        shortest = JITTER if has_film else _LONGEST_CODEC_DELAY
        if shortest < lead <= self._longest_gap:
            return lead
        return 0.0

    def _parts(self, first: int) -> Iterator[_Part]:
        """Samples with their first frame, from no later than frame `first` on."""
        if first <= self.rate or not self._seeks_exactly():
            return placed(self._packets(self._decoded), self.rate, self._longest_gap, 0)
        seconds = self._origin + first / self.rate - 1  # a second's lead lets the decoder settle
        self._container.seek(int(seconds / self._tick), stream=self._stream)
        packets = self._packets(self._container.decode(self._stream))
        head = list(islice(packets, 1))
        start = (head[0].start or 0) if head else 0
        return placed(chain(head, packets), self.rate, self._longest_gap, start)

    def _seeks_exactly(self) -> bool:
        """Whether a timestamp tells a packet's place: only in MP4, and not after a jump that is too long to follow."""
        if self._format != "mov":
            return False
        stream = self._stream
        audio = stream.frames * stream.codec_context.frame_size / self.rate  # 0 if that is not known
        return not audio or (stream.duration or 0) * self._tick - audio <= self._longest_gap

    def _packets(self, decoded: Iterable[Any]) -> Iterator[Packet]:
        to_float = av.AudioResampler(format="fltp")
        for frame in decoded:
            start = None
            if frame.pts is not None:
                start = round((frame.pts * self._tick - self._origin) * self.rate)
            for converted in to_float.resample(frame):
                yield Packet(start, np.asarray(converted.to_ndarray(), np.float32).T)
                start = None
