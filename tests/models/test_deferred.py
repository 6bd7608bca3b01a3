"""A deferred model has the weights of one that is built whole, and takes no memory for its matrices."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.models.deferred import deferring
from asr_train.models.store.weights import stream_safetensors, weight_values
from tests.support.batches import new_model
from tests.support.engine_contract import wholes
from tests.support.harness import Job, compose_config


def assert_deferred_alike(hub, family, *settings):
    """Returns the share of the parameters' bytes that are in memory."""
    expected = new_model(hub, family, *settings)
    drawn_next = torch.rand(1)
    with deferring():
        model = new_model(hub, family, *settings)
    assert torch.rand(1) == drawn_next
    torch.testing.assert_close(dict(weight_values(model)), dict(weight_values(expected)), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
    held = sum(weight.untyped_storage().nbytes() for weight in model.parameters())
    return held / sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("hybrid", "model.subsampling_channels=2"),
        ("whisper", "model.lora.rank=1"),
        *(("wav2vec2", f"model.pretrained={{hub}}/{name}") for name in ("wav2vec2", "wavlm")),
        *(
            ("speech_llm", f"model.pretrained={{hub}}/{name} model.projector_width=1")
            for name in ("gpt2", "gemma3", "qwen3_5", "mixtral")
        ),
    ],
)
def test_it_has_the_same_weights(hub, family, settings):
    assert assert_deferred_alike(hub, family, *settings.format(hub=hub).split()) < 0.25


def test_weights_in_bf16_and_in_several_files_are_deferred(tmp_path, hub):
    folder = shutil.copytree(hub / "llama", tmp_path / "llama", ignore=shutil.ignore_patterns("*.safetensors"))
    stock = transformers.AutoModelForCausalLM.from_pretrained(hub / "llama", dtype=torch.bfloat16)
    stock.save_pretrained(folder, max_shard_size="4KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert assert_deferred_alike(hub, "speech_llm", f"model.pretrained={folder}", "model.projector_width=1") < 0.25


def test_weights_that_transformers_unpickles_are_loaded_whole(tmp_path, hub):
    folder = shutil.copytree(hub / "whisper", tmp_path / "whisper", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(hub / "whisper/model.safetensors"), folder / "pytorch_model.bin")
    assert assert_deferred_alike(hub, "whisper", f"model.pretrained={folder}") >= 1


def start_sharded(hub, family, settings):
    config, ranks = compose_config(settings), Ranks(cpu=True)
    expected = weight_values(new_model(hub, family))
    with deferring():
        model = new_model(hub, family)
    engine = create_engine(model, EngineSetup(config, "bf16", 1.0, 1), ranks)
    for name in engine.trainable:
        assert torch.equal(wholes(engine, [(name, None)])[0], expected[name]), name
    assert sum(len(engine.span(name)) for name in engine.trainable) < 0.4 * sum(map(torch.numel, expected.values()))
    ranks.barrier()
    close_process_group()


@pytest.mark.parametrize(("family", "engine"), [("hybrid", "fsdp=full"), ("whisper", "deepspeed=zero3")])
def test_a_sharded_start_has_the_weights_of_an_unsharded_one(hub, family, engine):
    Job(start_sharded, hub, family, [engine, "use_bf16=true"], processes=3).wait().succeeded()


def test_streamed_safetensors_are_read_by_the_library(tmp_path):
    dtypes = (torch.bool, torch.bfloat16, torch.int64, torch.float32, torch.uint8)
    tensors = {
        f"{dtype} {shape} é": (9 * torch.rand(shape)).to(dtype) for dtype in dtypes for shape in ((), (0, 2), (3, 5))
    }
    stream_safetensors(tmp_path / "all.safetensors", tensors, tensors.__getitem__)
    torch.testing.assert_close(load_file(tmp_path / "all.safetensors"), tensors, rtol=0, atol=0)
