"""Composing a config, and mistakes in one."""

import pytest

from asr_train.cli.main import train_main
from asr_train.config.compose import SHIPPED
from tests.support.harness import Job, command, compose_config

MISTAKES = [
    ("train.max_step=3", "Did you mean 'train.max_steps'"),
    ("+train.max_step=3", "Did you mean 'train.max_steps'"),
    ("++model.drpout=0", "Did you mean 'model.dropout'"),
    ("+sed=1", "Did you mean 'seed'"),
    ("max_steps=1", "Did you mean 'train.max_steps'"),
    ("train.max_steps=many", "train.max_steps is 'many', but must be a whole number"),
    ("train.max_steps=2.5", "train.max_steps is 2.5"),
    ("train.max_steps=true", "train.max_steps is True"),
    ("train.accum_grad=0", "1 to 65,536 or 'auto'"),
    ("optim.lr=nan", "optim.lr is nan"),
    ("optim.lr=1,2", "optim.lr is '1,2'"),
    ("use_fp16=yes", "must be true or false"),
    ("model.dropout=1", "model.dropout is 1"),
    ("model.freeze=encoder", "in brackets"),
    ("data=x", "data is 'x'"),
    ("use_fp16=true use_bf16=true", "both true"),
    ("precision=bf16 use_fp16=true", "both true"),
    ("precision=auto use_bf16=true", "precision=auto"),
    ("deepspeed=zero2 fsdp=full", "both chosen"),
    ("deepspeed=zero4", "Did you mean 'zero"),
    ("deepspeed.offload_optimizer=true", "need an engine"),
    ("deepspeed=zero2 deepspeed.offload_param=true", "stage 3"),
    ("deepspeed=zero0 use_bf16=true weights_dtype=bf16", "wrong half-precision gradients"),
    ("fsdp.cpu_offload=true", "fsdp=full"),
    ("loss_scale.window=5", "use_fp16=true"),
    ("weights_dtype=fp16", "without a loss scale"),
    ("model=conformer_small model.decoder_layers=2", "model.ctc_weight"),
    ("model.family=conformr", "Did you mean 'conformer'"),
    ("model=openai/whisper-tiny", "model=pretrained model.pretrained=openai/whisper-tiny"),
    ("batch_size=16", "data.step_seconds"),
    ("train.max_steps=3 train.default_epochs=2", "train.default_epochs has no effect"),
    ("+exp=tinny", "Did you mean 'tiny'"),
    ("data.train=null", "data.train is not set"),
    ("data.train=nowhere.jsonl", "data.train: There is no file or folder at nowhere.jsonl"),
    ("data.valid=[{path:nowhere}]", "data.valid: There is no file"),
    ("data.valid=[{pth:nowhere}]", "Did you mean 'data.valid[0].path'"),
    ("data.format=kaldy", "Did you mean 'kaldi'"),
    ("tokenizer.path=nowhere", "tokenizer.path: There is no file"),
    ("init_from.path=nowhere", "init_from.path"),
    ("resume=nowhere", "resume: There is no file"),
    ("train.early_stopping_patience=2", "needs validation data"),
    ("seed=${nothing}", "nothing"),
    ("hydra.run.dir=x", "output_dir"),
    ("seed", "key=value"),
    ("++train_conf.accum_grad=2", "train.accum_grad"),
    ("use_deepspeed=true", "deepspeed=zero2"),
    ("init_param=model.pt", "init_from.path"),
]


@pytest.mark.parametrize(("settings", "message"), MISTAKES)
def test_a_mistake_is_refused_before_a_model_is_built(tmp_path, train_set, settings, message):
    outcome = Job(train_main, [f"output_dir={tmp_path}", f"data.train={train_set}", *settings.split()]).wait()
    assert "parameters" not in outcome.refused(message).err


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*/*.yaml")), ids=lambda file: f"{file.parent.name}={file.stem}")
def test_every_shipped_option_composes(file):
    needs = {"pretrained": ["model.pretrained=./absent"], "custom": ["model.family=egs.custom_model.conv_ctc:ConvCtc"]}
    needed = needs.get(file.stem, [])
    config = compose_config([f"{file.parent.name}={file.stem}", *needed])
    assert config.output_dir == f"exp/{file.stem if file.parent.name == 'exp' else 'default'}"


@pytest.mark.parametrize("path", ["数据/a b.jsonl", "lr=0.1/x", "a,b", "it's (new)", "007", "2027", "back\\slash\\"])
def test_paths_need_no_inner_quotes(path):
    assert compose_config([f"output_dir={path}"]).output_dir == path


def test_lists_of_corpora_need_no_inner_quotes():
    corpora = compose_config(["data.train=[甲/train.jsonl,{path:乙=1/train.jsonl,weight:2}]"]).data.corpora("train")
    assert {name: (each.path, each.weight) for name, each in corpora.items()} == {
        "甲/train": ("甲/train.jsonl", None),
        "乙=1/train": ("乙=1/train.jsonl", 2),
    }


def test_an_experiment_from_the_users_folder(tmp_path):
    (tmp_path / "exp").mkdir()
    mine = "# @package _global_\ndefaults: [tiny]\nseed: 7\ncheckpoint:\n  interval: ${train.log_interval}\n"
    (tmp_path / "exp" / "mine.yaml").write_text(mine)
    config = compose_config(["+exp=mine", "train.log_interval=3"], str(tmp_path))
    assert (config.seed, config.model.width, config.checkpoint.interval, config.output_dir) == (7, 64, 3, "exp/mine")
    for name, text, message in (
        ("mine", mine + "trian: {max_steps: 1}", "Did you mean 'train.max_steps'"),
        ("mine", "seed: 7", "@package _global_"),
        ("mine", "seed: [", "mine.yaml"),
        ("tiny", mine, "name of a shipped config"),
    ):
        (tmp_path / "exp" / f"{name}.yaml").write_text(text)
        command("train", "--config-dir", tmp_path, f"+exp={name}", "--cfg", "job").refused(message)
