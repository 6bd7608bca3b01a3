"""What decoding finds for one utterance."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from asr_train.inference.subtitles import segments_of
from asr_train.search.hypothesis import Segment, Word
from asr_train.search.spellings import Speller
from asr_train.storage.files import finite
from asr_train.text.scripts import join

Timed = TypeVar("Timed", Word, Segment)


class Transcript(NamedTuple):
    nbest: list[tuple[str, float]]  # texts with their scores, best first; never empty
    words: list[Word] | None = None
    confidence: float = 0.0  # of the best text: its probability for each token, as a geometric mean
    segments: list[Segment] | None = None  # only if the model wrote them itself
    has_failed: bool = False  # it loops, so the audio should be decoded again in another way
    language: str | None = None  # as given or detected; of most of it, if that changes

    @property
    def text(self) -> str:
        return self.nbest[0][0]

    def spelt_by(self, speller: Speller) -> "Transcript":
        """The transcript with a glossary's terms in the place of the phrases that sound like them."""
        if not speller.terms:
            return self
        nbest = [(speller.text(text), score) for text, score in self.nbest]
        words = self.words and speller.words(self.words)
        segments = self.segments and [each._replace(text=speller.text(each.text)) for each in self.segments]
        return self._replace(nbest=nbest, words=words, segments=segments)

    def as_json(self, nbest: int | None = None) -> dict[str, Any]:
        """The fields that `transcribe --json` prints after the ID, with up to `nbest` alternatives."""
        ranked = [finite({"text": text, "score": score}) for text, score in self.nbest]
        entry = ranked[0] | finite({"confidence": self.confidence})
        entry["language"] = self.language
        if nbest:
            entry["nbest"] = ranked[:nbest]
        if self.words is not None:
            entry["words"] = [finite(word.as_json()) for word in self.words]
        segments = segments_of(self.words, self.segments)
        if segments is not None:
            entry["segments"] = [segment._asdict() for segment in segments]
        return entry


def in_a_row(parts: Sequence[tuple[float, Transcript]], with_words: bool, with_segments: bool) -> Transcript:
    """Joins the transcripts of a long clip's parts, each with its start. The least sure part gives the confidence."""
    text = join(part.text for _, part in parts)
    score = sum(part.nbest[0][1] for _, part in parts)
    confidence = min((part.confidence for _, part in parts), default=1.0)
    words = None
    if with_words:
        words = [word for start, part in parts for word in _shifted(part.words or (), start)]
    segments = None
    if with_segments:
        segments = [segment for start, part in parts for segment in _shifted(part.segments or (), start)]
    if len(parts) == 1:
        return Transcript(parts[0][1].nbest, words, confidence, segments)
    return Transcript([(text, score)], words, confidence, segments)


def _shifted(spans: Iterable[Timed], seconds: float) -> list[Timed]:
    return [span._replace(start=round(span.start + seconds, 3), end=round(span.end + seconds, 3)) for span in spans]
