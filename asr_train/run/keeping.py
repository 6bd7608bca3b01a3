"""Adds data.keep to a run's data. The starting model supplies the languages and transcripts that its rows lack."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from asr_train.checkpoint.start import StartingPoint
from asr_train.core.errors import UserError, counted
from asr_train.core.utterance import Problem, Reason, Utterance
from asr_train.data.corpus import Corpus, untranscribed
from asr_train.data.index.derived import IndexWithTexts
from asr_train.data.index.table import Index
from asr_train.data.index.wordless import is_wordless
from asr_train.models.contract import Recogniser
from asr_train.run.data import RunData
from asr_train.run.label_files import fetch_labels, write_labels
from asr_train.run.languages import detect_languages
from asr_train.run.starting_model import StartingModel
from asr_train.storage.files import JsonRow, read_rows
from asr_train.storage.run_files import LABELS

logger = logging.getLogger(__name__)

_FINGERPRINT_KEY = "kept"


def with_kept_speech(data: RunData, start: StartingModel) -> RunData:
    """The data with data.keep's parts after the other training and validation sets. A resumed run opens no model."""
    if not data.kept:
        return data
    if not start.run.resumed_from and start.model is None:
        raise UserError(
            "data.keep needs a starting model that can transcribe as it is: a pretrained recogniser or init_from.path, "
            "with its own tokenizer and head. Otherwise list that speech in data.train."
        )
    labels = _Labels(start)
    train = list(data.train)
    valid = list(data.valid)
    for place, (replayed, scored) in enumerate(data.kept):
        index = labels.complete(replace(replayed, chosen=replayed.chosen | scored.chosen), f"keep-{place}")
        train.append(_with_index(replayed, index))
        scored = _with_index(scored, index)
        scored = replace(scored, chosen=scored.chosen & ~untranscribed(index))
        if scored:
            valid.append(scored)
    fingerprint = data.fingerprint | {_FINGERPRINT_KEY: labels.checksums}
    return replace(data, train=train, valid=valid, kept=[], fingerprint=fingerprint)


def _with_index(corpus: Corpus, index: Index) -> Corpus:
    was_labelled = untranscribed(corpus.index) & ~untranscribed(index)
    return replace(corpus, index=index, is_model_labelled=bool(was_labelled[corpus.chosen].any()))


class _Labels:
    """Has a new run's start make the labels and stores them, or reads those of a resumed run."""

    def __init__(self, start: StartingModel) -> None:
        self.start = start
        self.run = start.run
        self.checksums: dict[str, str] = {}

    def complete(self, corpus: Corpus, name: str) -> Index:
        """The corpus's index, with a language and a transcript for the chosen rows."""
        index = corpus.index
        languages = self._stored(f"{name}.languages.jsonl", partial(self._detect, corpus))
        if languages:
            codes = np.zeros(len(index), "S3")
            codes[list(languages)] = [each["language"] for each in languages.values()]
            index.assume_languages(codes)
        file = f"{name}.transcripts.jsonl"
        transcripts = self._stored(file, partial(self._transcribe, corpus))
        if not transcripts:
            return index
        return _IndexWithTranscripts(
            index, {row: each["text"] for row, each in transcripts.items()}, self.checksums[file]
        )

    def _stored(self, name: str, make: Callable[[], list[JsonRow]]) -> dict[int, JsonRow]:
        run = self.run
        if run.resumed_from:
            recorded = run.fingerprint.get(_FINGERPRINT_KEY, {})
            if name not in recorded:
                raise UserError("This run began without data.keep. Leave that out, or choose another output_dir.")
            self.checksums[name] = recorded[name]
            run.ranks.on_main(partial(fetch_labels, run, name, recorded[name]))
        else:
            self.checksums[name] = run.ranks.on_main(partial(write_labels, run, name, make()))
        return {each["row"]: each for each in read_rows(run.folder / LABELS / name)}

    def _detect(self, corpus: Corpus) -> list[JsonRow]:
        """The languages of the rows that name none. They are not taken to be in the language of the fine-tune."""
        rule = self.start.model and self.start.model.languages
        if not (rule and rule.detects and None in corpus.index.meta["languages"]):
            return []
        codes = detect_languages(corpus, StartingPoint(self._open_start, None, {}), self.run)
        if codes is None:
            return []
        logger.info(
            "%s: the starting model hears %s.", corpus.name, b", ".join(np.unique(codes[codes != b""])).decode()
        )
        return [{"row": row, "language": codes[row].decode()} for row in np.flatnonzero(codes != b"").tolist()]

    def _open_start(self) -> Recogniser:
        model = self.start.open()
        assert model
        return model

    def _transcribe(self, corpus: Corpus) -> list[JsonRow]:
        """The transcripts of the rows that have none, on rank 0. A row for which it writes no word stays without."""
        wanted = replace(corpus, chosen=corpus.chosen & untranscribed(corpus.index) & (corpus.index.samples > 0))
        if not wanted:
            return []
        logger.info("%s: the starting model transcribes %s.", corpus.name, counted(len(wanted), "utterance"))
        texts = self.start.transcripts(wanted, wanted)
        rows = [row for row in sorted(texts) if not is_wordless(texts[row])]
        return [{"row": row, "id": corpus.index[row].id, "text": texts[row], "model_labelled": True} for row in rows]


class _IndexWithTranscripts(IndexWithTexts):
    """The same rows, of which some that had no transcript have a model's."""

    def __init__(self, source: Index, transcripts: dict[int, str], key: str) -> None:
        super().__init__(source, (transcripts.get(row, each.text) for row, each in enumerate(source)), key)
        self._is_labelled = np.zeros(len(source), bool)
        self._is_labelled[list(transcripts)] = True
        self.columns["untranscribed"] = source.columns["untranscribed"] & ~self._is_labelled
        self.columns["kind"] = np.where(self._is_labelled, ~source.columns["kind"], source.columns["kind"])

    def _row(self, row: int) -> Utterance:
        return self._marked(row, super()._row(row))

    def __iter__(self) -> Iterator[Utterance]:
        return (self._marked(row, utterance) for row, utterance in enumerate(super().__iter__()))

    def _marked(self, row: int, utterance: Utterance) -> Utterance:
        if self._is_labelled[row]:
            return utterance._replace(model_labelled=True)
        return utterance

    def problems(self) -> Iterator[tuple[int, Problem]]:
        for row, problem in super().problems():
            if not (self._is_labelled[row] and problem.reason is Reason.NO_TRANSCRIPT):
                yield row, problem
