"""oneDNN's products, which only some CPUs are given, are checked on every CPU that has the library."""

import random

import pytest
import torch
from torch import nn

from asr_train.api import train
from asr_train.engine.cpu_products import gains_from_onednn, onednn_products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def onednn_shapes(work):
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    return [str(event.input_shapes) for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]


def matrix(draw, rows, columns):
    layouts = [
        lambda: torch.randn(rows, columns),
        lambda: torch.randn(columns, rows).T,
        lambda: torch.randn(rows + 3, 2 * columns)[3:, ::2],
        lambda: torch.randn(columns, rows + 5)[:, 5:].T,
        lambda: torch.randn(columns).expand(rows, columns),
    ]
    return draw.choice(layouts)()


@pytest.mark.parametrize("seed", range(4))
def test_products_of_any_size_and_layout_are_those_in_float64(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(25):
        rows, inner, columns = (draw.choice([0, 1, 33, 129, 256, 256, 301, 301, 1000, 1000]) for _ in range(3))
        left, right = matrix(draw, rows, inner), matrix(draw, inner, columns)
        added = draw.choice([torch.randn(2 * columns)[::2], torch.randn(1), torch.randn(rows, columns)])
        scales = draw.choice([{}, {}, {"alpha": 0.5}, {"beta": 2}])
        with onednn_products():
            found = left @ right, torch.addmm(added, left, right, **scales)
        wide = left.double(), right.double()
        for own, wanted in zip(found, (torch.mm(*wide), torch.addmm(added.double(), *wide, **scales)), strict=True):
            assert own.is_contiguous()
            torch.testing.assert_close(own, wanted.float(), atol=1e-3, rtol=0)


def test_a_layer_gets_its_three_products_from_onednn_and_its_gradients_are_torchs():
    torch.manual_seed(0)
    layer, states = nn.Linear(128, 384), torch.randn(3, 337, 128, requires_grad=True)

    def gradients():  # the output is changed in place, as a ReLU may do
        return torch.autograd.grad(layer(states).tanh_().square().sum(), [states, *layer.parameters()])

    with onednn_products():
        found, calls = gradients(), onednn_shapes(gradients)
    assert (len(calls), onednn_shapes(gradients)) == (3, [])
    torch.testing.assert_close(found, gradients(), atol=1e-3, rtol=1e-4)


def test_batches_of_many_lengths_need_few_kernels():
    layer = nn.Linear(64, 128)

    def work():
        for frames in range(1025, 2048, 13):
            layer(torch.randn(frames, 64)).square().sum().backward()

    with onednn_products():
        assert len(set(onednn_shapes(work))) == 2 * 8


def test_wrong_arguments_get_torchs_own_errors():
    square = torch.ones(256, 256)
    with onednn_products():
        for other, message in [(square[1:], "cannot be multiplied"), (square.double(), "dtype"), (square[0], "matrix")]:
            with pytest.raises(RuntimeError, match=message):
                torch.mm(square, other)


def test_a_run_uses_them_where_they_gain_and_gives_torch_its_kernels_back(tmp_path, train_set):
    settings = f"data.train={train_set}", "train.max_steps=1", "data.step_seconds=20", f"output_dir={tmp_path}"
    assert bool(onednn_shapes(lambda: train(*settings, "device=cpu", "train.report=false"))) == gains_from_onednn()
    assert not onednn_shapes(lambda: torch.ones(256, 256) @ torch.ones(256, 256))
