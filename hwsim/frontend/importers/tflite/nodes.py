"""The node that an operator's function is given, and the table of those functions.

A quantized tensor is held as the floats that its codes stand for, which is how the lowering knows it.
"""

import math
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tflite
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.formats import IntegerFormat
from hwsim.frontend.fixed_point import integer_kernel
from hwsim.frontend.importers.tflite.files import Operator, TensorInfo, names_of
from hwsim.frontend.quantizers import dequantize_per_channel, dequantize_per_tensor, quantize_per_tensor
from hwsim.frontend.schemes import Scheme, dequantize_blocks
from hwsim.graph.torchao_rule import TorchaoRule

_ACTIVATIONS = names_of(tflite.ActivationFunctionType)
CLAMPS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
Bounds = tuple[float | None, float | None]


def torch_type(info: TensorInfo) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, "float32" if "float" in info.type else info.type.replace("int4", "int8"))
    return dtype


class Grid(NamedTuple):
    """The quantization of an activation. `low` and `high` are the codes that a result is clamped to."""

    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    @classmethod
    def whole(cls, scale: float, dtype: torch.dtype, zero_point: int = 0) -> "Grid":
        return cls(scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)

    @classmethod
    def of(cls, info: TensorInfo) -> "Grid":
        if info.scales.size != 1 or info.type in ("int4", "int64"):
            raise ModelError(f"the activation {info.name[:60]!r} needs one scale, and codes of 8 to 32 bits")
        return cls.whole(float(checked_scales(info)[0]), torch_type(info), int(info.zero_points[0]))

    def clamped(self, low: float | None, high: float | None) -> "Grid":
        """LiteRT divides a bound by the scale in float32, and rounds ties away from zero."""

        def code(bound: float) -> int:
            steps = float(np.float32(bound / self.scale)) if abs(bound) < self.scale * 2**32 else bound * 2**32
            nearest = self.zero_point + int(math.copysign(math.floor(abs(steps) + 0.5), steps))
            return min(max(nearest, self.low), self.high)

        return self._replace(low=self.low if low is None else code(low), high=self.high if high is None else code(high))

    def nearest(self, x: Tensor) -> Tensor:
        values: Tensor = dequantize_per_tensor(quantize_per_tensor(x, *self), self.scale, self.zero_point)
        return values

    def kernel(self, name: str, inputs: Sequence[tuple[Tensor, float]], *settings: float) -> Tensor:
        """Run a kernel of `graph.fixed_point` on (tensor, scale) pairs. Its result has this grid."""
        tensors, scales = zip(*inputs, strict=True)
        result: Tensor = integer_kernel(name, [*tensors], [*map(float, scales)], [*map(float, settings)], *self)
        return result

    def from_integers(self, codes: Tensor) -> Tensor:
        return self.nearest(self.kernel("codes", [(codes, 0)], -self.zero_point))

    def to_integers(self, x: Tensor) -> Tensor:
        return self._replace(scale=0.0).kernel("codes", [(x, self.scale)], self.zero_point)

    def relabelled(self, x: Tensor, own: "Grid") -> Tensor:
        """The codes of x, which lies on `own`, with this grid's meaning."""
        if self[:2] == own[:2]:
            return x
        return self.nearest(self.kernel("codes", [(x, own.scale)], own.zero_point - self.zero_point))


def checked_scales(info: TensorInfo) -> Array:
    if not (np.isfinite(info.scales) & (info.scales >= np.finfo(np.float32).tiny)).all():
        raise ModelError(f"the tensor {info.name[:60]!r} has a scale that is not a positive, finite number")
    limits = torch.iinfo(torch_type(info))
    if info.zero_points.min() < limits.min or info.zero_points.max() > limits.max:
        raise ModelError(f"the tensor {info.name[:60]!r} has a zero point that {info.type} cannot hold")
    return info.scales


def dequantized(codes: Tensor, scales: Array, zero_points: Array, axis: int) -> Tensor:
    """A constant's values. The lowering finds its codes again."""
    if scales.size == 1:
        return dequantize_per_tensor(codes, scales.item(), zero_points.item())  # type: ignore[no-any-return]
    # torch.tensor would add four nodes to the exported graph for each of these, and double the time to compile.
    return dequantize_per_channel(codes, *map(torch.from_numpy, (scales, zero_points)), axis)  # type: ignore[no-any-return]


def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    return x if low is None else torch.relu(x) if high is None else x.clamp(low, high)


@dataclass(frozen=True)
class Run:
    """What the operators of one call share."""

    tensors: Sequence[TensorInfo]
    arrays: Mapping[int, Array]
    """The constants, by tensor."""
    values: MutableMapping[int, Tensor]
    """The constants as they are stored, and what has been computed so far."""
    shapes: Mapping[int, tuple[int, ...]]
    """The shapes of the computed tensors at the file's own batch size."""
    batch: Any
    """The number of samples, if they share a call where the file has one; else None."""
    states: MutableMapping[Any, Tensor]
    """Variable tensors by index, and resource variables by name."""
    within: Callable[[str, Callable[[], Any]], Any]
    first_input: int
    read: Container[int]
    """The tensors that some operator takes."""


@dataclass(frozen=True)
class Node:
    operator: Operator
    path: str
    run: Run

    def has(self, index: int) -> bool:
        return index < len(self.operator.inputs) and self.operator.inputs[index] >= 0

    def number(self, index: int) -> int:
        """An input's index among the tensors."""
        if not self.has(index):
            raise ModelError(f"it lacks input {index}")
        return self.operator.inputs[index]

    def info(self, index: int = 0) -> TensorInfo:
        return self.run.tensors[self.number(index)]

    @property
    def output(self) -> TensorInfo:
        return self.run.tensors[self.operator.outputs[0]]

    def __getitem__(self, option: str) -> Any:
        """An option. As in LiteRT, an operator without options has zeros."""
        return self.operator.options.get(option) or 0

    def is_constant(self, index: int) -> bool:
        return self.number(index) in self.run.arrays

    def stored(self, index: int) -> Tensor:
        if self.number(index) not in self.run.values:
            raise ModelError(f"no earlier operator gives its input {index}")
        return self.run.values[self.number(index)]

    def tensor(self, index: int = 0) -> Tensor:
        info, stored = self.info(index), self.stored(index)
        if info.is_quantized and self.is_constant(index):
            return dequantized(stored, checked_scales(info), info.zero_points, info.channel_axis)
        return stored

    def weights(self, index: int = 1) -> Tensor:
        """If they are codes and the input is float, LiteRT quantizes that as it runs: by row, or by image."""
        info = self.info(index)
        if self.info().is_quantized or not (info.is_quantized and self.is_constant(index)):
            return self.tensor(index)
        is_convolution, scales = "CONV" in self.operator.op, checked_scales(info)
        is_asymmetric = scales.size > 1 if is_convolution else self["AsymmetricQuantizeInputs"]
        method, low = ("asymmetric", -128) if is_asymmetric else ("symmetric", -127)
        rule = TorchaoRule(IntegerFormat(8), method, low, 127, float(np.finfo(np.float32).tiny))
        scheme = Scheme(info.type, "channel" if scales.size > 1 else "tensor", inputs=rule, by_token=not is_convolution)
        shape = [-1 if axis == info.channel_axis else 1 for axis in range(len(info.shape))]
        scaling = (torch.from_numpy(x.reshape(shape)) for x in (scales, np.zeros(1, np.int64)))
        return dequantize_blocks(self.stored(index), *scaling, scheme.to_json())  # type: ignore[no-any-return]

    def tensors(self) -> list[Tensor]:
        return [self.tensor(index) for index in range(len(self.operator.inputs))]

    def integers(self, index: int = 0) -> Tensor:
        """An input as the file's runtime holds it."""
        info, stored = self.info(index), self.stored(index)
        return Grid.of(info).to_integers(stored) if info.is_quantized and not self.is_constant(index) else stored

    def array(self, index: int) -> Array:
        if not self.is_constant(index):
            raise ModelError(f"its input {index} must follow from constants and shapes, but depends on the data")
        return self.run.arrays[self.number(index)]

    def numbers(self, index: int) -> list[Any]:
        return list(self.array(index).reshape(-1).tolist())

    def shape(self, index: int = 0) -> tuple[int, ...]:
        """An input's shape at the file's own batch size."""
        return self.run.shapes.get(self.number(index)) or tuple(self.stored(index).shape)

    def keep_batch_size(self) -> None:
        """An operator that could mix samples calls this, and the model then runs at the file's own batch size."""
        if self.run.batch is not None:
            raise ModelError("it works along the batch")

    @property
    def activation(self) -> str:
        return _ACTIVATIONS.get(self["FusedActivationFunction"], "of an unknown kind")

    @property
    def bounds(self) -> Bounds:
        """The clamp of a ReLU, whether it is fused or the operator itself."""
        name = self.operator.op if self.operator.op in CLAMPS else self.activation
        if name not in CLAMPS:
            raise ModelError(f"the fused activation {name} is not supported")
        return CLAMPS[name]

    def bias(
        self, index: int, input_scale: float | None, weights: int = 1, dtype: torch.dtype | None = None
    ) -> Tensor | None:
        """LiteRT adds an integer bias to the sums as it is, whatever scale the file states."""
        if not self.has(index):
            return None
        if "float" in self.info(index).type:
            return self.tensor(index)
        if input_scale is None or not self.info(weights).is_quantized:
            raise ModelError("it has an integer bias, but an operand without a scale")
        scales = input_scale * checked_scales(self.info(weights))
        if not self.is_constant(index) or scales.size not in (1, self.array(index).size):
            raise ModelError("its bias must be a constant with one number for each channel")
        codes = self.stored(index) if self.stored(index).ndim == 1 else self.stored(index).reshape(-1)
        return dequantized(
            codes if dtype in (None, codes.dtype) else codes.to(dtype), scales, np.zeros(scales.size, np.int64), 0
        )

    def scale(self, index: int = 0) -> float | None:
        return Grid.of(self.info(index)).scale if self.info(index).is_quantized else None


class Entry(NamedTuple):
    run: Callable[[Node], Any]
    finish: Callable[[Node, TensorInfo, Tensor], Tensor]


OPERATORS: dict[str, Entry] = {}


def _rounded(node: Node, info: TensorInfo, y: Tensor) -> Tensor:
    if info.is_quantized:
        return Grid.of(info).clamped(*node.bounds).nearest(y)
    return y if node.operator.op in CLAMPS else clamp(y, *node.bounds)


def _table(finish: Callable[[Node, TensorInfo, Tensor], Tensor], ops: Sequence[str]) -> Callable[[Any], Any]:
    def enter(run: Callable[[Node], Any]) -> Callable[[Node], Any]:
        OPERATORS.update(dict.fromkeys(ops, Entry(run, finish)))
        return run

    return enter


def computing(*ops: str) -> Callable[[Callable[[Node], Any]], Callable[[Node], Any]]:
    """Enter a function that gives real values. The fused activation and the output's quantizer follow it."""
    return _table(_rounded, ops)


def moving(*ops: str, source: int = 0) -> Callable[[Callable[[Node], Any]], Callable[[Node], Any]]:
    """Enter a function whose codes are on the grid of input `source`. LiteRT copies them, whatever the output's is."""

    def finish(node: Node, info: TensorInfo, y: Tensor) -> Tensor:
        own = node.info(source)
        if own.type != info.type or (own.is_quantized and not info.is_quantized):
            raise ModelError(f"it takes {own.type} and gives {info.type}, or drops a scale")
        if not own.is_quantized:
            return Grid.of(info).from_integers(y) if info.is_quantized else y
        if node.is_constant(source) and own.scales.size > 1:
            return y
        return Grid.of(info).nearest(y) if node.is_constant(source) else Grid.of(info).relabelled(y, Grid.of(own))

    return _table(finish, ops)


def complete(*ops: str) -> Callable[[Callable[[Node], Any]], Callable[[Node], Any]]:
    """Enter a function that gives its outputs as they are."""
    return _table(lambda node, info, y: y, ops)
