"""A Transformer decoder that attends to the encoder's states."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.models.deferred import deferrable
from asr_train.models.heads.autoregressive import Autoregressive, HypothesesByRow
from asr_train.models.heads.output_layer import accept_losses, token_term
from asr_train.models.layers import Cache, Dropout, FeedForward, SelfAttention, attend, rotary_angles, split_heads
from asr_train.models.outputs import Encoded, Term
from asr_train.search.generation import Generation
from asr_train.search.loops import token_limit


class DecoderShape(NamedTuple):
    layers: int
    width: int
    heads: int
    feed_forward: int
    dropout: float


class DecoderCache(NamedTuple):
    """The keys and values of one search."""

    self_attention: Cache  # for each hypothesis
    cross_attention: Cache  # for each row
    hypotheses: HypothesesByRow


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, states: Tensor, memory: Tensor, mask: Tensor, cache: DecoderCache | None = None) -> Tensor:
        queries = self.query(self.norm(states))
        if cache is None:
            (query,) = split_heads(queries, 1, self.heads)
            key, value = split_heads(self.key_value(memory), 2, self.heads)
            return self.output(attend(query, key, value, mask))
        (query,) = split_heads(cache.hypotheses.together(queries), 1, self.heads)
        if self not in cache.cross_attention:
            parts = split_heads(self.key_value(memory), 2, self.heads)
            cache.cross_attention[self] = [part.contiguous() for part in parts]  # or each product would copy them
        key, value = cache.cross_attention[self]
        return self.output(cache.hypotheses.apart(attend(query, key, value, mask)))


class DecoderBlock(nn.Module):
    def __init__(self, shape: DecoderShape) -> None:
        super().__init__()
        self.attention = SelfAttention(shape.width, shape.heads)
        self.cross_attention = CrossAttention(shape.width, shape.heads)
        self.feed_forward = FeedForward(shape.width, shape.feed_forward, shape.dropout)
        self.dropout = Dropout(shape.dropout)

    def forward(
        self, states: Tensor, angles: Tensor, memory: Tensor, mask: Tensor, cache: DecoderCache | None = None
    ) -> Tensor:
        own_cache = cache.self_attention if cache else None
        states = states + self.dropout(self.attention(states, angles, None, own_cache))
        states = states + self.dropout(self.cross_attention(states, memory, mask, cache))
        return states + self.dropout(self.feed_forward(states))


class AttentionHead(nn.Module, Autoregressive):
    """Our attention decoder. Its last class both starts and ends a transcript."""

    def __init__(self, shape: DecoderShape, classes: int, coefficient: float, label_smoothing: float) -> None:
        super().__init__()
        if shape.width % (2 * shape.heads):
            raise UserError(
                f"The encoder's width of {shape.width} must be a multiple of twice model.heads={shape.heads}."
            )
        self.end = classes - 1
        self.head_width = shape.width // shape.heads
        self.coefficient = coefficient
        self.label_smoothing = label_smoothing
        self.embedding = nn.Embedding(classes, shape.width)
        self.layers = nn.ModuleList(deferrable(partial(DecoderBlock, shape)) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.output = nn.Linear(shape.width, classes)
        accept_losses(self.output)

    def forward(self, tokens: Tensor, memory: Tensor, mask: Tensor, cache: DecoderCache | None = None) -> Tensor:
        """[rows, positions] -> [rows, positions, width], from which `output` makes the logits"""
        states = self.embedding(tokens)
        done = 0
        if cache and cache.self_attention:
            keys, _ = next(iter(cache.self_attention.values()))
            done = keys.shape[2]
        angles = rotary_angles(done + torch.arange(tokens.shape[1], device=tokens.device), self.head_width)
        for layer in self.layers:
            states = layer(states, angles, memory, mask, cache)
        return self.norm(states)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": batch.token_lengths + 1}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        targets = [[*row.tokens, self.end] for row in batch.rows]
        states = self._states_before(encoded, batch, targets, range(len(targets)))
        term = token_term(self.output, states, targets, batch, self.label_smoothing)
        return {"attention": term._replace(coefficient=self.coefficient)}

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        return self.output(self._states_before(encoded, batch, targets, owners))

    def _states_before(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        inputs = batch.padded([[self.end, *each[:-1]] for each in targets], self.end)
        return self(inputs, batch.repeated(encoded.states, owners), batch.repeated(encoded.mask(batch), owners))

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        mask = encoded.mask(batch)
        cache = DecoderCache({}, {}, HypothesesByRow(len(batch.rows)))

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal mask
            if parents is not None:
                rows = cache.hypotheses.follow(parents)
                _select(cache.self_attention, parents)
                _select(cache.cross_attention, rows)
                mask = mask[rows]
            return self.output(self(tokens[:, None], encoded.states, mask, cache)[:, 0]).float()

        first = advance(batch.padded([[self.end]] * len(batch.rows), 0)[:, 0], None)
        return Generation(first, advance, self.end, [token_limit(row.samples) for row in batch.rows])


def _select(cache: Cache, rows: Tensor | slice) -> None:
    for layer, tensors in cache.items():
        cache[layer] = [tensor[rows] for tensor in tensors]
