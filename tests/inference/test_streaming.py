"""Streams with caches, against one masked pass over the whole clip."""

import json
import random
import subprocess
import sys
from itertools import cycle, islice, pairwise

import numpy as np
import pytest
import soundfile
import soxr
import torch
from torchaudio.compliance.kaldi import fbank

from asr_train import api
from asr_train.audio.features import SHERPA_OFFSET
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.inference import stream as streams
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.models.encoders.front_end import Filterbanks
from asr_train.models.families.conformer import Conformer
from asr_train.models.streaming import StreamSession
from asr_train.search.hypothesis import Emission, Hypothesis
from tests.support.batches import new_model
from tests.support.corpora import pause, read_rows, speak
from tests.support.harness import command

VARIANTS = [
    "",
    "model.subsampling=2 model.features=kaldi model.normalise_each_bin=false",
    "model.subsampling=8 model.separable_subsampling=true model.experts=3",
    "model.self_attention=false model.kernel=1",
    *(f"model.deep_subsampling=true model.subsampling={rate}" for rate in (2, 4, 8)),
]


def batch_of(*clips):
    rows = [Row(FILLER.utterance, len(clip), seed=len(clip)) for clip in clips]
    return Batch.of([torch.from_numpy(clip) for clip in clips], rows)


def noise(samples, seed=0):
    loudness = np.abs(np.sin(np.arange(samples) / 3000))
    return (np.random.default_rng(seed).normal(0, 0.1, samples) * loudness).astype(np.float32)


def in_pieces(samples, seed):
    cuts = random.Random(seed).choices(range(len(samples)), k=[0, 5, 200][seed % 3])
    return [samples[start:end] for start, end in pairwise([0, *sorted(cuts), len(samples)])]


def streamed_states(model, chunk_ms, pieces):
    transcriber, seen = Transcriber(model, DecodingConfig(chunk_ms=chunk_ms)), []
    hook = model.transducer.from_encoder.register_forward_hook(lambda _, given, __: seen.append(given[0][0]))
    stream = streams.Stream(transcriber, plain_forward(model))
    for piece in pieces:
        stream.accept(piece)
    stream.finish()
    hook.remove()
    return torch.cat(seen)


def test_sherpas_filterbanks_are_kaldis_with_its_options():
    clips = [noise(length) for length in (400, 1679, 1680, 5000)]
    batch, ours = batch_of(*clips), Filterbanks(80, as_sherpa=True)
    for clip, found, frames in zip(
        clips, ours(batch.waveforms, batch.lengths), ours.frames(batch.lengths), strict=True
    ):
        theirs = fbank(torch.from_numpy(clip)[None], num_mel_bins=80, snip_edges=False, high_freq=-400, energy_floor=0)
        torch.testing.assert_close(found[:frames] - SHERPA_OFFSET, theirs, atol=5e-3, rtol=0)


@pytest.mark.parametrize("chunk_ms", [80, 400])
@pytest.mark.parametrize("settings", VARIANTS)
@torch.no_grad()
def test_a_stream_equals_the_masked_pass_however_its_input_is_cut(hub, settings, chunk_ms):
    model = new_model(hub, "transducer", "model.chunks.left_ms=480", *settings.split())
    clips, encoder = [noise(30_001), noise(500, 1), np.r_[noise(4000), np.zeros(6000, np.float32)]], model.encoder
    masked = encoder.as_streams(batch_of(*clips), encoder.chunk_of(chunk_ms))
    for clip, states, frames in zip(clips, masked.states, masked.lengths, strict=True):
        first, *others = (streamed_states(model, chunk_ms, in_pieces(clip, seed)) for seed in range(3))
        torch.testing.assert_close(first, states[:frames], atol=2e-4, rtol=0)
        assert all(each.equal(first) for each in others)


@pytest.mark.parametrize("settings", VARIANTS)
@torch.no_grad()
def test_later_audio_never_changes_an_earlier_chunk(hub, settings):
    encoder, clip = new_model(hub, "transducer", *settings.split()).encoder, noise(20_000)
    chunk, heard = encoder.chunk_of(160), 3 * 2560 + 240
    states = encoder.as_streams(batch_of(clip, np.r_[clip[:heard], 5 * noise(9000, 1)]), chunk).states
    torch.testing.assert_close(states[0, : 3 * chunk], states[1, : 3 * chunk], atol=1e-5, rtol=0)
    assert not states[0, 3 * chunk].allclose(states[1, 3 * chunk], atol=1e-2)


@torch.no_grad()
def test_in_training_each_clip_draws_its_own_chunk_whatever_its_batch(hub):
    plain = ("model.specaugment.frequency_masks=0", "model.specaugment.time_width=0", "model.chunks.longest_ms=240")
    encoder, clips = new_model(hub, "transducer", *plain).encoder, [noise(9000 + n) for n in range(40)]
    together, drawn = encoder.train()(batch_of(*clips)).states, []
    options = {size: encoder.masked(batch_of(*clips), size).states for size in (4, 5, 6, 1000)}
    for row, clip in enumerate(clips):
        alone = encoder(batch_of(clip)).states[0]
        torch.testing.assert_close(alone, together[row, : len(alone)], atol=1e-4, rtol=0)
        drawn += [size for size, states in options.items() if states[row].allclose(together[row], atol=1e-5)]
    assert (len(drawn), set(drawn)) == (len(clips), set(options))
    assert 5 < drawn.count(1000) < 20


@pytest.mark.parametrize("method", ["greedy", "transducer_beam", "ctc_greedy", "ctc_beam"])
def test_each_search_writes_the_same_in_a_stream_as_in_a_batch(streaming, valid_set, method):
    model = api.load(streaming.folder, method=method, chunk_ms=160)
    clips = [soundfile.read(valid_set.parent / row["audio"], dtype="float32")[0] for row in read_rows(valid_set)]
    for seed, (clip, expected) in enumerate(zip(clips, model.transcribe(clips), strict=True)):
        stream, texts = model.stream(), []
        for piece in in_pieces(clip, seed):
            stream.accept(piece)
            texts.append(stream.text)
        assert stream.finish() == stream.text == expected
        assert "beam" in method or all(expected.startswith(each) for each in texts)
    assert api.evaluate(streaming.folder, valid_set, method=method, chunk_ms=160)["cer"] < 15


@pytest.fixture(scope="module")
def two_sentences():
    """For greedy search. The small model is unsure in the pause, where a beam adds that up to a letter."""
    return np.concatenate([speak("ab cd "), pause(1.4), speak("dc ba")]).astype(np.float32)


def test_a_pause_ends_a_segment_and_words_have_their_times(streaming, two_sentences):
    stream = api.load(streaming.folder, method="greedy").stream(160, sample_rate=32_000, endpoint_ms=800)
    ended = [stream.accept(piece) for piece in np.array_split(soxr.resample(two_sentences, 16_000, 32_000), 30)]
    assert [each.text for found in ended for each in found] == ["ab cd"]
    assert stream.finish() == "ab cd dc ba"
    times = [time for each in stream.segments for time in (each.start, each.end)]
    assert times == pytest.approx([0.1, 0.7, 2.45, 3.05], abs=0.2)
    with pytest.raises(api.UserError, match="finished"):
        stream.accept(two_sentences)


def test_speech_without_a_pause_is_cut_between_words_and_what_is_kept_does_not_grow(streaming, monkeypatch):
    model, clip = api.load(streaming.folder, chunk_ms=160), speak("abc dab cda " * 8)
    monkeypatch.setattr(streams, "LONGEST_SEGMENT_MS", 1500)
    stream, sizes = model.stream(), []
    for piece in np.array_split(clip, 20):
        stream.accept(piece)
        session = stream._inner._inner._session
        sizes.append(sum(each.untyped_storage().nbytes() for each in session._cache))
        assert len(session._unread) < 3000 and len(stream.partial) < 20
    assert stream.finish() == model.transcribe(clip)
    assert len(stream.segments) > 6 and len(set(sizes)) == 1
    monkeypatch.setattr(Conformer, "longest_clip", 20_000)  # longer clips go through a stream
    assert model.transcribe(clip) == stream.text


class SpeltSession(StreamSession):
    """Another family's session, with no encoder and no beam: each sample is a token, or is -1 for a pause."""

    frame_ms = 100
    frames = 0

    def __init__(self):
        self.unread = []
        self.emissions = []

    def feed(self, samples):
        self.unread += samples[::1600].tolist()

    def finish(self):
        pass

    def next_chunk(self):
        return batch_of(np.float32([self.unread.pop(0)])) if self.unread else None

    def decode(self, chunk):
        if chunk.waveforms.item() >= 0:
            self.emissions.append(Emission(int(chunk.waveforms.item()), self.frames, 0.0))
        self.frames += 1

    def best(self):
        return Hypothesis([each.token for each in self.emissions], 0.0, emissions=self.emissions)

    def commit(self):
        self.emissions = []

    def encode_clips(self, batch):
        raise NotImplementedError


def test_any_family_that_opens_a_session_is_streamed_and_cut_at_its_pauses(hub):
    model = new_model(hub, "wav2vec2")
    model.open_stream = lambda head, options, chunk_ms: SpeltSession()
    stream = streams.Stream(
        Transcriber(model, DecodingConfig(chunk_ms=100, endpoint_ms=300, speech_detector=False)), plain_forward(model)
    )
    tokens = [*model.tokenizer.encode("ab"), -1, -1, -1, *model.tokenizer.encode("cd")]
    found = stream.accept(np.float32(tokens).repeat(1600)) + stream.finish()
    assert [each.segments for each in found] == [[(0.0, 0.2, "ab")], [(0.5, 0.7, "cd")]]


class BabblingSession(SpeltSession):
    """Writes a word every half second, whatever it hears."""

    def __init__(self, word):
        super().__init__()
        self.tokens = cycle([*word, -1, -1, -1])
        self.left_over = 0

    def feed(self, samples):
        frames, self.left_over = divmod(self.left_over + len(samples), 1600)
        self.unread += islice(self.tokens, frames)


def test_a_stream_keeps_only_the_words_near_speech_however_it_is_cut(hub, real_data):
    model = new_model(hub, "wav2vec2")
    model.open_stream = lambda head, options, chunk_ms: BabblingSession(model.tokenizer.encode("a b")[:2])
    speech = soundfile.read(sorted(real_data.glob("librispeech/**/*.flac"))[0], dtype="float32")[0][16000:48000]
    noise = soundfile.read(real_data / "noise/exercise_bike.flac", dtype="float32")[0]
    samples = np.concatenate([speech, *[noise] * 4, speech])
    results = []
    for seed in range(3):
        stream = streams.Stream(Transcriber(model, DecodingConfig(chunk_ms=100)), plain_forward(model))
        results.append([each for piece in in_pieces(samples, seed) for each in stream.accept(piece)] + stream.finish())
    assert results[0] == results[1] == results[2]
    first, second = (each.segments[0] for each in results[0])
    assert (first.start, first.end, second.start, second.end) == pytest.approx((0, 3.1, 42, 43.6), abs=0.65)


@pytest.mark.slow
def test_standard_input_gives_partial_results_before_it_ends(streaming, two_sentences):
    options = ("--json", "--endpoint-ms=800", "--method=greedy")
    arguments = [sys.executable, "-m", "asr_train.cli", "transcribe", streaming.folder, "-", *options]
    raw = (two_sentences * 32767).astype("<i2").tobytes()
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(raw[:32_001])
        first = json.loads(process.stdout.readline())
        lines = [json.loads(line) for line in process.communicate(raw[32_001:], timeout=60)[0].splitlines()]
    assert (first["final"], first["text"][0], process.returncode) == (False, "a", 0)
    assert [(each["id"], each["text"]) for each in lines if each["final"]] == [("1", "ab cd"), ("2", "dc ba")]
    assert [word["word"] for word in lines[-1]["words"]] == ["dc", "ba"]


def test_what_cannot_stream_is_refused(streaming, valid_set):
    command("transcribe", streaming.folder, valid_set, "--chunk-ms", 100).refused("multiple of 40")
    command("transcribe", streaming.folder, valid_set, "--endpoint-ms", 500).refused("no chunk size")
    command("transcribe", streaming.folder, "-", valid_set).refused("alone")
    command("transcribe", streaming.folder, "-", "--chunk-ms=none").refused("in chunks")
    for samples, words in ((np.zeros(10, np.int16), "floating-point"), (np.full(10, 900.0), "32768")):
        with pytest.raises(api.UserError, match=words):
            api.load(streaming.folder).stream().accept(samples)
