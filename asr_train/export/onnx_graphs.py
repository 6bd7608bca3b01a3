"""Changes to a traced graph. None of them copies its weights, which are read one at a time as the file is written."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

_BLOCK = 32  # weights with one scale in 8 bits
_ZERO = 128
_IN_INTEGERS = 4  # as MatMulNBits' accuracy_level: it rounds its input too, with a scale for each block
_MICROSOFT = "com.microsoft"


def as_branches(without: Any, with_: Any, condition: str, outputs: Sequence[str]) -> Any:
    """One model with a further input, which chooses between two that have the same inputs and share weights."""
    inputs = [ir.Value(name=each.name, shape=each.shape, type=each.type) for each in with_.graph.inputs]
    weights: dict[str, Any] = {}
    for branch, prefix in ((without.graph, "first_"), (with_.graph, "later_")):
        for inner, outer in zip(branch.inputs, inputs, strict=True):
            inner.replace_all_uses_with(outer)
        branch.inputs.clear()
        for name in list(branch.initializers):
            weight = branch.initializers.pop(name)
            if not name.endswith((".weight", ".bias")):
                weight.name = prefix + name
            shared = weights.setdefault(weight.name, weight)
            if shared is not weight:
                weight.replace_all_uses_with(shared)
        for node in branch:
            node.name = prefix + node.name
            for value in node.outputs:
                value.name = prefix + value.name
    flag = ir.Value(name=condition, shape=ir.Shape([1]), type=ir.TensorType(ir.DataType.BOOL))
    branches = {"else_branch": without.graph, "then_branch": with_.graph}
    choice = ir.node("If", [flag], branches, num_outputs=len(outputs))
    for name, outer, inner in zip(outputs, choice.outputs, without.graph.outputs, strict=True):
        outer.name = name
        outer.type = inner.type
        outer.shape = ir.Shape([None] * len(inner.shape))
    graph = ir.Graph(
        [*inputs, flag],
        choice.outputs,
        nodes=[choice],
        initializers=list(weights.values()),
        opset_imports=dict(with_.graph.opset_imports),
        name="branches",
    )
    return ir.Model(graph, ir_version=with_.ir_version)


def store_matrices(model: Any, int8: bool, rounds_inputs: bool) -> None:
    """Stores each linear layer's matrix as its product takes it: transposed, or in 8 bits."""
    graph = model.graph
    stored = cache(partial(_in_8_bits if int8 else _transposed, graph))
    for node in list(graph.all_nodes()):
        transposing = node.inputs[1].producer() if node.op_type == "MatMul" else None
        if not (transposing and transposing.op_type == "Transpose"):
            continue
        weight = transposing.inputs[0]
        if not weight.is_initializer() or len(weight.shape) != 2:
            continue
        if not int8:
            node.replace_input_with(1, *stored(weight))
            continue
        outputs, inputs = weight.shape
        sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
        if rounds_inputs:
            sizes["accuracy_level"] = _IN_INTEGERS
        product = ir.node("MatMulNBits", [node.inputs[0], *stored(weight)], sizes, domain=_MICROSOFT, name=node.name)
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], [product], node.outputs, product.outputs)
        graph.opset_imports[_MICROSOFT] = 1
    ir.passes.common.RemoveUnusedNodesPass()(model)


def drop_unused(model: Any) -> None:
    used = {value for node in model.graph.all_nodes() for value in node.inputs}
    for name, weight in list(model.graph.initializers.items()):
        if weight not in used and not weight.is_graph_output():
            del model.graph.initializers[name]


def _transposed(graph: Any, weight: Any) -> list[Any]:
    tensor = weight.const_value
    shape = tuple(weight.shape)[::-1]
    return [_lazy(graph, f"{weight.name}_transposed", lambda: tensor.numpy().T, ir.DataType.FLOAT, shape)]


def _in_8_bits(graph: Any, weight: Any) -> list[Any]:
    tensor = weight.const_value
    outputs, inputs = weight.shape
    shape = (outputs, -(-inputs // _BLOCK), _BLOCK)

    def blocks() -> np.ndarray:
        return np.pad(tensor.numpy(), ((0, 0), (0, -inputs % _BLOCK))).reshape(shape)

    def scales() -> np.ndarray:
        return np.asarray(np.abs(blocks()).max(2).clip(1e-12) / (_ZERO - 1), np.float32)

    def levels() -> np.ndarray:
        return np.asarray((blocks() / scales()[:, :, None]).round() + _ZERO, np.uint8)

    return [
        _lazy(graph, f"{weight.name}_levels", levels, ir.DataType.UINT8, shape),
        _lazy(graph, f"{weight.name}_scales", scales, ir.DataType.FLOAT, shape[:2]),
    ]


def _lazy(graph: Any, name: str, compute: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    tensor = ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(compute())), dtype, ir.Shape(shape), name=name)
    value = ir.Value(name=name, shape=ir.Shape(shape), type=ir.TensorType(dtype), const_value=tensor)
    graph.register_initializer(value)
    return value
