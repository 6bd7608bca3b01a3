"""Chooses a new run's tokenizer: its starting model's, grown if need be, or one that is named or learnt."""

import logging
from collections.abc import Callable
from pathlib import Path

from asr_train.checkpoint import layout
from asr_train.checkpoint.init_from import find_source
from asr_train.config.schema import RunConfig
from asr_train.core.errors import UserError, some
from asr_train.core.prefixes import has_prefix
from asr_train.data.corpus import Corpus
from asr_train.data.targets import TextEncoder, learn_tokenizer, unknown_characters
from asr_train.models.families import model_class
from asr_train.models.store.metadata import METADATA, read_metadata
from asr_train.models.store.weights import read_safetensors
from asr_train.storage.files import cache_folder
from asr_train.storage.run_files import CHECKPOINTS
from asr_train.text.loading import load_tokenizer
from asr_train.text.tokenizers import CharacterTokenizer, Tokenizer

logger = logging.getLogger(__name__)


def fresh_tokenizer(config: RunConfig, train: list[Corpus], must_stay: Callable[[Tokenizer], bool]) -> Tokenizer:
    """`must_stay` says whether the objective needs a starting model's tokenizer as it is."""
    asked = config.tokenizer
    start, source = _starting_tokenizer(config)
    if start is None:
        return _named(config) or _learnt(config, train)
    may_change = asked.grow and _trains_its_output_layers(config) and not must_stay(start)
    if not may_change:
        require_tokenizer(config, start, source)
    elif other := _replacement(config, train, start):
        _say_what_changed(start, other, source)
        return other
    if isinstance(source, Path):
        logger.info("The tokenizer is that of %s.", source)
    if not may_change:
        return start
    encoder = TextEncoder(config.text.assuming(getattr(config.model, "language", None)), start)
    missing = {each for corpus in train for each in unknown_characters(corpus.index, corpus.chosen, encoder)}
    grown = start.extended(sorted(missing)) if missing else start
    _say_what_changed(start, grown, source)
    return grown


def _replacement(config: RunConfig, train: list[Corpus], start: Tokenizer) -> Tokenizer | None:
    """The tokenizer that the settings ask for, unless the starting model's is such a one."""
    asked = config.tokenizer
    (kind, size) = start.learnt_as
    if not asked.kind or (kind, size) == (asked.kind, asked.vocab_size):
        return _named(config)
    learnt = _learnt(config, train)
    # Too little text leaves a tokenizer below vocab_size. Another one is then worth its new rows only if it is larger.
    is_no_better = kind == asked.kind and (learnt.learnt_as[1] or 0) <= (size or 0) < (asked.vocab_size or 0)
    if is_no_better:
        return None
    return learnt


def require_tokenizer(config: RunConfig, tokenizer: Tokenizer, source: object) -> None:
    """For weights whose vocabulary cannot change."""
    named = _named(config)
    kind = config.tokenizer.kind
    is_characters = isinstance(tokenizer, CharacterTokenizer)
    if (named and named.fingerprint != tokenizer.fingerprint) or (kind and (kind == "char") != is_characters):
        raise UserError(
            f"The weights in {source} belong to another tokenizer than the one that tokenizer.* asks for. Remove "
            "those settings, or start a new run with a new output layer: "
            f"{_excluding_the_output_layers(config, source)}."
        )


def _starting_tokenizer(config: RunConfig) -> tuple[Tokenizer | None, object]:
    """That of the output layers which the run starts with, if they are trained ones, and where it is from."""
    family = model_class(config.model.family)
    asked = config.tokenizer
    own = family.own_tokenizer(config.model)
    if own and (asked.kind or asked.path):
        other_way = ", or set model.new_head=true" * hasattr(config.model, "new_head")
        raise UserError(f"This pretrained model brings its own tokenizer. Remove the tokenizer.* settings{other_way}.")
    source = _source_of_vocabulary(config)
    if source and (not own or _vocabulary_weights(config)):
        inherited = load_tokenizer(source)
        if not own or inherited.pieces()[: len(own)] == own.pieces():  # a pretrained head that has grown
            return inherited, source
    return own, "the pretrained model"


def _source_of_vocabulary(config: RunConfig) -> Path | None:
    """The model that a run starts from decides the tokenizer, unless its output layers are excluded."""
    if not config.init_from.path or not ((source := find_source(config.init_from.path)) / METADATA).exists():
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
    """A family also lists heads that the source may lack, and a prefix that matches nothing would be refused."""
    head = _vocabulary_weights(config)
    stored = _weight_names(source) if isinstance(source, Path) and (source / METADATA).is_file() else head
    return f"init_from.excludes=[{','.join(each for each in head if any(has_prefix(name, [each]) for name in stored))}]"


def _trains_its_output_layers(config: RunConfig) -> bool:
    head = _vocabulary_weights(config)
    frozen = config.model.freeze
    is_frozen = any(has_prefix(each, frozen) for each in head) or any(has_prefix(each, head) for each in frozen)
    return bool(head) and not is_frozen


def _vocabulary_weights(config: RunConfig) -> tuple[str, ...]:
    return model_class(config.model.family).vocabulary_weights_for(config.model)


def _named(config: RunConfig) -> Tokenizer | None:
    if not config.tokenizer.path:
        return None
    path = Path(config.tokenizer.path)
    is_run = (path / CHECKPOINTS).is_dir() or (path / layout.META).is_file()
    return load_tokenizer(layout.find_model_folder(str(path)) if is_run else path)


def _learnt(config: RunConfig, train: list[Corpus]) -> Tokenizer:
    normaliser = config.text.assuming(getattr(config.model, "language", None))
    parts = [(corpus.index, corpus.chosen) for corpus in train]
    return learn_tokenizer(config.tokenizer, normaliser, parts, cache_folder(config.data.cache_dir))


def _say_what_changed(old: Tokenizer, new: Tokenizer, source: object) -> None:
    before = set(old.pieces())
    after = set(new.pieces())
    added = sorted(after - before)
    dropped = sorted(before - after)
    if added or dropped:
        logger.info("Vocabulary: %d tokens keep their weights from %s.", len(before & after), source)
    for what, pieces in (("added", added), ("dropped", dropped)):
        if pieces:
            logger.info("Vocabulary: %d %s: %s", len(pieces), what, some(list(map(repr, pieces)), 40))
    letters = "".join(piece for piece in before if len(piece) == 1 and piece.lower() != piece.upper())
    case = "upper" if letters.isupper() else "lower" if letters.islower() else None
    if case and any(len(piece) == 1 and piece.swapcase() in before for piece in added):
        logger.warning(
            "The starting model writes only %s case, and the transcripts do not. It must now learn the other letters. "
            "If case does not matter to you, text.case=%s in a new run keeps more of what it knows.",
            case,
            case,
        )
