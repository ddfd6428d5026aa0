"""The node that an operator's function is given, and the table of those functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.frontend.quantizers import on_grid, storage_for

MICROSOFT, QONNX = "com.microsoft", "qonnx"


@dataclass(frozen=True)
class Codes:
    """A quantized activation. It is held as the floats that it stands for, which is how the lowering knows it."""

    floats: Tensor
    scale: float
    zero_point: int
    dtype: np.dtype[Any]

    @classmethod
    def nearest(cls, x: Tensor, scale: float, zero_point: int, dtype: np.dtype[Any]) -> "Codes":
        return cls(on_grid(x, scale, zero_point, *code_range(dtype)), scale, zero_point, dtype)

    def with_floats(self, x: Tensor) -> "Codes":
        return self.nearest(x, self.scale, self.zero_point, self.dtype)

    def with_integers(self, codes: Tensor) -> "Codes":
        return self.with_floats((codes.float() - self.zero_point) * self.scale)

    def integers(self) -> Tensor:
        return ((self.floats / self.scale).round() + self.zero_point).to(torch_type(self.dtype))


Value = Tensor | Codes | Array
"""An array is known before the model runs: a constant, or lengths of axes, which may be symbols."""


@dataclass(frozen=True)
class OnnxStep:
    """A node of the graph, with its attributes read."""

    name: str
    op: str
    """The operator's name, with its domain in front unless that is the standard one."""
    path: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        return f"ONNX node {self.name!r} ({ascii(self.op)[1:-1]})"


@dataclass(frozen=True)
class OnnxNode:
    """A step with the values of its inputs."""

    step: OnnxStep
    values: Sequence[Value | None]
    held: Mapping[int, Tensor] = field(default_factory=dict)
    """The module's buffer for each constant, by the id of its array."""

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.step.attributes.get(attribute, default)

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.step.attributes:
            raise ModelError(f"it lacks the attribute {attribute}")
        return self.step.attributes[attribute]

    def choice(self, attribute: str, *supported: Any) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        value = self.get(attribute, supported[0])
        if value not in supported:
            raise ModelError(f"{attribute}={value!r} is not supported, only {', '.join(map(repr, supported))}")
        return value

    def value(self, index: int) -> Value:
        value = self.values[index] if index < len(self.values) else None
        if value is None:
            raise ModelError(f"it lacks input {index}")
        return value

    def tensor(self, index: int = 0) -> Tensor:
        value = self.value(index)
        return self.held[id(value)] if id(value) in self.held else as_tensor(value)

    def optional(self, index: int) -> Tensor | None:
        return self.tensor(index) if self.has(index) else None

    def tensors(self) -> list[Tensor]:
        return [self.tensor(index) for index in range(len(self.values))]

    def array(self, index: int) -> Array:
        value = self.value(index)
        if not isinstance(value, np.ndarray):
            raise ModelError(f"its input {index} must follow from constants and shapes, but depends on the data")
        return value

    def number(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """Many settings were attributes in early opsets, and are inputs since."""
        return self.array(index).item() if self.has(index) else self.get(attribute, default)

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> Any:
        return self.array(index).reshape(-1).tolist() if self.has(index) else self.get(attribute, default)

    def on(self, *values: Value | None) -> "OnnxNode":
        """The same attributes with other inputs."""
        return replace(self, values=values)


@dataclass(frozen=True)
class Operator:
    run: Callable[[OnnxNode], Any]
    attributes: frozenset[str]
    keeps_codes: bool
    """Whether it only picks elements of its first input, so that their scale holds for its result."""
    has_many_outputs: bool


OPERATORS: dict[str, Operator] = {}


def operator(
    op: str, attributes: str = "", *, keeps_codes: bool = False, has_many_outputs: bool = False
) -> Callable[[Callable[[OnnxNode], Any]], Callable[[OnnxNode], Any]]:
    """Enter a function in the table. A node with any attribute but these is refused."""

    def enter(run: Callable[[OnnxNode], Any]) -> Callable[[OnnxNode], Any]:
        OPERATORS[op] = Operator(run, frozenset(attributes.split()), keeps_codes, has_many_outputs)
        return run

    return enter


def code_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    """torch computes on no integers under 8 bits, and no unsigned ones over 8."""
    if dtype.kind in "fb":
        return torch.float32 if dtype.kind == "f" else torch.bool
    return torch.int64 if dtype.itemsize == 8 or dtype == np.uint32 else storage_for(*code_range(dtype))


def for_torch(array: Array) -> Array:
    return array.astype(str(torch_type(array.dtype)).removeprefix("torch."), copy=False)


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Codes):
        return value.integers()
    if value.dtype != object:
        return torch.tensor(for_torch(value))
    lengths = [torch.scalar_tensor(length, dtype=torch.int64).reshape(1) for length in value.flat]
    return torch.cat(lengths).reshape(value.shape)
