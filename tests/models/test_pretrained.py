"""The pretrained families against stock transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.models.layers import imbalance
from asr_train.search import generation
from tests.support.batches import batch_for, batch_of, create, ctc_scores, decoder_of, start_generation
from tests.support.corpora import speak
from tests.support.harness import command
from tests.support.rounding import assert_equal_but_for_rounding


def greedy(start):
    return [found[0].tokens for found in generation.beam_search(start, 1)]


def stock_features(folder, text):
    return transformers.AutoFeatureExtractor.from_pretrained(folder)(
        speak(text), sampling_rate=16000, return_tensors="pt"
    )


def test_whisper_has_stock_losses_and_transcripts_with_a_language_for_each_row(hub):
    model = create("whisper", hub / "whisper", window="full")
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(hub / "whisper")
    texts, languages, tasks = ["ab", "dab c"], ["zh-CN", "German"], [None, "translate"]
    batch = batch_for(model, texts, language=languages, task=tasks)
    sums, counts = model.losses(batch)["attention"].sums, model.counts(batch)["attention"]
    written = greedy(start_generation(model, batch))
    for row, (text, language, task) in enumerate(zip(texts, ("zh", "de"), ("transcribe", "translate"), strict=True)):
        spelt = f"<|{language}|><|{task}|><|notimestamps|>{text}<|endoftext|>"
        labels = torch.tensor([model.tokenizer.inner.encode(spelt, add_special_tokens=False)])
        features = stock_features(hub / "whisper", text)
        assert_equal_but_for_rounding(sums[row] / counts[row], stock(**features, labels=labels).loss)
        assert written[row] == stock.generate(**features, language=language, task=task)[0].tolist()
    batch = batch_for(model, ["ab"])
    (scores,) = model.language_scores(batch, model.encode_batch(batch))
    detected = stock.detect_language(**stock_features(hub / "whisper", "ab"))
    assert model.prefixes.tokens[max(scores, key=scores.get)] == detected


@pytest.mark.parametrize("name", ["wav2vec2", "wav2vec2_large", "hubert", "wavlm"])
def test_ctc_models_give_in_a_batch_what_stock_gives_a_clip_alone(hub, name):
    model, stock = create("wav2vec2", hub / name), transformers.AutoModelForCTC.from_pretrained(hub / name)
    scores, frames = ctc_scores(model, batch_for(model, ["ab", "abcd " * 5]))
    expected = stock(**stock_features(hub / name, "ab")).logits[0].log_softmax(-1)
    assert_equal_but_for_rounding(scores[0, : frames[0]], expected)


@pytest.mark.parametrize(
    ("lm", "encoder"), [("gpt2", "wav2vec2"), *((lm, "whisper") for lm in ("llama", "mixtral", "gemma3", "qwen3_5"))]
)
def test_a_speech_llm_equals_its_language_model_on_one_row_at_a_time(hub, lm, encoder):
    model = create("speech_llm", hub / lm, encoder=str(hub / encoder), template="<|endoftext|>{prompt}{audio}:")
    stock = transformers.AutoModelForCausalLM.from_pretrained(hub / lm).eval()
    batch = batch_for(model, ["ab", "dab c dab"], prompt=["say <|endoftext|>", None])
    sums, written = model.losses(batch)["answer"].sums, greedy(start_generation(model, batch))
    for place, (row, prompt) in enumerate(zip(batch.rows, ("say <|endoftext|>", "Transcript:"), strict=True)):
        alone, embed = batch.select([place]), stock.get_input_embeddings()
        audio = model.projector(
            model.encoder.encode_batch(alone).states[:, : model.encoder.output_frames(alone.lengths)]
        )
        before, answer = (
            [decoder_of(model).end, *model.tokenizer.plain(prompt)],
            torch.tensor([[*row.tokens, decoder_of(model).end]]),
        )
        assert len(before) == 1 + len(prompt)
        context = torch.cat(
            [embed(torch.tensor([before])), audio, embed(torch.tensor([model.tokenizer.plain(":")]))], 1
        )
        labels = torch.cat([torch.full(context.shape[:2], -100), answer], 1)
        expected = stock(inputs_embeds=torch.cat([context, embed(answer)], 1), labels=labels).loss
        assert_equal_but_for_rounding(sums[place] / answer.numel(), expected)
        theirs = []
        while len(theirs) < 8 and decoder_of(model).end not in theirs:  # without a cache
            so_far = torch.cat([context, embed(torch.tensor([theirs], dtype=torch.long))], 1)
            theirs.append(stock(inputs_embeds=so_far, use_cache=False).logits[0, -1].argmax().item())
        assert written[place][:8] == [token for token in theirs if token != decoder_of(model).end]
    assert ("router" in model.losses(batch)) == (lm == "mixtral")


def test_whisper_on_real_lengths_does_not_depend_on_the_batch(hub):
    model = create("whisper", hub / "whisper", language="en").train()
    alone, beside = (
        model.losses(batch_for(model, texts))["attention"].sums[0] for texts in (["a"], ["a", "abcd abcd"])
    )
    assert_equal_but_for_rounding(alone, beside)


def test_the_balancing_loss_is_the_switch_transformers_and_ignores_padding():
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    ours = imbalance(logits, torch.arange(9) < torch.tensor([[9], [5]]), chosen=1)
    for row, length in enumerate((9, 5)):
        assert_equal_but_for_rounding(
            ours[row] / length, load_balancing_loss_func((logits[row, :length],), 4, 1), terms=9 + 4 + 4
        )


def test_mistakes_get_one_clear_line(tmp_path, hub, train_set):
    command("transcribe", hub / "llama", train_set).refused("is a llama model")
    command("transcribe", hub / "whisper", train_set, "--language", "klingon").refused("does not know the language")
    custom = shutil.copytree(hub / "llama", tmp_path / "custom")
    (custom / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (custom / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert command("transcribe", custom, train_set).refused("does not ship").err.count("\n") == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("real_data")
def test_whisper_tiny_takes_448_positions_and_30_seconds():
    model = create("whisper", "openai/whisper-tiny", language="en")
    samples, tokens = np.array([480_000, 16_000, 31 * 16_000]), np.array([444, 445, 1])
    assert model.fits(samples, tokens, tokens * 0).tolist() == [True, False, False]
    row = replace(batch_of(["a"]).rows[0], tokens=[220] * 444)
    batch = Batch.of([torch.zeros(row.samples)], [row])
    assert model.counts(batch)["attention"] == 448
    with torch.no_grad():
        assert model.losses(batch)["attention"].sums.isfinite()


def test_a_stored_config_cannot_ask_for_kernels_from_the_hub(tmp_path, hub):
    folder = shutil.copytree(hub / "whisper", tmp_path / "whisper")
    config = json.loads((folder / "config.json").read_text())
    for key in ("attn_implementation", "_attn_implementation"):
        (folder / "config.json").write_text(json.dumps(config | {key: "someone/attention"}))
        assert create("whisper", folder).whisper.config._attn_implementation == "sdpa"
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.raises(UserError, match="quantised"):
        create("whisper", folder)


def test_a_vision_tower_is_neither_trained_nor_a_block(hub):
    model = create("speech_llm", hub / "gemma3", encoder=str(hub / "whisper"), freeze_llm=False)
    model.losses(batch_for(model, ["ab"]))["answer"].sums.sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []
    assert len(model.blocks()) == 2 + 2
