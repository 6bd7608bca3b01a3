"""Properties of the windows that a model like Whisper is trained on."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import soundfile

from asr_train.audio.augment import AugmentConfig
from asr_train.core.windows import WindowRules
from asr_train.data.config import DataConfig
from asr_train.data.corpus import whole_corpus
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.cache import open_index
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import Topology
from asr_train.data.sampling.sampler import Position
from asr_train.data.targets import TextEncoder
from asr_train.longform.sampler import BREAK, WindowSampler
from asr_train.storage import pieces
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import CharacterTokenizer
from tests.support.corpora import write_rows

COUNT, WINDOW = 60, 48_000
LETTERS = [chr(0x100 + number) for number in range(COUNT)]


class Rules:
    longest_clip = WINDOW

    def fits(self, samples, tokens, repeats):
        return samples <= WINDOW

    def training_cost(self, samples, tokens):
        return samples


@pytest.fixture(autouse=True)
def constant_levels_stay(monkeypatch):
    """These clips are told apart by their constant levels, which would be taken for the offsets of quiet audio."""
    monkeypatch.setattr("asr_train.audio.levels._QUIET_PEAK", 0)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Utterance N has the letter N as its text and (N + 2) / 100 as every sample. Half lie in one recording."""
    folder, draw, rows, recording = tmp_path_factory.mktemp("windows"), random.Random(0), [], []
    for number, letter in enumerate(LETTERS):
        samples = np.full(160 * draw.randint(20, 120), (number + 2) / 100)
        row = {"id": str(number), "text": letter * draw.randint(1, 6), "language": "de" if number % 20 > 15 else "en"}
        if number < COUNT // 2:
            start = sum(map(len, recording)) / 16000
            rows.append(row | {"audio": "whole.wav", "start": start, "duration": len(samples) / 16000})
            recording += [samples, np.full(draw.choice([0, 1600, 32000]), -0.01)]
        else:
            soundfile.write(folder / f"{number}.wav", samples, 16000, "FLOAT")
            rows.append(row | {"audio": f"{number}.wav"})
    soundfile.write(folder / "whole.wav", np.concatenate(recording), 16000, "FLOAT")
    return write_rows(folder / "all.jsonl", rows)


def sampler_of(manifest, seed, shares, left_out=()):
    corpus = whole_corpus("all", open_index(str(manifest), ReadOptions(), manifest.parent))
    corpus.chosen[list(left_out)] = False
    speeds = [0.9, 1.0, 1.1] if seed % 2 else [1.0]
    config = DataConfig(step_seconds=7, sort_pool=(4096, 16)[seed % 3 == 2], augment=AugmentConfig(speeds))
    encoder = TextEncoder(Normaliser(), CharacterTokenizer(LETTERS))
    return WindowSampler([corpus], config, seed, encoder, Rules(), WindowRules(WINDOW, 30, *shares))


def epoch_of(sampler, topology=None):
    """For each step, its rows with their audio."""
    with loading(islice(sampler.requests(Position(), topology or Topology()), len(sampler.plan(0)))) as steps:
        return [
            [
                (row, each[: row.samples])
                for batch in step.batches
                for row, each in zip(batch.rows, batch.waveforms, strict=True)
                if row.weight
            ]
            for step in steps
        ]


@pytest.mark.parametrize("seed", range(8))
def test_each_utterance_comes_once_and_is_heard_when_its_times_say(manifest, seed):
    draw = random.Random(seed)
    left_out = draw.sample(range(COUNT), 5)
    sampler = sampler_of(manifest, seed, [draw.choice([0.3, 0.7, 1]) for _ in range(3)] + [0.2], left_out)
    examples = [each for step in epoch_of(sampler) for each in step]
    assert sorted(int(key) for row, _ in examples for key in row.ids) == sorted(set(range(COUNT)) - set(left_out))
    for row, audio in examples:
        whole = [each for each in row.window.segments if each.end is not None]
        assert [str(each.tokens[0]) for each in whole] == list(row.ids)
        assert {sampler.corpora[0].index[int(key)].language for key in row.ids} <= {row.utterance.language}
        assert row.samples <= WINDOW
        assert len(row.tokens) + 2 * len(row.window.segments) <= 30
        for start, end, tokens in whole:
            inside = audio[round(16000 * start) + 400 : round(16000 * end) - 400]
            assert inside.numpy() == pytest.approx((tokens[0] + 2) / 100, abs=2e-3)
        transcribed = sum(each.end - each.start for each in whole)
        if len(whole) < len(row.window.segments):
            assert (row.window.timed, row.samples) == (True, WINDOW)
        elif whole:  # so it holds no speech without text
            assert (audio > 0.005).sum() / 16000 == pytest.approx(transcribed, abs=0.01)
        else:
            assert audio.std() < 0.04


def test_any_split_gives_the_same_windows(manifest):
    sampler = sampler_of(manifest, 1, [0.5, 0.5, 0.5, 0.1])

    def described(step):
        return sorted((row.seed, repr(row), audio.numpy().tobytes()) for row, audio in step)

    ranks = [epoch_of(sampler, Topology(rank, 3, 2)) for rank in range(3)]
    shared = [[each for part in parts for each in part] for parts in zip(*ranks, strict=True)]
    assert list(map(described, shared)) == list(map(described, epoch_of(sampler)))


def test_the_shares_hold_and_a_prompt_is_what_was_said_before(manifest):
    sampler, counts = sampler_of(manifest, 0, [0.6, 0.3, 0.8, 0.1]), Counter()
    for epoch in range(100):
        examples = sampler.plan(epoch).draws
        spoken = examples[examples["count"] > 0]
        counts += {"all": len(spoken), "timed": spoken["timed"].sum(), "prompted": spoken["prompted"].sum()}
        counts += {"silent": len(examples) - len(spoken), "tails": examples["tail"].sum()}
    shares = [counts[key] / counts["all"] for key in ("timed", "prompted", "silent")]
    assert shares == pytest.approx([0.3, 0.8, 0.1], abs=0.03)
    assert counts["tails"]
    rows = [row for step in epoch_of(sampler_of(manifest, 0, [0.5, 1, 1, 0])) for row, _ in step]
    following = [row for row in rows if sampler.passages[0].follows[int(row.ids[0])]]
    assert len(following) > 3
    assert [row.window.earlier[-1].tokens[0] + 1 for row in following] == [int(row.ids[0]) for row in following]
    assert any((audio < 0).any() for step in epoch_of(sampler) for row, audio in step if len(row.ids) > 1), "a real gap"


def test_breaks_split_an_utterance_at_its_speed_in_targets_and_in_prompts(manifest):
    whole, split = (sampler_of(manifest, 1, [0.7, 1, 1, 0]) for _ in range(2))
    rows = [row for row, each in enumerate(split.corpora[0].index) if len(each.text) > 1]
    split.breaks[0] = np.array([(row, 1, 0.0625, 0.125) for row in rows], BREAK)

    def segments(sampler):
        windows = [row.window for step in epoch_of(sampler) for row, _ in step]
        return [each for window in windows for each in (*window.earlier, *window.segments) if each.end]

    parts, speeds = iter(segments(split)), set()
    for segment in segments(whole):
        first = next(parts)
        last = next(parts) if segment.tokens[0] in rows else first
        assert (first.start, last.end) == (segment.start, segment.end)
        if last is not first:
            assert (first.tokens, last.tokens) == (segment.tokens[:1], segment.tokens[1:])
            assert last.start - first.end == pytest.approx(first.end - first.start)
            speeds.add(round(0.0625 / (first.end - first.start), 3))
    assert speeds == {0.9, 1.0, 1.1}


@pytest.fixture
def no_waiting(monkeypatch):
    """The loader would wait for a damaged file that was written just now."""
    monkeypatch.setattr(pieces, "_QUIET_SECONDS", 0)


@pytest.mark.usefixtures("no_waiting")
def test_an_unreadable_part_leaves_its_window_with_its_text(tmp_path):
    for number in range(3):
        soundfile.write(tmp_path / f"{number}.wav", np.full(8000, (number + 1) / 100), 16000, "FLOAT")
    rows = [{"id": str(number), "audio": f"{number}.wav", "text": LETTERS[number]} for number in range(3)]
    sampler = sampler_of(write_rows(tmp_path / "all.jsonl", rows), 0, [1, 1, 0, 0])
    soundfile.write(tmp_path / "1.wav", np.full(8000, np.nan), 16000, "FLOAT")
    with loading([sampler.request(0, 0, 1, Topology())]) as steps:
        (step,) = steps
    (row,) = step.batches[0].rows
    assert ([each.id for each in step.skipped], sorted(row.tokens)) == (["1"], [0, 2])
    assert [each[:2] for each in row.window.segments] == [(0, 0.5), (0.5, 1)]


@pytest.mark.usefixtures("no_waiting")
def test_an_unreadable_tail_is_reported_once_by_the_window_that_holds_it_whole(tmp_path):
    for number in range(2):
        soundfile.write(tmp_path / f"{number}.wav", np.full(32000, 0.01), 16000, "FLOAT")
    rows = [{"id": str(number), "audio": f"{number}.wav", "text": LETTERS[number]} for number in range(2)]
    sampler = sampler_of(write_rows(tmp_path / "all.jsonl", rows), 0, [1, 1, 0, 0])
    assert sampler.plan(0).draws["tail"].sum() == 1
    second = sampler.plan(0).parts["row"][1]
    soundfile.write(tmp_path / f"{second}.wav", np.full(32000, np.nan), 16000, "FLOAT")
    with loading([sampler.request(0, 0, 1, Topology())], workers=1) as steps:
        (step,) = steps
    assert [each.id for each in step.skipped] == [str(second)]
    assert [row.samples for row in step.batches[0].rows] == [32000]
