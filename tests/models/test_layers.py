"""Dropout, attention and subsampling, against their plain forms."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.encoders.conformer.subsampling import DeepSubsampling, Subsampling
from asr_train.models.layers import Dropout, attend, rotary_angles, rotate
from tests.support.rounding import assert_equal_but_for_rounding, assert_within_rounding

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_rotary_attention_depends_on_distance_alone():
    query, key = torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(0))
    angles = rotary_angles(torch.arange(20), 8)
    products = rotate(query.expand(20, 8), angles) @ rotate(key.expand(20, 8), angles).T
    assert_equal_but_for_rounding(products[7:, 7:], products[:13, :13], terms=8 + 2 * 20)  # an angle is up to 20
    assert products[0].std() > 0.1


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(999, 401))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("rate", [2, 4, 8])
@pytest.mark.parametrize(("frames", "bins", "channels"), [([37, 20, 1], 13, 3), ([900, 451, 2], 80, 32), ([8], 4, 1)])
def test_the_plain_subsampling_equals_plain_convolutions_of_each_clip(rate, frames, bins, channels):
    torch.manual_seed(0)
    ours = Subsampling(ConformerConfig(mel_bins=bins, subsampling=rate, subsampling_channels=channels, width=8))
    plain = copy.deepcopy(ours).double()
    features = (
        torch.randn(len(frames), frames[0], bins) * (torch.arange(frames[0]) < torch.tensor(frames)[:, None])[..., None]
    )
    terms = 10 + 2 * 9 * channels + ours.output.in_features
    found, losses = ours(features, torch.tensor(frames)), 0
    for row, length in enumerate(frames):
        maps = features[row, None, None, :length].double()
        for stage in plain.stages:
            maps = stage(maps).relu()
        expected = plain.output(maps[0].permute(1, 2, 0).flatten(1))
        assert_within_rounding(found[row, : len(expected)], expected, terms)
        losses += found[row, : len(expected)].sin().sum() + expected.sin().sum()
    losses.backward()
    for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_within_rounding(one.grad, other.grad, 2 * terms + sum(frames) * bins // 4)  # it sums over all positions


@pytest.mark.parametrize("rate", [2, 4, 8])
@pytest.mark.parametrize(("frames", "bins", "channels"), [([37, 20, 1], 13, 3), ([101, 50], 80, 8)])
def test_the_deep_subsampling_equals_plain_layers_on_each_clip(rate, frames, bins, channels):
    torch.manual_seed(0)
    config = ConformerConfig(mel_bins=bins, subsampling=rate, subsampling_channels=channels, width=8)
    ours, clips = DeepSubsampling(config).double(), [torch.randn(length, bins).double() for length in frames]
    for stage in ours.stages:
        torch.nn.init.normal_(stage.bias)  # so that unmasked padding would show
    found = ours(torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), torch.tensor(frames))

    def normalised(maps):  # [channels, frames, bins]
        variance, mean = torch.var_mean(maps, (0, 2), correction=0, keepdim=True)
        return (maps - mean) / (variance + 1e-5).sqrt()

    first, second, third, fourth = ours.stages
    for states, clip in zip(found, clips, strict=True):
        maps = F.silu(normalised(second(F.silu(first(clip[None])))))
        maps = maps + F.silu(normalised(third(maps)))
        maps = F.silu(normalised(fourth(maps)))
        expected = ours.norm(ours.output(maps.permute(1, 2, 0).flatten(1)))
        assert len(expected) == -(-len(clip) // rate)
        torch.testing.assert_close(states[: len(expected)], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_masks_are_independent_at_every_distance(device):
    """A mask that repeats any stretch of itself or of another mask correlates with it at some shift."""
    torch.manual_seed(0)
    size, share = 1 << 21, 0.2
    masks = torch.stack([Dropout(share)(torch.ones(size, device=device)) for _ in range(3)]).cpu().double()
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - share)], rel=2**-16)
    standardised = ((masks == 0).double() - share) / (share * (1 - share)) ** 0.5
    spectra = torch.fft.rfft(standardised)
    correlations = torch.fft.irfft(spectra[0] * spectra.conj()) / size  # [masks, shifts]
    correlations[0, 0] = 0  # the first mask with itself
    # Each has a standard deviation of 1 / sqrt(size). Of 6 million, one passes 7 of those once in 60,000 seeds.
    assert correlations.abs().max() < 7 / size**0.5


def test_dropout_is_replayed_by_recomputation():
    values = torch.ones(1000, requires_grad=True)
    dropped = checkpoint(Dropout(0.5), values, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(values.grad, dropped)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [40, 300])
def test_masked_attention_equals_the_formula_and_uses_a_fused_kernel_where_that_is_faster(device, length):
    dtype, torch_draws = torch.float32 if device == "cpu" else torch.float16, torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, length, 36, generator=torch_draws).to(device, dtype)
    mask = (torch.arange(length) < torch.tensor([[length], [7]])).to(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = attend(query, key, value, mask)
    fused = [event.name for event in profile.events() if re.search("_(flash|efficient|cudnn)_attention", event.name)]
    assert bool(fused) == (device == "cuda" or length == 300)
    scores = (query.double() @ key.double().mT / 6).masked_fill(~mask[:, None, None], -torch.inf)
    assert_within_rounding(found, (scores.softmax(-1) @ value.double()).transpose(1, 2).flatten(2), terms=36 + length)
