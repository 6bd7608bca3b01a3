"""Every model family through the same step, engines and checkpoints."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from asr_train.cli.main import train_main
from tests.support.corpora import add_clip, read_rows, speak, tone_corpus, write_rows
from tests.support.harness import CHECKOUT, PlainRun, assert_identical, command, counts, tensors
from tests.support.marks import exhaustive_but
from tests.support.tiny_models import FAMILIES


def train_with_the_example_on_the_path(arguments):
    sys.path.append(str(CHECKOUT / "egs" / "custom_model"))
    train_main(arguments)


@pytest.mark.parametrize("family", exhaustive_but(FAMILIES, "whisper"))
@pytest.mark.slow
def test_each_family_passes_from_engine_to_engine_as_one_run(tmp_path, new_run, valid_set, family):
    settings = (f"data.valid={valid_set}", "train.validate_interval=2", "checkpoint.metric=loss")
    options = {"entry": train_with_the_example_on_the_path}
    alone = new_run(tmp_path / "alone", family, *settings).train("train.max_steps=8", **options)
    run = new_run(tmp_path / "run", family, *settings, "train.accum_grad=2", "activation_checkpointing=true")
    for steps, engine in ((2, "deepspeed=zero3"), (4, "fsdp=full"), (6, "fsdp=none"), (8, "deepspeed=zero3")):
        run.train(engine, f"train.max_steps={steps}", processes=2, **options)
    for key, split in (("loss", "train"), ("grad_norm", "train"), ("loss", "valid")):
        assert run.column(key, split) == pytest.approx(alone.column(key, split), rel=1e-3)
    assert run.column("words", "valid") == alone.column("words", "valid")
    assert run.final().keys() == alone.final().keys()
    assert ("loss_balance" in run.rows()[0]) == (family == "experts")


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "speech_llm"])
def test_lora_saves_only_what_it_trains_and_resumes_bit_for_bit(tmp_path, new_run, train_set, family):
    settings = ("model.lora.rank=2", "model.dropout=0.1", "frozen_dtype=bf16")
    unbroken = new_run(tmp_path / "unbroken", family, *settings).train("train.max_steps=4")
    run = new_run(tmp_path / "run", family, *settings).train("train.max_steps=2")
    assert_identical(run.train("train.max_steps=4"), unbroken)
    assert {name.rpartition(".")[0] for name in tensors(run.checkpoint() / "optimizer")} == set(run.final())
    assert all(any(part in name for part in ("lora_", "projector", "lm_head")) for name in run.final())
    assert all(weight.any() for weight in run.final().values())
    assert command("transcribe", run.folder, train_set).succeeded().out.count("\t") == 24


def test_a_frozen_language_model_is_checked_by_hash(tmp_path, new_run, hub, trained):
    llm = shutil.copytree(hub / "gpt2", tmp_path / "llm")
    settings = (f"model.pretrained={llm}", f"model.encoder={trained.folder}/final", "model.lora.rank=0")
    run = new_run(tmp_path / "run", "speech_llm", *settings).train("train.max_steps=1")
    assert {name.partition(".")[0] for name in run.weights()} == {"projector"}
    save_file(
        {name: -weight for name, weight in load_file(llm / "model.safetensors").items()}, llm / "model.safetensors"
    )
    run.attempt("train.max_steps=2").refused("not the one that was trained with", llm)


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "speech_llm"])
def test_a_fully_trained_model_needs_its_source_no_more(tmp_path, new_run, hub, valid_set, family):
    copy = shutil.copytree(hub, tmp_path / "source")
    settings = [f"model.pretrained={copy}/{family}"]
    if family == "speech_llm":
        settings = [f"model.pretrained={copy}/mixtral", f"model.encoder={copy}/wavlm", "model.lora.rank=0"]
        settings += ["model.freeze_llm=false", "model.freeze_encoder=false"]
    settings += [f"data.valid={valid_set}", "objective.anchor_weight=0"]  # the anchor would need it for more training
    run = new_run(tmp_path / "run", family, *settings).train("train.max_steps=1")
    shutil.rmtree(copy)
    result = json.loads(command("evaluate", run.folder, valid_set, "--json").succeeded().out)
    assert counts(run.rows("valid")[0]) == counts(result)
    run.train("train.max_steps=2")


def test_wav2vec2_keeps_its_feature_extractor_and_takes_rates_by_group(tmp_path, new_run, hub):
    settings = ("model.new_head=false", "optim.lr_scales={network.lm_head:10}", "schedule.warmup_steps=0")
    run = new_run(tmp_path, "wav2vec2", *settings).train("train.max_steps=1")
    start = {f"network.{name}": weight for name, weight in load_file(hub / "wav2vec2" / "model.safetensors").items()}
    moved = [name for name, weight in run.weights(1).items() if name in start and not weight.equal(start[name])]
    assert {name.split(".")[2] for name in moved} == {"weight", "bias", "encoder", "feature_projection"}
    first_step = run.weights(1)["network.lm_head.bias"] - start["network.lm_head.bias"]
    assert first_step.abs().tolist() == pytest.approx([1e-2] * 9, rel=1e-2)  # Adam's first step is its rate


def test_whisper_skips_what_does_not_fit_and_still_scores_it(tmp_path, new_run):
    data = tone_corpus(tmp_path / "data", 3)
    valid = tone_corpus(tmp_path / "valid", 3, seed=1, name="valid")
    for seed, manifest in enumerate([data, valid]):
        add_clip(manifest, "fits", "a" * 20, speak("a", 10 + seed))  # with its prefix, the model's 24 positions
        add_clip(manifest, "wordy", "a" * 21, speak("a", 20 + seed))
        add_clip(manifest, "long", "a", speak("a", 30 + seed, seconds_a_letter=2.5))
    settings = (f"data.valid={valid}", "data.max_skipped_share=0.6", "model.freeze_encoder=true")
    run = new_run(tmp_path / "run", "whisper", *settings, data=data).train("train.max_epoch=1")
    assert {row["id"] for row in read_rows(run.folder / "skipped.jsonl")} == {"wordy", "long"}
    assert (run.column("utterances", "valid"), run.column("missing", "valid")) == ([6], [0])
    assert not any(".encoder." in name for name in tensors(run.checkpoint() / "optimizer"))


def test_whisper_takes_its_language_from_the_names_of_common_voice_clips(tmp_path, new_run, hub):
    data = tone_corpus(tmp_path / "data", 4)
    rows = [row | {"id": f"common_voice_zh-CN_{number}"} for number, row in enumerate(read_rows(data))]
    write_rows(data, rows)
    told = new_run(tmp_path / "told", "whisper", "model.language=zh-CN", data=data).train("train.max_steps=2")
    run = new_run(tmp_path / "run", "whisper", "model.language=null", data=data).train("train.max_steps=1")
    assert "language is zh-CN" in run.last.err
    run.train("train.max_steps=2")
    assert run.column("loss") == told.column("loss")
    stored = json.loads((run.folder / "final/model.json").read_text())
    assert stored["state"]["language"] == "zh-CN"
    assert stored["model"]["language"] is None
    write_rows(data, [*rows[:-1], rows[-1] | {"id": "common_voice_de_1"}])
    assert "the starting model finds" in run.again(tmp_path / "mixed").train("train.max_steps=1").last.err
    write_rows(data, rows)  # a model that has no languages is not given one
    run.again(tmp_path / "english", f"model.pretrained={hub}/whisper_english").train("train.max_steps=1")


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("whisper", "model.pretrained={hub}/hubert", "is a hubert model"),
        ("whisper", "tokenizer=bpe", "its own tokenizer"),
        ("speech_llm", "model.lora.targets=[qproj]", "Did you mean 'q_proj'"),
        ("speech_llm", "model.pretrained={hub}/whisper", "not a causal language model"),
    ],
)
def test_mistakes(tmp_path, new_run, hub, family, setting, message):
    new_run(tmp_path, family, setting.format(hub=hub)).attempt().refused(message)


def train_offline(arguments):
    from huggingface_hub import constants

    constants.HF_HUB_OFFLINE = True
    train_main(arguments)


def train_without_peft(arguments):
    sys.modules["peft"] = None
    train_main(arguments)


def test_a_missing_model_or_extra_gets_one_line(tmp_path, new_run):
    outcome = new_run(tmp_path, "whisper", "model.pretrained=nobody/nothing").attempt(entry=train_offline)
    assert outcome.refused("Cannot download 'nobody/nothing'").err.count("\n") == 1
    new_run(tmp_path, "speech_llm").attempt(entry=train_without_peft).refused("pip install '.[pretrained]'")


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


def test_init_from_a_funasr_checkpoint_with_other_names(tmp_path, trained, train_set):
    weights = trained.final()
    theirs = {
        "module." + name.replace("ctc.", "ctc.ctc_lo.").replace("encoder.", "audio_encoder."): weight
        for name, weight in weights.items()
    }
    torch.save({"state_dict": theirs, "epoch": 3, "saved_ckpts": {"model.pt.ep1": 0.5}}, tmp_path / "model.pt")
    run = PlainRun(
        tmp_path / "run", train_set, f"init_from.path={tmp_path}/model.pt", "train.max_steps=1", "optim.lr=1e-12"
    )
    run.attempt().refused("68 not in the model", "audio_encoder.layers")
    run.train("init_from.rename={audio_encoder:encoder,ctc.ctc_lo:ctc}")
    torch.testing.assert_close(run.final(), weights)
    torch.save(RunsCode(), tmp_path / "model.pt")
    assert not run.attempt(f"output_dir={tmp_path}/other").refused("weights only").out


def test_no_route_to_a_model_folder_imports_the_class_it_names(tmp_path, new_run, trained, train_set):
    folder = shutil.copytree(trained.folder / "final", tmp_path / "model")
    metadata = json.loads((folder / "model.json").read_text())
    metadata |= {"model": metadata["model"] | {"family": "this:Zen"}, "left_in_sources": {"ctc.bias": ""}}
    (folder / "model.json").write_text(json.dumps(metadata))
    outcomes = [
        command("check", train_set, "--model", folder),
        PlainRun(tmp_path / "init", train_set).attempt(f"init_from.path={folder}"),
        new_run(tmp_path / "encoder", "speech_llm").attempt(f"model.encoder={folder}"),
    ]
    assert [outcome.refused("would import and run").out for outcome in outcomes] == [""] * 3  # `this` prints
