"""What is taken for bare samples on standard input."""

import io

import numpy as np
import pytest
import soundfile

from asr_train.audio.raw import raw_samples
from asr_train.core.errors import UserError
from tests.support.containers import write_container
from tests.support.corpora import speak

VOICE = np.concatenate([np.zeros(8000, np.float32), speak("abcd dcba " * 2)])


def read(data):
    return np.concatenate(list(raw_samples(io.BytesIO(data))))


def as_integers(samples):
    return (samples.clip(-1, 1) * 32767).astype("<i2")


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *[("mp3", "libmp3lame"), ("aac", "aac"), ("ac3", "ac3"), ("mp2", "mp2"), ("ts", "mp2"), ("mpg", "mp2")],
        *[("flv", "aac"), ("mka", "flac"), ("m4a", "aac"), ("wv", "wavpack"), ("opus", "libopus")],
        *[("au", "pcm_s16be"), ("caf", "pcm_s16le"), ("w64", "pcm_s16le"), ("voc", "pcm_s16le")],
    ],
)
def test_a_file_is_refused(tmp_path, suffix, codec):
    options = {"id3v2_version": "0"} if suffix == "mp3" else {}
    path = write_container(tmp_path / f"a.{suffix}", [VOICE], codec, 48000, options=options)
    with pytest.raises(UserError, match="ffmpeg -i"):
        read(path.read_bytes())


def test_samples_of_another_type_are_refused():
    for samples in (VOICE, VOICE.astype(np.float64), as_integers(VOICE).astype(">i2"), (VOICE * 2**31).astype("<i4")):
        with pytest.raises(UserError, match="another type"):
            read(samples.tobytes())


def test_loud_tones_noise_and_a_bang_are_samples():
    noise = np.random.default_rng(0).normal(0, 1, 16000)
    for samples in (3 * VOICE, 0.1 * noise, np.concatenate([noise[:1600], VOICE, noise]), np.full(5000, -1 / 32767)):
        np.testing.assert_array_equal(read(as_integers(samples).tobytes()) * 32768, as_integers(samples))


def test_speech_that_is_clipped_is_samples(real_data):
    for path in sorted(real_data.glob("an4/**/*.flac"))[::20]:
        samples, _ = soundfile.read(path)
        assert len(read(as_integers(20 * samples / np.abs(samples).max()).tobytes())) == len(samples)
