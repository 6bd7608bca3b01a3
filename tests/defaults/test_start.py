"""A run never hands over a model that is worse than its start."""

import json
import random

import pytest
import torch

from tests.support.corpora import read_rows, write_rows
from tests.support.harness import PlainRun, command, counts


@pytest.fixture(scope="module")
def mislabelled(once, train_set):
    def write(folder):
        rows = [row | {"audio": str(train_set.parent / row["audio"])} for row in read_rows(train_set)]
        texts = random.Random(0).sample([row["text"] for row in rows], len(rows))
        return write_rows(folder / "train.jsonl", [row | {"text": text} for row, text in zip(rows, texts, strict=True)])

    return once("mislabelled", write)


@pytest.mark.parametrize(
    ("engine", "processes"),
    [
        ("fsdp=none", 1),
        pytest.param("fsdp=full", 2, marks=pytest.mark.slow),
        pytest.param("deepspeed=zero3", 2, marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_the_start_is_handed_over_if_nothing_beats_it(tmp_path, trained, mislabelled, valid_set, engine, processes):
    settings = (f"init_from.path={trained.folder}", f"data.valid={valid_set}", "train.validate_first=auto", engine)
    run = PlainRun(tmp_path, mislabelled, "model.family=conformer", *settings, "optim.lr=0.1", "train.max_steps=12")
    result = run.train(processes=processes).result()
    torch.testing.assert_close(run.final(), trained.final(), rtol=0, atol=0)
    assert result["candidates"]["best"]["cer"] > result["final"]["cer"] == result["start"]["cer"]
    assert (result["chosen_as"], result["verdict"]) == ("start", "worse")
    assert "Nothing that was trained beats the starting model, so final/ holds its weights" in run.last.err
    evaluated = json.loads(command("evaluate", run.folder, valid_set, "--json").succeeded().out)
    assert counts(evaluated) == counts(result["final"])
