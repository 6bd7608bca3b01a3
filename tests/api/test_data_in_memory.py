"""Data as a DataFrame, a Dataset or a list of dicts; `recognise`; and results in a notebook."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch

from asr_train import api
from tests.support.corpora import read_rows
from tests.support.harness import PlainRun, assert_identical, command, counts

pd = pytest.importorskip("pandas")


def with_paths(manifest):
    return [row | {"audio": manifest.parent / row["audio"]} for row in read_rows(manifest)]


def samples_of(row):
    return soundfile.read(row["audio"], dtype="float32")[0]


def as_dataset(rows):
    datasets = pytest.importorskip("datasets")
    audio = [{"bytes": row["audio"].read_bytes(), "path": row["audio"].name} for row in rows]
    table = datasets.Dataset.from_dict(
        {"audio": audio, "sentence": [row["text"] for row in rows], "kind": [1] * len(rows)}
    )
    features = {"audio": datasets.Audio(decode=False), "kind": datasets.ClassLabel(names=["adult", "child"])}
    return table.cast(datasets.Features(table.features | features)).with_format("numpy")


FORMS = {
    "dicts": lambda rows: rows,
    "frame": lambda rows: pd.DataFrame(rows).set_index("id").rename(columns={"audio": "Path", "text": "Sentence"}),
    "frame of samples": lambda rows: pd.DataFrame(
        [row | {"audio": samples_of(row), "sampling_rate": 16e3} for row in rows]
    ),
    "as datasets decodes": lambda rows: [
        {"text": row["text"], "audio": {"array": samples_of(row), "sampling_rate": 16000}} for row in rows
    ],
    "tensors": lambda rows: [
        {"text": row["text"], "path": "gone.wav", "speech": (torch.from_numpy(samples_of(row))[None], 16000)}
        for row in rows
    ],
    "dataset": as_dataset,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_scores_as_the_manifest_does(trained, valid_set, form):
    data = FORMS[form](with_paths(valid_set))
    assert counts(api.evaluate(trained.folder, data)) == counts(api.evaluate(trained.folder, valid_set))
    assert api.check(data)["utterances"] == 7


def test_other_columns_ids_rates_and_relative_paths(tmp_path, monkeypatch, trained, valid_set):
    rows = with_paths(valid_set)
    listed = api.list_utterances(as_dataset(rows))
    assert [(row["id"], row["kind"]) for row in listed] == [(row["id"], "child") for row in rows]
    frame = pd.DataFrame(read_rows(valid_set)).assign(age=[7, 7, None, 30, 30, 30, 30], day=pd.Timestamp("2020-01-01"))
    monkeypatch.chdir(valid_set.parent)
    by_age = api.evaluate(trained.folder, frame, by="age")["by"]
    assert {age: group["utterances"] for age, group in by_age.items()} == {"7": 2, "30": 4, "(unknown)": 1}
    high = [{"text": "a", "audio": soxr.resample(samples_of(rows[0]), 16000, 48000), "sample_rate": 48000}]
    assert api.list_utterances(high)[0]["duration"] == pytest.approx(len(samples_of(rows[0])) / 16000, abs=1e-3)


def test_samples_go_by_the_frames_index_and_may_have_any_column(tmp_path, valid_set):
    rows = with_paths(valid_set)
    frame = pd.DataFrame([{"signal": samples_of(row), "text": row["text"]} for row in rows])
    listed = api.list_utterances(frame.iloc[:1:-2])
    assert [(row["id"], row["text"]) for row in listed] == [(str(place), rows[place]["text"]) for place in (6, 4, 2)]
    frame["noisy"] = [np.zeros(1600)] * len(frame)
    assert {row["duration"] for row in api.list_utterances(frame, columns={"audio": "noisy"})} == {0.1}
    with pytest.raises(api.UserError, match="audio=NAME"):
        api.list_utterances(frame)


def test_manifests_that_are_made_of_samples_outlast_the_cache(tmp_path, monkeypatch, trained, valid_set):
    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "cache"))
    frame = FORMS["frame of samples"](with_paths(valid_set))
    api.audit(trained.folder, frame, clean=tmp_path / "clean.jsonl")
    api.align(trained.folder, frame, tmp_path / "cuts.jsonl")
    shutil.rmtree(tmp_path / "cache")
    result = api.evaluate(trained.folder, {"a": tmp_path / "clean.jsonl", "b": tmp_path / "cuts.jsonl"})
    assert (result["complete"], list(result["by_corpus"])) == (True, ["a", "b"])


def test_transcribe_returns_the_commands_rows(trained, valid_set):
    printed = command("transcribe", trained.folder, valid_set, "--json").succeeded().out
    assert api.transcribe(trained.folder, with_paths(valid_set)) == list(map(json.loads, printed.splitlines()))
    with pytest.raises(api.UserError, match="Did you mean 'normaliser'"):
        api.compare(trained.folder, valid_set, normalizer="basic")
    with pytest.raises(api.UserError, match="not a DataFrame"):
        api.compare([pd.DataFrame()], valid_set)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([{"audio": np.zeros(800, np.int16), "text": "a"}], "Row 0 of the data: Samples must be floating-point"),
        ([{"audio": np.zeros(800), "sampling_rate": 0}], "sampling rate is 0"),
        ([{"audio": "a.wav"}, "b.wav"], "Row 1 of the data: it is a str"),
        ({"train": [], "test": []}, "by its key .train, test"),
        (pd.DataFrame(columns=["audio", "text"]), "no rows"),
        (pd.DataFrame({"sound": ["a.wav"], "text": ["a"]}), "--columns audio=NAME"),
        (7, "not one set of data"),
    ],
)
def test_data_that_cannot_be_read_are_refused(data, cause):
    with pytest.raises(api.UserError, match=cause):
        api.check(data)


def test_a_run_on_samples_resumes_exactly_even_without_the_cache(tmp_path, monkeypatch, train_set, valid_set):
    monkeypatch.setenv("ASR_TRAIN_CACHE", str(tmp_path / "cache"))
    unbroken = PlainRun(tmp_path / "unbroken", train_set, "train.max_steps=4", "train.validate_interval=2")
    run = unbroken.again(tmp_path / "run")

    def train(run, *more, rows=24):
        data = FORMS["frame of samples"](with_paths(train_set)[:rows])
        settings = [each for each in run.settings if not each.startswith("data.train=")]
        return api.train(*settings, "checkpoint.final=last", *more, data=data, valid=with_paths(valid_set))

    result = train(unbroken)
    train(run, "train.max_steps=2")
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(api.UserError, match=r"data\.train"):
        train(run, rows=20)
    train(run)
    assert_identical(run, unbroken)
    assert "<table" in result._repr_html_()
    with pytest.raises(api.UserError, match="as a setting and as a keyword"):
        api.train(*run.settings, data=train_set)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_dry_run_and_a_resume_from_another_directory(tmp_path, monkeypatch, train_set, processes):
    monkeypatch.chdir(tmp_path)
    settings = [each for each in PlainRun(Path("run"), train_set).settings if not each.startswith("data.train=")]
    data = with_paths(train_set)
    assert api.dry_run(*settings, "train.max_steps=3", data=data, processes=processes).steps == 3
    assert not Path("run").exists()
    api.train(*settings, "train.max_steps=1", data=data)
    assert "Training data train:" in Path("run/train.log").read_text()
    monkeypatch.chdir(tmp_path.parent)
    result = api.resume(tmp_path / "run", {"train.max_steps": 3}, processes=processes, trust_code=True)
    assert (result.step, result.model, Path.cwd()) == (3, tmp_path / "run/final", tmp_path.parent)


def test_recognise_gives_what_the_command_prints_and_its_options_hold_for_one_call(trained, valid_set):
    clips = [row["audio"] for row in with_paths(valid_set)]
    printed = [json.loads(line) for line in command("transcribe", trained.folder, *clips, "--json").out.splitlines()]
    model = api.load(trained.folder)
    assert len(model.recognise(clips[0], method="ctc_beam", beam=3).nbest) > 1
    for heard, line in zip(model.recognise(clips), printed, strict=True):
        assert (heard.text, heard.language, len(heard.nbest)) == (line["text"], None, 1)
        assert heard.confidence == pytest.approx(line["confidence"], abs=1e-3)
        assert [(word.word, word.start) for word in heard.words] == [
            (each["word"], each["start"]) for each in line["words"]
        ]
        assert [segment._asdict() for segment in heard.segments] == line["segments"]
    subtitles = command("transcribe", trained.folder, clips[0], "--output-format", "vtt").out
    assert model.recognise(soundfile.read(clips[0])[0]).subtitles("vtt") == subtitles
    assert len(api.load(trained.folder, method="ctc_beam", beam=3).recognise(clips[0], method="greedy").nbest) == 1
    at_8_khz = (soxr.resample(soundfile.read(clips[0])[0], 16000, 8000), 8000)
    assert model.recognise(at_8_khz).seconds == pytest.approx(soundfile.info(clips[0]).duration, abs=1e-3)
    assert model.transcribe(pd.Series(clips)) == [line["text"] for line in printed]
    with pytest.raises(api.UserError, match="bean"):
        model.recognise(clips[0], bean=3)


def test_recognise_tells_the_language_that_was_given_or_detected(hub, two_clips):
    model = api.load(hub / "whisper")
    clip = with_paths(two_clips)[0]["audio"]
    detected = model.recognise(clip)
    assert model.recognise(clip, language="German").language == "de"
    assert model.recognise(clip, language=detected.language).text == detected.text
    assert len(detected.language) == 2


def test_compare_and_score_return_what_the_commands_print_and_show_text_as_text(tmp_path, valid_set):
    files = [tmp_path / "<b>old", tmp_path / "new"]
    for file, ending in zip(files, (" <img>", ""), strict=True):
        file.write_text("".join(f"{row['id']}\t{row['text']}{ending}\n" for row in read_rows(valid_set)))
    result = api.compare(files, on=[valid_set], by="speaker", require="wer<1")
    arguments = ("compare", *files, "--on", valid_set, "--by", "speaker", "--require", "wer<1")
    assert result == json.loads(command(*arguments, "--json").succeeded().out)
    assert f"{result}\n" == command(*arguments).out
    assert "&lt;b&gt;old" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    in_memory = api.compare(files, on={"calls": with_paths(valid_set)}, require="calls:wer<1")
    assert [counts(each) for each in in_memory["results"]] == [counts(each) for each in result["results"]]
    assert api.score(with_paths(valid_set), *files) == json.loads(command("score", valid_set, *files, "--json").out)


def test_the_other_commands(tmp_path, trained, valid_set):
    rows = with_paths(valid_set)
    assert api.pack(rows, tmp_path / "shards", shard_size=4).shards == 2
    assert api.ngram(rows, tmp_path / "lm.arpa") == 7
    assert api.average(trained.folder, tmp_path / "averaged", last=1) == trained.steps()[-1:]
    assert api.report(trained.folder, out=tmp_path / "report.html") == [tmp_path / "report.html"]
    audited = api.audit(trained.folder, [rows[0] | {"text": "<b> zzzz zzzz"}, *rows[1:]])
    assert "&lt;b&gt; zzzz" in audited._repr_html_()
    assert api.align(trained.folder, pd.DataFrame(rows), tmp_path / "cuts.jsonl").cuts
