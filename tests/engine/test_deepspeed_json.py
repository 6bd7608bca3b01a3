"""The DeepSpeed JSON that is made from a config and a user's own file."""

import json

import pytest

from asr_train.core.errors import UserError
from asr_train.engine.config import EngineSetup
from asr_train.engine.deepspeed_json import deepspeed_json
from tests.support.harness import PlainRun, compose_config


def json_for(folder, theirs, *settings):
    (folder / "ds.json").write_text(json.dumps(theirs))
    config = compose_config([f"deepspeed.config={folder}/ds.json", "optim=adamw", *settings])
    return deepspeed_json(EngineSetup(config, "fp16" if config.use_fp16 else "fp32", 5.0, 4), processes=2)


def test_a_json_that_names_another_optimizer_than_the_runs_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"'AdamW', but the config gives 'Muon' through optim\.name"):
        json_for(tmp_path, {"optimizer": {"type": "AdamW"}}, "deepspeed=zero2", "optim=muon")


def test_a_users_deepspeed_json_is_merged(tmp_path):
    theirs = {
        "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": "auto", "hysteresis": 2},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
        "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": "auto"},
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 5,
        "train_batch_size": "auto",
    }
    merged = json_for(tmp_path, theirs, "use_fp16=true", "loss_scale.window=7", "deepspeed.reduce_bucket_size=99")
    assert merged["zero_optimization"] == {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 99}
    assert (merged["fp16"]["enabled"], merged["fp16"]["loss_scale_window"]) == (True, 7)
    assert (merged["gradient_accumulation_steps"], merged["gradient_clipping"]) == (4, 5)
    assert "optimizer" not in merged


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "stage to 3, but the config gives 2"),
        ({"bf16": {"enabled": True}}, "True, but the config gives False through use_bf16"),
        ({"gradient_clipping": 1.0}, "1.0, but the config gives 5.0 through train.grad_clip"),
        ({"optimizer": {"params": {"lr": 0.5}}}, "0.5, but the config gives 0.001"),
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "NVMe"),
    ],
)
def test_a_contradiction_with_the_users_json_names_both_values(tmp_path, theirs, message):
    with pytest.raises(UserError, match=message):
        json_for(tmp_path, theirs, "deepspeed=zero2")


def test_deepspeed_trains_with_a_users_json(tmp_path, train_set):
    run = PlainRun(tmp_path / "run", train_set, f"deepspeed.config={tmp_path}/ds.json", "train.max_steps=1")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1, "overlap_com": true}}')
    run.attempt().refused("overlap_com")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}, "gradient_clipping": "auto"}')
    assert "ZeRO-1" in run.train().last.err
    assert run.last.out == f"Model: {run.folder}/final\n"


def test_the_default_warm_up_gives_way_to_the_users_json(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"scheduler": {"params": {"warmup_num_steps": 200}}}))
    settings = ["deepspeed=zero2", f"deepspeed.config={tmp_path}/ds.json"]
    assert compose_config(settings).schedule.warmup_steps == 200
    assert compose_config([*settings, "schedule.warmup_steps=5"]).schedule.warmup_steps == 5
