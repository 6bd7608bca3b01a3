"""What a run finds out about the languages of its training data, before its first step.

`model.language` is the language of the rows that name none, and becomes the model's own. If it is unset, the starting
model detects those rows' languages, and a language that all of the data are in becomes the model's own.
"""

import logging
import zipfile
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from asr_train.checkpoint.start import StartingPoint
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import Utterance
from asr_train.data.corpus import Corpus, without_kept
from asr_train.data.index.content import HOW_TO_KEEP
from asr_train.data.loading.evaluation import Batching, corpus_batches
from asr_train.engine.frozen import whole_copy
from asr_train.engine.row_pass import RowPass
from asr_train.inference.languages import evenly_spaced, scores_of
from asr_train.inference.translations import find_translation
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.detection import Scores, bonus_from, likeliest, preference_for
from asr_train.models.language import AUTO, LanguageRule
from asr_train.models.script_rule import ANY_LANGUAGE, require_real_language
from asr_train.objectives.builder import RunContext
from asr_train.storage.files import JsonRow, cache_folder
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import new_file
from asr_train.text.languages import LATIN, language_code, scripts_of_language, scripts_of_text

logger = logging.getLogger(__name__)

_ROWS_READ = 20_000  # of each corpus, for their languages and scripts
_CLIPS_TO_CHECK = 20  # whether the starting model detects a language
_CLIPS_TO_FIND = 32  # the languages of a corpus
_SCORES_KEPT = 10  # for each clip
_UNLIKELY = -30.0
_SURE = np.log(0.7)
_DETECTED_ALONE = 0.4  # the least share of a language's clips in which it must be detected,
_DETECTED_IF_PREFERRED = 0.7  # and the same with the preference for it

_Rows = dict[str | None, list[int]]  # of one corpus, by language


def find_languages(train: list[Corpus], model: Recogniser, start: StartingPoint, run: RunContext) -> None:
    """Completes the language state of a new run's model, and gives the rows without a language the detected one."""
    named = vars(model.config).get("language")
    rule = model.languages
    if rule is None and named not in (None, AUTO) and not model.stored_state().get("adapter"):
        require_real_language(named)
    if rule and named == AUTO:
        rule.require(AUTO)
    listener = _Listener(start, run)
    if rule and rule.detects:
        for corpus in without_kept(train):
            _require_transcripts(corpus, model, listener)
        _find_stand_ins(train, model, listener)
        run.ranks.on_main(partial(_forget_labels, run.folder))
        if rule.must_detect(None):
            for number, corpus in enumerate(without_kept(train)):
                _label(corpus, listener, run, number, stored=None)
    if rule and named in (None, AUTO):
        _find_own_language(without_kept(train), model, rule)
    if rule and rule.detects and rule.known(model.default_language or model.language_state.language):
        _find_whether_prior(train, model, rule, listener)
    if rule is None:
        model.set_language_state(replace(model.language_state, scripts=_scripts(train, model.default_language)))


def restore_languages(train: list[Corpus], model: Recogniser, start: StartingPoint, run: RunContext) -> None:
    """Gives a resumed run's rows the languages that were detected when it began."""
    if not (model.languages and model.languages.detects and run.resumed_from):
        return
    if run.resumed_from.resolve() != run.folder.resolve():
        run.ranks.on_main(partial(_forget_labels, run.folder))
    listener = _Listener(start, run)
    for number, corpus in enumerate(without_kept(train)):
        stored = run.ranks.on_main(partial(_read_labels, _labels_file(run.resumed_from, number), len(corpus.index)))
        if stored is not None or not model.default_language:
            _label(corpus, listener, run, number, stored)


def detect_languages(corpus: Corpus, start: StartingPoint, run: RunContext) -> np.ndarray | None:
    """[rows of the index]: the code of each chosen row's language, or nothing if it names its own."""
    return _detect(corpus, _Listener(start, run))


class _Listener:
    """Has the starting model score the languages of clips. The scores are cached for other runs."""

    def __init__(self, start: StartingPoint, run: RunContext) -> None:
        self.start = start
        self.run = run

    def scores(self, corpus: Corpus, rows: np.ndarray, quick: bool = False, by_ear: bool = False) -> dict[int, Scores]:
        """By row, for those that can be read. The transcript's script narrows the choice, unless it is `by_ear`."""
        run = self.run
        model, _ = self._frozen
        chosen = np.zeros(len(corpus.index), bool)
        chosen[rows] = True
        corpus = replace(corpus, chosen=chosen)
        key = derive_seed(corpus.index.meta["fingerprint"], self.start.hash, model.config, quick)
        if run.setup.config.frozen_dtype:
            key = derive_seed(key, run.setup.config.frozen_dtype)
        store = cache_folder(run.data.cache_dir) / f"languages-{key:016x}.jsonl"
        workers = run.data.workers(run.ranks.device.type == "cuda") if quick else 0
        row_pass = RowPass(run.ranks, workers, run.retry_policy)
        results = row_pass.run(corpus, "language detection", [store], partial(self._batches, corpus, quick))
        kind = "by_ear" if by_ear else "by_script"
        own = {row: results[row][kind] for row in sorted(results) if chosen[row]}
        return run.ranks.from_main(own)

    @cached_property
    def _frozen(self) -> tuple[Recogniser, Forward]:
        model = self.start.model()
        return model, whole_copy(model, replace(self.run.setup, precision="fp32"), self.run.ranks.device)

    def _batches(
        self, corpus: Corpus, quick: bool, batching: Batching, needed: np.ndarray
    ) -> Generator[dict[int, JsonRow], None, None]:
        model, forward = self._frozen
        for loaded in corpus_batches(corpus, model, batching, needed=needed, language=AUTO):
            results: dict[int, JsonRow] = {}
            if loaded.batch:
                found = forward(partial(scores_of, quick), loaded.batch)
                for row, scores in zip(loaded.batch.rows, found, strict=True):
                    results[row.place] = {"by_ear": _best(scores), "by_script": _best(_fitting(scores, row.utterance))}
            yield results


def _fitting(scores: Scores, utterance: Utterance) -> Scores:
    """The scores of the languages that are written as the transcript is. Any may be written in Latin letters."""
    text = utterance.text or ""
    is_mostly_latin = 2 * sum(map(str.isascii, text)) > len(text)
    if is_mostly_latin:
        return scores
    written = scripts_of_text(text) - {LATIN}
    return {language: score for language, score in scores.items() if written & scripts_of_language(language)} or scores


def _best(scores: Scores) -> dict[str, float]:
    best = sorted(scores, key=lambda language: -scores[language])[:_SCORES_KEPT]
    return {language: round(max(scores[language], _UNLIKELY), 3) for language in best}


def _rows_by_language(corpus: Corpus, longest: float = np.inf) -> _Rows:
    """Rows from all over a corpus that have audio of at most this length."""
    samples = corpus.index.samples
    rows: _Rows = defaultdict(list)
    for row in evenly_spaced(np.flatnonzero(corpus.chosen & (samples > 0) & (samples <= longest)), _ROWS_READ).tolist():
        rows[corpus.index[row].language].append(row)
    return rows


def _require_transcripts(corpus: Corpus, model: Recogniser, listener: _Listener) -> None:
    if not listener.run.data.check_text or vars(model.config).get("task") == "translate":
        return
    found = find_translation(corpus, model.longest_clip, partial(listener.scores, corpus, by_ear=True))
    if found is None:
        return
    message = f"{corpus.name} seems to hold translations, and not transcripts: {found.describe()}."
    if found.is_certain:
        raise UserError(f"{message} Give it transcripts in the language of its speech; {HOW_TO_KEEP}.")
    logger.warning("%s If so, stop the run. For translations into English, set model.task=translate.", message)


def _find_stand_ins(train: list[Corpus], model: Recogniser, listener: _Listener) -> None:
    """Gives each language that the model lacks a stand-in: the model's own, or the one that the start takes it for."""
    rule = model.languages
    assert rule
    stand_ins = dict(model.language_state.stand_ins)
    own = rule.known(model.default_language)
    for corpus in train:
        named = {language or model.default_language for language in corpus.index.meta["languages"]}
        if all(rule.known(language) for language in named if language):
            continue
        for label, rows in _rows_by_language(corpus, model.longest_clip).items():
            language = label or model.default_language
            code = language and language_code(language)
            if not code or code in stand_ins or rule.known(language):
                continue
            stand_in = own
            if not stand_in:
                sample = listener.scores(corpus, evenly_spaced(np.array(rows), _CLIPS_TO_FIND))
                stand_in = _commonest(list(sample.values()))
            if stand_in:
                stand_ins[code] = stand_in
                logger.info("This model does not know '%s', so %s stands in for it.", language, stand_in)
    model.set_language_state(replace(model.language_state, stand_ins=stand_ins))


def _commonest(sample: Sequence[Scores]) -> str | None:
    bonus = bonus_from(sample, {})
    votes = Counter(likeliest(scores, bonus) for scores in sample)
    return max(votes, key=votes.__getitem__, default=None)


def _label(corpus: Corpus, listener: _Listener, run: RunContext, number: int, stored: np.ndarray | None) -> None:
    """Gives the corpus's rows without a language the stored or the detected one, and keeps those in the run."""
    labels = stored
    if labels is None and None in corpus.index.meta["languages"]:
        labels = _detect(corpus, listener)
    if labels is None:
        return
    run.ranks.on_main(partial(_write_labels, _labels_file(run.folder, number), labels))
    corpus.index.assume_languages(labels)
    counts = Counter(labels[labels != b""].tolist())
    found = ", ".join(f"{language.decode()} ({count:,})" for language, count in counts.most_common(8))
    logger.info("%s: the starting model finds that the rows without a language are in %s.", corpus.name, found)


def _detect(corpus: Corpus, listener: _Listener) -> np.ndarray | None:
    """[rows of the index]: the code of each chosen row's language, or nothing if it names its own.

    Each clip is listened to only if a sample has more than one language for certain. A model that does not know a
    language takes its clips for many, and is seldom sure.
    """
    index = corpus.index
    unlabelled = corpus.chosen.copy()
    if len(index.meta["languages"]) > 1:
        unlabelled &= np.fromiter((not utterance.language for utterance in index), bool, len(index))
    rows = np.flatnonzero(unlabelled & (index.samples > 0))
    if not len(rows):
        return None
    sample = list(listener.scores(corpus, evenly_spaced(rows, _CLIPS_TO_FIND)).values())
    commonest = _commonest(sample)
    if not commonest:
        return None
    labels = np.zeros(len(index), "S3")
    labels[unlabelled] = commonest
    bonus = bonus_from(sample, {})
    winners = [(likeliest(scores, bonus), scores) for scores in sample]
    sure = Counter(language for language, scores in winners if scores[language] > _SURE)
    least = min(2, len(sample) // 4 + 1)
    has_others = any(count >= least for language, count in sure.items() if language != commonest)
    if has_others and 2 * sure.total() >= len(sample):
        for row, scores in listener.scores(corpus, rows, quick=True).items():
            labels[row] = likeliest(scores, bonus)
    return labels


def _find_own_language(train: list[Corpus], model: Recogniser, rule: LanguageRule) -> None:
    """Makes the language that all of the data are in the model's own. Data in several leave it none."""
    labels = {language for corpus in train for language in _rows_by_language(corpus)}
    if None in labels:  # they are taken to be in the one that it has
        return
    language = None
    if len({rule.known(label) for label in labels}) == 1:
        language = next(filter(rule.known, sorted(labels, key=str)), None)
    elif model.default_language:
        language = AUTO  # and not that of the pretrained model
    model.set_language_state(replace(model.language_state, language=language, language_is_prior=False))
    if model.default_language and not rule.detects:
        logger.info("The model's language is %s. It will be told that, unless a call or a row names another.", language)


def _find_whether_prior(train: list[Corpus], model: Recogniser, rule: LanguageRule, listener: _Listener) -> None:
    """Leaves other languages open, if the starting model can tell that the data are in the model's own."""
    own = rule.known(model.default_language or model.language_state.language)
    sample: list[Scores] = []
    for corpus in train:
        by_language = _rows_by_language(corpus, model.longest_clip)
        rows = [row for label, rows in by_language.items() if rule.choose(label) == own for row in rows]
        if rows:
            sample += listener.scores(corpus, evenly_spaced(np.sort(rows), _CLIPS_TO_CHECK), by_ear=True).values()
    alone = sum(likeliest(scores, {}) == own for scores in sample)
    preferred = sum(likeliest(scores, preference_for(own)) == own for scores in sample)
    is_prior = alone >= _DETECTED_ALONE * len(sample) and preferred >= _DETECTED_IF_PREFERRED * len(sample)
    model.set_language_state(replace(model.language_state, language_is_prior=is_prior))
    if not model.default_language:  # with model.language=auto, the answer matters only to the loss
        return
    if is_prior:
        logger.info("The model's language is %s. It will still detect speech that is clearly in another.", own)
    else:
        logger.info("The model's language is %s. The start does not detect that, so it will always be assumed.", own)


def _scripts(train: list[Corpus], default: str | None) -> dict[str, list[str]]:
    """By language, the scripts of the transcripts, where those are not the language's usual ones or Latin loans."""
    characters: dict[str, set[str]] = defaultdict(set)
    for corpus in train:
        for row in evenly_spaced(corpus.rows, _ROWS_READ).tolist():
            utterance = corpus.index[row]
            language = language_code(utterance.language or default or ANY_LANGUAGE) or ANY_LANGUAGE
            characters[language].update(utterance.text or "")
    unusual = {}
    for language in sorted(characters):
        scripts = scripts_of_text(characters[language])
        usual = scripts_of_language(language)
        is_usual = scripts <= {*usual, LATIN} and (scripts & usual or not usual)
        if not is_usual:
            unusual[language] = sorted(scripts)
    return unusual


def _labels_file(run_folder: Path, number: int) -> Path:
    return run_folder / LABELS / f"languages-{number}.npz"


def _forget_labels(run_folder: Path) -> None:
    """Removes what an earlier start in this folder detected, which a resume would take for this run's."""
    for path in (run_folder / LABELS).glob("languages-*.npz"):
        path.unlink()


def _write_labels(path: Path, labels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with new_file(path) as staged, staged.open("wb") as file:
        np.savez_compressed(file, labels=labels)


def _read_labels(path: Path, rows: int) -> np.ndarray | None:
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        if len(stored["labels"]) == rows:
            return np.asarray(stored["labels"])
    return None
