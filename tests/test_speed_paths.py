"""What makes a step fast must not change its result, and what a GPU pays for is counted on the CPU."""

import copy
import json
import sys
from collections import Counter
from dataclasses import replace

import pytest
import soundfile
import torch
import torch.distributed as dist
import torch.nn.functional as F
from corpora import read_rows
from engine_contract import TOKENIZER, batch_of
from harness import CHECKOUT, Job, Run, assert_identical, finish, program
from test_objective_formulas import new_batch, new_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from asr_train.audio.specaugment import SpecAugmentConfig, spec_augment
from asr_train.cli.main import train_main
from asr_train.core.batch import Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.loader import Hand, Work, loading
from asr_train.engine.config import EngineConfig
from asr_train.engine.root import adapt_blocks
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.layers import Dropout, attend
from asr_train.models.conformer.model import Conformer
from asr_train.models.conformer.subsampling import Subsampling
from asr_train.objectives.supervised import Supervised
from asr_train.training.step import _share_of_loss


@pytest.mark.parametrize("rate", [2, 4, 8])
@pytest.mark.parametrize(("frames", "bins", "channels"), [([37, 20, 1], 13, 3), ([900, 451, 2], 80, 16), ([8], 4, 1)])
def test_the_fused_subsampling_equals_plain_convolutions_of_each_clip(rate, frames, bins, channels):
    torch.manual_seed(0)
    ours = Subsampling(ConformerConfig(mel_bins=bins, subsampling=rate, subsampling_channels=channels, width=8))
    plain = copy.deepcopy(ours)
    features = (
        torch.randn(len(frames), frames[0], bins) * (torch.arange(frames[0]) < torch.tensor(frames)[:, None])[..., None]
    )
    found, losses = ours(features, torch.tensor(frames)), 0
    for row, length in enumerate(frames):
        maps = features[row, None, None, :length]
        for stage in plain.stages:
            maps = stage(maps).relu()
        expected = plain.output(maps[0].permute(1, 2, 0).flatten(1))
        torch.testing.assert_close(found[row, : len(expected)], expected)
        losses += found[row, : len(expected)].sin().sum() + expected.sin().sum()
    losses.backward()
    for one, other in zip(ours.parameters(), plain.parameters(), strict=True):
        assert (one.grad - other.grad).norm() <= 1e-4 * other.grad.norm()


def test_dropout_drops_its_share_independently():
    torch.manual_seed(0)
    masks = torch.stack([Dropout(0.2)(torch.ones(50, 20)).flatten() for _ in range(2000)])
    assert masks.unique().tolist() == [0, 1.25]
    dropped = (masks == 0).float()
    assert (dropped.mean(0) - 0.2).abs().max() < 0.04
    assert (dropped[1:] * dropped[:-1]).mean().item() == pytest.approx(0.04, abs=0.002)
    assert (dropped[:, 1:] * dropped[:, :-1]).mean().item() == pytest.approx(0.04, abs=0.002)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_warp_keeps_order_and_ends_and_depends_on_its_clip_alone(axis):
    config = SpecAugmentConfig(0, 0, 0, 0, *((9, 0) if axis == 1 else (0, 3)))
    frames, reach = torch.tensor([300, 170, 30]), 9 if axis == 1 else 3
    places = torch.arange(300.0)[None, :, None] if axis == 1 else torch.arange(40.0)[None, None]
    ramp = places.expand(3, 300, 40)
    warped = spec_augment(ramp, frames, [1, 2, 3], config)
    assert 0.2 * reach < (warped - ramp).abs().max() <= reach
    assert warped.diff(dim=axis).min() >= 0
    assert torch.equal(warped.select(axis, 0), ramp.select(axis, 0))
    if axis == 1:
        assert torch.equal(warped[1, 169:], ramp[1, 169:])
    assert torch.equal(spec_augment(ramp[:1, :170], frames[1:2], [2], config)[0], warped[1, :170])


@pytest.mark.parametrize("length", [40, 300])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_runs_in_a_fused_kernel_with_its_mask(device, length):
    dtype, torch_draws = torch.float32 if device == "cpu" else torch.float16, torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, length, 36, generator=torch_draws).to(device, dtype)
    mask = (torch.arange(length) < torch.tensor([[length], [7]])).to(device)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
        found = attend(query, key, value, mask)
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
    torch.testing.assert_close(found, expected.transpose(1, 2).flatten(2), atol=5e-3, rtol=0)


class CtcWithoutValues(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        if operator.overloadpacket is torch.ops.aten._ctc_loss:
            return arguments[0].new_empty(arguments[0].shape[1]), arguments[0].new_empty(1)
        if operator.overloadpacket is torch.ops.aten._ctc_loss_backward:
            return torch.empty_like(arguments[1])
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize("family", ["hybrid", "whisper"])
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
    """Prints what each of steps 3 to 5 asked of the process group and of `item`."""
    from asr_train.training.reporter import Reporter

    calls, steps = Counter(), []

    def counting(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: (calls.update([name]), original(*args, **kwargs))[1])

    for name in ("all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier"):
        counting(dist, name)
    counting(torch.Tensor, "item")
    Reporter.step = lambda self, state: (steps.append(dict(calls)), calls.clear())
    train_main(arguments)
    print(json.dumps(steps[2:5]))


@pytest.mark.parametrize(("settings", "collectives"), [("train.accum_grad=3", 2), ("train.barrier=false", 1)])
def test_a_step_has_one_collective_beside_its_gradients_and_barrier(tmp_path, train_set, settings, collectives):
    run = Run(tmp_path, train_set, "train.max_steps=6", "train.log_interval=100", settings)
    run.train(processes=2, entry=count_calls)
    printed = [json.loads(line) for line in run.last.out.splitlines() if line.startswith("[")]
    assert printed == [[{"all_reduce": collectives, "item": 1}] * 3] * 2  # the item is the gradient's norm


def count_graphs():
    from torch._dynamo.utils import counters

    model = Conformer(ConformerConfig(mel_bins=16, width=16, layers=3, decoder_layers=2, ctc_weight=0.5), TOKENIZER)
    adapt_blocks(model, EngineConfig(compile=True, compile_backend="eager"))
    graphs = []
    for step in range(24):
        batch = batch_of(["abcd abcd dcba abcd dcba abcd"[: 3 + step]] * (2 + step % 3))
        sum(term.sums.sum() for term in model.losses(replace(batch, seed=step)).values()).backward()
        graphs.append(counters["stats"]["unique_graphs"])
    print(graphs, file=sys.stderr)
    assert not counters["graph_break"]
    assert 3 <= graphs[1] == graphs[-1] <= 6  # three kinds of block, whatever the shapes


def test_compiled_blocks_have_no_graph_breaks_and_stop_recompiling():
    Job(count_graphs).wait().succeeded()


def test_one_process_trains_without_importing_the_compiler(tmp_path, train_set):
    script = (
        "import sys; from asr_train.cli.main import train_main; train_main(); print('torch._dynamo' in sys.modules)"
    )
    settings = Run(tmp_path, train_set, "train.max_steps=2", "train.accum_grad=2", "train.tensorboard=true").settings
    assert finish(program("python", "-c", script, *settings)).succeeded().out.endswith("False\n")


def test_keeping_audio_in_memory_changes_nothing(tmp_path, train_set):
    plain = Run(tmp_path / "plain", train_set, "train.max_steps=24", "data.augment.gain_db=6").train()
    assert_identical(plain.again(tmp_path / "kept").train("data.keep_audio_mb=1.5"), plain)


def read_with_threads(manifest):
    rows = [
        (Row(Utterance(each["id"], AudioRef(str(manifest.parent / each["audio"]))), 0), 1.0)
        for each in read_rows(manifest)
    ]
    rows = [
        (replace(row, samples=soundfile.info(row.utterance.audio.path).frames * (n != 3)), speed)
        for n, (row, speed) in enumerate(rows)
    ]
    found = []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        with loading([Work([Hand(rows)])]) as works:
            found.append(next(works))
    assert [problem.id for problem in found[1].skipped] == [rows[3][0].utterance.id]
    assert found[0].ids == found[1].ids
    assert torch.equal(found[0].batches[0].waveforms, found[1].batches[0].waveforms)


def test_reading_in_threads_changes_nothing(train_set):
    Job(read_with_threads, train_set).wait().succeeded()


def test_the_gpu_benchmark_runs_in_small():
    table = finish(program("python", CHECKOUT / "benchmarks/gpu.py", "--device", "cpu", "--tiny")).succeeded().out
    assert [float(line.split("|")[2]) > 0 for line in table.splitlines()[-4:]] == [True] * 4
