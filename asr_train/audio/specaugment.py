"""SpecAugment whose masks depend on a clip's own seed and length alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from asr_train.core.schema import NonNegative, Whole
from asr_train.core.seeds import scramble, uniforms


@dataclass(frozen=True)
class SpecAugmentConfig:
    frequency_masks: Whole = 2
    frequency_width: Whole = 15
    time_masks_per_second: NonNegative = 0.8
    time_width: Whole = 20


def spec_augment(features: Tensor, frames: Tensor, seeds: Sequence[int], config: SpecAugmentConfig) -> Tensor:
    """Zeroes bands and spans of [rows, frames, bins]. `frames` is [rows], on the host."""
    lengths = frames.numpy()
    band_seeds, span_seeds, count_seeds = scramble(np.array(seeds, np.uint64), np.arange(3)[:, None])
    bins = np.full_like(lengths, features.shape[2])
    bands = _spans(
        band_seeds, np.full_like(lengths, config.frequency_masks), bins, bins.clip(0, config.frequency_width)
    )
    # The count is rounded at random, and no mask hides more than a fifth of a clip.
    counts = (lengths / 100 * config.time_masks_per_second + uniforms(count_seeds, 1)[:, 0]).astype(int)
    spans = _spans(span_seeds, counts, lengths, (lengths // 5).clip(0, config.time_width))
    hidden = _covered(spans, features, 1)[:, :, None] | _covered(bands, features, 2)[:, None, :]
    return features.masked_fill(hidden, 0.0)


def _spans(seeds: np.ndarray, counts: np.ndarray, sizes: np.ndarray, widest: np.ndarray) -> Tensor:
    """[2, rows, masks]: where each mask starts and ends."""
    most = int(counts.max())
    draws = uniforms(seeds, 2 * most).reshape(len(seeds), most, 2)
    widths = (draws[..., 0] * (widest[:, None] + 1)).astype(int) * (np.arange(most) < counts[:, None])
    starts = (draws[..., 1] * (sizes[:, None] - widths + 1)).astype(int)
    return torch.from_numpy(np.stack([starts, starts + widths]))


def _covered(spans: Tensor, features: Tensor, axis: int) -> Tensor:
    starts, ends = spans.to(features.device, non_blocking=True)[..., None]
    places = torch.arange(features.shape[axis], device=features.device)
    return ((places >= starts) & (places < ends)).any(1)
