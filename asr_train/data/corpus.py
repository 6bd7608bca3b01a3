"""Which rows of each index a run uses: the unusable rows and the filters."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import HOW_TO_CUT, SAMPLE_RATE, Problem, Reason
from asr_train.data.config import DataConfig
from asr_train.data.index.table import Index
from asr_train.data.targets import ClipRules, TextEncoder, target_problems

logger = logging.getLogger(__name__)

LONG_SAMPLES = 30 * SAMPLE_RATE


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

    @property
    def title(self) -> str:
        if self.trained_on:
            return f"{self.name} (not held out: {self.trained_on} of its {len(self)} clips are trained on)"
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


def whole_corpus(name: str, index: Index, weight: float | None = None) -> Corpus:
    return Corpus(name, index, np.ones(len(index), bool), weight)


def untranscribed(index: Index) -> np.ndarray:
    """A mask of the rows that have no transcript."""
    mask = np.zeros(len(index), bool)
    mask[[row for row, problem in index.problems() if problem.reason is Reason.NO_TRANSCRIPT]] = True
    return mask


def problems_of(corpus: Corpus, text_encoder: TextEncoder, rules: ClipRules) -> list[tuple[int, Problem]]:
    found = chain(corpus.index.problems(), target_problems(corpus.index, text_encoder, rules))
    return [(row, problem) for row, problem in found if corpus.chosen[row]]


def select_for_training(corpus: Corpus, config: DataConfig, text_encoder: TextEncoder, rules: ClipRules) -> Corpus:
    """Drops what the filters name, then skips what cannot be trained on. Says what went, and why."""
    index = corpus.index
    chosen = corpus.chosen.copy()
    filtered = []
    for setting, dropped in _filters(index, config, text_encoder.targets(index)["tokens"]):
        rows = np.flatnonzero(dropped & chosen & (index.samples > 0))
        filtered += [Problem(index[row].id, Reason.FILTERED, setting=setting) for row in rows.tolist()]
        chosen[rows] = False
    problems = problems_of(replace(corpus, chosen=chosen), text_encoder, rules)
    first_problems = {row: problem for row, problem in reversed(problems) if problem.unusable}
    chosen[list(first_problems)] = False
    skipped = [first_problems[row] for row in sorted(first_problems)]
    filtered = corpus.filtered + filtered
    warn_of(corpus.name, filtered, "")
    warn_of(corpus.name, skipped, "skipped for ")
    warn_of(corpus.name, [problem for row, problem in problems if chosen[row]], "kept despite ")
    return replace(corpus, chosen=chosen, skipped=skipped, filtered=filtered)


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
    """Refuses a corpus of which nothing is left, or too much was skipped."""
    total = len(corpus) + len(corpus.skipped)
    if len(corpus) and len(corpus.skipped) <= config.max_skipped_share * total:
        return
    left_out = corpus.skipped + corpus.filtered
    causes = "; ".join(f"{count} {reason}" for reason, count in Counter(each.cause for each in left_out).items())
    if any(each.reason is Reason.DOES_NOT_FIT for each in left_out) and corpus.index.samples.max() > LONG_SAMPLES:
        causes += f"; {HOW_TO_CUT}"
    if not len(corpus):
        raise UserError(f"No utterance of {corpus.name} is left to train on ({causes}). Mend the data or the limits.")
    raise UserError(
        f"{len(corpus.skipped)} of {total} utterances in {corpus.name} are unusable ({causes}), which is more than "
        f"data.max_skipped_share={config.max_skipped_share:g}. Mend them (`asr-train check` lists them) or raise it."
    )


def long_recordings(index: Index) -> Iterator[tuple[int, Problem]]:
    """The rows with a transcript that should be cut before any model is trained on them."""
    for row in np.flatnonzero((index.samples > LONG_SAMPLES) & ~untranscribed(index)).tolist():
        detail = f"{index.samples[row] / SAMPLE_RATE:.0f} s; {HOW_TO_CUT}"
        yield row, Problem(index[row].id, Reason.LONG_RECORDING, detail, unusable=False)


def require_transcripts(corpus: Corpus) -> None:
    missing = [corpus.index[row].id for row in np.flatnonzero(untranscribed(corpus.index) & corpus.chosen).tolist()]
    if missing:
        raise UserError(f"{corpus.name} cannot be scored: there is no transcript for {some(missing)}. Add them.")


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
        logger.warning("%s: %d %s%s: %s", name, len(group), action, reason, some(examples, 3))


def fingerprints(key: str, group: list[Corpus]) -> dict[str, object]:
    """The corpora's fingerprints. Each goes by its position, not by name or path, so that data may be moved."""
    return {key: {"count": len(group)}} | {f"{key}[{place}]": corpus.fingerprint for place, corpus in enumerate(group)}
