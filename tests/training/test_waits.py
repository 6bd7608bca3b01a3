"""What a GPU would wait for in a step, counted on the CPU."""

import json
import re
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from asr_train.cli.main import train_main
from asr_train.engine.config import EngineConfig
from asr_train.engine.wrapper import AutocastWrapper, adapt_blocks
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.families.conformer import Conformer
from asr_train.objectives.contract import Supervised
from asr_train.training.step import _share_of_loss
from tests.support.batches import TOKENIZER, batch_of, new_batch, new_model
from tests.support.harness import Job, PlainRun


class CtcWithoutValues(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.overloadpacket is torch.ops.aten._ctc_loss:
            return arguments[0].new_empty(arguments[0].shape[1]), arguments[0].new_empty(1)
        if operator.overloadpacket is torch.ops.aten._ctc_loss_backward:
            return torch.empty_like(arguments[1])
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("family", ["hybrid", "transducer", "whisper"])
def test_a_micro_batch_reads_nothing_back_from_the_device(hub, family):
    """The meta device has no values, so reading one raises, as does a feature or mask that was left on the host."""
    model = new_model(hub, family, "model.specaugment.time_warp=5", "model.dropout=0.1").train().to("meta")
    batch = new_batch(model).to(torch.device("meta"))
    denominators = dict.fromkeys(model.counts(batch), 1.0)
    with CtcWithoutValues():
        loss, _, _ = _share_of_loss(Supervised(), None, denominators, 1, model, batch)
        loss.backward()
    assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


def count_calls(arguments):
    """Prints how often each of steps 3 to 5 ran a collective and read a value back.

    The process group numbers its collectives, so those that DDP starts from C++ for the gradients count too.
    """
    from asr_train.training.monitoring.reporter import Reporter

    reads, marks, item = Counter(), [], torch.Tensor.item
    torch.Tensor.item = lambda tensor: (reads.update(["item"]), item(tensor))[1]
    Reporter.step = lambda *_: marks.append((dist.group.WORLD._get_sequence_number_for_group(), reads["item"]))
    train_main(arguments)
    sys.stdout.write(json.dumps(np.diff(marks, axis=0)[1:4].tolist()) + "\n")  # one write, as the ranks share a file


@pytest.mark.parametrize(("settings", "collectives"), [("train.accum_grad=3", 3), ("train.barrier=false", 2)])
def test_a_step_has_one_collective_beside_its_gradients_and_barrier(tmp_path, train_set, settings, collectives):
    """This model's gradients fill a single bucket, and the one value read back is their norm."""
    run = PlainRun(tmp_path, train_set, "train.max_steps=6", "train.log_interval=100", settings)
    run.train(processes=2, entry=count_calls)
    printed = [json.loads(each) for each in re.findall(r"\[\[.*?\]\]", run.last.out)]
    assert printed == [[[collectives, 1]] * 3] * 2


def count_graphs():
    from torch._dynamo.utils import counters

    model = Conformer(ConformerConfig(mel_bins=16, width=16, layers=3, decoder_layers=2, ctc_weight=0.5), TOKENIZER)
    adapt_blocks(AutocastWrapper(model, torch.float32), EngineConfig(compile=True, compile_backend="eager"))
    graphs = []
    for step in range(24):
        batch = batch_of(["abcd abcd dcba abcd dcba abcd"[: 3 + step]] * (2 + step % 3))
        sum(term.sums.sum() for term in model.losses(replace(batch, seed=step)).values()).backward()
        graphs.append(counters["stats"]["unique_graphs"])
    print(graphs, file=sys.stderr)
    assert not counters["graph_break"]
    assert set(graphs) == {2}  # one for the encoder and one for the decoder, whatever the shapes


@pytest.mark.slow
def test_compiled_blocks_have_no_graph_breaks_and_stop_recompiling():
    Job(count_graphs).wait().succeeded()
