"""Each faster path gives the gradients or the transcripts of the plain one."""

from dataclasses import replace

import pytest
import torch
import transformers

from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.models.heads import output_layer
from asr_train.models.heads.fixed_cache import fixed_cache
from asr_train.search.hypothesis import SearchOptions
from asr_train.search.scorer import UNSCORED, Scorer
from tests.models.test_architectures import ours
from tests.support.batches import new_batch, new_model

NO_MASKS = ("model.specaugment.frequency_masks=0", "model.specaugment.time_width=0")


def loss_and_gradients(model, batch):
    model.zero_grad()
    torch.manual_seed(0)
    sums = sum(term.sums for term in model.losses(batch).values())
    (sums * torch.arange(1, len(sums) + 1)).sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert gradients
    return sums.detach(), gradients


def assert_same(found, expected):
    largest = max(each.abs().max() for each in expected[1].values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * largest)


@pytest.mark.parametrize(
    "case",
    ["whisper", "whisper model.freeze_embeddings=false", "speech_llm", "hybrid", "qwen3_asr", "moonshine"],
)
def test_a_loss_in_chunks_is_that_of_all_logits(hub, recogniser, monkeypatch, case):
    name, *settings = case.split()
    model = ours(recogniser, name) if name in ("qwen3_asr", "moonshine") else new_model(hub, name, *settings)
    batch = new_batch(model)
    expected = loss_and_gradients(model, replace(batch, needs_predictions=True))
    shapes = []

    def linear(states, *weights, plain=output_layer.linear):
        logits = plain(states, *weights)
        shapes.append(logits.shape)
        return logits

    monkeypatch.setattr(output_layer, "linear", linear)
    assert_same(loss_and_gradients(model, batch), expected)
    ((positions, classes),) = shapes
    shapes.clear()
    monkeypatch.setattr(output_layer, "_LOGITS_ON_A_CPU", 4 * classes)
    assert_same(loss_and_gradients(model, batch), expected)
    assert max(shapes) == (4, classes) < (positions, classes)


@pytest.mark.parametrize(
    ("kind", "settings", "is_separate"),
    [("llama", {}, True), ("granite", {"logits_scaling": 2.0}, False), ("gemma2", {"head_dim": 8}, False)],
)
def test_logits_that_a_model_scales_or_caps_are_left_to_it(kind, settings, is_separate):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=9, num_hidden_layers=1, **sizes, **settings)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    before = network(torch.tensor([[3, 4]])).logits
    assert (output_layer.separate_output_layer(network, "inputs_embeds") is not None) == is_separate
    assert torch.equal(network(torch.tensor([[3, 4]])).logits, before)


@pytest.mark.parametrize("seed", range(3))
def test_a_fixed_cache_holds_what_a_growing_one_does(seed):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(num_hidden_layers=1)
    fixed = fixed_cache(config, 6)
    plain = transformers.DynamicCache(config=config)
    rows = 2
    for count in (3, *[1] * 12):
        states = torch.randn(2, rows, 2, count, 4)
        torch.testing.assert_close(fixed.update(*states, 0), plain.update(*states, 0), rtol=0, atol=0)
        parents = torch.randint(rows, (int(torch.randint(1, 6, ())),))
        rows = len(parents)
        fixed.reorder_cache(parents)
        plain.reorder_cache(parents)


class Indifferent(Scorer):
    """With it, a beam of 1 takes the general search."""

    def start(self):
        return UNSCORED

    def extend(self, scored, token):
        return [scored]

    def finish(self, scored):
        return 0.0


@torch.no_grad()
@pytest.mark.parametrize("blank_bias", [-1.0, 0.3, 1.0])
@pytest.mark.parametrize("name", ["transducer", "parakeet_rnnt", "parakeet_tdt"])
def test_greedy_search_of_a_batch_is_a_beam_of_one(hub, recogniser, monkeypatch, name, blank_bias):
    model = new_model(hub, name) if name == "transducer" else ours(recogniser, name)
    head = model.named_heads()["transducer"]
    output = head.output if name == "transducer" else head.joint.head
    output.bias[head.blank] = blank_bias
    batch = new_batch(model)
    encoded = model.encode_batch(batch)
    found = head.search(encoded, batch, SearchOptions(banned=[2]))
    beams = [
        head.new_beam(SearchOptions(scorers=[Indifferent()], banned=[2]), length) for length in encoded.lengths.tolist()
    ]
    for beam in beams:
        beam.classes_to_try = beam.durations_to_try = 1
    head.advance(beams, encoded)
    for (ours_,), (expected,) in zip(found, [beam.hypotheses() for beam in beams], strict=True):
        assert [(each.token, each.frame, each.frames) for each in ours_.emissions] == [
            (each.token, each.frame, each.frames) for each in expected.emissions
        ]
        assert ours_.score == pytest.approx(expected.score, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "layer"),
    [
        ("wav2vec2", (), "network.wav2vec2.feature_extractor.conv_layers.1"),
        ("whisper", ("model.freeze_encoder=true", *NO_MASKS), "whisper.model.encoder.conv1"),
    ],
)
def test_frozen_outputs_are_computed_once_and_give_the_plain_gradient(hub, family, settings, layer):
    model = new_model(hub, family, *settings).train()
    batch = new_batch(model)
    expected = loss_and_gradients(model, batch)
    calls = []
    model.get_submodule(layer).register_forward_hook(lambda *_: calls.append(1))
    model.keep_frozen_outputs(FrozenOutputs(1e9))
    first = loss_and_gradients(model, batch)
    assert_same(first, expected)
    torch.testing.assert_close(loss_and_gradients(model, batch), first, rtol=0, atol=0)
    assert len(calls) == len(batch.rows)
    model.keep_frozen_outputs(FrozenOutputs(0))
    torch.testing.assert_close(loss_and_gradients(model, batch), first, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [NO_MASKS, ("model.freeze_encoder=true",)])
def test_an_encoder_that_learns_or_masks_is_computed_each_time(hub, settings):
    model = new_model(hub, "whisper", *settings).train()
    outputs = FrozenOutputs(1e9)
    model.keep_frozen_outputs(outputs)
    model.losses(new_batch(model))
    assert outputs.room == 1e9
