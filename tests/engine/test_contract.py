"""The contract that every engine keeps, in each precision."""

import pytest
import torch

from tests.support.engine_contract import check
from tests.support.harness import Job
from tests.support.marks import exhaustive_but

ENGINES = {
    "one": (1, []),
    "ddp": (2, []),
    "fsdp": (2, ["fsdp=full"]),
    **{f"zero{stage}": (2, [f"deepspeed=zero{stage}"]) for stage in range(4)},
}

HALF_PRECISIONS = {"bf16": ["use_bf16=true"], "fp16": ["use_fp16=true", "loss_scale.initial_power=10"]}

VARIANTS = [
    pytest.param(1, "fsdp=full", marks=pytest.mark.exhaustive),
    pytest.param(1, "deepspeed=zero3", marks=pytest.mark.exhaustive),
    (3, "deepspeed=zero3 use_bf16=true activation_checkpointing=true"),
    (2, "fsdp=keep_params use_bf16=true fsdp.reduce_dtype=fp32 frozen_dtype=bf16"),
    (2, "fsdp=offload activation_checkpointing=true frozen_dtype=bf16"),
    pytest.param(2, "deepspeed=zero2_offload deepspeed.reduce_bucket_size=2000", marks=pytest.mark.exhaustive),
    (2, "deepspeed=zero2_offload use_fp16=true loss_scale.fixed=512"),
    pytest.param(2, "deepspeed=zero3_offload", marks=pytest.mark.exhaustive),
    (2, "use_fp16=true weights_dtype=fp16 frozen_dtype=fp16 loss_scale.initial_power=10"),
    (1, "weights_dtype=bf16 frozen_dtype=bf16"),
    (2, "compile=true compile_backend=eager activation_checkpointing=true"),
]

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run_contract(folder, device, processes, settings):
    if device == "cuda":
        processes = min(processes, torch.cuda.device_count())
    Job(check, [*settings, f"device={device}"], folder, processes=processes).wait().succeeded()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("engine", ENGINES)
def test_contract(tmp_path, engine, device):
    run_contract(tmp_path, device, *ENGINES[engine])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
@pytest.mark.parametrize("engine", exhaustive_but(ENGINES, "one", "ddp", "fsdp", "zero2", "zero3"))
@pytest.mark.slow
def test_contract_in_half_precision(tmp_path, engine, precision, device):
    processes, settings = ENGINES[engine]
    run_contract(tmp_path, device, processes, settings + HALF_PRECISIONS[precision])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("processes", "settings"), VARIANTS)
@pytest.mark.slow
def test_contract_with_options(tmp_path, processes, settings, device):
    run_contract(tmp_path, device, processes, settings.split())
