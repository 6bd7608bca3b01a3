"""With `shard_inference`, ranks decode for different lengths of time, and still get what whole weights give."""

import pytest
import torch

from asr_train.cli.main import train_main
from asr_train.engine import memory
from asr_train.engine.base import Engine
from tests.support.corpora import tone_corpus
from tests.support.harness import SMALL, PlainRun, Run, assert_identical

HYBRID = (
    " ".join(each for each in SMALL if each.startswith("model.")) + " model.family=conformer model.decoder_layers=1"
)
TRAINED = f"{HYBRID} model.ctc_weight=0.5 init_from.path={{hybrid}} decoding.method=attention_beam decoding.beam=2"
GRPO = f"{TRAINED} objective=grpo objective.group=2 objective.temperature=2"
CASES = [
    (2, "speech_llm", "fsdp=full train.accum_grad=auto"),
    (2, None, f"{GRPO} deepspeed=zero3"),
    (2, None, f"{TRAINED} objective=distill objective.teacher={{hybrid}}"),
    pytest.param(3, "whisper", "deepspeed=zero3 use_bf16=true model.lora.rank=2", marks=pytest.mark.slow),
    *(
        pytest.param(*case, marks=[pytest.mark.slow, pytest.mark.exhaustive])
        for case in [
            (3, None, f"{GRPO} fsdp=offload"),
            (2, None, f"{TRAINED} objective=dpo objective.reference={{hybrid}} fsdp=full use_bf16=true"),
            (2, None, f"{TRAINED} objective=dpo"),
            (
                3,
                None,
                f"{TRAINED} objective=distill objective.teacher={{hybrid}} objective.targets=transcripts fsdp=full",
            ),
        ]
    ),
]


@pytest.fixture(scope="module")
def three_clips(tmp_path_factory):
    """In batches of one or two, so that some rank has none."""
    return tone_corpus(tmp_path_factory.mktemp("three_clips"), 3, seed=1, name="valid")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("processes", "family", "settings"), CASES)
def test_it_changes_no_result(tmp_path, new_run, hybrid, train_set, three_clips, processes, family, settings, device):
    if device == "cuda" and (processes := min(processes, torch.cuda.device_count())) < 2:
        pytest.skip("it needs two GPUs")
    run = new_run(tmp_path / "sharded", family) if family else PlainRun(tmp_path / "sharded", train_set)
    run.settings += [f"data.valid={three_clips}", "train.max_steps=2", *settings.format(hybrid=hybrid.folder).split()]
    run.settings += [f"device={device}", f"deterministic={device == 'cuda'}"]
    run.train("shard_inference=true", f"data.cache_dir={tmp_path}/cache", processes=processes)
    assert "a block at a time" in run.last.err
    whole = run.again(tmp_path / "whole").train(processes=processes)
    assert "a block at a time" not in whole.last.err
    assert run.rows("valid")
    assert_identical(run, whole)


def train_with_room_for_the_adapters_alone(arguments):
    memory.free_bytes = lambda device: 300_000
    train_main(arguments)


@pytest.mark.parametrize("engine", ["fsdp=full", pytest.param("deepspeed=zero3", marks=pytest.mark.slow)])
def test_a_whole_reference_serves_a_sharded_model(tmp_path, new_run, engine):
    """With LoRA, the reference is small and the model is not."""
    run = new_run(tmp_path / "mixed", "whisper", "model.lora.rank=2", "objective=dpo", "train.max_steps=2", engine)
    run.train(processes=2, entry=train_with_room_for_the_adapters_alone)
    assert "a block at a time" in run.last.err
    assert run.column("margin")[1] != 0
    assert_identical(run, run.again(tmp_path / "whole").train(processes=2))


def train_and_count_whole_blocks(arguments):
    evaluating, counts = Engine.evaluating, set()

    def counting(engine):
        blocks = engine.model.blocks()

        def count(*_):
            largest = (
                max(block.parameters(), key=lambda each: getattr(each, "ds_numel", each.numel())) for block in blocks
            )
            counts.add(sum(not hasattr(each, "to_local") and each.numel() > 0 for each in largest))

        for module in engine.model.modules():
            if not list(module.children()):
                module.register_forward_hook(lambda *_: None if engine.root.in_step else count())
        return evaluating(engine)

    Engine.evaluating = counting
    train_main(arguments)
    print(f"whole blocks: {sorted(counts)}\n", end="")


@pytest.mark.parametrize("engine", ["fsdp=full", pytest.param("deepspeed=zero3", marks=pytest.mark.slow)])
def test_one_block_is_whole_at_a_time(tmp_path, train_set, three_clips, engine):
    run = Run(
        tmp_path, train_set, f"data.valid={three_clips}", "train.max_steps=1", "train.validate_first=true", engine
    )
    if "deepspeed" in engine:  # it keeps small weights whole, and here all are small
        (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage3_param_persistence_threshold": 0}}')
        run.settings.append(f"deepspeed.config={tmp_path}/zero.json")
    run.train("shard_inference=true", processes=2, entry=train_and_count_whole_blocks)
    assert "whole blocks: [0, 1]" in run.last.out
