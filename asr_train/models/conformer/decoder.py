"""A Transformer decoder over the encoder's states."""

import torch
from torch import Tensor, nn

from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.layers import (
    Cache,
    Dropout,
    FeedForward,
    SelfAttention,
    attend,
    rotary_angles,
    split_heads,
)


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.query = nn.LayerNorm(width), nn.Linear(width, width)
        self.key_value, self.output = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, states: Tensor, memory: Tensor, mask: Tensor, cache: Cache | None = None) -> Tensor:
        (query,) = split_heads(self.query(self.norm(states)), 1, self.heads)
        cache = {} if cache is None else cache
        if self not in cache:
            cache[self] = split_heads(self.key_value(memory), 2, self.heads)
        key, value = cache[self]
        return self.output(attend(query, key, value, mask))


class DecoderBlock(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.attention = SelfAttention(config.width, config.heads)
        self.cross_attention = CrossAttention(config.width, config.heads)
        self.feed_forward = FeedForward(config.width, config.feed_forward, config.dropout)
        self.dropout = Dropout(config.dropout)

    def forward(
        self, states: Tensor, angles: Tensor, memory: Tensor, mask: Tensor, cache: Cache | None = None
    ) -> Tensor:
        states = states + self.dropout(self.attention(states, angles, None, cache))
        states = states + self.dropout(self.cross_attention(states, memory, mask, cache))
        return states + self.dropout(self.feed_forward(states))


class Decoder(nn.Module):
    def __init__(self, config: ConformerConfig, classes: int) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.embedding = nn.Embedding(classes, config.width)
        self.layers = nn.ModuleList(DecoderBlock(config) for _ in range(config.decoder_layers))
        self.norm, self.output = nn.LayerNorm(config.width), nn.Linear(config.width, classes)

    def forward(self, tokens: Tensor, memory: Tensor, mask: Tensor, cache: Cache | None = None) -> Tensor:
        """[rows, positions] -> logits [rows, positions, classes]"""
        states = self.embedding(tokens)
        done = cache[self.layers[0].get_submodule("attention")][0].shape[2] if cache else 0
        angles = rotary_angles(done + torch.arange(tokens.shape[1], device=tokens.device), self.head_width)
        for layer in self.layers:
            states = layer(states, angles, memory, mask, cache)
        return self.output(self.norm(states))
