"""Brevitas models, through their own export to QONNX."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from brevitas.export import export_qonnx
from brevitas.nn.mixin.parameter import QuantWeightMixin
from brevitas.quant_tensor import QuantTensor
from onnx import ModelProto, NodeProto, numpy_helper
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hwsim.errors import ModelError, first_line, ignoring_warnings, needing_extra
from hwsim.frontend.calls import Call
from hwsim.frontend.importers.onnx.graph import Graph
from hwsim.frontend.importers.onnx.module import module_with
from hwsim.frontend.modules import in_float32

_OPSET = 18


class _Flat(nn.Module):
    """A model on plain lists of tensors, which is all that a trace can take and give."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self._call = model, call
        self._parts = list(model.named_modules())

    def named_modules(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Module]]:
        """A trace keeps only the end of each path, so modules go by number."""
        yield "", self
        yield from ((f"module{number}", module) for number, (_, module) in enumerate(self._parts))

    def path_of(self, node: NodeProto) -> str:
        numbers = re.findall(r"/module(\d+)", node.name)
        return str(self._parts[int(numbers[-1])][0]) if numbers else ""

    def result(self, *tensors: Tensor) -> Any:
        args, kwargs = _with_tensors(tuple(self._call), tensors)
        return pytree.tree_map(
            lambda x: x.value if isinstance(x, QuantTensor) else x,
            self.model(*args, **kwargs),
            is_leaf=lambda x: isinstance(x, QuantTensor),
        )

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_tensors(self.result(*tensors)))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Any, tensors: Any) -> Any:
    waiting = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(waiting), tree)


def from_brevitas(model: nn.Module, call: Call) -> nn.Module:
    """A module with the same signature, result and module paths. A QuantTensor comes back as its values."""
    with needing_extra("onnx", "importing a Brevitas model"):
        import onnxoptimizer  # noqa: F401  (Brevitas' export needs it)
    inputs = _tensors(tuple(call))
    names = [f"input_{number}" for number in range(len(inputs))]
    try:
        with torch.no_grad(), ignoring_warnings():
            flat = _Flat(in_float32(model), call).eval()
            result = flat.result(*inputs)
            exported = _exported(flat, dict(zip(names, inputs, strict=True)))
    except Exception as error:  # The model is the user's code, which may raise anything.
        raise ModelError(f"the Brevitas model does not export to QONNX: {first_line(error)}") from error
    graph = Graph.of(exported, None, lambda node: str(node.name.rpartition("/")[0]))
    signature = inspect.signature(model.forward)
    graph.try_on([inputs[names.index(port.name)].shape for port in graph.ports])
    # Binding may reorder keyword inputs, and the export drops unused ones.
    args, kwargs = _with_tensors(tuple(call), names)
    bound = signature.bind(*args, **kwargs)
    places = {name: path for path, name in pytree.tree_leaves_with_path(dict(bound.arguments)) if name in names}
    return module_with(
        graph,
        signature,
        lambda given: [pytree.key_get(given.arguments, places[port.name]) for port in graph.ports],
        lambda outputs: _with_tensors(result, outputs),
    )


def _exported(flat: _Flat, inputs: dict[str, Tensor]) -> ModelProto:
    weights = {
        f"model.{path}.weight".replace("..", "."): layer.quant_weight().value
        for path, layer in flat.model.named_modules()
        if isinstance(layer, QuantWeightMixin) and layer.weight_quant.is_quant_enabled
    }
    exported: ModelProto = export_qonnx(
        flat,
        args=(*inputs.values(),) if len(inputs) > 1 else next(iter(inputs.values())),
        dynamo=False,
        opset_version=_OPSET,
        do_constant_folding=False,
        input_names=list(inputs),
        dynamic_axes={name: {0: f"{name}_batch"} for name, x in inputs.items() if x.ndim},
    )
    # The export states that float weights round to nearest, even where the layer rounds them in another way.
    for tensor in exported.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name].numpy(), tensor.name))
    for node in exported.graph.node:
        node.name = f"{flat.path_of(node)}/{node.op_type}"
    return exported
