"""Opens and checks a run's data."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from asr_train import migrations
from asr_train.audio.augment import Augmenter
from asr_train.checkpoint import layout
from asr_train.checkpoint.resume import recorded_identity, require_same_data
from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError, counted, duration, some
from asr_train.core.utterance import Reason
from asr_train.data import corpus as corpora
from asr_train.data.config import DataConfig, Role
from asr_train.data.corpus import Corpus
from asr_train.data.division import Division
from asr_train.data.holdout import divide, divide_kept, sample_of
from asr_train.data.index.cache import open_index
from asr_train.data.index.measured import Measurements
from asr_train.data.overlap import shares_audio
from asr_train.data.packing import manifest_lines
from asr_train.data.quotas import FEWEST_UTTERANCES, FEWEST_WORDS
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import TextEncoder
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.scoring.verdict import ENOUGH_UTTERANCES
from asr_train.storage.files import cache_folder
from asr_train.storage.run_files import MEASURED
from asr_train.storage.writing import replace_text

logger = logging.getLogger(__name__)

_HOURS_FROM_SCRATCH = 10
_DIVISION = "division.npz"
_KEPT_DIVISION = "division-keep.npz"


@dataclass(frozen=True)
class RunData:
    """A run's data as it was divided, before any row is labelled or filtered."""

    train: list[Corpus]
    valid: list[Corpus]
    augmenter: Augmenter
    measured: Measurements
    kept: list[
        tuple[Corpus, Corpus]
    ]  # data.keep's parts to replay and to score, until they are labelled and join those
    division: Division
    kept_division: Division
    fingerprint: dict[str, Any]
    unlabelled: list[Corpus]  # until they are labelled and join the training data

    def save(self, folder: Path) -> None:
        """Stores what a resumed run needs, and for `evaluate` each validation set that is a part of a corpus."""
        self.measured.save(folder)
        self.division.save(folder / _DIVISION)
        if self.kept_division.train:
            self.kept_division.save(folder / _KEPT_DIVISION)
        for number, corpus in enumerate(self.valid, 1):
            if len(corpus) < len(corpus.index):
                replace_text(folder / f"valid-{number}.jsonl", "".join(manifest_lines(corpus)))


def open_data(config: RunConfig, measured: Measurements, ranks: Ranks) -> RunData:
    """Opens and divides a new run's data."""
    train = _open_corpora(config.data, "train", measured, ranks)
    valid = _open_corpora(config.data, "valid", measured, ranks)
    division = divide(train, valid, config.data)
    for corpus in division.apply(train, valid)[1]:
        _require_transcripts(corpus)
    return _divided(config.data, train, valid, division, measured, ranks)


def _require_transcripts(corpus: Corpus) -> None:
    rows = np.flatnonzero(corpora.untranscribed(corpus.index) & corpus.chosen)
    if len(rows):
        missing = some([corpus.index[row].id for row in rows.tolist()])
        raise UserError(f"{corpus.name} cannot be scored: there is no transcript for {missing}. Add or remove them.")


def reopen_data(config: RunConfig, checkpoint: Path, ranks: Ranks) -> RunData:
    """Opens a resumed run's data, and checks it against the checkpoint. Some of its audio may be missing."""
    measured = Measurements(layout.run_of(checkpoint) / MEASURED, resuming=True)
    train = _open_corpora(config.data, "train", measured, ranks)
    valid = _open_corpora(config.data, "valid", measured, ranks)
    identity = recorded_identity(checkpoint)
    if migrations.divided_each_corpus_alone(identity):
        division = _migrated_division(identity, train, valid)
    else:
        division = Division.load(measured.folder / _DIVISION, train, valid) or divide(train, valid, config.data)
    data = _divided(config.data, train, valid, division, measured, ranks)
    require_same_data(checkpoint, data.fingerprint, "data", measured.changed)
    return data


def _open_corpora(config: DataConfig, role: Role, measured: Measurements, ranks: Ranks) -> list[Corpus]:
    """The whole corpora of one of the settings that name data."""
    cache = cache_folder(config.cache_dir)
    opened = []
    with ranks.main_first():
        for place, (name, entry) in enumerate(config.corpora(role).items()):
            options = config.read_options(entry, "valid" if role == "valid" else "train")
            index = open_index(entry.path, options, cache, config.reindex and ranks.is_main)
            index = measured.apply(f"{role}-{place}", index)
            opened.append(corpora.whole_corpus(name, index, entry.weight))
    return opened


def _migrated_division(identity: dict[str, Any], train: list[Corpus], valid: list[Corpus]) -> Division:
    held = []
    for corpus in train:
        columns = corpus.index.columns
        mask = migrations.rows_held_out(identity, columns["id"], columns["speaker"], corpus.seconds)
        for row in np.flatnonzero(mask & corpora.untranscribed(corpus.index)).tolist():
            mask[row] = corpus.index.as_given(row).text is not None
        held.append(mask)
    return Division([~mask for mask in held], [corpus.chosen for corpus in valid] or held)


def _divided(
    config: DataConfig,
    train: list[Corpus],
    valid: list[Corpus],
    division: Division,
    measured: Measurements,
    ranks: Ranks,
) -> RunData:
    train, valid = division.apply(train, valid)
    valid = [_bounded(corpus, config.max_valid_hours) for corpus in valid]
    kept, kept_division = _open_kept(config, train, valid, measured, ranks)
    augmenter = measured.augmenter(config.augment)
    fingerprint = {
        "data": {"held-out rows": division.fingerprint},
        "data.augment": {"recordings": str(augmenter.fingerprint)},
        **corpora.fingerprints("data.train", train),
        **corpora.fingerprints("data.valid", valid),
        **corpora.fingerprints("data.keep", [replayed for replayed, _ in kept]),
    }
    opened = _open_corpora(config, "unlabelled", measured, ranks)
    unlabelled = [replace(corpus, name=f"unlabelled/{corpus.name}") for corpus in opened]
    if unlabelled:
        fingerprint |= corpora.fingerprints("data.unlabelled", unlabelled)
    valid = [corpora.transcribed_part(corpus) for corpus in valid]
    valid = [replace(corpus, trained_on=int(shares_audio(corpus, train).sum())) for corpus in valid]
    return RunData(train, valid, augmenter, measured, kept, division, kept_division, fingerprint, unlabelled)


def _open_kept(
    config: DataConfig, train: list[Corpus], valid: list[Corpus], measured: Measurements, ranks: Ranks
) -> tuple[list[tuple[Corpus, Corpus]], Division]:
    """Each corpus of data.keep as its part to replay and its part to score, which may be empty."""
    opened = _open_corpora(config, "keep", measured, ranks)
    whole = [replace(corpus, name=f"keep/{corpus.name}", is_kept=True) for corpus in opened]
    division = None
    if measured.resuming:
        division = Division.load(measured.folder / _KEPT_DIVISION, whole, [])
    division = division or divide_kept(whole, train, valid, config.max_valid_hours)
    parts = [
        (replace(corpus, chosen=replayed), replace(corpus, chosen=scored, is_held_out=True))
        for corpus, replayed, scored in zip(whole, division.train, division.valid, strict=True)
    ]
    return parts, division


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


def check_data(config: RunConfig, data: RunData, ranks: Ranks) -> None:
    fingerprint = data.fingerprint
    if any(other != fingerprint for other in ranks.gather(fingerprint)):
        raise UserError("The ranks see different data. Every machine needs the same manifests and audio.")
    _require_validation_sets(config, data.valid)
    measured = data.measured
    most = config.data.max_skipped_share
    if config.data.skip_missing and measured.absent_share > most:
        raise UserError(
            f"{measured.absent_share:.0%} of a corpus's audio cannot be read now: {some([*measured.absent], 1)}. "
            f"That is more than data.max_skipped_share={most:g}. Restore it, or raise the setting."
        )
    measured.warn(config.data.skip_missing)


def _require_validation_sets(config: RunConfig, valid: list[Corpus]) -> None:
    """Refuses the settings that count on a held-out part which the data could not spare."""
    ranking_set = config.checkpoint.valid_set
    if ranking_set is not None and ranking_set not in [corpus.name for corpus in valid]:
        raise UserError(
            f"checkpoint.valid_set: nothing of {ranking_set} is held out, as it has too few transcripts. "
            "Choose another, or raise data.valid_share."
        )
    if valid:
        return
    remedy = "Set data.valid or data.valid_share=0.2."
    if config.train.early_stopping_patience:
        raise UserError(f"train.early_stopping_patience needs validation data, and none can be spared. {remedy}")
    if config.train.validate_first is True:
        raise UserError(f"train.validate_first needs validation data, and none can be spared. {remedy}")


def usable(config: RunConfig, train: list[Corpus], valid: list[Corpus], model: Recogniser) -> list[Corpus]:
    """The training sets without the rows that the model cannot learn from. Flaws in validation sets are warned of."""
    text_encoder = TextEncoder.of(config.text, model)
    for corpus in train + valid:
        model.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=True)
    train = [corpora.select_for_training(corpus, config.data, text_encoder, model) for corpus in train]
    for corpus in train:
        corpora.require_enough(corpus, config.data)
    for corpus in valid:
        found = corpora.problems_of(corpus, text_encoder, model)
        # A clip of any length is scored.
        problems = [problem for _, problem in found if problem.reason is not Reason.DOES_NOT_FIT]
        name = f"{corpus.name} (validation)"
        corpora.warn_of(name, [each for each in problems if each.reason.leaves_no_audio], "not scored for ")
        corpora.warn_of(name, [each for each in problems if not each.reason.leaves_no_audio], "scored despite ")
    return train


def warn_of_too_little_data(config: RunConfig, model: Recogniser, train: list[Corpus], valid: list[Corpus]) -> None:
    ranking = next((corpus for corpus in valid if config.checkpoint.valid_set in (None, corpus.name)), None)
    if ranking is None and config.data.valid_share == "auto":
        logger.warning(
            "There will be no verdict, as the data cannot spare enough to validate on. That takes a corpus of %d "
            "transcribed clips or %s words, or a set in data.valid.",
            FEWEST_UTTERANCES,
            f"{FEWEST_WORDS:,}",
        )
    elif ranking is None:
        logger.warning("There is no data.valid or data.valid_share, so nothing is validated or ranked.")
    elif len(ranking) < ENOUGH_UTTERANCES:
        logger.warning(
            "With %s to validate on, the choice of final/ and its scores rest largely on chance. %s gives more.",
            counted(len(ranking), "utterance"),
            "A larger data.valid" if config.data.valid else "A higher data.valid_share",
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
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    sizes = f"{trainable:,} trainable and {frozen:,} frozen parameters, {len(model.tokenizer):,} tokens"
    logger.info("Model %s: %s", type(model).__name__, sizes)
