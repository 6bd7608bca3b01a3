"""A model learns the text that it was given, or the clip is left out."""

import shutil

import pytest
import soundfile
import torch
import transformers

from tests.support.corpora import add_clip, read_rows, speak, write_rows
from tests.support.harness import PlainRun

GATE = "Gate 4 opens at 9:15."


@pytest.fixture(scope="module")
def parakeet(real_data, recogniser, tmp_path_factory):
    """A small random CTC model with the real tokenizer of Parakeet TDT v3."""
    folder = tmp_path_factory.mktemp("parakeet") / "model"
    shutil.copytree(recogniser("parakeet_ctc"), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained("nvidia/parakeet-tdt-0.6b-v3")
    tokenizer.save_pretrained(folder)
    settings = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.from_pretrained(folder, **settings)
    transformers.set_seed(0)
    transformers.AutoModelForCTC.from_config(config).save_pretrained(folder)
    return folder


def trained_on(folder, model, texts, *settings):
    data = write_rows(folder / "data.jsonl", [])
    for number, text in enumerate(texts):
        add_clip(data, f"clip{number}", text, speak("abcd dbca cadb bdac", number))
    run = PlainRun(folder / "run", data, "data.valid_share=0", "train.max_steps=1")
    run.settings = [each for each in run.settings if not each.startswith("model.")]
    return run.train("model=pretrained", f"model.pretrained={model}", "model.dropout=0", *settings)


def test_parakeet_is_taught_tokens_that_decode_to_the_transcript(tmp_path, parakeet):
    no_masks = ("model.specaugment.time_masks_per_second=0", "model.specaugment.frequency_masks=0")
    run = trained_on(tmp_path, parakeet, [GATE], "data.augment.speeds=[1.0]", *no_masks)
    processor = transformers.AutoProcessor.from_pretrained(parakeet)
    vocabulary = processor.tokenizer.backend_tokenizer.model
    tokens = [token.id for word in GATE.split() for token in vocabulary.tokenize(f"▁{word}")]
    assert processor.decode(tokens, group_tokens=False) == GATE
    inputs = processor(soundfile.read(tmp_path / "clip0.wav")[0], sampling_rate=16_000, return_tensors="pt")
    stock = transformers.AutoModelForCTC.from_pretrained(parakeet, ctc_loss_reduction="sum")
    loss = stock(**inputs, labels=torch.tensor([tokens])).loss.item()
    assert run.column("loss") == pytest.approx([loss / len(tokens)], rel=1e-4)


def test_a_transcript_that_would_be_rewritten_is_not_trained_on(tmp_path, parakeet):
    texts = [GATE, "It has 4 m² of floor.", "It has a▁floor."]
    run = trained_on(tmp_path, parakeet, texts, "tokenizer.grow=false", "data.max_skipped_share=0.9")
    assert [row["id"] for row in read_rows(run.folder / "skipped.jsonl")] == ["clip1", "clip2"]
