"""A case's tensors in the order in which their files hold them."""

from collections.abc import Iterator, Mapping

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.errors import OperandError
from hwsim.spec.sections import Timing
from hwsim.verify.exports.layout import IMAGE_AXES, Arrangement, Layout, Tiles, reordered
from hwsim.verify.exports.unit_cases import ROW_AXES
from hwsim.verify.vectors.layers import MAX_ELEMENTS
from hwsim.verify.vectors.operations import Operation
from hwsim.verify.vectors.packed import PackedWeights
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, CONVERSIONS, PACKED, RESULTS, UNIT_OPERANDS, Signal
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

Arranged = tuple[str, Signal, tuple[str, ...]]
"""A tensor's name, its numbers, and the names of their axes."""


def arrangement_of(workload: Workload, layout: Layout) -> Arrangement:
    """Only a whole convolution has tensors of its own."""
    asked = Arrangement(layout.arrangement)
    return Arrangement.MATRICES if asked is Arrangement.WHOLE and not workload.images else asked


def arranged_layer(workload: Workload, packed: PackedWeights | None, layout: Layout) -> Iterator[Arranged]:
    yield from (_tiles if layout.arrangement is Arrangement.TILES else _whole)(workload, layout)
    yield from _conversions(workload, layout)
    yield from _packed(packed, layout)


def arranged_operation(
    op: Operation, outputs: Array, memories: Mapping[str, Signal], layout: Layout
) -> Iterator[Arranged]:
    order = layout.order_of(ROW_AXES)
    for name, x, grid in (*zip(UNIT_OPERANDS, op.operands, op.sources, strict=False), ("outputs", outputs, op.target)):
        yield name, Signal.of(reordered(x, ROW_AXES, order), grid.format), tuple(order)
    for name, signal in memories.items():
        yield name, signal, ("entry" if name == "table" else "n",)


def _spelled_out(workload: Workload) -> Iterator[tuple[str, Signal]]:
    """A setting has an entry for each product and column. Only one that varies by row has one for each of those too."""
    for name in (name for name in AXES if name in workload.tensors):
        signal = workload.tensors[name]
        lengths = dict(zip(AXES[name], signal.stored.shape, strict=True)) | {"g": workload.sizes.g}
        lengths |= {"n": workload.sizes.n} if "n" in lengths else {}
        yield name, signal.holding(np.broadcast_to(signal.stored, tuple(lengths.values())))


def _whole(workload: Workload, layout: Layout) -> Iterator[Arranged]:
    tensors = {name: (signal, AXES[name]) for name, signal in _spelled_out(workload)}
    if layout.arrangement is Arrangement.WHOLE and workload.images and workload.geometry:
        tensors |= {name: (signal, IMAGE_AXES[name]) for name, signal in workload.images.items()}
        for name in RESULTS:
            signal = workload.tensors[name]
            tensors[name] = signal.holding(workload.geometry.as_outputs(signal.stored)), IMAGE_AXES[name]
    for name, (signal, axes) in tensors.items():
        order = layout.order_of(axes)
        yield name, signal.holding(reordered(signal.stored, axes, order)), tuple(order)


def _conversions(workload: Workload, layout: Layout) -> Iterator[Arranged]:
    if workload.datapath.conversions_per_output(1) and (layout.adc_codes or workload.geometry is None):
        conversions, levels = workload.sums().conversions, workload.spec.adc.level_count
        assert conversions is not None
        codes = Signal(
            conversions.codes(), Word(32) if levels is None else Word((levels - 1).bit_length(), signed=False)
        )
        for name, signal in zip(CONVERSIONS, (codes, Signal(conversions.sums(), Word(32))), strict=True):
            yield name, signal, ("g", "m", "n", "group", "pass", "slice")


def _packed(packed: PackedWeights | None, layout: Layout) -> Iterator[Arranged]:
    order = layout.order_of(AXES["weights"])
    for name, signal in zip(PACKED, (packed.values, packed.indices) if packed else (), strict=False):
        yield name, signal.holding(reordered(signal.stored, AXES["weights"], order)), tuple(order)


def _tiles(workload: Workload, layout: Layout) -> Iterator[Arranged]:
    tiling = workload.tiling
    if layout.skew and tiling.array.timing is not Timing.SYSTOLIC:
        raise OperandError(f"--skew is for a systolic array, and this one has array.timing: {tiling.array.timing}")
    g, m, k, n = tiling.padded
    most = g * max(m * k, k * n, m * n) + layout.skew * tiling.count * max(tiling.edges.values()) ** 2
    if most > MAX_ELEMENTS:
        raise OperandError(
            f"{workload.name} has {most:,} numbers in one tensor's tiles, past the limit of {MAX_ELEMENTS:,}"
        )
    padded = workload if tiling.padded == tiling.sizes else workload.padded(tiling.padded).solved()
    for name in (name for name in RESULTS if name in workload.tensors):
        own = workload.tensors[name].stored
        if (bad := padded.tensors[name].stored[tuple(map(slice, own.shape))] != own).any():
            raise OperandError(
                f"{workload.name}: filling its tiles with zeros changes {locate(bad, own, name)} on this datapath; "
                "use --layout matrices"
            )
    for name, signal in _spelled_out(padded):
        tiles = Tiles(tiling, name, layout.skew)
        axes = ["k_block" if axis == "k" and name in BY_BLOCK else axis for axis in tiles.axes]
        if tiles.is_skewed:
            axes[-2] = "cycle"
        yield name, signal.holding(tiles.arranged(signal.stored)), tuple(axes)
