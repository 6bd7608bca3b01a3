"""The recipes and benchmarks, for a step or two."""

import os
import shutil

import numpy as np
import pysubs2
import pytest
import soundfile

from tests.support.corpora import read_rows, speak
from tests.support.harness import CHECKOUT, finish, program

pytestmark = pytest.mark.slow


def recipe(name, folder, *arguments):
    return finish(program("bash", CHECKOUT / "egs" / name / "run.sh", "--output-dir", folder, *arguments))


def recipe_on_one_core(name, folder, *arguments):
    confined = ("env", "-u", "OMP_NUM_THREADS", "taskset", "--cpu-list", min(os.sched_getaffinity(0)))
    return finish(program(*confined, "bash", CHECKOUT / "egs" / name / "run.sh", "--output-dir", folder, *arguments))


def test_the_an4_recipe_runs_through(tmp_path, real_data):
    outcome = recipe("an4", tmp_path, "--corpus", real_data / "an4", "model=conformer_tiny", "train.max_steps=2")
    assert "in 773 words" in outcome.succeeded().out
    train, valid, test = (read_rows(tmp_path / "data" / f"{name}.jsonl") for name in ("train", "valid", "test"))
    assert (len(train) + len(valid), len(test)) == (948, 130)
    assert not {row["speaker"] for row in train} & {row["speaker"] for row in valid}


def test_the_fsdd_recipe_keeps_the_official_test_set(tmp_path, real_data):
    recipe("fsdd", tmp_path, "--corpus", real_data / "fsdd", "--stop-stage", 1).succeeded()
    takes = [int(row["id"].rpartition("_")[2]) for row in read_rows(tmp_path / "data" / "test.jsonl")]
    assert (len(takes), max(takes)) == (300, 4)
    assert not (tmp_path / "train.log").exists()


def test_recipes_refuse_bad_options(tmp_path):
    recipe("an4", tmp_path, "--corpus", tmp_path).refused("an4_train.transcription is missing")
    recipe("an4", tmp_path, "--stag", 1).refused("unknown option")


def test_the_aishell_recipe_reads_the_public_layout_and_starts_no_more_threads_than_it_has_cores(tmp_path):
    corpus, lines = tmp_path / "data_aishell", []
    (corpus / "transcript").mkdir(parents=True)
    for split, speaker in (("train", "S0002"), ("dev", "S0724"), ("test", "S0764")):
        (folder := tmp_path / "unpacked" / split / speaker).mkdir(parents=True)
        for number in range(3):
            soundfile.write(folder / f"BAC009{speaker}W{number}.wav", speak("abcd", number), 16000)
        lines += [f"BAC009{speaker}W{number} 你好  世界\n" for number in range(2)]
        (corpus / "wav").mkdir(exist_ok=True)
        shutil.make_archive(corpus / "wav" / speaker, "gztar", tmp_path / "unpacked", f"{split}/{speaker}")
    (corpus / "transcript" / "aishell_transcript_v0.8.txt").write_text("".join(lines))
    small = ("model=conformer_tiny", "train.max_steps=1", "device=cpu")
    outcome = recipe_on_one_core("aishell", tmp_path / "run", "--corpus", corpus, *small).succeeded()
    assert "with 1 thread(s)" in outcome.err
    assert "3 recordings have no transcript" in outcome.err
    assert "2 utterances" in outcome.out
    assert [row["text"] for row in read_rows(tmp_path / "run/data/test.jsonl")] == ["你好世界"] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "corpus"), [("librispeech", "librispeech"), ("commonvoice", "commonvoice/zh-CN")])
def test_recipes_run_on_real_samples(tmp_path, real_data, name, corpus):
    small = ("model=conformer_tiny", "train.max_steps=1", "data.step_seconds=20")
    assert "CER" in recipe(name, tmp_path, "--corpus", real_data / corpus, *small).succeeded().out


@pytest.mark.exhaustive
def test_the_subtitles_recipe_goes_from_plain_text_to_subtitles_and_an_export(tmp_path, real_data):
    transcript = next(real_data.glob("librispeech/**/7367-86737.trans.txt"))
    said = dict(line.split(" ", 1) for line in transcript.read_text().splitlines()[:7])
    clips = [soundfile.read(transcript.parent / f"{key}.flac")[0] for key in said]
    (corpus := tmp_path / "corpus").mkdir()
    soundfile.write(corpus / "talk.flac", np.concatenate(clips), 16000)
    soundfile.write(corpus / "new.flac", clips[0], 16000)
    (corpus / "talk.txt").write_text(" ".join(said.values()).lower())
    recipe("subtitles", out := tmp_path / "out", "--corpus", corpus).refused("model.language")
    recipe("subtitles", out, "--corpus", corpus, "model.language=en", "train.max_steps=1").succeeded()
    assert len(read_rows(out / "data/cuts.jsonl")) > 5
    assert pysubs2.load(out / "subtitles/talk.srt")[-1].end > 40_000
    assert len(pysubs2.load(out / "subtitles/new.srt")) > 0
    assert (out / "faster-whisper/model.bin").is_file()


@pytest.mark.exhaustive
def test_the_gpu_benchmark_runs_in_small():
    table = finish(program("python", CHECKOUT / "benchmarks/gpu.py", "--device", "cpu", "--tiny")).succeeded().out
    assert [float(line.split("|")[2]) > 0 for line in table.splitlines()[-6:]] == [True] * 6


@pytest.mark.exhaustive
def test_the_open_vocabulary_recipe_prints_its_test_rates(tmp_path, real_data):
    recipe("librispeech_3h", tmp_path).refused("--corpus")
    small = ("model=transducer_tiny", "train.max_steps=1")
    printed = recipe("librispeech_3h", tmp_path, "--corpus", real_data / "librispeech-3h", *small).succeeded().out
    assert all(word in printed for word in ("test: CER", "test_lm: CER", "78 utterances"))


def test_the_data_benchmark_runs_in_small(tmp_path):
    arguments = (tmp_path, "--utterances", 2000, "--tasks", "restore")
    assert (
        "restore: seconds"
        in finish(program("python", CHECKOUT / "benchmarks/data_scale.py", *arguments)).succeeded().out
    )


@pytest.mark.exhaustive
def test_the_streaming_recipe_goes_as_far_as_sherpa_onnx(tmp_path, real_data):
    small = ("--corpus", real_data / "an4", "--processes", 1, "model.layers=1", "train.max_steps=2")
    printed = recipe("an4_streaming", tmp_path, *small).succeeded().out
    assert "test_320ms: WER" in printed and "320ms: 130 of 130 transcripts are ours" in printed


def test_the_recipe_for_a_new_language_tests_on_other_speakers(tmp_path, real_data):
    recipe("commonvoice_parakeet", tmp_path, "--corpus", real_data / "commonvoice/fa", "--stop-stage", 1).succeeded()
    train, test = (read_rows(tmp_path / "data" / f"{name}.jsonl") for name in ("train", "test"))
    assert len(test) == 31 and not {row["speaker"] for row in train} & {row["speaker"] for row in test}
