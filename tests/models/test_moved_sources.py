"""Frozen weights are known by their hashes, wherever they are now."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from asr_train import api
from tests.support.harness import Run, assert_identical, command, tensors


def with_other_weights(folder, copy):
    shutil.copytree(folder, copy)
    save_file({name: each + 1 for name, each in tensors(copy).items()}, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize(
    ("family", "name", "key", "remedy"),
    [
        ("whisper", "whisper", "model.pretrained", "model.pretrained"),
        pytest.param("whisper", "whisper", "model.pretrained", "init_from.path", marks=pytest.mark.slow),
        pytest.param("speech_llm", "whisper", "model.encoder", "model.encoder", marks=pytest.mark.slow),
        pytest.param("speech_llm", "llama", "model.pretrained", "model.pretrained", marks=pytest.mark.slow),
    ],
)
def test_a_base_model_that_has_moved(tmp_path, hub, new_run, valid_set, family, name, key, remedy):
    base = shutil.copytree(hub / name, tmp_path / "base")
    unbroken = new_run(tmp_path / "unbroken", family, "model.lora.rank=2", f"{key}={base}").train("train.max_steps=3")
    run = unbroken.again(tmp_path / "run").train("train.max_steps=2")
    other = with_other_weights(base, tmp_path / "other")
    run.attempt("train.max_steps=3", f"{key}={other}").refused("not the one that was trained with")
    moved = base.rename(tmp_path / "moved")
    run.attempt("train.max_steps=3").refused(base, "gone", f"{key}=PATH")
    assert_identical(run.train("train.max_steps=3", f"{remedy}={moved}"), unbroken)
    clip = next(valid_set.parent.glob("*.wav"))
    expected = command("transcribe", run.folder, clip).succeeded().out
    command("transcribe", unbroken.folder, clip).refused("--weights-from")
    command("transcribe", unbroken.folder, clip, "--weights-from", other).refused("not the one")
    assert command("transcribe", unbroken.folder, clip, "--weights-from", moved).succeeded().out == expected
    assert api.load(unbroken.folder, weights_from=moved).transcribe(clip) == expected.partition("\t")[2].strip()


def test_a_full_fine_tune_keeps_its_base_unless_that_is_gone(tmp_path, hub, new_run):
    base = shutil.copytree(hub / "whisper", tmp_path / "base")
    run = new_run(tmp_path / "run", "whisper", f"model.pretrained={base}").train("train.max_steps=1")
    run.attempt("train.max_steps=2", f"model.pretrained={hub}/whisper").refused("model.pretrained was")
    run.train("train.max_steps=2", f"model.pretrained={base.rename(tmp_path / 'moved')}")


@pytest.mark.parametrize(
    "settings",
    [
        "init_from.path={} model.freeze=[encoder] checkpoint.excludes=[encoder]",
        pytest.param("objective=distill objective.teacher={0} tokenizer.path={0}", marks=pytest.mark.slow),
        pytest.param("init_from.path={} objective=grpo objective.group=2", marks=pytest.mark.slow),
    ],
)
def test_a_source_whose_own_run_has_gone_on(tmp_path, trained, train_set, settings):
    source = trained.again(shutil.copytree(trained.folder, tmp_path / "source"))
    unbroken = Run(
        tmp_path / "unbroken", train_set, *settings.format(source.folder).split(), "train.max_steps=4"
    ).train()
    run = unbroken.again(tmp_path / "run").train("train.max_steps=2")
    source.train("train.max_steps=242", "checkpoint.avg_nbest_model=2")
    assert not torch.equal(*(each.final()["encoder.layers.0.norm.weight"] for each in (source, trained)))
    assert_identical(run.train(), unbroken)
    command("evaluate", unbroken.folder, train_set, "--trust-code").succeeded()


def test_a_source_that_is_not_needed_is_refused(trained, valid_set):
    command("evaluate", trained.folder, valid_set, "--weights-from", trained.folder).refused("not needed")
