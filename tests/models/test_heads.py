"""Models as an encoder and heads: what they say they can do, and that a new part needs no other change."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from asr_train.core.errors import UserError
from asr_train.data.loading.evaluation import EvaluationBatch
from asr_train.inference.config import DecodingConfig
from asr_train.inference.corpus import transcribe_batch
from asr_train.inference.methods import METHODS
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.models.heads.ctc import CtcHead
from asr_train.objectives.policy import policies
from tests.support.batches import batch_for, create, new_batch, new_model
from tests.support.harness import CHECKOUT, PlainRun, Run, command
from tests.support.second_head import WithReversedCtc

WITHOUT_DECODER = ("model.decoder_layers=0", "model.ctc_weight=1")


def methods_of(model):
    found = []
    for method in METHODS:
        try:
            Transcriber(model, DecodingConfig(method))
        except UserError:
            continue
        found.append(method)
    return found


@pytest.mark.parametrize(
    ("family", "settings", "heads", "methods"),
    [
        ("hybrid", (), ["ctc", "decoder"], ["greedy", "ctc_greedy", "ctc_beam", "attention_beam", "rescoring"]),
        ("hybrid", WITHOUT_DECODER, ["ctc"], ["greedy", "ctc_greedy", "ctc_beam"]),
        ("transducer", (), ["transducer", "ctc"], ["greedy", "ctc_greedy", "ctc_beam", "transducer_beam"]),
        ("transducer", ("model.ctc_weight=0",), ["transducer"], ["greedy", "transducer_beam"]),
        ("wav2vec2", ("model.ctc_weight=0", "model.transducer.width=8"), ["transducer"], ["greedy", "transducer_beam"]),
        ("wav2vec2", (), ["ctc"], ["greedy", "ctc_greedy", "ctc_beam"]),
        ("whisper", (), ["decoder"], ["greedy", "attention_beam"]),
        ("speech_llm", (), ["decoder"], ["greedy", "attention_beam"]),
    ],
)
def test_a_model_can_do_what_it_says_and_no_more(hub, family, settings, heads, methods):
    model = new_model(hub, family, *settings)
    assert list(model.named_heads()) == heads
    assert list(policies(model)) == [head for head in heads if head != "transducer"]
    assert "ctc" not in heads or isinstance(model.named_heads()["ctc"], CtcHead)
    assert methods_of(model) == methods
    batch = new_batch(model)
    for method in methods:
        transcriber = Transcriber(model, DecodingConfig(method, beam=2), confidence=True)
        assert [0 <= each.confidence <= 1 for each in plain_forward(model)(transcriber.of_batch, batch)] == [True] * 3
    encoder = model.as_speech_encoder()
    if encoder is not None:
        assert (encoder.named_heads(), methods_of(encoder)) == ({}, [])


@pytest.mark.parametrize(
    ("family", "settings", "method", "passes"),
    [
        ("hybrid", (), "rescoring", 1),
        ("hybrid", (), "attention_beam", 1),
        ("transducer", (), "transducer_beam", 1),
        ("wav2vec2", (), "ctc_beam", 1),
        ("speech_llm", (), "greedy", 1),
        ("whisper", ("model.decoding_window=real",), "greedy", 1),
        ("whisper", (), "greedy", 1 + 3),  # once for the loss, and each of the three clips in its whole window
    ],
)
def test_a_batch_is_encoded_once_for_its_loss_search_confidence_and_times(hub, family, settings, method, passes):
    model, calls, losses = new_model(hub, family, *settings), [], {}
    batch = new_batch(model)
    expected = {name: term.sums for name, term in model.losses(batch).items()}
    model.blocks()[0].register_forward_hook(lambda *_: calls.append(1))

    def observer(model, encoded, batch):
        losses.update({name: term.sums for name, term in model.losses_from(encoded, batch).items()})

    transcriber = Transcriber(model, DecodingConfig(method, beam=2), confidence=True, word_times=True)
    transcribe_batch(EvaluationBatch(batch, [], []), transcriber, plain_forward(model), observer)
    assert len(calls) == passes
    torch.testing.assert_close(losses, expected)


def test_a_further_head_brings_its_own_loss_fit_and_cost(tmp_path, hub, train_set, valid_set):
    plain = new_model(hub, "hybrid")
    model, samples, tokens = WithReversedCtc(plain.config, plain.tokenizer), np.array([16000, 16000]), np.array([5, 13])
    assert plain.fits(samples, tokens, 0 * tokens).tolist() == [True, True]
    assert model.fits(samples, tokens, 0 * tokens).tolist() == [True, False]
    assert (model.training_cost(samples, tokens) - plain.training_cost(samples, tokens)).tolist() == [125, 325]

    family = "model.family=tests.support.second_head:WithReversedCtc"
    run = PlainRun(tmp_path, train_set, family, f"data.valid={valid_set}", "data.max_skipped_share=1").train(
        "train.max_steps=3"
    )
    for row in run.rows():
        assert row["loss"] == pytest.approx(row["loss_ctc"] + 0.5 * row["loss_reversed"])
    assert "reversed.weight" in run.final()


def test_wav2vec2_masks_as_often_a_second_as_its_settings_say(hub):
    masks = {"frequency_masks": 0, "time_masks_per_second": 2.0, "time_width": 1}
    model, hidden = create("wav2vec2", hub / "wav2vec2", specaugment=masks).train(), []
    model.network.base_model.encoder.register_forward_pre_hook(
        lambda _, inputs: hidden.append((~inputs[0].any(2)).sum())
    )
    batch = batch_for(model, ["abcd " * 6])
    rows = tuple(replace(batch.rows[0], seed=seed) for seed in range(200))
    with torch.no_grad():
        model.encode_batch(replace(batch, rows=rows, waveforms=batch.waveforms.repeat(len(rows), 1)))
    seconds = len(rows) * rows[0].samples / 16000
    assert hidden[0] / seconds == pytest.approx(2 * 0.5, rel=0.15)  # a mask is 0 or 1 frames wide


def test_the_example_encoder_learns_and_gets_every_head_and_method(tmp_path, monkeypatch, train_set, valid_set):
    folder = CHECKOUT / "egs/custom_model"
    monkeypatch.syspath_prepend(folder)
    run = Run(tmp_path / "run", train_set, f"data.valid={valid_set}", "train.validate_interval=200", "optim.lr=0.01")
    run.settings = [each for each in run.settings if not each.startswith(("model.", "+exp"))]
    sizes = ("model.width=32", "model.layers=2", "model.feed_forward=32", "model.specaugment.frequency_width=2")
    heads = (
        "model.decoder_layers=1",
        "model.ctc_weight=0.5",
        "model.consistency_weight=0.1",
        "model.transducer.width=16",
    )
    run.train("model.family=gated_conv:GatedConv", *sizes, *heads, "train.max_steps=200")
    assert {"loss_ctc", "loss_attention", "loss_consistency", "loss_transducer"} <= run.rows("train")[0].keys()
    for method in ("ctc_greedy", "rescoring"):
        evaluate = ("evaluate", run.folder, valid_set, "--json", "--trust-code", "--method", method)
        results = [json.loads(command(*evaluate, "--batch-seconds", size).succeeded().out) for size in (0.1, 100)]
        assert results[0]["cer"] == results[1]["cer"] < 25


def test_an_encoder_that_miscounts_its_frames_is_named(hub):
    model = new_model(hub, "hybrid")
    right = model.encoder.output_frames
    model.output_frames = lambda samples: right(samples) + 1
    with pytest.raises(UserError, match=r"ConformerEncoder gave .* `output_frames` says"):
        model.losses(new_batch(model))
