"""Layers that torchao has quantized, and LiteRT's hybrid ones, from the exported graph to the operands of the array.

As in torchao, a layer's weights also say how its input is quantized. The float network leaves that input unrounded.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError, OperandError
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor, get_format
from hwsim.formats.qtensor import along_axis, exact_codes, spread
from hwsim.frontend import imported
from hwsim.frontend import operators as ops
from hwsim.frontend.network import Network, module_path
from hwsim.frontend.operators import kind
from hwsim.frontend.quantizers import Levels
from hwsim.graph.torchao_rule import TorchaoRule
from hwsim.spec import Spec
from hwsim.spec.sections import ZeroPoints

_MOVES = {*ops.MOVE_NAMES, *ops.VIEWS, *ops.IDENTITIES, "_to_copy"}


class Scheme(NamedTuple):
    """How one layer is quantized."""

    format: str
    granularity: str | int = "channel"
    tensor_scale: float = 1.0
    inputs: TorchaoRule | Levels | None = None
    """A dynamic quantizer or a static one. None where torchao leaves the input in float."""
    by_token: bool = True
    """Whether each token's input codes are independent of the other tokens."""

    def to_json(self) -> str:
        return json.dumps(self, default=str)

    @classmethod
    def from_json(cls, text: str) -> "Scheme":
        scheme = cls(*json.loads(text))
        given: Any = scheme.inputs
        if given is None:
            return scheme
        is_dynamic = isinstance(given[0], str)
        return scheme._replace(inputs=TorchaoRule(get_format(given[0]), *given[1:]) if is_dynamic else Levels(*given))

    @property
    def settings(self) -> dict[str, Any]:
        """The keys under which an accelerator holds these codes."""
        keys: dict[str, Any] = {"weights.format": self.format}
        if self.granularity != getattr(get_format(self.format), "block_size", None):
            keys["weights.granularity"] = self.granularity
        if isinstance(rule := self.inputs, TorchaoRule):
            keys["inputs.format"] = str(rule.format)
            if rule.group != getattr(rule.format, "block_size", None):
                keys |= {"inputs.granularity": rule.group, "inputs.dynamic": True}
        return keys


@torch.library.custom_op("hwsim::dequantize_blocks", mutates_args=())
def dequantize_blocks(codes: Tensor, scales: Tensor, zero_points: Tensor, scheme: str) -> Tensor:
    """`codes` holds the elements' values. Each scale and zero point covers an equal block of them."""
    scales, zero_points = (per_element(x, codes.shape) for x in (scales, zero_points))
    return (codes.float() - zero_points) * scales.float()


dequantize_blocks.register_fake(lambda codes, *_: torch.empty_like(codes, dtype=torch.float32))


def per_element(per_block: Tensor, shape: torch.Size) -> Tensor:
    for axis, (count, length) in enumerate(zip(per_block.shape, shape, strict=True)):
        if 1 < count < length:
            per_block = per_block.repeat_interleave(length // count, axis)
    return per_block.expand(shape)


def absorb_schemes(network: Network) -> None:
    """Make each torchao weight a constant with codes, and hand its scheme to the layers that use it."""
    for node in network.graph.find_nodes(op="call_function", target=torch.ops.hwsim.dequantize_blocks.default):
        scheme = Scheme.from_json(node.args[3])
        for layer in _layers_of(node):
            layer.meta[imported.SCHEME] = scheme
        codes, *scaling = (network.constants[_before_copies(x)] for x in node.args[:3])
        network.constants[node] = dequantize_blocks(codes, *scaling, node.args[3])
        network.sources[node] = network.sources[node.all_input_nodes[0]]
        network.codes[node] = (codes, *(per_element(x, codes.shape) for x in scaling))
        node.op, node.target, node.args = "placeholder", node.name, ()


def _before_copies(node: Any) -> Any:
    return _before_copies(node.args[0]) if kind(node) in ops.IDENTITIES else node


def _layers_of(node: Node) -> Iterator[Node]:
    """Follow weights to their layers. Arithmetic on the way would lose the codes, and they would be chosen anew."""
    for user in node.users:
        name, is_table = kind(user), len(ops.shape_of(node)) == 2
        if name in ops.CHECKS | ops.SIZES or not user.users:
            continue
        if name in ops.PRODUCTS and user.args[1] is node:
            yield user
        elif name in _MOVES and len(user.all_input_nodes) == 1:
            yield from _layers_of(user)
        elif not (is_table and name in ("index", "index_select", "embedding")):
            raise ModelError(
                f"{user.target} in {module_path(user) or 'the model'} takes weights that torchao quantized, whose "
                "codes are kept only in a linear layer, a convolution or an embedding; leave them out of quantize_"
            )


def _refusal(scheme: Scheme, spec: Spec, where: str, section: str) -> ModelError:
    own = spec.flat()
    wanted = scheme.settings
    for port in ("inputs", "weights"):
        if isinstance(own[key := f"{port}.granularity"], int) and f"{port}.format" in wanted:
            wanted.setdefault(key, "tensor")
    keys = ", ".join(f"{key}={value}".lower() for key, value in wanted.items() if own[key] != value)
    remedy = f"set {keys}" if keys else "quantize it with scales by tensor, by channel, or in groups along k"
    return ModelError(f"{where} has quantized {section} whose codes this accelerator cannot hold; {remedy}")


def kept_weights(scheme: Scheme, parts: list[Array], k_axes: tuple[int, ...], spec: Spec, where: str) -> QTensor:
    """The weights' QTensor, from values, scales and zero points that all have the weights' shape."""
    port, values, refusal = spec.weights, parts[0], _refusal(scheme, spec, where, "weights")
    fmt, size = port.number_format, port.block_size
    if size:
        block = along_axis(values.shape, k_axes[0], size)
        first = tuple(slice(None, None, n) for n in block)
    else:
        block, is_one = None, port.granularity == "tensor" or scheme.granularity == "tensor"
        first = tuple(slice(1 if is_one or axis in k_axes else None) for axis in range(-values.ndim, 0))
    scale, zero = parts[1][first].astype(np.float64), parts[2][first].astype(np.int64)
    if any((spread(x, values.shape, block) != part).any() for x, part in zip((scale, zero), parts[1:], strict=True)):
        raise refusal
    if block is None and scale.size == 1:
        scale, zero = scale.reshape(()), zero.reshape(())
    if isinstance(fmt, IntegerFormat) != (values.dtype.kind != "f"):
        raise refusal
    if isinstance(fmt, IntegerFormat):
        if (weights := imported.fitted_weights(values, scale, zero, block, spec, where)) is None:
            raise refusal
        return weights
    outer = scheme.tensor_scale if getattr(fmt, "tensor_scale", None) else 1.0
    try:
        if isinstance(fmt, BlockFormat):
            # The graph holds the product of NVFP4's two scales in float32, which is too short for it.
            exact = fmt.scale.decode(fmt.scale.encode(scale / outer)).astype(np.float64) * outer
            if (exact.astype(np.float32) != scale.astype(np.float32)).any():
                raise refusal
            scale = exact
        stored = fmt.to_storage(exact_codes(fmt, values.astype(np.float32), "weight"))
    except OperandError:
        raise refusal from None
    return QTensor.from_storage(stored, fmt, scale, 0, block, outer)


def input_rule(scheme: Scheme, spec: Spec, where: str) -> TorchaoRule:
    """The model's dynamic quantizer, with its codes in `inputs.format`."""
    rule, fmt = scheme.inputs, spec.inputs.number_format
    assert isinstance(rule, TorchaoRule)
    if rule.group != spec.inputs.block_size:
        raise _refusal(scheme, spec, where, "inputs")
    if isinstance(rule.format, IntegerFormat) and isinstance(fmt, IntegerFormat):
        if (offset := imported.offset_into(fmt, rule.low, rule.high, None)) is not None:
            rule = rule._replace(format=fmt, low=rule.low + offset, high=rule.high + offset)
            if rule.zero_point != 0 and spec.zero_points is ZeroPoints.UNSUPPORTED:
                raise ModelError(f"{where} has inputs with a zero point, but zero_points is unsupported")
            return rule
    elif _encoding(rule.format) == _encoding(fmt):
        return rule._replace(format=fmt)
    raise _refusal(scheme, spec, where, "inputs")


def _encoding(fmt: Format) -> tuple[Format | None, ...]:
    """What codes and scales mean, apart from the rule that chooses them."""
    return (fmt.element, fmt.scale, fmt.tensor_scale) if isinstance(fmt, BlockFormat) else (fmt,)
