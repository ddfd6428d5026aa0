"""Reading an export's folders back as workloads and operations, for its own hardware or for other."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.gather import Window
from hwsim.datapaths.timing import Sizes, Tiling
from hwsim.errors import FileError, HwsimError, OperandError, UnknownNameError, first_line, suggest
from hwsim.formats import Format, get_format
from hwsim.formats.multipliers import Multiplier, Stored
from hwsim.io import StrPath
from hwsim.spec import Spec, load_spec
from hwsim.spec.rules import matching
from hwsim.spec.sparsity import Pattern
from hwsim.verify.exports.filetypes import Memory, read_file, read_npy
from hwsim.verify.exports.layout import IMAGE_AXES, Arrangement, FileType, Layout, Tiles, reordered
from hwsim.verify.exports.manifest import (
    NAME,
    CaseEntry,
    FileEntry,
    Manifest,
    UnitEntry,
    checksum,
    join_settings,
    read_manifest,
)
from hwsim.verify.vectors.geometry import Geometry, Unrolling
from hwsim.verify.vectors.operations import Operation, Origin
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, CONVERSIONS, PACKED, RESULTS, UNIT_OPERANDS, Signal
from hwsim.verify.vectors.workload import PackedWeights, Workload
from hwsim.verify.words import Packing, Word

_QUICKEST_FIRST = (FileType.NPY, FileType.RAW, FileType.HEX, FileType.BIN, FileType.COE, FileType.MIF, FileType.C)
ROW_AXES = "mn"
Entry = TypeVar("Entry", CaseEntry, UnitEntry)
AnyCase = TypeVar("AnyCase", bound="Case | UnitCase")


@dataclass(frozen=True, eq=False)
class Folder(Generic[Entry]):
    """The tensors in one folder of an export. Their files are read when they are asked for."""

    root: Path
    manifest: Manifest
    entry: Entry

    @property
    def name(self) -> str:
        return self.entry.name

    def memory(self, tensor: str) -> Memory:
        if tensor not in self.entry.tensors:
            raise UnknownNameError(f"{self.name} has no tensor '{tensor}'; {suggest(tensor, self.entry.tensors)}")
        entry, layout = self.entry.tensors[tensor], self.manifest.layout
        word = Word(entry.bits, entry.signed, entry.fraction_bits)
        if str(word) != entry.format:
            word = Word.of(self._format(entry.format))
        packing = Packing(entry.lane_bits, entry.lanes, layout.lane_order, layout.byte_order)
        return Memory(f"{self.entry.folder}_{tensor}", word, entry.axes, entry.shape, packing)

    def in_file_order(self, tensor: str, kind: FileType | None = None) -> Array:
        """A file of a given `kind` is read as a bench would read it."""
        memory, files = self.memory(tensor), self.entry.tensors[tensor].files
        chosen = kind or next(one for one in _QUICKEST_FIRST if one in files)
        with self._trusting_the_manifest():
            return read_file(self._checked(files[chosen]), chosen, memory, as_a_dump=kind is not None)

    def _format(self, name: str) -> Format:
        return get_format(name)

    def _checked(self, file: FileEntry) -> Path:
        if checksum(path := self.root / file.path) != file.sha256:
            raise FileError(f"{path} has changed since it was exported: its SHA-256 is not the manifest's")
        return path

    @contextmanager
    def _trusting_the_manifest(self) -> Iterator[None]:
        try:
            yield
        except (HwsimError, MemoryError):
            raise
        except Exception as error:  # A wrong number can fail anywhere in numpy or a kernel.
            raise FileError(f"{self.root / NAME} does not fit the files of {self.name}: {first_line(error)}") from error


class UnitCase(Folder[UnitEntry]):
    """A softmax, a norm, an activation function or a product of two tensors."""

    @property
    def origin(self) -> Origin | None:
        return None if self.entry.origin is None else Origin(**vars(self.entry.origin))

    def as_rows(self, tensor: str, in_file: Array) -> Array:
        return reordered(in_file, "".join(self.entry.tensors[tensor].axes), ROW_AXES)

    def operation(self) -> Operation:
        entry = self.entry
        names = *UNIT_OPERANDS[: len(entry.sources)], "outputs"
        *operands, outputs = (self.as_rows(name, self.in_file_order(name)) for name in names)
        with self._trusting_the_manifest():
            program = join_settings(entry.settings, self.in_file_order)
            sources, target = tuple(source.params() for source in entry.sources), entry.output_stage.params()
            operation = Operation(
                self.name, program, sources, target, tuple(operands), outputs, self.origin, entry.samples, entry.purpose
            )
            if self.manifest.checksum is None:  # Then only running the unit shows that its constants are usable.
                operation.computed()
        return operation


class Case(Folder[CaseEntry]):
    """One layer of an export, or one set of directed vectors."""

    @cached_property
    def spec(self) -> Spec:
        table, multipliers = self.entry.multiplier_table, ()
        with self._trusting_the_manifest():
            if table is not None:
                stored = Stored({None: read_npy(self._checked(table))})
                multipliers = (Multiplier(self.entry.spec["product"]["multiplier"], stored),)  # type: ignore[assignment]
            return Spec().model_copy(update={"multipliers": multipliers}).updated(self.entry.spec)

    @cached_property
    def tiling(self) -> Tiling:
        tiling = datapath_of(self.spec).tiling(Sizes(**vars(self.entry.sizes)))
        count = math.prod(self.entry.tensors["accumulators"].shape)
        sizes = tiling.padded if self.entry.arrangement is Arrangement.TILES else tiling.sizes
        if (tiling.count, math.prod(sizes.along("gmn"))) != (self.entry.tiles, count):
            raise FileError(f"{self.root / NAME} is damaged: the sizes of {self.name} do not fit its tensors")
        return tiling

    @property
    def geometry(self) -> Geometry | None:
        if (layer := self.entry.layer) is None:
            return None
        window = None if layer.window is None else Window(**vars(layer.window))
        return Geometry(layer.output_shape, layer.groups, window, layer.corner)

    def _format(self, name: str) -> Format:
        return get_format(name, self.spec.scope)

    def as_matrices(self, tensor: str, in_file: Array) -> Array:
        """A tensor of a workload, from its file's order. A whole convolution's operands come back as NCHW and OIHW."""
        axes, tiling = "".join(self.entry.tensors[tensor].axes), self.tiling
        with self._trusting_the_manifest():
            if tensor in CONVERSIONS:  # An output's conversions become rows.
                return np.moveaxis(in_file, 2, -1).reshape(len(in_file), -1, in_file.shape[2])
            if tensor in PACKED:
                return reordered(in_file, axes, AXES["weights"])
            if self.entry.arrangement is Arrangement.TILES:
                padded = Tiles(tiling, tensor, self.manifest.layout.skew).restored(in_file)
                return padded[self._unpadded(tensor)]
            if self.entry.arrangement is Arrangement.MATRICES or tensor not in IMAGE_AXES:
                return reordered(in_file, axes, AXES[tensor])
            own = reordered(in_file, axes, IMAGE_AXES[tensor])
            return self.geometry.as_matrices(own) if tensor in RESULTS and self.geometry else own

    def _unpadded(self, tensor: str) -> tuple[slice, ...]:
        sizes, block = self.tiling.sizes, self.entry.blocks[tensor.startswith("weight")]
        if tensor in BY_BLOCK:
            sizes = sizes._replace(k=-(-sizes.k // (block or sizes.k)))
        return tuple(map(slice, sizes.along(AXES[tensor])))

    def workload(self, with_results: bool = True) -> Workload:
        left_out = (*CONVERSIONS, *PACKED, *(() if with_results else RESULTS))
        tensors = {name: self._signal(name) for name in self.entry.tensors if name not in left_out}
        entry, images = self.entry, {}
        with self._trusting_the_manifest():
            if entry.arrangement is Arrangement.WHOLE:
                images = {name: tensors.pop(name) for name in ("inputs", "weights", "padding")}
                tensors |= self._unrolled(images, tensors.get("weight_zero_points"))
            return Workload(
                self.name,
                self.spec,
                tensors,
                None if entry.output_stage is None else entry.output_stage.params(),
                entry.blocks,
                self.geometry,
                images,
                entry.samples,
                entry.purpose,
                entry.weights_of,
            )

    def packed_weights(self) -> PackedWeights | None:
        """Return None if the array holds the weights dense."""
        if self.entry.sparsity is None or (packing := self.entry.sparsity.packing) is None:
            return None
        values, indices = map(self._signal, PACKED)
        return PackedWeights(values, indices, Pattern(packing.kept, packing.group))

    def _signal(self, tensor: str) -> Signal:
        return Signal(self.as_matrices(tensor, self.in_file_order(tensor)), self.memory(tensor).word)

    def _unrolled(self, images: Mapping[str, Signal], weight_zeros: Signal | None) -> dict[str, Signal]:
        inputs, weights, geometry = images["inputs"], images["weights"], self.geometry
        assert geometry is not None
        assert geometry.window is not None
        unrolling = Unrolling.of(self.spec, weights.stored.shape, geometry.window, geometry.groups)
        idle: Array | int = 0 if weights.word.format is None else weights.word.format.encode(0.0)
        if weight_zeros is not None:
            idle = np.broadcast_to(weight_zeros.stored, self.tiling.sizes._replace(k=1).along("gkn"))
        return {
            "inputs": inputs.holding(unrolling.left(inputs.stored, images["padding"].stored)),
            "weights": weights.holding(unrolling.right(weights.stored, idle)),
        }


@dataclass(frozen=True, eq=False)
class Export:
    root: Path
    manifest: Manifest

    @cached_property
    def cases(self) -> tuple[Case, ...]:
        """The layers, in the order in which they run."""
        return tuple(Case(self.root, self.manifest, entry) for entry in self.manifest.cases)

    @cached_property
    def units(self) -> tuple[UnitCase, ...]:
        """The operations beside the array."""
        return tuple(UnitCase(self.root, self.manifest, entry) for entry in self.manifest.units)

    @property
    def in_order(self) -> list[Case | UnitCase]:
        """Layers and operations together, as they run."""
        places: dict[Case | UnitCase, int] = {unit: unit.entry.cases_before for unit in self.units}
        places.update((case, number) for number, case in enumerate(self.cases))
        return sorted(places, key=places.__getitem__)

    @property
    def layout(self) -> Layout:
        """The layout for further vectors that the same bench is to read."""
        return Layout(**vars(self.manifest.layout))

    def matching(self, patterns: Iterable[str] | None) -> list[Case]:
        """Select among the layers on the array."""
        return chosen(self.cases, patterns)


def chosen(cases: Sequence[AnyCase], patterns: Iterable[str] | None) -> list[AnyCase]:
    """Select cases by name, glob or folder. Without a pattern, all are selected."""
    by_folder = {case.entry.folder: case.name for case in cases}
    names = matching(patterns and [by_folder.get(p, p) for p in patterns], {case.name: "" for case in cases})
    return [case for case in cases if case.name in names]


def open_export(folder: StrPath) -> Export:
    """Open an export, given its folder or its manifest."""
    root = Path(folder).parent if Path(folder).name == NAME else Path(folder)
    return Export(root, read_manifest(root))


def is_export(path: StrPath) -> bool:
    return (Path(path) / NAME).is_file() or Path(path).name == NAME


def respecified(exported: Spec, hw: str | None, changes: dict[str, Any], layer: Workload | None = None) -> Spec:
    """Return another spec for an export's bits, with its rules for one of the export's layers."""
    spec = load_spec(hw or exported, changes)
    if layer is not None and layer.geometry is not None:
        is_batched = layer.sizes.g > 1 or layer.geometry.groups > 1
        spec = spec.for_layer(layer.name, "conv" if layer.is_grouped else "matmul" if is_batched else "linear")
        if layer.is_grouped and spec.convolution != exported.convolution:
            raise OperandError("the export's convolutions lie in another order along k; trace the model instead")
    for side in ("inputs", "weights"):
        was, now = (getattr(x, side) for x in (exported, spec))
        if (was.number_format.bits, was.block_size) != (now.number_format.bits, now.block_size):
            raise OperandError(f"the export's {side} are {was.format}, which {side}.format: {now.format} cannot take")
    if datapath_of(spec).dtype != datapath_of(exported).dtype:
        raise OperandError(
            f"the export is for a datapath with a {exported.accumulator_name} accumulator, and its vectors do not "
            "carry over between an integer datapath and a float one"
        )
    return spec
