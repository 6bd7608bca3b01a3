"""Whisper on a script that it spells in bytes, from the command to its exports."""

import json

import pytest
import torch
import transformers

from asr_train.text.loading import load_tokenizer
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import PlainRun, assert_identical, command

EMBEDDING = "whisper.model.decoder.embed_tokens.weight"


@pytest.fixture(scope="module")
def small_whisper(real_data, tmp_path_factory):
    """A small random Whisper with the real tokenizer."""
    name = "openai/whisper-tiny"
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    transformers.set_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig.from_pretrained(name, d_model=16, **sides)
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    model.generation_config.alignment_heads = [[0, 0]]
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("lora", [2, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_only_the_new_embeddings_are_trained_and_the_model_resumes_and_exports(
    tmp_path, small_whisper, real_data, lora
):
    rows = read_rows(real_data / "amharic/train.jsonl")[:6]
    data = write_rows(tmp_path / "data.jsonl", [row | {"audio": f"{real_data}/amharic/{row['audio']}"} for row in rows])
    settings = ("data.valid_share=0", "optim.weight_decay=0.1", "checkpoint.final=last", "train.max_steps=2")
    model = (
        "model=whisper",
        f"model.pretrained={small_whisper}",
        f"model.lora.rank={lora}",
        "model.split_seconds=null",
    )
    unbroken = PlainRun(tmp_path / "unbroken", data, *settings).with_model(*model).train()
    assert "added: " in unbroken.last.err
    run = unbroken.again(tmp_path / "run").train("train.max_steps=1").train()
    assert_identical(run, unbroken)

    new = json.loads((run.folder / "final/model.json").read_text())["state"]["new_tokens"]
    before = transformers.WhisperForConditionalGeneration.from_pretrained(small_whisper).proj_out.weight
    assert (run.final()[EMBEDDING] != before).any(1).nonzero().flatten().tolist() == new
    assert not run.weights(1)[EMBEDDING].equal(run.weights(2)[EMBEDDING])

    further = run.again(tmp_path / "further", f"init_from.path={run.folder}", "optim.lr=1e-30")
    torch.testing.assert_close(further.train("train.max_steps=1").final(), run.final(), rtol=0, atol=1e-20)

    command("export", run.folder, tmp_path / "out", "--format", "hf").succeeded()
    tokens = load_tokenizer(run.folder / "final").encode(rows[0]["text"])
    assert len(tokens) <= len(rows[0]["text"]) + 1
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").decode(tokens).strip() == rows[0]["text"]
    if lora:
        command("export", run.folder, tmp_path / "adapter", "--format", "hf", "--adapter").refused("vocabulary")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["fsdp=none", "fsdp=full", "deepspeed=zero3"])
def test_two_ranks_train_only_the_new_embeddings(tmp_path, small_whisper, real_data, engine):
    rows = read_rows(real_data / "amharic/train.jsonl")[:6]
    data = write_rows(tmp_path / "data.jsonl", [row | {"audio": f"{real_data}/amharic/{row['audio']}"} for row in rows])
    run = PlainRun(tmp_path / "run", data, "data.valid_share=0", "checkpoint.final=last", "train.max_steps=2")
    run = run.with_model("model=whisper", f"model.pretrained={small_whisper}", "model.split_seconds=null")
    run.train(engine, processes=2)
    new = json.loads((run.folder / "final/model.json").read_text())["state"]["new_tokens"]
    before = transformers.WhisperForConditionalGeneration.from_pretrained(small_whisper).proj_out.weight
    assert (run.final()[EMBEDDING] != before).any(1).nonzero().flatten().tolist() == new
