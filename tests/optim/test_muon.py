"""Muon against torch's, and under every engine."""

import numpy as np
import pytest
import torch

from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.models.families.conformer import Conformer
from asr_train.optim.muon import orthogonalised
from tests.support.batches import TOKENIZER, batch_of, plain_loss, supervised_gradient
from tests.support.harness import SMALL, Job, Run, assert_identical, compose_config, tensors
from tests.support.rounding import assert_within_rounding

SETTINGS = ("optim=muon", "optim.lr=1e-3", "optim.weight_decay=2", "model.dropout=0", "model.deep_subsampling=true")


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_muon_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.2, 2, shape[1])
    left, values, right = np.linalg.svd(matrix.double().numpy(), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() < values.max() < 1.25
    exact = torch.from_numpy(0.2 * 30**0.5 * (left * values) @ right)
    # Each iteration has sums of 30, 8 and 8 terms, and multiplies an earlier error by at most 3.4445.
    assert_within_rounding(orthogonalised(matrix[None])[0], exact, terms=46 * sum(3.4445**n for n in range(4)))


def check_against_torch():
    config = compose_config([*SMALL, *SETTINGS])
    ours, plain = (torch.manual_seed(0) and Conformer(config.model, TOKENIZER) for _ in range(2))
    start, engine = (
        {name: each.clone() for name, each in plain.state_dict().items()},
        create_engine(ours, EngineSetup(config, "fp32", 0, 1), Ranks(cpu=True)),
    )
    kernels = [stage.weight for stage in plain.encoder.subsampling.stages[1:]]
    matrices = [weight for weight in plain.encoder.parameters() if weight.ndim == 2]
    others = [
        {"params": [weight], "weight_decay": 2 * (weight.ndim > 1)}
        for weight in plain.parameters()
        if not any(weight is each for each in matrices + kernels)
    ]
    flat = [kernel.detach().flatten(1) for kernel in kernels]  # views, since torch's Muon takes only matrices
    optimizers = [
        torch.optim.Muon(matrices + flat, 1e-3, 2, 0.9, nesterov=False, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 1e-3, (0.9, 0.98)),
    ]
    for texts in (["ab cd", "dcba dc"], ["a", "bb cad"], ["dab"]):
        supervised_gradient(engine, [batch_of(texts)])
        engine.update(1e-3)
        plain_loss(plain, batch_of(texts)).backward()
        for view, kernel in zip(flat, kernels, strict=True):
            view.grad = kernel.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
        plain.zero_grad()
    for name, weight in plain.named_parameters():
        if weight.ndim == 2 or any(weight is each for each in kernels):  # torch's iterations are in bf16
            assert (ours.weights()[name] - weight).norm() < 0.08 * (weight - start[name]).norm(), name


def test_steps_match_torchs_muon_with_adamw():
    Job(check_against_torch).wait().succeeded()


@pytest.mark.slow
def test_it_passes_through_every_engine_and_resumes_bit_for_bit(tmp_path, train_set):
    alone = Run(tmp_path / "alone", train_set, "optim.lr=1e-3", "optim.weight_decay=2").train("train.max_steps=14")
    assert_identical(alone.again(tmp_path / "resumed").train("train.max_steps=5").train("train.max_steps=14"), alone)
    run = alone.again(tmp_path / "run")
    (tmp_path / "all.json").write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    engines = [
        f"deepspeed.config={tmp_path}/all.json",
        "deepspeed=zero2",
        "deepspeed=zero0",
        "fsdp=full",
        "fsdp=none",
    ]
    for number, engine in enumerate(engines, 1):
        run.train(engine, f"train.max_steps={2 * number}", processes=2)
    run.train("train.max_steps=14")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-3)


@pytest.mark.parametrize("settings", ["weights_dtype=bf16", "deepspeed=zero1", "deepspeed=zero3"])
@pytest.mark.slow
def test_half_weights_follow_their_masters(tmp_path, train_set, settings):
    only_matrices = "model.freeze=[ctc,encoder.subsampling.stages]"
    plain = Run(tmp_path / "plain", train_set, "optim.lr=0.01", only_matrices, "train.max_steps=4").train()
    half = plain.again(tmp_path / "half").train("use_bf16=true", settings)
    assert half.column("loss") == pytest.approx(plain.column("loss"), rel=0.03)


def test_muon_stores_no_second_moment_and_can_hand_over_to_adamw(tmp_path, train_set):
    run = Run(tmp_path, train_set, "optim.lr=1e-3", "optim.weight_decay=0", "schedule=constant")
    stored = tensors(run.train("train.max_steps=20").checkpoint() / "optimizer")
    matrix = "encoder.layers.0.convolution.gate.weight"
    assert {f"{matrix}.exp_avg", "ctc.weight.exp_avg", "ctc.weight.exp_avg_sq"} <= stored.keys()
    assert f"{matrix}.exp_avg_sq" not in stored
    run.train("train.max_steps=21", "optim=adamw")
    moved = (run.weights(21)[matrix] - run.weights(20)[matrix]).square().mean().sqrt()
    assert 0.05e-3 < moved < 0.5e-3  # Muon's own updates have a size of 0.2 times the rate
    assert run.train("train.max_steps=22", "optim=muon").column("skipped_steps")[-1] == 0
