"""Seeded properties of the splitter: the share, what is kept apart, and what stays when a corpus changes."""

import time

import numpy as np
import pytest

from asr_train.data.splitter import Clips, Quota, hold_out

SHARES = (0.01, 0.05, 0.1, 0.2, 0.5)


def hashes(draw, count):
    return draw.integers(1, 2**63, count)


def corpus(draw, count, speakers=None, recordings=None, number=0):
    """`speakers` and `recordings` are each clip's hash. By default it has no speaker, and is a file of its own."""
    return Clips(
        corpus=np.full(count, number),
        is_candidate=np.ones(count, bool),
        samples=(16_000 * draw.lognormal(1.5, 0.5, count)).astype(np.uint32),
        words=draw.integers(1, 20, count),
        speaker=np.zeros(count, np.int64) if speakers is None else speakers,
        recording=hashes(draw, count) if recordings is None else recordings,
        start_ms=np.zeros(count, np.int32) if recordings is None else 5000 * np.arange(count, dtype=np.int32),
    )


def unevenly(draw, names, count):
    weights = draw.lognormal(0, draw.uniform(0, 2), len(names))
    return draw.choice(names, count, p=weights / weights.sum())


def any_corpus(draw):
    count = int(10 ** draw.uniform(2.5, 3.5))
    speakers = None
    recordings = None
    if draw.random() < 0.7:
        speakers = unevenly(draw, hashes(draw, int(10 ** draw.uniform(0, 2))), count)
        speakers[draw.random(count) < draw.choice([0, 0.3])] = 0
    if draw.random() < 0.5:
        recordings = unevenly(draw, hashes(draw, int(10 ** draw.uniform(0, 2))), count)
    return corpus(draw, count, speakers, recordings)


def joined(*parts):
    return Clips(*map(np.concatenate, zip(*parts, strict=True)))


def rows_of(clips, rows):
    return Clips(*(column[rows] for column in clips))


def held_share(clips, held):
    return max(held.mean(), clips.samples[held].sum() / clips.samples.sum())


def split(clips, share):
    return hold_out(clips, [Quota.about(share)] * (clips.corpus.max() + 1))


def on_both_sides(column, held):
    return (set(column[held]) & set(column[~held])) - {0}


def test_any_corpus_gives_about_the_share_in_clips_and_in_hours():
    draw = np.random.default_rng(0)
    for _ in range(400):
        clips = any_corpus(draw)
        share = draw.choice(SHARES)
        assert share / 2 - 1e-6 <= held_share(clips, split(clips, share)) <= min(4 * share, share + 0.15) + 1e-6


def test_many_groups_give_nearly_the_share():
    draw = np.random.default_rng(1)
    for share in SHARES:
        clips = corpus(draw, 50_000, draw.choice(hashes(draw, 10_000), 50_000))
        assert held_share(clips, split(clips, share)) == pytest.approx(share, rel=0.25)


def test_a_few_long_clips_do_not_take_most_of_the_hours():
    draw = np.random.default_rng(2)
    for _ in range(100):
        clips = corpus(draw, 104)
        clips.samples[:4] = 16_000 * 600
        assert held_share(clips, split(clips, 0.1)) <= 0.15 + 1e-6


def test_corpora_with_enough_groups_share_no_speaker_and_no_recording():
    draw = np.random.default_rng(3)
    for _ in range(200):
        # Each recording has two speakers of one circle, and some of its clips name neither.
        circles = hashes(draw, 3 * 80).reshape(80, 3)
        recordings = hashes(draw, 80 * 4).reshape(80, 4)
        parts = []
        for number in range(draw.integers(1, 4)):
            circle = draw.choice(draw.choice(80, 50, replace=False), 600)
            recording = draw.integers(0, 4, 600)
            speakers = circles[circle, (recording + draw.integers(0, 2, 600)) % 3] * (draw.random(600) < 0.8)
            parts.append(corpus(draw, 600, speakers, recordings[circle, recording], number))
        clips = joined(*parts)
        share = draw.choice(SHARES[1:])
        held = split(clips, share)
        assert not on_both_sides(clips.speaker, held)
        assert not on_both_sides(clips.recording, held)
        for number, part in enumerate(parts):
            assert share / 2 - 1e-6 <= held_share(part, held[clips.corpus == number]) <= share + 0.15 + 1e-6


def test_speakers_give_way_before_recordings_and_recordings_before_audio():
    draw = np.random.default_rng(4)
    for _ in range(100):
        host, *guests = hashes(draw, 21)
        episode = draw.integers(0, 20, 500)
        speakers = np.where(draw.random(500) < 0.5, host, np.array(guests)[episode])
        podcast = corpus(draw, 500, speakers, hashes(draw, 20)[episode])
        assert not on_both_sides(podcast.recording, split(podcast, 0.1))
        meeting = corpus(draw, 500, np.array(guests)[episode], np.full(500, host))
        assert not on_both_sides(meeting.speaker, split(meeting, 0.1))
        lecture = corpus(draw, 300, np.full(300, host), np.full(300, host))
        held = split(joined(lecture, lecture), 0.1)
        assert (held[:300] == held[300:]).all()
        assert np.count_nonzero(np.diff(held[:300])) <= held[:300].sum() / 2  # in stretches


def test_a_name_that_two_corpora_have_by_accident_does_not_spoil_the_split():
    draw = np.random.default_rng(5)
    for _ in range(50):
        names = hashes(draw, 30)
        many = corpus(draw, 600, draw.choice(names, 600))
        one = corpus(draw, 200, np.full(200, names[0]), number=1)
        held = split(joined(many, one), 0.1)
        assert not on_both_sides(many.speaker, held[:600])
        assert 0.05 <= held_share(one, held[600:]) <= 0.15 + 1e-6


def test_the_order_of_the_rows_does_not_matter():
    draw = np.random.default_rng(6)
    for _ in range(200):
        clips = any_corpus(draw)
        order = draw.permutation(len(clips.corpus))
        share = draw.choice(SHARES)
        assert (split(rows_of(clips, order), share) == split(clips, share)[order]).all()


@pytest.mark.parametrize("column", ["speakers", "recordings", None])
def test_no_clip_changes_sides_when_a_corpus_of_many_groups_grows(column):
    draw = np.random.default_rng(7)
    for _ in range(30):
        names = hashes(draw, 3000)
        groups = np.concatenate([draw.choice(names[:1500], 6000), draw.choice(names, 6000)])  # old ones grow too
        clips = corpus(draw, 12_000, **({column: groups} if column else {}))
        share = draw.choice(SHARES[1:])
        assert (split(clips, share)[:6000] == split(rows_of(clips, slice(6000)), share)).all()


def test_few_clips_change_sides_when_a_small_corpus_grows():
    draw = np.random.default_rng(8)
    moved = []
    for _ in range(300):
        clips = corpus(draw, 250, np.repeat(hashes(draw, 25), 10))
        before = split(rows_of(clips, slice(200)), 0.1)
        after = split(clips, 0.1)[:200]
        moved.append(np.count_nonzero(before != after))
    assert np.median(moved) == 0
    assert max(moved) <= 30


def test_clips_without_a_transcript_go_with_their_speaker_and_do_not_count_as_held_out():
    draw = np.random.default_rng(9)
    for _ in range(50):
        clips = corpus(draw, 2000, draw.choice(hashes(draw, 100), 2000))
        clips.is_candidate[:] = np.isin(clips.speaker, clips.speaker[:40]) & (draw.random(2000) < 0.5)
        held = split(clips, 0.1)
        assert not on_both_sides(clips.speaker, held)
        assert held_share(rows_of(clips, clips.is_candidate), held[clips.is_candidate]) >= 0.05


def test_a_million_clips_in_long_chains_take_seconds():
    draw = np.random.default_rng(10)
    link = np.arange(1_000_000) // 5
    speakers = hashes(draw, 200_001)[(link + 1) // 2]
    clips = corpus(draw, 1_000_000, speakers, hashes(draw, 100_000)[link // 2])
    started = time.process_time()
    held = split(clips, 0.05)
    assert time.process_time() - started < 20
    assert not on_both_sides(clips.recording, held)
