"""The example programs decode as their models do, with nothing but what they say to install."""

import ast
import json
import runpy
import shutil
import sys
from dataclasses import fields

import numpy as np
import pytest
import soundfile

from asr_train.export import copying
from asr_train.export.formats import EXTRAS, FORMATS
from asr_train.inference.config import DecodingConfig
from tests.defaults.test_exports import export, files_of, texts, with_decoding
from tests.support.containers import write_container
from tests.support.corpora import read_rows, write_rows
from tests.support.harness import CHECKOUT, command

LIBRARIES = {
    "hf": {"torch", "transformers"},
    "onnx": set(),
    "ct2": {"faster_whisper", "av"},  # which comes with it
    "ggml": {"_pywhispercpp"},
    "sherpa": {"sherpa_onnx"},
    "onnx-asr": {"onnx_asr"},
    "nemo": set(),  # which it imports later, to keep its log out of the transcripts
}


@pytest.fixture
def in_the_export(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)

    def transcribe(folder, *arguments):
        capsys.readouterr()
        runpy.run_path(str(folder / "transcribe.py"))["main"](arguments)
        return [line.partition("\t")[2] for line in capsys.readouterr().out.splitlines()]

    return transcribe


def one_by_one(model, files, *options):
    """In one call, the clips would tell each other's language."""
    return [texts(command("transcribe", model, file, *options))[0] for file in files]


@pytest.mark.parametrize("name", FORMATS)
def test_an_example_imports_only_what_it_says_to_install(name):
    example = CHECKOUT / f"asr_train/export/examples/for_{name.replace('-', '_')}.py"
    imported = set()
    for file in (example, *copying.imported_modules(example)):
        for statement in ast.parse(file.read_bytes()).body:
            if isinstance(statement, ast.Import):
                imported.update(each.name.partition(".")[0] for each in statement.names)
            elif isinstance(statement, ast.ImportFrom) and not statement.module.startswith("asr_train."):
                imported.add(statement.module.partition(".")[0])
    assert imported - sys.stdlib_module_names - {"numpy", "onnxruntime", "soundfile", "soxr"} == LIBRARIES[name]


def test_each_decoding_setting_is_carried_or_refused():
    """A new setting goes into decoding.json, or into the table of what a format may lack."""
    of_methods = {"method", "beam", "ctc_weight", "length_penalty"}
    of_extras = {"lm_weight", "word_bonus", "hotword_weight", "endpoint_ms", "spellings"}
    assert {each.name for each in fields(DecodingConfig)} == {*of_methods, *EXTRAS, *of_extras, "speech_detector"}


def test_whisper_keeps_its_hotwords_task_window_and_language(tmp_path, new_run, hub, two_clips, in_the_export):
    settings = ("model.task=translate", "model.decoding_window=real", "model.language=de", "decoding.hotwords=[dab]")
    run = new_run(tmp_path / "run", "whisper", f"model.pretrained={hub}/whisper_timed", *settings)
    model = run.train("train.max_steps=1", "model.timestamp_share=0").folder / "final"
    files = files_of(two_clips)
    out = export(model, tmp_path / "out", "hf")
    assert in_the_export(out, *files) == one_by_one(model, files) != one_by_one(model, files, "--hotwords", "none")
    for language in ("zh", "auto"):
        assert in_the_export(out, *files, "--language", language) == one_by_one(model, files, "--language", language)
    with pytest.raises(SystemExit, match="does not know 'klingon'"):
        in_the_export(out, *files, "--language", "klingon")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("parakeet_tdt", "transducer_beam"), ("parakeet_ctc", "ctc_beam")])
def test_parakeet_keeps_its_beam_hotwords_and_script(
    tmp_path, general_run, train_set, two_clips, in_the_export, name, method
):
    rows = [row | {"audio": str(train_set.parent / row["audio"]), "language": "en"} for row in read_rows(train_set)]
    russian = [row | {"text": row["text"].translate(str.maketrans("abcd", "абцд")), "language": "ru"} for row in rows]
    data = write_rows(tmp_path / "data.jsonl", rows[:12] + russian[12:])
    run = general_run(tmp_path / "run", name, "model.new_head=true", "tokenizer=char", data=data)
    model = with_decoding(
        run.train("train.max_steps=1").folder / "final",
        tmp_path / "model",
        method=method,
        hotwords=["ц"],
        hotword_weight=20.0,
    )
    files = files_of(two_clips)
    out = export(model, tmp_path / "out", "hf")
    found = []
    for options in ((), ("--language", "en"), ("--language", "auto")):
        found.append(in_the_export(out, *files, *options))
        assert found[-1] == one_by_one(model, files, *options)
    assert found[1] != found[2]


def test_an_adapter_finds_its_local_base_or_asks_for_it(tmp_path, new_run, hub, two_clips, in_the_export, monkeypatch):
    run = new_run(tmp_path / "run", "whisper", "model.lora.rank=2").train("train.max_steps=1")
    out = export(run.folder, tmp_path / "out", "hf", "--adapter")
    files = files_of(two_clips)
    expected = one_by_one(run.folder, files)
    assert in_the_export(out, *files) == expected
    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "another-user"))
    with pytest.raises(SystemExit, match="--base FOLDER"):
        in_the_export(out, *files)
    assert in_the_export(out, *files, "--base", hub / "whisper") == expected


def test_a_config_is_fitted_to_the_weights(tmp_path, hub):
    base = shutil.copytree(hub / "whisper", tmp_path / "base")
    stale = {
        "generation_config.json": {"alignment_heads": [[7, 0]], "max_length": 448},
        "config.json": {"auto_map": {}},
    }
    for name, values in stale.items():
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | values))
    out = export(base, tmp_path / "out", "hf")
    generation = json.loads((out / "generation_config.json").read_text())
    assert (generation["alignment_heads"], generation["max_length"]) == ([[1, 0], [1, 1]], 24)
    assert "auto_map" not in (out / "config.json").read_text()


def test_faster_whispers_example_reads_an_mp4_and_goes_on_after_what_it_cannot_read(tmp_path, capsys):
    from asr_train.export.examples.files import print_transcripts
    from asr_train.export.examples.for_ct2 import blocks_of_any_file

    (tmp_path / "garbage.mp4").write_text("garbage")
    write_container(tmp_path / "mute.mp4", [], "aac", video_from=0)
    soundfile.write(tmp_path / "empty.wav", [], 16000)
    names = ("garbage.mp4", "mute.mp4", "gone.mp4", "empty.wav", "ann", "ann/001.mp4", "bob/001.mp4")
    files = [tmp_path / name for name in names]
    for seconds, file in enumerate(files[-2:], 1):
        file.parent.mkdir()
        write_container(file, [0.3 * np.sin(np.arange(48000 * seconds) / 10)], "aac", rate=48000)
    decoding = {"detects_speech": False, "longest_samples": 480_000}
    with pytest.raises(SystemExit, match="1"):
        print_transcripts(files, lambda samples: str(round(len(samples) / 16000)), decoding, blocks_of_any_file)
    printed = capsys.readouterr()
    assert printed.out == "ann/001\t1\nbob/001\t2\n"
    assert printed.err.count("Cannot read") == 5
    with pytest.raises(SystemExit, match="1"):
        print_transcripts(files[-1:], str, decoding)
    assert "convert it to WAV or FLAC" in capsys.readouterr().err


def test_faster_whispers_example_reads_a_file_that_is_cut_short(tmp_path, capsys):
    pytest.importorskip("faster_whisper")
    from asr_train.export.examples.for_ct2 import blocks_of_any_file

    path = write_container(tmp_path / "cut.aac", [np.random.default_rng(0).uniform(-0.3, 0.3, 80_000)], "aac")
    path.write_bytes(path.read_bytes()[:-100])
    assert sum(map(len, blocks_of_any_file(path))) > 75_000
    assert "damaged" in capsys.readouterr().err
