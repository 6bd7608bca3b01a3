"""SpecAugment whose masks depend on a clip's own seed and length alone."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from asr_train.audio.config import SpecAugmentConfig
from asr_train.core.seeds import scramble, uniforms

FILTERBANK_RATE = 100  # frames a second
_SECONDS_A_WARP = 0.6
_BANDS_A_WARP = 3


def spec_augment(
    features: Tensor,
    frames: Tensor,
    seeds: Sequence[int],
    config: SpecAugmentConfig,
    view: int = 0,
    frame_rate: float = FILTERBANK_RATE,
) -> Tensor:
    """Warps, then zeroes bands and spans of [rows, frames, bins]. `frames` is [rows], on the host.

    Another `view` of a clip has other masks but the same time warp, so that the frames of both line up.
    """
    lengths = frames.numpy()
    counters = np.arange(5) + 5 * view  # five random streams for each view
    counters[3] = 3  # all views share that of the time warp
    streams = scramble(np.array(seeds, np.uint64), counters[:, None])
    band_seeds, span_seeds, count_seeds, time_seeds, frequency_seeds = streams
    bins = np.full_like(lengths, features.shape[2])
    if config.time_warp:
        parts = 1 + lengths // max(round(_SECONDS_A_WARP * frame_rate), 1)
        features = _warped(features, 1, time_seeds, lengths, parts, config.time_warp)
    if config.frequency_warp:
        features = _warped(features, 2, frequency_seeds, bins, np.full_like(bins, _BANDS_A_WARP), config.frequency_warp)
    band_counts = np.full_like(lengths, config.frequency_masks)
    bands = _spans(band_seeds, band_counts, bins, bins.clip(0, config.frequency_width))
    # The count is rounded at random, and no mask hides more than a fifth of a clip.
    counts = (lengths / frame_rate * config.time_masks_per_second + uniforms(count_seeds, 1)[:, 0]).astype(int)
    spans = _spans(span_seeds, counts, lengths, (lengths // 5).clip(0, config.time_width))
    hidden = _covered(spans, features, 1)[:, :, None] | _covered(bands, features, 2)[:, None, :]
    return features.masked_fill(hidden, 0.0)


def _warped(
    features: Tensor, axis: int, seeds: np.ndarray, sizes: np.ndarray, parts: np.ndarray, reach: float
) -> Tensor:
    """Cuts each row's axis into equal parts, moves the cuts at random, and stretches what lies between them."""
    places = np.arange(features.shape[axis])
    moves = 2 * uniforms(seeds, int(parts.max())) - 1
    # [rows, cuts]: the first and the last cut of a row stay where they are, and no two cuts can cross.
    numbers = np.arange(moves.shape[1] + 1)
    lasts = np.maximum(sizes - 1, 0)[:, None]
    counts = parts[:, None]
    cuts = np.where(numbers < counts, numbers * (lasts / counts), lasts)
    moved = cuts.copy()
    moved[:, 1:] += np.where(numbers[1:] < counts, moves * np.minimum(reach, cuts[:, 1:2] / 2), 0)
    sources = np.tile(places.astype(np.float32), (len(seeds), 1))
    for row, (size, count) in enumerate(zip(sizes.tolist(), parts.tolist(), strict=True)):
        sources[row, :size] = np.interp(places[:size], cuts[row, : count + 1], moved[row, : count + 1])
    wanted = torch.from_numpy(sources).to(features.device, non_blocking=True).unsqueeze(3 - axis)
    below = features.gather(axis, wanted.floor().long().expand_as(features))
    above = features.gather(axis, wanted.ceil().long().expand_as(features))
    return torch.lerp(below, above, wanted.frac().to(features.dtype))


def _spans(seeds: np.ndarray, counts: np.ndarray, sizes: np.ndarray, widest: np.ndarray) -> Tensor:
    """[2, rows, masks]: where each mask starts and ends."""
    most = int(counts.max())
    draws = uniforms(seeds, 2 * most).reshape(len(seeds), most, 2)
    widths = (draws[..., 0] * (widest[:, None] + 1)).astype(int) * (np.arange(most) < counts[:, None])
    starts = (draws[..., 1] * (sizes[:, None] - widths + 1)).astype(int)
    return torch.from_numpy(np.stack([starts, starts + widths]))


def _covered(spans: Tensor, features: Tensor, axis: int) -> Tensor:
    """[rows, size of the axis]: true within any of a row's spans."""
    starts, ends = spans.to(features.device, non_blocking=True)[..., None]
    places = torch.arange(features.shape[axis], device=features.device)
    return ((places >= starts) & (places < ends)).any(1)
