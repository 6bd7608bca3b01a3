"""Models as peft and transformers' Trainer leave them."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from asr_train.models.store.loading import open_model
from tests.support.harness import command


def printed(model, clips):
    return command("transcribe", model, clips, "--language", "en", "--json").succeeded().out


@pytest.fixture
def adapted(tmp_path, hub):
    """An adapter's folder, and what peft makes of it and its base."""
    torch.manual_seed(0)
    base = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(hub / "whisper")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    shutil.copytree(hub / "whisper", tmp_path / "merged")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    return tmp_path / "adapter", tmp_path / "merged"


def test_an_adapters_folder_is_the_merged_model_in_decoding_and_training(tmp_path, adapted, hub, two_clips, new_run):
    adapter, merged = adapted
    torch.testing.assert_close(open_model(str(adapter))[0].weights(), open_model(str(merged))[0].weights())
    assert printed(adapter, two_clips) == printed(merged, two_clips) != printed(hub / "whisper", two_clips)
    runs = [new_run(tmp_path / f"run-{each.name}", "whisper", f"model.pretrained={each}") for each in adapted]
    for run in runs:
        run.train("train.max_steps=2")
    torch.testing.assert_close(runs[0].final(), runs[1].final())


def test_an_adapter_that_does_not_fit_or_has_no_base_is_refused(adapted, two_clips):
    adapter, _ = adapted
    weights = load_file(adapter / "adapter_model.safetensors")
    name, weight = weights.popitem()
    for changed in (weights, weights | {name: weight, name.replace("layers.", "layers.9"): weight.clone()}):
        save_file(changed, adapter / "adapter_model.safetensors")
        command("transcribe", adapter, two_clips).refused("does not fit its base model")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": None}))
    command("transcribe", adapter, two_clips).refused("base_model_name_or_path")


def test_our_own_adapter_export_opens(tmp_path, new_run, two_clips):
    run = new_run(tmp_path / "run", "whisper", "model.lora.rank=2", "optim.lr=0.05").train("train.max_steps=3")
    command("export", run.folder, tmp_path / "adapter", "--format", "hf", "--adapter").succeeded()
    ours, exported = (
        map(json.loads, printed(each, two_clips).splitlines()) for each in (run.folder, tmp_path / "adapter")
    )
    for one, other in zip(ours, exported, strict=True):
        assert (other["text"], other["score"]) == (one["text"], pytest.approx(one["score"], abs=1e-3))


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_a_checkpoint_of_the_trainer_takes_the_tokenizer_of_its_run(tmp_path, hub, two_clips, name):
    checkpoint = tmp_path / "run/checkpoint-9"
    checkpoint.mkdir(parents=True)
    for file in ("config.json", "generation_config.json", "model.safetensors"):
        if (hub / name / file).exists():
            shutil.copy(hub / name / file, checkpoint)
    (checkpoint / "trainer_state.json").write_text("{}")
    command("transcribe", checkpoint, two_clips).refused("is a checkpoint without", "save_pretrained")
    ignored = shutil.ignore_patterns("config.json", "*.safetensors")
    shutil.copytree(hub / name, checkpoint.parent, ignore=ignored, dirs_exist_ok=True)
    assert printed(checkpoint, two_clips) == printed(hub / name, two_clips)


@pytest.mark.slow
def test_a_whisper_without_any_tokenizer_gets_that_of_its_vocabulary(tmp_path, real_data):
    transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny").save_pretrained(tmp_path / "model")
    clip = next((real_data / "general/audio").glob("*_en_*"))
    assert printed(tmp_path / "model", clip) == printed("openai/whisper-tiny", clip)
