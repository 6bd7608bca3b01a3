"""Builds a run's data and model from its config, afresh or from a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.audio.augment import Augmenter
from asr_train.checkpoint import layout
from asr_train.checkpoint.resume import require_same_run
from asr_train.config.schema import RunConfig
from asr_train.config.settings import OF_THE_UPDATES, is_under
from asr_train.config.stored import read_config
from asr_train.core.errors import UserError, counted, duration, some
from asr_train.core.schema import flatten
from asr_train.data import corpus as corpora
from asr_train.data.corpus import Corpus
from asr_train.data.formats.source import no_such_data
from asr_train.data.index.measured import Measurements
from asr_train.data.retries import RetryPolicy
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import TextEncoder
from asr_train.engine.base import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.export.obstacles import describe_exports
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber
from asr_train.longform.sampler import WindowSampler
from asr_train.models.contract import Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.sources import forget_branches
from asr_train.models.store.metadata import ModelMetadata, read_metadata
from asr_train.objectives.builder import RunContext, objective_builder
from asr_train.objectives.contract import Objective
from asr_train.run.learnt_settings import as_learnt_before, learn_from_targets, with_language_of_clips
from asr_train.run.prepare_model import as_started, fresh_model, movable_sources, resumed_model
from asr_train.run.prepare_tokenizer import fresh_tokenizer
from asr_train.run.provenance import training_record
from asr_train.scoring.verdict import ENOUGH_UTTERANCES
from asr_train.storage.files import cache_folder, read_json
from asr_train.storage.run_files import CONFIG, MEASURED

logger = logging.getLogger(__name__)

_HOURS_FROM_SCRATCH = 10
_AFTER_AN_OUTAGE = (
    "Restore it, and the same command goes on. If it is gone for good, add data.skip_missing=true to go on without it"
)


@dataclass(frozen=True)
class Prepared:
    model: Recogniser
    metadata: ModelMetadata
    objective: Objective
    sampler: Sampler
    valid: list[Corpus]
    transcriber: Transcriber | None
    augmenter: Augmenter
    identity: dict[str, Any]
    measured: Measurements
    retry_policy: RetryPolicy


class RunData(NamedTuple):
    train: list[Corpus]
    valid: list[Corpus]
    augmenter: Augmenter
    fingerprint: dict[str, Any]
    measured: Measurements


def open_data(config: RunConfig, checkpoint: Path | None, ranks: Ranks) -> RunData:
    """They must be those of the checkpoint, though some of their audio may be away."""
    began_in = checkpoint.absolute().parent.parent if checkpoint else Path(config.output_dir)
    measured = Measurements(began_in / MEASURED, checkpoint is not None)
    cache = cache_folder(config.data.cache_dir)
    with ranks.main_first():
        train, valid = corpora.open_corpora(config.data, cache, config.data.reindex and ranks.is_main, measured)
    augmenter = measured.augmenter(config.data.augment)
    fingerprint = _fingerprint(train, valid, augmenter)
    if checkpoint:
        require_same_run(checkpoint, {"fingerprint": fingerprint}, under="fingerprint.data", ids=measured.changed)
    if any(other != fingerprint for other in ranks.gather(fingerprint)):
        raise UserError("The ranks see different data. Every machine needs the same manifests and audio.")
    return RunData(train, valid, augmenter, fingerprint, measured)


@deferring()
def prepare(
    config: RunConfig,
    setup: EngineSetup,
    checkpoint: Path | None,
    ranks: Ranks,
    while_waiting: Callable[[], None] = lambda: None,
) -> Prepared:
    """The model's weights are deferred, for the engine to place. `while_waiting` is for outages of the audio."""
    forget_branches()
    if checkpoint:
        require_same_run(checkpoint, config.identity(), apart_from=movable_sources(config, checkpoint))
    elif config.init_from.path and not Path(config.init_from.path).exists():
        raise UserError(f"init_from.path: {no_such_data(config.init_from.path)}")
    train, valid, augmenter, fingerprint, measured = open_data(config, checkpoint, ranks)
    for corpus in valid:
        corpora.require_transcripts(corpus)
    if config.checkpoint.valid_set not in (None, *(corpus.name for corpus in valid)):
        raise UserError(f"checkpoint.valid_set: {config.checkpoint.valid_set} has no transcripts. Choose another.")
    if checkpoint:
        _log_changed_settings(config, checkpoint)
    identity = config.identity()  # of the command, which a resumed run is compared with
    config = as_learnt_before(config, checkpoint) if checkpoint else with_language_of_clips(config, train + valid)
    data = config.data
    if data.skip_missing and measured.absent_share > data.max_skipped_share:
        raise UserError(
            f"{measured.absent_share:.0%} of a corpus's audio cannot be read now: {some([*measured.absent], 1)}. "
            f"That is more than data.max_skipped_share={data.max_skipped_share:g}. Restore it, or raise the setting."
        )
    measured.warn(data.skip_missing)
    gone = set(measured.absent if data.skip_missing else ())
    retry_policy = RetryPolicy(data.retry_seconds, _AFTER_AN_OUTAGE, data.skip_missing, gone, while_waiting)

    builder = objective_builder(config.objective, _context(config, setup, checkpoint, ranks, measured, retry_policy))
    train = builder.label(train)
    if checkpoint:
        model, metadata = resumed_model(config, checkpoint)
    else:
        model, metadata = fresh_model(config, fresh_tokenizer(config, train, builder.needs_unchanged))
    text_encoder = TextEncoder.of(config.text, model)
    train = _usable(config, builder.corpora_for(model, train), valid, text_encoder, model)
    if not checkpoint and config.model.learnt_keys:
        metadata = learn_from_targets(config, model, metadata, train, text_encoder)
    start = partial(as_started, config, model, metadata) if checkpoint else lambda use: use(model, "init_from.path")
    objective = builder.build(model, start, train)
    fingerprint |= builder.fingerprint
    if checkpoint:
        require_same_run(checkpoint, {"fingerprint": fingerprint})

    model.train(objective.training_mode)  # before the sampler: what a clip costs may depend on the mode
    sampler = _sampler(config, train, text_encoder, model, objective)
    _log_summary(sampler, valid, model)
    decodes = valid or config.decoding != DecodingConfig()
    transcriber = Transcriber(model, config.decoding) if decodes else None
    language_model = config.decoding.lm and str(Path(config.decoding.lm).absolute())
    revisions = model.revisions | builder.revisions
    if any(other != revisions for other in ranks.gather(revisions)):
        raise UserError("The ranks found different commits of a pretrained model. Name one, as NAME@COMMIT.")
    decoding = asdict(config.decoding) | {"lm": language_model}
    metadata = replace(metadata, decoding=decoding, revisions=revisions, training=training_record(config, train))
    logger.info("%s", describe_exports(model))
    if not checkpoint:
        _warn_of_too_little_data(config, model, train, valid)
    identity |= {"fingerprint": fingerprint}
    return Prepared(
        model, metadata, objective, sampler, valid, transcriber, augmenter, identity, measured, retry_policy
    )


def _context(
    config: RunConfig,
    setup: EngineSetup,
    checkpoint: Path | None,
    ranks: Ranks,
    measured: Measurements,
    retry_policy: RetryPolicy,
) -> RunContext:
    return RunContext(
        folder=Path(config.output_dir),
        setup=setup,
        ranks=ranks,
        data=config.data,
        text=config.text,
        decoding=config.decoding,
        language=getattr(config.model, "language", None),
        loads_weights=bool(config.init_from.path),
        revisions=read_metadata(checkpoint / layout.MODEL).revisions if checkpoint else {},
        fingerprint=read_json(checkpoint / layout.META)["identity"].get("fingerprint", {}) if checkpoint else {},
        measured=measured,
        retry_policy=retry_policy,
    )


def _usable(
    config: RunConfig, train: list[Corpus], valid: list[Corpus], text_encoder: TextEncoder, model: Recogniser
) -> list[Corpus]:
    """The training sets without the rows that the model cannot learn from. Flaws in validation sets are warned of."""
    for corpus in train + valid:
        model.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=True)
    train = [corpora.select_for_training(corpus, config.data, text_encoder, model) for corpus in train]
    for corpus in train:
        corpora.require_enough(corpus, config.data)
    for corpus in valid:
        problems = [problem for _, problem in corpora.problems_of(corpus, text_encoder, model)]
        problems += [each for other in train for each in corpora.shared_between(other, corpus, speakers=False)]
        corpora.warn_of(f"{corpus.name} (validation)", problems, "scored despite ")
    return train


def _sampler(
    config: RunConfig, train: list[Corpus], text_encoder: TextEncoder, model: Recogniser, objective: Objective
) -> Sampler:
    windows = model.window_rules()
    if windows and objective.takes_windows:
        return WindowSampler(train, config.data, config.seed, text_encoder, model, windows)
    if windows:
        logger.info("objective=%s trains on single clips, without timestamps or prompts.", config.objective.name)
    return Sampler(train, config.data, config.seed, text_encoder, model, objective.repeats)


def _fingerprint(train: list[Corpus], valid: list[Corpus], augmenter: Augmenter) -> dict[str, Any]:
    recordings = {"data.augment": {"recordings": str(augmenter.fingerprint)}}
    return recordings | corpora.fingerprints("data.train", train) | corpora.fingerprints("data.valid", valid)


def _log_changed_settings(config: RunConfig, checkpoint: Path) -> None:
    before = flatten(read_config(checkpoint / CONFIG))
    for key, value in flatten(asdict(config)).items():
        if key != "resume" and before.get(key, value) != value:
            changes_result = is_under(key, OF_THE_UPDATES)
            level = logging.WARNING if changes_result else logging.INFO
            logger.log(level, "%s was %s, and is %s from here on.", key, before[key], value)


def _warn_of_too_little_data(config: RunConfig, model: Recogniser, train: list[Corpus], valid: list[Corpus]) -> None:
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


def _log_summary(sampler: Sampler, valid: list[Corpus], model: Recogniser) -> None:
    for corpus, share in zip(sampler.corpora, sampler.shares, strict=True):
        notes = f", {len(corpus.skipped)} skipped, {len(corpus.filtered)} filtered out"
        notes += f", {share:.1%} of each epoch" if len(sampler.corpora) > 1 else ""
        logger.info("Training data %s: %d utterances, %s%s", corpus.name, len(corpus), duration(corpus.seconds), notes)
    for corpus in valid:
        logger.info(
            "Validation data, %s: %s, %s", corpus.title, counted(len(corpus), "utterance"), duration(corpus.seconds)
        )
    if not valid:
        logger.warning("There is no data.valid or data.valid_share, so nothing is validated or ranked.")
    trainable, frozen = (sum(p.numel() for p in model.parameters() if p.requires_grad == on) for on in (True, False))
    sizes = f"{trainable:,} trainable and {frozen:,} frozen parameters, {len(model.tokenizer):,} tokens"
    logger.info("Model %s: %s", type(model).__name__, sizes)
