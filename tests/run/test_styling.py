"""A fine-tune's labels in its starting model's style."""

import json
import shutil

import pytest
import torch

from tests.support.corpora import read_rows, write_rows
from tests.support.harness import PlainRun, assert_identical, command, counts


def in_capitals(folder, manifest):
    rows = read_rows(manifest)
    changed = [row | {"audio": str(manifest.parent / row["audio"]), "text": row["text"].upper()} for row in rows]
    return write_rows(folder / manifest.name, changed)


@pytest.fixture(scope="module")
def restyled(once, trained, train_set, valid_set):
    """Its start writes in lower case, and its labels are in capitals."""

    def train(folder):
        settings = (f"init_from.path={trained.folder}", f"data.valid={in_capitals(folder, valid_set)}")
        run = PlainRun(folder / "run", in_capitals(folder, train_set), "model.family=conformer", *settings)
        run.settings += ["text.style=auto", "train.max_steps=6"]
        return run.train()

    return once("restyled", train)


def test_the_run_is_that_of_labels_in_the_models_style(tmp_path, restyled, train_set, valid_set):
    plain = restyled.again(tmp_path, f"data.train={train_set}", f"data.valid={valid_set}").train()
    torch.testing.assert_close(restyled.final(), plain.final(), rtol=0, atol=0)
    assert restyled.column("loss", "valid") == plain.column("loss", "valid")
    label = read_rows(train_set)[0]["text"]
    assert f"'{label.upper()}' becomes '{label}'" in restyled.last.err.replace('"', "'")
    assert "becomes" not in plain.last.err


def test_error_rates_are_of_the_given_labels(restyled, valid_set):
    given = restyled.folder.parent / valid_set.name
    evaluated = json.loads(command("evaluate", restyled.folder, given, "--json").succeeded().out)
    assert counts(evaluated) == counts(restyled.result()["final"])
    assert evaluated["plain_cer"] < 50 < evaluated["cer"]


def test_given_labels_are_trained_on_as_they_are(tmp_path, restyled):
    run = restyled.again(tmp_path, "text.style=given").train()
    assert "becomes" not in run.last.err
    assert run.result()["final"]["cer"] < 50 < restyled.result()["final"]["cer"]  # it writes capitals


def test_a_resumed_run_needs_its_labels_and_not_its_start(tmp_path, restyled, trained):
    start = shutil.copytree(trained.folder / "final", tmp_path / "start")
    run = restyled.again(tmp_path / "run", f"init_from.path={start}").train(fault="SIGTERM:3")
    shutil.rmtree(start)
    labels = run.folder / "model_labelled/train-0.restyled.jsonl"
    stored = labels.read_text()
    labels.write_text(stored.lower())
    run.attempt().refused(labels, "has changed")
    labels.write_text(stored)
    elsewhere = run.again(tmp_path / "elsewhere").train(f"resume={run.checkpoint()}")
    torch.testing.assert_close(elsewhere.weights(), restyled.weights(), rtol=0, atol=0)
    assert_identical(run.train(), restyled)


@pytest.mark.slow
def test_whisper_gives_capitals_its_case_and_punctuation_on_any_number_of_ranks(tmp_path, real_data):
    corpus = real_data / "librispeech-3h"
    rows = [row | {"audio": str(corpus / row["audio"])} for row in read_rows(corpus / "dev.jsonl")]
    data = write_rows(tmp_path / "train.jsonl", sorted(rows, key=lambda row: len(row["text"]))[:4])
    labels = []
    for processes in (1, 2):
        run = PlainRun(
            tmp_path / str(processes), data, "text.style=auto", f"data.cache_dir={tmp_path}/{processes}-cache"
        )
        run = run.with_model("model=whisper", "model.language=en", "model.join_share=0")
        run.train("train.max_steps=1", "data.step_seconds=8", processes=processes)
        labels.append(read_rows(run.folder / "model_labelled/train-0.restyled.jsonl"))
    assert labels[0] == labels[1]
    assert len(labels[0]) == 4
    for row in labels[0]:
        assert not row["text"].isupper()
        assert "".join(each for each in row["text"].upper() if each not in ".,?!;:") == row["given"]
    assert sum(row["text"][-1] in ".?!" for row in labels[0]) >= 3
