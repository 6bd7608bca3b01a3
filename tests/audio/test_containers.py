"""A container's track, start and gaps, and the mix of its channels, in measuring, whole reads and seeks."""

from time import process_time

import av
import numpy as np
import pytest
import soundfile

from asr_train.audio import reading
from asr_train.audio.timeline import Packet, placed
from asr_train.core.utterance import AudioRef
from tests.support.containers import write_container

RATE = 48000
CODECS = {"mp4": "aac", "mkv": "flac", "webm": "libopus", "ts": "mp2", "flv": "aac"}


def tone(seconds, rate=RATE):
    time = np.arange(int(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 40 * time) * time)).astype(np.float32)


def sounds(samples, rate=RATE):
    """When each stretch of sound starts and ends, to a hundredth of a second."""
    step = rate // 100
    is_loud = np.abs(samples[: len(samples) // step * step]).reshape(-1, step).max(1) > 0.1
    return (np.flatnonzero(np.diff(is_loud, prepend=False, append=False)) / 100).tolist()


def read_in_every_way(path, atol=0.01):
    """The whole recording, once its measure and its segments have been found to agree with it."""
    whole, rate = reading.read(AudioRef(str(path)))
    assert reading.measure(AudioRef(str(path))).frames == len(whole)
    for start in np.arange(0.3, len(whole) / rate, 1.3):
        for duration in (1.7, None):
            part, _ = reading.read(AudioRef(str(path), start, duration))
            first = round(start * rate)
            np.testing.assert_allclose(part, whole[first:][: duration and round(duration * rate)], atol=atol)
    return whole


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "ts"])
def test_a_late_start_and_a_gap_are_silence(tmp_path, suffix):
    def restamp(time):
        return time + 4 + 5 * (time >= 2)

    path = write_container(tmp_path / f"a.{suffix}", [tone(4)], CODECS[suffix], RATE, video_from=0, restamp=restamp)
    assert sounds(read_in_every_way(path)) == pytest.approx([4, 6, 11, 13], abs=0.06)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_lone_track_may_start_late_too(tmp_path, suffix):
    path = write_container(tmp_path / f"a.{suffix}", [tone(2)], CODECS[suffix], RATE, restamp=lambda time: time + 4)
    assert sounds(read_in_every_way(path)) == pytest.approx([4, 6], abs=0.05)


@pytest.mark.parametrize("suffix", CODECS)
def test_a_stream_that_was_joined_after_hours_starts_at_once(tmp_path, suffix):
    path = write_container(
        tmp_path / f"a.{suffix}", [tone(3)], CODECS[suffix], RATE, restamp=lambda time: time + 30_000
    )
    assert sounds(read_in_every_way(path)) == pytest.approx([0, 3], abs=0.06)


def test_a_broadcast_counts_from_its_picture(tmp_path):
    path = write_container(tmp_path / "a.ts", [tone(2)], "mp2", RATE, video_from=70_000, restamp=lambda t: t + 70_002)
    assert sounds(read_in_every_way(path)) == pytest.approx([2, 4], abs=0.05)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_jump_of_hours_is_no_gap(tmp_path, suffix):
    def restamp(time):
        return time + 10_000 * (time >= 2)

    path = write_container(tmp_path / f"a.{suffix}", [tone(5)], CODECS[suffix], RATE, restamp=restamp)
    assert sounds(read_in_every_way(path)) == pytest.approx([0, 5], abs=0.06)


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_read(tmp_path, suffix, default):
    path = write_container(tmp_path / f"a.{suffix}", [tone(1), tone(2)], CODECS[suffix], RATE, default=default)
    assert sounds(read_in_every_way(path)) == pytest.approx([0, 1 + default], abs=0.05)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [
        *[(suffix, "aac", rate) for suffix in ("m4a", "aac", "mka", "ts") for rate in (8000, 44100)],
        *[(suffix, "libmp3lame", rate) for suffix in ("mp3", "mka", "avi") for rate in (8000, 44100)],
        *[(suffix, "libopus", 48000) for suffix in ("webm", "mp4")],
        ("mp4", "libmp3lame", 16000),
        ("mpg", "mp2", 16000),
    ],
)
def test_a_codec_s_delay_moves_nothing(tmp_path, suffix, codec, rate):
    options = {"write_xing": "0"} if suffix == "mp3" else {}  # with that header, libsndfile reads it
    path = write_container(tmp_path / f"a.{suffix}", [tone(4, rate)], codec, rate, options=options)
    with av.open(str(path)) as container:
        to_float = av.AudioResampler(format="fltp")
        decoded = [each.to_ndarray()[0] for frame in container.decode(audio=0) for each in to_float.resample(frame)]
    np.testing.assert_array_equal(read_in_every_way(path, atol=0.03), np.concatenate(decoded))


def places(starts, longest_gap=100):
    """Where packets of 20 ms with these timestamps in milliseconds are put, and how long they then are."""
    packets = [Packet(start, np.ones((20, 1))) for start in starts]
    return [(start, len(samples)) for start, samples in placed(packets, 1000, longest_gap, 0)]


STEADY = np.arange(0, 20_000, 20)


@pytest.mark.parametrize("damaged", [slice(0, 1), slice(300, 301), slice(300, 550), slice(999, None)])
@pytest.mark.parametrize("error", [-3000, 3000, 10**9])
def test_damaged_timestamps_move_nothing(damaged, error):
    starts = STEADY.copy()
    starts[damaged] += error
    assert places(starts) == places(STEADY) == [(start, 20) for start in STEADY]


def test_jitter_and_missing_timestamps_move_nothing():
    assert places(STEADY + np.random.default_rng(0).integers(-70, 70, len(STEADY))) == places(STEADY)
    assert places([None] * len(STEADY)) == places(STEADY)


def test_a_gap_after_a_reset_is_kept():
    found = places(STEADY - 5000 * (STEADY >= 5000) + 3000 * (STEADY >= 15_000))
    assert [start for start, _ in found] == (STEADY + 3000 * (STEADY >= 15_000)).tolist()


def test_an_overlap_is_dropped_but_a_slow_clock_loses_little():
    found = places(STEADY - 70 * (STEADY >= 5000))
    assert (found[250], found[-1]) == ((5000, 10), (19_910, 20))
    assert sum(length for _, length in places(STEADY // 2)) > 19_200


def test_many_gaps_add_only_so_much_silence():
    assert places(STEADY * 4000)[-1][0] < 100_000 + 11 * 20_000


@pytest.mark.parametrize("suffix", ["wav", "mp3", "mkv", "mp4"])
def test_channels_in_opposite_phase_do_not_cancel(tmp_path, suffix):
    left = tone(5)
    right = 0.8 * left * np.where(np.arange(len(left)) < 2 * RATE, 1, -1).astype(np.float32)
    path = tmp_path / f"a.{suffix}"
    if suffix in CODECS:
        write_container(path, [np.stack([left, right])], CODECS[suffix], RATE)
    else:
        soundfile.write(path, np.stack([left, right], 1), RATE)
    assert np.corrcoef(read_in_every_way(path)[: len(left)], left)[0, 1] > 0.99


@pytest.mark.parametrize("channels", [2, 6])
def test_other_channels_give_their_plain_mean(tmp_path, channels):
    samples = np.random.default_rng(0).normal(0, 0.1, (40_000, channels)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    np.testing.assert_array_equal(read_in_every_way(tmp_path / "a.wav", atol=0), samples.mean(axis=1))


@pytest.mark.parametrize("scale", [1, 2**15, 2**23, 2**31])
def test_floats_at_the_scale_of_integers_are_scaled_even_in_a_quiet_segment(tmp_path, scale):
    samples = np.concatenate([tone(2), 1e-5 * tone(4)])
    soundfile.write(tmp_path / "a.wav", samples * scale, RATE, "FLOAT")
    np.testing.assert_array_equal(read_in_every_way(tmp_path / "a.wav", atol=0), samples)


def test_a_click_does_not_set_the_scale_and_an_unknown_scale_is_refused(tmp_path):
    samples = tone(1)
    samples[100] = 500
    soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
    np.testing.assert_array_equal(reading.read(AudioRef(str(tmp_path / "a.wav")))[0], samples)
    write_container(tmp_path / "a.mka", [tone(1) * 32767], "pcm_f32le", RATE)
    with pytest.raises(reading.AudioError, match="from -1 to 1"):
        reading.read(AudioRef(str(tmp_path / "a.mka")))


def test_a_track_that_cannot_seek_is_decoded_once_for_segments_in_a_row(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 240 * 8000))
    ref = AudioRef(str(write_container(tmp_path / "a.mka", [noise], "flac", 8000, restamp=lambda t: t + 9 * (t > 50))))
    began = process_time()
    whole, _ = reading.read(ref)
    once = process_time() - began
    began = process_time()
    for start in np.arange(0.1, 248, 3.1):
        part, _ = reading.read(ref._replace(start=start, duration=4))
        assert np.array_equal(part, whole[round(start * 8000) :][:32_000])
    assert process_time() - began < 15 * once  # from the start each time, it takes 40 times as long


def test_an_open_track_gives_earlier_segments_other_channels_and_a_new_file(tmp_path):
    draw = np.random.default_rng(0)
    path = tmp_path / "a.mka"
    for _ in range(2):
        write_container(path, [draw.normal(0, 0.1, (2, 20 * 8000))], "flac", 8000)
        first, _ = reading.read(AudioRef(str(path), 15, 1))
        wholes = {channel: reading.read(AudioRef(str(path), channel=channel))[0] for channel in (None, 1)}
        assert np.array_equal(first, wholes[None][120_000:128_000])
        for start in draw.integers(0, 100, 60).cumsum() % 190:
            channel = (None, 1)[start % 2]
            tenths = draw.integers(1, 60)
            part, _ = reading.read(AudioRef(str(path), start / 10, tenths / 10, channel))
            assert np.array_equal(part, wholes[channel][800 * start :][: 800 * tenths])
        reading.read(AudioRef(str(path), 0, 1))
        assert reading.measure(AudioRef(str(path), 2, 1)).frames == 160_000
        reading.read(AudioRef(str(path), 0, 1))


def test_tags_that_are_not_utf_8_do_not_matter(tmp_path):
    path = write_container(tmp_path / "old.m4a", [0.3 * np.sin(np.arange(16000) / 10)], "aac")
    expected = reading.load(AudioRef(str(path)))
    assert b"Lavf" in path.read_bytes()  # in the tag that names the encoder
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert np.array_equal(reading.load(AudioRef(str(path))), expected)
