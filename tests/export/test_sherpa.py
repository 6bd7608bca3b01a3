"""Exports for sherpa-onnx, run in sherpa-onnx."""

import json
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.defaults.test_exports import with_decoding
from tests.export.test_export import transcripts
from tests.support.corpora import read_rows
from tests.support.harness import PlainRun, command, finish, program

pytest.importorskip("sherpa_onnx")
onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.slow


def in_sherpa(folder, data, *options):
    files = [data.parent / row["audio"] for row in read_rows(data)]
    printed = finish(program(sys.executable, "-I", folder / "transcribe.py", *options, *files)).succeeded().out
    return dict(line.split("\t") for line in printed.splitlines())


def exported(model, out, *options):
    return command("export", model, out, "--format", "sherpa", *options).succeeded()


@pytest.mark.xdist_group("sherpa")
@pytest.mark.parametrize("chunk_ms", ["160", "none"])
def test_a_transducer_gives_our_transcripts_and_takes_hotwords(tmp_path, streaming, valid_set, chunk_ms):
    said = exported(streaming.folder, out := tmp_path / "out", "--chunk-ms", chunk_ms).out
    assert "transcripts on 7 of 7 clips" in said
    assert {"encoder.onnx", "decoder.onnx", "joiner.onnx", "tokens.txt"} < {path.name for path in out.iterdir()}
    for ours, theirs in ((("--method", "greedy"), ("--beam", 1)), ((), ())):
        heard = in_sherpa(out, valid_set, *theirs)
        assert heard == transcripts(streaming.folder, valid_set, "--chunk-ms", chunk_ms, *ours)
    assert json.loads((out / "recogniser.json").read_text())["beam"] == 8
    key, word = next((key, word) for key, text in heard.items() for word in text.split()[1:] if len(word) == 3)
    wanted = word[:2] + {"a": "b"}.get(word[2], "a")
    (hotwords := tmp_path / "hotwords").write_text(wanted.upper(), encoding="utf-8-sig")
    assert wanted in in_sherpa(out, valid_set, "--hotwords", hotwords, "--hotwords-score", 8)[key]


@pytest.mark.xdist_group("sherpa")
def test_an_unsure_model_is_checked_by_the_same_search_on_both_sides(tmp_path, streaming, valid_set, monkeypatch):
    monkeypatch.setattr("asr_train.export.proof._LEAST_CONFIDENCE", 0)  # so that no clip is left out
    folder = shutil.copytree(streaming.folder / "final", tmp_path / "unsure")
    weights = load_file(folder / "model.safetensors")
    weights["transducer.output.bias"][-1] -= 6  # of the blank
    save_file(weights, folder / "model.safetensors")
    assert transcripts(folder, valid_set) != transcripts(folder, valid_set, "--method", "greedy")
    assert "on 7 of 7 clips" in exported(folder, tmp_path / "out", "--check-on", valid_set).out


@pytest.mark.xdist_group("sherpa")
def test_the_head_that_the_model_decodes_with_is_exported(tmp_path, streaming, valid_set):
    folder, out = shutil.copytree(streaming.folder / "final", tmp_path / "model"), tmp_path / "out"
    command("ngram", valid_set, lm := tmp_path / "lm.arpa").succeeded()
    command("evaluate", folder, valid_set, "--method", "ctc_beam", "--lm", lm, "--save-decoding").succeeded()
    remedy = ("--method", "ctc_greedy", "--lm", "none")
    command("export", folder, out, "--format", "sherpa").refused("ctc_beam and a language model", " ".join(remedy))
    command("export", folder, out, "--format", "sherpa", *remedy, "--chunk-ms", 320).refused("--chunk-ms none")
    exported(folder, out, "--check-on", valid_set, *remedy)
    assert [path.name for path in out.glob("*.onnx")] == ["model.onnx"]
    weights = [each.name for each in onnx.load(out / "model.onnx").graph.initializer]
    assert "model.ctc.bias" in weights
    assert not [name for name in weights if "transducer" in name]
    assert in_sherpa(out, valid_set) == transcripts(folder, valid_set, "--method", "ctc_greedy", "--lm", "none")


@pytest.mark.xdist_group("sherpa")
def test_stored_hotwords_and_a_stored_chunk_size_go_along(tmp_path, streaming, valid_set):
    heard = transcripts(streaming.folder, valid_set, "--chunk-ms", 160)
    key, word = next((key, word) for key, text in heard.items() for word in text.split()[1:] if len(word) == 3)
    wanted = word[:2] + {"a": "b"}.get(word[2], "a")
    stored = {"hotwords": [wanted.upper()], "hotword_weight": 8.0, "chunk_ms": 160}
    model = with_decoding(streaming.folder / "final", tmp_path / "model", **stored)
    command("export", model, tmp_path / "out", "--format", "onnx").refused("--chunk-ms none", "Use --format sherpa")
    assert "chunks of 160 ms" in exported(model, tmp_path / "out", "--check-on", valid_set).err
    assert wanted in transcripts(model, valid_set)[key]
    assert wanted in in_sherpa(tmp_path / "out", valid_set)[key]


@pytest.mark.xdist_group("sherpa")
def test_in_8_bits_it_is_smaller_and_still_transcribes(tmp_path, streaming, valid_set):
    exported(streaming.folder, tmp_path / "out", "--int8", "--check-on", valid_set)
    assert "MatMulNBits" in {node.op_type for node in onnx.load(tmp_path / "out/encoder.onnx").graph.node}
    assert in_sherpa(tmp_path / "out", valid_set) == transcripts(streaming.folder, valid_set, "--chunk-ms", 320)


@pytest.mark.parametrize(
    "settings",
    [
        "model.mel_bins=80 model.deep_subsampling=true",
        pytest.param("model.features=sherpa", marks=pytest.mark.exhaustive),
    ],
)
def test_a_ctc_model_gives_our_transcripts(tmp_path, train_set, valid_set, settings):
    run = PlainRun(tmp_path / "run", train_set, "model.family=conformer", *settings.split()).train(
        "train.max_steps=80", "optim.lr=0.01"
    )
    exported(run.folder, tmp_path / "out")
    heard = in_sherpa(tmp_path / "out", valid_set)
    assert heard == transcripts(run.folder, valid_set) and any(heard.values())


def test_wav2vec2_gives_our_transcripts(tmp_path, hub, valid_set):
    assert "not tried on speech" in exported(hub / "wav2vec2", tmp_path / "out").out
    assert in_sherpa(tmp_path / "out", valid_set) == transcripts(hub / "wav2vec2", valid_set)


def test_what_it_cannot_run_is_refused(tmp_path, hub, trained):
    out = (tmp_path / "out", "--format", "sherpa")
    command("export", trained.folder, *out).refused("80 bins")
    command("export", hub / "whisper", *out).refused("only OpenAI's vocabularies")
    command("export", hub / "wav2vec2", *out, "--chunk-ms", 320).refused("a chunk size")
    command("export", trained.folder, tmp_path / "out", "--format", "onnx", "--chunk-ms=80").refused("--format sherpa")
    assert not (tmp_path / "out").exists()
