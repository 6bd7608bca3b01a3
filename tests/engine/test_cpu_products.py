"""oneDNN's linear layers, which only some CPUs are given, are checked on every CPU that has the library."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from asr_train.api import load, train
from asr_train.models.cpu_products import OneDnnAttention, gains_from_onednn, use_onednn
from tests.support.harness import Run

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def onednn_shapes(work, operator="aten::mkldnn_linear_backward_weights"):
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return [str(event.input_shapes) for event in profile.events() if event.name == operator]


def fast_layer(*arguments):
    layer = nn.Linear(*arguments)
    use_onednn(layer)
    return layer


def inputs_in_any_layout(draw, frames, width):
    layouts = [
        lambda: torch.randn(frames, width),
        lambda: torch.randn(3, width, frames).mT,
        lambda: torch.randn(2, frames + 3, 2 * width)[:, 3:, ::2],
        lambda: torch.randn(width).expand(2, 2, frames, width),
    ]
    return draw.choice(layouts)()


def outputs_and_gradients(forward, layer, inputs):
    inputs = inputs.detach().requires_grad_()
    outputs = forward(inputs).tanh_()  # changed in place, as a ReLU may do
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    return [outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *trained])]


@pytest.mark.parametrize("seed", range(3))
def test_outputs_and_gradients_of_any_size_and_layout_are_those_in_float64(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(20):
        frames = draw.choice([0, 1, 129, 256, 301, 500])
        layer = nn.Linear(draw.choice([3, 129, 256]), draw.choice([1, 200, 256]), bias=draw.random() < 0.7)
        for weight in layer.parameters():
            weight.requires_grad_(draw.random() < 0.7)
        reference = copy.deepcopy(layer).double()
        use_onednn(layer)
        inputs = inputs_in_any_layout(draw, frames, layer.in_features)
        recomputed = draw.random() < 0.5

        def forward(inputs, layer=layer, recomputed=recomputed):
            return checkpoint(layer, inputs, use_reentrant=False) if recomputed else layer(inputs)

        expected = outputs_and_gradients(reference, reference, inputs.double())
        found = outputs_and_gradients(forward, layer, inputs)
        assert found[0].is_contiguous()
        torch.testing.assert_close(found, [each.float() for each in expected], atol=1e-3, rtol=1e-4)


def with_a_gradient_penalty(layer):
    inputs = torch.randn(301, 256, requires_grad=True)
    total = layer(inputs).tanh().sum()
    gradients = torch.autograd.grad(total, [inputs, *layer.parameters()], create_graph=True)
    penalty = sum(gradient.square().mean() for gradient in gradients)
    return torch.autograd.grad(penalty, [inputs, *layer.parameters()])


def on_nested_rows(layer):
    return layer(torch.nested.nested_tensor([torch.randn(301, 256), torch.randn(200, 256)])).unbind()


def by_keyword(layer):
    return layer(input=torch.randn(301, 256))


def with_weights_that_are_views(layer):
    flat = torch.randn(70_000) / 16
    layer.weight.data = flat[1 : 1 + 256 * 256].view(256, 256)
    layer.bias.data = flat[-512::2]
    return outputs_and_gradients(layer, layer, torch.randn(301, 256))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("use", [with_a_gradient_penalty, on_nested_rows, by_keyword, with_weights_that_are_views])
def test_a_users_model_may_use_the_layer_as_it_would_torchs(use):
    results = []
    for new_layer in (fast_layer, nn.Linear):
        torch.manual_seed(0)
        results.append(use(new_layer(256, 256)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_a_layer_keeps_a_forward_that_its_model_gave_it():
    layer = nn.Linear(256, 256)
    layer.forward = torch.zeros_like
    use_onednn(layer)
    assert not layer(torch.ones(256, 256)).any()


def test_it_keeps_no_more_for_the_backward_pass_than_torch_does():
    def kept_values(layer):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
            layer(torch.randn(3, 337, 256, requires_grad=True))
        return sum(kept)

    for is_trained in (True, False):
        fast = fast_layer(256, 256).requires_grad_(is_trained)
        assert kept_values(fast) == kept_values(nn.Linear(256, 256).requires_grad_(is_trained))


def test_a_layer_still_works_under_vmap():
    layer = fast_layer(256, 256)
    inputs = torch.randn(2, 300, 256)
    torch.testing.assert_close(torch.vmap(layer)(inputs), inputs @ layer.weight.T + layer.bias, atol=1e-4, rtol=0)


def test_batches_of_many_lengths_need_few_kernels():
    layer = fast_layer(64, 128)

    def work():
        for frames in range(1025, 2048, 13):
            layer(torch.randn(frames, 64)).square().sum().backward()

    assert len(set(onednn_shapes(work, "aten::mkldnn_convolution"))) == 8
    assert len(set(onednn_shapes(work))) == 8


def test_autocast_and_wrong_arguments_are_left_to_torch():
    layer = fast_layer(256, 256)
    square = torch.ones(256, 256)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(square).dtype == torch.bfloat16
    for other, message in [(square[:, 1:], "cannot be multiplied"), (square.double(), "dtype")]:
        with pytest.raises(RuntimeError, match=message):
            layer(other)


@pytest.mark.parametrize(
    ("options", "is_plain"),
    [
        ({}, True),
        ({"scale": 1.0, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.arange(301)[None] < 200}, False),
    ],
)
@torch.no_grad()
def test_attention_is_torchs_and_goes_to_onednn_only_without_a_mask(monkeypatch, options, is_plain):
    monkeypatch.setattr("asr_train.models.cpu_products.gains_from_onednn", lambda: True)
    inputs = torch.randn(3, 2, 301, 3, 64, generator=torch.Generator().manual_seed(0)).transpose(2, 3) / 2
    found = []

    def attend():
        with OneDnnAttention():
            found.append(nn.functional.scaled_dot_product_attention(*inputs, **options))

    assert bool(onednn_shapes(attend, "aten::mkldnn_convolution")) == is_plain
    torch.testing.assert_close(found[0], nn.functional.scaled_dot_product_attention(*inputs, **options))


def test_a_run_and_its_model_use_onednn_where_it_gains_and_no_other_model_does(tmp_path, train_set):
    settings = f"data.train={train_set}", "train.max_steps=2", "data.step_seconds=20", f"output_dir={tmp_path}"
    assert bool(onednn_shapes(lambda: train(*settings, "device=cpu", "train.report=false"))) == gains_from_onednn()
    model = load(tmp_path / "final", speech_detector=False)
    with_onednn = onednn_shapes(lambda: model.transcribe(np.zeros(320_000, np.float32)), "_OneDnnLinear")
    assert bool(with_onednn) == gains_from_onednn()
    assert not onednn_shapes(lambda: nn.Linear(256, 256)(torch.ones(256, 256)).sum().backward())


@pytest.mark.slow
def test_the_sharding_engines_agree_on_layers_that_are_large_enough_for_onednn(tmp_path, train_set):
    wide = "model.width=256", "model.feed_forward=256", "model.layers=1", "data.step_seconds=12", "train.max_steps=2"
    plain = Run(tmp_path / "plain", train_set, *wide).train()
    for engine in ("deepspeed=zero3", "fsdp=full"):
        sharded = plain.again(tmp_path / engine, engine, "activation_checkpointing=true").train(processes=2)
        for key in ("loss", "grad_norm"):
            assert sharded.column(key) == pytest.approx(plain.column(key), rel=1e-3)
