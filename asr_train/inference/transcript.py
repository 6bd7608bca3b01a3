"""What decoding finds for one utterance."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from asr_train.inference.subtitles import Turn, segments_of, subtitles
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
    turns: list[Turn] | None = None  # only if channels were transcribed apart
    delays: Sequence[float] = ()  # only of an `AgreeingStream`: from each word's end until it was settled

    @property
    def text(self) -> str:
        return self.nbest[0][0]

    @property
    def text_with_speakers(self) -> str:
        """The text, with [N] wherever channel N takes the word."""
        if self.turns is None:
            return self.text
        pieces = []
        for speaker, turns in groupby(self.turns, lambda turn: turn.speaker):
            pieces.append(f"[{speaker}] {join(turn.segment.text for turn in turns)}")
        return " ".join(pieces)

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
        for place, turn in enumerate(self.turns or ()):
            entry["segments"][place]["speaker"] = turn.speaker
        return entry

    def subtitles(self, kind: str, seconds: float) -> Iterator[str]:
        return subtitles(self.words or (), self.segments or (), kind, seconds, self.turns)


def in_a_row(parts: Sequence[tuple[float, Transcript]], with_words: bool, with_segments: bool) -> Transcript:
    """Joins the transcripts of a long clip's parts, each with its start. The least sure part gives the confidence."""
    text = join(part.text for _, part in parts)
    score = sum(part.nbest[0][1] for _, part in parts)
    confidence = min((part.confidence for _, part in parts), default=1.0)
    words = None
    if with_words:
        words = [word for start, part in parts for word in shifted(part.words or (), start)]
    segments = None
    if with_segments:
        segments = [segment for start, part in parts for segment in shifted(part.segments or (), start)]
    nbest = parts[0][1].nbest if len(parts) == 1 else [(text, score)]
    delays = [delay for _, part in parts for delay in part.delays]
    return Transcript(nbest, words, confidence, segments, delays=delays or ())


def shifted(spans: Iterable[Timed], seconds: float) -> list[Timed]:
    return [span._replace(start=round(span.start + seconds, 3), end=round(span.end + seconds, 3)) for span in spans]
