"""What Whisper is taught, against stock transformers, and that all of it can be decoded."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

from asr_train.core.errors import UserError
from asr_train.core.windows import TimedTokens, WindowTranscript
from asr_train.models.families.whisper import targets
from asr_train.models.store.loading import open_model
from asr_train.search.word_times import word_ends
from tests.support.batches import batch_for, create
from tests.support.corpora import add_clip, speak, tone_corpus
from tests.support.harness import assert_identical, command
from tests.support.rounding import assert_equal_but_for_rounding

PREFIX = "<|startoftranscript|><|en|><|transcribe|>"
# The window, the prompt and the rest of the sequence.
CASES = [
    (
        WindowTranscript(True, [(0, 0.413, " ab"), (0.5, 0.9, " c"), (1.03, None, "")]),
        "",
        "<|0.00|> ab<|0.42|><|0.50|> c<|0.90|><|1.04|>",
    ),
    (
        WindowTranscript(True, [(0, 1, " ab")], [(0, 0.5, " d")]),
        "<|startofprev|><|0.00|> d<|0.50|>",
        "<|0.00|> ab<|1.00|>",
    ),
    (
        WindowTranscript(False, [(0, 1, " a"), (1, 2, " b")], [(0, 1, " d" * 40)]),
        "<|startofprev|>d" + " d" * 15,
        "<|notimestamps|>a b",
    ),
    (WindowTranscript(True), "", "<|0.00|>"),
    (WindowTranscript(False), "", "<|notimestamps|>"),
]


def batch_with(model, windows):
    def encoded(spans):
        return [TimedTokens(start, end, model.tokenizer.plain(text)) for start, end, text in spans]

    batch = batch_for(model, ["ab c"] * len(windows))
    windows = [each._replace(segments=encoded(each.segments), earlier=encoded(each.earlier)) for each in windows]
    rows = [
        replace(row, window=window, tokens=[token for each in window.segments for token in each.tokens])
        for row, window in zip(batch.rows, windows, strict=True)
    ]
    return replace(batch, rows=tuple(rows))


def stock_logits(hub, inputs):
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(hub / "whisper_timed")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(hub / "whisper_timed")
    features = extractor(speak("ab c"), sampling_rate=16000, return_tensors="pt")
    return stock(**features, decoder_input_ids=torch.tensor([inputs])).logits[0]


def test_timestamps_prompts_and_silence_have_the_losses_of_their_spelt_out_sequences(hub):
    model = create("whisper", hub / "whisper_timed", window="full", language="en")
    batch, inner = batch_with(model, [window for window, _, _ in CASES]), model.tokenizer.inner
    sums, counts = model.losses(batch)["attention"].sums, model.counts(batch)["attention"]
    for row, (window, *texts) in enumerate(CASES):
        prompt, rest = (inner.encode(text, add_special_tokens=False) for text in (texts[0], PREFIX + texts[1]))
        labels = [*rest[1:], inner.eos_token_id]
        labels[0] = labels[0] if window.segments else inner.convert_tokens_to_ids("<|nospeech|>")
        logits = stock_logits(hub, prompt + rest)[len(prompt) :]
        assert counts[row] == len(labels)
        assert_equal_but_for_rounding(sums[row], F.cross_entropy(logits, torch.tensor(labels), reduction="sum"))


def test_a_timestamp_within_a_long_segment_is_not_taught_to_be_wrong(hub, monkeypatch):
    monkeypatch.setattr(targets, "LONGEST_WHOLE_SEGMENT", 1.0)
    model = create("whisper", hub / "whisper_timed", language="en")
    batch = batch_with(model, [WindowTranscript(True, [(0, 0.5, "ab"), (0.5, 2, "abc")])])
    term = model.losses(replace(batch, needs_predictions=True))["attention"]
    torch.testing.assert_close(model.losses(batch)["attention"].sums, term.sums)
    gives_no_time = term.predictions.logits[0].softmax(1)[:, model.decoder.timestamps.first :].sum(1) == 0
    assert gives_no_time.nonzero().flatten().tolist() == [8, 9]  # the second segment's b and c


@pytest.mark.parametrize("seed", range(5))
def test_the_timestamp_rules_are_those_of_transformers(hub, seed):
    torch.manual_seed(seed)
    model = create("whisper", hub / "whisper_timed")
    times, written = model.decoder.timestamps, []
    stock = WhisperTimeStampLogitsProcessor(model.decoder.generation_config, begin_index=1)
    for step in range(25):
        logits = torch.randn(1, len(model.tokenizer))
        logits[0, times.first :] -= 3 * (step % 4 < 2) + torch.arange(101) / 10 - 2
        logits[0, times.end : times.first] = -torch.inf
        expected = stock(torch.tensor([[0, *written]]), logits)
        times.rule(logits, [written])
        assert torch.equal(logits, expected)
        written.append(int(logits.argmax()))
    assert len(times.segments(written)) > 1


@pytest.mark.slow
def test_a_run_with_windows_is_the_same_when_resumed_with_a_worker(tmp_path, new_run, hub):
    settings = (f"model.pretrained={hub}/whisper_timed", "model.no_speech_share=0.2", "data.step_seconds=6")
    whole = new_run(tmp_path / "whole", "whisper", *settings).train("train.max_epoch=2")
    assert sum(whole.column("utterances")) == 2 * 24
    resumed = whole.again(tmp_path / "resumed").train("train.max_epoch=2", "train.max_steps=3")
    assert_identical(resumed.train("train.max_epoch=2", "train.max_steps=null", "data.num_workers=1"), whole)


def test_no_target_token_stays_suppressed_in_the_run_its_children_or_its_export(tmp_path, new_run, hub, train_set):
    data = tone_corpus(tmp_path / "data", 4)
    add_clip(data, "quoted", 'a "b"', speak("a b"))
    settings = (f"model.pretrained={hub}/whisper_timed", "model.lora.rank=2")
    run = new_run(tmp_path / "run", "whisper", *settings, data=data).train("train.max_steps=1")
    assert "no longer suppresses" in run.last.err
    run.train("train.max_steps=2")
    child = new_run(tmp_path / "child", "whisper", *settings, f"init_from.path={run.folder}").train("train.max_steps=1")
    base = create("whisper", hub / "whisper_timed")
    (quote,), suppressed = base.tokenizer.plain('"'), base.decoder.generation_config.suppress_tokens
    assert quote in suppressed
    rest = [token for token in suppressed if token != quote]
    for each in (run, child):
        assert open_model(str(each.folder / "final"))[0].decoder.generation_config.suppress_tokens == rest
    command("export", run.folder, tmp_path / "out", "--format", "hf").succeeded()
    exported = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert exported["suppress_tokens"] == rest
    assert base.decoder.end not in exported["begin_suppress_tokens"]  # it is taught to write nothing for noise
    wanted = {"preprocessor_config.json", "vocab.json", "merges.txt", "added_tokens.json", "tokenizer.json"}
    assert wanted <= {path.name for path in (tmp_path / "out").iterdir()}


@pytest.mark.usefixtures("real_data")
def test_a_target_starts_as_its_language_does():
    model = create("whisper", "openai/whisper-tiny")
    tokenizer, forbidden = model.tokenizer, model.decoder.generation_config.begin_suppress_tokens
    for text in ("我们去", "龘", "「好」", "こんにちは"):
        assert tokenizer.encode(text) == tokenizer.plain(text)
        assert tokenizer.encode(text)[0] not in forbidden
    for text in ("hello", "Привет", "안녕"):
        assert tokenizer.encode(text) == tokenizer.plain(f" {text}")
    assert tokenizer.decode(tokenizer.encode("ሰላም") + tokenizer.encode_following("ሰላም")) == "ሰላም ሰላም"


def test_an_unknown_language_is_mapped_or_refused(hub, caplog):
    def languages(*given, **settings):
        model = create("whisper", hub / "whisper_timed", **settings)
        model.check_labels(given, [None], training=True)
        return [model.languages.choose(each) for each in given]

    assert languages("ug", "zh-CN", "cmn", None, language="de") == ["de", "zh", "zh", "de"]
    assert "does not know 'ug', so de stands in" in caplog.text
    assert languages("ug-CN", "de_CH", "de", language_map={"ug": "Chinese", "de-CH": "en"}) == ["zh", "en", "de"]
    with pytest.raises(UserError, match="the data's language 'ug'"):
        languages("ug")
    with pytest.raises(UserError, match="language_map's 'xx'"):
        languages("ug", language_map={"ug": "xx"})


def test_a_language_map_is_a_setting_that_resumes(tmp_path, new_run):
    run = new_run(tmp_path, "whisper", "model.language_map={ug:zh,gsw-CH:de}").train("train.max_steps=1")
    command("resume", run.folder, "--cfg", "job").succeeded()
    run.train("train.max_steps=2")
    assert open_model(str(tmp_path / "final"))[0].config.language_map == {"ug": "zh", "gsw-CH": "de"}


@pytest.mark.usefixtures("real_data")
def test_an_opening_quote_is_no_part_of_the_full_stop_before_it():
    tokenizer = create("whisper", "openai/whisper-tiny").tokenizer
    tokens = tokenizer.plain("好。“他")
    ends = word_ends(tokens, tokenizer)
    assert [tokenizer.decode(tokens[start:end]) for start, end in pairwise([0, *ends])] == list("好。“他")
