"""The Conformer and its heads, each against something independent."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asr_train.audio.features import filterbanks
from asr_train.audio.specaugment import SpecAugmentConfig
from asr_train.cli.compose import compose_config
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.model import Conformer
from asr_train.text.tokenizers import CharacterTokenizer
from tests.support.batches import HYBRID, TOKENIZER, batch_of


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_features_and_losses_stay_fp32_under_autocast(dtype):
    batch = batch_of(["abc"])
    with torch.autocast("cpu", dtype):
        features, terms = filterbanks(batch.waveforms, 80), Conformer(HYBRID, TOKENIZER).losses(batch)
    assert torch.equal(features, filterbanks(batch.waveforms, 80))
    assert all(term.sums.dtype == torch.float32 and term.sums.isfinite() for term in terms.values())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("subsampling", "separable"), [(2, False), (4, False), (8, True)])
def test_a_clip_is_unaffected_by_one_ten_times_as_long(subsampling, separable, training):
    config = replace(HYBRID, subsampling=subsampling, separable_subsampling=separable, dropout=0.0)
    model = Conformer(config, TOKENIZER).train(training)
    alone, beside = batch_of(["abc"]), batch_of(["abc", "abcd " * 8])
    (scores, (frames,)), (padded, _) = model.ctc_scores(alone), model.ctc_scores(beside)
    assert scores.shape[1] == frames
    torch.testing.assert_close(padded[0, :frames], scores[0], atol=1e-4, rtol=0)
    for name, term in model.losses(alone).items():
        torch.testing.assert_close(model.losses(beside)[name].sums[0], term.sums[0], atol=1e-3, rtol=0)


def test_fits_says_exactly_when_ctc_has_a_path():
    model, draw = Conformer(HYBRID, TOKENIZER).eval(), random.Random(0)
    seen = set()
    for _ in range(30):
        batch, tokens = batch_of(["a"]), draw.choices([0, 1], k=draw.randint(2, 6))
        batch = replace(batch, rows=(replace(batch.rows[0], tokens=tokens),))
        repeats = np.count_nonzero(np.diff(tokens) == 0)
        (fits,) = model.fits(batch.lengths.numpy(), np.array([len(tokens)]), np.array([repeats]))
        assert fits == model.losses(batch)["ctc"].sums.isfinite().item()
        seen.add(fits)
    assert seen == {True, False}


def test_the_decoder_is_causal_and_its_loss_is_smoothed():
    model, batch = Conformer(HYBRID, TOKENIZER).eval(), batch_of(["abc"])
    memory = model._encode(batch)[:2]
    inputs, targets = [5, 0, 1, 2], [0, 1, 2, 5]
    steps = [model.decoder(torch.tensor([inputs[: end + 1]]), *memory)[0, -1].log_softmax(0) for end in range(4)]
    expected = -sum(0.9 * scores[target] + 0.1 * scores.mean() for scores, target in zip(steps, targets, strict=True))
    torch.testing.assert_close(model.losses(batch)["attention"].sums[0], expected)


@pytest.mark.parametrize(
    ("size", "low", "high"), [("tiny", 0.1, 0.3), ("small", 2, 3), ("medium", 25, 35), ("large", 115, 125)]
)
def test_model_sizes(size, low, high):
    with torch.device("meta"):
        model = Conformer(compose_config([f"model=conformer_{size}"]).model, CharacterTokenizer("abcdefghij" * 3))
    assert low < sum(map(torch.numel, model.parameters())) / 1e6 < high


def test_consistency_draws_two_views_of_a_clip_together():
    """Against the published loss, with the views taken from the encoder's input."""
    torch.manual_seed(0)
    masks = SpecAugmentConfig(time_warp=5, frequency_width=4)
    model = Conformer(
        ConformerConfig(mel_bins=16, width=16, dropout=0, consistency_weight=0.2, specaugment=masks), TOKENIZER
    )
    batch, seen = batch_of(["abcd dcba ab", "ab"]), []
    model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    terms = model.losses(batch)
    (features, frames), plain = seen[0], 0
    shown = (features[:2] != 0) & (features[2:] != 0)
    assert torch.equal(features[:2][shown], features[2:][shown])
    assert not torch.equal(features[:2], features[2:])
    for row, length in enumerate(frames[:2].tolist()):
        a, b = (
            model.ctc(model.encoder(features[[n], :length], frames[[n]])[0][0]).log_softmax(-1) for n in (row, row + 2)
        )
        tokens = torch.tensor(batch.rows[row].tokens)
        for one, other in ((a, b.detach()), (b, a.detach())):
            ctc = F.ctc_loss(one, tokens, torch.tensor(len(one)), torch.tensor(len(tokens)), model.blank, "sum")
            plain += (ctc + 0.2 * (other.exp() * (other - one)).sum()) / 2
    ours = sum(term.coefficient * term.sums.sum() for term in terms.values())
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.ctc.weight) for loss in (ours, plain)), atol=1e-4, rtol=1e-4
    )
    assert not model.eval().losses(batch)["consistency"].sums.any()
