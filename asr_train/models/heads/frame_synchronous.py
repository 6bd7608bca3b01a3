"""What CTC and the transducer share: a search that reads one frame after another, and so can follow a stream."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models.heads.base import Head, Search
from asr_train.models.outputs import Encoded
from asr_train.search.beam import Beam
from asr_train.search.hotwords import Hotwords, hotwords_of
from asr_train.search.hypothesis import BeamSettings, Hypothesis
from asr_train.search.word_times import Clock
from asr_train.text.tokenizers import Tokenizer


class FrameSynchronous(Head):
    times_words = True
    frame_seconds: float | None = None  # only needed if the frames go on after the clip has ended

    @abstractmethod
    def new_beam(self, size: int | None, hotwords: Hotwords | None = None) -> Beam:
        """For one row. Without a size, the search is greedy."""

    @abstractmethod
    def advance(self, beams: Sequence[Any], encoded: Encoded) -> None:
        """Lets each row's beam read that row's frames, after those that it has read before."""

    def greedy(self, encoded: Encoded, batch: Batch) -> list[list[Hypothesis]]:
        return self.search(partial(self.new_beam, None), encoded, batch)

    def beam_search(self, settings: BeamSettings, tokenizer: Tokenizer) -> Search:
        if settings.lm:
            raise UserError("A pretrained transducer cannot search with a language model. Leave that out.")
        return partial(self.search, partial(self.new_beam, settings.beam, hotwords_of(settings, tokenizer)))

    def clocks(self, encoded: Encoded, batch: Batch) -> list[Clock]:
        clips = zip((row.samples / SAMPLE_RATE for row in batch.rows), encoded.lengths.tolist(), strict=True)
        return [Clock(self.frame_seconds or seconds / max(frames, 1), seconds) for seconds, frames in clips]

    def search(self, new_beam: Callable[[], Beam], encoded: Encoded, batch: Batch) -> list[list[Hypothesis]]:
        beams = [new_beam() for _ in batch.rows]
        self.advance(beams, encoded)
        return [beam.hypotheses() for beam in beams]
