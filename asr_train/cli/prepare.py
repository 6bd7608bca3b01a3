"""Builds a run's data and model from its config, afresh or from a checkpoint."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml

from asr_train.audio.augment import Augmenter
from asr_train.checkpoint import layout
from asr_train.checkpoint.init_from import find_source, initialise, report
from asr_train.checkpoint.resume import require_same_run
from asr_train.cli.console import duration
from asr_train.config import RunConfig
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix, matching
from asr_train.core.schema import flatten
from asr_train.core.seeds import derive_seed
from asr_train.data import corpus as corpora
from asr_train.data.cache import cache_folder
from asr_train.data.corpus import Corpus
from asr_train.data.manifests.source import no_such_data
from asr_train.data.sampler import Sampler
from asr_train.data.targets import TextEncoder, learn_tokenizer
from asr_train.decoding.config import DecodingConfig
from asr_train.decoding.transcribe import Transcriber
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.families import model_class
from asr_train.models.folder import CARD, ModelCard, build_model, load_weights, read_card, read_weights
from asr_train.models.weights import read_safetensors
from asr_train.text.loading import load_tokenizer
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer, TokenizerConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    model: Recogniser
    card: ModelCard
    sampler: Sampler
    valid: list[Corpus]
    transcriber: Transcriber | None
    augmenter: Augmenter
    identity: dict[str, Any]


def prepare(config: RunConfig, checkpoint: Path | None, ranks: Ranks) -> Prepared:
    if checkpoint:
        require_same_run(checkpoint, config.identity())
    elif config.init_from.path and not Path(config.init_from.path).exists():
        raise UserError(f"init_from.path: {no_such_data(config.init_from.path)}")
    cache = cache_folder(config.data.cache_dir)
    with ranks.main_first():
        train, valid = corpora.open_corpora(config.data, cache, rebuild=config.data.reindex and ranks.is_main)
    for corpus in valid:
        corpora.require_transcripts(corpus)
    augmenter = Augmenter(config.data.augment)
    fingerprint = _fingerprint(train, valid, augmenter)
    if checkpoint:
        require_same_run(checkpoint, {"fingerprint": fingerprint})
        _log_changed_settings(config, checkpoint)
    if any(other != fingerprint for other in ranks.gather(fingerprint)):
        raise UserError("The ranks see different data. Every machine needs the same manifests and audio.")

    encoder = TextEncoder(config.text, _tokenizer(config, checkpoint, train, cache))
    model, card = _model(config, encoder.tokenizer, checkpoint)
    for corpus in train + valid:
        model.check_labels(corpus.index.meta["languages"], corpus.index.meta["tasks"], training=True)
    train = [corpora.select_for_training(corpus, config.data, encoder, model) for corpus in train]
    for corpus in train:
        corpora.require_enough(corpus, config.data)
    for corpus in valid:
        problems = [problem for _, problem in corpora.problems_of(corpus, encoder, model)]
        problems += [each for other in train for each in corpora.shared_between(other, corpus, speakers=False)]
        corpora.warn_of(f"{corpus.name} (validation)", problems, "scored despite ")
    sampler = Sampler(train, config.data, config.seed, encoder, model)
    _log_summary(sampler, valid, model)
    decodes = valid or config.decoding != DecodingConfig()
    transcriber = Transcriber(model, config.decoding) if decodes else None
    card = replace(
        card, decoding=asdict(config.decoding) | {"lm": config.decoding.lm and str(Path(config.decoding.lm).absolute())}
    )
    return Prepared(
        model, card, sampler, valid, transcriber, augmenter, config.identity() | {"fingerprint": fingerprint}
    )


def _fingerprint(train: list[Corpus], valid: list[Corpus], augmenter: Augmenter) -> dict[str, Any]:
    """By place rather than by name or path, so that data may be moved."""
    fingerprint: dict[str, Any] = {"data.augment": {"recordings": str(augmenter.fingerprint)}}
    for key, group in (("data.train", train), ("data.valid", valid)):
        fingerprint[key] = {"count": len(group)}
        fingerprint |= {f"{key}[{place}]": corpus.fingerprint for place, corpus in enumerate(group)}
    return fingerprint


def _tokenizer(config: RunConfig, checkpoint: Path | None, train: list[Corpus], cache: Path) -> Tokenizer:
    if checkpoint is None and (own := model_class(config.model.family).own_tokenizer(config.model)):
        if config.tokenizer != TokenizerConfig():
            raise UserError("This pretrained model brings its own tokenizer. Remove the tokenizer.* settings.")
        return own
    named = load_tokenizer(Path(config.tokenizer.path)) if config.tokenizer.path else None
    inherited = checkpoint / layout.MODEL if checkpoint else _source_of_vocabulary(config)
    if inherited is None:
        parts = [(corpus.index, corpus.chosen) for corpus in train]
        return named or learn_tokenizer(config.tokenizer, config.text, parts, cache)
    tokenizer = load_tokenizer(inherited)
    kind, is_characters = config.tokenizer.kind, isinstance(tokenizer, CharacterTokenizer)
    if (named and named.fingerprint != tokenizer.fingerprint) or (kind and (kind == "char") != is_characters):
        head = ",".join(model_class(config.model.family).vocabulary_weights)
        raise UserError(
            f"The weights in {inherited} belong to another tokenizer than the one that tokenizer.* asks for. Remove "
            f"those settings, or start a new run with a new output layer: init_from.excludes=[{head}]."
        )
    logger.info("The tokenizer is that of %s.", inherited)
    return tokenizer


def _source_of_vocabulary(config: RunConfig) -> Path | None:
    """The model that a run starts from decides the tokenizer, unless its output layers are excluded."""
    if not config.init_from.path or not ((source := find_source(config.init_from.path)) / CARD).exists():
        return None
    head = model_class(config.model.family).vocabulary_weights
    loaded = [
        name
        for name in (*read_safetensors(source), *read_card(source).left_out)
        if not has_prefix(name, config.init_from.excludes)
    ]
    return source if not head or any(has_prefix(name, head) for name in loaded) else None


def _model(config: RunConfig, tokenizer: Tokenizer, checkpoint: Path | None) -> tuple[Recogniser, ModelCard]:
    torch.manual_seed(derive_seed(config.seed, "weights"))
    card = replace(read_card(checkpoint / layout.MODEL), model=asdict(config.model)) if checkpoint else None
    if checkpoint and card:
        model = build_model(checkpoint / layout.MODEL, card, trust_code=True)  # the class is the config's own
    else:
        model = model_class(config.model.family).create(config.model, tokenizer, Origin())
    weights = model.train().weights(aliases=True)
    for name in matching(weights, config.model.freeze, "model.freeze"):
        weights[name].requires_grad_(False)
    if checkpoint is None or card is None:
        card = ModelCard(asdict(config.model), config.text)
        return model, initialise(model, card, config.init_from, config.checkpoint.excludes)
    excluded, path, folder = card.excluded, config.init_from.path, checkpoint / layout.MODEL
    if excluded and path and Path(path).exists() and not Path(excluded.source).exists():
        excluded = replace(excluded, source=str(find_source(path)))
    load_weights(model, read_weights(folder, Path(excluded.source) if excluded else None, model), folder)
    if card.left_out:
        report("Left out of checkpoints, and restored from their source", card.left_out)
    return model, replace(card, excluded=excluded)


def _log_changed_settings(config: RunConfig, checkpoint: Path) -> None:
    before = flatten(yaml.safe_load((checkpoint / layout.CONFIG).read_text(encoding="utf-8")))
    for key, value in flatten(asdict(config)).items():
        if key != "resume" and before.get(key, value) != value:
            changes_result = key.startswith(("optim.", "schedule.", "train.grad_clip"))
            level = logging.WARNING if changes_result else logging.INFO
            logger.log(level, "%s was %s, and is %s from here on.", key, before[key], value)


def _log_summary(sampler: Sampler, valid: list[Corpus], model: Recogniser) -> None:
    for corpus, share in zip(sampler.corpora, sampler.shares, strict=True):
        notes = f", {len(corpus.skipped)} skipped, {len(corpus.filtered)} filtered out"
        notes += f", {share:.1%} of each epoch" if len(sampler.corpora) > 1 else ""
        logger.info("Training data %s: %d utterances, %s%s", corpus.name, len(corpus), duration(corpus.seconds), notes)
    for corpus in valid:
        logger.info("Validation data %s: %d utterances, %s", corpus.name, len(corpus), duration(corpus.seconds))
    if not valid:
        logger.warning("There is no data.valid or data.valid_share, so nothing is validated or ranked.")
    trainable, frozen = (sum(p.numel() for p in model.parameters() if p.requires_grad == on) for on in (True, False))
    sizes = f"{trainable:,} trainable and {frozen:,} frozen parameters, {len(model.tokenizer):,} tokens"
    logger.info("Model %s: %s", type(model).__name__, sizes)
