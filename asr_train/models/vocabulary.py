"""Carries the rows of an output layer or an embedding over to another tokenizer."""

import torch
from torch import Tensor

from asr_train.text.tokenizers import Tokenizer

_MARGIN = 4.0  # by which a new token's logit starts below that of the tokens it is made from


def carried_rows(weight: Tensor, old: Tokenizer, new: Tokenizer) -> Tensor:
    """[len(old) + specials, ...] -> [len(new) + specials, ...]. The specials, such as CTC's blank, come last.

    A token that both have keeps its row. A new one gets a mean of old rows, and a lower bias. A mean is never above
    the highest of its parts, so the model writes no new token until it has been trained.
    """
    pieces = old.pieces()
    weight = weight.float()
    places = {piece: token for token, piece in enumerate(pieces)}
    overall = weight[: len(old)].mean(0)
    rows = []
    for token, piece in enumerate(new.pieces()):
        if pieces[token : token + 1] == [piece]:  # a pretrained head may have several rows without text
            rows.append(weight[token])
        elif piece in places:
            rows.append(weight[places[piece]])
        else:
            related = _spelling(piece, old) or _spelling(piece.swapcase(), old)
            rows.append((weight[related].mean(0) if related else overall) - _MARGIN * (weight.ndim == 1))
    return torch.cat([torch.stack(rows), weight[len(old) :]])


def _spelling(piece: str, tokenizer: Tokenizer) -> list[int]:
    if tokenizer.unknown(piece):
        return []
    return tokenizer.encode(piece)
