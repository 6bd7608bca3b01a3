"""What a new run finds in its starting model and its data: its tokenizer, and its model's state."""

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from asr_train.checkpoint import layout
from asr_train.checkpoint.layout import find_source
from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError, some
from asr_train.core.prefixes import has_prefix
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.formats.layouts import locale_in_name
from asr_train.data.targets import TextEncoder, learn_tokenizer, unknown_characters
from asr_train.models.contract import Recogniser
from asr_train.models.families.creating import find_family
from asr_train.models.language import model_language
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata
from asr_train.models.store.weights import read_safetensors
from asr_train.storage.files import cache_folder
from asr_train.storage.run_files import CHECKPOINTS
from asr_train.text import growth
from asr_train.text.loading import load_tokenizer
from asr_train.text.normalise import Normaliser
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer, other_case

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 5_000  # of each corpus, from which the case and the longer tokens are chosen


def starting_state(config: RunConfig, corpora: list[Corpus]) -> dict[str, Any]:
    """The state that a new run's model is built with.

    A model that needs a language gets the one in the names of the clips that have none, if they agree.
    """
    if model_language(config.model, {}):
        return {}
    indices = [corpus.index for corpus in corpora if None in corpus.index.meta["languages"]]
    locales = (locale_in_name(row) for index in indices for row in index if not row.language)
    language = next(locales, None)
    if not (language and find_family(config.model.family).needs_language(config.model)):
        return {}
    if any(other != language for other in locales):
        return {}
    logger.info("The model's language is %s, as the clips' names say.", language)
    return {"language": language}


def learn_from_targets(
    config: RunConfig, model: Recogniser, metadata: ModelMetadata, train: list[Corpus], text_encoder: TextEncoder
) -> ModelMetadata:
    """Lets a new run's model complete its state, and returns the metadata with that state."""

    def target_tokens() -> set[int | None]:
        tokens: set[int | None] = set()
        for corpus in train:
            tokens |= text_encoder.used_tokens(corpus.index)
        return tokens

    model.learn_state(target_tokens, _state_of_source(config))
    return replace(metadata, state=model.stored_state())


def _state_of_source(config: RunConfig) -> dict[str, Any]:
    if not config.init_from.path:
        return {}
    source = find_source(config.init_from.path)
    if not (source / METADATA).is_file():
        return {}
    return read_metadata(source).state


def fresh_tokenizer(
    config: RunConfig, train: list[Corpus], must_stay: Callable[[Tokenizer], bool], language: str | None
) -> Tokenizer:
    """The tokenizer of a new run, whose model has this language.

    `must_stay` says whether the objective needs a starting model's tokenizer as it is.
    """
    normaliser = config.text.assuming(language)
    start, source = starting_tokenizer(config)
    if start is None:
        return _named(config) or _learnt(config, train, normaliser)
    may_change = config.tokenizer.grow and _trains_its_output_layers(config) and not must_stay(start)
    if not may_change:
        require_tokenizer(config, start, source)
        _say_whose(source)
        return start
    tokenizer = _replacement(config, train, start, normaliser)
    if tokenizer is None:
        _say_whose(source)
        tokenizer = _grown(start, train, normaliser)
    _say_what_changed(start, tokenizer, source)
    return tokenizer


def _grown(start: Tokenizer, train: list[Corpus], normaliser: Normaliser) -> Tokenizer:
    """The tokenizer, changed so that it spells the transcripts, and in no more tokens than a model can write."""
    samples = [_sample(corpus, normaliser) for corpus in train]
    if isinstance(start, PretrainedTokenizer) and start.leading_space:  # Whisper's, which lacks no character
        return growth.with_scripts(start, samples)
    sample = list(chain(*samples))
    tokenizer = growth.in_the_case_of(start, sample)
    encoder = TextEncoder(normaliser, tokenizer)
    missing: set[str] = set()
    for corpus in train:
        missing.update(unknown_characters(corpus.index, corpus.chosen, encoder))
    if missing:
        tokenizer = tokenizer.extended(sorted(missing))
    if isinstance(tokenizer, PretrainedTokenizer):
        return growth.with_merges(tokenizer, missing, sample)
    return tokenizer


def _sample(corpus: Corpus, normaliser: Normaliser) -> list[growth.Speech]:
    """Transcripts from all over a corpus, with the lengths of their audio."""
    index = corpus.index
    rows = np.flatnonzero(corpus.chosen & (index.samples > 0))
    sample = []
    for row in rows[:: 1 + len(rows) // _SAMPLE_ROWS].tolist():
        utterance = index[row]
        text = normaliser(utterance.text or "", utterance.language)
        if text:
            sample.append(growth.Speech(text, int(index.samples[row]) / SAMPLE_RATE, utterance.language))
    return sample


def _replacement(config: RunConfig, train: list[Corpus], start: Tokenizer, normaliser: Normaliser) -> Tokenizer | None:
    """The tokenizer that the settings ask for, unless the starting model's is such a one."""
    asked = config.tokenizer
    kind, size = start.learnt_as
    if not asked.kind or (kind, size) == (asked.kind, asked.vocab_size):
        return _named(config)
    learnt = _learnt(config, train, normaliser)
    # Too little text leaves a tokenizer below vocab_size. Another one is then worth its new rows only if it is larger.
    is_no_better = kind == asked.kind and (learnt.learnt_as[1] or 0) <= (size or 0) < (asked.vocab_size or 0)
    if is_no_better:
        return None
    return learnt


def require_tokenizer(config: RunConfig, tokenizer: Tokenizer, source: object) -> None:
    """Refuses settings that ask for another tokenizer, for weights whose vocabulary cannot change."""
    named = _named(config)
    kind = config.tokenizer.kind
    is_characters = isinstance(tokenizer, CharacterTokenizer)
    names_another = named and named.fingerprint != tokenizer.fingerprint
    is_of_another_kind = kind and (kind == "char") != is_characters
    if names_another or is_of_another_kind:
        raise UserError(
            f"The weights in {source} belong to another tokenizer than the one that tokenizer.* asks for. Remove "
            "those settings, or start a new run with a new output layer: "
            f"{_excluding_the_output_layers(config, source)}."
        )


def starting_tokenizer(config: RunConfig) -> tuple[Tokenizer | None, object]:
    """The tokenizer of the output layers that the run starts with, if they are trained ones, and its source."""
    family = find_family(config.model.family)
    asked = config.tokenizer
    own = family.own_tokenizer(config.model)
    if own and (asked.kind or asked.path):
        remedy = "Remove the tokenizer.* settings"
        if "new_head" in vars(config.model):
            remedy += ", or set model.new_head=true"
        raise UserError(f"This pretrained model brings its own tokenizer. {remedy}.")
    source = _source_of_vocabulary(config)
    if source and (not own or _vocabulary_weights(config)):
        inherited = load_tokenizer(source)
        if not own or _has_grown_from(inherited, own):
            return inherited, source
    return own, "the pretrained model"


def _has_grown_from(tokenizer: Tokenizer, own: Tokenizer) -> bool:
    """Whether it is a pretrained model's own, which may have gained tokens, swapped its case or given up a few."""
    pairs = zip(tokenizer.pieces(), own.pieces(), strict=False)
    same = sum(piece.lower() == other.lower() for piece, other in pairs)
    return len(tokenizer) >= len(own) and same >= 0.9 * len(own)


def _source_of_vocabulary(config: RunConfig) -> Path | None:
    """The model folder in `init_from.path`, which decides the tokenizer unless its output layers are excluded."""
    if not config.init_from.path:
        return None
    source = find_source(config.init_from.path)
    if not (source / METADATA).exists():
        return None
    head = _vocabulary_weights(config)
    stored = _weight_names(source)
    loaded = [name for name in stored if has_prefix(name, head) and not has_prefix(name, config.init_from.excludes)]
    if loaded and has_prefix(head[0], config.init_from.excludes):  # for a CTC model, that alone gives a new vocabulary
        logger.warning(
            "init_from.excludes leaves out only some output layers, so the others keep the vocabulary of %s. "
            "For a new vocabulary, set %s.",
            source,
            _excluding_the_output_layers(config, source),
        )
    if not head or loaded:
        return source
    return None


def _weight_names(folder: Path) -> list[str]:
    return [*read_safetensors(folder), *read_metadata(folder).left_out]


def _excluding_the_output_layers(config: RunConfig, source: object) -> str:
    """The argument that excludes the source's output layers."""
    prefixes = list(_vocabulary_weights(config))
    if isinstance(source, Path) and (source / METADATA).is_file():
        # A family also lists heads that the source may lack, and a prefix that matches nothing would be refused.
        stored = _weight_names(source)
        prefixes = [prefix for prefix in prefixes if any(has_prefix(name, [prefix]) for name in stored)]
    return f"init_from.excludes=[{','.join(prefixes)}]"


def _trains_its_output_layers(config: RunConfig) -> bool:
    head = _vocabulary_weights(config)
    frozen = config.model.freeze
    is_frozen = any(has_prefix(each, frozen) for each in head) or any(has_prefix(each, head) for each in frozen)
    return bool(head) and not is_frozen


def _vocabulary_weights(config: RunConfig) -> tuple[str, ...]:
    return find_family(config.model.family).vocabulary_weights(config.model)


def _named(config: RunConfig) -> Tokenizer | None:
    if not config.tokenizer.path:
        return None
    path = Path(config.tokenizer.path)
    is_run = (path / CHECKPOINTS).is_dir() or (path / layout.META).is_file()
    if is_run:
        path = layout.find_model_folder(str(path))
    return load_tokenizer(path)


def _learnt(config: RunConfig, train: list[Corpus], normaliser: Normaliser) -> Tokenizer:
    parts = [(corpus.index, corpus.chosen) for corpus in train]
    return learn_tokenizer(config.tokenizer, normaliser, parts, cache_folder(config.data.cache_dir))


def _say_whose(source: object) -> None:
    if isinstance(source, Path):
        logger.info("The tokenizer is that of %s.", source)


def _say_what_changed(old: Tokenizer, new: Tokenizer, source: object) -> None:
    if new is old:
        return
    before = set(old.pieces())
    pairs = zip(old.pieces(), new.pieces(), strict=False)
    swapped = {piece for piece, now in pairs if now != piece and now == other_case(piece)}
    if swapped:
        logger.info("Vocabulary: %d tokens are now written in the transcripts' case.", len(swapped))
        before = (before - swapped) | set(map(other_case, swapped))
    after = set(new.pieces())
    added = sorted(after - before)
    dropped = sorted(before - after)
    if added or dropped:
        logger.info("Vocabulary: %d tokens keep their weights from %s.", len(before & after), source)
    for what, pieces in (("added", added), ("dropped", dropped)):
        if pieces:
            logger.info("Vocabulary: %d %s: %s", len(pieces), what, some(list(map(repr, pieces)), 40))
