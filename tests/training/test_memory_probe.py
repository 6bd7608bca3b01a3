"""What train.accum_grad=auto expects a micro-batch to take, against what it then takes."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.models.families.conformer import Conformer
from asr_train.objectives.contract import Supervised
from asr_train.text.tokenizers import CharacterTokenizer
from asr_train.training.memory import activation_bytes
from tests.support.batches import batch_of, supervised_gradient
from tests.support.harness import Job, compose_config


def memory_of(values):
    """The bytes of each storage. One of oneDNN's tensors shows none, so an object that lives with it stands in."""
    found = {}
    for each in tree_leaves(values):
        if isinstance(each, torch.Tensor) and each.is_mkldnn:
            found[vars(each).setdefault("owner", torch.UntypedStorage())] = each.numel() * each.element_size()
        elif isinstance(each, torch.Tensor):
            found[each.untyped_storage()] = each.untyped_storage().nbytes()
    return found


class PeakMemory(TorchDispatchMode):
    """Of the storages that operators make while it is active."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        result = operator(*arguments, **keywords or {})
        given = memory_of(arguments)
        self.live.update({owner: size for owner, size in memory_of(result).items() if owner not in given})
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def new_engine(classes, settings):
    config = compose_config(settings)
    model = Conformer(config.model, CharacterTokenizer([chr(0x4E00 + number) for number in range(classes)]))
    return create_engine(model, EngineSetup(config, "fp32", 1.0, 1), Ranks(True, config.is_sharding))


def check_estimate(classes, settings):
    engine, batch = (
        new_engine(classes, ["model.width=32", "model.feed_forward=256", "model.layers=8", *settings]),
        batch_of(["ab cd" * 4] * 8),
    )
    expected = activation_bytes(engine, Supervised(), batch) + engine.gradient_bytes()
    with PeakMemory() as memory:
        supervised_gradient(engine, [replace(batch, seed=1)])
    assert 0.8 < expected / memory.peak < 1.3, (expected, memory.peak)


@pytest.mark.parametrize(("classes", "settings"), [(30, []), (8_000, []), (30, ["activation_checkpointing=true"])])
def test_the_estimate_covers_a_heads_loss_and_recomputation(classes, settings):
    Job(check_estimate, classes, settings).wait().succeeded()


def check_sharded_gradients(setting):
    engine = new_engine(30, ["model=conformer", "model.width=32", "model.layers=32", setting])
    assert 0.5 < engine.gradient_bytes() / (4 * sum(shape.numel() for shape in engine.shapes.values())) < 0.7
    close_process_group()


@pytest.mark.parametrize("engine", ["fsdp=full", pytest.param("deepspeed=zero3", marks=pytest.mark.slow)])
def test_a_sharded_rank_reserves_its_part_of_the_gradients_and_a_few_blocks(engine):
    Job(check_sharded_gradients, engine, processes=2).wait().succeeded()
