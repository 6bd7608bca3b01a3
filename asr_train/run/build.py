"""Builds a run's data, model and objective from its config: anew, or from a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asr_train import longform
from asr_train.checkpoint import layout
from asr_train.checkpoint.config import InitConfig
from asr_train.checkpoint.init_from import initialise, report
from asr_train.checkpoint.resume import recorded_identity, require_same_data, require_same_run, warn_of_lost_settings
from asr_train.checkpoint.start import StartingPoint, without_logging
from asr_train.config.schema import RunConfig
from asr_train.config.settings import OF_THE_UPDATES, is_under
from asr_train.config.stored import read_config
from asr_train.core.errors import UserError
from asr_train.core.prefixes import matching
from asr_train.core.schema import flatten
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus
from asr_train.data.index.measured import Measurements
from asr_train.data.sampling.sampler import Sampler
from asr_train.data.targets import TextEncoder
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.export.formats import describe_exports
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.families.creating import create_model
from asr_train.models.language import model_language
from asr_train.models.locating import forget_branches
from asr_train.models.store.card import training_record
from asr_train.models.store.loading import is_gone, restore
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata
from asr_train.objectives.builder import ObjectiveBuilder, RunContext, objective_builder
from asr_train.objectives.contract import Objective
from asr_train.objectives.labelling import FINGERPRINT_KEY
from asr_train.run import auto_settings
from asr_train.run.auto_settings import Task
from asr_train.run.cuts import cut_long_clips
from asr_train.run.data import RunData, check_data, log_summary, open_data, reopen_data, usable, warn_of_too_little_data
from asr_train.run.keeping import with_kept_speech
from asr_train.run.languages import find_languages, restore_languages
from asr_train.run.model_state import (
    fresh_tokenizer,
    learn_from_targets,
    require_tokenizer,
    starting_state,
    starting_tokenizer,
)
from asr_train.run.self_labelling import with_labelled_speech
from asr_train.run.speech_check import decoding_for
from asr_train.run.starting_model import StartingModel
from asr_train.run.styling import Restyled, restyle, restyled_as_before
from asr_train.storage.paths import no_such_data
from asr_train.storage.retries import RetryPolicy
from asr_train.storage.run_files import CONFIG, MEASURED
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_AFTER_AN_OUTAGE = (
    "Restore it, and the same command goes on. If it is gone for good, add data.skip_missing=true to go on without it"
)


@dataclass(frozen=True)
class Run:
    """All of a run that does not depend on its engine. The model's weights are deferred, for the engine to place."""

    config: RunConfig  # with the values that were chosen for `auto`
    model: Recogniser
    metadata: ModelMetadata
    start: StartingPoint
    objective: Objective
    data: RunData
    valid: list[Corpus]  # the validation sets, with labels in the style that is trained on
    sampler: Sampler
    transcriber: Transcriber | None
    retry_policy: RetryPolicy
    fingerprint: dict[str, Any]  # of its data and of the objective's models, which must be the same on a resume


@deferring()
def build_run(
    config: RunConfig,
    setup: EngineSetup,
    checkpoint: Path | None,
    ranks: Ranks,
    while_waiting: Callable[[], None] = lambda: None,
) -> Run:
    """Builds a new run, or the one that resumes from `checkpoint`. `while_waiting` is for outages of the audio."""
    forget_branches()
    if checkpoint:
        return _resumed_run(config, setup, checkpoint, ranks, while_waiting)
    return _new_run(config, setup, ranks, while_waiting)


def _new_run(config: RunConfig, setup: EngineSetup, ranks: Ranks, while_waiting: Callable[[], None]) -> Run:
    if config.init_from.path and not Path(config.init_from.path).exists():
        raise UserError(f"init_from.path: {no_such_data(config.init_from.path)}")
    data = open_data(config, Measurements(Path(config.output_dir, MEASURED), resuming=False), ranks)
    check_data(config, data, ranks)
    state = starting_state(config, data.train + data.unlabelled + data.valid)
    context = _context(config, setup, ranks, data, state, while_waiting)
    builder = objective_builder(config.objective, context)
    config, task, data, labels = _with_the_starts_help(config, data, state, context)
    train = builder.label(labels.train)
    tokenizer = fresh_tokenizer(config, train, builder.needs_unchanged, context.language)
    model, metadata = _new_model(config, tokenizer, Origin(state=state))
    train = builder.corpora_for(model, train)
    start = _starting_point(config, model, metadata, context.fingerprint)
    train = cut_long_clips(train, model, start, config, context)
    find_languages(train, model, start, context)
    train = usable(config, train, labels.valid, model)
    config = auto_settings.with_the_rest_chosen(config, task, model, train, validates=bool(data.valid))
    builder.config = config.objective
    model.calibrate(ranks.device)
    metadata = learn_from_targets(config, model, metadata, train, TextEncoder.of(config.text, model))
    run = _with_objective(config, builder, model, metadata, data, labels, train)
    warn_of_too_little_data(config, model, train, data.valid)
    return run


def _with_the_starts_help(
    config: RunConfig, data: RunData, state: dict[str, Any], context: RunContext
) -> tuple[RunConfig, Task, RunData, Restyled]:
    """All that needs the starting model's transcripts. That model is freed when this returns."""
    open_start = partial(_whole_start, auto_settings.without_open_lora(config), state)
    start = StartingModel(open_start, context, data.train + data.unlabelled)
    data = with_labelled_speech(data, start, config)
    start.train = data.train
    task = Task.DOMAIN
    if auto_settings.leaves_a_choice(config):
        task = auto_settings.task_of(start)
    config = auto_settings.with_lora_chosen(config, task, start)
    data = with_kept_speech(data, start)
    return config, task, data, restyle(data.train, data.valid, start, config)


def _resumed_run(
    config: RunConfig, setup: EngineSetup, checkpoint: Path, ranks: Ranks, while_waiting: Callable[[], None]
) -> Run:
    stored = read_metadata(checkpoint / layout.MODEL)
    require_same_run(checkpoint, config.identity(), apart_from=_movable_settings(config, stored))
    data = reopen_data(config, checkpoint, ranks)
    check_data(config, data, ranks)
    _log_changed_settings(config, checkpoint)
    warn_of_lost_settings(checkpoint)
    context = replace(
        _context(config, setup, ranks, data, stored.state, while_waiting),
        resumed_from=layout.run_of(checkpoint),
        revisions=stored.revisions,
        fingerprint=recorded_identity(checkpoint).get("fingerprint", {}),
    )
    builder = objective_builder(config.objective, context)
    no_start = StartingModel(lambda: None, context, data.train)
    data = with_kept_speech(with_labelled_speech(data, no_start, config), no_start)
    labels = restyled_as_before(data.train, data.valid, context)
    train = builder.label(labels.train)
    model, metadata = _resumed_model(config, checkpoint, stored)
    train = builder.corpora_for(model, train)
    start = _starting_point(config, model, metadata, context.fingerprint)
    train = cut_long_clips(train, model, start, config, context)
    restore_languages(train, model, start, context)
    train = usable(config, train, labels.valid, model)
    require_same_data(checkpoint, builder.fingerprint, FINGERPRINT_KEY)
    return _with_objective(config, builder, model, metadata, data, labels, train)


def _with_objective(
    config: RunConfig,
    builder: ObjectiveBuilder,
    model: Recogniser,
    metadata: ModelMetadata,
    data: RunData,
    labels: Restyled,
    train: list[Corpus],
) -> Run:
    """Completes a run, new or resumed, whose model is built. `train` has the rows that it learns from."""
    context = builder.run
    start = _starting_point(config, model, metadata, context.fingerprint)
    objective = builder.build(model, start, train)
    model.train(objective.training_mode)  # before the sampler: what a clip costs may depend on the mode
    text_encoder = TextEncoder.of(config.text, model)
    sampler = longform.create_sampler(
        train,
        config.data,
        config.seed,
        text_encoder,
        model,
        repeats=objective.repeats,
        single_clips=not objective.takes_windows,
    )
    log_summary(sampler, data.valid, model)
    decoding_config = decoding_for(config.decoding, train, context.ranks, metadata.decoding.get("speech_detector"))
    transcriber = None
    if data.valid or config.data.unlabelled or config.decoding != DecodingConfig():
        transcriber = Transcriber(model, decoding_config)
    revisions = model.revisions | builder.revisions
    if any(other != revisions for other in context.ranks.gather(revisions)):
        raise UserError("The ranks found different commits of a pretrained model. Name one, as NAME@COMMIT.")
    decoding = asdict(decoding_config)
    if config.decoding.lm:
        decoding["lm"] = str(Path(config.decoding.lm).absolute())
    record = training_record(flatten(asdict(config)), config.data, train, model.default_language)
    logger.info("%s", describe_exports(model, decoding_config))
    return Run(
        config=config,
        model=model,
        metadata=replace(metadata, decoding=decoding, revisions=revisions, training=record),
        start=start,
        objective=objective,
        data=data,
        valid=labels.valid,
        sampler=sampler,
        transcriber=transcriber,
        retry_policy=context.retry_policy,
        fingerprint=data.fingerprint | labels.fingerprint | builder.fingerprint,
    )


def _context(
    config: RunConfig,
    setup: EngineSetup,
    ranks: Ranks,
    data: RunData,
    state: dict[str, Any],
    while_waiting: Callable[[], None],
) -> RunContext:
    skip_missing = config.data.skip_missing
    gone = set(data.measured.absent) if skip_missing else set()
    return RunContext(
        folder=Path(config.output_dir),
        setup=setup,
        ranks=ranks,
        data=config.data,
        text=config.text.normaliser,
        decoding=config.decoding,
        language=model_language(config.model, state),
        loads_weights=bool(config.init_from.path),
        measured=data.measured,
        retry_policy=RetryPolicy(config.data.retry_seconds, _AFTER_AN_OUTAGE, skip_missing, gone, while_waiting),
    )


def _new_model(config: RunConfig, tokenizer: Tokenizer, origin: Origin) -> tuple[Recogniser, ModelMetadata]:
    torch.manual_seed(derive_seed(config.seed, "weights"))
    model = create_model(config.model, tokenizer, origin)
    _freeze(config, model)
    metadata = ModelMetadata(asdict(config.model), config.text.normaliser)
    return model, initialise(model, metadata, config.init_from, config.checkpoint.excludes)


def _whole_start(config: RunConfig, state: dict[str, Any]) -> Recogniser | None:
    """The start with the vocabulary that it came with, if it can transcribe as it is."""
    if config.tokenizer.kind or config.tokenizer.path or config.init_from.excludes:
        return None
    with without_logging():
        tokenizer, _ = starting_tokenizer(config)
        if tokenizer is None:
            return None
        model, _ = _new_model(config, tokenizer, Origin(state=state))
    if model.named_heads() and (config.init_from.path or model.is_wholly_pretrained):
        return model.eval()
    return None


def _starting_point(
    config: RunConfig, model: Recogniser, metadata: ModelMetadata, fingerprint: dict[str, Any]
) -> StartingPoint:
    """The run's start, which is built as a new run's model is, but from the sources and commits that it recorded."""
    sources = metadata.sources if metadata.left_in_sources else {}
    origin = Origin(sources, revisions=metadata.revisions | model.revisions, state=metadata.state)
    if _only_names_a_moved_source(config.init_from.path, sources):
        config = replace(config, init_from=InitConfig())

    def build() -> Recogniser:
        copy, _ = _new_model(config, model.tokenizer, origin)
        return copy

    setting = None
    if config.init_from.path:
        setting = "init_from.path"
    elif config.model.source_keys:
        setting = f"model.{config.model.source_keys[0]}"
    return StartingPoint(build, setting, fingerprint)


def _only_names_a_moved_source(init_path: str | None, sources: dict[str, str]) -> bool:
    """A resume may give the new place of its pretrained model as init_from.path."""
    if not init_path or Path(init_path, METADATA).exists():
        return False
    return Path(init_path).resolve() in [Path(each).resolve() for each in sources.values()]


def _resumed_model(config: RunConfig, checkpoint: Path, stored: ModelMetadata) -> tuple[Recogniser, ModelMetadata]:
    torch.manual_seed(derive_seed(config.seed, "weights"))
    folder = checkpoint / layout.MODEL
    settings = [f"model.{key}" for key in _place_keys(config)] + ["init_from.path"]
    model, metadata = restore(
        folder,
        replace(stored, model=asdict(config.model)),
        trust_code=True,  # the class is the config's own
        moved=_source_places(config, checkpoint, stored),
        remedy=" or ".join(f"{setting}=PATH" for setting in settings),
    )
    require_tokenizer(config, model.tokenizer, folder)
    if metadata.left_out:
        report("Left out of checkpoints, and restored from their source", metadata.left_out)
    _freeze(config, model)
    return model, metadata


def _source_places(config: RunConfig, checkpoint: Path, stored: ModelMetadata) -> list[str]:
    """The present place of each source of the weights that a checkpoint leaves out, in the order of its record."""
    init_path = config.init_from.path
    if init_path and not Path(init_path).exists():  # the run's first command may still name the old place
        init_path = None
    init_has_changed = init_path != flatten(read_config(checkpoint / CONFIG)).get("init_from.path")
    keys = _place_keys(config)
    places = []
    if stored.left_in_sources:
        for part, recorded in stored.sources.items():
            place = recorded
            if keys:
                key = part if part in keys else keys[0]
                named = getattr(config.model, key)
                place = _place(recorded, named, named != stored.model.get(key))
            if is_gone(place) and init_has_changed and not stored.excluded:
                place = _place(place, init_path, True)
            places.append(place)
    if stored.excluded:
        places.append(_place(stored.excluded.source, init_path, init_has_changed))
    return places


def _place(recorded: str, named: str | None, has_changed: bool) -> str:
    """A source's place: the one that its setting names, if that is new or has moved along with the project."""
    if named and (has_changed or (is_gone(recorded) and Path(named).exists())):
        return named
    return recorded


def _movable_settings(config: RunConfig, stored: ModelMetadata) -> list[str]:
    """The settings that a resumed run may change, because hashes check the new place or the old one is gone."""
    has_moved = any(getattr(config.model, key) != stored.model.get(key) for key in _place_keys(config))
    if has_moved and (stored.left_in_sources or any(map(is_gone, stored.sources.values()))):
        return [f"model.{key}" for key in config.model.source_keys]
    return []


def _place_keys(config: RunConfig) -> list[str]:
    return [key for key in config.model.source_keys if key != "revision"]


def _freeze(config: RunConfig, model: Recogniser) -> None:
    weights = model.train().weights(aliases=True)
    for name in matching(weights, config.model.freeze, "model.freeze"):
        weights[name].requires_grad_(False)


def _log_changed_settings(config: RunConfig, checkpoint: Path) -> None:
    before = flatten(read_config(checkpoint / CONFIG))
    for key, value in flatten(asdict(config)).items():
        if key != "resume" and before.get(key, value) != value:
            level = logging.WARNING if is_under(key, OF_THE_UPDATES) else logging.INFO
            logger.log(level, "%s was %s, and is %s from here on.", key, before[key], value)
