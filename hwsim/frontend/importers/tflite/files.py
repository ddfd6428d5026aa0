"""Reading a .tflite flatbuffer into plain records, trusting none of its offsets, lengths and indices."""

import math
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from hwsim.arith.arrays import Array
from hwsim.errors import FileError, HwsimError, ModelError, printable
from hwsim.frontend.importers.interpreter import MAX_ELEMENTS

IDENTIFIER = b"TFL3"
MAX_BYTES = 1 << 32
MAX_AXES = 8
_LONGEST_NAME = 1 << 12
_READINGS, _ENTRY_BYTES = 8, 128
"""Tables may share their parts. A file's entries may add up to so many times its size, each counting at least this."""


def names_of(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if isinstance(value, int)}


_TYPES, _OPERATORS, _OPTIONS = map(names_of, (tflite.TensorType, tflite.BuiltinOperator, tflite.BuiltinOptions))
NUMERIC_TYPES = {"float16", "float32", "float64", "bool", "int4", "int8", "uint8", "int16", "int32", "int64"}


@dataclass(frozen=True, eq=False)
class TensorInfo:
    name: str
    type: str
    """The schema's name for the element type, in lower case."""
    shape: tuple[int, ...]
    free_axes: tuple[int, ...] = ()
    scales: Array = field(default_factory=lambda: np.zeros(0))
    """Empty unless it is quantized."""
    zero_points: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    channel_axis: int = 0
    data: Array | None = None
    is_variable: bool = False
    defect: str = ""
    """Why no operator can use it, if that is so."""

    @property
    def is_quantized(self) -> bool:
        return bool(self.scales.size)


@dataclass(frozen=True, eq=False)
class Operator:
    op: str
    """The schema's name for a built-in operator, or CUSTOM."""
    custom_name: str
    inputs: tuple[int, ...]
    """Indices of tensors, with −1 for an optional one that is absent."""
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: list[TensorInfo]
    operators: list[Operator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    port_names: Mapping[int, str]
    """What the model's signature calls its inputs and outputs, by tensor."""


def load_bytes(source: str | os.PathLike[str]) -> bytes:
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path):
        raise FileError(f"there is no file '{source}'")
    try:
        with open(path, "rb") as stream:
            head = stream.read(8)
            if head == b"version ":
                raise ModelError(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
            if head[4:] != IDENTIFIER:
                raise ModelError(f"{path} is not a TFLite model: it lacks the identifier {IDENTIFIER.decode()}")
        if path.stat().st_size > MAX_BYTES:
            raise ModelError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def read_subgraphs(content: bytes, name: object) -> list[Subgraph]:
    """The first subgraph is the model."""
    try:
        return _Reader(content).subgraphs()
    except HwsimError as error:
        raise ModelError(f"{name} is truncated or damaged: {error}") from error
    except (struct.error, IndexError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(
            f"{name} is truncated or damaged: a table points outside its {len(content):,} bytes"
        ) from error


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.content, self.model = content, tflite.Model.GetRootAs(content)
        self.budget = _READINGS * len(content) + (1 << 20)
        self.constants: dict[tuple[int, str, tuple[int, ...]], Array | None] = {}

    def spend(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise ModelError(f"its tables claim more than {len(self.content):,} bytes can hold")

    def entries(self, table: Any, vector: str) -> Iterator[Any]:
        count, entry = getattr(table, f"{vector}Length")(), getattr(table, vector)
        self.spend(count * _ENTRY_BYTES)
        return map(entry, range(count))

    def numbers(self, table: Any, vector: str) -> Array:
        found: Array = getattr(table, f"{vector}AsNumpy")() if getattr(table, f"{vector}Length")() else np.zeros(0, int)
        self.spend(found.nbytes)
        return found

    def text(self, raw: bytes | None) -> str:
        self.spend(len(raw or b""))
        return printable((raw or b"")[:_LONGEST_NAME].decode(errors="replace"), "_")

    def subgraphs(self) -> list[Subgraph]:
        if self.model.Version() != 3:
            raise ModelError(f"it claims the schema version {self.model.Version()}, and only 3 exists")
        # Files from before 2021 have only the deprecated code.
        codes = [
            (max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), self.text(code.CustomCode()))
            for code in self.entries(self.model, "OperatorCodes")
        ]
        for number in range(self.model.BuffersLength()):  # A truncated file may lack only unused ones.
            self.spend(_ENTRY_BYTES)
            self.buffer(number)
        graphs = [self.subgraph(graph, at, codes) for at, graph in enumerate(self.entries(self.model, "Subgraphs"))]
        if not (graphs and graphs[0].inputs and graphs[0].outputs):
            raise ModelError("it has no graph with inputs and outputs")
        return graphs

    def subgraph(self, graph: Any, number: int, codes: list[tuple[int, str]]) -> Subgraph:
        tensors = [self.tensor(entry, at) for at, entry in enumerate(self.entries(graph, "Tensors"))]

        def indices(table: Any, vector: str, least: int = 0) -> tuple[int, ...]:
            found = tuple(self.numbers(table, vector).tolist())
            if bad := [index for index in found if not least <= index < len(tensors)]:
                raise ModelError(f"it refers to tensor {bad[0]}, but has {len(tensors)} tensors")
            return found

        operators = [self.operator(entry, codes, indices) for entry in self.entries(graph, "Operators")]
        signature = next((x for x in self.entries(self.model, "SignatureDefs") if x.SubgraphIndex() == number), None)
        ports = [x for side in ("Outputs", "Inputs") for x in self.entries(signature, side)] if signature else []
        names = {port.TensorIndex(): self.text(port.Name()) for port in ports}
        return Subgraph(tensors, operators, indices(graph, "Inputs"), indices(graph, "Outputs"), names)

    def operator(self, entry: Any, codes: list[tuple[int, str]], indices: Callable[..., tuple[int, ...]]) -> Operator:
        if entry.OpcodeIndex() >= len(codes):
            raise ModelError(f"it refers to operator code {entry.OpcodeIndex()}, but has {len(codes)} of those")
        code, custom_name = codes[entry.OpcodeIndex()]
        tensors = indices(entry, "Inputs", -1), indices(entry, "Outputs"), indices(entry, "Intermediates")
        return Operator(_OPERATORS.get(code, f"built-in operator {code}"), custom_name, *tensors, self.options(entry))

    def options(self, operator: Any) -> dict[str, Any]:
        """The fields by the names of the schema package's methods, such as StrideH."""
        kind, table = getattr(tflite, _OPTIONS.get(operator.BuiltinOptionsType(), ""), None), operator.BuiltinOptions()
        if kind is None or table is None:
            return {}
        options = kind()
        options.Init(table.Bytes, table.Pos)
        getters = [name for name, x in vars(kind).items() if hasattr(x, "__code__") and x.__code__.co_argcount == 1]
        vectors = [name.removesuffix("AsNumpy") for name in getters if name.endswith("AsNumpy")]
        scalars = {name: getattr(options, name)() for name in getters if not name.startswith(tuple(vectors))}
        texts = {name: self.text(value) for name, value in scalars.items() if isinstance(value, bytes)}
        return scalars | texts | {name: self.numbers(options, name).tolist() for name in vectors}

    def buffer(self, number: int) -> Array:
        if number >= self.model.BuffersLength():
            raise ModelError(f"it refers to buffer {number}, but has {self.model.BuffersLength()} buffers")
        buffer = self.model.Buffers(number)
        if buffer.Offset() > 1:  # Large models keep their constants after the flatbuffer.
            return np.frombuffer(self.content, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else np.zeros(0, np.uint8)

    def tensor(self, entry: Any, number: int) -> TensorInfo:
        name, kind = self.text(entry.Name()), _TYPES.get(entry.Type(), f"type {entry.Type()}").lower()
        label, shape = f"tensor {number} ({name[:60]!r})", tuple(self.numbers(entry, "Shape")[: MAX_AXES + 1].tolist())
        if len(shape) > MAX_AXES:
            raise ModelError(f"{label} claims {entry.ShapeLength():,} axes")
        if min(shape, default=0) < 0 or math.prod(n or 1 for n in shape) > MAX_ELEMENTS:
            raise ModelError(f"{label} claims the shape {shape}; the limit is {MAX_ELEMENTS:,} elements")
        free = tuple(np.flatnonzero(self.numbers(entry, "ShapeSignature")[: len(shape)] < 0).tolist())
        quantization, defect = entry.Quantization(), ""
        if kind not in NUMERIC_TYPES:
            defect = f"has the element type {kind}, which is not supported"
        elif entry.Sparsity() is not None:
            defect = "is stored in a sparse form; convert the model without EXPERIMENTAL_SPARSITY"
        elif quantization is not None and quantization.DetailsType():
            defect = "has blockwise or custom quantization; only scales by tensor or by channel are supported"
        if defect:
            return TensorInfo(name, kind, shape, defect=defect)
        key = entry.Buffer(), kind, shape
        if key not in self.constants:
            self.constants[key] = self.elements(self.buffer(key[0]), kind, shape, label) if key[0] else None
        data = np.zeros(shape, _numpy_type(kind)) if 0 in shape else self.constants[key]
        scaling = self.scaling(quantization, shape, label) if quantization and "int" in kind else {}
        return TensorInfo(name, kind, shape, free, data=data, is_variable=entry.IsVariable(), **scaling)

    def elements(self, raw: Array, kind: str, shape: tuple[int, ...], label: str) -> Array | None:
        if not raw.size:
            return None
        count = math.prod(shape)
        size = (count + 1) // 2 if kind == "int4" else count * np.dtype(kind).itemsize
        if raw.size != size:
            raise ModelError(f"{label} claims {shape} elements of {kind}, but its buffer has {raw.size:,} bytes")
        self.spend(size)
        if kind == "int4":  # The low half of a byte comes first.
            return (np.stack([raw << 4, raw], -1).view(np.int8) >> 4).reshape(-1)[:count].reshape(shape)
        with np.errstate(all="ignore"):
            stored = raw if kind == "bool" else raw.view(np.dtype(kind).newbyteorder("<"))
            return stored.astype(_numpy_type(kind)).reshape(shape)

    def scaling(self, quantization: Any, shape: tuple[int, ...], label: str) -> dict[str, Any]:
        with np.errstate(invalid="ignore"):
            scales = self.numbers(quantization, "Scale").astype(np.float64)
        zeros = self.numbers(quantization, "ZeroPoint").astype(np.int64)
        if not scales.any():
            return {}
        # Some converters give a bias the axis of its layer's weights.
        axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
        if scales.size > 1 and not (0 <= axis < len(shape) and shape[axis] == scales.size):
            raise ModelError(f"{label} has {scales.size:,} scales for axis {axis} of the shape {shape}")
        if zeros.size not in (0, 1, scales.size):
            raise ModelError(f"{label} has {scales.size:,} scales and {zeros.size:,} zero points")
        return {"scales": scales, "zero_points": np.resize(zeros, scales.size), "channel_axis": axis}


def _numpy_type(kind: str) -> str:
    """Every float becomes float32."""
    return "float32" if "float" in kind else "int8" if kind == "int4" else kind
