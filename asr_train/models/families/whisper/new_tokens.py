"""The embeddings of the tokens that Whisper has gained for a script, in the places of others."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.models import hub
from asr_train.models.vocabulary import VocabularyChange
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer

EMBEDDINGS = ("model.decoder.embed_tokens.weight", "proj_out.weight")  # which are tied


def start_new_tokens(network: Any, part: hub.Part, tokenizer: PretrainedTokenizer) -> list[int]:
    """Gives first values to the tokens that the pretrained model's own tokenizer lacks, and returns them."""
    if tokenizer.inner.name_or_path == part.place_of(hub.TOKENIZER_FILES).name:
        return []
    own = part.tokenizer(leading_space=True)
    pairs = zip(own.pieces(), tokenizer.pieces(), strict=False)
    new = [token for token, (before, now) in enumerate(pairs) if before != now]
    if new:
        VocabularyChange(own, tokenizer).apply_to(network, dict.fromkeys(EMBEDDINGS, 0))
    return new


def train_new_tokens(network: Any, tokens: Sequence[int]) -> None:
    """Has the embeddings of these tokens trained, even if the layer is frozen. The others then get no gradient."""
    if not tokens:
        return
    was_frozen = not network.proj_out.weight.requires_grad
    embedding = network.model.decoder.embed_tokens.requires_grad_(True)
    output = network.proj_out.requires_grad_(True)
    if was_frozen:
        is_new = torch.zeros(len(output.weight), 1, dtype=torch.bool)
        is_new[list(tokens)] = True
        for layer in (embedding, output):  # the output layer's own `forward` goes by this
            layer.register_buffer("trained_rows", is_new, persistent=False)
        embedding.forward = partial(_with_other_rows_fixed, embedding)


def has_fixed_rows(network: Any) -> bool:
    """Whether only some of the embeddings are trained. Weight decay would shrink the others too."""
    return hasattr(network.proj_out, "trained_rows")


def _with_other_rows_fixed(layer: Any, tokens: Tensor) -> Tensor:
    weight = layer.weight
    if torch.is_grad_enabled():
        weight = torch.where(layer.trained_rows, weight, weight.detach())
    return F.embedding(tokens, weight)
