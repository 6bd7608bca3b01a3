"""What ranks send each other, and when."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode

from asr_train.checkpoint.states import Snapshot
from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.exchange import Exchange
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.engine.states import OptimizerTensors
from asr_train.models.families.conformer import Conformer
from tests.support.batches import TOKENIZER, batch_of, supervised_gradient
from tests.support.harness import Job, Run, assert_identical, compose_config


def new_engine(*settings):
    config = compose_config(settings)
    torch.manual_seed(0)
    return create_engine(Conformer(config.model, TOKENIZER), EngineSetup(config, "fp32", 1.0, 1), Ranks(cpu=True))


def check_buckets():
    engine, events = new_engine("model=conformer_small"), []

    def reduce(state, bucket):
        events.append(len(bucket.buffer()))
        return allreduce_hook(state, bucket)

    engine.wrapped.register_comm_hook(None, reduce)
    engine.model.encoder.layers[1].norm.weight.register_hook(lambda _: events.append("the second block"))
    steps = []
    for _ in range(3):
        supervised_gradient(engine, [batch_of(["ab", "dab c"])])
        engine.update(1e-3)
        steps.append(events.copy())
        events.clear()
    assert steps[0] == steps[1] == steps[2]
    assert len(steps[0]) - 1 == 4
    assert steps[0].index("the second block") >= 1  # of four: a bucket has left when half the pass is still to do
    close_process_group()


def test_ddp_has_fixed_buckets_and_reduces_the_first_during_the_backward_pass():
    Job(check_buckets, processes=2).wait().succeeded()


def test_several_buckets_resume_bit_for_bit_on_three_ranks(tmp_path, train_set):
    settings = ("model.width=128", "model.feed_forward=512", "train.max_steps=4")  # 3 MB
    run = Run(tmp_path / "run", train_set, *settings).train(processes=3, fault="SIGTERM:2")
    assert run.steps() == [2]
    assert_identical(run.train(processes=3), Run(tmp_path / "whole", train_set, *settings).train(processes=3))


class Traffic(TorchDispatchMode):
    """Counts the values that this rank receives, and refuses collectives that would give all ranks everything."""

    def __init__(self):
        super().__init__()
        self.received = 0

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if "c10d" in operator.namespace:
            assert operator.overloadpacket in (torch.ops.c10d.send, torch.ops.c10d.recv_), operator
            self.received += arguments[0][0].numel() * (operator.overloadpacket is torch.ops.c10d.recv_)
        return operator(*arguments, **keywords or {})


def check_traffic(setting):
    engine, snapshot_share = new_engine("optim=muon", setting), (1 / 3) * (2 / 3)
    supervised_gradient(engine, [batch_of(["ab", "dab c"])])
    engine.update(1e-3)
    with Traffic() as muon:
        engine.optimizer.finish_update(engine, 1e-3)
    with Traffic() as save:
        (snapshot := Snapshot(OptimizerTensors(engine), engine.ranks)).take()
    # A rank receives two thirds of its third of the tensors; for Muon also its part of the other two thirds.
    matrices, state = (
        sum(each.numel() for each in shapes.values()) for shapes in (engine.optimizer.matrices, snapshot.state.shapes)
    )
    assert muon.received / matrices == pytest.approx(2 * snapshot_share, rel=0.15)
    assert save.received / state == pytest.approx(snapshot_share, rel=0.05)
    assert len({each.untyped_storage().data_ptr() for each in snapshot.tensors.values()}) == 1
    dist.barrier()
    close_process_group()


@pytest.mark.parametrize("engine", ["fsdp=full", pytest.param("deepspeed=zero3", marks=pytest.mark.slow)])
def test_muon_and_saves_send_each_tensor_to_one_rank(engine):
    Job(check_traffic, engine, processes=3).wait().succeeded()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["fsdp=none", "fsdp=full", "deepspeed=zero2", "deepspeed=zero3"])
def test_muon_on_gpus_follows_the_cpu(tmp_path, train_set, engine):
    """Only the last step is logged, so nothing else makes the streams wait for each other."""
    settings = ("tf32=false", "train.max_steps=6", "train.log_interval=6")
    expected = Run(tmp_path / "cpu", train_set, *settings).train()
    run = expected.again(tmp_path / "gpu", engine, "device=cuda").train(processes=min(3, torch.cuda.device_count()))
    assert run.column("loss") == pytest.approx(expected.column("loss"), rel=2e-3)


def check_broadcasts():
    ranks = Ranks(cpu=True)
    shapes = {f"matrix {size}": torch.Size([size, 3]) for size in range(1, 8)}
    owners = {name: place % 2 for place, name in enumerate(shapes)}  # the third rank owns none
    values = {name: torch.arange(float(shape.numel())).view(shape) + shape[0] for name, shape in shapes.items()}
    exchange = Exchange(ranks, shapes, {name: range(shape.numel()) for name, shape in shapes.items()})
    with torch.profiler.profile() as profile:
        parts = exchange.distribute({name: values[name] for name in values if owners[name] == ranks.rank}, owners)
    assert {name: each.tolist() for name, each in parts.items()} == {
        name: each.flatten().tolist() for name, each in values.items()
    }
    assert [each.name for each in profile.events()].count("c10d::broadcast_") == 2
    close_process_group()


def test_each_owner_broadcasts_all_of_its_matrices_at_once():
    Job(check_broadcasts, processes=3).wait().succeeded()
