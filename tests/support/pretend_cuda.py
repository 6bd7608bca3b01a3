"""Makes a process without a GPU believe that it has one, so that the code paths for CUDA run on real values.

It shows that tensors are where they must be, and what is asked of the device. It says nothing about CUDA's kernels,
speed, memory or streams, and has no process groups and no compiler.
"""

import multiprocessing
import os
import threading
from collections import Counter, defaultdict
from types import SimpleNamespace

import accelerate.state
import torch
import torch.nn.functional as F
import torch.utils._device
from torch.nn.attention import SDPBackend, sdpa_kernel

from asr_train.models.heads.transducer import paths
from tests.support.pretend_tensors import DEVICE, GENERATOR, CudaOperators, aten, backward

NAME = "pretend GPU"
MEMORY_BYTES = 40 << 30

# A GPU chooses or builds a plan for each new shape of these.
_PLANNED = {aten.convolution, aten.convolution_backward, aten._fft_r2c, aten._fft_c2r, aten._fft_c2c}
_SUCCESS, _ALREADY_REGISTERED, _NOT_REGISTERED = 0, 712, 713


class Record:
    """What has been asked of the device."""

    def __init__(self):
        self.operators = 0
        self.reads = Counter()  # by operator: calls for which the host would wait
        self.shapes = defaultdict(set)  # by operator: the shapes of its tensors in each distinct call
        self.pinned = 0  # calls of `pin_memory`
        self.registered = {}  # bytes by address: what cudaHostRegister holds at present

    def note_operator(self, operator, arguments, keywords):
        self.operators += 1
        name = operator.overloadpacket.__name__
        if operator.overloadpacket in _PLANNED:
            self.note_shapes(name, arguments)
        if _reads_back(operator, arguments, keywords):
            self.reads[name] += 1

    def note_shapes(self, name, arguments):
        self.shapes[name].add(tuple(tuple(each.shape) for each in arguments if isinstance(each, torch.Tensor)))

    def as_json(self):
        shapes = {name: sorted(found) for name, found in self.shapes.items()}
        return {"reads": self.reads, "shapes": shapes, "pinned": self.pinned, "registered": len(self.registered)}


def _reads_back(operator, arguments, keywords):
    kind = operator.overloadpacket
    if kind is aten._to_copy:
        return keywords.get("device", DEVICE).type == "cpu"
    if kind is aten.copy_:
        return arguments[0].is_cpu
    if kind is aten.index:  # only a mask makes the result's shape depend on values
        return any(each is not None and each.is_cuda and each.dtype == torch.bool for each in arguments[1])
    if kind is aten._ctc_loss or keywords.get("output_size") is not None:  # the host has the numbers for these shapes
        return False
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def pretend():
    """Cannot be undone, so it is for a process that a `Job` has forked. Returns the record, which then fills."""
    assert multiprocessing.parent_process(), "this would spoil every later test in pytest's process"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU must never be handed these tensors' addresses
    torch._C._ensureCUDADeviceGuardSet()  # without a GPU, switching to one then does nothing
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=)` then moves its result with an operator
    record = Record()
    _answer_for_the_driver()
    _replace_generator()
    _replace_pinning(record)
    _replace_attention(record)
    _replace_operators(record)
    paths.recurrence_for = _always(paths.step_by_step)  # Triton needs a driver
    torch.backends.cudnn.is_acceptable = _always(False)  # and so does cuDNN's LSTM
    return record


def _answer_for_the_driver():
    properties = SimpleNamespace(name=NAME, major=9, minor=0, total_memory=MEMORY_BYTES, multi_processor_count=132)
    properties.memory_clock_rate, properties.memory_bus_width = 2_000_000, 4096  # transformers' experts read these
    without_result = ("_lazy_init", "init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats")
    amounts = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    answers = {
        torch.cuda: {
            **dict.fromkeys(without_result),
            **dict.fromkeys(amounts, 0),
            **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
            **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0),
            "device_count": 1,
            "is_current_stream_capturing": False,
            "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
            "get_arch_list": ["sm_80", "sm_90"],
            "get_device_capability": (properties.major, properties.minor),
            "get_device_name": NAME,
            "get_device_properties": properties,
        },
        torch.accelerator: {
            "is_available": True,
            "current_device_index": 0,
            "set_device_index": None,
            "current_stream": SimpleNamespace(is_capturing=lambda: False),
        },
        accelerate.state: {"check_cuda_p2p_ib_support": True},  # it would run nvidia-smi
    }
    for module, of_module in answers.items():
        for name, answer in of_module.items():
            setattr(module, name, _always(answer))
    torch.cuda._initialized = True  # activation checkpointing replays the device's generator only then


def _always(answer):
    return lambda *_arguments, **_keywords: answer


def _replace_generator():
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = lambda seed: GENERATOR.manual_seed(seed)
    torch.cuda.get_rng_state = lambda device=None: GENERATOR.get_state()
    torch.cuda.set_rng_state = lambda state, device=None: GENERATOR.set_state(state)


def _replace_pinning(record):
    def pin_memory(tensor):
        if not tensor.is_cpu:
            raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only CPU tensors can be pinned")
        record.pinned += 1
        return tensor

    def register(address, size, _flags):
        if any(address < start + length and start < address + size for start, length in record.registered.items()):
            return _ALREADY_REGISTERED
        record.registered[address] = size
        return _SUCCESS

    def unregister(address):
        return _NOT_REGISTERED if record.registered.pop(address, None) is None else _SUCCESS

    class Status(int):
        success = _SUCCESS

    torch.Tensor.pin_memory = pin_memory
    torch.cuda._cudart = SimpleNamespace(
        cudaHostRegister=register,
        cudaHostUnregister=unregister,
        cudaError=Status,
        cudaGetErrorString=_always("the pretend runtime refuses this"),
    )


def _replace_attention(record):
    attend = F.scaled_dot_product_attention

    def unfused_attention(query, key, value, attn_mask=None, *arguments, **keywords):
        if query.is_cuda:
            name = "attention_with_cudnn" if torch.backends.cuda.cudnn_sdp_enabled() else "attention_without_cudnn"
            record.note_shapes(name, (query, key, value, attn_mask))
        with sdpa_kernel(SDPBackend.MATH):  # choosing among the fused kernels needs a driver
            return attend(query, key, value, attn_mask, *arguments, **keywords)

    F.scaled_dot_product_attention = unfused_attention


def _replace_operators(record):
    start_thread = threading.Thread._bootstrap_inner

    def start_thread_with_operators(thread):  # a dispatch mode holds for one thread
        with CudaOperators(record):
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_thread_with_operators
    torch.Tensor.backward = backward
    torch.Tensor.__repr__ = _describe
    torch.utils._device._device_constructors()  # which remembers the real one, for `with torch.device(...)`
    torch.tensor = _new_tensor
    CudaOperators(record).__enter__()


def _new_tensor(data, new=torch.tensor, **options):
    """torch reads the tensors in a list without a dispatch mode."""
    if isinstance(data, list):
        data = [each.item() if isinstance(each, torch.Tensor) else each for each in data]
    return new(data, **options)


def _describe(tensor, describe=torch.Tensor.__repr__):
    """torch turns dispatch modes off while it prints."""
    return f"{describe(tensor.detach().cpu())} on the {NAME}" if tensor.is_cuda else describe(tensor)
