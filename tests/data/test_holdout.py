"""Dividing real indexes: enough for a verdict, overlapping segments, sentences, and data.valid within data.train."""

import logging
import random
import shutil

import numpy as np
import pytest
import soundfile

from asr_train.core.errors import UserError
from asr_train.data.config import DataConfig
from asr_train.data.corpus import whole_corpus
from asr_train.data.formats.source import ReadOptions
from asr_train.data.holdout import divide
from asr_train.data.index.cache import open_index
from asr_train.data.overlap import shares_audio
from tests.support.corpora import pause, write_rows


@pytest.fixture
def indexed(tmp_path):
    """Indexes rows. Their lengths are taken on trust, so that there need be no audio."""

    def indexed(name, rows, durations="stated"):
        path = write_rows(tmp_path / f"{name}.jsonl", rows)
        return whole_corpus(name, open_index(str(path), ReadOptions(durations=durations), tmp_path))

    return indexed


def clips(count, speakers=0, words=8, seconds=4, name="clip"):
    rows = []
    for number in range(count):
        key = f"{name}{number}"
        rows.append({"id": key, "audio": f"{key}.wav", "duration": seconds, "text": " ".join([key] * words)})
        if speakers:
            rows[-1]["speaker"] = f"{name}-speaker{number % speakers}"
    return rows


def divided(train, valid=(), **settings):
    """The utterances to train on, and those to validate on."""
    parts = divide(train, list(valid), DataConfig(**settings)).apply(train, list(valid))
    return [[corpus.index[row] for corpus in part for row in corpus.rows] for part in parts]


def speakers_of(utterances):
    return {each.speaker for each in utterances}


@pytest.mark.parametrize(
    ("count", "speakers", "words", "least", "most"),
    [
        (80, 64, 9, 12, 16),
        (400, 20, 6, 60, 80),
        (400, 0, 6, 60, 80),
        (400, 1, 6, 60, 80),
        (60, 0, 60, 9, 12),
        (900, 18, 35, 100, 180),
        (3000, 300, 8, 125, 190),
        (12_000, 2000, 100, 100, 150),
    ],
)
def test_auto_holds_out_enough_for_a_verdict_and_no_more_than_is_useful(indexed, count, speakers, words, least, most):
    train, valid = divided([indexed("all", clips(count, speakers, words))], valid_share="auto")
    assert least <= len(valid) <= most
    assert len(train) + len(valid) == count
    if speakers > 1:
        assert len(speakers_of(valid)) >= 3
        assert not speakers_of(valid) & speakers_of(train)


def test_auto_takes_nothing_from_a_corpus_that_cannot_spare_it(indexed):
    small = indexed("small", clips(40, 10, name="small"))
    assert [len(part) for part in divided([small], valid_share="auto")] == [40, 0]
    train, valid = divided([small, indexed("large", clips(400, 20))], valid_share="auto")
    assert valid
    assert sum("small" in each.id for each in train) == 40


def test_overlapping_windows_of_one_recording_share_no_audio(indexed):
    window = {"audio": "talk.wav", "duration": 6, "text": "a"}
    rows = [window | {"id": str(number), "start": 4 * number} for number in range(300)]
    train, valid = divided([indexed("windows", rows)], valid_share=0.1)
    assert 15 <= len(valid) <= 45
    assert len(train) >= 240
    assert min(abs(one.audio.start - other.audio.start) for one in train for other in valid) >= 6


def test_shared_audio_is_found_as_a_comparison_of_all_pairs_finds_it(indexed):
    draw = random.Random(0)

    def segments(name):
        spans = [(f"{draw.randrange(4)}.wav", draw.randrange(300), draw.randint(1, 9)) for _ in range(80)]
        rows = [dict(zip(("audio", "start", "duration"), span, strict=True)) for span in spans]
        return spans, indexed(name, [row | {"id": f"{name}{number}", "text": "a"} for number, row in enumerate(rows)])

    ours, corpus = segments("ours")
    theirs, other = segments("theirs")
    expected = [
        any(path == file and start < begin + span and begin < start + length for file, begin, span in theirs)
        for path, start, length in ours
    ]
    assert shares_audio(corpus, [other]).tolist() == expected


def test_a_copy_in_another_format_is_the_same_audio(tmp_path, indexed):
    corpora = []
    for suffix in ("wav", "flac"):
        soundfile.write(tmp_path / f"a.{suffix}", pause(1), 16000)
        corpora.append(indexed(suffix, [{"id": "a", "audio": f"a.{suffix}", "text": "a", "speaker": "s"}], "measured"))
    assert shares_audio(corpora[0], corpora[1:]).all()


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT", "ULAW"])
def test_clips_that_are_padded_to_one_length_are_not_the_same_audio(tmp_path, indexed, subtype):
    corpora = []
    for seed, name in enumerate(("one", "other")):
        samples = np.pad(np.random.default_rng(seed).uniform(-0.5, 0.5, 16000), (0, 80000))
        soundfile.write(tmp_path / f"{name}.wav", samples, 16000, subtype)
    # Not written again, since a file of floats holds the second at which it was written.
    shutil.copy(tmp_path / "one.wav", tmp_path / "copy.wav")
    for name in ("one", "other", "copy"):
        corpora.append(indexed(name, [{"id": name, "audio": f"{name}.wav", "text": name}], "measured"))
    assert [shares_audio(each, corpora[:1]).tolist() for each in corpora[1:]] == [[False], [True]]


def test_other_readings_of_a_held_out_sentence_leave_training(indexed):
    rows = clips(1000, 50)
    for number in range(0, 1000, 7):
        rows[number + 1]["text"] = rows[number]["text"].upper() + "."
    train, valid = divided([indexed("read", rows)], valid_share=0.1)
    assert 950 <= len(train) + len(valid) < 1000
    assert not {each.text.lower().strip(".") for each in train} & {each.text.lower().strip(".") for each in valid}


def test_a_closed_set_of_commands_stays_in_training(indexed, caplog):
    rows = [row | {"text": f"turn on light {number // 40}"} for number, row in enumerate(clips(1000, 40))]
    with caplog.at_level(logging.INFO, "asr_train"):
        train, valid = divided([indexed("commands", rows)], valid_share=0.1)
    assert len(train) + len(valid) == 1000
    assert f"The text of {len(valid)} is also in training" in caplog.text


@pytest.mark.parametrize(
    ("trained", "validated", "sizes"), [((0, 200), (180, 220), [180, 40]), ((0, 100), (0, 160), [100, 60])]
)
def test_the_side_that_can_spare_the_overlap_loses_it(indexed, trained, validated, sizes):
    rows = clips(220)
    parts = divided([indexed("train", rows[slice(*trained)])], [indexed("valid", rows[slice(*validated)])])
    assert [len(part) for part in parts] == sizes


def test_a_corpus_that_is_also_the_validation_set_is_split_and_others_stay_whole(indexed):
    own = indexed("own", clips(100, 20, name="own"))
    train, valid = divided([indexed("large", clips(1000)), own], [own])
    assert 15 <= len(valid) <= 20
    assert len(train) + len(valid) == 1100
    assert not speakers_of(valid) & speakers_of(train)


def test_remote_clips_without_speakers_are_held_out_in_whole_row_groups(indexed):
    corpus = indexed("remote", clips(2000))
    corpus.index.meta |= {"is_remote": True, "is_read_in_groups": True}
    corpus.index.columns["block"] = -1 - np.arange(2000) // 50
    (held,) = divide([corpus], [], DataConfig(valid_share="auto")).valid
    assert held.sum() == 50 * len(set(corpus.index.columns["block"][held])) >= 150


def test_the_smallest_corpora(indexed):
    assert [len(part) for part in divided([indexed("two", clips(2))], valid_share=0.01)] == [1, 1]
    assert [len(part) for part in divided([indexed("two", clips(2))], valid_share=0.99)] == [1, 1]
    copies = indexed("copies", [row | {"audio": "same.wav"} for row in clips(100, 10)])
    with pytest.raises(UserError, match="one piece of audio"):
        divided([copies], valid_share=0.1)
    assert np.all(divide([copies], [], DataConfig(valid_share="auto")).train[0])
