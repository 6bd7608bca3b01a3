"""Nothing in a step is planned or compiled again for each new shape."""

import json

import numpy as np
import pytest
import soundfile
import torch

from asr_train.audio.rounded_shapes import rounded
from asr_train.cli.main import train_main
from asr_train.training.monitoring.reporter import Reporter
from tests.support.devices import CPU, CUDA, call_on, needs_cuda_build, planned_shapes
from tests.support.harness import Run

STEPS = 40


@pytest.fixture(scope="module")
def many_lengths(tmp_path_factory):
    """Four clips a step, from 1.2 to 1.7 s: a tenth of LibriSpeech's usual lengths."""
    folder, draw = tmp_path_factory.mktemp("lengths"), np.random.default_rng(0)
    soundfile.write(folder / "noise.wav", draw.normal(0, 0.1, 32_000), 16_000)
    rows = [
        {
            "id": str(number),
            "audio": "noise.wav",
            "start": 0,
            "duration": seconds,
            "text": "ab cd"[: 2 + number % 4].strip(),
        }
        for number, seconds in enumerate(draw.uniform(1.2, 1.7, 4 * STEPS).round(3).tolist())
    ]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def test_sizes_are_rounded_up_to_eight_an_octave():
    assert all(size <= rounded(size) <= size * 9 / 8 for size in range(1, 5000))
    assert len({rounded(size) for size in range(1025, 2049)}) == 8


@needs_cuda_build
@pytest.mark.parametrize("family", [None, "whisper", pytest.param("wav2vec2", marks=pytest.mark.slow)])
def test_planned_operators_meet_few_shapes(tmp_path, new_run, many_lengths, family):
    run = new_run(tmp_path, family, data=many_lengths) if family else Run(tmp_path, many_lengths, "model.layers=1")
    settings = ("data.step_seconds=7", "data.augment.speeds=[1]", "data.num_workers=0", f"train.max_steps={STEPS}")
    shapes = planned_shapes(run, *settings)
    assert "attention_with_cudnn" not in shapes
    assert len(shapes.pop("attention_without_cudnn")) >= 12
    assert "convolution" in shapes
    for operator, calls in shapes.items():
        sizes = {call[0][0 if "fft" in operator else 2] for call in calls}
        assert all(size == rounded(size) for size in sizes) or operator == "convolution_backward", (operator, sizes)
    assert len(shapes.get("_fft_r2c", ())) <= (14 if family == "whisper" else 6)  # babble has sizes of its own


def train_and_count_graphs(arguments):
    from torch._dynamo.utils import counters

    graphs = []
    Reporter.step = lambda *_: graphs.append(counters["stats"]["unique_graphs"])
    train_main(arguments)
    return [*graphs, counters["stats"]["unique_graphs"], len(counters["graph_break"])]


@pytest.mark.slow
@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "backend", "kinds"),
    [pytest.param(None, "inductor", 1, marks=pytest.mark.exhaustive), ("whisper", "aot_eager", 3)],
)
def test_each_kind_of_block_compiles_once_and_validation_never(
    tmp_path, new_run, many_lengths, valid_set, device, family, backend, kinds
):
    plain = tmp_path / "plain"
    run = new_run(plain, family, data=many_lengths) if family else Run(plain, many_lengths)
    run.settings += [f"data.valid={valid_set}", "train.validate_interval=4", "train.max_steps=8", "tf32=false"]
    run.settings += ["data.step_seconds=7", "data.augment.speeds=[1]", "data.num_workers=0", f"device={device}"]
    run.settings.append("data.max_seconds=1.45")  # a batch that fills Whisper's window has no mask
    if family == "whisper":
        run.settings.append("model.window=real")  # without babble. The encoder's first layer is a kind of its own
    compiled = run.again(tmp_path / "compiled", "compile=true", f"compile_backend={backend}")
    *graphs, breaks = call_on(device, train_and_count_graphs, compiled.settings, seconds=600).succeeded().result
    single_row = [count == 1 for count in compiled.column("utterances")]  # torch compiles a size of 1 apart
    expected = [kinds * len(set(single_row[:step])) for step in (*range(1, 9), 8)]
    assert (graphs, breaks) == (expected, 0)
    torch.testing.assert_close(compiled.column("loss"), run.train().column("loss"), rtol=1e-3, atol=0)
