"""What decoding finds for one utterance."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from asr_train.search.hypothesis import Segment, Word
from asr_train.text.scripts import join

Timed = TypeVar("Timed", Word, Segment)


class Transcript(NamedTuple):
    nbest: list[tuple[str, float]]  # texts with their scores, best first; never empty
    words: list[Word] | None = None
    confidence: float = 0.0  # of the best text: its probability for each token, as a geometric mean
    segments: list[Segment] | None = None  # only if the model wrote them itself
    has_failed: bool = False  # it loops, so the audio should be decoded again in another way

    @property
    def text(self) -> str:
        return self.nbest[0][0]


def in_a_row(parts: Sequence[tuple[float, Transcript]], with_words: bool, with_segments: bool) -> Transcript:
    """Joins the transcripts of a long clip's parts, each with its start. The least sure part gives the confidence."""
    whole = join(part.text for _, part in parts), sum(part.nbest[0][1] for _, part in parts)
    words = [word for start, part in parts for word in later(part.words or (), start)]
    segments = [segment for start, part in parts for segment in later(part.segments or (), start)]
    confidence = min((part.confidence for _, part in parts), default=1.0)
    return Transcript([whole], words if with_words else None, confidence, segments if with_segments else None)


def later(spans: Iterable[Timed], seconds: float) -> list[Timed]:
    return [each._replace(start=round(each.start + seconds, 3), end=round(each.end + seconds, 3)) for each in spans]
