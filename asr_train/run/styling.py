"""Writes the labels of a fine-tune in its starting model's style, so that the model does not unlearn that style."""

import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from asr_train.config.schema import RunConfig
from asr_train.core.terminal import quoted
from asr_train.core.utterance import Utterance
from asr_train.data.corpus import Corpus, scorable
from asr_train.data.index.derived import IndexWithTexts
from asr_train.objectives.builder import RunContext
from asr_train.objectives.config import PolicyConfig
from asr_train.run.label_files import fetch_labels, write_labels
from asr_train.run.starting_model import StartingModel, with_labels
from asr_train.storage.files import JsonRow, read_rows
from asr_train.storage.run_files import LABELS
from asr_train.text.style import Restyler, Style

logger = logging.getLogger(__name__)

_FINGERPRINT_KEY = "restyled"
_SAMPLE_ROWS = 5000  # whose labels show a corpus's style


class Restyled(NamedTuple):
    train: list[Corpus]
    valid: list[Corpus]  # for their loss. Error rates are of the labels as they were given.
    checksums: dict[str, str]  # of the files of restyled labels, by name

    @property
    def fingerprint(self) -> dict[str, dict[str, str]]:
        if self.checksums:
            return {_FINGERPRINT_KEY: self.checksums}
        return {}


def restyle(train: list[Corpus], valid: list[Corpus], start: StartingModel, config: RunConfig) -> Restyled:
    """Restyles a new run's labels, and stores them in its folder."""
    has_pairs = isinstance(config.objective, PolicyConfig)  # which are compared with the labels as they are
    if has_pairs or not config.text.follows_the_model:
        return Restyled(train, valid, {})
    run = start.run
    checksums = {}
    restylers = {}  # by the corpus's name
    for place, corpus in enumerate(train):
        planned = _plan(corpus, start)
        if planned:
            restyler, transcripts = planned
            restylers[corpus.name] = restyler
            name = f"train-{place}"
            checksums[name] = run.ranks.on_main(partial(_store, corpus, restyler, transcripts, run, name))
            run.ranks.on_main(partial(_say_what_was_done, corpus, restyler, _file(run.folder, name)))
    if not restylers:
        return Restyled(train, valid, {})
    for place, corpus in enumerate(valid):
        like = _written_like(corpus, train)
        if like in restylers:
            name = f"valid-{place}"
            # Their loss needs only the model's habits, and transcribing them would cost a validation's time.
            checksums[name] = run.ranks.on_main(partial(_store, corpus, restylers[like], {}, run, name))
    return _applied(train, valid, checksums, run.folder)


def _written_like(valid: Corpus, train: list[Corpus]) -> str | None:
    """The name of the training corpus that a validation set is a part of, or else of the first that has its style."""
    for corpus in train:
        if corpus.index.folder == valid.index.folder:
            return corpus.name
    style = _label_style(valid)
    return next((corpus.name for corpus in train if _label_style(corpus) == style), None)


def restyled_as_before(train: list[Corpus], valid: list[Corpus], run: RunContext) -> Restyled:
    """Gives a resumed run the labels that it began with. It needs no model for that."""
    checksums = run.fingerprint.get(_FINGERPRINT_KEY, {})
    for name, expected in checksums.items():
        run.ranks.on_main(partial(fetch_labels, run, _file_name(name), expected))
    return _applied(train, valid, checksums, run.folder)


def _plan(corpus: Corpus, start: StartingModel) -> tuple[Restyler, dict[int, str]] | None:
    """The restyler of a corpus, and the transcripts that it goes by, which only rank 0 gets. None if none is needed."""
    labelled = scorable(corpus)
    style = _label_style(labelled)
    if not labelled or (style.is_punctuated and not style.has_one_case) or start.model is None:
        return None
    logger.info("The labels of %s lack case or punctuation, which the starting model may supply.", corpus.name)
    sample = start.sample(labelled)
    model_style = Style.of(each.transcript for each in sample.clips)
    if not sample.is_understood:  # its punctuation is then that of other sentences
        restyler = Restyler.between(style, model_style._replace(is_punctuated=False))
        if restyler and style.case == "upper":
            return restyler, {}
        return None
    restyler = Restyler.between(style, model_style)
    if restyler is None:
        return None
    if not restyler.needs_transcripts:
        return restyler, {}
    transcripts = start.transcripts(labelled, labelled)
    habits = ((each.transcript, each.language) for each in with_labels(corpus, transcripts, start.run))
    return restyler.taught_by(habits), transcripts


def _label_style(corpus: Corpus) -> Style:
    rows = corpus.rows
    spread = rows[:: max(len(rows) // _SAMPLE_ROWS, 1)]
    return Style.of(corpus.index[row].text or "" for row in spread.tolist())


def _file_name(name: str) -> str:
    return f"{name}.restyled.jsonl"


def _file(folder: Path, name: str) -> Path:
    return folder / LABELS / _file_name(name)


def _store(corpus: Corpus, restyler: Restyler, transcripts: dict[int, str], run: RunContext, name: str) -> str:
    """Writes each label that changes beside the given one, and returns the file's checksum."""

    def changes() -> Iterator[JsonRow]:
        for row, utterance in enumerate(corpus.index):
            if not (corpus.chosen[row] and utterance.text):
                continue
            text = restyler(utterance.text, transcripts.get(row, ""), utterance.language or run.language)
            if text != utterance.text:
                yield {"row": row, "id": utterance.id, "given": utterance.text, "text": text}

    return write_labels(run, _file_name(name), changes())


def _say_what_was_done(corpus: Corpus, restyler: Restyler, file: Path) -> None:
    supplied = []
    if restyler.case:
        supplied.append("case")
    if restyler.adds_punctuation:
        supplied.append("punctuation")
    with file.open(encoding="utf-8") as lines:
        first = lines.readline()
    if first:
        example = json.loads(first)
        logger.info(
            "The labels of %s get the starting model's %s, so %s becomes %s. Their words stay. text.style=given "
            "trains on them as they are.",
            corpus.name,
            " and ".join(supplied),
            quoted(example["given"]),
            quoted(example["text"]),
        )


def _applied(train: list[Corpus], valid: list[Corpus], checksums: dict[str, str], folder: Path) -> Restyled:
    def applied(corpus: Corpus, name: str) -> Corpus:
        if name not in checksums:
            return corpus
        texts = _texts(iter(corpus.index), _file(folder, name))
        return replace(corpus, index=IndexWithTexts(corpus.index, texts, checksums[name]))

    train = [applied(corpus, f"train-{place}") for place, corpus in enumerate(train)]
    valid = [applied(corpus, f"valid-{place}") for place, corpus in enumerate(valid)]
    return Restyled(train, valid, checksums)


def _texts(utterances: Iterator[Utterance], file: Path) -> Iterator[str | None]:
    changed = {each["row"]: each["text"] for each in read_rows(file)}
    for row, utterance in enumerate(utterances):
        yield changed.get(row, utterance.text)
