"""Each private name that we use of another library. A failure here means that a new version has changed that name."""

import inspect
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from asr_train.core import private_apis
from asr_train.engine.deepspeed import import_deepspeed
from asr_train.engine.ranks import Ranks
from tests.support.harness import Job


def in_own_process(check):
    Job(check).wait().succeeded()


def test_every_function_has_a_test():
    functions = [
        name
        for name, each in inspect.getmembers(private_apis, inspect.isfunction)
        if each.__module__ == private_apis.__name__
    ]
    assert len(functions) > 10
    assert [name for name in functions if f"test_{name}" not in globals()] == []


def test_multiply_all():
    private_apis.multiply_all(tensors := [torch.ones(2), torch.full((1,), 2.0)], 3)
    assert torch.cat(tensors).tolist() == [3, 3, 6]


def test_lerp_all():
    private_apis.lerp_all(starts := [torch.zeros(1), torch.ones(1)], [torch.ones(1), torch.zeros(1)], 0.25)
    assert torch.cat(starts).tolist() == [0.25, 0.75]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="the CPU's flags are read from /proc")
def test_cpu_has_bf16_instructions():
    assert private_apis.cpu_has_bf16_instructions() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="the CPU's flags are read from /proc")
def test_cpu_has_bf16_units():
    assert private_apis.cpu_has_bf16_units() == ("amx_tile" in Path("/proc/cpuinfo").read_text())


def test_is_cpu_out_of_memory():
    for size, expected in ((2**60, True), (-1, False)):
        with pytest.raises(RuntimeError) as raised:
            torch.empty(size, dtype=torch.uint8)
        assert private_apis.is_cpu_out_of_memory(raised.value) == expected


def test_forward_hook_tables():
    module = nn.Identity()
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    module.register_forward_hook(lambda _module, _inputs, output: output * 10)
    results = [module(1)]
    for table in private_apis.forward_hook_tables(module):
        table.clear()
        results.append(module(1))
    assert results == [20, 10, 1]


def test_replaced_parameters():
    module = nn.Linear(1, 1, bias=False)
    weight = module.weight
    with private_apis.replaced_parameters(module, {"weight": 3 * weight}):
        module(torch.ones(1)).backward()
    assert (module.weight is weight, weight.grad.item()) == (True, 3)


def check_buckets():
    Ranks(cpu=True)
    rebuilt = []
    for keep in (False, True):
        ddp = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
        if keep:
            private_apis.keep_ddp_buckets(ddp)
        for _ in range(3):
            ddp(torch.ones(2)).sum().backward()
        rebuilt.append(ddp._has_rebuilt_buckets)
    assert rebuilt == [True, False]
    dist.barrier()


def test_keep_ddp_buckets():
    Job(check_buckets, processes=2).wait().succeeded()


def check_fsdp():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    Ranks(cpu=True, needs_group=True)
    model, mesh = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), init_device_mesh("cpu", (1,))
    expected = model(torch.ones(2))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh)
    private_apis.initialise_fsdp(model)
    model[0](torch.ones(2))  # without the set-up, this block would take itself for the root
    torch.testing.assert_close(model(torch.ones(2)), expected)


def test_initialise_fsdp():
    in_own_process(check_fsdp)


def test_block_class_names(hub):
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(hub / "llama")
    assert private_apis.block_class_names(network) == {type(network.model.layers[0]).__name__}


def test_auto_class_accepts():
    import transformers

    assert private_apis.auto_class_accepts(transformers.AutoModelForCTC, transformers.HubertConfig())
    assert not private_apis.auto_class_accepts(transformers.AutoModelForCTC, transformers.LlamaConfig())


def check_shared_state():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, PartialState

    Accelerator(cpu=True, mixed_precision="bf16")
    with private_apis.fresh_shared_state(PartialState, AcceleratorState):
        assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"
    assert AcceleratorState().mixed_precision == "bf16"


def test_fresh_shared_state():
    in_own_process(check_shared_state)


def check_leaf():
    deepspeed, block = import_deepspeed(torch.device("cpu")), nn.Linear(2, 2)
    assert not deepspeed.utils.z3_leaf_module(block)
    private_apis.gather_as_one_unit(block)
    assert deepspeed.utils.z3_leaf_module(block)


def test_gather_as_one_unit():
    in_own_process(check_leaf)


def check_linked_state():
    Ranks(cpu=True, needs_group=True)
    deepspeed, model = import_deepspeed(torch.device("cpu")), nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    config = {"train_batch_size": 1, "zero_optimization": {"stage": 2}}
    _, zero, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    (flat,) = optimizer.param_groups[0]["params"]
    optimizer.state[flat] = {"exp_avg": torch.arange(6.0)}
    private_apis.link_zero_optimizer_state(zero)
    assert deepspeed.utils.safe_get_full_optimizer_state(model.bias, "exp_avg").tolist() == [4, 5]


def test_link_zero_optimizer_state():
    in_own_process(check_linked_state)


def check_no_shared_memory_operator():
    deepspeed = import_deepspeed(torch.device("cpu"))
    from deepspeed.comm.torch import build_shm_op

    deepspeed.ops.__compatible_ops__[deepspeed.get_accelerator().create_op_builder("ShareMemCommBuilder").NAME] = True
    private_apis.disable_shared_memory_collectives(deepspeed)
    assert build_shm_op() is None


def test_disable_shared_memory_collectives():
    in_own_process(check_no_shared_memory_operator)


def check_zero_parts(stage):
    ranks = Ranks(cpu=True)
    deepspeed, model = import_deepspeed(torch.device("cpu")), nn.Linear(4, 3)
    config = {"train_batch_size": 2, "zero_optimization": {"stage": stage}}
    _, zero, _, _ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    private_apis.zero_master_part(zero, model.weight, None).detach().fill_(ranks.rank)
    written = deepspeed.utils.safe_get_full_fp32_param(model.weight).flatten()
    assert set(written.tolist()) == {0, 1}
    if stage == 2:
        assert list(private_apis.zero_span(model.weight)) == (written == ranks.rank).nonzero()[:, 0].tolist()
        assert len(private_apis.zero_span(model.bias)) == 3 * ranks.rank
    dist.barrier()


def test_zero_span():
    Job(check_zero_parts, 2, processes=2).wait().succeeded()


def test_zero_master_part():
    Job(check_zero_parts, 3, processes=2).wait().succeeded()


def check_one_graph():
    from torch._dynamo.utils import counters

    function = private_apis.compiled_for_any_shape(lambda values: values.sin(), "eager")
    for shape in ((3, 3), (3, 4)):
        function(torch.ones(shape))
    assert counters["stats"]["unique_graphs"] == 1


def test_compiled_for_any_shape():
    in_own_process(check_one_graph)


def test_use_default_implementations():
    import transformers

    config = transformers.LlamaConfig(hidden_size=32, num_hidden_layers=0, vocab_size=4, attn_implementation="eager")
    private_apis.use_default_implementations(config)
    assert transformers.AutoModel.from_config(config).config._attn_implementation == "sdpa"


def test_share_attention():
    import transformers

    whole, unset, own = (transformers.LlamaConfig(attn_implementation=each) for each in ("sdpa", None, "eager"))
    private_apis.share_attention(whole, [unset, own])
    assert (unset._attn_implementation, own._attn_implementation) == ("sdpa", "eager")


@pytest.mark.parametrize(("name", "shape"), [("parakeet_ctc", (1, 57, 16)), ("sew", (1, 5000))])
def test_output_frames(recogniser, name, shape):
    import transformers

    network = transformers.AutoModelForCTC.from_pretrained(recogniser(name))
    assert private_apis.output_frames(network, shape[1]) == network(torch.randn(shape)).logits.shape[1]
