"""Which rows of each index a run uses: the held-out share, the unusable rows and the filters."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from asr_train.core.errors import UserError, duration, some
from asr_train.core.seeds import scramble
from asr_train.core.utterance import HOW_TO_CUT, SAMPLE_RATE, Problem, Reason
from asr_train.data.config import DataConfig
from asr_train.data.index.cache import open_index
from asr_train.data.index.measured import Measurements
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

    @property
    def title(self) -> str:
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


def open_corpora(
    config: DataConfig, cache: Path, rebuild: bool, measured: Measurements | None = None
) -> tuple[list[Corpus], list[Corpus]]:
    """The training and the validation sets, before any row is skipped or filtered."""
    train = _open_split(config, "train", cache, rebuild, measured)
    valid = _open_split(config, "valid", cache, rebuild, measured)
    if config.valid_share:
        train, valid = _hold_out(train, config)
    return train, [_bounded(corpus, config.max_valid_hours) for corpus in valid]


def _open_split(
    config: DataConfig, split: Literal["train", "valid"], cache: Path, rebuild: bool, measured: Measurements | None
) -> list[Corpus]:
    corpora = []
    for place, (name, entry) in enumerate(config.corpora(split).items()):
        index = open_index(entry.path, config.read_options(entry, split), cache, rebuild)
        if measured:
            index = measured.apply(f"{split}-{place}", index)
        corpora.append(whole_corpus(name, index, entry.weight))
    return corpora


def _hold_out(corpora: list[Corpus], config: DataConfig) -> tuple[list[Corpus], list[Corpus]]:
    """Divides each corpus into a part to train on and a part to validate on."""
    train = []
    valid = []
    for corpus in corpora:
        held = _held_out(corpus, _share_to_hold(corpus, config)) & ~untranscribed(corpus.index)
        train.append(replace(corpus, chosen=~held))
        if not held.any():
            continue
        valid.append(Corpus(corpus.name, corpus.index, held, is_held_out=True))
        if corpus.index.fetches_whole_groups:
            logger.warning(
                "Each validation fetches whole row groups or tar files for the few clips that are held out of %s. "
                "A set of its own in data.valid is much faster.",
                corpus.name,
            )
    if not valid:
        raise UserError("data.valid_share holds out no utterance that has a transcript. Name a set in data.valid.")
    return train, valid


def _share_to_hold(corpus: Corpus, config: DataConfig) -> float:
    """The share to hold out: no more than is validated on, since the rest would be lost to training."""
    hours = config.max_valid_hours
    if not hours or config.valid_share * corpus.seconds <= 3600 * hours:
        return config.valid_share
    share = 3600 * hours / corpus.seconds
    logger.warning("Only %.2g of %s is held out (data.max_valid_hours=%g).", share, corpus.name, hours)
    return share


def _bounded(corpus: Corpus, hours: float | None) -> Corpus:
    if not hours or corpus.seconds <= 3600 * hours:
        return corpus
    part = sample_of(corpus, 3600 * hours)
    logger.warning(
        "Since %s has %s, only %d of its %d utterances are validated on (data.max_valid_hours=%g).",
        corpus.title,
        duration(corpus.seconds),
        len(part),
        len(corpus),
        hours,
    )
    return part


def sample_of(corpus: Corpus, seconds: float) -> Corpus:
    """A part with at most that much audio, but at least one utterance. A hash of the IDs chooses, not the seed."""
    rows = corpus.rows
    rows = rows[np.argsort(scramble(1, corpus.index.columns["id"][rows]), kind="stable")]
    fitting = int(np.count_nonzero(corpus.index.samples[rows].cumsum(dtype=np.int64) <= seconds * SAMPLE_RATE))
    chosen = np.zeros_like(corpus.chosen)
    chosen[rows[: max(fitting, 1)]] = True
    return replace(corpus, chosen=chosen)


def untranscribed(index: Index) -> np.ndarray:
    """A mask of the rows that have no transcript."""
    mask = np.zeros(len(index), bool)
    mask[[row for row, problem in index.problems() if problem.reason is Reason.NO_TRANSCRIPT]] = True
    return mask


def _held_out(corpus: Corpus, share: float) -> np.ndarray:
    """A mask of the rows to hold out: whole speakers, where known. A hash of their names chooses, not the seed."""
    columns = corpus.index.columns
    groups = np.where(columns["speaker"] != 0, columns["speaker"], columns["id"])
    if (groups == groups[0]).all():
        groups = columns["id"]
    keys, group_of_row, sizes = np.unique(scramble(0, groups), return_inverse=True, return_counts=True)
    if len(keys) < 2:
        raise UserError(f"data.valid_share cannot split {corpus.name}, which has one utterance. Set it to 0.")
    last = int(np.abs(sizes.cumsum()[:-1] - share * len(groups)).argmin())
    return np.asarray(group_of_row <= last)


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


def shared_between(first: Corpus, second: Corpus, speakers: bool = True) -> Iterator[Problem]:
    """The rows of `second` whose audio `first` has too, and one row for each speaker that they share."""
    ours = first.index.columns
    theirs = second.index.columns
    if _has_unread_audio(first.index) or _has_unread_audio(second.index):
        # That has no hash, so the same ID with the same text is taken for the same audio.
        rows = _rows_among(theirs["id"] ^ theirs["label"], second, ours["id"] ^ ours["label"], first)
    else:
        rows = _rows_among(theirs["content"], second, ours["content"], first)
    for row in rows.tolist():
        yield Problem(second.index[row].id, Reason.SHARED_AUDIO, f"its audio is also in {first.name}", unusable=False)
    if not speakers:
        return
    rows = _rows_among(theirs["speaker"], second, ours["speaker"], first)
    _, first_of_each = np.unique(theirs["speaker"][rows], return_index=True)
    for row in np.sort(rows[first_of_each]).tolist():
        utterance = second.index[row]
        detail = f"speaker {utterance.speaker} is also in {first.name}"
        yield Problem(utterance.id, Reason.SHARED_SPEAKER, detail, unusable=False)


def _rows_among(hashes: np.ndarray, corpus: Corpus, other_hashes: np.ndarray, other: Corpus) -> np.ndarray:
    """The chosen rows of a corpus whose hash is not 0, and is that of a chosen row of the other too."""
    known = np.sort(other_hashes[other.chosen])
    nearest = known[known.searchsorted(hashes).clip(max=len(known) - 1)]
    return np.flatnonzero((nearest == hashes) & corpus.chosen & (hashes != 0))


def _has_unread_audio(index: Index) -> bool:
    return bool(index.samples[index.columns["content"] == 0].any())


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
