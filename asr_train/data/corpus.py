"""Which rows of each index a run uses: the unusable rows and the filters."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress

import numpy as np

from asr_train.core.errors import UserError, duration, some
from asr_train.core.utterance import HOW_TO_CUT, SAMPLE_RATE, Problem, Reason, Utterance
from asr_train.data.config import DataConfig
from asr_train.data.formats.transcripts import paired
from asr_train.data.index.table import Index
from asr_train.data.index.wordless import is_wordless, may_hold_speech
from asr_train.data.naming import distinct_names, numbered, repeat_numbers
from asr_train.data.targets import ClipRules, TextEncoder, target_problems
from asr_train.scoring.error_rates import Pair
from asr_train.text.normalise import Normaliser

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """An index, and those of its rows that take part."""

    name: str
    index: Index
    chosen: np.ndarray  # [rows of the index]: whether each takes part
    weight: float | None = None
    skipped: list[Problem] = field(default_factory=list)
    filtered: list[Problem] = field(default_factory=list)
    is_held_out: bool = False  # from the training corpus of the same name
    trained_on: int = 0  # of a validation set: the number of its rows whose audio is in training too
    is_kept: bool = False  # a part of data.keep, which is replayed, or is scored without ranking
    is_model_labelled: bool = False  # whether it is data.unlabelled, or such a part with the start's transcripts
    is_self_labelled: bool = False  # whether it is data.unlabelled, with a teacher that knows no more than the start

    @property
    def title(self) -> str:
        if self.trained_on:
            return f"{self.name} (not held out: {self.trained_on} of its {len(self)} clips are trained on)"
        if self.is_held_out and self.is_model_labelled:
            return f"the held-out part of {self.name} (against the start's transcripts)"
        if self.is_held_out:
            return f"the held-out part of {self.name}"
        return self.name

    def __len__(self) -> int:
        return int(np.count_nonzero(self.chosen))

    @property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.chosen)

    @property
    def seconds(self) -> float:
        return int(self.index.samples.sum(where=self.chosen, dtype=np.int64)) / SAMPLE_RATE

    @property
    def fingerprint(self) -> dict[str, object]:
        return {"utterances": len(self), **self.index.meta["fingerprint"]}

    def scored_rows(self) -> dict[int, Utterance]:
        """The rows that a score is of. Those that lack a transcript are among them, and count as missing."""
        return {row: each for row, each in enumerate(self.index) if self.chosen[row] or each.text is None}

    def pairs(self, hypotheses: Mapping[int, str], normaliser: Normaliser) -> list[Pair]:
        """The pairs to score, given the hypotheses by row."""
        chosen = {row: text for row, text in hypotheses.items() if self.chosen[row]}
        return paired(self.scored_rows(), chosen, normaliser, self.name)


def whole_corpus(name: str, index: Index, weight: float | None = None) -> Corpus:
    return Corpus(name, index, np.ones(len(index), bool), weight)


def untranscribed(index: Index) -> np.ndarray:
    """A mask of the rows that have no transcript. Speech whose text has no words is among them."""
    return index.columns["untranscribed"].copy()


def scorable(corpus: Corpus) -> Corpus:
    """The rows that have both usable audio and a transcript."""
    return replace(corpus, chosen=corpus.chosen & (corpus.index.samples > 0) & ~untranscribed(corpus.index))


def without_kept(corpora: Sequence[Corpus]) -> list[Corpus]:
    """Without those of data.keep, which decide neither a model's language nor a run's settings."""
    return [corpus for corpus in corpora if not corpus.is_kept]


def keep_apart(corpora: Sequence[Corpus]) -> None:
    """Puts its corpus's name before each ID that several of the corpora have, so that one output can hold them all."""
    if len(corpora) < 2:
        return
    ids = [[utterance.id for utterance in corpus.index] for corpus in corpora]
    counts = Counter(chain.from_iterable(ids))
    names = distinct_names([corpus.name for corpus in corpora])
    names = list(map(numbered, names, repeat_numbers(names, set(names).__contains__)))
    for corpus, name, own_ids in zip(corpora, names, ids, strict=True):
        corpus.index.prefixes = {row: f"{name}/" for row, key in enumerate(own_ids) if counts[key] > 1}


def problems_of(corpus: Corpus, text_encoder: TextEncoder, rules: ClipRules) -> list[tuple[int, Problem]]:
    found = chain(corpus.index.problems(), target_problems(corpus.index, text_encoder, rules))
    return [(row, problem) for row, problem in found if corpus.chosen[row]]


def heeded(problems: Iterable[tuple[int, Problem]], config: DataConfig) -> list[tuple[int, Problem]]:
    return [(row, each) for row, each in problems if config.check_text or not each.reason.is_of_the_content]


def select_for_training(corpus: Corpus, config: DataConfig, text_encoder: TextEncoder, rules: ClipRules) -> Corpus:
    """Drops what the filters name, then skips what cannot be trained on. Says what went, and why."""
    corpus = filter_rows(corpus, config, text_encoder)
    problems = heeded(problems_of(corpus, text_encoder, rules), config)
    first_problems = {row: problem for row, problem in reversed(problems) if problem.unusable}
    chosen = corpus.chosen.copy()
    chosen[list(first_problems)] = False
    skipped = [_with_seconds(first_problems[row], corpus.index, row) for row in sorted(first_problems)]
    skipped = corpus.skipped + skipped
    warn_of(corpus.name, corpus.filtered, "")
    warn_of(corpus.name, skipped, "skipped for ")
    warn_of(corpus.name, [problem for row, problem in problems if chosen[row]], "kept despite ")
    return replace(corpus, chosen=chosen, skipped=skipped)


def filter_rows(corpus: Corpus, config: DataConfig, text_encoder: TextEncoder) -> Corpus:
    """The corpus without the rows that the settings' limits on seconds and tokens drop."""
    index = corpus.index
    chosen = corpus.chosen.copy()
    filtered = list(corpus.filtered)
    for setting, dropped in _filters(index, config, text_encoder.targets(index)["tokens"]):
        rows = np.flatnonzero(dropped & chosen & (index.samples > 0))
        for row in rows.tolist():
            filtered.append(_with_seconds(Problem(index[row].id, Reason.FILTERED, setting=setting), index, row))
        chosen[rows] = False
    return replace(corpus, chosen=chosen, filtered=filtered)


def _with_seconds(problem: Problem, index: Index, row: int) -> Problem:
    """The problem with its row's length. For audio that cannot be read, that is what the manifest states, if any."""
    seconds = int(index.samples[row]) / SAMPLE_RATE
    if not seconds:
        utterance = index[row]
        seconds = utterance.audio.duration or utterance.stated_duration or 0.0
    return problem._replace(seconds=seconds)


def _filters(index: Index, config: DataConfig, tokens: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    if config.min_seconds:
        yield f"data.min_seconds={config.min_seconds:g}", index.samples < config.min_seconds * SAMPLE_RATE
    if config.max_seconds:
        yield f"data.max_seconds={config.max_seconds:g}", index.samples > config.max_seconds * SAMPLE_RATE
    if config.min_tokens:
        yield f"data.min_tokens={config.min_tokens}", tokens < config.min_tokens
    if config.max_tokens:
        yield f"data.max_tokens={config.max_tokens}", tokens > config.max_tokens


def require_enough(corpus: Corpus, config: DataConfig) -> None:
    """Refuses a corpus of which nothing is left, or of whose clips or hours too many were skipped."""
    lost = [each for each in corpus.skipped if each.reason is not Reason.LISTED_TWICE]
    lost += [each for each in corpus.filtered if each.reason is Reason.UNREADABLE_FOR_TEACHER]
    clips = sum(each.reason is not Reason.PARTLY_ALIGNED for each in lost)
    seconds = sum(each.seconds for each in lost)
    all_clips = len(corpus) + clips
    all_seconds = corpus.seconds + seconds
    most = config.max_skipped_share
    if len(corpus) and clips <= most * all_clips and seconds <= most * all_seconds:
        return
    left_out = corpus.skipped + corpus.filtered
    causes = "; ".join(f"{count} {reason}" for reason, count in Counter(each.cause for each in left_out).items())
    if any(HOW_TO_CUT in each.detail for each in left_out):
        causes += f"; {HOW_TO_CUT}"
    if not len(corpus):
        raise UserError(f"No utterance of {corpus.name} is left to train on ({causes}). Mend the data or the limits.")
    raise UserError(
        f"{clips} of {all_clips} utterances in {corpus.name}, and {seconds / all_seconds:.0%} of its "
        f"{duration(all_seconds)}, are unusable ({causes}), which is more than data.max_skipped_share={most:g}. "
        "Mend them (`asr-train check` lists them) or raise it."
    )


def transcribed_part(corpus: Corpus, normaliser: Normaliser | None = None) -> Corpus:
    """The rows that can be scored. Those without a transcript are `skipped`, and a warning names them.

    Speech whose transcript only the normaliser empties, such as [inaudible], is `filtered`.
    """
    index = corpus.index
    chosen = corpus.chosen & ~untranscribed(index)
    skipped = []
    for row, problem in index.problems():
        if problem.reason is Reason.NO_TRANSCRIPT and corpus.chosen[row]:
            skipped.append(_with_seconds(problem, index, row))
    filtered = []
    if normaliser:
        for row in _emptied_speech(index, chosen, normaliser):
            problem = Problem(index[row].id, Reason.NO_TRANSCRIPT, f"nothing is left of {index[row].text!r}")
            filtered.append(_with_seconds(problem, index, row))
            chosen[row] = False
    if not chosen.any():
        missing = some([problem.id for problem in skipped + filtered])
        raise UserError(f"{corpus.name} cannot be scored: there is no transcript for {missing}. Add them.")
    warn_of(corpus.title, skipped + filtered, "not scored for ")
    return replace(corpus, chosen=chosen, skipped=corpus.skipped + skipped, filtered=corpus.filtered + filtered)


def _emptied_speech(index: Index, chosen: np.ndarray, normaliser: Normaliser) -> list[int]:
    rows = []
    for row, utterance in compress(enumerate(index), chosen):
        is_emptied = not is_wordless(utterance.text) and not normaliser(utterance.text or "", utterance.language)
        if is_emptied and may_hold_speech(utterance.audio, int(index.samples[row])):
            rows.append(row)
    return rows


def without_audio(corpus: Corpus) -> list[Problem]:
    """The problems that leave a row nothing to transcribe."""
    index = corpus.index
    return [problem for row, problem in index.problems() if problem.reason.leaves_no_audio and not index.samples[row]]


def by_reason(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.cause].append(problem)
    return groups


def warn_of(name: str, problems: Iterable[Problem], action: str) -> None:
    """Logs one warning for each reason. `action` says what happens to the utterances, such as "skipped for "."""
    for reason, group in by_reason(problems).items():
        examples = [problem.id for problem in group]
        if group[0].detail:
            examples[0] += f" ({group[0].detail})"
        listed = some(examples, 3)
        seconds = sum(problem.seconds for problem in group)
        if seconds:
            listed += f"; {duration(seconds)} in all"
        logger.warning("%s: %d %s%s: %s", name, len(group), action, reason, listed)


def fingerprints(key: str, group: list[Corpus]) -> dict[str, object]:
    """The corpora's fingerprints. Each goes by its position, not by name or path, so that data may be moved."""
    return {key: {"count": len(group)}} | {f"{key}[{place}]": corpus.fingerprint for place, corpus in enumerate(group)}
