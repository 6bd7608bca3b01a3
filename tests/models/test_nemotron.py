"""Nemotron's streaming models, with small random weights. The contract of all architectures covers them too."""

import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers

from asr_train import api
from asr_train.audio.levels import part_of
from asr_train.core.errors import UserError
from asr_train.export.runtimes import RunningExport
from asr_train.inference.config import DecodingConfig
from asr_train.inference.stream import Stream
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.text.locales import closest_locale
from tests.export.test_runtimes import QUICK_TO_LEARN
from tests.inference.test_streaming import batch_of, in_pieces, noise
from tests.support import tiny_recognisers
from tests.support.batches import create
from tests.support.corpora import add_clip, read_rows, speak, write_rows
from tests.support.harness import PlainRun, command

ENGLISH = "nemotron_asr_streaming"
MULTILINGUAL = "nemotron3_5_asr"
LATENCIES = [(ENGLISH, ms) for ms in (80, 160, 560, 1120)] + [(MULTILINGUAL, ms) for ms in (80, 320, 560, 1120)]


def streamed_states(model, chunk_ms, pieces, language=None):
    seen = []
    hook = model.network.encoder_projector.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    stream = Stream(Transcriber(model, DecodingConfig(chunk_ms=chunk_ms)), plain_forward(model), language)
    for piece in pieces:
        stream.accept(piece)
    stream.finish()
    hook.remove()
    return torch.cat(seen)


@pytest.mark.parametrize(("name", "chunk_ms"), LATENCIES)
@torch.no_grad()
def test_a_stream_equals_our_masked_pass_and_that_of_transformers(recogniser, name, chunk_ms):
    model = create("pretrained", recogniser(name))
    stock = transformers.AutoModelForRNNT.from_pretrained(recogniser(name))
    processor = transformers.AutoProcessor.from_pretrained(recogniser(name))
    processor.set_num_lookahead_tokens(chunk_ms // 80 - 1)
    clips = [noise(60_001), noise(500, 1)]  # the first is longer than the attention reaches
    masked = model.reader.as_streams(batch_of(*clips), chunk_ms // 80)
    for clip, states, frames in zip(clips, masked.states, masked.lengths, strict=True):
        first, *others = (streamed_states(model, chunk_ms, in_pieces(clip, seed)) for seed in range(3))
        assert all(each.equal(first) for each in others)
        torch.testing.assert_close(first, states[:frames], atol=2e-4, rtol=0)
        with_silence = np.pad(clip, (0, 1280 * frames + 400 - len(clip)))
        theirs = stock.get_audio_features(**processor(with_silence, sampling_rate=16_000)).pooler_output
        torch.testing.assert_close(first, theirs[0, :frames], atol=2e-4, rtol=0)


@torch.no_grad()
def test_what_a_stream_remembers_does_not_grow(recogniser):
    model = create("pretrained", recogniser(ENGLISH))
    chunk = batch_of(noise(2560 + model.reader.overlap))
    past = None
    sizes = set()
    for _ in range(20):
        _, past = model.reader.read(chunk, past)
        sizes.add(sum(each.numel() for each in (past.attention, *past.convolutions)))
    assert len(sizes) == 1
    assert past.frames.tolist() == [14]


def test_in_training_each_clip_draws_one_of_the_latencies_whatever_its_batch(recogniser):
    model = create("pretrained", recogniser(ENGLISH)).train()
    batch = batch_of(*(noise(4000 + n) for n in range(80)))
    drawn = [clip.chunk for clip in model.clips_of(batch)]
    assert set(drawn) == {1, 2, 7, 14}
    assert min(Counter(drawn).values()) >= 10
    assert [clip.chunk for clip in model.clips_of(batch.select([9, 3]))] == [drawn[9], drawn[3]]
    assert {clip.chunk for clip in model.eval().clips_of(batch)} == {14}


@torch.no_grad()
def test_the_multilingual_one_is_told_each_rows_language_in_a_file_and_in_a_stream(recogniser):
    model = create("pretrained", recogniser(MULTILINGUAL))
    processor = transformers.AutoProcessor.from_pretrained(recogniser(MULTILINGUAL))
    names = {None: "auto", "auto": "auto", "de": "de-DE", "pt_br": "pt-BR", "ja": "ja-JP", "en-IE": "en"}
    batch = batch_of(*[noise(9000)] * len(names))
    rows = [replace(batch.rows[0], utterance=batch.rows[0].utterance._replace(language=each)) for each in names]
    batch = replace(batch, rows=tuple(rows))
    told = [int(clip.audio["prompt_ids"]) for clip in model.clips_of(batch)]
    assert told == [processor.prompt_dictionary[name] for name in names.values()]
    masked = model.reader.as_streams(batch, 4).states
    assert not masked[0].allclose(masked[2], atol=1e-3)
    torch.testing.assert_close(streamed_states(model, 320, [noise(9000)], "de"), masked[2, :12], atol=2e-4, rtol=0)
    with pytest.raises(UserError, match=r"does not know the language 'qqq'\. Choose from: [a-z, ]+ and"):
        model.require_language("qqq")


def test_a_stream_from_python_takes_a_language(recogniser):
    def text(model, **options):
        stream = model.stream(**options)
        stream.accept(noise(30000))
        return stream.finish()

    folder = recogniser(MULTILINGUAL)
    model = api.load(folder, speech_detector=False)
    assert text(model, language="de") == text(api.load(folder, speech_detector=False, language="de")) != text(model)


@pytest.mark.slow
def test_a_fine_tune_on_one_language_is_then_told_that_one(tmp_path, recogniser):
    data = short_words(tmp_path, 4, seed=0)
    write_rows(data, [row | {"language": "pt-BR"} for row in read_rows(data)])
    run = PlainRun(tmp_path / "run", data, "data.valid_share=0", "data.check_text=false", "train.max_steps=1")
    run = run.with_model("model=pretrained", f"model.pretrained={recogniser(MULTILINGUAL)}").train()
    model = api.load(run.folder / "final", speech_detector=False)
    texts = [model.transcribe(noise(30000), language=language) for language in (None, "pt-BR", "auto")]
    assert texts[0] == texts[1] != texts[2]


def test_a_locale_is_found_by_its_region_and_then_by_its_language():
    names = ["es-ES", "es-US", "es", "zh-CN", "zh-TW"]
    found = [closest_locale(names, each) for each in ("ES_us", "es-MX", "zh", "zh-tw", "e")]
    assert found == ["es-US", "es", "zh-CN", "zh-TW", None]


def test_a_latency_that_it_was_not_trained_for_is_refused(recogniser, two_clips):
    command("transcribe", recogniser(ENGLISH), two_clips, "--chunk-ms", "320").refused("320 ms", "80, 160, 560, 1120")


def short_words(folder, count, seed):
    draw = random.Random(seed)
    manifest = write_rows(folder / "words.jsonl", [])
    for number in range(count):
        text = " ".join("".join(draw.sample("abcd", draw.randint(1, 2))) for _ in range(2))
        add_clip(manifest, f"clip{number}", text, speak(text, 1000 * seed + number))
    return manifest


@pytest.fixture(scope="module")
def tuned(once):
    """It has learnt the tones, with a letter more than it came with. In German, it always writes the same."""

    def train(name, folder):
        torch.manual_seed(0)
        sizes = QUICK_TO_LEARN | {"subsampling_factor": 8, "scale_input": True}
        tiny_recognisers.nemotron(folder / "start", name == MULTILINGUAL, 80, sharpness=1, **sizes)
        data = short_words(folder, 160, seed=0)
        rows = [row | {"language": "en"} for row in read_rows(data)]
        if name == MULTILINGUAL:
            rows += [in_german(row) | {"id": f"de-{row['id']}"} for row in rows[:30]]
        write_rows(data, [*rows, rows[0] | {"id": "new", "text": "é"}])
        model = ("model=pretrained", f"model.pretrained={folder / 'start'}", "model.dropout=0", "model.new_lr_scale=1")
        plain = ("model.specaugment.time_width=0", "model.specaugment.frequency_masks=0", "data.check_text=false")
        run = PlainRun(folder / "run", data, "data.step_seconds=6", "data.valid_share=0").with_model(*model, *plain)
        rate = ("optim.lr=7e-3", "schedule=linear", "schedule.warmup_steps=10", "schedule.final_share=0.1")
        return run.train(*rate, "train.max_steps=500", "checkpoint.final=last").folder / "final"

    return lambda name: once(f"tuned-{name}", lambda folder: train(name, folder))


def in_german(row):
    return row | {"language": "de", "text": "ddd"}


@pytest.fixture(scope="module")
def tones(once):
    return once("tones-for-nemotron", lambda folder: short_words(folder, 12, seed=1))


@pytest.mark.slow
@pytest.mark.xdist_group("nemotron")
@pytest.mark.parametrize("chunk_ms", [80, 160, 560, 1120])
def test_one_fine_tune_serves_every_latency_in_files_and_live(tuned, tones, chunk_ms):
    assert api.evaluate(tuned(ENGLISH), tones, chunk_ms=chunk_ms)["cer"] < 20
    model = api.load(tuned(ENGLISH), chunk_ms=chunk_ms)
    clip = speak("ab cd")
    stream = model.stream()
    for piece in in_pieces(clip, 2):
        stream.accept(piece)
    assert stream.finish() == model.transcribe([clip])[0] != ""


@pytest.mark.slow
@pytest.mark.xdist_group("nemotron")
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"chunk_ms": 80}, marks=pytest.mark.exhaustive),
        pytest.param({"chunk_ms": 1120, "int8": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_sherpa_streams_it_with_our_transcripts(tmp_path, tuned, tones, options):
    result = api.export(tuned(ENGLISH), tmp_path / "out", "sherpa", check_on=tones, **options)
    assert result.proof.clips >= 4
    assert result.proof.different <= 0.05 * result.proof.characters


@pytest.mark.slow
@pytest.mark.xdist_group("nemotron")
def test_what_sherpa_cannot_do_with_it_is_refused(tmp_path, tuned):
    export = ("export", tuned(ENGLISH), tmp_path / "out", "--format", "sherpa")
    command(*export, "--chunk-ms", "none").refused("only as a stream")
    command(*export, "--method", "transducer_beam").refused("transducer_beam", "--method greedy")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.xdist_group("nemotron")
@pytest.mark.parametrize("format", ["sherpa", "hf"])
def test_an_export_of_the_multilingual_one_is_told_the_language(tmp_path, tuned, tones, format):
    api.export(tuned(MULTILINGUAL), tmp_path / "out", format, check_on=tones)
    rows = read_rows(tones)
    program = [sys.executable, tmp_path / "out/transcribe.py", *(tones.parent / row["audio"] for row in rows)]
    for language, expected in (("en", rows), ("de-AT", map(in_german, rows))):
        printed = subprocess.check_output([*program, "--language", language], text=True)
        texts = [line.partition("\t")[2] for line in printed.splitlines()]
        assert jiwer.cer([row["text"] for row in expected], texts) < 0.2
    assert "does not know 'tlh'" in subprocess.run([*program, "--language=tlh"], capture_output=True, text=True).stderr
    running = RunningExport(tmp_path / "out", None)  # as `compare` and the export's proof run it
    clips = [soundfile.read(tones.parent / row["audio"], dtype="float32")[0] for row in rows]
    for language, expected in (("en", rows), ("de", map(in_german, rows))):
        texts = [running.transcribe(partial(part_of, clip), len(clip), language) for clip in clips]
        assert jiwer.cer([row["text"] for row in expected], texts) < 0.2
