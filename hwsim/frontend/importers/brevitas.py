"""Brevitas models, through a trace to QONNX.

Brevitas' own export misstates several quantizers: one-bit and ternary activations, weights and biases that do not
round to nearest, and shared ones. So each is run once, and what it did is written into the trace.
"""

import inspect
import io
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from brevitas import proxy as proxies
from brevitas.core.quant import BinaryQuant, ClampedBinaryQuant, RescalingIntQuant, TernaryQuant, TruncIntQuant
from brevitas.nn.mixin.base import QuantRecurrentLayerMixin
from brevitas.nn.quant_rnn import GateWeight
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas.quant_tensor import QuantTensor
from brevitas.utils.quant_utils import float_to_int_impl_to_enum
from onnx import ModelProto, NodeProto
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from hwsim.errors import HwsimError, ModelError, first_line, ignoring_warnings
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.importers.interpreter import with_forward
from hwsim.frontend.importers.onnx import OnnxModule
from hwsim.frontend.importers.onnx.graph import Graph
from hwsim.frontend.modules import in_float32

_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "__array__", "equal", "allclose"}
_OPSET = 18
_INSIDE_A_QUANTIZER = re.compile(r"(\.fused_activation_quant_proxy)?\.tensor_quant$")
_OF_CONSTANTS = (proxies.WeightQuantProxyFromInjector, proxies.BiasQuantProxyFromInjector)
_OF_ACTIVATIONS = (proxies.ActQuantProxyFromInjector, proxies.TruncQuantProxyFromInjector)
_ANY_CODE = torch.tensor(32.0)
_Writer = Callable[[Tensor], Tensor]
"""Puts a quantizer of its argument into the trace."""


class _Flat(nn.Module):
    """A model on plain lists of tensors, which is all that a trace can take and give."""

    def __init__(self, model: nn.Module, call: ModelCall) -> None:
        super().__init__()
        self.model, self._call = model, call
        self._parts = list(model.named_modules())

    def named_modules(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Module]]:
        """A trace keeps only the end of each path, so modules go by number."""
        yield "", self
        yield from ((f"module{number}", module) for number, (_, module) in enumerate(self._parts))

    def path_of(self, node: NodeProto, makers: dict[str, NodeProto]) -> str:
        """A recurrent cell has many products, so each is called after the gate whose weights it takes."""
        source = makers.get(node.input[1]) if node.op_type in ("MatMul", "Gemm") else None
        while source is not None and source.op_type == "Transpose":
            source = makers.get(source.input[0])
        gates = [part for part in self._callers(source) if isinstance(part[1], GateWeight)] if source else []
        path = next((path for path, _ in reversed(gates or self._callers(node))), "")
        return _INSIDE_A_QUANTIZER.sub("", path).replace("._fast_cell", ".cell")

    def _callers(self, node: NodeProto) -> list[tuple[str, nn.Module]]:
        return [self._parts[int(number)] for number in re.findall(r"/module(\d+)", node.name)]

    def result(self, *tensors: Tensor) -> Any:
        args, kwargs = _with_tensors(tuple(self._call), tensors)
        return _values(self.model(*args, **kwargs))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _FixedPadding():
            return tuple(_tensors(self.result(*tensors)))


class _FixedPadding(TorchFunctionMode):
    """Brevitas works "same" padding out from the input's size, which a trace would record as arithmetic on data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.pad and len(args) > 1:
            args = (args[0], [int(amount) for amount in args[1]], *args[2:])
        return func(*args, **kwargs or {})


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


def from_brevitas(model: nn.Module, call: ModelCall) -> nn.Module:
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
    return with_forward(
        OnnxModule,
        signature,
        lambda given: [pytree.key_get(given.arguments, places[port.name]) for port in graph.ports],
        lambda outputs: _with_tensors(result, outputs),
    )(graph)


def _exported(flat: _Flat, inputs: dict[str, Tensor]) -> ModelProto:
    file: Any = io.BytesIO()
    # A recurrent layer is unrolled for the example, whose first axis may be its time steps.
    is_fixed = any(isinstance(module, QuantRecurrentLayerMixin) for module in flat.model.modules())
    torch.onnx.export(
        flat,
        (*inputs.values(),),
        file,
        dynamo=False,
        opset_version=_OPSET,
        do_constant_folding=False,
        input_names=list(inputs),
        dynamic_axes={name: {0: f"{name}_batch"} for name, x in inputs.items() if x.ndim and not is_fixed},
    )
    exported = ModelProto.FromString(file.getvalue())
    nodes = exported.graph.node
    makers = {name: node for node in nodes for name in node.output}
    for node, path in [(node, flat.path_of(node, makers)) for node in nodes]:
        node.name = f"{path}/{node.op_type}"
    return exported


def record_quantizers(model: nn.Module) -> None:
    """Change the model so that a call records its quantizers, and a traced call after it replays them."""
    for path, proxy in list(model.named_modules()):
        if not isinstance(proxy, QuantProxyFromInjector) or not proxy.is_quant_enabled:
            continue
        if proxy.is_groupwise or not isinstance(proxy, _OF_CONSTANTS + _OF_ACTIVATIONS):
            raise ModelError(
                f"{path} is a {'group-wise' if proxy.is_groupwise else 'float'} quantizer, which is not imported"
            )
        holder = getattr(proxy, "fused_activation_quant_proxy", proxy)
        holder.tensor_quant = _Recorder(holder.tensor_quant, path, isinstance(proxy, _OF_CONSTANTS))


class _Recorder(nn.Module):
    """Stands in for a `tensor_quant`, which gives the values, then their scale, zero point and bit width."""

    def __init__(self, quantizer: nn.Module, path: str, is_of_constants: bool) -> None:
        super().__init__()
        self.quantizer, self.path, self.is_of_constants = quantizer, path, is_of_constants
        self._calls = deque[tuple[_Writer, list[Tensor]]]()
        self._constants: list[Tensor] = []

    def forward(self, x: Tensor, *others: Any) -> tuple[Tensor, ...]:
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            write, settings = self._calls.popleft()
            return write(x), *settings
        values, *settings = (part.detach().clone() for part in self.quantizer(x, *others))
        try:
            _check_whole(values, *settings[:2])
            if self.is_of_constants:
                write = self._constant(values, *settings[:2])
            else:
                _check_static(self.quantizer(x * 1.7 + 0.3, *others), *settings[:2])
                write = _activation(self.quantizer, others, *settings)
        except ModelError as error:
            raise ModelError(f"the quantizer {self.path} {error}") from error
        self._calls.append((write, settings))
        return values, *settings

    def _constant(self, values: Tensor, scale: Tensor, zero: Tensor) -> _Writer:
        """The values are rounded already. Equal ones stay one tensor, so that a reused layer has one weight."""
        self._constants.append(next((x for x in self._constants if torch.equal(x, values)), values))
        values = self._constants[-1]
        return lambda _: _node("Quant", values, scale, zero, _ANY_CODE)


def _check_whole(values: Tensor, scale: Tensor, zero: Tensor) -> None:
    codes = values.double() / scale + zero
    if (zero % 1).any():
        raise ModelError("has a zero point that is no integer, so no code stands for 0")
    if not torch.allclose(codes, codes.round(), 1e-6, 1e-3):
        raise ModelError("gives values that are no multiples of its scale; is it delayed, or only observing?")


def _check_static(on_other_data: tuple[Tensor, ...], scale: Tensor, zero: Tensor) -> None:
    if not (torch.equal(on_other_data[1], scale) and torch.equal(on_other_data[2], zero)):
        raise ModelError("takes its scale from each input; use a static one, or leave it out and set inputs.dynamic")
    _check_whole(*on_other_data[:3])


def _activation(quantizer: Any, others: tuple[Any, ...], scale: Tensor, zero: Tensor, bits: Tensor) -> _Writer:
    if isinstance(quantizer, BinaryQuant | ClampedBinaryQuant):
        return lambda x: _node("BipolarQuant", x, scale)
    if isinstance(quantizer, TernaryQuant):
        threshold = quantizer.threshold * scale
        return lambda x: _node(
            "Quant", torch.where(x.abs() > threshold, x.sign() * scale, 0), scale, zero, bits, narrow_i=1
        )
    if isinstance(quantizer, TruncIntQuant):
        options = _options(quantizer, others[3])
        inputs = [part.detach().clone() for part in others[:3]]
        return lambda x: _node("Trunc", x, *inputs, scale, bits, **options)
    if not isinstance(quantizer, RescalingIntQuant):
        raise ModelError(f"is a {type(quantizer).__name__}, which is not imported")
    options = _options(quantizer.int_quant, quantizer.int_quant.signed)
    if bits != 1 or not options["signed_i"]:
        return lambda x: _node("Quant", x, scale, zero, bits, **options)
    # One signed bit holds −1 and 0 in Brevitas, but ±1 in QONNX.
    low, high = ((code - zero) * scale for code in (options["narrow_i"] - 1, 0))
    return lambda x: _node("Quant", x.clamp(low, high), scale, zero, bits + 1, **options)


def _options(quantizer: Any, signed: Any) -> dict[str, Any]:
    rounding = float_to_int_impl_to_enum(quantizer.float_to_int_impl) or type(quantizer.float_to_int_impl).__name__
    return {"signed_i": int(signed), "narrow_i": int(quantizer.narrow_range), "rounding_mode_s": str(rounding)}


def _node(op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    result: Tensor = _QonnxNode.apply(op, attributes, *inputs)  # type: ignore[no-untyped-call]
    return result


class _QonnxNode(torch.autograd.Function):
    """A trace needs only the shape of its result."""

    @staticmethod
    def forward(context: Any, op: str, attributes: dict[str, Any], x: Tensor, *settings: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def symbolic(graph: Any, op: str, attributes: dict[str, Any], x: Any, *settings: Any) -> Any:
        return graph.op(f"qonnx.custom_op.general::{op}", x, *settings, **attributes).setType(x.type())
