"""Filterbanks and SpecAugment."""

import pytest
import torch
from torchaudio.compliance import kaldi

from asr_train.audio.config import SpecAugmentConfig
from asr_train.audio.features import filterbanks, frame_count
from asr_train.audio.specaugment import spec_augment
from tests.support.batches import batch_of
from tests.support.rounding import UNIT


@pytest.mark.parametrize("bins", [23, 80])
def test_filterbanks_agree_with_kaldi(bins):
    """Compared as amplitudes, with Kaldi's in float64.

    An FFT's rounding error is a share of its whole frame, so in log energy it has no bound in a quiet bin beside a
    loud tone. That share is 7 roundings for each of 9 stages (Higham, 2002, theorem 24.2) and 7 for the steps before,
    and pre-emphasis at most doubles a frame's norm. The mel sum and the logarithm add a relative error.
    """
    batch = batch_of(["a", "bcd ab"])
    ours = filterbanks(batch.waveforms, bins)
    for row, length in enumerate(batch.lengths):
        samples = batch.waveforms[row, :length].double() * 32768
        exact = kaldi.fbank(samples[None], num_mel_bins=bins).div(2).exp()
        assert frame_count(length) == len(exact)
        spectrum_norms = 2 * 512**0.5 * samples.unfold(0, 400, 160).norm(dim=1, keepdim=True)
        bound = UNIT * ((7 * 9 + 7) * spectrum_norms + 257 * exact)
        assert ((ours[row, : len(exact)].double().div(2).exp() - exact).abs() <= bound).all()
        other = kaldi.fbank(samples[None], num_mel_bins=bins, preemphasis_coefficient=0.969).div(2).exp()
        assert ((other - exact).abs() > bound).any(), "the bound is tight enough to notice a slightly wrong filter"


def test_spec_augment_masks_within_its_limits():
    config, features = SpecAugmentConfig(1, 10, 1.0, 12), torch.ones(200, 100, 40)
    hidden = spec_augment(features, torch.full((200,), 100), range(200), config) == 0
    assert set(hidden.all(1).sum(1).tolist()) == set(range(11))
    assert set(hidden.all(2).sum(1).tolist()) == set(range(13))


@pytest.mark.parametrize("axis", [1, 2])
def test_a_warp_keeps_order_and_ends_and_depends_on_its_clip_alone(axis):
    config = SpecAugmentConfig(0, 0, 0, 0, *((9, 0) if axis == 1 else (0, 3)))
    frames, reach = torch.tensor([300, 170, 30]), 9 if axis == 1 else 3
    places = torch.arange(300.0)[None, :, None] if axis == 1 else torch.arange(40.0)[None, None]
    ramp = places.expand(3, 300, 40)
    warped = spec_augment(ramp, frames, [1, 2, 3], config)
    assert 0.2 * reach < (warped - ramp).abs().max() <= reach
    assert warped.diff(dim=axis).min() >= 0
    assert torch.equal(warped.select(axis, 0), ramp.select(axis, 0))
    if axis == 1:
        assert torch.equal(warped[1, 169:], ramp[1, 169:])
    assert torch.equal(spec_augment(ramp[:1, :170], frames[1:2], [2], config)[0], warped[1, :170])
