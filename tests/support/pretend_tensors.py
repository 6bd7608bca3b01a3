"""Tensors whose device is cuda:0 and whose memory is the host's, and the operators and backward pass that they need.

They are plain tensors and no subclass, so views, `weight.data = other`, CUDA's autocast rules and the refusal of
`.numpy()` are torch's own. Only the kernels are replaced: each operator runs on CPU tensors over the same memory.
"""

import heapq
import itertools
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import GraphExecGroup

aten = torch.ops.aten
DEVICE, HOST = torch.device("cuda", 0), torch.device("cpu")
GENERATOR = torch.Generator()  # the device's own, which seeding the host's does not reach

_COPIES = {aten.copy_, aten._foreach_copy_}
_METADATA_ONLY = {aten._has_compatible_shallow_copy_type, aten.is_same_size, aten.is_set_to}
_QUESTIONS_FOR_THE_DRIVER = {aten._use_cudnn_ctc_loss, aten._use_miopen_ctc_loss, aten.is_pinned}
# The positions of the arguments that CUDA's kernels also accept from the host: indices and lengths.
_MAY_BE_ON_THE_HOST = {
    **dict.fromkeys((aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_), (1,)),
    aten._ctc_loss: (2, 3),
    aten._ctc_loss_backward: (3, 4),
}


class CudaOperators(TorchDispatchMode):
    """Without it, an operator on a pretend tensor reaches the real kernel, which fails for lack of a driver."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        keywords, kind = dict(keywords or {}), operator.overloadpacket
        if kind in _QUESTIONS_FOR_THE_DRIVER:
            return False
        if keywords.get("pin_memory"):
            keywords["pin_memory"] = False
        inputs = list(_tensors_in([*arguments, *keywords.values()]))
        from_device, destination = any(each.is_cuda for each in inputs), keywords.get("device")
        to_device = from_device if destination is None else destination.type == "cuda"
        if not (from_device or to_device) or _needs_no_kernel(operator):
            return operator(*arguments, **keywords)
        if from_device and kind not in _COPIES:
            _require_one_device(operator, arguments, keywords)
        if keywords.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu', in {operator}")
        self.record.note_operator(operator, arguments, keywords)
        if destination is not None and to_device:
            keywords["device"] = HOST
        return _run_on_host(operator, arguments, keywords, inputs, to_device)


def _needs_no_kernel(operator):
    changes_a_view = torch.Tag.inplace_view in operator.tags and operator.overloadpacket is not aten.resize_
    return operator.is_view or changes_a_view or operator.overloadpacket in _METADATA_ONLY


def _require_one_device(operator, arguments, keywords):
    exempt = _MAY_BE_ON_THE_HOST.get(operator.overloadpacket, ())
    checked = [each for position, each in enumerate(arguments) if position not in exempt]
    strays = [each for each in _tensors_in([*checked, *keywords.values()]) if not each.is_cuda]
    # A single number may come from the host, but no kernel writes to one there.
    writes_to_a_stray = operator._schema.is_mutable and any(each is arguments[0] for each in strays)
    if writes_to_a_stray or any(each.ndim for each in strays):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")


def _run_on_host(operator, arguments, keywords, inputs, to_device):
    on_device = [each for each in inputs if each.is_cuda]
    twins = {id(each): _host_twin(each) for each in on_device}

    def twin_of(tensor):
        return twins.get(id(tensor), tensor)

    kernel = _CUDA_ONLY_FORMS.get(operator, operator)
    with _drawing_on_the_device() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = kernel(*_mapped(twin_of, arguments), **{key: _mapped(twin_of, each) for key, each in keywords.items()})
    if operator._schema.is_mutable:
        for tensor in on_device:
            if tensor.shape != twin_of(tensor).shape:  # `out=` and `resize_` may have moved it to new memory
                tensor.data = _device_twin(twin_of(tensor))
        originals = {id(twin_of(each)): each for each in inputs}
        return _mapped(lambda each: originals[id(each)] if id(each) in originals else _device_twin(each), result)
    return _mapped(_device_twin, result) if to_device else result


def _device_twin(tensor):
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.host_memory = memory  # which also keeps it allocated for as long as any view needs it
    layout = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout | {"dtype": tensor.dtype}, storage)


def _host_twin(tensor):
    twin = torch.empty(0, dtype=tensor.dtype, device=HOST)
    twin.set_(tensor.untyped_storage().host_memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin.conj() if tensor.is_conj() else twin


def _tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _mapped(change, value):
    """Several times faster than torch's tree_map, which would take most of a test's time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


@contextmanager
def _drawing_on_the_device():
    """Not every random operator takes a generator, so the default one is lent the device's state."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _widening(softmax):
    return lambda values, dim, half_to_float: softmax(values.float() if half_to_float else values, dim, False)


def _narrowing(backward):
    return lambda gradient, output, dim, dtype: backward(gradient, output, dim, gradient.dtype).to(dtype)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    into, forget, new, out = sum((each for each in biases if each is not None), from_input + from_hidden).chunk(4, 1)
    gates = into.sigmoid(), forget.sigmoid(), new.tanh(), out.sigmoid()
    cell = gates[1] * cell + gates[0] * gates[2]
    return gates[3] * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_cell_backward(of_hidden, of_cell, before, after, gates, has_bias):
    (into, forget, new, out), squashed = gates.chunk(4, 1), after.tanh()
    of_hidden, of_cell = (torch.zeros_like(after) if each is None else each for each in (of_hidden, of_cell))
    of_cell = of_cell + of_hidden * out * (1 - squashed**2)
    parts = new * into * (1 - into), before * forget * (1 - forget), into * (1 - new**2)
    of_gates = torch.cat([*(of_cell * each for each in parts), of_hidden * squashed * out * (1 - out)], 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


# Calls that CUDA's kernels accept and the CPU's do not.
_CUDA_ONLY_FORMS = {
    **{each.default: _widening(each) for each in (aten._softmax, aten._log_softmax)},
    **{each.default: _narrowing(each) for each in (aten._softmax_backward_data, aten._log_softmax_backward_data)},
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten.histc.default: lambda values, *bins: aten.histc(values.double(), *bins).to(values.dtype),
}


def backward(root, gradient=None):
    """Takes the place of `Tensor.backward`, whose engine needs a driver. The derivatives are still torch's.

    Hooks on tensors and on nodes are the engine's work, and so are not called.
    """
    queue, received, arrivals = [], {}, itertools.count()

    def send(node, slot, value):
        if node not in received:
            received[node] = [None] * len(node._input_metadata)
            # A node is younger than those that it sends to, so going by age finds each with all its gradients.
            age = 1 if node.name().endswith("AccumulateGrad") else -node._sequence_nr()
            heapq.heappush(queue, (age, next(arrivals), node))
        expected, so_far = node._input_metadata[slot], received[node][slot]
        value = value.sum_to_size(expected.shape).to(expected.dtype)
        received[node][slot] = value if so_far is None else so_far + value

    send(root.grad_fn, root.output_nr, torch.ones_like(root) if gradient is None else gradient)
    with torch.no_grad(), GraphExecGroup():  # in a group, a checkpointed block is recomputed once, not for each node
        while queue:
            node = heapq.heappop(queue)[-1]
            differentiate = node.apply if isinstance(node, torch.autograd.function.BackwardCFunction) else node
            values = differentiate(*received.pop(node))
            values = values if isinstance(values, tuple) else (values,)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                values = _for_tensor_arguments(node, values)
            for (parent, slot), value in zip(node.next_functions, values, strict=False):
                if parent is not None and value is not None:
                    send(parent, slot, value)


def _for_tensor_arguments(node, values):
    """A Function written in Python returns a gradient for each argument, but has edges for its tensors alone."""
    needed = (value for value, is_needed in zip(values, node.needs_input_grad, strict=False) if is_needed)
    return [None if parent is None else next(needed) for parent, _ in node.next_functions]
