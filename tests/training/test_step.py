"""The step, through whole training runs."""

import math

import numpy as np
import pytest
import torch

from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import Utterance
from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks
from asr_train.models.families.conformer import Conformer
from asr_train.models.store.loading import open_model
from tests.support.batches import TOKENIZER, batch_of, distance, plain_loss, plain_optimizer, supervised_gradient
from tests.support.corpora import add_clip, read_rows, speak, tone_corpus, write_rows
from tests.support.harness import SMALL, Job, PlainRun, Run, compose_config

HYBRID = ("model.dropout=0", "model.decoder_layers=1", "model.ctc_weight=0.3")


def test_any_split_gives_the_same_losses_and_norms(tmp_path, train_set):
    settings = (*HYBRID, "train.max_steps=12", "schedule.warmup_steps=10", "optim.lr=1e-3")
    whole = PlainRun(tmp_path / "1x1", train_set, *settings).train()
    assert np.argmax(whole.column("lr")) + 1 == 10
    for accumulation in (2, 3):
        split = PlainRun(tmp_path / f"2x{accumulation}", train_set, *settings)
        split.train(f"train.accum_grad={accumulation}", processes=2)
        for key in ("loss", "loss_ctc", "loss_attention", "grad_norm"):
            assert split.column(key) == pytest.approx(whole.column(key), rel=1e-4)
        for key in ("lr", "utterances", "audio_seconds"):
            assert split.column(key) == whole.column(key)


def test_the_same_product_gives_the_same_dropout(tmp_path, train_set):
    one = Run(tmp_path / "one", train_set, "model.dropout=0.1").train("train.max_steps=5", "train.accum_grad=2")
    two = one.again(tmp_path / "two").train("train.max_steps=5", processes=2)
    assert two.column("grad_norm") == pytest.approx(one.column("grad_norm"), rel=1e-4)


def test_two_ranks_of_three_micro_batches_match_a_plain_loop(tmp_path, train_set):
    import soundfile

    plain = ("data.augment.speeds=[1]", "model.specaugment.frequency_masks=0", "model.specaugment.time_width=0")
    settings = (*HYBRID, *plain, "schedule=constant", "schedule.warmup_steps=0", "train.grad_clip=1", "optim.lr=1e-3")
    start = PlainRun(tmp_path / "start", train_set, *settings).train("train.max_steps=1")
    run = PlainRun(tmp_path / "run", train_set, *settings, f"init_from.path={start.folder}")
    run.train("train.max_steps=8", "train.accum_grad=3", processes=2, fault=f"{tmp_path}/seen:*")

    model = open_model(start.folder / "final", trust_code=True)[0].train()
    optimizer, texts = plain_optimizer(model, 1e-3), {row["id"]: row["text"] for row in read_rows(train_set)}
    for logged in run.rows():
        ids = [key for part in read_rows(tmp_path / "seen") if part["step"] == logged["step"] for key in part["ids"]]
        clips = [torch.from_numpy(soundfile.read(train_set.parent / f"{key}.wav", dtype="float32")[0]) for key in ids]
        rows = [
            Row(Utterance(k, None), len(c), model.tokenizer.encode(texts[k])) for k, c in zip(ids, clips, strict=True)
        ]
        loss = plain_loss(model, Batch.of(clips, rows))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def new_engine(*settings):
    config = compose_config([*SMALL, *HYBRID, *settings])
    torch.manual_seed(0)
    return create_engine(Conformer(config.model, TOKENIZER), EngineSetup(config, "fp32", 0, 2), Ranks(cpu=True))


def check_short_and_long_targets():
    texts, gradients = ["ab", "abcd " * 10], []
    for batches in ([batch_of(texts)], [batch_of([text]) for text in texts]):
        engine = new_engine()
        losses = supervised_gradient(engine, batches)
        assert losses.counts.flatten().tolist() == [52, 54]
        gradients.append([weight.grad for weight in engine.model.parameters()])
    assert distance(*gradients) < 1e-5


def test_targets_of_2_and_50_tokens_give_one_gradient_however_they_are_batched():
    Job(check_short_and_long_targets).wait().succeeded()


def check_synchronisation():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    engine, reduced = new_engine(), []

    def count(group, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    engine.wrapped.register_comm_hook(None, count)
    supervised_gradient(engine, [batch_of(["ab"]), batch_of(["cd"]), batch_of(["da"])])
    assert sum(reduced) == sum(weight.numel() for weight in engine.model.parameters())


def test_gradients_are_synchronised_once_a_step():
    Job(check_synchronisation, processes=2).wait().succeeded()


def test_a_nan_on_one_rank_is_skipped_by_all(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "checkpoint.interval=1").train(
        "train.max_steps=4", processes=2, fault="nan:3:1"
    )
    assert run.column("skipped_steps") == [0, 0, 1, 1]
    torch.testing.assert_close(run.weights(3), run.weights(2), rtol=0, atol=0)
    assert not torch.equal(run.weights(4)["ctc.bias"], run.weights(3)["ctc.bias"])


def test_nan_in_every_step_stops_the_run_and_keeps_its_checkpoint(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set, "train.max_nonfinite_steps=3").train("train.max_steps=2")
    good = run.weights(2)
    run.attempt("train.max_steps=50", processes=2, fault="nan:*:1").refused("3 steps in a row", "step 5, held: train")
    assert run.steps() == [2]
    torch.testing.assert_close(run.weights(2), good)


def test_unalignable_clips_are_skipped_and_leave_the_others_alone(tmp_path):
    data = tone_corpus(tmp_path / "data", 12)
    settings = ("train.max_epoch=2", "data.augment.speeds=[1]")
    clean = PlainRun(tmp_path / "clean", data, *settings).train()
    add_clip(data, "aaa", "aaa", speak("a")[:2800])  # 4 frames, where "a_a_a" needs 5
    run = PlainRun(tmp_path / "run", data, *settings).train()
    assert run.rows() == clean.rows()
    assert [(row["step"], row["id"]) for row in read_rows(run.folder / "skipped.jsonl")] == [(0, "aaa")]

    add_clip(data, "tight", "aaa", speak("a")[:3000])  # 5 frames, and 4 when sped up
    fast = PlainRun(tmp_path / "fast", data).train("train.max_epoch=2", "data.augment.speeds=[1.1]")
    assert [row["id"] for row in read_rows(fast.folder / "skipped.jsonl")] == ["aaa"]  # it keeps its own speed
    assert sum(fast.column("utterances")) == 26
    assert fast.column("skipped_steps")[-1] == 0


def test_empty_transcripts_give_a_finite_loss(tmp_path):
    data = tone_corpus(tmp_path / "data", 6)
    write_rows(data, [row | {"text": ""} for row in read_rows(data)])
    run = PlainRun(tmp_path / "run", data, *HYBRID).train("train.max_steps=3")
    assert all(0 < value < math.inf for value in run.column("loss") + run.column("grad_norm"))
