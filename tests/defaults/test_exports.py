"""An export gives the model's transcripts with all that the model stores, or it is refused."""

import json
import shutil
import sys

import numpy as np
import pytest
import soundfile

from tests.support.corpora import read_rows, speak
from tests.support.harness import Run, command, finish, program

pytestmark = pytest.mark.slow

# Runs a program as if the listed packages were not installed, and ends by printing its peak memory in kB.
WITHOUT_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr)
"""
OURS_ALONE = "asr_train anyascii silero_vad icu4py fontTools hydra rapidfuzz"
SPEECH = "librispeech-3h/audio/1970/1970-28415-0000.ogg"


def run_example(folder, *arguments):
    absent = OURS_ALONE
    if not list(folder.glob("*.safetensors")):
        absent += " torch transformers regex"
    example = (sys.executable, "-I", "-c", WITHOUT_PACKAGES, absent, folder / "transcribe.py")
    return finish(program(*example, *arguments)).succeeded()


def texts(outcome):
    return [line.partition("\t")[2] for line in outcome.succeeded().out.splitlines()]


def own_texts(model, files, *options):
    """One clip at a time, since the clips of a corpus may tell each other's language."""
    return [texts(command("transcribe", model, file, *options))[0] for file in files]


def files_of(data):
    return [data.parent / row["audio"] for row in read_rows(data)]


def with_decoding(model, copy, **settings):
    shutil.copytree(model, copy)
    metadata = json.loads((copy / "model.json").read_text())
    metadata["decoding"] |= settings
    (copy / "model.json").write_text(json.dumps(metadata))
    return copy


def export(model, out, name, *options):
    command("export", model, out, "--format", name, *options).succeeded()
    return out


@pytest.fixture(scope="module")
def default_model(once, train_set):
    """The default model, too briefly trained for its two heads or its searches to agree."""
    run = once("default_model", lambda folder: Run(folder, train_set).train("train.max_steps=60", "optim.lr=0.01"))
    return run.folder / "final"


@pytest.fixture(scope="module")
def default_onnx(once, default_model):
    def write(folder):
        model = with_decoding(default_model, folder / "model", hotwords=["dab"], hotword_weight=2.0)
        return export(model, folder / "onnx", "onnx")

    return once("default_onnx", write)


def test_onnx_has_the_default_models_transducer_beam_and_hotwords(default_onnx, valid_set):
    model = default_onnx.parent / "model"
    files = files_of(valid_set)
    expected = texts(command("transcribe", model, *files))
    for other in (("--hotwords", "none"), ("--method", "ctc_beam"), ("--method", "greedy", "--hotwords", "none")):
        assert texts(command("transcribe", model, *files, *other)) != expected
    assert texts(run_example(default_onnx, *files)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_onnx_example_takes_long_audio_in_flat_memory(tmp_path, trained):
    out = export(trained.folder, tmp_path / "out", "onnx")
    phrase = np.concatenate([speak("abc dab " * 8), np.zeros(8000)])
    peaks = []
    for minutes in (3, 10):
        soundfile.write(tmp_path / "long.wav", np.resize(phrase, minutes * 60 * 16000), 16000)
        outcome = run_example(out, tmp_path / "long.wav")
        peaks.append(int(outcome.err.split()[-1]) / 1000)
    assert peaks[1] < min(1.2 * peaks[0], 1000)
    assert texts(outcome) == texts(command("transcribe", trained.folder, tmp_path / "long.wav"))


def test_what_a_format_would_lose_is_refused_until_it_is_left_out_on_purpose(tmp_path, trained, hybrid, valid_set):
    command("ngram", valid_set, tmp_path / "lm.arpa").succeeded()
    out = tmp_path / "exports/out"
    with_lm = with_decoding(trained.folder / "final", tmp_path / "lm", method="ctc_beam", lm=f"{tmp_path}/lm.arpa")
    command("export", with_lm, out, "--format", "onnx").refused("a language model", "--lm none")
    rescoring = with_decoding(hybrid.folder / "final", tmp_path / "rescoring", method="rescoring")
    command("export", rescoring, out, "--format", "onnx").refused("rescoring", "--method ctc_beam")
    assert not out.parent.exists()
    files = files_of(valid_set)
    export(with_lm, out, "onnx", "--lm", "none")
    assert texts(run_example(out, *files)) == texts(command("transcribe", with_lm, *files, "--lm", "none"))


@pytest.fixture(scope="module")
def sounds(tmp_path_factory, real_data):
    """Speech; a word said again and again; and then silence and noise."""
    folder = tmp_path_factory.mktemp("sounds")
    speech, rate = soundfile.read(real_data / SPEECH, frames=44_000)
    soundfile.write(folder / "speech.wav", np.stack([speech, -speech], 1), rate)
    soundfile.write(folder / "silence.wav", np.zeros(3 * rate), rate)
    return [folder / "speech.wav", folder / "silence.wav", *sorted((real_data / "noise").glob("*.flac"))]


@pytest.mark.parametrize("name", ["hf", "ggml", "ct2"])
def test_whispers_examples_write_nothing_for_silence_and_noise(tmp_path, sounds, name):
    spoken, *others = texts(run_example(export("openai/whisper-tiny", tmp_path / "out", name), *sounds))
    assert not any(others)
    assert spoken.rstrip(".") == "They untied it and led it away"
