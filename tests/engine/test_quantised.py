"""LoRA over a base that is held in fewer bits."""

import pytest
import torch

from asr_train.engine.quantised import quantise
from tests.models.test_faster_paths import loss_and_gradients
from tests.support.batches import new_batch, new_model
from tests.support.harness import assert_identical, command, tensors


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.01), ("nf4", 0.12)])
def test_the_gradient_is_that_of_a_plain_model_with_the_rounded_weights(hub, kind, error):
    model, plain = (new_model(hub, "whisper", "model.lora.rank=2") for _ in range(2))
    assert quantise(model, kind, torch.float32, torch.device("cpu"))
    for name, layer in model.named_modules():
        if hasattr(layer, "widened_weight"):
            weight = plain.get_submodule(name).weight
            assert not layer.weight.numel()
            assert 0 < (layer.widened_weight() - weight).norm() < error * weight.norm()
            weight.data = layer.widened_weight()
    batch = new_batch(model)
    torch.testing.assert_close(loss_and_gradients(model, batch), loss_and_gradients(plain, batch), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "processes"),
    [("whisper", "frozen_dtype=nf4", 1), ("wav2vec2", "frozen_dtype=int8 precision=bf16 checkpoint.excludes=[]", 2)],
)
def test_a_run_resumes_exactly_and_hands_over_the_published_base(tmp_path, new_run, hub, family, settings, processes):
    common = ("model.lora.rank=2", "activation_checkpointing=true", *settings.split())
    unbroken = new_run(tmp_path / "unbroken", family, *common).train("train.max_steps=4", processes=processes)
    run = new_run(tmp_path / "run", family, *common).train("train.max_steps=2", processes=processes)
    assert_identical(run.train("train.max_steps=4", processes=processes), unbroken)
    command("export", run.folder, tmp_path / "hf", "--format=hf").succeeded()
    name = min(name for name in tensors(hub / family) if name.endswith("q_proj.weight"))
    trained = {key.rpartition(name.removesuffix("weight"))[2]: each for key, each in run.final().items()}
    change = 2 * trained["lora_B.default.weight"] @ trained["lora_A.default.weight"]
    torch.testing.assert_close(tensors(tmp_path / "hf")[name], tensors(hub / family)[name] + change)


def test_quantising_needs_frozen_layers_and_whole_weights(tmp_path, new_run):
    run = new_run(tmp_path / "run", "whisper", "frozen_dtype=int8", "train.max_steps=1")
    run.attempt().refused("no frozen linear layer")
    run.attempt("model.lora.rank=2", "fsdp=full").refused("cannot be sharded")
