"""Exports, loaded by the libraries that they are for."""

import re
import sys

import peft
import pytest
import soundfile
import torch
import transformers

from asr_train import api
from asr_train.core.errors import UserError
from asr_train.export.base import Exporter, Written, require_close
from asr_train.export.formats import FORMATS, Format
from tests.support.corpora import read_rows
from tests.support.harness import command, tensors


def transcripts(model, data, *options):
    return dict(line.split("\t") for line in command("transcribe", model, data, *options).succeeded().out.splitlines())


def stock_inputs(folder, data):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    clips = {row["id"]: soundfile.read(data.parent / row["audio"])[0] for row in read_rows(data)}
    return processor, {key: processor(clip, sampling_rate=16000, return_tensors="pt") for key, clip in clips.items()}


@pytest.mark.parametrize("adapter", [False, True])
def test_whisper_with_lora_transcribes_alike_in_stock_transformers(tmp_path, new_run, hub, valid_set, adapter):
    run = new_run(tmp_path / "run", "whisper", "model.lora.rank=2", "model.language=de", "optim.lr=0.1")
    run.settings += ["model.window=real"]  # with which this random model writes no loop for our guard to cut
    command(
        "export", run.train("train.max_steps=3").folder, tmp_path / "out", "--format", "hf", *["--adapter"] * adapter
    ).succeeded()
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(hub / "whisper" if adapter else tmp_path / "out")
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "out") if adapter else stock
    assert adapter == any("lora" in name for name in tensors(tmp_path / "out"))
    processor, inputs = stock_inputs(tmp_path / "out", valid_set)
    for language in ("de", "zh"):
        stated = {} if language == "de" and not adapter else {"language": language}  # the export remembers its own
        written = {key: stock.generate(**each, **stated)[0] for key, each in inputs.items()}
        heard = {
            key: " ".join(processor.decode(tokens, skip_special_tokens=True).split()) for key, tokens in written.items()
        }
        assert heard == transcripts(run.folder, valid_set, "--language", language)
    assert heard != transcripts(hub / "whisper", valid_set, "--language", "zh")


@pytest.mark.parametrize("settings", ["model.new_head=true", "tokenizer=bpe", "model.new_head=false model.lora.rank=2"])
def test_wav2vec2_transcribes_alike_in_stock_transformers(tmp_path, new_run, valid_set, settings):
    run = new_run(
        tmp_path / "run",
        "wav2vec2",
        *settings.split(),
    ).train("train.max_steps=2")
    command("export", run.folder, tmp_path / "out", "--format", "hf").succeeded()
    stock, (processor, inputs) = (
        transformers.AutoModelForCTC.from_pretrained(tmp_path / "out"),
        stock_inputs(tmp_path / "out", valid_set),
    )
    spelt = {key: processor.decode(stock(**each).logits[0].argmax(-1)) for key, each in inputs.items()}
    # A random head also writes classes that stand for no character.
    heard = {key: " ".join(re.sub(r"<unused\d>", "", text).split()) for key, text in spelt.items()}
    assert heard == transcripts(run.folder, valid_set)
    assert any(heard.values())
    adapter = command("export", run.folder, tmp_path / "adapter", "--format", "hf", "--adapter")
    assert adapter.status == (0 if "lora" in settings else 2), adapter.err
    assert (tmp_path / "adapter").exists() == ("lora" in settings)


@pytest.mark.slow
def test_wav2vec2_exports_to_onnx(tmp_path, hub):
    assert api.export(hub / "wav2vec2", tmp_path / "out", format="onnx").difference < 1e-3


class WeightsExporter(Exporter):
    library = "numpy"
    runtime_module = "not_installed"

    def obstacle(self, model, head):
        return None if head == "ctc" else "it takes CTC models"

    def write(self, request, folder):
        (folder / "weights.txt").write_text("\n".join(request.model.weights()))
        return Written(0.0)


def test_a_new_format_is_an_exporter_and_a_line_in_the_table(tmp_path, trained, hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "asr_train.export.weights", sys.modules[__name__])
    monkeypatch.setitem(FORMATS, "weights", Format("any editor", "weights:WeightsExporter", takes=("conformer",)))
    monkeypatch.setattr("asr_train.tools.models.copy_example", lambda name, folder: None)
    command("export", trained.folder, tmp_path / "out", "--format", "weights").succeeded()
    assert set((tmp_path / "out/weights.txt").read_text().split()) == set(trained.final())
    assert "library_name: numpy" in (tmp_path / "out/README.md").read_text()
    command("export", hub / "whisper", tmp_path / "no", "--format", "weights").refused("CTC models. Use --format hf")
    command("export", hub / "wav2vec2", tmp_path / "no", "--format", "hf", "--adapter").refused("model.lora.rank")


def test_exports_that_cannot_be_right_are_refused(tmp_path, trained, hub):
    command("export", trained.folder, tmp_path / "out", "--format", "hf").refused("--format onnx")
    command("export", hub / "whisper", tmp_path / "out", "--format", "onnx").refused("--format hf")
    assert not any(tmp_path.iterdir())
    for other in (torch.full((2,), 0.1), torch.full((2,), torch.nan), torch.zeros(3)):
        with pytest.raises(UserError, match="not kept"):
            require_close(torch.zeros(2), other)


def test_whispers_runtimes_refuse_other_models(tmp_path, hub):
    command("export", hub / "wav2vec2", tmp_path / "out", "--format", "ct2").refused("it takes Whisper", "--format hf")
    command("export", hub / "whisper", tmp_path / "out", "--format", "ggml").refused("OpenAI's vocabularies")
