"""Places decoded audio at the times that its container gives, as far as those can be believed."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

# In seconds.
JITTER = 0.05  # by which timestamps may be off; many are rounded, or come from a recorder's wall clock
_LOOKAHEAD = 6.0  # a damaged timestamp moves a whole cluster of Matroska, which lasts up to 5 s
_LEAST_EVIDENCE = 0.1  # of audio that must follow a jump
_FREE_OVERLAP = 0.5
# For each second of audio so far, beyond the longest gap and the free overlap:
_MOST_SILENCE = 10
_MOST_OVERLAP = 0.01


class Packet(NamedTuple):
    start: int | None  # in frames, by its timestamp
    samples: np.ndarray  # [frames, channels]


def placed(packets: Iterable[Packet], rate: int, longest_gap: float, start: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields samples with their first frame, from `start` on. They never overlap, and silence lies between them.

    A jump of the timestamps that is soon undone is damage. One that would add too much silence, or drop too much
    audio, is a clock that was reset. Across either, the audio just goes on.
    """
    queue = _Queue(packets)
    position = start  # of the next packet, if it follows without a jump
    done = start
    reset = 0  # the sum of the jumps that were not followed
    audio = 0
    silence = 0
    overlap = 0
    for packet in queue:
        jump = 0 if packet.start is None else packet.start - reset - position
        if abs(jump) > JITTER * rate and _lasts(jump, packet, queue, rate):
            if 0 < jump <= min(longest_gap * rate, longest_gap * rate + _MOST_SILENCE * audio - silence):
                silence += jump
                position += jump
            elif 0 < -jump <= min(_FREE_OVERLAP * rate, _FREE_OVERLAP * rate + _MOST_OVERLAP * audio - overlap):
                overlap -= jump
                position += jump
            else:
                reset += jump
        covered = max(done - position, 0)
        if covered < len(packet.samples):
            yield position + covered, packet.samples[covered:]
        position += len(packet.samples)
        audio += len(packet.samples)
        done = max(done, position)


class _Queue:
    """An iterator of packets that can also look ahead."""

    def __init__(self, packets: Iterable[Packet]) -> None:
        self._rest = iter(packets)
        self._seen: deque[Packet] = deque()

    def __iter__(self) -> "_Queue":
        return self

    def __next__(self) -> Packet:
        if self._seen:
            return self._seen.popleft()
        return next(self._rest)

    def ahead(self) -> Iterator[Packet]:
        yield from self._seen
        for packet in self._rest:
            self._seen.append(packet)
            yield packet


def _lasts(jump: int, packet: Packet, queue: _Queue, rate: int) -> bool:
    """Whether the packets after this one keep to its jump."""
    assert packet.start is not None
    frames = len(packet.samples)
    for later in queue.ahead():
        if later.start is not None:
            remaining = later.start - (packet.start - jump + frames)
            if remaining * np.sign(jump) <= JITTER * rate:
                return False
        frames += len(later.samples)
        if frames > _LOOKAHEAD * rate:
            break
    return frames >= _LEAST_EVIDENCE * rate
