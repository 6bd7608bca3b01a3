"""Mixes channels down to one. Exports copy this file, so it imports only numpy."""

import numpy as np

_BLOCK_SECONDS = 0.5
_FEWEST_FRAMES = 100  # fewer may oppose each other by chance
_CANCELLED = 4.0  # times the power of the plain mean; microphones that merely stand apart seldom lose so much
_AS_LOUD = 0.25  # of the loudest channel's power


def block_frames(rate: int) -> int:
    """The size of the blocks that are mixed each by itself. A part that is cut at their edges mixes like the whole."""
    return max(round(_BLOCK_SECONDS * rate), 1)


def mixed(samples: np.ndarray, rate: int) -> np.ndarray:
    """[frames, channels] -> [frames]: the mean, with a channel inverted wherever it would cancel the others."""
    if samples.shape[1] == 1:
        return np.ascontiguousarray(samples[:, 0])
    mono = np.empty(len(samples), samples.dtype)
    size = block_frames(rate)
    for start in range(0, len(samples), size):
        block = np.ascontiguousarray(samples[start : start + size].T)  # [channels, frames]
        if block.shape[1] >= _FEWEST_FRAMES:
            block = block * _polarities(block)[:, None]
        mono[start : start + size] = block.mean(axis=0)
    return mono


def _polarities(block: np.ndarray) -> np.ndarray:
    """[channels]: -1 for each channel to invert, and 1 for the others."""
    centred = block - block.mean(axis=1, keepdims=True)
    covariance = np.einsum("at,bt->ab", centred, centred)
    powers = covariance.diagonal()
    reference = np.argmax(powers >= _AS_LOUD * powers.max())  # the loudest itself would change from block to block
    signs = np.where(covariance[reference] < 0, -1, 1).astype(block.dtype)
    if signs @ covariance @ signs > _CANCELLED * covariance.sum():
        return signs
    return np.ones_like(signs)
