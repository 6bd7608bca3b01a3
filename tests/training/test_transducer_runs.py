"""A streaming transducer keeps the promise: the split, the engine and interruptions do not change its run."""

import signal

import pytest
import torch

from tests.support.corpora import add_clip, speak, tone_corpus
from tests.support.harness import STREAMING, PlainRun, assert_identical, command, counts
from tests.support.marks import exhaustive_but

ENGINES = [
    "train.accum_grad=3",
    "fsdp=full",
    "deepspeed=zero2",
    "deepspeed=zero3",
    "compile=true compile_backend=eager",
]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, train_set, valid_set):
    settings = (*STREAMING, "model.dropout=0", "optim.lr=1e-3", "train.max_steps=6", "decoding.chunk_ms=160")
    return PlainRun(tmp_path_factory.mktemp("reference"), train_set, f"data.valid={valid_set}", *settings).train()


@pytest.mark.slow
@pytest.mark.xdist_group("transducer")
@pytest.mark.parametrize("engine", exhaustive_but(ENGINES, "train.accum_grad=3", "fsdp=full", "deepspeed=zero3"))
def test_any_split_and_engine_gives_the_same_losses_and_scores(tmp_path, reference, engine):
    run = reference.again(tmp_path, *engine.split()).train(processes=2)
    for key in ("loss", "loss_transducer", "loss_simple", "loss_ctc", "grad_norm"):
        assert run.column(key) == pytest.approx(reference.column(key), rel=1e-4)
    assert run.column("loss", "valid") == pytest.approx(reference.column("loss", "valid"), rel=1e-4)
    assert [*map(counts, run.rows("valid"))] == [*map(counts, reference.rows("valid"))] != []


def test_it_resumes_bit_for_bit_within_its_warm_up(tmp_path, train_set):
    unbroken = PlainRun(
        tmp_path / "unbroken", train_set, *STREAMING, "train.max_steps=10", "checkpoint.interval=2"
    ).train()
    run = unbroken.again(tmp_path / "run")
    assert run.attempt(fault="SIGKILL:5").status == -signal.SIGKILL
    assert_identical(run.train(), unbroken)
    first, last = unbroken.rows()[0], unbroken.rows()[-1]
    for row, (pruned, simple) in ((first, (0.1 + 0.9 / 8, 1 - 0.5 / 8)), (last, (1, 0.5))):
        parts = row["loss_ctc"] + pruned * row["loss_transducer"] + simple * row["loss_simple"]
        assert row["loss"] == pytest.approx(0.5 * parts)


def test_its_vocabulary_grows_and_keeps_the_blank(tmp_path, streaming):
    data = tone_corpus(tmp_path / "data", 4)
    add_clip(data, "new", "ab e", speak("ab a"))
    model = ("model.family=conformer", *STREAMING, "model.deep_subsampling=true")
    settings = (*model, f"init_from.path={streaming.folder}", "optim.lr=1e-9")
    grown, before = PlainRun(tmp_path / "run", data, *settings).train("train.max_steps=1"), streaming.final()
    for name in ("embedding.weight", "output.bias", "simple_encoder.weight", "simple_predictor.weight"):
        torch.testing.assert_close(
            grown.final()[f"transducer.{name}"][[0, 1, 2, 3, 4, 6]], before[f"transducer.{name}"]
        )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("model=conformer model.transducer.width=8", "leave the transducer untrained"),
        ("model=conformer model.transducer.prune_range=3", "need a transducer"),
        ("model.chunks.left_ms=400", "model.streaming=true"),
        ("model=transducer_tiny model.ctc_weight=0 model.consistency_weight=0.1", "acts on CTC"),
        ("model.streaming=true model.chunks.shortest_ms=2000", "longest_ms"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, words):
    command("train", "--cfg", "job", "data.train=x", *settings.split()).refused(words)
