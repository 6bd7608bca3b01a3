"""Layers that encoders and decoders share: dropout, feed-forward, rotary attention, and the balancing of experts."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import length_mask

Cache = dict[nn.Module, list[Tensor]]  # each attention layer's keys and values

_DRAW_LEVELS = 1 << 16
_MOST_SCORES_ON_A_CPU = 256 * 256  # for each head; up to here, plain products are faster than the fused kernel


class Dropout(nn.Dropout):
    """Drops each value independently, on every device.

    torch's CPU kernel draws a float for each value, which takes up to a third of a step. Drawing 16-bit integers in
    bulk is faster, and rounds the rate only to a multiple of 1/65536.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu) or torch.compiler.is_compiling():
            return super().forward(values)
        # The seed comes from torch's generator, so that recomputation replays the mask.
        bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(values.numel() // 4 + 1)
        draws = torch.from_numpy(bits.view(np.uint16)[: values.numel()]).view(values.shape)
        dropped_levels = min(round(self.p * _DRAW_LEVELS), _DRAW_LEVELS - 1)
        kept = draws.float().ge_(dropped_levels)
        return values * kept.mul_(_DRAW_LEVELS / (_DRAW_LEVELS - dropped_levels)).to(values.dtype)


class HiddenConvolution(nn.Conv2d):
    """A convolution between two layers. Muon moves its kernel as a matrix with a row for each output channel."""


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, hidden)
        self.contract = nn.Linear(hidden, width)
        self.dropout = Dropout(dropout)

    def forward(self, states: Tensor) -> Tensor:
        return self.contract(self.dropout(F.silu(self.expand(self.norm(states)))))


def standardised(values: Tensor, lengths: Tensor, epsilon: float) -> Tensor:
    """The values of [rows, channels, time], with a mean of 0 and a variance of 1 within each row's length."""
    mask = length_mask(lengths, values.shape[2])[:, None]
    count = lengths[:, None, None]
    values = values.float() * mask
    centred = (values - values.sum(2, keepdim=True) / count) * mask
    return centred * (centred.square().sum(2, keepdim=True) / count + epsilon).rsqrt()


def rotary_angles(positions: Tensor, head_width: int) -> Tensor:
    """[2, positions, head_width]: cosines, and sines with the sign that `rotate` needs.

    Rotary positions make attention depend on distances alone and, unlike a learnt bias, suit the fused kernels.
    """
    rates = 10_000 ** (-torch.arange(0, head_width, 2, device=positions.device) / head_width)
    angles = positions[:, None] * rates
    return torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], -1)])


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Applies rotary positions to [..., positions, head_width]."""
    cosines, sines = angles.to(heads.dtype)
    return torch.addcmul(heads * cosines, heads.roll(heads.shape[-1] // 2, -1), sines)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, states: Tensor, angles: Tensor, mask: Tensor | None, cache: Cache | None = None) -> Tensor:
        """[rows, positions, width] -> the same. `mask` is as for `attend`; without it the attention is causal.

        With a cache, `states` is one new position.
        """
        query, key, value = split_heads(self.project(self.norm(states)), 3, self.heads)
        key = rotate(key, angles)
        if cache is not None:
            if self in cache:
                earlier_keys, earlier_values = cache[self]
                key = torch.cat([earlier_keys, key], 2)
                value = torch.cat([earlier_values, value], 2)
            cache[self] = [key, value]
        attended = attend(rotate(query, angles), key, value, mask, causal=mask is None and cache is None)
        return self.output(attended)

    def after(self, earlier: Tensor, states: Tensor, angles: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Attends to `earlier` too, which is [rows, positions, 2 * width] of keys and values before their rotation.

        Also returns equally many of the latest ones. `angles` and `mask` cover the earlier positions and the new.
        """
        projected = self.project(self.norm(states))
        width = states.shape[2]
        known = torch.cat([earlier.to(projected.dtype), projected[..., width:]], 1)
        (query,) = split_heads(projected[..., :width], 1, self.heads)
        key, value = split_heads(known, 2, self.heads)
        attended = attend(rotate(query, angles[:, earlier.shape[1] :]), rotate(key, angles), value, mask)
        return self.output(attended), known[:, states.shape[1] :]


def split_heads(projected: Tensor, parts: int, heads: int) -> list[Tensor]:
    """[rows, positions, parts * width] -> parts of [rows, heads, positions, head_width]"""
    return [part.transpose(1, 2) for part in projected.unflatten(-1, (parts, heads, -1)).unbind(2)]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """-> [rows, positions, width]. `mask` is true at the keys to see: [rows, keys], or [rows, positions, keys]."""
    visible = mask
    width = query.shape[3]
    if mask is not None:
        visible = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    is_eager_on_a_cpu = query.is_cpu and not torch.compiler.is_compiling()
    if is_eager_on_a_cpu and visible is not None and query.shape[2] * key.shape[2] <= _MOST_SCORES_ON_A_CPU:
        hidden = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
        attended = torch.add(hidden, query @ key.mT, alpha=width**-0.5).softmax(-1) @ value
    else:
        if not query.is_cpu and width % 8:  # a GPU's fused kernels take multiples of 8, and zeros change no product
            query, key, value = (F.pad(each, (0, -width % 8)) for each in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, visible, is_causal=causal, scale=width**-0.5)
    return attended[..., :width].transpose(1, 2).flatten(2)


def imbalance(router_logits: Tensor, mask: Tensor, chosen: int) -> Tensor:
    """[rows]: the Switch Transformer's balancing loss of each clip, times its real positions. Even routing gives 1.

    It is taken within a clip, not over a batch, so that it does not depend on how a step is split.
    `router_logits` is [rows, positions, experts], and `chosen` is the number of experts that a position uses.
    """
    probabilities = router_logits.float().softmax(-1)
    real = mask[..., None]
    used = probabilities.new_zeros(probabilities.shape).scatter_(-1, probabilities.topk(chosen).indices, 1 / chosen)
    shares = (used * real).sum(1) / real.sum(1).clamp_min(1)
    return probabilities.shape[-1] * (shares * probabilities.where(real, 0).sum(1)).sum(-1)
