"""Pretend CUDA refuses and allows what CUDA does. With `-m gpu`, the same checks show that this is what CUDA does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.support.devices import CPU, DEVICES, PRETEND, call_on, needs_cuda_build, planned_shapes
from tests.support.harness import CHECKOUT, PlainRun


def refusals():
    import asr_train

    assert asr_train.__file__.startswith(str(CHECKOUT))
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    for mistake in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: here[there.long()],
        lambda: torch.tensor(1.0).add_(there[0]),
        lambda: there.normal_(generator=torch.Generator()),
        there.numpy,
        there.pin_memory,
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"cuda|same device"):
            mistake()
    assert (there * torch.tensor(2.0))[here.long()].tolist() == [2, 2, 2]


def replacing_a_weights_data():
    layer = nn.Linear(2, 2, bias=False)
    weight = layer.weight
    for device, dtype in (("cuda", torch.bfloat16), ("cuda", torch.float32), ("cpu", torch.float64)):
        weight.data, weight.grad = torch.eye(2).to(device, dtype), None
        weight.data[0].mul_(3)
        output = layer(torch.ones(2, device=device, dtype=dtype))
        output.sum().backward()
        assert (output.tolist(), weight.grad.device.type, weight.grad.dtype) == ([3, 1], device, dtype)


def recomputing_dropout():
    gradients, calls = [], []

    def block(values):
        calls.append(None)
        return F.dropout(values.sin(), 0.5).square().cos()

    for function in (block, partial(checkpoint, block, use_reentrant=False)):
        torch.cuda.manual_seed(1)
        values = torch.ones(64, device="cuda", requires_grad=True)
        function(values).sum().backward()
        gradients.append(values.grad.tolist())
    assert gradients[0] == gradients[1]
    assert len(calls) == 3


def registering_host_memory():
    buffer, runtime = torch.zeros(1 << 16), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    buffer.copy_(torch.ones(1 << 16, device="cuda"), non_blocking=True)
    torch.cuda.synchronize()
    assert runtime.cudaHostUnregister(buffer.data_ptr()) == runtime.cudaError.success
    assert buffer.all()
    with pytest.raises(torch.cuda.CudaError):
        torch.cuda.check_error(runtime.cudaHostUnregister(buffer.data_ptr()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("check", [refusals, replacing_a_weights_data, recomputing_dropout, registering_host_memory])
def test_the_device_behaves_as_cuda(device, check):
    call_on(device, check).succeeded()


def read_and_plan():
    for length in (8, 8, 9):
        values = torch.ones(1, 1, length, device="cuda")
        F.conv1d(values, values[..., :3])
        F.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 3))
    values.sum().item(), values.tolist(), values[values > 0], values[:, [0]]
    F.scaled_dot_product_attention(values, values, values)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        F.scaled_dot_product_attention(values.mT, values.mT, values.mT)


@needs_cuda_build
def test_reads_and_distinct_shapes_are_recorded():
    observed = call_on(PRETEND, read_and_plan).succeeded()
    assert observed.reads == {"_local_scalar_dense": 1, "_to_copy": 1, "index": 1}
    assert observed.shapes == {
        "convolution": [[[1, 1, 8], [1, 1, 3]], [[1, 1, 9], [1, 1, 3]]],
        "attention_with_cudnn": [[[1, 1, 9]] * 3],
        "attention_without_cudnn": [[[1, 9, 1]] * 3],
    }


@needs_cuda_build
def test_a_runs_shapes_include_the_backward_pass_and_the_features(tmp_path, train_set):
    shapes = planned_shapes(PlainRun(tmp_path, train_set), "train.max_steps=1")
    assert {"convolution", "convolution_backward", "_fft_r2c"} <= shapes.keys()


def fetch_a_kernel():
    import kernels

    kernels.get_kernel("kernels-community/activation", version=1)


def test_fetching_a_kernel_from_the_hub_fails():
    pytest.importorskip("kernels")
    observed = call_on(CPU, fetch_a_kernel)
    assert observed.status == 1
    assert "A kernel was to be fetched" in observed.err
