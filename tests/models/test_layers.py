"""Dropout, attention and subsampling, against their plain forms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.layers import Dropout, attend, rotary_angles, rotate
from asr_train.models.conformer.subsampling import Subsampling


def test_rotary_attention_depends_on_distance_alone():
    query, key = torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(0))
    angles = rotary_angles(torch.arange(20), 8)
    products = rotate(query.expand(20, 8), angles) @ rotate(key.expand(20, 8), angles).T
    torch.testing.assert_close(products[7:, 7:], products[:13, :13], atol=1e-4, rtol=0)
    assert products[0].std() > 0.1


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(999, 401))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("rate", [2, 4, 8])
@pytest.mark.parametrize(("frames", "bins", "channels"), [([37, 20, 1], 13, 3), ([900, 451, 2], 80, 16), ([8], 4, 1)])
def test_the_fused_subsampling_equals_plain_convolutions_of_each_clip(rate, frames, bins, channels):
    torch.manual_seed(0)
    ours = Subsampling(ConformerConfig(mel_bins=bins, subsampling=rate, subsampling_channels=channels, width=8))
    plain = copy.deepcopy(ours)
    features = (
        torch.randn(len(frames), frames[0], bins) * (torch.arange(frames[0]) < torch.tensor(frames)[:, None])[..., None]
    )
    found, losses = ours(features, torch.tensor(frames)), 0
    for row, length in enumerate(frames):
        maps = features[row, None, None, :length]
        for stage in plain.stages:
            maps = stage(maps).relu()
        expected = plain.output(maps[0].permute(1, 2, 0).flatten(1))
        torch.testing.assert_close(found[row, : len(expected)], expected)
        losses += found[row, : len(expected)].sin().sum() + expected.sin().sum()
    losses.backward()
    for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (one.grad - other.grad).norm() <= 1e-4 * other.grad.norm()


def test_dropout_drops_its_share_independently():
    torch.manual_seed(0)
    masks = torch.stack([Dropout(0.2)(torch.ones(50, 20)).flatten() for _ in range(2000)])
    assert masks.unique().tolist() == [0, 1.25]
    dropped = (masks == 0).float()
    assert (dropped.mean(0) - 0.2).abs().max() < 0.04
    assert (dropped[1:] * dropped[:-1]).mean().item() == pytest.approx(0.04, abs=0.002)
    assert (dropped[:, 1:] * dropped[:, :-1]).mean().item() == pytest.approx(0.04, abs=0.002)


@pytest.mark.parametrize("length", [40, 300])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_runs_in_a_fused_kernel_with_its_mask(device, length):
    dtype, torch_draws = torch.float32 if device == "cpu" else torch.float16, torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, length, 36, generator=torch_draws).to(device, dtype)
    mask = (torch.arange(length) < torch.tensor([[length], [7]])).to(device)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        found = attend(query, key, value, mask)
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
    torch.testing.assert_close(found, expected.transpose(1, 2).flatten(2), atol=5e-3, rtol=0)
