"""Parakeet and Whisper in the runtimes that their users have, and `.nemo` files in both directions."""

import io
import json
import os
import pickle
import random
import subprocess
import sys
import tarfile

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
import yaml

from asr_train import api
from asr_train.audio.reading import load
from asr_train.core.errors import Disagreement
from asr_train.core.utterance import AudioRef
from asr_train.export import parakeet
from asr_train.export.formats import FORMATS, MODELS, ExportOptions, exporter_for, searching_head
from asr_train.export.proof import own_speech
from asr_train.models.store.loading import open_model
from tests.support import tiny_recognisers
from tests.support.corpora import PITCHES, add_clip, read_rows, speak, write_rows
from tests.support.harness import CHECKOUT, PlainRun, command
from tests.support.marks import exhaustive_but

KINDS = ("tdt", "rnnt", "ctc")
QUICK_TO_LEARN = {"subsampling_factor": 4, "subsampling_conv_channels": 8, "num_hidden_layers": 1, "hidden_size": 32}
needs_nemo = pytest.mark.skipif(not os.environ.get("NEMO_PYTHON"), reason="NEMO_PYTHON names no Python with NeMo")


def hiss(text, seed):
    """A band of noise for each letter. Parakeet standardises each mel bin, and so drowns a pure tone."""
    draw, length = np.random.default_rng(seed), 2560
    hertz = np.fft.rfftfreq(length, 1 / 16000)
    bands = [abs(hertz / PITCHES[letter] - 1) < 0.35 for letter in text]
    sounds = [np.fft.irfft(np.fft.rfft(draw.normal(0, 0.2, length)) * band) * np.hanning(length) for band in bands]
    samples = np.pad(np.concatenate(sounds), 800)
    return samples + draw.normal(0, 0.001, len(samples))


def hiss_corpus(folder, count, seed):
    draw, manifest = random.Random(seed), write_rows(folder / "hiss.jsonl", [])
    for number in range(count):
        letters = "".join(draw.sample("abcd", 4))
        cut = draw.randint(1, 3)
        text = f"{letters[:cut]} {letters[cut:]}"
        add_clip(manifest, f"clip{number}", text, hiss(text, 1000 * seed + number))
    return manifest


@pytest.fixture(scope="module")
def hisses(once):
    return once("hisses", lambda folder: hiss_corpus(folder, 8, seed=1))


@pytest.fixture(scope="module")
def tuned(once):
    """A small Parakeet that has learnt the hisses, with a letter more than it came with."""

    def train(kind, folder):
        torch.manual_seed(0)
        if kind == "ctc":
            tiny_recognisers.parakeet_ctc(folder / "start", 80, **QUICK_TO_LEARN)
        else:
            tiny_recognisers.parakeet_transducer(folder / "start", kind, 80, sharpness=1, **QUICK_TO_LEARN)
        data = hiss_corpus(folder, 100, seed=0)
        add_clip(data, "new", "é", hiss("bbb", 0))
        model = ("model=pretrained", f"model.pretrained={folder / 'start'}", "model.dropout=0", "model.new_lr_scale=1")
        plain = ("model.specaugment.time_width=0", "model.specaugment.frequency_masks=0", "objective.anchor_weight=0")
        run = PlainRun(folder / "run", data, "data.step_seconds=8", "data.valid_share=0").with_model(*model, *plain)
        rate = ("optim.lr=7e-3", "schedule=linear", "schedule.warmup_steps=10", "schedule.final_share=0.3")
        length = (f"train.max_steps={600 if kind == 'rnnt' else 200}", "checkpoint.final=last")
        return run.train(*rate, *length).folder / "final"

    return lambda kind: once(f"tuned-parakeet-{kind}", lambda folder: train(kind, folder))


def texts(model, data):
    return [line.partition("\t")[2] for line in command("transcribe", model, data).succeeded().out.splitlines()]


def clips_of(manifest):
    return [load(AudioRef(str(manifest.parent / row["audio"]))) for row in read_rows(manifest)]


CASES = [f"{kind} {name}" for kind in KINDS for name in ("sherpa", "onnx-asr", "sherpa int8", "onnx-asr int8")]


@pytest.mark.slow
@pytest.mark.parametrize("case", exhaustive_but(CASES, "tdt sherpa", "tdt onnx-asr int8", "ctc onnx-asr"))
def test_a_parakeet_with_a_grown_vocabulary_gives_its_transcripts_there(tmp_path, tuned, hisses, case):
    kind, name, *int8 = case.split()
    result = api.export(tuned(kind), tmp_path / "out", name, int8=bool(int8), check_on=hisses)
    assert result.proof.clips >= 4
    assert result.proof.different <= 0.15 * result.proof.characters
    ours, theirs = api.compare([tuned(kind), tmp_path / "out"], on=hisses)["results"]
    assert theirs["cer"] <= ours["cer"] + 10 < 60


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["tdt", "rnnt"])
def test_a_parakeet_takes_its_adapters_and_hotwords_to_sherpa(tmp_path, tuned, hisses, kind):
    """Its adapters learn to swap two letters, and a heavy hotword then changes what it writes."""
    swap = str.maketrans("ac", "ca")
    data = hiss_corpus(tmp_path, 100, seed=2)
    write_rows(data, [row | {"text": row["text"].translate(swap)} for row in read_rows(data)])
    model = ("model=pretrained", f"model.pretrained={tuned(kind)}", "model.lora.rank=8", "model.new_lr_scale=1")
    plain = ("model.specaugment.time_width=0", "model.specaugment.frequency_masks=0", "objective.anchor_weight=0")
    run = PlainRun(tmp_path / "run", data, "data.step_seconds=8", "data.valid_share=0").with_model(*model, *plain)
    run.train("optim.lr=1e-2", "train.max_steps=100", "checkpoint.final=last")
    before = texts(tuned(kind), hisses)
    after = texts(run.folder, hisses)
    assert jiwer.cer(before, after) > 0.2

    (tmp_path / "terms").write_text("dd\n")
    api.adapt(run.folder, tmp_path / "adapted", glossary=tmp_path / "terms")
    api.export(tmp_path / "adapted", tmp_path / "out", "sherpa", check_on=hisses)
    files = [hisses.parent / row["audio"] for row in read_rows(hisses)]

    def theirs(*flags):
        printed = subprocess.check_output([sys.executable, tmp_path / "out/transcribe.py", *flags, *files], text=True)
        return [line.partition("\t")[2] for line in printed.splitlines()]

    assert jiwer.cer(after, theirs("--plain")) < 0.15
    stored = tmp_path / "out/hotwords.txt"
    assert stored.read_text().startswith("dd :")
    usual = theirs()
    stored.write_text("dd :30\n")
    assert " ".join(theirs()).count("dd") > " ".join(usual).count("dd")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_large_graph_lies_beside_its_weights_and_claims_no_comparison(tmp_path, tuned, hisses, monkeypatch):
    monkeypatch.setattr("asr_train.export.tracing._MOST_BYTES_COMPARED", 0)
    monkeypatch.setattr("asr_train.export.tracing._MOST_BYTES_IN_A_FILE", 0)
    result = api.export(tuned("ctc"), tmp_path / "out", "onnx-asr", check_on=hisses)
    assert (tmp_path / "out/model.onnx.data").exists()
    assert result.difference is None
    assert "test signals" not in result.summary
    assert result.proof.same == result.proof.clips >= 4


@pytest.mark.slow
def test_an_export_that_disagrees_ends_with_status_1_and_is_not_kept(tmp_path, tuned, hisses, monkeypatch):
    def in_reverse(tokenizer, classes, blank, path, plain=parakeet.write_symbols):
        plain(tokenizer, torch.cat([classes[:-1].flip(0), classes[-1:]]), blank, path)

    monkeypatch.setattr("asr_train.export.onnx_asr.write_symbols", in_reverse)
    outcome = command("export", tuned("ctc"), tmp_path / "out", "--format=onnx-asr", "--check-on", hisses)
    assert (outcome.status, Disagreement.status) == (1, 1)
    assert "characters differ" in outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", exhaustive_but(["sherpa", "onnx-asr int8", "ct2 int8", "ggml int8"], "onnx-asr int8"))
def test_whisper_gives_its_transcripts_there(tmp_path, case):
    name, *int8 = case.split()
    result = api.export("openai/whisper-tiny", tmp_path / "out", name, int8=bool(int8))
    assert result.proof.clips == 3
    assert result.proof.different <= 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_whisper_in_sherpa_loses_neither_the_end_of_a_window_nor_fast_speech(tmp_path, real_data):
    api.export("openai/whisper-tiny", tmp_path / "out", "sherpa")
    whisper = api.load("openai/whisper-tiny")

    def both(samples, language):
        soundfile.write(tmp_path / "clip.wav", samples, 16000, "FLOAT")
        program = [sys.executable, tmp_path / "out/transcribe.py", "--plain", f"--language={language}"]
        printed = subprocess.check_output([*program, tmp_path / "clip.wav"], encoding="utf-8")
        return whisper.transcribe(samples, language=language), printed.partition("\t")[2].strip()

    speech = np.concatenate(own_speech())
    ours, theirs = both(np.pad(speech, (479_900 - len(speech), 0)), "en")
    assert ours.endswith("in the city.")
    assert theirs.endswith("in the city.")

    persian = load(AudioRef(str(min((real_data / "commonvoice/fa/clips").glob("*.mp3")))))
    start, end = np.flatnonzero(abs(persian) > 0.2 * abs(persian).max())[[0, -1]]
    ours, theirs = both(persian[start:end], "fa")
    assert len(transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny").tokenize(ours)) > (end - start) / 2500
    assert theirs == ours


@pytest.mark.skipif(not os.environ.get("TRANSFORMERS_JS"), reason="TRANSFORMERS_JS names no folder with that package")
@pytest.mark.slow
@pytest.mark.exhaustive
def test_whisper_gives_its_transcripts_in_transformers_js(tmp_path):
    api.export("openai/whisper-tiny", tmp_path / "out", "onnx-asr")
    clip = own_speech()[0]
    clip.tofile(tmp_path / "clip")
    program = ["node", CHECKOUT / "benchmarks/peers/transformers_js.mjs", os.environ["TRANSFORMERS_JS"]]
    printed = subprocess.check_output([*program, tmp_path / "out", "fp32", tmp_path / "clip"], text=True)
    assert printed.partition("\t")[2].strip() == api.load("openai/whisper-tiny").transcribe(clip)


@pytest.mark.slow
def test_the_table_of_formats_names_the_models_that_each_takes(hub, recogniser, tuned, streaming):
    examples = [
        streaming.folder / "final",
        hub / "wav2vec2",
        "openai/whisper-tiny",
        tuned("tdt"),
        recogniser("nemotron_asr_streaming"),
        recogniser("lasr_ctc"),
    ]
    for kind, name in zip(MODELS, examples, strict=True):
        model, _ = open_model(str(name))
        for format, entry in FORMATS.items():
            obstacle = exporter_for(format, ExportOptions()).obstacle(model, searching_head(model, "greedy"))
            assert (obstacle is None) == (kind in entry.takes), (kind, format, obstacle)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("whisper", "model.lora.rank=2"), ("whisper", ""), ("wav2vec2", "model.lora.rank=2"), ("parakeet_ctc", "")],
)
def test_final_is_a_folder_of_transformers_with_the_weights_of_an_export(
    tmp_path, new_run, general_run, name, settings
):
    make = general_run if name.startswith("parakeet") else new_run
    final = make(tmp_path / "run", name, *settings.split()).train("train.max_steps=2").folder / "final"
    api.export(final, tmp_path / "hf", "hf")
    found, expected = (transformers.pipeline("automatic-speech-recognition", each) for each in (final, tmp_path / "hf"))
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    assert found(speak("ab c")) == expected(speak("ab c"))
    assert (final / "asr_train.safetensors").exists() == bool(settings)
    assert str(tmp_path.parent) not in "".join(file.read_text() for file in final.rglob("*.json"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", exhaustive_but(KINDS, "tdt"))
def test_a_nemo_file_is_the_model_for_every_command(tmp_path, tuned, train_set, hisses, kind):
    api.export(tuned(kind), tmp_path / "out", "nemo")
    file = tmp_path / "out/model.nemo"
    assert texts(file, hisses) == texts(tuned(kind), hisses)
    model = ("model=pretrained", f"model.pretrained={file}", "model.lora.rank=2", "decoding.speech_detector=false")
    run = PlainRun(tmp_path / "run", train_set, "optim.lr=1e-9").with_model(*model).train("train.max_steps=1")
    assert texts(run.folder, hisses) == texts(tuned(kind), hisses)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.slow
def test_a_nemo_file_runs_nothing_and_reaches_nothing_outside(tmp_path, tuned, hisses):
    api.export(tuned("ctc"), tmp_path / "out", "nemo")
    with tarfile.open(tmp_path / "out/model.nemo") as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    config = yaml.safe_load(members["./model_config.yaml"])

    def refused(changes, *words):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.nemo"
        with tarfile.open(path, "w:gz") as archive:
            for name, content in (members | changes).items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        command("transcribe", path, hisses).refused(path, *words)

    def with_config(section, **values):
        return {"./model_config.yaml": yaml.safe_dump(config | {section: config[section] | values}).encode()}

    refused({"./model_weights.ckpt": pickle.dumps(Trap(tmp_path / "ran"))}, "could run code")
    refused({"../ran": b"x"}, "outside the archive")
    refused(with_config("tokenizer", model_path=str(hisses)), "outside the archive")
    refused(with_config("encoder", att_context_size=[70, 13]), "encoder.att_context_size")
    refused({"./model_config.yaml": f"!!python/object/apply:open [{tmp_path}/ran, w]".encode()}, "damaged")
    assert not (tmp_path / "ran").exists()


@needs_nemo
@pytest.mark.slow
@pytest.mark.exhaustive
def test_nemo_restores_our_files_and_we_give_its_transcripts_of_its_own(tmp_path, tuned, hisses):
    for kind in KINDS:
        api.export(tuned(kind), tmp_path / kind, "nemo")
    files = [str(hisses.parent / row["audio"]) for row in read_rows(hisses)]
    program = [os.environ["NEMO_PYTHON"], CHECKOUT / "tests/support/in_nemo.py", tmp_path, *files]
    subprocess.run(program, check=True)
    theirs = json.loads((tmp_path / "transcripts.json").read_text())
    for kind in KINDS:
        assert theirs[f"{kind}/model.nemo"] == texts(tuned(kind), hisses)
    for kind in (*KINDS, "hybrid"):
        found = api.load(tmp_path / f"{kind}.nemo", speech_detector=False).transcribe(clips_of(hisses))
        assert any(found)
        assert found == theirs[f"{kind}.nemo"], kind
