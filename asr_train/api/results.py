"""The results that Python gets. Each is a plain dictionary or tuple that also shows well in a notebook."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from asr_train.core.terminal import Table, as_text
from asr_train.inference import subtitles
from asr_train.inference.transcript import Transcript
from asr_train.report.notebook import as_html, first_rows
from asr_train.search.hypothesis import Segment, Word
from asr_train.tools import alignment, audit, models
from asr_train.training import outcome
from asr_train.training.result import read_result


class Printed(dict[str, Any]):
    """What a command prints with `--json`. `print` and a notebook show what it prints without."""

    def __init__(self, values: Mapping[str, Any], shown: Iterable[str | Table | None] = ()) -> None:
        super().__init__(json.loads(json.dumps(values)))  # with lists for tuples, as a reader of the JSON gets it
        self._shown = list(shown)

    def __str__(self) -> str:
        return as_text(self._shown)

    def _repr_html_(self) -> str:
        return as_html(self._shown)


class Recognition(NamedTuple):
    """What a model has heard in one clip."""

    text: str
    language: str | None  # the one that was given or detected; None if the model knows of none
    segments: list[Segment] | None  # each with `start`, `end` and `text`; None if the model gives no times
    words: list[Word] | None  # each with `word`, `start`, `end` and `confidence`
    confidence: float
    nbest: list[tuple[str, float]]  # texts with their scores, best first
    seconds: float

    @classmethod
    def of(cls, transcript: Transcript, seconds: float) -> Self:
        segments = subtitles.segments_of(transcript.words, transcript.segments)
        details = (transcript.words, transcript.confidence, transcript.nbest, seconds)
        return cls(transcript.text, transcript.language, segments, *details)

    def subtitles(self, kind: str = "srt") -> str:
        """The text of a subtitle file, as srt or vtt."""
        subtitles.require_possible(kind, self.words is not None)
        return "".join(subtitles.subtitles(self.words or (), self.segments or (), kind, self.seconds))

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        facts = f"Language: {self.language or 'not known'}. Confidence: {self.confidence:.2f}."
        rows = [(f"{each.start:.2f}", f"{each.end:.2f}", each.text) for each in self.segments or ()]
        return as_html([self.text, facts, *first_rows(("Start", "End", "Text"), rows)])


class TrainingResult(NamedTuple):
    finished: bool  # false if the run was stopped, and can be resumed
    step: int  # the last one done, which is saved
    model: Path | None  # the run's final/, once it has finished

    def _repr_html_(self) -> str:
        if not self.model:
            return as_html([f"The run was stopped at step {self.step}. The same call resumes it."])
        parts: list[str | Table] = [f"Model: {self.model}"]
        result = read_result(self.model.parent)
        if "candidates" in result:
            parts += [outcome.heading(result), Table(outcome.table(result), 1)]
        if "verdict" in result:
            parts += [result["summary"], *result.get("kept", ()), result["advice"]]
        return as_html(parts)


class AlignmentResult(alignment.AlignmentResult):
    def _repr_html_(self) -> str:
        rows = [(each.id, each.start, each.end, each.text, each.heard) for each in self.left_out]
        return as_html([self.summary, *first_rows(("Left out of", "Start", "End", "Text", "Heard"), rows)])


class AuditResult(audit.AuditResult):
    def _repr_html_(self) -> str:
        return as_html([self.summary, *first_rows(("ID", "Score", "Text", "Heard"), self.ranked)])


class ExportResult(models.ExportResult):
    def _repr_html_(self) -> str:
        return as_html([self.summary])
