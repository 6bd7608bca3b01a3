"""Streams of models that read only whole clips, and the channels of a call."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch

from asr_train import api
from asr_train.export.proof import own_speech
from asr_train.inference.agreement import AgreeingStream
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcript import Transcript
from asr_train.search.hypothesis import SearchOptions, Word
from tests.inference.test_streaming import batch_of
from tests.support.batches import create
from tests.support.corpora import pause, speak, write_rows
from tests.support.harness import command

WORD = 6400  # samples, of which the last quarter is silent


def counting(words):
    """Audio in which word N is the constant N."""
    levels = np.arange(1, words + 1, dtype=np.float32)[:, None] * (np.arange(WORD) < 0.75 * WORD)
    return levels.ravel()


def name(level):
    return "".join(random.Random(int(level)).choices("abcdefghijklmnop", k=5))


def fickle_listener(timed, longest):
    """Gets a word wrong until it has heard all of it, and changes its mind about capitals and commas."""

    def decode(samples):
        longest.append(len(samples))
        draw, words = random.Random(len(samples)), []
        for level in np.unique(samples[samples > 0]):
            places = np.flatnonzero(samples == level)
            text = name(level) if places[-1] + 1 < len(samples) else name(1000 + len(samples))
            words.append(Word(draw.choice([text, text.title(), f"{text},"]), *places[[0, -1]] / 16000, 1.0))
        return Transcript([(" ".join(word.word for word in words), 0.0)], words if timed else None, 1.0)

    return decode


@pytest.mark.parametrize("seed", range(6))
def test_each_word_is_settled_once_and_for_all_however_the_audio_is_cut(seed):
    draw, audio, results = random.Random(seed), counting(200), []
    config = DecodingConfig(chunk_ms=draw.choice([330, 700, 1000]), speech_detector=False)
    for pieces in (1, 300):
        longest, segments, settled = [], [], ""
        stream = AgreeingStream(fickle_listener(seed % 2, longest), config)
        for piece in np.split(audio, sorted(draw.sample(range(len(audio)), pieces - 1))):
            before, count = stream.settled, len(segments)
            segments += stream.accept(piece)
            now = " ".join([*(each.text for each in segments), stream.settled]).strip()
            assert now.startswith(settled)
            settled = now
            if before and len(segments) > count:
                assert segments[count].text.startswith(before)
        results.append(segments + stream.finish())
        assert max(longest) <= 19 * 16000
    assert results[0] == results[1]
    text = " ".join(each.text for each in results[0])
    assert text.lower().replace(",", "").split() == [name(level) for level in range(1, 201)]
    delays = [delay for each in results[0] for delay in each.delays]
    assert len(delays) == 200 * (seed % 2)
    assert all(0 < delay <= 2 * config.chunk_ms / 1000 + 0.01 for delay in delays)


@pytest.mark.parametrize("lead", [0, 0.3, 0.6])
def test_a_pause_ends_a_segment_wherever_it_lies_among_the_chunks(lead):
    first, second, _ = own_speech()
    stream = AgreeingStream(lambda _: Transcript([("word", 0.0)]), DecodingConfig(chunk_ms=1000))
    assert len(stream.accept(np.concatenate([pause(lead), first, pause(1.4), second], dtype=np.float32))) == 1


def test_evaluate_gives_the_errors_and_the_delay_of_what_a_stream_writes(trained, valid_set, tmp_path):
    result = api.evaluate(trained.folder, valid_set, chunk_ms=300, hypotheses=tmp_path / "heard")
    assert result["cer"] < 25
    assert 0 < result["word_delay"]["median"] <= result["word_delay"]["p95"] < 1
    assert "Delay of words" in str(result)
    model = api.load(trained.folder)
    for line in (tmp_path / "heard").read_text().splitlines():
        key, text = line.split("\t")
        stream = model.stream(chunk_ms=300)
        stream.accept(soundfile.read(valid_set.with_name(f"{key}.wav"))[0])
        assert text.startswith(stream.settled)
        assert stream.finish() == text


@pytest.mark.slow
def test_whisper_streams_a_real_recording_about_as_well_as_it_reads_it(real_data):
    jiwer = pytest.importorskip("jiwer")
    rows = [json.loads(line) for line in (real_data / "librispeech-3h/dev.jsonl").read_text().splitlines()[:3]]
    clips = [soundfile.read(real_data / "librispeech-3h" / row["audio"])[0] for row in rows]
    audio = np.concatenate([pause(3), *clips[:-1], pause(2), clips[-1]])[: 30 * 16000]
    model = api.load("openai/whisper-tiny", language="en")
    stream = model.stream()
    ended = stream.accept(audio)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    assert jiwer.wer(plain(model.transcribe(audio)), plain(stream.finish())) < 0.2
    assert ended[0].start > 2.5
    assert all(before.end <= after.start + 0.5 for before, after in pairwise(stream.segments))


@pytest.mark.slow
@torch.no_grad()
def test_a_draft_saves_steps_and_changes_no_hypothesis(real_data):
    row = json.loads((real_data / "librispeech-3h/dev.jsonl").read_text().splitlines()[0])
    model = create("whisper", "openai/whisper-tiny", language="en").eval()
    batch = batch_of(soundfile.read(real_data / "librispeech-3h" / row["audio"], frames=64000, dtype="float32")[0])
    encoded = model.encode_batch(batch, for_search=True)
    steps = []
    model.whisper.model.decoder.layer_norm.register_forward_hook(lambda *_: steps.append(None))

    def search(draft, beam):
        steps.clear()
        (found,) = model.decoder.expecting(draft).search(encoded, batch, SearchOptions(beam=beam))
        return [each.tokens for each in found], [each.score for each in found]

    draw = random.Random(0)
    for beam, counts_of_wrong_tokens in ((None, (0, 1, 5, 500)), (3, (5,))):
        tokens, scores = search([], beam)
        for wrong in counts_of_wrong_tokens:
            right = draw.randint(1, len(tokens[0]))
            draft = tokens[0][:right] + draw.choices(range(50_000), k=wrong)
            assert search(draft, beam) == (tokens, pytest.approx(scores, abs=1e-3))
            assert beam or len(steps) == 1 + len(tokens[0]) - right


def test_the_sides_of_a_call_are_merged_by_time(knows_pauses, tmp_path):
    left = np.concatenate([speak("ab cd "), pause(1.4), speak("dc ba")])
    right = np.concatenate([pause(1.0, seed=1), speak("bad ")])
    call = tmp_path / "call.wav"
    soundfile.write(call, np.stack([left, np.concatenate([right, pause(5)])[: len(left)]], 1), 16000)
    sides = [api.transcribe(knows_pauses.folder, call, channel=number)[0]["segments"] for number in (0, 1)]
    expected = [segment | {"speaker": str(number)} for number, side in enumerate(sides) for segment in side]
    expected.sort(key=lambda segment: segment["start"])
    assert [segment["speaker"] for segment in expected] == ["0", "1", "0"]
    assert api.transcribe(knows_pauses.folder, call, channel="each")[0]["segments"] == expected
    turns = [f"[{segment['speaker']}] {segment['text']}" for segment in expected]
    each = ("transcribe", knows_pauses.folder, call, "--channel", "each")
    assert command(*each).succeeded().out == f"call\t{' '.join(turns)}\n"
    assert command(*each, "--output-format=srt").succeeded().out.splitlines()[2::4] == turns
    command(*each, "--workers=2").refused("--workers")
    rows = write_rows(tmp_path / "sides.jsonl", [{"id": "right", "audio": "call.wav", "channel": 1}])
    assert command("transcribe", knows_pauses.folder, rows, "--channel=each").out == f"right\t{turns[1]}\n"
    command("evaluate", *each[1:]).refused("--channel")
