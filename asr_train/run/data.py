"""Opens and checks a run's data."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr_train.audio.augment import Augmenter
from asr_train.checkpoint import layout
from asr_train.checkpoint.resume import require_same_data
from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError, counted, duration, some
from asr_train.data import corpus as corpora
from asr_train.data.corpus import Corpus
from asr_train.data.holdout import open_corpora, shared_between
from asr_train.data.index.measured import Measurements
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import TextEncoder
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.scoring.verdict import ENOUGH_UTTERANCES
from asr_train.storage.files import cache_folder
from asr_train.storage.run_files import MEASURED

logger = logging.getLogger(__name__)


_HOURS_FROM_SCRATCH = 10


@dataclass(frozen=True)
class RunData:
    """A run's data as it was given, before any row is labelled or filtered."""

    train: list[Corpus]
    valid: list[Corpus]
    augmenter: Augmenter
    measured: Measurements

    @property
    def fingerprint(self) -> dict[str, Any]:
        recordings = {"data.augment": {"recordings": str(self.augmenter.fingerprint)}}
        train = corpora.fingerprints("data.train", self.train)
        valid = corpora.fingerprints("data.valid", self.valid)
        return recordings | train | valid


def reopen_data(config: RunConfig, checkpoint: Path, ranks: Ranks) -> RunData:
    """Opens a resumed run's data, and checks it against the checkpoint. Some of its audio may be missing."""
    measured = Measurements(layout.run_of(checkpoint) / MEASURED, resuming=True)
    data = open_data(config, measured, ranks)
    require_same_data(checkpoint, data.fingerprint, "data", measured.changed)
    return data


def open_data(config: RunConfig, measured: Measurements, ranks: Ranks) -> RunData:
    cache = cache_folder(config.data.cache_dir)
    with ranks.main_first():
        train, valid = open_corpora(config.data, cache, config.data.reindex and ranks.is_main, measured)
    return RunData(train, valid, measured.augmenter(config.data.augment), measured)


def check_data(config: RunConfig, data: RunData, ranks: Ranks) -> None:
    fingerprint = data.fingerprint
    if any(other != fingerprint for other in ranks.gather(fingerprint)):
        raise UserError("The ranks see different data. Every machine needs the same manifests and audio.")
    for corpus in data.valid:
        corpora.require_transcripts(corpus)
    ranking_set = config.checkpoint.valid_set
    if ranking_set is not None and ranking_set not in [corpus.name for corpus in data.valid]:
        raise UserError(f"checkpoint.valid_set: {ranking_set} has no transcripts. Choose another.")
    measured = data.measured
    most = config.data.max_skipped_share
    if config.data.skip_missing and measured.absent_share > most:
        raise UserError(
            f"{measured.absent_share:.0%} of a corpus's audio cannot be read now: {some([*measured.absent], 1)}. "
            f"That is more than data.max_skipped_share={most:g}. Restore it, or raise the setting."
        )
    measured.warn(config.data.skip_missing)


def usable(config: RunConfig, train: list[Corpus], valid: list[Corpus], model: Recogniser) -> list[Corpus]:
    """The training sets without the rows that the model cannot learn from. Flaws in validation sets are warned of."""
    text_encoder = TextEncoder.of(config.text, model)
    for corpus in train + valid:
        model.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=True)
    train = [corpora.select_for_training(corpus, config.data, text_encoder, model) for corpus in train]
    for corpus in train:
        corpora.require_enough(corpus, config.data)
    for corpus in valid:
        problems = [problem for _, problem in corpora.problems_of(corpus, text_encoder, model)]
        problems += [each for other in train for each in shared_between(other, corpus, speakers=False)]
        corpora.warn_of(f"{corpus.name} (validation)", problems, "scored despite ")
    return train


def warn_of_too_little_data(config: RunConfig, model: Recogniser, train: list[Corpus], valid: list[Corpus]) -> None:
    ranking = next((corpus for corpus in valid if config.checkpoint.valid_set in (None, corpus.name)), None)
    if ranking is not None and len(ranking) < ENOUGH_UTTERANCES:
        logger.warning(
            "With %s to validate on, the choice of final/ and its scores rest largely on chance. %s gives more.",
            counted(len(ranking), "utterance"),
            "A higher data.valid_share" if ranking.is_held_out else "A larger data.valid",
        )
    seconds = sum(corpus.seconds for corpus in train)
    if not (config.init_from.path or model.pretrained) and seconds < 3600 * _HOURS_FROM_SCRATCH:
        logger.warning(
            "%s of speech is too little to start from scratch, unless it has only a few different words, such as "
            "digits or commands. To fine-tune a pretrained model instead, add model=whisper model.language=LANGUAGE.",
            duration(seconds),
        )


def log_summary(sampler: Sampler, valid: list[Corpus], model: Recogniser) -> None:
    for corpus, share in zip(sampler.corpora, sampler.shares, strict=True):
        notes = f", {len(corpus.skipped)} skipped, {len(corpus.filtered)} filtered out"
        if len(sampler.corpora) > 1:
            notes += f", {share:.1%} of each epoch"
        logger.info("Training data %s: %d utterances, %s%s", corpus.name, len(corpus), duration(corpus.seconds), notes)
    for corpus in valid:
        logger.info(
            "Validation data, %s: %s, %s", corpus.title, counted(len(corpus), "utterance"), duration(corpus.seconds)
        )
    if not valid:
        logger.warning("There is no data.valid or data.valid_share, so nothing is validated or ranked.")
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    sizes = f"{trainable:,} trainable and {frozen:,} frozen parameters, {len(model.tokenizer):,} tokens"
    logger.info("Model %s: %s", type(model).__name__, sizes)
