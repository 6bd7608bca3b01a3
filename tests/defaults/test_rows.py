"""What is trained on, and what is scored, is what was given: no speech is lost or taught as silence."""

import csv
import json
import os
import shutil
import tarfile
from unittest.mock import patch

import numpy as np
import pytest
import soundfile

from tests.support.corpora import add_clip, pause, read_rows, speak, tone_corpus, write_rows
from tests.support.harness import Job, PlainRun, command, main

TINY = ("model=whisper", "model.pretrained=openai/whisper-tiny", "model.language=en")


def librispeech(real_data):
    folder = real_data / "librispeech-3h"
    return [row | {"audio": str(folder / row["audio"])} for row in read_rows(folder / "dev.jsonl")]


def listed(*arguments):
    return [json.loads(line) for line in command("list", *arguments).succeeded().out.splitlines()]


def skipped(run):
    return {row["id"]: row["reason"] for row in read_rows(run.folder / "skipped.jsonl")}


@pytest.fixture
def speech(tmp_path, real_data):
    """A file with two seconds of real speech."""
    samples, rate = soundfile.read(librispeech(real_data)[0]["audio"], 32000)
    soundfile.write(tmp_path / "speech.wav", samples, rate)
    return tmp_path / "speech.wav"


def test_speech_with_an_empty_cell_is_not_taught_as_silence_but_noise_is(tmp_path, speech):
    rows = [(row["id"], row["audio"], row["text"]) for row in read_rows(tone_corpus(tmp_path, 12))]
    soundfile.write(tmp_path / "hiss.wav", pause(1), 16000)
    rows.append(("hiss", "hiss.wav", ""))
    wordless = {"empty": "", "spaces": " \u00a0 ", "marks": "..."}
    rows += [(key, speech.name, text) for key, text in wordless.items()]
    with (tmp_path / "train.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "audio", "text"), *rows])
    run = PlainRun(tmp_path / "run", tmp_path / "train.csv", "text.remove_punctuation=true", "data.max_skipped_share=1")
    run.train("train.max_epoch=1")
    assert sum(run.column("utterances")) == 13
    assert skipped(run) == dict.fromkeys(wordless, "no transcript")


@pytest.mark.parametrize("kind", ["kaldi", "recordings", "nemo"])
def test_speech_without_text_is_untranscribed_in_other_formats(tmp_path, speech, kind):
    data = tmp_path
    if kind == "kaldi":
        (tmp_path / "wav.scp").write_text(f"speech {speech}\n")
        (tmp_path / "text").write_text("speech \n")
    elif kind == "recordings":
        (tmp_path / "speech.srt").write_text("1\n00:00:00,000 --> 00:00:02,000\n...\n")
    else:
        data = write_rows(tmp_path / "rows.json", [{"audio_filepath": str(speech), "text": ""}])
    assert [row["text"] for row in listed(data)] == [None]


def test_a_resumed_run_still_leaves_out_untranscribed_speech_whose_file_has_gone(tmp_path, speech):
    data = tone_corpus(tmp_path, 24)
    add_clip(data, "speech", "", None)
    run = PlainRun(tmp_path / "run", data, "data.skip_missing=true", "data.max_skipped_share=0.5")
    run.train("train.max_steps=1")
    speech.unlink()
    run.train("train.max_steps=null", "train.max_epoch=1")
    assert sum(run.column("utterances")) == 24
    assert "24 utterances" in run.last.err


def test_speech_without_text_is_not_scored_as_insertions(tmp_path, speech, trained):
    data = tone_corpus(tmp_path, 4, seed=1)
    alone = json.loads(command("evaluate", trained.folder, data, "--json").succeeded().out)
    add_clip(data, "speech", "", None)
    outcome = command("evaluate", trained.folder, data, "--json")
    result = json.loads(outcome.out)
    assert (result["missing"], result["insertions"]) == (1, alone["insertions"])
    assert outcome.status == 1
    run = PlainRun(tmp_path / "run", tone_corpus(tmp_path / "train", 4), f"data.valid={data}")
    run.attempt("train.max_steps=1").refused("there is no transcript for speech")


def test_score_does_not_count_insertions_against_speech_without_text(tmp_path, speech):
    data = tone_corpus(tmp_path, 1)
    add_clip(data, "speech", "", None)
    heard = write_rows(tmp_path / "heard.jsonl", [{"id": row["id"], "text": "a b"} for row in read_rows(data)])
    outcome = command("score", data, heard)
    assert outcome.status
    assert "speech" in outcome.err
    speech.unlink()  # without the audio, the empty text is taken at its word
    command("score", data, heard).succeeded()


def test_the_guard_counts_hours(tmp_path):
    data = tone_corpus(tmp_path, 20)
    add_clip(data, "talk", None, np.tile(speak("abcd "), 40))
    PlainRun(tmp_path / "run", data).attempt("train.max_steps=1").refused("1 of 21", "data.max_skipped_share")


def test_the_guard_counts_the_hours_that_are_lost_during_an_epoch(tmp_path):
    data = tone_corpus(tmp_path, 10)
    soundfile.write(tmp_path / "nan.wav", np.full(16000 * 10, np.nan), 16000, "FLOAT")  # found only when decoded
    add_clip(data, "nan", "a", None)
    PlainRun(tmp_path / "run", data).attempt("train.max_epoch=1").refused("nan", "data.max_skipped_share")


def test_the_guard_counts_the_hours_that_are_absent_on_a_resume(tmp_path):
    data = tone_corpus(tmp_path, 10)
    add_clip(data, "talk", "a", np.tile(speak("abcd "), 10))
    run = PlainRun(tmp_path / "run", data, "data.skip_missing=true").train("train.max_steps=1")
    (tmp_path / "talk.wav").unlink()
    run.attempt("train.max_steps=2").refused("cannot be read now", "data.max_skipped_share")


@pytest.mark.slow
def test_whisper_trains_on_its_long_clips(tmp_path, real_data):
    rows = librispeech(real_data)
    data = write_rows(tmp_path / "train.jsonl", [])
    for number in range(20):
        add_clip(data, f"short{number}", "They", soundfile.read(rows[0]["audio"], 8000)[0])
    samples = np.concatenate([soundfile.read(row["audio"])[0] for row in rows[:4]])
    add_clip(data, "long", " ".join(row["text"] for row in rows[:4]).lower(), samples)
    given = 10 + len(samples) / 16000
    assert given > 50
    run = PlainRun(tmp_path / "run", data)
    run.settings = [each for each in run.settings if not each.startswith("model.")]
    run.train(*TINY, "model.split_seconds=null", "train.max_steps=1", "checkpoint.final=last")
    line = next(line for line in run.last.err.splitlines() if "Training data" in line)
    assert float(line.partition("(")[2].partition(" s)")[0]) > 0.9 * given


def test_a_clip_that_another_speed_would_make_too_long_is_not_skipped(tmp_path, new_run, hub):
    positions = json.loads((hub / "whisper/config.json").read_text())["max_source_positions"]
    data = write_rows(tmp_path / "train.jsonl", [])
    for number in range(4):
        add_clip(data, f"full{number}", "ab", np.resize(speak("ab", number), positions * 320 - 160))
    run = new_run(tmp_path / "run", "whisper", "data.augment.speeds=[0.9]", data=data).train("train.max_epoch=1")
    assert sum(run.column("utterances")) == 4


@pytest.fixture
def namesakes(tmp_path):
    """A manifest of two different clips with one ID and one file name."""
    rows = []
    for name, text in (("ann", "ab"), ("bob", "cd")):
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "001.wav", speak(text), 16000)
        rows.append({"id": "001", "audio": f"{name}/001.wav", "text": text})
        write_rows(tmp_path / f"{name}.jsonl", rows[-1:])
    return write_rows(tmp_path / "both.jsonl", rows)


def printed_ids(text):
    return [line.partition("\t")[0] for line in text.splitlines()]


def test_different_clips_that_share_an_id_are_all_trained_on(tmp_path, namesakes):
    write_rows(namesakes, read_rows(namesakes) * 2)  # but a row that is listed twice counts once
    run = PlainRun(tmp_path / "run", namesakes).train("train.max_epoch=1")
    assert sum(run.column("utterances")) == 2


def test_files_of_one_name_are_printed_apart(tmp_path, namesakes, trained):
    for inputs in (["ann/001.wav", "bob/001.wav"], ["ann", "bob"], ["ann.jsonl", "bob.jsonl"]):
        outcome = command("transcribe", trained.folder, *(tmp_path / each for each in inputs)).succeeded()
        assert printed_ids(outcome.out) == ["ann/001", "bob/001"]


def test_subtitles_of_files_of_one_name_are_written_apart(tmp_path, namesakes, trained):
    files = [tmp_path / "ann/001.wav", tmp_path / "bob/001.wav"]
    out = tmp_path / "out"
    command("transcribe", trained.folder, *files, "--output-format", "srt", "--output-dir", out).succeeded()
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*.srt")) == ["ann/001.srt", "bob/001.srt"]


def test_clips_that_share_an_id_are_listed_packed_and_scored_apart(tmp_path, namesakes, trained):
    ids = ["001", "001#2"]
    assert [row["id"] for row in listed(namesakes)] == ids
    command("pack", namesakes, tmp_path / "packed").succeeded()
    assert [row["id"] for row in listed(tmp_path / "packed")] == ids
    with tarfile.open(tmp_path / "packed/shard-000000.tar") as tar:
        assert len(set(tar.getnames())) == 6
    heard = tmp_path / "heard.txt"
    evaluated = command("evaluate", trained.folder, namesakes, "--json", "--hypotheses", heard).succeeded()
    assert printed_ids(heard.read_text()) == ids
    scored = json.loads(command("score", namesakes, heard, "--json").succeeded().out)
    assert (scored["utterances"], scored["cer"]) == (2, json.loads(evaluated.out)["cer"])


def test_a_teacher_labels_clips_that_share_an_id_apart(tmp_path, namesakes, trained):
    write_rows(namesakes, [{"id": row["id"], "audio": row["audio"]} for row in read_rows(namesakes)])
    run = PlainRun(tmp_path / "run", namesakes, "objective=distill", f"objective.teacher={trained.folder}")
    assert sum(run.train("train.max_epoch=1").column("utterances")) == 2


def test_a_replaced_recording_gets_its_new_length_in_a_large_corpus(tmp_path):
    soundfile.write(tmp_path / "short.wav", speak("a"), 16000)
    shutil.copy(tmp_path / "short.wav", tmp_path / "replaced.wav")
    rows = [{"id": str(number), "audio": "short.wav", "text": "a"} for number in range(10_001)]
    rows[1]["audio"] = "replaced.wav"
    data = write_rows(tmp_path / "train.jsonl", rows)
    assert listed(data)[1]["duration"] == 0.24
    soundfile.write(tmp_path / "replaced.wav", pause(2), 16000)
    assert listed(data)[1]["duration"] == 2


@pytest.mark.parametrize(("store", "files"), [("s3", 2), ("s3", 40), ("web", 2)])
def test_a_replaced_recording_gets_its_new_length_in_a_store(tmp_path, store, files):
    from tests.support.stores import S3, web_server

    def second_length():  # in a process of its own, since this one may have a client of another test's server
        outcome = Job(main, ["list", f"{url}/{data.name}"]).wait().succeeded()
        return json.loads(outcome.out.splitlines()[1])["duration"]

    data = tone_corpus(tmp_path, files)
    replaced = tmp_path / read_rows(data)[1]["audio"]
    with patch.dict(os.environ):
        if store == "s3":
            server = S3()
            url = server.upload(tmp_path, f"s3://speech/replaced-{files}")
        else:
            server = web_server(tmp_path)
            url = f"{server.url}/files"
        assert second_length() < 2
        server.reset()
        assert second_length() < 2
        assert not [path for method, path, _ in server.requests if method == "GET" and path.endswith(".wav")]
        assert len(server.requests) < 20
        soundfile.write(replaced, pause(2), 16000)
        if store == "s3":
            server.put(f"{url}/{replaced.name}", replaced.read_bytes())
        assert second_length() == 2
