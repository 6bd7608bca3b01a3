"""Real manifests and audio files, against the libraries that wrote them."""

import csv
import json
import wave

import av
import lhotse
import numpy as np
import pytest
import soundfile

from asr_train.audio import reading
from asr_train.core.utterance import AudioRef
from tests.support.corpora import read_rows
from tests.support.harness import command
from tests.support.listing import listed, read


def decode_with_ffmpeg(path, opus_rate=None):
    """Opus has no rate of its own: FFmpeg gives 48 kHz, and libsndfile that of the original recording."""
    with av.open(str(path)) as container:
        rate = opus_rate if path.suffix == ".opus" else container.streams.audio[0].rate
        convert = av.AudioResampler(format="fltp", rate=rate)
        frames = [each.to_ndarray() for frame in (*container.decode(audio=0), None) for each in convert.resample(frame)]
        return np.concatenate(frames, axis=1).mean(0), rate


def wav_seconds(path):
    with wave.open(str(path)) as file:
        return file.getnframes() / file.getframerate()


def assert_listed(path, expected, *options, tolerance=1e-4):
    """`expected` holds (text, seconds) in order."""
    rows = listed(path, *options)
    assert [row["text"] for row in rows] == [text for text, _ in expected]
    assert [row["duration"] for row in rows] == pytest.approx([seconds for _, seconds in expected], abs=tolerance)
    return rows


def assert_equal_to_lhotse(path, cuts):
    pieces = list(cuts.trim_to_supervisions(keep_overlapping=False))
    assert_listed(path, [(cut.supervisions[0].text, cut.duration) for cut in pieces])
    for ours, cut in zip(read(path), pieces, strict=True):
        assert (ours.id, ours.speaker) == (cut.supervisions[0].id, cut.supervisions[0].speaker)
        np.testing.assert_array_equal(reading.load(ours.audio), cut.load_audio()[0])


def test_lhotse_and_kaldi(real_data, monkeypatch):
    written, fixtures = real_data / "manifests/lhotse-written", real_data / "manifests/lhotse/test/fixtures"
    monkeypatch.chdir(real_data)
    cuts = lhotse.load_manifest(written / "librispeech_cuts.jsonl.gz")
    assert_equal_to_lhotse(written / "librispeech_cuts.jsonl.gz", cuts)
    by_id = sorted(cuts, key=lambda cut: cut.supervisions[0].id.split("-"))
    assert_listed(real_data / "librispeech", [(cut.supervisions[0].text, cut.duration) for cut in by_id])
    recordings, supervisions, _ = lhotse.load_kaldi_data_dir(written / "kaldi_ami", 16000)
    assert_equal_to_lhotse(written / "kaldi_ami", lhotse.CutSet.from_manifests(recordings, supervisions))
    monkeypatch.chdir(fixtures.parents[1])
    assert_equal_to_lhotse(fixtures / "ami/cuts.json", lhotse.load_manifest(fixtures / "ami/cuts.json").drop_features())
    assert_listed(fixtures / "libri/cuts_no_feats.json", [(None, 10)])


def test_nemo(real_data):
    root = real_data / "manifests/nemo"
    data = root / "tests/data/asr/an4_train.json"
    assert_listed(data, [(row["text"], wav_seconds(root / row["audio_filepath"])) for row in read_rows(data)])
    assert {each["reason"] for each in json.loads(command("check", data, "--json").out)["problems"]} >= {
        "false duration"
    }


@pytest.mark.parametrize("name", ["data.list", "data.shards.list", "shards/shards_000000000.tar", "."])
def test_wenet(real_data, name):
    root = real_data / "manifests/wenet"
    rows = read_rows(root / "test/resources/dataset/data.list")
    found = assert_listed(
        root / "test/resources/dataset" / name, [(row["txt"], wav_seconds(root / row["wav"])) for row in rows]
    )
    assert [row["id"] for row in found] == [row["key"] for row in rows]


def test_speechbrain(real_data):
    samples = real_data / "manifests/speechbrain/tests/samples"
    rows = csv.DictReader((samples / "annotation/ASR_train.csv").read_text().splitlines())
    expected = [(row["wrd"], (int(row["stop"]) - int(row["start"])) / 16000) for row in rows]
    assert_listed(samples / "annotation/ASR_train.csv", expected)
    data = samples / "annotation/ASR_train.json"
    entries = json.loads(data.read_text()).values()
    expected = [(each["wrd"], wav_seconds(each["wav"].format(data_root=samples / "ASR"))) for each in entries]
    assert_listed(data, expected, "--audio-root", samples / "ASR")
    command("list", data).refused("{data_root}", "--audio-root")


@pytest.mark.parametrize(
    "name",
    [
        "de/validated",
        "fa/validated",
        "fa/other",
        *(f"zh-CN/{split}" for split in ("train", "dev", "test", "validated")),
    ],
)
@pytest.mark.slow
def test_common_voice(real_data, name):
    data = real_data / "commonvoice" / f"{name}.tsv"
    expected = []
    for row in csv.DictReader(data.read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE):
        samples, rate = decode_with_ffmpeg(data.parent / "clips" / row["path"])
        sentence = row["sentence"].strip()
        if '""' in sentence:  # a few were quoted before they came into the corpus
            ((sentence,),) = csv.reader([sentence])
        expected.append((sentence, len(samples) / rate))
    assert_listed(data, expected, tolerance=0.03)  # decoders differ by a frame of the encoder's padding


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("funasr/data/list/train.jsonl", "is a URL"),
        ("funasr/data/list/train_wav.scp", "is a URL"),
        ("funasr/examples/industrial_data_pretraining/fun_asr_nano/data/train_example.jsonl", "is a URL"),
        ("lhotse/test/fixtures/mini_librispeech", "--allow-commands"),
        ("lhotse/test/fixtures/mini_librispeech/lhotse/recordings.jsonl.gz", "--allow-commands"),
        ("lhotse/test/fixtures/ami/ES2011a_sups.jsonl.gz", "must be beside them"),
        ("../commonvoice/zh-CN", "dev, test, train, validated"),
    ],
)
def test_manifests_without_audio_name_the_cause(real_data, name, message):
    command("check", real_data / "manifests" / name).refused(message)


def test_every_audio_format(real_data):
    paths = [path for path in (real_data / "formats").glob("*/*") if path.suffix]
    assert len(paths) == 25
    for path in paths:
        (ours, rate), recording = reading.read(AudioRef(str(path))), reading.measure(AudioRef(str(path)))
        assert (recording.frames, recording.rate) == (len(ours), rate), path
        if path.read_bytes().startswith(b"RIFX"):  # FFmpeg cannot read big-endian WAV
            theirs, their_rate = np.frombuffer(path.read_bytes().partition(b"data")[2][4:], ">i4") / 2**31, 44100
        else:
            theirs, their_rate = decode_with_ffmpeg(path, rate)
        if np.abs(theirs).max() > 8:  # floats that hold 16-bit values
            theirs = theirs / 32768
        assert len(ours) / rate == pytest.approx(len(theirs) / their_rate, abs=0.03), path
        if path.suffix.lower() in (".wav", ".sph"):
            np.testing.assert_allclose(ours, theirs, atol=1e-6, err_msg=str(path))
        else:
            # Decoders treat a lossy file's first and last samples differently, so loudness is compared.
            assert np.square(ours).mean() == pytest.approx(np.square(theirs).mean(), rel=0.05), path


def test_one_sentence_sounds_alike_in_four_encodings(real_data):
    original, _ = soundfile.read(next(real_data.glob("librispeech/**/1867-154075-0014.flac")))
    paths = list(real_data.glob("formats/speech/1867*"))
    assert len(paths) == 4
    for path in paths:
        assert np.corrcoef(reading.load(AudioRef(str(path)))[: len(original)], original)[0, 1] > 0.9, path
