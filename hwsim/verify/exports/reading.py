"""An export on disk, as workloads again."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.grid import Grid
from hwsim.engine.tiling import Sizes, Tiling
from hwsim.engine.window import Window
from hwsim.errors import FileError, HwsimError, UnknownNameError, first_line, suggest
from hwsim.files import StrPath
from hwsim.formats import IntegerFormat, get_format
from hwsim.formats.multipliers import Multiplier, Stored
from hwsim.spec import Spec
from hwsim.spec.rules import matching
from hwsim.verify.exports.filetypes import Memory, read_file
from hwsim.verify.exports.layout import IMAGE_AXES, Arrangement, FileType, Layout, Tiles, reordered
from hwsim.verify.exports.manifest import NAME, CaseEntry, FileEntry, Manifest, read_manifest
from hwsim.verify.vectors.geometry import Geometry, Unrolling
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, CONVERSIONS, RESULTS, Signal
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Packing, Word

_QUICKEST_FIRST = (FileType.NPY, FileType.RAW, FileType.HEX, FileType.BIN, FileType.COE, FileType.MIF, FileType.C)


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True, eq=False)
class Case:
    """One layer of an export, or one set of directed vectors. Its files are read when they are asked for."""

    root: Path
    manifest: Manifest
    entry: CaseEntry

    @property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def spec(self) -> Spec:
        table, multipliers = self.entry.multiplier_table, ()
        with self._trusting_the_manifest():
            if table is not None:
                stored = Stored({None: np.load(self._checked(table), allow_pickle=False)})
                multipliers = (Multiplier(self.entry.spec["product"]["multiplier"], stored),)  # type: ignore[assignment]
            return Spec().model_copy(update={"multipliers": multipliers}).updated(self.entry.spec)

    @cached_property
    def tiling(self) -> Tiling:
        tiling = Tiling.of(self.spec, Sizes(**vars(self.entry.sizes)))
        count = math.prod(self.entry.tensors["accumulators"].shape)
        sizes = tiling.padded if self.entry.arrangement is Arrangement.TILES else tiling.sizes
        if (tiling.count, math.prod(sizes.along("gmn"))) != (self.entry.tiles, count):
            raise FileError(f"{self.root / NAME} is damaged: the sizes of {self.name} do not fit its tensors")
        return tiling

    @property
    def geometry(self) -> Geometry | None:
        layer = self.entry.layer
        if layer is None:
            return None
        window = None if layer.window is None else Window(**vars(layer.window))
        return Geometry(layer.output_shape, layer.groups, window, layer.corner)

    def memory(self, tensor: str) -> Memory:
        if tensor not in self.entry.tensors:
            raise UnknownNameError(f"{self.name} has no tensor '{tensor}'; {suggest(tensor, self.entry.tensors)}")
        entry, layout = self.entry.tensors[tensor], self.manifest.layout
        word = Word(entry.bits, entry.signed, entry.fraction_bits)
        if str(word) != entry.format:
            word = Word.of(get_format(entry.format, self.spec.scope))
        packing = Packing(entry.lane_bits, entry.lanes, layout.lane_order, layout.byte_order)
        return Memory(f"{self.entry.folder}_{tensor}", word, entry.axes, entry.shape, packing)

    def in_file_order(self, tensor: str, kind: FileType | None = None) -> Array:
        """A file of a given `kind` is read as a bench would read it."""
        memory, files = self.memory(tensor), self.entry.tensors[tensor].files
        chosen = kind or next(one for one in _QUICKEST_FIRST if one in files)
        with self._trusting_the_manifest():
            return read_file(self._checked(files[chosen]), chosen, memory, as_a_dump=kind is not None)

    def as_matrices(self, tensor: str, in_file: Array) -> Array:
        """A tensor of a workload, from its file's order. A whole convolution's operands come back as NCHW and OIHW."""
        axes, tiling = "".join(self.entry.tensors[tensor].axes), self.tiling
        with self._trusting_the_manifest():
            if tensor in CONVERSIONS:  # An output's conversions become rows.
                return np.moveaxis(in_file, 2, -1).reshape(len(in_file), -1, in_file.shape[2])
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
        tensors = {
            name: Signal(self.as_matrices(name, self.in_file_order(name)), self.memory(name).word)
            for name in self.entry.tensors
            if name not in CONVERSIONS and (with_results or name not in RESULTS)
        }
        entry, images = self.entry, {}
        with self._trusting_the_manifest():
            if entry.arrangement is Arrangement.WHOLE:
                images = {name: tensors.pop(name) for name in ("inputs", "weights", "padding")}
                tensors |= self._unrolled(images, tensors.get("weight_zero_points"))
            return Workload(
                self.name,
                self.spec,
                tensors,
                self._grid,
                entry.blocks,
                self.geometry,
                images,
                entry.samples,
                entry.purpose,
            )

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

    @property
    def _grid(self) -> Grid | None:
        if (stage := self.entry.output_stage) is None:
            return None
        fmt = IntegerFormat.from_name(stage.format)
        assert fmt is not None
        return Grid(fmt, stage.scale, stage.zero_point, stage.low, stage.high)

    def _checked(self, file: FileEntry) -> Path:
        path = self.root / file.path
        try:
            is_intact = checksum(path) == file.sha256
        except OSError as error:
            raise FileError(f"cannot read {path}: {error.strerror}") from error
        if not is_intact:
            raise FileError(f"{path} has changed since it was exported: its SHA-256 is not the manifest's")
        return path

    @contextmanager
    def _trusting_the_manifest(self) -> Iterator[None]:
        try:
            yield
        except HwsimError:
            raise
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise FileError(f"{self.root / NAME} does not fit the files of {self.name}: {first_line(error)}") from error


@dataclass(frozen=True, eq=False)
class Export:
    root: Path
    manifest: Manifest

    @cached_property
    def cases(self) -> tuple[Case, ...]:
        """In the order in which the layers run."""
        return tuple(Case(self.root, self.manifest, entry) for entry in self.manifest.cases)

    @property
    def layout(self) -> Layout:
        """For further vectors that the same bench is to read."""
        return Layout(**vars(self.manifest.layout))

    def matching(self, patterns: Iterable[str] | None) -> list[Case]:
        """By name, glob or folder; all, without a pattern."""
        by_folder = {case.entry.folder: case.name for case in self.cases}
        names = matching(patterns and [by_folder.get(p, p) for p in patterns], {case.name: "" for case in self.cases})
        return [case for case in self.cases if case.name in names]


def open_export(folder: StrPath) -> Export:
    """From its folder, or its manifest."""
    root = Path(folder).parent if Path(folder).name == NAME else Path(folder)
    return Export(root, read_manifest(root))


def is_export(path: StrPath) -> bool:
    return (Path(path) / NAME).is_file() or Path(path).name == NAME
