"""An export gives the model's transcripts with all that the model stores, or it is refused."""

import json
import shutil
import sys

import numpy as np
import pytest
import soundfile

from tests.support.corpora import read_rows, speak
from tests.support.harness import command, finish, program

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
WORD_TIMES = """
import sys
from faster_whisper import WhisperModel
options = {"language": "en", "word_timestamps": True, "beam_size": 1, "temperature": 0, "max_new_tokens": 8}
segments, _ = WhisperModel(sys.argv[1]).transcribe(sys.argv[2], **options)
print(len(next(segments).words))
"""
REPEATS = 16
SPEECH = "librispeech-3h/audio/1970/1970-28415-0000.ogg"


def run_example(folder, *arguments):
    absent = OURS_ALONE
    if not list(folder.glob("*.safetensors")):
        absent += " torch transformers regex"
    example = (sys.executable, "-I", "-c", WITHOUT_PACKAGES, absent, folder / "transcribe.py")
    return finish(program(*example, *arguments)).succeeded()


def texts(outcome):
    return [line.partition("\t")[2] for line in outcome.succeeded().out.splitlines()]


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
def default_model(once, new_run):
    """The default kind of model, too briefly trained for its two heads or its searches to agree."""

    def train(folder):
        run = new_run(folder, "transducer", "model.width=32", "model.streaming=false")
        return run.train("train.max_steps=60", "optim.lr=0.01", "decoding.method=transducer_beam")

    return once("default_model", train).folder / "final"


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
def test_the_onnx_example_takes_long_audio_in_flat_memory(tmp_path, default_onnx):
    phrase = np.concatenate([speak("abc dab " * 8), np.zeros(8000)])
    peaks = []
    for minutes in (2, 6):
        soundfile.write(tmp_path / "long.wav", np.resize(phrase, minutes * 60 * 16000), 16000)
        outcome = run_example(default_onnx, tmp_path / "long.wav")
        peaks.append(int(outcome.err.split()[-1]) / 1000)
    assert peaks[1] < min(1.2 * peaks[0], 1000)
    assert len(texts(outcome)[0]) > 100


def test_what_a_format_would_lose_is_refused(tmp_path, trained, hybrid, valid_set):
    command("ngram", valid_set, tmp_path / "lm.arpa").succeeded()
    out = tmp_path / "exports/out"
    with_lm = with_decoding(trained.folder / "final", tmp_path / "lm", method="ctc_beam", lm=f"{tmp_path}/lm.arpa")
    command("export", with_lm, out, "--format", "onnx").refused("a language model", "--lm none")
    rescoring = with_decoding(hybrid.folder / "final", tmp_path / "rescoring", method="rescoring")
    command("export", rescoring, out, "--format", "onnx").refused("rescoring", "--method ctc_beam")
    assert not out.parent.exists()


@pytest.mark.exhaustive
def test_an_ngram_that_is_left_out_leaves_the_beam(tmp_path, trained, valid_set):
    with_lm = with_decoding(trained.folder / "final", tmp_path / "lm", method="ctc_beam", lm=f"{tmp_path}/gone.arpa")
    files = files_of(valid_set)
    out = export(with_lm, tmp_path / "out", "onnx", "--lm", "none")
    assert texts(run_example(out, *files)) == texts(command("transcribe", with_lm, *files, "--lm", "none"))


@pytest.fixture(scope="module")
def sounds(tmp_path_factory, real_data):
    """Speech whose channels are in opposite phase; a word said again and again; and then silence and noise."""
    folder = tmp_path_factory.mktemp("sounds")
    speech, rate = soundfile.read(real_data / SPEECH, frames=44_000)
    soundfile.write(folder / "speech.wav", np.stack([speech, -speech], 1), rate)
    word, word_rate = soundfile.read(real_data / "fsdd/recordings/1_theo_0.wav")
    soundfile.write(folder / "repeated.wav", np.tile(np.pad(word, (0, 1500)), REPEATS), word_rate)
    soundfile.write(folder / "silence.wav", np.zeros(3 * rate), rate)
    made = [folder / f"{name}.wav" for name in ("speech", "repeated", "silence")]
    return made + sorted((real_data / "noise").glob("*.flac"))


@pytest.mark.parametrize("name", ["hf", "ggml", pytest.param("ct2", marks=pytest.mark.exhaustive)])
def test_whispers_examples_write_nothing_for_silence_and_noise_and_do_not_loop(tmp_path, sounds, name):
    spoken, repeated, *others = texts(run_example(export("openai/whisper-tiny", tmp_path / "out", name), *sounds))
    faults = {"invents": any(others), "loops": len(repeated.split()) > 3 * REPEATS}
    assert not any(faults.values()), faults
    assert len(repeated.split()) > REPEATS / 2
    assert spoken.rstrip(".") == "They untied it and led it away"


def test_faster_whisper_times_the_words_of_a_distilled_model(tmp_path, sounds):
    import transformers

    student = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", decoder_layers=3)
    assert max(layer for layer, _ in student.generation_config.alignment_heads) == 3
    student.save_pretrained(tmp_path / "student")
    transformers.AutoProcessor.from_pretrained("openai/whisper-tiny").save_pretrained(tmp_path / "student")
    out = export(tmp_path / "student", tmp_path / "out", "ct2")
    heads = json.loads((out / "config.json").read_text())["alignment_heads"]
    assert max(layer for layer, _ in heads) == 2
    assert int(finish(program(sys.executable, "-c", WORD_TIMES, out, sounds[0])).succeeded().out)
