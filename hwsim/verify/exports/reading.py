"""An export on disk, as workloads again."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.datapaths.gather import Window
from hwsim.datapaths.timing import Sizes, Tiling
from hwsim.errors import FileError
from hwsim.files import StrPath
from hwsim.formats import Format, get_format
from hwsim.formats.multipliers import Multiplier, Stored
from hwsim.spec import Spec
from hwsim.spec.rules import matching
from hwsim.spec.sparsity import Pattern
from hwsim.verify.exports.filetypes import read_npy
from hwsim.verify.exports.folders import Folder, grid_of
from hwsim.verify.exports.layout import IMAGE_AXES, Arrangement, Layout, Tiles, reordered
from hwsim.verify.exports.manifest import NAME, CaseEntry, Manifest, read_manifest
from hwsim.verify.exports.unit_cases import UnitCase
from hwsim.verify.vectors.geometry import Geometry, Unrolling
from hwsim.verify.vectors.packed import PackedWeights
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, CONVERSIONS, PACKED, RESULTS, Signal
from hwsim.verify.vectors.workload import Workload

AnyCase = TypeVar("AnyCase", bound="Case | UnitCase")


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
        layer = self.entry.layer
        if layer is None:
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
        tensors = {
            name: Signal(self.as_matrices(name, self.in_file_order(name)), self.memory(name).word)
            for name in self.entry.tensors
            if name not in (*CONVERSIONS, *PACKED) and (with_results or name not in RESULTS)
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
                None if entry.output_stage is None else grid_of(entry.output_stage),
                entry.blocks,
                self.geometry,
                images,
                entry.samples,
                entry.purpose,
                entry.weights_of,
            )

    def packed_weights(self) -> PackedWeights | None:
        """None if the array holds them dense."""
        if self.entry.sparsity is None or (packing := self.entry.sparsity.packing) is None:
            return None
        values, indices = (Signal(self.as_matrices(x, self.in_file_order(x)), self.memory(x).word) for x in PACKED)
        return PackedWeights(values, indices, Pattern(packing.kept, packing.group))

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
        """In the order in which the layers run."""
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
        """For further vectors that the same bench is to read."""
        return Layout(**vars(self.manifest.layout))

    def matching(self, patterns: Iterable[str] | None) -> list[Case]:
        """Of the layers alone."""
        return chosen(self.cases, patterns)


def chosen(cases: Sequence[AnyCase], patterns: Iterable[str] | None) -> list[AnyCase]:
    """By name, glob or folder; all, without a pattern."""
    by_folder = {case.entry.folder: case.name for case in cases}
    names = matching(patterns and [by_folder.get(p, p) for p in patterns], {case.name: "" for case in cases})
    return [case for case in cases if case.name in names]


def open_export(folder: StrPath) -> Export:
    """From its folder, or its manifest."""
    root = Path(folder).parent if Path(folder).name == NAME else Path(folder)
    return Export(root, read_manifest(root))


def is_export(path: StrPath) -> bool:
    return (Path(path) / NAME).is_file() or Path(path).name == NAME
