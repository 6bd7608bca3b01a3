"""The steps of a comparison: opens the sets, gets each system's transcripts, scores them, and checks requirements."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, some
from asr_train.core.terminal import Table
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus, keep_apart, transcribed_part, warn_of, without_audio
from asr_train.data.formats.hotwords import read_hotwords
from asr_train.data.formats.source import ReadOptions
from asr_train.data.naming import distinct_names
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.models.locating import forget_branches
from asr_train.report import comparison as comparison_page
from asr_train.scoring import conclusions
from asr_train.scoring.comparison import Entrant, compare_on_set
from asr_train.scoring.requirements import Requirement
from asr_train.scoring.results import Result
from asr_train.storage.outputs import Outputs
from asr_train.storage.shareable import distinct
from asr_train.text.normalise import NAMED, named_normaliser
from asr_train.tools.columns import groups_in_each, require_columns
from asr_train.tools.compare.cache import ClipKeys, Entry
from asr_train.tools.compare.decoding import LANGUAGE, OWN_CODE, transcripts_of
from asr_train.tools.compare.systems import Decoder, TranscriptFile, find_systems
from asr_train.tools.corpora import open_corpus, require_data, require_unread

logger = logging.getLogger(__name__)

_UNMEASURED = dict.fromkeys(("runtime", "device", "decoding", "audio_seconds_per_second", "memory_bytes", "size_bytes"))


@dataclass(frozen=True)
class Questions:
    """What a comparison is to tell, besides the error rates."""

    normaliser: str = "none"
    by: Sequence[str] = ()  # columns
    by_speaker: bool = False
    glossary: str | Sequence[str] | None = None  # a file, or its phrases
    require: Sequence[str] = ()
    page: str | None = None
    with_audio: bool = True  # on the page


class Comparison(NamedTuple):
    by_set: list[list[Result]]  # each set's results, in the order of the systems
    requirements: list[dict[str, Any]]

    @property
    def is_complete(self) -> bool:
        return all(result["complete"] for results in self.by_set for result in results)

    @property
    def has_passed(self) -> bool:
        return self.is_complete and all(each["met"] for each in self.requirements)

    def as_json(self) -> dict[str, Any]:
        return {
            "results": [result for results in self.by_set for result in results],
            "conclusions": {results[0]["data"]: conclusions.sentences(results) for results in self.by_set},
            "requirements": self.requirements,
            "complete": self.is_complete,
            "passed": self.has_passed,
        }

    def summary(self) -> list[str | Table | None]:
        return conclusions.summary(self.by_set, self.requirements)


class _Heard(NamedTuple):
    """What one system wrote for one corpus."""

    texts: Mapping[int, str]  # by row
    facts: dict[str, Any]
    language: str | None = None  # as `evaluate` would assume it


def compare(
    models: Sequence[str],
    data: Mapping[str, str],
    how: ModelChoice,
    reading: ReadOptions,
    decoding: DecodingOptions,
    questions: Questions,
    fresh: bool = False,
) -> Comparison:
    """`data` has each set's path by its name. `how` says for all models where they run. `fresh` decodes all again."""
    _require_names(models, data)
    normalise = named_normaliser(questions.normaliser)
    phrases = _phrases(questions.glossary)
    short_names = _short_names(data)
    aliases = {short: name for name, short in short_names.items()} | {name: name for name in data}
    requirements = [Requirement.parse(text, aliases, len(models), bool(phrases)) for text in questions.require]
    require_data(list(data.values()))
    outputs = Outputs(data.values(), [*models, *decoding.files])
    page = None if questions.page is None else outputs.file(questions.page, comparison_page.PAGE)
    corpora = [replace(open_corpus(path, replace(reading, use="test")), name=name) for name, path in data.items()]
    require_unread(outputs, corpora)
    keep_apart(corpora)
    # What is decoded does not depend on the normaliser, so that another one needs no decoding.
    transcribed = [transcribed_part(corpus) for corpus in corpora]
    scored = [transcribed_part(corpus, normalise) for corpus in transcribed]
    require_columns(questions.by, scored)
    forget_branches()
    systems = find_systems(models, how, decoding, corpora)
    heard = _transcribe(systems, transcribed, fresh)
    language = next((each[0].language for each in heard if each[0].language), decoding.settings.get("language"))
    normalise = normalise.assuming(language)

    all_groups = list(groups_in_each(questions.by, scored))
    by_set = []
    sets_on_page = []
    fields = ("corpus", "speaker") if questions.by_speaker else ("corpus",)
    for place, corpus in enumerate(scored):
        entrants = []
        for system, (texts, facts, _) in zip(systems, [each[place] for each in heard], strict=True):
            pairs = corpus.pairs(texts, normalise)
            as_written = corpus.pairs(texts, NAMED["none"].assuming(language))
            names = {"model": system.name, "data": corpus.name, "set": short_names[corpus.name]}
            entrants.append(Entrant(names | facts | {"audio_seconds": corpus.seconds}, pairs, as_written))
        groups = all_groups[place]
        results = compare_on_set(entrants, normalise, fields, groups, phrases)
        by_set.append(results)
        rows = corpus.scored_rows()
        seconds = (corpus.index.samples[list(rows)] / SAMPLE_RATE).tolist()
        audio = [utterance.audio for utterance in rows.values()]
        sets_on_page.append(comparison_page.ComparedSet(results, entrants, groups, audio, seconds))
    checked = [outcome for requirement in requirements for outcome in requirement.check(by_set)]
    if page:
        comparison_page.write(page, sets_on_page, checked, questions.with_audio)
        logger.info("Wrote %s", page.path)
    return Comparison(by_set, checked)


def _require_names(models: Sequence[str], data: Mapping[str, str]) -> None:
    if not models:
        raise UserError("There are no models to compare. Name the one to measure the others against first.")
    if not data:
        raise UserError("There are no data to compare on. Name a manifest or a folder.")
    if not all(models):
        raise UserError("The name of a model is empty. Is a shell variable not set?")


def _phrases(glossary: str | Sequence[str] | None) -> list[str]:
    if isinstance(glossary, str):
        return read_hotwords(glossary)
    return list(glossary or ())


def _short_names(data: Mapping[str, str]) -> dict[str, str]:
    """What the tables call each set. One that goes by its path gets that file's stem."""
    paths = [name for name, path in data.items() if name == path]
    stems = dict(zip(paths, distinct_names(paths), strict=True))
    return dict(zip(data, distinct([stems.get(name, name) for name in data]), strict=True))


def _transcribe(systems: Sequence[Decoder | TranscriptFile], corpora: list[Corpus], fresh: bool) -> list[list[_Heard]]:
    """Returns [systems, corpora]."""
    keys = []
    if any(isinstance(system, Decoder) for system in systems):
        keys = [ClipKeys.of(corpus) for corpus in corpora]
        for corpus in corpora:
            warn_of(corpus.name, without_audio(corpus), "not transcribed for ")
    heard = []
    for system in systems:
        if isinstance(system, TranscriptFile):
            heard.append([_from_a_file(system, corpus) for corpus in corpora])
            continue
        facts, found = transcripts_of(system, corpora, keys, fresh)
        facts["runtime"] = system.runtime
        facts["memory_bytes"] = max((entry.memory for entries in found for entry in entries.values()), default=None)
        heard.append([_from_the_cache(entries, facts, corpus) for entries, corpus in zip(found, corpora, strict=True)])
    return heard


def _from_a_file(file: TranscriptFile, corpus: Corpus) -> _Heard:
    texts = file.of(corpus)
    missing = [corpus.index[row].id for row in corpus.rows.tolist() if row not in texts]
    if missing:
        logger.warning("%s: %d of %s missing, and not scored: %s", file.name, len(missing), corpus.name, some(missing))
    return _Heard(texts, _UNMEASURED)


def _from_the_cache(entries: Mapping[int, Entry], facts: dict[str, Any], corpus: Corpus) -> _Heard:
    facts = _UNMEASURED | facts
    facts.pop(OWN_CODE, None)
    language = facts.pop(LANGUAGE, None)
    if entries:
        audio = sum(int(corpus.index.samples[row]) for row in entries) / SAMPLE_RATE
        facts["audio_seconds_per_second"] = round(audio / sum(entry.seconds for entry in entries.values()), 1)
    return _Heard({row: entry.text for row, entry in entries.items()}, facts, language)
