"""Reading and augmenting audio."""

import av
import numpy as np
import pytest
import soundfile
import torch
import torchaudio.functional

from asr_train.audio import reading
from asr_train.audio.augment import AugmentConfig, Augmenter, add_noise, reverberate
from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef
from tests.support.corpora import speak
from tests.support.listing import read


def sweep(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 150 * time) * time)).astype(np.float32)


def encode(path, samples, rate, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3", "m4a", "webm"])
def test_a_segment_of_a_48_khz_file(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    if codec := {"m4a": "aac", "webm": "libopus"}.get(suffix):
        encode(path, sweep(5, 48000), 48000, codec)
    else:
        soundfile.write(path, sweep(5, 48000), 48000)
    for start in (1.0, 3.0):
        segment = reading.load(AudioRef(str(path), start, 1.5))
        assert len(segment) == 24_000
        assert np.corrcoef(segment, sweep(5, 16000)[int(start * 16000) :][:24_000])[0, 1] > 0.99


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", "GSM610"),
        ("a.wav", "G721_32"),
        ("a.amr", "amr"),
        ("a.wv", "wavpack"),
        ("a.avi", "pcm_mulaw"),
    ],
)
def test_a_segment_in_a_codec_that_cannot_seek_is_that_part_of_the_whole(tmp_path, name, codec):
    if codec.isupper():
        soundfile.write(tmp_path / name, sweep(5, 8000), 8000, codec)
    elif codec == "amr":  # PyAV has no encoder, but any 31 bytes are a frame of 20 ms
        frames = (b"\x3c" + np.random.default_rng(number).bytes(31) for number in range(250))
        (tmp_path / name).write_bytes(b"#!AMR\n" + b"".join(frames))
    else:
        encode(tmp_path / name, sweep(5, 8000), 8000, codec)
    (found,) = read(tmp_path)
    whole, _ = reading.read(found.audio)
    assert len(whole) == reading.measure(found.audio).frames == pytest.approx(40_000, abs=800)
    np.testing.assert_array_equal(reading.read(found.audio._replace(start=3, duration=1))[0], whole[24_000:32_000])


def test_a_codec_that_nothing_here_decodes_is_named(tmp_path):
    fields = (
        "channel_count -i 1\nsample_rate -i 8000\nsample_n_bytes -i 1\nsample_coding -s27 ulaw,embedded-shorten-v2.00"
    )
    (tmp_path / "a.sph").write_bytes(
        f"NIST_1A\n   1024\n{fields}\nend_head\n".ljust(1024).encode() + b"ajkg" + bytes(4000)
    )
    with pytest.raises(reading.AudioError, match="sph2pipe"):
        reading.measure(AudioRef(str(tmp_path / "a.sph")))


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 10**6])
def test_a_wav_header_with_a_false_length(tmp_path, size):
    path = tmp_path / "a.wav"
    soundfile.write(path, sweep(1, 16000), 16000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + size.to_bytes(4, "little") + content[44:])
    assert reading.measure(AudioRef(str(path))).frames == len(reading.load(AudioRef(str(path)))) == 16000


def test_mp3_lengths_are_decoded_not_believed(tmp_path):
    cut, bare = tmp_path / "cut.mp3", tmp_path / "bare.mp3"
    soundfile.write(cut, sweep(4, 16000), 16000)
    noise = np.random.default_rng(0).normal(0, 0.2, 16000).astype(np.float32)
    soundfile.write(bare, np.concatenate([noise, np.zeros(48000, np.float32)]), 16000, bitrate_mode="VARIABLE")
    content = bare.read_bytes()
    bare.write_bytes(content[content.index(content[:2], 200) :])  # without the first frame, which states the length
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    for path, low, high in ((cut, 1, 3), (bare, 3.9, 4.2)):
        frames = reading.measure(AudioRef(str(path))).frames
        assert low < frames / 16000 < high
        assert len(reading.load(AudioRef(str(path)))) == frames


def test_channels_are_mixed_or_chosen(tmp_path):
    path, voice = str(tmp_path / "a.wav"), speak("ab")
    soundfile.write(path, np.stack([0 * voice, voice], 1), 16000, "FLOAT")
    for channel, gain in ((None, 0.5), (0, 0), (1, 1)):
        np.testing.assert_array_equal(reading.load(AudioRef(path, channel=channel)), gain * voice)
    with pytest.raises(reading.AudioError, match="no channel 2"):
        reading.load(AudioRef(path, channel=2))


def test_a_playlist_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "a.wav", speak("ab"), 16000)
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(reading.AudioError, match="not audio in a known format"):
        reading.load(AudioRef(str(tmp_path / "list.m4a")))


def test_speed_perturbation_agrees_with_torchaudio(tmp_path):
    soundfile.write(tmp_path / "a.wav", sweep(1.1, 16000), 16000)
    theirs, _ = torchaudio.functional.speed(torch.from_numpy(sweep(1.1, 16000)), 16000, 1.1)
    np.testing.assert_allclose(reading.load(AudioRef(str(tmp_path / "a.wav")), 1.1)[99:-99], theirs[99:-99], atol=5e-3)


def test_noise_is_added_as_torchaudio_adds_it():
    voice, noise = speak("abc"), sweep(0.2, 16000)
    inputs = torch.from_numpy(voice), torch.from_numpy(np.resize(noise, len(voice))), torch.tensor(7.0)
    np.testing.assert_allclose(add_noise(voice, noise, 7), torchaudio.functional.add_noise(*inputs), atol=1e-5)


def test_reverberation_keeps_timing_and_loudness():
    voice, response = speak("abc"), np.array([0, 0, 0.1, 0.9, 0, 0.4, -0.2], np.float32)
    wet = np.convolve(voice, response)[3 : 3 + len(voice)]
    np.testing.assert_allclose(
        reverberate(voice, response), wet * np.linalg.norm(voice) / np.linalg.norm(wet), atol=1e-5
    )


def test_augmentation_is_keyed_and_happens_as_often_as_asked(real_data):
    voice = speak("abcd")
    for settings, share in (
        ({"noise_dir": real_data / "noise"}, 0.5),
        ({"reverb_dir": real_data / "rir"}, 0.3),
        ({"gain_db": 3}, 1),
    ):
        augment = Augmenter(AugmentConfig(**settings))
        outputs = [augment(voice, seed) for seed in range(200)]
        assert np.mean([not np.array_equal(each, voice) for each in outputs]) == pytest.approx(share, abs=0.1)
        assert all(np.array_equal(augment(voice, seed), outputs[seed]) for seed in range(20))
        assert {(each.shape, each.dtype.name) for each in outputs} == {(voice.shape, "float32")}


def test_an_empty_noise_folder_is_refused(tmp_path):
    with pytest.raises(UserError, match="noise_dir"):
        Augmenter(AugmentConfig(noise_dir=str(tmp_path)))


def test_flac_with_a_trailing_tag_gives_its_samples(tmp_path):
    path = tmp_path / "a.flac"
    integers = np.random.default_rng(0).integers(-32768, 32768, 20_000).astype(np.int16)
    soundfile.write(path, integers, 16000)
    path.write_bytes(path.read_bytes() + b"TAG" + bytes(125))
    samples, _ = reading.read(AudioRef(str(path)))
    np.testing.assert_array_equal(samples, integers / 32768)
