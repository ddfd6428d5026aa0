"""Brevitas models, through a trace to QONNX."""

import inspect
import io
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from brevitas.quant_tensor import QuantTensor
from onnx import ModelProto, NodeProto
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from hwsim.errors import HwsimError, ModelError, first_line, ignoring_warnings
from hwsim.frontend.calls import Call
from hwsim.frontend.importers.brevitas_quantizers import record_quantizers
from hwsim.frontend.importers.onnx.graph import Graph
from hwsim.frontend.importers.onnx.module import module_with
from hwsim.frontend.modules import in_float32

_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__", "equal", "allclose"}
_OPSET = 18
_INSIDE_A_QUANTIZER = re.compile(r"(\.fused_activation_quant_proxy)?\.tensor_quant$")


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
        return _INSIDE_A_QUANTIZER.sub("", self._parts[int(numbers[-1])][0]) if numbers else ""

    def result(self, *tensors: Tensor) -> Any:
        args, kwargs = _with_tensors(tuple(self._call), tensors)
        return _values(self.model(*args, **kwargs))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_tensors(self.result(*tensors)))


class _DataWatch(TorchFunctionMode):
    """Refuses a model whose own code turns data into Python values, since a trace would keep the example's."""

    def __init__(self, model: nn.Module, inputs: list[Tensor]) -> None:
        super().__init__()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._data = WeakIdKeyDictionary()
        self._data.update((x, None) for x in inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(x in self._data for x in _tensors(_values((args, kwargs)))):
            self._data.update((x, None) for x in _tensors(_values(result)))
            if getattr(func, "__name__", "") in _READS:
                self._refuse_if_in_the_model(sys._getframe(1))
        return result

    def _refuse_if_in_the_model(self, caller: FrameType) -> None:
        if caller.f_globals.get("__name__", "").partition(".")[0] not in ("brevitas", "torch", "hwsim"):
            raise ModelError(
                f"{self._paths.get(id(caller.f_locals.get('self'))) or 'the model'} branches on its data, or reads it "
                f"as Python numbers ({caller.f_code.co_filename}, line {caller.f_lineno}); use torch.where"
            )


def _values(tree: Any) -> Any:
    return pytree.tree_map(
        lambda x: x.value if isinstance(x, QuantTensor) else x, tree, is_leaf=lambda x: isinstance(x, QuantTensor)
    )


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: Any, tensors: Any) -> Any:
    waiting = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(waiting), tree)


def from_brevitas(model: nn.Module, call: Call) -> nn.Module:
    """A module with the same signature, result and module paths. A QuantTensor comes back as its values."""
    inputs = _tensors(tuple(call))
    names = [f"input_{number}" for number in range(len(inputs))]
    try:
        with torch.no_grad(), ignoring_warnings():
            twin = in_float32(model)
            record_quantizers(twin)
            flat = _Flat(twin, call).eval()
            with _DataWatch(twin, inputs):
                result = flat.result(*inputs)
            exported = _exported(flat, dict(zip(names, inputs, strict=True)))
    except HwsimError:
        raise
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
    file: Any = io.BytesIO()
    torch.onnx.export(
        flat,
        (*inputs.values(),),
        file,
        dynamo=False,
        opset_version=_OPSET,
        do_constant_folding=False,
        input_names=list(inputs),
        dynamic_axes={name: {0: f"{name}_batch"} for name, x in inputs.items() if x.ndim},
    )
    exported = ModelProto.FromString(file.getvalue())
    for node in exported.graph.node:
        node.name = f"{flat.path_of(node)}/{node.op_type}"
    return exported
