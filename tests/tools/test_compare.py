"""`compare`: its figures, its cache, its gate, and exports in their own runtimes."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import jiwer
import numpy as np
import psutil
import pytest
import soundfile

from asr_train import api
from asr_train.models.store.metadata import read_metadata, write_metadata
from tests.support.corpora import read_rows, speak, tone_corpus, write_rows
from tests.support.harness import command, finish, program

WORDS = ["alpha", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "cache"))


def compared(*arguments, status=0):
    outcome = command("compare", *arguments, "--json")
    assert outcome.status == status, outcome.err
    return json.loads(outcome.out)


def write_texts(path, texts):
    path.write_text("".join(f"{key}\t{text}\n" for key, text in texts.items()))
    return path


def spoilt(draw, text, share):
    return " ".join("oops" if draw.random() < share else word for word in text.split())


@pytest.fixture
def study(tmp_path, valid_set):
    """240 clips of 24 speakers. The new system is much better for adults, and worse for the children."""
    draw = np.random.default_rng(0)
    audio = str(valid_set.parent / read_rows(valid_set)[0]["audio"])
    rows = []
    for number in range(240):
        row = {"id": f"u{number}", "audio": audio, "text": " ".join(draw.choice(WORDS, 8)), "client_id": number % 24}
        rows.append(row | {"Age Group": "child" if number % 24 < 6 else "adult", "snr": draw.uniform(0, 40)})
    old = {row["id"]: spoilt(draw, row["text"], 0.3) for row in rows}
    new = {row["id"]: spoilt(draw, row["text"], 0.5 if row["Age Group"] == "child" else 0.02) for row in rows}
    files = [write_texts(tmp_path / name, texts) for name, texts in (("old.txt", old), ("new.txt", new))]
    return write_rows(tmp_path / "test.jsonl", rows), *files


def test_rates_are_jiwers_and_a_group_that_got_worse_is_named(study):
    data, old, new = study
    found = compared(old, new, "--on", data, "--by", "Age Group")
    rows = read_rows(data)
    for result, file in zip(found["results"], (old, new), strict=True):
        assert (result["model"], result["data"]) == (str(file), str(data))
        heard = [line.split("\t")[1] for line in file.read_text().splitlines()]
        assert result["wer"] == pytest.approx(100 * jiwer.wer([row["text"] for row in rows], heard))
        children = [(row["text"], text) for row, text in zip(rows, heard, strict=True) if row["Age Group"] == "child"]
        assert result["by"]["child"]["wer"] == pytest.approx(100 * jiwer.wer(*map(list, zip(*children, strict=True))))
    first, second = found["results"]
    assert second["comparison"]["wer"]["difference"] == pytest.approx(second["wer"] - first["wer"])
    assert second["resampled"] == {"unit": "speaker", "count": 24, "generalises": True}
    assert [each["verdict"] for each in (second, *second["by"].values())] == ["better", "better", "worse"]
    assert "But it is worse for Age Group child" in found["conclusions"][str(data)][1]


def test_groups_by_several_columns_and_by_one_that_is_not_there(study):
    data, old, _ = study
    (result,) = compared(old, "--on", data, "--by", "client_id", "--by", "snr", "--by", "duration")["results"]
    columns = [group["column"] for group in result["by"].values()]
    assert [columns.count(name) for name in ("client_id", "snr", "duration")] == [24, 4, 1]
    assert result["by"]["client_id=3"]["wer"] == result["by_speaker"]["3"]["wer"]
    assert sum(group["utterances"] for group in result["by"].values()) == 3 * 240
    rows = read_rows(data)
    halves = [write_rows(data.with_name(f"{n}.jsonl"), rows[120 * n : 120 * (n + 1)]) for n in (0, 1)]
    one, other = compared(old, "--on", *halves, "--by", "snr")["results"]
    assert [one["by"][name]["utterances"] + each["utterances"] for name, each in other["by"].items()] == [
        each["utterances"] for each in result["by"].values() if each["column"] == "snr"
    ]
    command("compare", old, "--on", data, "--by", "age").refused("no column 'age'")


def test_spellings_of_a_value_are_one_group_unless_they_name_speakers(tmp_path, study):
    data, old, _ = study
    spellings = ["Bébé", "Bébé", "BÉBÉ ", "be\u0301be\u0301", "\uff22ébé", "adult"]
    rows = [row | {"age": spellings[n % 6], "client_id": "aA"[n % 2]} for n, row in enumerate(read_rows(data))]
    data = write_rows(tmp_path / "spelt.jsonl", rows)
    (result,) = compared(old, "--on", data, "--by", "age", "--by", "client_id")["results"]
    sizes = {name: group["utterances"] for name, group in result["by"].items()}
    assert sizes == {"age=Bébé": 200, "age=adult": 40, "client_id=A": 120, "client_id=a": 120}


def test_equal_systems_are_seldom_called_different_in_any_of_many_groups(tmp_path, study):
    data = study[0]
    draw = np.random.default_rng(1)
    files = []
    for number in range(21):
        texts = {row["id"]: spoilt(draw, row["text"], 0.3) for row in read_rows(data)}
        files.append(write_texts(tmp_path / f"{number}.txt", texts))
    others = compared(*files, "--on", data, "--by", "speaker")["results"][1:]
    assert {result["verdict"] for result in others} == {"tie"}
    groups = [group for result in others for group in result["by"].values()]
    assert sum(group["comparison"]["plain_wer"]["p_value"] < 0.05 for group in groups) > 5
    assert sum(group["verdict"] != "tie" for group in groups) <= 2


def test_a_tie_says_how_much_speech_would_settle_it(tmp_path, study):
    data, old, _ = study
    draw = np.random.default_rng(2)
    other = write_texts(tmp_path / "other.txt", {row["id"]: spoilt(draw, row["text"], 0.28) for row in read_rows(data)})
    nearly = tmp_path / "nearly.txt"
    nearly.write_text(old.read_text().replace("oops", "other"))
    shown = command("compare", old, other, nearly, old, "--on", data).succeeded().out
    assert f"{old} writes the same as {old} for every clip." in shown
    assert f"{other} cannot be told from {old}. The difference may be anything from" in shown
    assert "times the speech" in shown
    assert "more speech would hardly part them" in shown
    assert "makes the fewest errors, but is not shown to be better than" in shown


def test_a_wide_tie_is_not_called_settled_and_few_speakers_limit_a_verdict(tmp_path, study):
    data, old, new = study
    rows = read_rows(data)
    few = write_rows(tmp_path / "few.jsonl", rows[:4])
    nearly = tmp_path / "nearly.txt"
    nearly.write_text(old.read_text().replace("oops", "other"))
    shown = command("compare", old, nearly, "--on", few).succeeded().out
    assert "Narrowing that to" in shown
    assert "hardly" not in shown
    regrouped = [
        row | {"client_id": row["client_id"] % 2 if row["client_id"] < 6 else row["client_id"]} for row in rows
    ]
    shown = command("compare", old, new, "--on", write_rows(tmp_path / "d.jsonl", regrouped), "--by", "Age Group").out
    assert "worse for these 2 speakers" in shown
    assert "points for these 2 speakers)" in shown
    assert "better for" not in shown


def test_a_message_holds_no_code_for_the_terminal(study):
    data, old, _ = study
    old.write_text(old.read_text() + "\x1b[31mred\tword\n")
    assert "\ufffd[31mred" in command("compare", old, "--on", data).succeeded().err


def test_what_changed_the_kinds_of_error_and_a_glossary(tmp_path, study):
    audio = read_rows(study[0])[0]["audio"]
    said = "Call New York at five, Ann."
    data = write_rows(tmp_path / "d.jsonl", [{"id": f"u{n}", "audio": audio, "text": said} for n in range(3)])
    old = write_texts(tmp_path / "a", {f"u{n}": "call Newark at five Ann." for n in range(3)})
    new = write_texts(tmp_path / "b", {f"u{n}": "So call New York at 5, Ann?" for n in range(3)})
    (tmp_path / "terms").write_text("new york\nNewark\n")
    first, second = compared(old, new, "--on", data, "--glossary", tmp_path / "terms")["results"]
    assert second["changes"]["mended"][0] == {"said": "new york", "written": ["newark"], "times": 3}
    assert [(each["said"], each["written"]) for each in second["changes"]["broken"]] == [("five", ["5"]), ("", ["so"])]
    assert (first["glossary"]["missed"], first["glossary"]["unsaid"]) == ({"new york": 3}, ["newark"])
    write_texts(old, {"u0": "call New York five Ann", "u1": "call New York add five Ann", "u2": said})
    assert 'mends: "at" x2 (dropped, heard as "add")' in command("compare", old, new, "--on", data).out
    command("compare", old, "--on", data, "--glossary", tmp_path / "terms", "--require", "recall>.9").refused("percent")
    one = pytest.approx(100 / 6)
    assert first["errors_by_kind"] == {"words": pytest.approx(200 / 6), "numbers": 0, "case": one, "punctuation": one}
    assert second["errors_by_kind"] == dict.fromkeys(("words", "numbers", "case", "punctuation"), one)
    assert [(each["glossary"]["recall"], each["glossary"]["false_alarms"]) for each in (first, second)] == [
        (0, 3),
        (100, 0),
    ]


@pytest.mark.parametrize(
    ("requirement", "status"),
    [("test:wer<=0.9x", 0), ("test:wer<=0.3x", 1), ("wer<20", 0), (" test : CER < 1% ", 1), ("speed>1", 1)],
)
def test_a_requirement_decides_the_status(study, requirement, status):
    data, old, new = study
    found = compared(old, new, "--on", data, "--require", requirement, "--require", f"{data}:wer>0", status=status)
    assert [each["met"] for each in found["requirements"]] == [not status, True]
    assert found["passed"] == (not status)


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("test:wer", "in quotes"),
        ("dev:wer<1", "set 'dev'"),
        ("wr<1", "'wer'"),
        ("recall>9", "glossary"),
        ("wer<1x", "only one"),
    ],
)
def test_a_requirement_that_makes_no_sense_is_refused(study, requirement, cause):
    command("compare", study[1], "--on", study[0], "--require", requirement).refused(cause)


def test_a_system_that_leaves_out_clips_meets_no_requirement(tmp_path, study):
    data, old, new = study
    new.write_text("".join(new.read_text().splitlines(True)[6:]))
    found = compared(old, new, "--on", data, "--require", "wer<=1x", status=1)
    assert (found["results"][1]["missing"], found["requirements"][0]["met"]) == (6, False)
    assert "it is of 234 of 240 utterances" in command("compare", old, new, "--on", data).out
    command("compare", old, write_texts(tmp_path / "x", {"a": "b"}), "--on", data).refused("none of its IDs")
    command("compare", old, "--on", data, "--beam", 3).refused("beam cannot act")
    command("compare", old, tmp_path / "none", "--on", data).refused("does not exist")


@pytest.mark.slow
def test_results_are_evaluates_and_only_what_is_new_is_decoded(tmp_path, trained, hybrid):
    model = shutil.copytree(trained.folder / "final", tmp_path / "model")
    data = tone_corpus(tmp_path / "data", 9, seed=5)
    (result,) = compared(model, "--on", data, "--by", "speaker")["results"]
    evaluated = json.loads(command("evaluate", model, data, "--by", "speaker", "--json").succeeded().out)
    assert result["audio_seconds_per_second"] > 0
    assert 1e8 < result["memory_bytes"] < 3e9
    assert result["size_bytes"] == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.2)
    del evaluated["audio_seconds_per_second"]
    assert {key: result[key] for key in evaluated} == evaluated
    assert len(evaluated["by"]) == 3

    def decoded(*arguments):
        lines = command("compare", *arguments, "--on", data).succeeded().err.splitlines()
        return [line for line in lines if ": decoding " in line]

    assert decoded(model, "--normaliser", "basic") == []
    from_python = api.compare(model, data)["results"][0]
    assert from_python["memory_bytes"] == result["memory_bytes"]
    assert len(list(tmp_path.glob("cache/transcripts/*.jsonl"))) == 1
    assert decoded(model, hybrid.folder) == [f"{hybrid.folder}: decoding 9 clips."]
    clip = data.parent / read_rows(data)[0]["audio"]
    samples, _ = soundfile.read(clip)
    soundfile.write(clip, np.concatenate([samples[:-10], samples[:10]]), 16000)  # an edit that keeps its size
    assert decoded(model) == [f"{model}: decoding 1 clip; 8 are cached."]
    assert decoded(model, "--method", "ctc_beam") == [f"{model}: decoding 9 clips."]
    os.utime(model / "model.safetensors")
    assert decoded(model) == [f"{model}: decoding 9 clips."]
    command("compare", model, "--on", data, "--method", "rescoring").refused(
        f"{model}: ", "cannot decode with rescoring"
    )

    code = "import sys; from asr_train.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    finish(
        program(sys.executable, "-c", code, "compare", model, "--on", data, "--page", tmp_path / "p.html")
    ).succeeded()


@pytest.mark.slow
def test_a_models_own_code_and_its_language_count_as_in_evaluate(tmp_path, monkeypatch, trained, valid_set):
    model = shutil.copytree(trained.folder / "final", tmp_path / "model")
    metadata = read_metadata(model)
    turkish = replace(metadata.text, language="tr")
    write_metadata(model, replace(metadata, text=turkish, model=metadata.model | {"family": "own_family:Own"}))
    code = tmp_path / "own_family.py"
    code.write_text("from asr_train.models.families.conformer import FAMILY as Own\n")
    monkeypatch.syspath_prepend(tmp_path)
    data = write_rows(
        tmp_path / "d.jsonl", [{"id": "a", "audio": str(next(valid_set.parent.rglob("*.wav"))), "text": "ILIK"}]
    )
    other = write_texts(tmp_path / "other.txt", {"a": "\u0131l\u0131k"})
    assert api.compare([other, model], data, trust_code=True)["results"][0]["plain_wer"] == 0
    code.write_text("raise SystemExit(3)\n")
    with pytest.raises(api.UserError, match="status 3"):
        api.compare([other, model], data, trust_code=True)


@pytest.mark.slow
def test_a_comparison_that_is_killed_goes_on_and_leaves_no_process(tmp_path, hybrid):
    data = tone_corpus(tmp_path / "data", 150, seed=6)
    options = ("--method", "attention_beam", "--batch-seconds", 0.1)
    running = program("asr-train", "compare", hybrid.folder, "--on", data, *options)
    while not any('"clips"' in file.read_text() for file in Path(tmp_path, "cache").glob("transcripts/*.jsonl")):
        assert running.poll() is None
        time.sleep(0.02)
    workers = psutil.Process(running.pid).children()
    running.send_signal(signal.SIGKILL)
    finish(running)
    psutil.wait_procs(workers, 3)
    assert workers
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers)
    (cache,) = Path(tmp_path, "cache").glob("transcripts/*.jsonl")
    cache.write_bytes(cache.read_bytes() + b'{"clips": [[12')
    again = command("compare", hybrid.folder, "--on", data, *options, "--json").succeeded()
    assert "are cached" in again.err
    evaluated = json.loads(command("evaluate", hybrid.folder, data, "--method", "attention_beam", "--json").out)
    assert json.loads(again.out)["results"][0]["cer"] == evaluated["cer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "runtime"),
    [
        ("onnx", "onnxruntime"),
        pytest.param("sherpa", "sherpa-onnx", marks=pytest.mark.exhaustive),
        pytest.param("hf", "transformers", marks=pytest.mark.exhaustive),
        pytest.param("ggml", "whisper.cpp", marks=pytest.mark.exhaustive),
        pytest.param("ct2", "faster-whisper", marks=pytest.mark.exhaustive),
    ],
)
def test_an_export_runs_in_its_own_runtime_and_never_its_own_program(tmp_path, request, two_clips, format, runtime):
    if format in ("onnx", "sherpa"):
        model = request.getfixturevalue("trained" if format == "onnx" else "streaming").folder
    elif format == "hf":
        model = request.getfixturevalue("hub") / "wav2vec2"
    else:
        model = "openai/whisper-tiny"
    export = tmp_path / "export"
    command("export", model, export, "--format", format).succeeded()
    clips = [two_clips.parent / row["audio"] for row in read_rows(two_clips)]
    own = tmp_path / "own.txt"
    own.write_text(finish(program(sys.executable, export / "transcribe.py", *clips)).succeeded().out)
    (export / "transcribe.py").write_text("raise SystemExit('it was run')")
    expected, result = compared(own, export, "--on", two_clips)["results"]
    assert (result["runtime"], result["cer"], result["words"]) == (runtime, expected["cer"], expected["words"])
    assert format not in ("onnx", "sherpa") or result["memory_bytes"] < 400e6  # which torch alone would take


def test_a_model_for_another_runtime_that_is_not_ours_is_explained(tmp_path, two_clips):
    (tmp_path / "model.bin").write_bytes(b"0")
    (tmp_path / "config.json").write_text("{}")
    command("compare", tmp_path, "--on", two_clips).refused("for another runtime", "file of transcripts")


def test_parts_of_recordings_are_resampled_by_recording(tmp_path):
    rows = []
    for talk in range(6):
        soundfile.write(tmp_path / f"{talk}.wav", speak("abcd" * 4, talk), 16000)
        rows += [
            {"id": f"t{talk}-{n}", "audio": f"{talk}.wav", "start": n, "duration": 1, "text": "ab"} for n in (0, 1)
        ]
    heard = write_texts(tmp_path / "heard.txt", {row["id"]: "ab" for row in rows})
    (result,) = compared(heard, "--on", write_rows(tmp_path / "talks.jsonl", rows))["results"]
    assert result["resampled"] == {"unit": "recording", "count": 6, "generalises": True}
