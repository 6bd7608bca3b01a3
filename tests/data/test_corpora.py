"""Checking, selecting, mixing and packing data."""

import io
import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import jiwer
import numpy as np
import psutil
import pytest
import soundfile
import webdataset

from asr_train.audio.reading import load
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index import cache
from tests.support.corpora import add_clip, read_rows, speak, tone_corpus, write_rows
from tests.support.harness import Job, PlainRun, Run, assert_identical, command, counts
from tests.support.listing import listed, read

UNUSABLE = {
    "gone": "missing audio",
    "zero": "empty audio",
    "header": "empty audio",
    "junk": "unreadable audio",
    "short": "audio too short",
}


def with_bad_audio(folder, count):
    data, header = tone_corpus(folder, count), io.BytesIO()
    soundfile.write(header, np.zeros(0), 16000, format="WAV")
    for key, samples in zip(UNUSABLE, (None, b"", header.getvalue(), b"not audio" * 99, np.ones(399) / 9), strict=True):
        add_clip(data, key, "a b", samples)
    return data


def test_check_names_every_flaw(tmp_path, trained):
    data = with_bad_audio(tmp_path, 8)
    clean = read_rows(data)[:8]
    add_clip(data, "silent", "a", np.zeros(8000))
    add_clip(data, "clipped", "a", (speak("a") * 20).clip(-1, 1))
    add_clip(data, "wordless", "", speak("b"))
    add_clip(data, "wordy", "ab " * 30, speak("c"))
    add_clip(data, "foreign", "é", speak("d"))
    extra = [clean[0], clean[1] | {"id": "false", "duration": 9}, {"id": "untold", "audio": "silent.wav"}]
    write_rows(data, read_rows(data) + extra)
    shutil.copy(tmp_path / clean[2]["audio"], tmp_path / "copy.wav")
    test = write_rows(tmp_path / "test.jsonl", [{"id": "copy", "audio": "copy.wav", "text": "a", "speaker": "train1"}])
    outcome = command("check", data, test, "--model", trained.folder, "--json")
    result = json.loads(outcome.out)
    assert outcome.status == 1
    assert {(each["id"], each["reason"]) for each in result["problems"]} == {
        *UNUSABLE.items(),
        ("silent", "silent audio"),
        ("clipped", "clipped audio"),
        ("wordless", "empty transcript"),
        ("wordy", "implausibly long transcript"),
        ("wordy", "target or audio too long for the model"),
        ("foreign", "characters outside the vocabulary"),
        (clean[0]["id"] + "#2", "listed twice"),
        ("false", "false duration"),
        ("untold", "no transcript"),
        ("untold", "silent audio"),
        ("copy", "shared audio"),
        ("copy", "shared speaker"),
    }
    usable = [row["audio"] for row in (*clean, clean[1])] + [
        f"{key}.wav" for key in ("silent", "clipped", "wordless", "copy")
    ]
    assert result["utterances"] == len(usable) == sum(sum(each["durations"].values()) for each in result["sets"])
    assert result["seconds"] == pytest.approx(sum(soundfile.info(tmp_path / name).duration for name in usable))
    assert "Unusable: missing audio (1)\n    gone" in command("check", data).out
    assert "2 speakers" in command("check", write_rows(data, clean)).succeeded().out


def test_bad_audio_is_skipped_by_name_with_ranks_in_step(tmp_path):
    data = with_bad_audio(tmp_path / "data", 24)
    soundfile.write(data.parent / "nan.wav", np.full(9000, np.nan), 16000, "FLOAT")  # found only when decoded
    add_clip(data, "nan", "a", None)
    run = Run(tmp_path / "run", data).train("train.max_epoch=1", "data.max_skipped_share=0.3", processes=2)
    assert {row["id"]: row["reason"] for row in read_rows(run.folder / "skipped.jsonl")} == UNUSABLE | {
        "nan": "unreadable audio"
    }
    assert sum(run.column("utterances")) == 24
    assert "5 skipped" in run.last.err
    Run(tmp_path / "strict", data).attempt("data.max_skipped_share=0.1").refused("5 of 30", "data.max_skipped_share")
    write_rows(data, read_rows(data)[-8:][:2] + read_rows(data)[-1:])
    Run(tmp_path / "late", data).attempt().refused("1 of this epoch's 3", "nan")


def test_clips_of_a_tenth_of_a_second_train(tmp_path):
    data = write_rows(tmp_path / "train.jsonl", [])
    for letter in "abcd":
        add_clip(data, letter, letter, speak(letter)[1100:2700])
    run = Run(tmp_path / "run", data).train("train.max_steps=2")
    assert (run.column("utterances"), run.column("skipped_steps")) == ([4, 4], [0, 0])


def test_filters_say_what_they_drop_and_never_shrink_validation(tmp_path):
    data = tone_corpus(tmp_path / "data", 4)
    add_clip(data, "long", "ab", speak("ab", seconds_a_letter=12.5))
    valid = tone_corpus(tmp_path / "valid", 4, seed=1, name="valid")
    add_clip(valid, "longer", "ba", speak("ba", seconds_a_letter=13))
    run = Run(tmp_path / "run", data, f"data.valid={valid}").train("data.max_seconds=20", "train.max_epoch=1")
    assert "1 dropped by data.max_seconds=20: long" in run.last.err
    assert (sum(run.column("utterances")), run.column("utterances", "valid")) == (4, [5])
    Run(tmp_path / "none", data).attempt("data.min_tokens=99").refused(
        "No utterance", "5 dropped by data.min_tokens=99"
    )


def test_validation_and_evaluate_agree_and_leave_bad_clips_out(tmp_path, trained):
    data = with_bad_audio(tmp_path / "data", 6)
    add_clip(data, "wordy", "ab " * 30, speak("ab"))
    lines = command("transcribe", trained.folder, data)
    heard, rows = dict(line.split("\t") for line in lines.out.splitlines()), read_rows(data)
    assert (lines.status, len(heard)) == (1, 7)
    expected = 100 * jiwer.wer([row["text"] for row in rows if row["id"] in heard], list(heard.values()))
    assert expected < 95
    for seconds in (0.1, 100):
        result = json.loads(command("evaluate", trained.folder, data, "--json", "--batch-seconds", seconds).out)
        assert (result["wer"], result["utterances"], result["missing"]) == (pytest.approx(expected), 12, 5)
    settings = (f"data.valid={data}", f"init_from.path={trained.folder}", "optim.lr=1e-12", "train.max_steps=1")
    other = tone_corpus(tmp_path / "other", 6, seed=2, name="other")
    run = PlainRun(tmp_path / "run", other, *settings)
    assert run.attempt(processes=2).status == 1  # its score is incomplete
    assert "scored despite missing" not in run.last.err
    (row,) = run.rows("valid")
    assert counts(row) == counts(result)


def test_a_model_learns_and_transcribes_a_file_at_another_rate(tmp_path, trained):
    assert trained.column("cer", "valid")[-1] < 20
    soundfile.write(tmp_path / "clip.flac", speak("cab da", rate=44100), 44100)
    assert command("transcribe", trained.folder, tmp_path / "clip.flac").succeeded().out == "clip\tcab da\n"
    command("transcribe", tmp_path, tmp_path / "clip.flac").refused("holds no model")


def test_normalisation_is_stored_with_the_model(tmp_path):
    data = tone_corpus(tmp_path / "data", 6)
    clean = Run(tmp_path / "clean", data).train("train.max_steps=2")
    loud = write_rows(data.with_name("loud"), [row | {"text": f"“{row['text'].upper()} !”"} for row in read_rows(data)])
    run = Run(tmp_path / "run", loud, "text.case=lower", "text.remove_punctuation=true")
    assert run.train("train.max_steps=2").rows() == clean.rows()
    ours, theirs = (
        json.loads(command("evaluate", *each, "--json").out) for each in ((run.folder, loud), (clean.folder, data))
    )
    assert counts(ours) == counts(theirs)
    assert ours["normaliser"] == "unicode=NFC,case=lower,remove_punctuation=True"


def test_several_corpora_and_validation_sets(tmp_path, train_set, valid_set):
    small = tone_corpus(tmp_path / "small", 4, seed=5, name="small")
    settings = (
        f"data.valid=[{valid_set},{{path:{small},name:hard}}]",
        "checkpoint.valid_set=hard",
        "checkpoint.metric=loss",
    )
    run = Run(tmp_path / "run", f"[{train_set},{{path:{small},weight:3}}]", *settings)
    run.train("train.max_epoch=2", fault=f"{tmp_path}/seen:*")
    seconds = {row["id"]: row["duration"] for data in (train_set, small) for row in listed(data)}
    seen = [key for part in read_rows(tmp_path / "seen") for key in part["ids"]]
    assert sum(seconds[key] for key in seen if "small" in key) / sum(map(seconds.get, seen)) == pytest.approx(
        0.75, abs=0.05
    )
    assert {name for row in run.rows("train") for name in row["corpus_loss"]} == {"train", "small"}
    for row in run.rows("train"):
        assert min(row["corpus_loss"].values()) - 1e-9 <= row["loss"] <= max(row["corpus_loss"].values()) + 1e-9
    assert run.column("set", "valid") == ["valid", "hard"] * 2
    scores = json.loads((run.checkpoint() / "state.json").read_text())["scores"]
    assert list(scores.values()) == run.column("loss", "valid")[1::2]


def test_a_held_out_share_is_of_whole_speakers(tmp_path, train_set):
    run = Run(tmp_path / "run", train_set, "data.valid_share=0.3").train(
        "train.max_epoch=1", fault=f"{tmp_path}/seen:*"
    )
    seen = [key for part in read_rows(tmp_path / "seen") for key in part["ids"]]
    assert (len(seen), len({key.partition("-")[0] for key in seen}), run.column("utterances", "valid")) == (16, 4, [8])


def test_a_run_keeps_its_held_out_set_while_some_of_that_audio_is_away(tmp_path):
    data = tone_corpus(tmp_path / "data", 24)
    write_rows(data, [row | {"speaker": None} for row in read_rows(data)])
    run = Run(tmp_path / "run", data, "data.valid_share=0.3").train("train.max_steps=1")
    stored = run.folder / "measured/valid-1.jsonl"
    held_out = [row["id"] for row in read_rows(stored)]
    for key in held_out[:3]:
        (data.parent / f"{key}.wav").unlink()
    assert run.attempt("train.max_steps=2", "data.skip_missing=true").status == 1  # its score is incomplete
    assert run.steps()[-1] == 2
    assert [row["id"] for row in read_rows(stored)] == held_out


def test_a_validation_set_needs_all_its_transcripts_unless_it_is_divided(tmp_path, train_set):
    data = tone_corpus(tmp_path / "data", 12, seed=1, name="other")
    add_clip(data, "untold", None, speak("abc"))
    Run(tmp_path / "run", train_set, f"data.valid={data}").attempt().refused("no transcript for untold")
    Run(tmp_path / "same", data, f"data.valid={data}").train("train.max_steps=1")


def test_auto_says_when_there_will_be_no_verdict(tmp_path, train_set):
    run = Run(tmp_path, train_set, "data.valid_share=auto", "train.max_steps=1")
    run.attempt("train.early_stopping_patience=2").refused("none can be spared", "data.valid")
    assert "There will be no verdict" in run.train().last.err
    assert "24 utterances" in run.last.err


def open_and_report(data, folder):
    build = cache.build_index
    cache.build_index = lambda *arguments: print("built", flush=True) or build(*arguments)
    assert len(cache.open_index(str(data), ReadOptions(), folder)) == len(read_rows(data))


def test_the_index_is_built_once_outside_the_corpus_and_notices_changes(tmp_path):
    data = tone_corpus(tmp_path / "data", 3)
    rows = read_rows(data)
    write_rows(data, [rows[number % 3] | {"id": str(number)} for number in range(1500)])

    def builds(processes=1):
        return Job(open_and_report, data, tmp_path, processes=processes).wait().succeeded().out.count("built")

    before = sorted(data.parent.iterdir())
    assert (builds(3), builds()) == (1, 0)
    assert sorted(data.parent.iterdir()) == before
    index = cache.open_index(str(data), ReadOptions(), tmp_path)
    assert [index[row].id for row in range(1500)] == [str(number) for number in range(1500)]
    assert index.samples.tolist() == [len(speak(row["text"])) for row in rows] * 500
    soundfile.write(data.parent / rows[1]["audio"], speak("abcd"), 16000)
    assert (builds(), builds()) == (1, 0)
    write_rows(data, rows)
    assert builds() == 1


@pytest.mark.slow
def test_loader_workers_do_not_grow(tmp_path):
    data = tone_corpus(tmp_path / "data", 4)
    rows = read_rows(data)
    write_rows(data, [rows[number % 4] | {"id": str(number)} for number in range(30_000)])
    run = Run(tmp_path / "run", data, "data.num_workers=4", "data.step_seconds=12", "train.max_steps=100000")
    job, private = run.start(), []
    for step in (40, 140):
        run.wait_for_step(step)
        private.append(np.array([each.memory_full_info().uss for each in psutil.Process(job.ranks[0].pid).children()]))
    os.kill(job.ranks[0].pid, 15)
    job.wait().succeeded()
    assert len(private[0]) == 4
    assert (private[1] - private[0]).max() < 4e6


def test_packed_shards_hold_the_same_samples_for_every_reader(tmp_path):
    voice = speak("abcd abcd", rate=22050)
    soundfile.write(tmp_path / "stereo.wav", np.stack([voice, voice[::-1]], 1), 22050)
    soundfile.write(tmp_path / "mono.mp3", voice, 22050)
    rows = [
        {"id": "../v1.2/你", "audio": "stereo.wav", "text": "mixed", "speaker": "s"},
        {"id": "part", "audio": "stereo.wav", "start": 0.3, "duration": 0.5, "channel": 1, "text": "one part"},
        {"id": "mp3", "audio": "mono.mp3", "text": "copied", "language": "de"},
    ]
    data, out = write_rows(tmp_path / "m.jsonl", [*rows, {"id": "gone", "audio": "gone.wav"}]), tmp_path / "out"
    command("pack", data, out).refused("gone", "--skip-unusable")
    command("pack", data, out, "--skip-unusable", "--shard-size", 2).succeeded()
    command("pack", data, out).refused("exists")
    for path in (out, out / "data.list"):
        packed = {each.id: each for each in read(path)}
        for original in read(data)[:3]:
            assert packed[original.id][2:7] == original[2:7]
            np.testing.assert_array_equal(load(packed[original.id].audio), load(original.audio))
    shards = (out / "data.list").read_text().split()
    samples = list(webdataset.WebDataset(shards, shardshuffle=False))
    assert sorted(each["txt"].decode() for each in samples) == sorted(row["text"] for row in rows)
    assert all(len(each.keys() & {"wav", "flac", "mp3"}) == 1 for each in samples)
    for shard in shards:  # WeNet streams the members, and ends a key at its last dot
        with tarfile.open(shard, "r|*") as tar:
            keys = [member.name.rpartition(".")[0] for member in tar]
        assert keys[::3] == keys[1::3] == keys[2::3]


def test_training_from_shards_resumes_exactly(tmp_path, train_set):
    command("pack", train_set, tmp_path / "shards", "--shard-size", 3).succeeded()
    settings = ("data.shard_window=2", "data.sort_pool=6", "train.max_epoch=2", "model.dropout=0", "optim.lr=1e-3")
    unbroken = Run(tmp_path / "unbroken", tmp_path / "shards", *settings).train()
    run = Run(tmp_path / "run", tmp_path / "shards", *settings).train(fault="SIGTERM:3")
    wider = Run(shutil.copytree(run.folder, tmp_path / "wider"), tmp_path / "shards", *settings).train(processes=3)
    assert wider.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-4)
    assert_identical(run.train(f"data.train={(tmp_path / 'shards').rename(tmp_path / 'moved')}"), unbroken)


def test_threads_that_open_new_data_together_share_one_index(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(16_000), 16_000)
    manifest = tmp_path / "rows.jsonl"
    manifest.write_text("".join(json.dumps({"id": f"u{n}", "audio": "a.wav", "text": "a"}) + "\n" for n in range(300)))
    with ThreadPoolExecutor(4) as pool:
        opening = [pool.submit(cache.open_index, str(manifest), ReadOptions(), tmp_path) for _ in range(4)]
    assert len({each.result().folder for each in opening}) == 1
