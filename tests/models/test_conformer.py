"""The Conformer and its heads, each against something independent."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asr_train.audio.config import SpecAugmentConfig
from asr_train.audio.features import filterbanks
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.families.conformer import Conformer
from asr_train.models.outputs import Encoded
from asr_train.text.tokenizers import CharacterTokenizer
from tests.support.batches import HYBRID, TOKENIZER, batch_of, ctc_scores
from tests.support.harness import compose_config
from tests.support.rounding import assert_equal_but_for_rounding


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_features_and_losses_stay_fp32_under_autocast(dtype):
    batch = batch_of(["abc"])
    with torch.autocast("cpu", dtype):
        features, terms = filterbanks(batch.waveforms, 80), Conformer(HYBRID, TOKENIZER).losses(batch)
    assert torch.equal(features, filterbanks(batch.waveforms, 80))
    assert all(term.sums.dtype == torch.float32 and term.sums.isfinite() for term in terms.values())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("subsampling", "kind"), [(2, ""), (4, ""), (8, "separable"), (4, "deep")])
def test_a_clip_is_unaffected_by_one_ten_times_as_long(subsampling, kind, training):
    kinds = {f"{each}_subsampling": each == kind for each in ("separable", "deep")}
    config = replace(HYBRID, subsampling=subsampling, dropout=0.0, **kinds)
    model = Conformer(config, TOKENIZER).train(training)
    alone, beside = batch_of(["abc"]), batch_of(["abc", "abcd " * 8])
    (scores, (frames,)), (padded, _) = ctc_scores(model, alone), ctc_scores(model, beside)
    assert scores.shape[1] == frames
    assert_equal_but_for_rounding(padded[0, :frames], scores[0])
    for name, term in model.losses(alone).items():
        assert_equal_but_for_rounding(model.losses(beside)[name].sums[0], term.sums[0])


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
    encoded = model.encode_batch(batch)
    memory = encoded.states, encoded.mask(batch)
    inputs, targets = [5, 0, 1, 2], [0, 1, 2, 5]
    steps = [model.decoder(torch.tensor([inputs[: end + 1]]), *memory)[0, -1] for end in range(4)]
    steps = [model.decoder.output(states).log_softmax(0) for states in steps]
    expected = -sum(0.9 * scores[target] + 0.1 * scores.mean() for scores, target in zip(steps, targets, strict=True))
    assert_equal_but_for_rounding(model.losses(batch)["attention"].sums[0], expected)


@pytest.mark.parametrize(
    ("size", "low", "high"),
    [("_tiny", 0.1, 0.3), ("_small", 0.5, 1.2), ("", 2, 3), ("_medium", 25, 35), ("_large", 115, 125)],
)
def test_model_sizes(size, low, high):
    with torch.device("meta"):
        model = Conformer(compose_config([f"model=conformer{size}"]).model, CharacterTokenizer("abcdefghij" * 3))
    assert low < sum(map(torch.numel, model.parameters())) / 1e6 < high


def test_consistency_draws_two_views_of_a_clip_together():
    """Against the published loss, with the views taken from the encoder's input."""
    torch.manual_seed(0)
    masks = SpecAugmentConfig(time_warp=5, frequency_width=4)
    model = Conformer(
        ConformerConfig(mel_bins=16, width=16, dropout=0, consistency_weight=0.2, specaugment=masks), TOKENIZER
    )
    batch, seen = batch_of(["abcd dcba ab", "ab"]), []
    hook = model.encoder.front_end.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    terms = model.losses(batch)
    (features, frames, *_), plain = seen[0], 0
    hook.remove()

    def scores_of(row, length):
        one_view = Encoded(features[[row], :length], frames[[row]])
        with model.encoder.front_end.register_forward_hook(lambda *_: one_view):
            return ctc_scores(model, batch.select([row % 2]))[0][0]

    shown = (features[:2] != 0) & (features[2:] != 0)
    assert torch.equal(features[:2][shown], features[2:][shown])
    assert not torch.equal(features[:2], features[2:])
    for row, length in enumerate(frames[:2].tolist()):
        a, b = scores_of(row, length), scores_of(row + 2, length)
        tokens = torch.tensor(batch.rows[row].tokens)
        for one, other in ((a, b.detach()), (b, a.detach())):
            ctc = F.ctc_loss(
                one, tokens, torch.tensor(len(one)), torch.tensor(len(tokens)), model.named_heads()["ctc"].blank, "sum"
            )
            plain += (ctc + 0.2 * (other.exp() * (other - one)).sum()) / 2
    ours = sum(term.coefficient * term.sums.sum() for term in terms.values())
    assert_equal_but_for_rounding(ours, plain)
    assert_equal_but_for_rounding(*(torch.autograd.grad(loss, model.ctc.weight)[0] for loss in (ours, plain)))
    assert not model.eval().losses(batch)["consistency"].sums.any()
