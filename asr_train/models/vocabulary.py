"""Carries output layers and embeddings over to another tokenizer."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from anyascii import anyascii
from torch import Tensor, nn

from asr_train.models import hf, hub
from asr_train.models.deferred import value_of
from asr_train.text.tokenizers import Tokenizer, other_case

_MARGIN = 4.0  # by which a new token's logit starts below that of the tokens it is made from
_LIKENESS = 0.9  # of its row to theirs. At 1, it would tie with them in a layer without a bias


@dataclass(frozen=True)
class VocabularyChange:
    """The change of a model's weights from one tokenizer to another.

    A token that both have keeps its row. A new one gets a lower bias, and the mean of the old rows that spell it: as it
    is, in the other case, or else by its sound in Latin letters. So the model hears a new script from the first step.
    A mean is never above the highest of its parts, so it writes no new token until it has been trained.
    """

    old: Tokenizer
    new: Tokenizer
    # For a network whose blank lies among the old tokens: its row, which moves behind the new ones, and the number of
    # the network's classes. The rows after those, such as a TDT's durations, stay last.
    blank: int | None = None
    classes: int | None = None

    def apply(self, weight: Tensor, axis: int = 0) -> Tensor:
        """The weight with an entry along `axis` for each new token, and then the special ones, such as the blank's."""
        weight = weight.float().movedim(axis, 0)
        if self.blank is None:
            specials = weight[len(self.old) :]
        else:
            specials = torch.cat([weight[[self.blank]], weight[self.classes :]])
        return torch.cat([self._token_rows(weight), specials]).movedim(0, axis).contiguous()

    def apply_to(self, network: nn.Module, axes: Mapping[str, int]) -> None:
        """Replaces these weights of a network, each along its axis. Tied ones stay tied."""
        replacements: dict[Tensor, nn.Parameter] = {}
        for name, axis in axes.items():
            weight = network.get_parameter(name)
            if weight not in replacements:
                replacements[weight] = nn.Parameter(self.apply(value_of(weight), axis))
            set_weight(network, name, replacements[weight])

    def _token_rows(self, weight: Tensor) -> Tensor:
        old_pieces = list(self.old.pieces())
        new_pieces = self.new.pieces()
        for token, (old, new) in enumerate(zip(old_pieces, new_pieces, strict=False)):
            if new != old and new == other_case(old):  # the same token, rewritten
                old_pieces[token] = new
        old_tokens = {piece: token for token, piece in enumerate(old_pieces)}
        overall_mean = weight[: len(self.old)].mean(0)
        rows = []
        for token, piece in enumerate(new_pieces):
            if old_pieces[token : token + 1] == [piece]:  # a pretrained head may have several rows without text
                rows.append(weight[token])
            elif piece in old_tokens:
                rows.append(weight[old_tokens[piece]])
            else:
                rows.append(_new_row(_related(piece, old_tokens), weight, overall_mean))
        return torch.stack(rows)


def _new_row(related: list[int], weight: Tensor, overall_mean: Tensor) -> Tensor:
    row = overall_mean
    if related:
        row = overall_mean.lerp(weight[related].mean(0), _LIKENESS)
    is_bias = weight.ndim == 1
    if is_bias:
        return row - _MARGIN
    return row


def _related(piece: str, tokens: Mapping[str, int]) -> list[int]:
    """The tokens that are most like a piece. Empty if none are."""
    sound = anyascii(piece)
    for text in (piece, piece.swapcase(), sound.lower(), sound.upper()):
        spelling = _spelling(text, tokens)
        if spelling:
            return spelling
    return []


def _spelling(text: str, tokens: Mapping[str, int]) -> list[int]:
    """The text as the longest pieces that it goes on with, in turn. Empty if they cannot spell it."""
    spelling = []
    while text:
        length = next((length for length in range(len(text), 0, -1) if text[:length] in tokens), 0)
        if not length:
            return []
        spelling.append(tokens[text[:length]])
        text = text[length:]
    return spelling


def set_weight(network: nn.Module, name: str, weight: nn.Parameter) -> None:
    parent, _, key = name.rpartition(".")
    setattr(network.get_submodule(parent), key, weight)


def size_of(hub_config: Any) -> int:
    """The size of the vocabulary in a config of transformers. 0 for an encoder without a head."""
    return hub_config.get_text_config(decoder=True).vocab_size or 0


def set_size(hub_config: Any, size: int) -> None:
    """Sets the size of the vocabulary, in each sub-config that repeats it too."""
    before = size_of(hub_config)
    for each in hub.with_sub_configs(hub_config):
        if (getattr(each, "vocab_size", -1) or 0) == before:
            each.vocab_size = size


def axes(auto_class: str, hub_config: Any) -> dict[str, int]:
    """The weights of a transformers model whose shape depends on the vocabulary, each with the axis that does.

    Tied ones have all of their names.
    """
    smaller = _shapes(auto_class, hub_config, size_of(hub_config) + 1)
    larger = _shapes(auto_class, hub_config, size_of(hub_config) + 2)
    found = {}
    for name, shape in smaller.items():
        for axis, size in enumerate(shape):
            if size != larger[name][axis]:
                found[name] = axis
    return found


def _shapes(auto_class: str, hub_config: Any, size: int) -> dict[str, torch.Size]:
    resized = copy.deepcopy(hub_config)
    set_size(resized, size)
    with torch.random.fork_rng(devices=()), torch.device("meta"):
        empty = getattr(hf.transformers(), auto_class).from_config(resized, trust_remote_code=False)
    return {name: weight.shape for name, weight in empty.named_parameters(remove_duplicate=False)}
