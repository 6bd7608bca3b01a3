"""Opens, checks, lists and packs corpora. Only a check against a model imports torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from asr_train.core.errors import UserError, counted, duration, some
from asr_train.core.utterance import Problem, Reason
from asr_train.data.corpus import (
    Corpus,
    by_reason,
    untranscribed,
    warn_of,
    whole_corpus,
)
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.cache import open_index
from asr_train.data.index.inspection import histogram, listen
from asr_train.data.index.table import Index
from asr_train.data.overlap import shared_between
from asr_train.data.packing import manifest_lines, pack_corpus
from asr_train.data.targets import TextEncoder, target_problems
from asr_train.storage.files import cache_folder
from asr_train.storage.outputs import Outputs
from asr_train.storage.paths import data_files

_SHOWN_PER_REASON = 20
_LONGEST_BAR = 40

RowProblems = list[tuple[int, Problem]]  # each with its row of the index


def open_corpus(path: str, reading: ReadOptions, rebuild: bool = False) -> Corpus:
    return whole_corpus(path, open_index(path, reading, cache_folder(), rebuild))


def open_transcribed(path: str, reading: ReadOptions, outputs: Outputs) -> Corpus:
    """Opens the utterances that have a transcript, and warns of the others."""
    corpus = open_corpus(path, reading)
    require_unread(outputs, [corpus])
    missing = untranscribed(corpus.index)
    if missing.all():
        raise UserError(f"{corpus.name} has no transcripts. Put each beside its recording, as talk.txt for talk.wav.")
    problems = [problem for _, problem in corpus.index.problems() if problem.reason is Reason.NO_TRANSCRIPT]
    warn_of(corpus.name, problems, "passed over for ")
    return replace(corpus, chosen=~missing)


def require_data(paths: Sequence[str]) -> None:
    """Refuses a path that names no data, so that this does not show only after minutes of decoding."""
    for path in paths:
        data_files(path)


def require_unread(outputs: Outputs, corpora: Sequence[Corpus]) -> None:
    outputs.require_unread(file for corpus in corpora for file in corpus.index.meta["files"])


@dataclass(frozen=True)
class CheckedSet:
    """What `check` found in one corpus."""

    name: str
    utterances: int  # the usable ones, of which the seconds, speakers and durations tell too
    unusable: int
    seconds: float
    speakers: int
    durations: dict[str, int]
    problems: list[Problem]

    def summary(self) -> dict[str, Any]:
        return {
            "set": self.name,
            "utterances": self.utterances,
            "unusable": self.unusable,
            "seconds": self.seconds,
            "speakers": self.speakers,
            "durations": self.durations,
        }

    def describe(self) -> str:
        speakers = f"{self.speakers} speakers" if self.speakers else "speakers not given"
        counts = f"{counted(self.utterances, 'usable utterance')}, {self.unusable} unusable"
        lines = [self.name, f"  {counts}, {duration(self.seconds)}, {speakers}"]
        tallest = max(self.durations.values(), default=1)
        for label, count in self.durations.items():
            bar = "#" * math.ceil(_LONGEST_BAR * count / tallest)
            lines.append(f"  {label:>12} {count:>8} {bar}".rstrip())
        groups = by_reason(self.problems)
        for reason in sorted(groups, key=lambda reason: not groups[reason][0].unusable):
            lines += _problem_lines(reason, groups[reason])
        if not self.problems:
            lines.append("  No problems found.")
        return "\n".join(lines)


class CheckResult(NamedTuple):
    sets: list[CheckedSet]

    @property
    def has_unusable(self) -> bool:
        return any(problem.unusable for checked in self.sets for problem in checked.problems)

    def as_json(self) -> dict[str, Any]:
        problems = []
        for checked in self.sets:
            problems += [each.as_row() | {"unusable": each.unusable, "set": checked.name} for each in checked.problems]
        return {
            "utterances": sum(checked.utterances for checked in self.sets),
            "seconds": sum(checked.seconds for checked in self.sets),
            "sets": [checked.summary() for checked in self.sets],
            "problems": problems,
        }

    def describe(self) -> str:
        return "\n\n".join(checked.describe() for checked in self.sets)


def check(
    data: Sequence[str],
    reading: ReadOptions,
    quick: bool = False,
    model: str | None = None,
    trust_code: bool = False,
    weights_from: Sequence[str] = (),
) -> CheckResult:
    """Finds the flaws in each corpus, and what the corpora share. A `quick` check decodes no audio."""
    finders: list[Callable[[Index], RowProblems]] = []
    if quick:
        reading = replace(reading, durations="auto")
    else:
        finders.append(lambda index: list(listen(index)))
    if model:
        finders.append(_target_finder(model, trust_code, weights_from))
    corpora = [open_corpus(path, reading, rebuild=True) for path in dict.fromkeys(data)]
    sets = {corpus.name: _check_corpus(corpus, finders) for corpus in corpora}
    for first, second in combinations(corpora, 2):
        sets[second.name].problems.extend(shared_between(first, second))
    return CheckResult(list(sets.values()))


def _target_finder(name: str, trust_code: bool, weights_from: Sequence[str]) -> Callable[[Index], RowProblems]:
    """Returns a function that finds the transcripts on which this model cannot be trained."""
    from asr_train.checkpoint.layout import find_model  # these need torch
    from asr_train.inference.aligning import rows_to_cut, times_words
    from asr_train.inference.translations import heard_translation
    from asr_train.models.store.loading import open_model

    model, metadata = open_model(find_model(name), trust_code, moved=weights_from)
    text_encoder = TextEncoder.of(metadata.text, model)

    def find(index: Index) -> RowProblems:
        cut = set(rows_to_cut(index, text_encoder, model)) if times_words(model) else set()
        problems = target_problems(index, text_encoder, model)
        found = [(row, each) for row, each in problems if not (row in cut and each.reason is Reason.DOES_NOT_FIT)]
        translation = heard_translation(whole_corpus(name, index), model)
        if translation:
            problem = Problem("", Reason.TRANSLATION, translation.describe(), unusable=translation.is_certain)
            found += [(row, problem._replace(id=each.id)) for row, each in enumerate(index) if each.text]
        return found

    return find


def _check_corpus(corpus: Corpus, finders: Sequence[Callable[[Index], RowProblems]]) -> CheckedSet:
    index = corpus.index
    found = list(index.problems())
    for find in finders:
        found += find(index)
    usable = without_rows(corpus, [row for row, problem in found if problem.unusable])
    speakers = np.unique(index.columns["speaker"][usable.chosen])  # 0 stands for none
    return CheckedSet(
        name=corpus.name,
        utterances=len(usable),
        unusable=len(index) - len(usable),
        seconds=usable.seconds,
        speakers=int(np.count_nonzero(speakers)),
        durations=histogram(index.samples[usable.chosen]),
        problems=[problem for _, problem in sorted(found)],
    )


def _problem_lines(reason: str, problems: list[Problem]) -> list[str]:
    level = "Unusable" if problems[0].unusable else "Warning"
    lines = [f"  {level}: {reason} ({len(problems)})"]
    lines += [f"    {each.id}  {each.detail}".rstrip() for each in problems[:_SHOWN_PER_REASON]]
    if len(problems) > _SHOWN_PER_REASON:
        lines.append(f"    and {len(problems) - _SHOWN_PER_REASON} more, which --json names")
    return lines


def list_utterances(data: str, reading: ReadOptions) -> Iterator[str]:
    """Yields the utterances as the lines of a manifest, and then warns of their problems."""
    corpus = open_corpus(data, replace(reading, durations="auto"))
    yield from manifest_lines(corpus)
    warn_of(corpus.name, [problem for _, problem in corpus.index.problems()], "listed despite ")


class PackResult(NamedTuple):
    utterances: int
    seconds: float
    shards: int


def pack(data: str, out: str, reading: ReadOptions, shard_size: int = 1000, skip_unusable: bool = False) -> PackResult:
    """Writes a corpus as indexed tar shards in a new folder."""
    folder = Outputs([data]).folder(out)
    corpus = open_corpus(data, reading)
    unusable = {}
    for row, problem in corpus.index.problems():
        if problem.unusable and problem.reason is not Reason.NO_TRANSCRIPT:
            unusable[row] = problem
    if unusable and (not skip_unusable or len(unusable) == len(corpus)):
        named = some([f"{problem.id} ({problem.reason})" for problem in unusable.values()])
        raise UserError(f"{len(unusable)} utterances are unusable: {named}. Mend them, or pass --skip-unusable.")
    warn_of(corpus.name, unusable.values(), "left out for ")
    corpus = without_rows(corpus, list(unusable))
    shards = pack_corpus(corpus, folder, shard_size)
    return PackResult(len(corpus), corpus.seconds, shards)


def without_rows(corpus: Corpus, rows: list[int]) -> Corpus:
    chosen = corpus.chosen.copy()
    chosen[rows] = False
    return replace(corpus, chosen=chosen)
