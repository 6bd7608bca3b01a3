"""Frozen weights are where they were recorded or where the user names them, and their hashes check that."""

import shutil

import pytest
from safetensors.torch import save_file

from asr_train import api
from tests.support.harness import PlainRun, assert_identical, command, tensors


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
def test_a_base_model_that_has_moved(tmp_path, hub, new_run, two_clips, family, name, key, remedy):
    base = shutil.copytree(hub / name, tmp_path / "base")
    unbroken = new_run(tmp_path / "unbroken", family, "model.lora.rank=2", f"{key}={base}").train("train.max_steps=3")
    run = unbroken.again(tmp_path / "run").train("train.max_steps=2")
    other = with_other_weights(base, tmp_path / "other")
    run.attempt("train.max_steps=3", f"{key}={other}").refused("not the one that was trained with")
    moved = base.rename(tmp_path / "moved")
    run.attempt("train.max_steps=3").refused(base, "gone", f"{key}=PATH")
    assert_identical(run.train("train.max_steps=3", f"{remedy}={moved}"), unbroken)
    clip = next(two_clips.parent.glob("*.wav"))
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


@pytest.fixture(scope="module")
def gone_on(once, trained):
    """A copy of `trained` that has trained on, and so has set its first final/ aside."""

    def train(folder):
        run = trained.again(shutil.copytree(trained.folder, folder / "run"))
        return run.train("train.max_steps=242", "checkpoint.avg_nbest_model=2")

    return once("gone_on", train)


@pytest.mark.parametrize(
    ("key", "settings", "words"),
    [
        ("init_from.path", "model.freeze=[encoder] checkpoint.excludes=[encoder]", "not the one that was trained with"),
        ("objective.teacher", "objective=distill tokenizer.path={}", "not the ones that the run began with"),
        ("init_from.path", "objective=grpo objective.group=2", "not the ones that the run began with"),
    ],
)
def test_a_source_whose_own_run_has_gone_on_must_be_named(tmp_path, trained, gone_on, train_set, key, settings, words):
    source = tmp_path / "source"
    source.symlink_to(trained.folder)
    settings = [f"{key}={source}", *settings.format(trained.folder).split(), "train.max_steps=4"]
    unbroken = PlainRun(tmp_path / "unbroken", train_set, *settings).train()
    run = unbroken.again(tmp_path / "run").train("train.max_steps=2")
    source.unlink()
    source.symlink_to(gone_on.folder)
    run.attempt().refused(words, f"{key}=PATH", "final.earlier")
    assert_identical(run.train(f"{key}={source}/final.earlier"), unbroken)
    command("evaluate", run.folder, train_set, "--trust-code").succeeded()


def test_of_two_sources_those_that_are_gone_are_named(tmp_path, hub, new_run, two_clips):
    llm = shutil.copytree(hub / "llama", tmp_path / "llm")
    encoder = shutil.copytree(hub / "whisper", tmp_path / "encoder")
    run = new_run(tmp_path / "run", "speech_llm", f"model.pretrained={llm}", f"model.encoder={encoder}")
    transcribe = ("transcribe", run.train("train.max_steps=1").folder, next(two_clips.parent.glob("*.wav")))
    expected = command(*transcribe).succeeded().out
    moved = {str(llm): llm.rename(tmp_path / "moved-llm")}
    assert command(*transcribe, "--weights-from", moved[str(llm)]).succeeded().out == expected
    moved[str(encoder)] = encoder.rename(tmp_path / "moved-encoder")
    refusal = command(*transcribe, "--weights-from", moved[str(llm)]).refused("in that order").err
    first, second = (moved[old] for old in sorted(moved, key=refusal.index))
    assert command(*transcribe, "--weights-from", first, "--weights-from", second).succeeded().out == expected


def test_a_source_that_is_not_needed_is_refused(trained, valid_set):
    command("evaluate", trained.folder, valid_set, "--weights-from", trained.folder).refused("not needed")
