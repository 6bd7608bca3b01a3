"""Features, the Conformer and tokenizers, each against something independent."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_contract import TOKENIZER, batch_of
from torchaudio.compliance import kaldi

from asr_train.audio.features import filterbanks, frame_count
from asr_train.audio.specaugment import SpecAugmentConfig, spec_augment
from asr_train.cli.compose import compose_config
from asr_train.core.errors import UserError
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.layers import Dropout, rotary_angles, rotate
from asr_train.models.conformer.model import Conformer
from asr_train.text.loading import load_tokenizer
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import CharacterTokenizer, TokenizerConfig, train_tokenizer

HYBRID = ConformerConfig(layers=2, width=32, feed_forward=32, subsampling_channels=4, decoder_layers=1, ctc_weight=0.3)


@pytest.mark.parametrize("bins", [23, 80])
def test_filterbanks_agree_with_kaldi(bins):
    batch = batch_of(["a", "bcd ab"])
    ours = filterbanks(batch.waveforms, bins)
    for row, length in enumerate(batch.lengths):
        theirs = kaldi.fbank(batch.waveforms[row : row + 1, :length] * 32768, num_mel_bins=bins)
        assert frame_count(length) == len(theirs)
        torch.testing.assert_close(ours[row, : len(theirs)], theirs, atol=2e-3, rtol=0)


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


def test_spec_augment_masks_within_its_limits():
    config, features = SpecAugmentConfig(1, 10, 1.0, 12), torch.ones(200, 100, 40)
    hidden = spec_augment(features, torch.full((200,), 100), range(200), config) == 0
    assert set(hidden.all(1).sum(1).tolist()) == set(range(11))
    assert set(hidden.all(2).sum(1).tolist()) == set(range(13))


@pytest.mark.parametrize(
    ("size", "low", "high"), [("tiny", 0.1, 0.3), ("small", 2, 3), ("medium", 25, 35), ("large", 115, 125)]
)
def test_model_sizes(size, low, high):
    with torch.device("meta"):
        model = Conformer(compose_config([f"model=conformer_{size}"]).model, CharacterTokenizer("abcdefghij" * 3))
    assert low < sum(map(torch.numel, model.parameters())) / 1e6 < high


@pytest.mark.parametrize("config", [TokenizerConfig(), TokenizerConfig("bpe", 40), TokenizerConfig("unigram", 40)])
def test_tokenizers_lose_nothing(tmp_path, config):
    texts = ["the cat sat", "ﬁne ½ 你好", "THE hat", ""]
    train_tokenizer(config, texts, len(texts)).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    assert tokenizer.unknown("the zoo cat") == {"z", "o"}
    assert not tokenizer.unknown("that 好")


def test_a_vocabulary_smaller_than_the_alphabet_is_refused():
    with pytest.raises(UserError, match="Raise it"):
        train_tokenizer(TokenizerConfig("bpe", 3), ["abcdef"], 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Don’t,\tSTOP -- 'now'! ", "don't stop now"),
        ("你好，世界。", "你好世界"),
        ("किताब, कुतुब।", "किताब कुतुब"),
        ("Cafe\u0301", "café"),
    ],
)
def test_normalisation_spares_other_scripts(text, expected):
    assert Normaliser(case="lower", remove_punctuation=True)(text) == expected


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
