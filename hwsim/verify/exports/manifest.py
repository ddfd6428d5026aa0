"""manifest.json: what each file of an export holds. docs/export.md describes it."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StringConstraints, ValidationError, model_validator

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.datapaths.gather import Window
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import FileError
from hwsim.formats import IntegerFormat
from hwsim.formats.packing import BitOrder
from hwsim.graph.trace import ProductScale
from hwsim.io import text
from hwsim.io.text import read_text
from hwsim.reference import nonlinear, tflite
from hwsim.verify.exports.layout import Arrangement, FileType
from hwsim.verify.vectors.signals import AXES, CONVERSIONS, PACKED, UNIT_MEMORIES, UNIT_OPERANDS, UNIT_TENSORS, Signal
from hwsim.verify.words import MAX_WORD_BITS, ByteOrder, Word

NAME, VERSION = "manifest.json", 1
KIND = "hwsim export"
MAX_BYTES = 256 << 20
_KINDS: dict[str, Any] = {
    "activation": nonlinear.Activation,
    "softmax": nonlinear.Softmax,
    "norm": nonlinear.Norm,
    "multiply": ProductScale,
    "scale": nonlinear.Scale,
    "table": nonlinear.Table,
    "polynomial_exp": nonlinear.PolynomialExp,
    "shift_exp": nonlinear.ShiftExp,
    "polynomial_gate": nonlinear.PolynomialGate,
    "logistic": nonlinear.Logistic,
    **{f"tflite_{part.__name__.lower()}": part for part in (*get_args(tflite.Settings), tflite.Multiplier)},
}
_NAMES = {part: kind for kind, part in _KINDS.items()}


Length = Annotated[int, Field(ge=1)]
Bits = Annotated[int, Field(ge=1, le=MAX_WORD_BITS)]
Index = Annotated[int, Field(ge=0)]
FolderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_]+$")]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True)


class FileEntry(_Entry):
    # An edited manifest must not lead a reader, or --force, out of the folder.
    path: Annotated[str, StringConstraints(pattern=r"^([A-Za-z0-9_]+/)?[A-Za-z0-9_]+\.[a-z]+$")]
    sha256: str


class TensorEntry(_Entry):
    format: str
    bits: Bits
    signed: bool
    fraction_bits: int
    axes: tuple[str, ...]
    shape: tuple[Length, ...]
    lane_bits: Bits
    lanes: Bits
    words: Length
    files: Annotated[dict[FileType, FileEntry], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not 0 < len(self.shape) == len(self.axes):
            raise ValueError("its shape does not fit its axes")
        if self.words != math.prod(self.shape[:-1]) * -(-self.shape[-1] // self.lanes):
            raise ValueError("its shape does not fill its words")
        if self.lanes * self.lane_bits > MAX_WORD_BITS:
            raise ValueError(f"its words are past the limit of {MAX_WORD_BITS:,} bits")
        return self

    def lengths(self, axes: str) -> tuple[int | None, ...]:
        return tuple(map(dict(zip(self.axes, self.shape, strict=True)).get, axes))


class SizesEntry(_Entry):
    g: Length
    m: Length
    k: Length
    n: Length


class OutputStageEntry(_Entry):
    format: str
    scale: FiniteFloat
    zero_point: Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
    low: int
    high: int

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if (fmt := IntegerFormat.from_name(self.format)) is None or not fmt.low <= self.low <= self.high <= fmt.high:
            raise ValueError("its low and high do not lie within an integer format")
        return self

    @classmethod
    def of(cls, params: QuantParams) -> Self:
        return cls.model_validate(vars(params) | {"format": replace(params.format, name="").name})

    def params(self) -> QuantParams:
        fmt = IntegerFormat.from_name(self.format)
        assert fmt is not None
        return QuantParams(fmt, self.scale, self.zero_point, self.low, self.high)


class WindowEntry(_Entry):
    size: tuple[Length, Length]
    stride: tuple[Length, Length]
    padding: tuple[tuple[int, int], tuple[int, int]]
    dilation: tuple[Length, Length]


class LayerEntry(_Entry):
    output_shape: tuple[Length, ...]
    groups: Length
    window: WindowEntry | None
    corner: tuple[int, int, int]


class PackingEntry(_Entry):
    kept: Length
    group: Length


class SparsityEntry(_Entry):
    packing: PackingEntry | None
    misfit: str | None
    macs_saved: Index
    cycles_saved: Index | None


class CaseEntry(_Entry):
    name: str
    folder: FolderName
    purpose: str
    samples: tuple[int, ...]
    arrangement: Arrangement
    sizes: SizesEntry
    tiles: int
    cycles: int | None
    overflows: dict[str, int] | None
    """None on a user's own PE, which hides them."""
    blocks: tuple[Length | None, Length | None]
    layer: LayerEntry | None
    output_stage: OutputStageEntry | None
    tensors: dict[str, TensorEntry]
    multiplier_table: FileEntry | None
    spec: dict[str, Any]
    sparsity: SparsityEntry | None = None
    weights_of: str = ""

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        names, layer, sizes = self.tensors.keys(), self.layer, self.sizes
        needed = {"inputs", "weights", "accumulators", *["padding"] * (self.arrangement is Arrangement.WHOLE)}
        needed |= {"multipliers", "shifts"} if names & {"multipliers", "shifts"} else set()
        needed |= set(PACKED) if self.sparsity and self.sparsity.packing else set()
        if missing := needed - names:
            raise ValueError(f"it lists no {min(missing)}")
        if unknown := names - {*AXES, *CONVERSIONS, *PACKED, "padding"}:
            raise ValueError(f"it lists an unknown tensor, {min(unknown)}")
        if layer is not None:
            shape, window = layer.output_shape, layer.window
            cols = shape[-1] if window is None and shape else shape[1] // layer.groups if len(shape) == 4 else 0
            rows = math.prod(shape) // (layer.groups * cols) if cols else 0
            extents = zip(layer.corner, (sizes.g, sizes.m, sizes.n), (layer.groups, rows, cols), strict=True)
            is_within = all(0 <= first <= n - size for first, size, n in extents)
            if layer.groups * rows * cols != math.prod(shape) or not is_within:
                raise ValueError("its sizes do not lie within its layer")
        return self

    @model_validator(mode="after")
    def _check_convolution(self) -> Self:
        """Only these numbers say how large a whole convolution is once it is unrolled."""
        if self.arrangement is Arrangement.WHOLE:
            layer, (height, width) = self.layer, self.tensors["inputs"].lengths("hw")
            if not (layer and layer.window and height and width):
                raise ValueError("it is laid out whole, and is no convolution")
            shape, pixels = layer.output_shape, Window(**vars(layer.window)).output_size(height, width)
            if shape != self.tensors["accumulators"].lengths("nchw") or shape[2:] != pixels:
                raise ValueError("its window and its inputs do not give its outputs")
        return self


class OriginEntry(_Entry):
    shape: tuple[Length, ...]
    row_axes: tuple[Index, ...]
    first_row: Index


class UnitEntry(_Entry):
    """An operation beside the array."""

    name: str
    folder: FolderName
    purpose: str
    samples: tuple[int, ...]
    cases_before: Index
    """How many of the manifest's cases run before it."""
    rows: Length
    row_length: Length
    clipped: Index
    origin: OriginEntry | None
    sources: Annotated[tuple[OutputStageEntry, ...], Field(min_length=1, max_length=len(UNIT_OPERANDS))]
    output_stage: OutputStageEntry
    settings: dict[str, Any]
    tensors: dict[str, TensorEntry]

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if unknown := self.tensors.keys() - UNIT_TENSORS:
            raise ValueError(f"it lists an unknown tensor, {min(unknown)}")
        for name in (*UNIT_OPERANDS[: len(self.sources)], "outputs"):
            if (tensor := self.tensors.get(name)) is None:
                raise ValueError(f"it lists no {name}")
            if len(tensor.axes) != 2 or tensor.lengths("mn") != (self.rows, self.row_length):
                raise ValueError(f"its sizes do not fit its {name}")
        if (origin := self.origin) is not None:
            row = [n for axis, n in enumerate(origin.shape) if axis in origin.row_axes]
            is_within = (origin.first_row + self.rows) * self.row_length <= math.prod(origin.shape)
            if not is_within or (len(row), math.prod(row)) != (len(origin.row_axes), self.row_length):
                raise ValueError("its rows do not lie within its tensor")
        return self


class LayoutEntry(_Entry):
    arrangement: Arrangement
    skew: bool
    lane_order: BitOrder
    byte_order: ByteOrder
    orders: tuple[str, ...] = ()
    """This and the rest are what was asked for. Each tensor says what came of it."""
    file_types: tuple[FileType, ...] = (FileType.HEX,)
    word_bits: dict[str, int] = {}
    lanes: dict[str, int | str] = {}
    adc_codes: bool = False


class Manifest(_Entry):
    kind: str = KIND
    version: int = VERSION
    hwsim: str
    source: dict[str, Any]
    layout: LayoutEntry
    topology: FileEntry
    cases: tuple[CaseEntry, ...]
    units: tuple[UnitEntry, ...] = ()
    checksum: str | None = None
    """The SHA-256 of the other fields. An export need not have one."""

    @property
    def tensors(self) -> list[TensorEntry]:
        owners: list[CaseEntry | UnitEntry] = [*self.cases, *self.units]
        return [tensor for owner in owners for tensor in owner.tensors.values()]

    @property
    def files(self) -> list[FileEntry]:
        tables = [case.multiplier_table for case in self.cases if case.multiplier_table]
        return [*(file for tensor in self.tensors for file in tensor.files.values()), *tables, self.topology]


def _document_checksum(document: dict[str, Any]) -> str:
    """Hash the values alone, so that other line ends or indents make no difference."""
    rest = {key: value for key, value in document.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Return the manifest with its checksum."""
    document = manifest.model_dump(mode="json")
    document["checksum"] = _document_checksum(document)
    if len(content := json.dumps(document, indent=1) + "\n") > MAX_BYTES:
        raise FileError(f"the manifest would be past the limit of {MAX_BYTES:,} bytes; export fewer layers at a time")
    (folder / NAME).write_text(content, newline="\n")
    return manifest.model_copy(update={"checksum": document["checksum"]})


def read_manifest(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        raise FileError(f"{folder} is no export: it has no {NAME}" if folder.exists() else f"there is no {folder}")
    try:
        document = json.loads(read_text(path, MAX_BYTES))
    except json.JSONDecodeError as error:
        raise FileError(f"{path}, line {error.lineno}: {error.msg}") from error
    except (RecursionError, ValueError) as error:
        raise FileError(f"{path} is damaged: it is nested too deeply, or a number is too long") from error
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise FileError(f"{path} was not written by hwsim export")
    if document.get("version") != VERSION:
        raise FileError(f"this hwsim reads exports of version {VERSION}, and {path} has {document.get('version')}")
    try:
        manifest = Manifest.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        raise FileError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    if manifest.checksum not in (None, _document_checksum(document)):
        raise FileError(f'{path} has changed since it was exported; if that is meant, delete its "checksum"')
    return manifest


def split_settings(settings: Any) -> tuple[dict[str, Any], dict[str, Signal]]:
    """Split a unit's settings into constants for the manifest, and memories, which the constants name."""
    constants: dict[str, Any] = {"kind": _NAMES[type(settings)]}
    memories: dict[str, Signal] = {}
    for key, value in settings._asdict().items():
        if type(value) in _NAMES:
            constants[key], inner = split_settings(value)
            memories |= inner
        elif key in UNIT_MEMORIES:
            constants[key] = UNIT_MEMORIES[key]
            memories[UNIT_MEMORIES[key]] = Signal(np.array(value, np.int64), _word(key, value))
        else:
            constants[key] = value
    return constants, memories


def _word(key: str, numbers: tuple[int, ...]) -> Word:
    if key == "offsets":
        return Word(64)
    signed = key == "multipliers" or min(numbers) < 0
    return Word(max(~min(numbers), max(numbers), 1).bit_length() + signed, signed)


def join_settings(constants: dict[str, Any], read: Callable[[str], Array]) -> Any:
    def field(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return join_settings(value, read)
        if key in UNIT_MEMORIES:
            return tuple(read(value).tolist())
        if key == "rounding":
            return Rounding(value)
        if not isinstance(value, int | None):
            raise ValueError(f"its {key} is no integer")
        return value

    return _KINDS[constants["kind"]](**{key: field(key, value) for key, value in constants.items() if key != "kind"})


def checksum(path: Path) -> str:
    with text.opened(str(path)) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
