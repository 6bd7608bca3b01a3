"""Half precision, the loss scale, and the choice of kernels."""

import math
from contextlib import ExitStack

import pytest
import torch

from asr_train.core import private_apis
from asr_train.engine.config import LossScaleConfig
from asr_train.engine.precision import LossScaler
from asr_train.engine.process import unplanned_attention
from tests.support.harness import Run


def test_half_precision_really_acts_and_logs_the_true_norm(tmp_path, train_set):
    settings = ("train.max_steps=2", "train.grad_clip=0.1")
    full = Run(tmp_path / "fp32", train_set, *settings).train()
    for precision, extra, scale in (("bf16", [], None), ("fp16", ["loss_scale.initial_power=8"], 256)):
        run = Run(tmp_path / precision, train_set, *settings).train(f"use_{precision}=true", *extra)
        assert run.column("loss_scale") == [scale] * 2
        assert run.column("grad_norm") == pytest.approx(full.column("grad_norm"), rel=0.05)
        assert run.column("loss") != full.column("loss")
        assert f"{precision} autocast" in run.last.err
        is_native = precision == "bf16" and private_apis.cpu_has_bf16_instructions()
        assert ("slower" in run.last.err) != is_native


def test_fp16_recovers_from_a_scale_of_2_to_the_32(tmp_path, train_set):
    run = Run(tmp_path, train_set, "use_fp16=true", "loss_scale.initial_power=32").train("train.max_steps=9")
    run.train("train.max_steps=30")
    scales, norms = run.column("loss_scale"), run.column("grad_norm")
    assert scales[:12] == [2**32, *(2**power for power in range(32, 21, -1))]
    assert norms[0] is None
    assert math.isfinite(norms[-1])
    assert run.column("skipped_steps")[-1] == norms.count(None) > 10


def test_the_loss_scale_follows_its_settings():
    scaler, seen = LossScaler(LossScaleConfig(initial_power=3, window=2, hysteresis=2, minimum=4)), []
    for overflowed in (True, True, True, False, False, True, False, True):
        scaler.update(overflowed)
        seen.append(scaler.state.scale)
    assert seen == [8, 4, 4, 4, 8, 8, 8, 4]
    assert not scaler.can_fall


def test_cudnns_attention_stays_off_until_the_last_of_two_overlapping_calls_ends():
    assert torch.backends.cuda.cudnn_sdp_enabled()
    first = ExitStack()
    first.enter_context(unplanned_attention())
    with unplanned_attention():
        first.close()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
