"""Divides a run's data into what it trains on and what it validates on, so that the two share no audio."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asr_train.core.errors import UserError, counted
from asr_train.core.seeds import scramble
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus, scorable, untranscribed
from asr_train.data.division import Division
from asr_train.data.overlap import shares, shares_audio
from asr_train.data.quotas import can_spare, quota_for_share, quotas_for_a_verdict, words_by_row
from asr_train.data.sampling.replay import REPLAYED
from asr_train.data.splitter import Clips, Quota, hold_out
from asr_train.scoring.verdict import ENOUGH_UTTERANCES

logger = logging.getLogger(__name__)

_SENTENCE_WORDS = 4  # anyone may say something shorter
_STOCK_READINGS = 10  # a sentence that is read more often is a command or a greeting, which the model is meant to learn
_SHARE_FOR_SENTENCES = 0.05  # the most of a corpus that is given up for reading a held-out sentence
_FRESH_EPOCHS = 8  # data.keep gives no more than is replayed in so many epochs, since it may have to be transcribed
_WASTEFUL = 3  # clips that are fetched for each one that is validated on


def divide(train: list[Corpus], valid: list[Corpus], config: DataConfig) -> Division:
    """Divides a new run's corpora, and logs what it did."""
    if valid:
        return _apart(train, valid, config.max_valid_hours)
    if not config.valid_share or (not train and config.valid_share == "auto"):
        return Division.of(train, [])
    candidates = [scorable(corpus) for corpus in train]
    if config.valid_share == "auto":
        candidates = [_only(corpus, can_spare(corpus)) for corpus in candidates]
        quotas = quotas_for_a_verdict(candidates, config.max_valid_hours)
        return Division.of(*_split(train, candidates, quotas))
    if not any(candidates):
        raise UserError("data.valid_share finds no utterance that has a transcript. Name a set in data.valid.")
    quotas = [quota_for_share(corpus, config.valid_share, config.max_valid_hours) for corpus in candidates]
    return Division.of(*_split(train, candidates, quotas, remedy="Set data.valid_share=0, or add data."))


def divide_kept(kept: list[Corpus], train: list[Corpus], valid: list[Corpus], hours: float | None) -> Division:
    """Divides data.keep into what is replayed and what is scored, given the run's other sets as they were divided."""
    if not kept:
        return Division([], [])
    kept = [_clear_of(corpus, train, valid) for corpus in kept]
    # A run that has no set to rank by never validates.
    candidates = [_only(corpus, (corpus.index.samples > 0) & bool(valid)) for corpus in kept]
    replayed, scored = _split(kept, candidates, quotas_for_a_verdict(candidates, hours))
    most = _FRESH_EPOCHS * REPLAYED * sum(corpus.seconds for corpus in train) / len(kept)
    samples = [sample_of(corpus, most) for corpus in replayed]
    for corpus, sample, part in zip(replayed, samples, scored, strict=True):
        if len(sample) < len(corpus):
            logger.info("Of %s, %s are enough to replay.", corpus.name, counted(len(sample), "utterance"))
        if not part:
            cause = "none of it can be spared" if valid else "the run has nothing else to validate on"
            logger.warning("%s is replayed but not scored, as %s.", corpus.name, cause)
    return Division.of(samples, scored)


def _clear_of(kept: Corpus, train: list[Corpus], valid: list[Corpus]) -> Corpus:
    """A kept corpus without the other sets' audio, and without the held-out speakers unless it is mostly theirs."""
    own = _only(kept, ~shares_audio(kept, train + valid))
    if not own:
        raise UserError(f"All of {kept.name} is in data.train or data.valid already. Name other speech in data.keep.")
    held = [corpus for corpus in valid if corpus.is_held_out]
    if held:
        apart = _only(own, ~shares("speaker", own, held) & ~shares("recording", own, held))
        if len(apart) >= len(own) / 2:
            own = apart
    if len(own) < len(kept):
        cause = "for sharing audio with the other data, or a speaker with what is held out"
        logger.info("%s loses %s %s.", kept.name, counted(len(kept) - len(own), "utterance"), cause)
    return own


def _apart(train: list[Corpus], valid: list[Corpus], hours: float | None) -> Division:
    """Takes the validation sets' audio out of training.

    A corpus that would lose most of its audio keeps it, and the validation sets lose it. If one of them would then be
    left with too little, a part of what they share is held out.
    """
    scored = [_only(corpus, ~untranscribed(corpus.index)) for corpus in valid]
    shared = [_only(corpus, shares_audio(corpus, scored)) for corpus in train]
    if not any(shared):
        return Division.of(train, valid)
    kept = []
    candidates = []
    for corpus, part in zip(train, shared, strict=True):
        is_covered = part.seconds > corpus.seconds / 2
        kept.append(_only(corpus, ~part.chosen | is_covered))
        candidates.append(scorable(_only(part, is_covered)))
        if is_covered:
            logger.warning("data.valid has most or all of %s, which data.train names too.", corpus.name)
        elif part:
            message = "The audio of %s of %s is also in data.valid, and is not trained on, such as %s."
            logger.warning(message, counted(len(part), "utterance"), corpus.name, corpus.index[part.rows[0]].id)
    if any(_would_lose_too_much(corpus, kept) for corpus in scored):
        remedy = "Name other speech in data.valid, or set data.valid=null data.valid_share=0."
        kept, _ = _split(kept, candidates, quotas_for_a_verdict(candidates, hours), remedy)
    return Division.of(kept, [_without_trained_rows(corpus, kept) for corpus in valid])


def _would_lose_too_much(valid: Corpus, train: list[Corpus]) -> bool:
    own = _only(valid, ~shares_audio(valid, train))
    return len(own) < min(len(valid) / 2, ENOUGH_UTTERANCES)


def _without_trained_rows(valid: Corpus, train: list[Corpus]) -> Corpus:
    own = _only(valid, ~shares_audio(valid, train))
    if not scorable(own) and len(own) < len(valid):
        raise UserError(f"All of {valid.name} is trained on, so it cannot be validated on. Take it out of data.valid.")
    if len(own) < len(valid):
        message = "Of the %s of %s, only the %d that are not trained on are validated on."
        logger.info(message, counted(len(valid), "utterance"), valid.name, len(own))
    return own


def _split(
    corpora: list[Corpus], candidates: list[Corpus], quotas: list[Quota], remedy: str | None = None
) -> tuple[list[Corpus], list[Corpus]]:
    """Each corpus's part to train on, and its part to validate on. With a `remedy`, holding out nothing is an error."""
    taken = _taken(corpora, candidates, quotas)
    held = [_only(corpus, mask) for corpus, mask in zip(candidates, taken, strict=True)]
    if remedy and not any(held):
        held = _shortest_clip(candidates)
    train = [_only(corpus, ~mask & ~shares_audio(corpus, held)) for corpus, mask in zip(corpora, taken, strict=True)]
    for corpus, part in zip(corpora, train, strict=True):
        if part:
            continue
        if remedy:
            raise UserError(f"Nothing can be held out of {corpus.name}: all of it is one piece of audio. {remedy}")
        return corpora, [_only(each, False) for each in corpora]
    train = _without_held_sentences(train, held)
    for corpus, trained, validated in zip(corpora, train, held, strict=True):
        _log_split(corpus, trained, validated, train)
    return train, held


def _taken(corpora: list[Corpus], candidates: list[Corpus], quotas: list[Quota]) -> list[np.ndarray]:
    """For each corpus, a mask of the rows that the splitter takes. Unusable audio stays, to be reported as skipped."""
    rows = [np.flatnonzero(corpus.chosen & (corpus.index.samples > 0)) for corpus in corpora]
    sizes = [len(each) for each in rows]
    tables = [
        corpus.index.columns | {"speaker": _speakers_or_blocks(corpus), "words": words_by_row(corpus.index)}
        for corpus in corpora
    ]
    columns = {
        name: np.concatenate([table[name][each] for table, each in zip(tables, rows, strict=True)])
        for name in Clips._fields[2:]
    }
    clips = Clips(
        corpus=np.repeat(np.arange(len(corpora)), sizes),
        is_candidate=np.concatenate([corpus.chosen[each] for corpus, each in zip(candidates, rows, strict=True)]),
        **columns,
    )
    masks = [np.zeros_like(corpus.chosen) for corpus in corpora]
    if sum(sizes):
        for mask, each, held in zip(masks, rows, np.split(hold_out(clips, quotas), np.cumsum(sizes)[:-1]), strict=True):
            mask[each] = held
    return masks


def _speakers_or_blocks(corpus: Corpus) -> np.ndarray:
    """Each row's speaker. Unread clips without one go by their row group or tar file, so that few are fetched."""
    columns = corpus.index.columns
    if not corpus.index.fetches_whole_groups:
        return columns["speaker"]
    return np.where((columns["speaker"] == 0) & (columns["content"] == 0), columns["block"], columns["speaker"])


def _shortest_clip(candidates: list[Corpus]) -> list[Corpus]:
    """The corpora with nothing but the shortest clip of the largest, for when every clip is more than was asked for."""
    largest = max(candidates, key=len)
    held = [_only(corpus, False) for corpus in candidates]
    for corpus, part in zip(candidates, held, strict=True):
        if corpus is largest and corpus:
            columns = corpus.index.columns
            order = np.lexsort([columns[name][corpus.rows] for name in ("start_ms", "recording", "samples")])
            part.chosen[corpus.rows[order[0]]] = True
    return held


def _without_held_sentences(train: list[Corpus], held: list[Corpus]) -> list[Corpus]:
    """Takes other readings of the held-out sentences out of each corpus that can spare them.

    They do not make a group of their speakers, as that would soon join every speaker of a read corpus.
    """
    repeats = [_reading_sentences_of(corpus, held) for corpus in train]
    read = np.concatenate([corpus.index.columns["sentence"][corpus.chosen] for corpus in repeats])
    sentences, readings = np.unique(read, return_counts=True)
    rare = sentences[readings < _STOCK_READINGS]
    parts = []
    for corpus, repeated in zip(train, repeats, strict=True):
        rows = repeated.rows[np.isin(corpus.index.columns["sentence"][repeated.rows], rare)]
        chosen = corpus.chosen.copy()
        if len(rows) <= _SHARE_FOR_SENTENCES * len(corpus.index):
            chosen[rows] = False
        parts.append(replace(corpus, chosen=chosen))
    return parts


def _reading_sentences_of(corpus: Corpus, others: Sequence[Corpus]) -> Corpus:
    return _only(corpus, shares("sentence", corpus, others) & (corpus.index.columns["words"] >= _SENTENCE_WORDS))


def _log_split(corpus: Corpus, trained: Corpus, held: Corpus, train: list[Corpus]) -> None:
    sentences = []
    if held:
        amount = f"{len(held):,} of its {counted(len(corpus), 'utterance')}, {held.seconds / corpus.seconds:.1%}"
        sentences = [f"Held out of {corpus.name}: {amount} of its audio.", *_describe_sharing(held, train)]
    unused = len(corpus) - len(trained) - len(held)
    if unused:
        cause = "for sharing audio, a speaker or a sentence with what is held out"
        sentences.append(f"{corpus.name} also loses {counted(unused, 'utterance')} {cause}.")
    if sentences:
        logger.info("%s", " ".join(sentences))
    blocks = corpus.index.columns["block"]
    if corpus.index.fetches_whole_groups and np.isin(blocks, blocks[held.chosen]).sum() > _WASTEFUL * len(held):
        logger.warning(
            "Each validation fetches whole row groups or tar files for the few clips that are held out of %s. "
            "A set of its own in data.valid is much faster.",
            corpus.name,
        )


def _describe_sharing(held: Corpus, train: list[Corpus]) -> list[str]:
    """Sentences that say what the held-out clips share with training. It is counted, whatever the splitter meant."""
    counts = {column: int(shares(column, held, train).sum()) for column in ("speaker", "recording")}
    shared = [column for column, count in counts.items() if count]
    speakers = int(np.count_nonzero(np.unique(held.index.columns["speaker"][held.chosen])))
    if shared:
        wholes = " and ".join(f"{column}s" for column in shared)
        which = " and ".join(f"{counts[column]:,} share a {column}" for column in shared)
        sentences = [f"Whole {wholes} would be too much or too little, so {which} with training, but none its audio."]
    elif speakers:
        sentences = [f"They are of {counted(speakers, 'speaker')}, and share no speaker or recording with training."]
    else:
        sentences = ["They share no recording with training."]
    if not speakers:
        sentences.append("No speakers are named, so their voices may be in training.")
    repeated = len(_reading_sentences_of(held, train))
    if repeated:
        sentences.append(f"The text of {repeated:,} is also in training.")
    return sentences


def sample_of(corpus: Corpus, seconds: float) -> Corpus:
    """A part with at most that much audio, but at least one utterance. A hash of the IDs chooses, not the seed."""
    rows = corpus.rows
    rows = rows[np.argsort(scramble(1, corpus.index.columns["id"][rows]), kind="stable")]
    fitting = int(np.count_nonzero(corpus.index.samples[rows].cumsum(dtype=np.int64) <= seconds * SAMPLE_RATE))
    chosen = np.zeros_like(corpus.chosen)
    chosen[rows[: max(fitting, 1)]] = True
    return replace(corpus, chosen=chosen)


def _only(corpus: Corpus, mask: np.ndarray | bool) -> Corpus:
    return replace(corpus, chosen=corpus.chosen & mask)
