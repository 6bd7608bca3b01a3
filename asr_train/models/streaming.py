"""A stream session: what a model remembers of one live recording. A model opens one with `open_stream`."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from asr_train.core.batch import FILLER, Batch, Row
from asr_train.models.chunks import ChunkReader
from asr_train.models.heads.base import FrameSynchronous
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Hypothesis, SearchOptions

USUAL_CHUNK_MS = 320  # if no size is given or stored


class StreamSession(ABC):
    """Audio goes in, and a hypothesis with times comes out. Its memory must not grow with the recording.

    The caller feeds it, and then passes each `next_chunk` to `decode`, on the model's device and under its autocast.
    """

    frame_ms: int  # the unit of `frames` and of the emissions' times

    @abstractmethod
    def feed(self, samples: np.ndarray) -> None:
        """Takes any number of samples at 16 kHz."""

    @abstractmethod
    def finish(self) -> None:
        """Says that no more audio will come, so that the next chunks hold all that is left."""

    @abstractmethod
    def next_chunk(self) -> Batch | None:
        """The audio of the next step as a batch of one row, or None until enough has come."""

    @abstractmethod
    def decode(self, chunk: Batch) -> None:
        """Runs the model and the search on the next chunk."""

    @property
    @abstractmethod
    def frames(self) -> int:
        """How many frames have been decoded."""

    @abstractmethod
    def best(self) -> Hypothesis:
        """The likeliest tokens since the last commit, with their emissions."""

    @abstractmethod
    def commit(self) -> None:
        """Makes the best hypothesis final, and starts an empty one that follows it."""

    @abstractmethod
    def encode_clips(self, batch: Batch) -> Encoded:
        """The states that whole clips would get as streams, from one pass. It leaves the session as it is."""


class ChunkedSession(StreamSession):
    """The session of an encoder that reads chunks with a cache, under a frame-synchronous head."""

    def __init__(self, encoder: ChunkReader, head: FrameSynchronous, options: SearchOptions, chunk_ms: int) -> None:
        self.frame_ms = encoder.frame_ms
        self._encoder = encoder
        self._head = head
        self._beam = head.new_beam(options)
        self._chunk_frames = encoder.chunk_of(chunk_ms)
        self._chunk_samples = self._chunk_frames * encoder.frame_samples
        self._cache: Any = None
        self._unread = np.zeros(0, np.float32)
        self._samples = 0
        self._has_begun = False

    def feed(self, samples: np.ndarray) -> None:
        self._samples += len(samples)
        self._unread = np.concatenate([self._unread, samples])

    def finish(self) -> None:
        if self._samples:
            chunks = self._encoder.chunks_for(self._samples, self._chunk_frames)
            self.feed(np.zeros(chunks * self._chunk_samples + self._encoder.overlap - self._samples, np.float32))

    def next_chunk(self) -> Batch | None:
        needed = self._chunk_samples + self._encoder.overlap
        samples = self._unread
        if not self._has_begun:
            samples = np.concatenate([self._encoder.lead_in(samples), samples])
        if len(samples) < needed:
            return None
        self._unread = samples[self._chunk_samples :]
        self._has_begun = True
        return Batch.of([torch.from_numpy(samples[:needed])], [Row(FILLER.utterance, needed)])

    def decode(self, chunk: Batch) -> None:
        states, self._cache = self._encoder.read(chunk, self._cache)
        self._head.advance([self._beam], Encoded(states, torch.tensor([self._chunk_frames])))

    @property
    def frames(self) -> int:
        return self._beam.frames

    def best(self) -> Hypothesis:
        return self._beam.hypotheses()[0]

    def commit(self) -> None:
        self._beam.commit()

    def encode_clips(self, batch: Batch) -> Encoded:
        return self._encoder.as_streams(batch, self._chunk_frames)
