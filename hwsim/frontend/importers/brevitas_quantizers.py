"""Brevitas' quantizers as QONNX nodes.

Brevitas' own export misstates several: one-bit and ternary activations, weights and biases that do not round to
nearest, and quantizers that are shared. So each is run once, and what it did is written into the trace.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from brevitas import proxy as proxies
from brevitas.core.quant import BinaryQuant, ClampedBinaryQuant, RescalingIntQuant, TernaryQuant, TruncIntQuant
from brevitas.proxy.quant_proxy import QuantProxyFromInjector
from brevitas.utils.quant_utils import float_to_int_impl_to_enum
from torch import Tensor, nn

from hwsim.errors import ModelError

_OF_CONSTANTS = (proxies.WeightQuantProxyFromInjector, proxies.BiasQuantProxyFromInjector)
_OF_ACTIVATIONS = (proxies.ActQuantProxyFromInjector, proxies.TruncQuantProxyFromInjector)
_ANY_CODE = torch.tensor(32.0)
_Writer = Callable[[Tensor], Tensor]
"""Puts a quantizer of its argument into the trace."""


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
