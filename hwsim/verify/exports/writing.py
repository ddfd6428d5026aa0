"""Writing workloads as an export, and proving the files before anyone can see them."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from hwsim import __version__
from hwsim.arith.arrays import Array, locate
from hwsim.errors import FileError, HwsimWarning, OperandError
from hwsim.files import StrPath
from hwsim.formats.multipliers import knows_formats
from hwsim.spec.sections import Timing
from hwsim.verify.exports import manifest as entries
from hwsim.verify.exports.filetypes import SUFFIXES, Memory, write_file
from hwsim.verify.exports.folders import checksum, grid_entry
from hwsim.verify.exports.layout import IMAGE_AXES, Arrangement, FileType, Layout, Tiles, reordered
from hwsim.verify.exports.manifest import CaseEntry, FileEntry, Manifest, TensorEntry, UnitEntry
from hwsim.verify.exports.names import safe_name
from hwsim.verify.exports.reading import Case, Export
from hwsim.verify.exports.staging import staged
from hwsim.verify.exports.unit_cases import ROW_AXES, UnitCase
from hwsim.verify.exports.unit_settings import described
from hwsim.verify.vectors.layers import MAX_ELEMENTS
from hwsim.verify.vectors.operations import Operation
from hwsim.verify.vectors.packed import PackedWeights, with_plain_zeros
from hwsim.verify.vectors.signals import ADC_CODES, AXES, BY_BLOCK, CONVERSIONS, PACKED, RESULTS, UNIT_OPERANDS, Signal
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

TOPOLOGY = "topology.csv"
_Arranged = tuple[str, Signal, tuple[str, ...]]


def write_export(
    folder: StrPath,
    workloads: Iterable[Workload | Operation],
    layout: Layout | None = None,
    *,
    force: bool = False,
    source: Mapping[str, Any] | None = None,
    advance: Callable[[int], None] | None = None,
) -> Export:
    """Each file is read back, and each result worked out again from the files. `source` goes into the manifest."""
    layout, taken, cases = layout or Layout(), set[str](), list[CaseEntry]()
    units: list[UnitEntry] = []
    with staged(Path(folder), force) as scratch:
        blank = Manifest(
            hwsim=__version__,
            source=dict(source or {}),
            layout=entries.LayoutEntry.model_validate(vars(layout)),
            topology=FileEntry(path=TOPOLOGY, sha256=""),
            cases=(),
        )
        for workload in workloads:
            name = safe_name(workload.name, taken)
            if isinstance(workload, Operation):
                units.append(_write_unit(scratch, name, workload, layout, blank, len(cases)))
            else:
                cases.append(_write_case(scratch, name, workload, layout, blank))
            if advance is not None:
                advance(1)
        if not cases and not units:
            raise OperandError("there is nothing to export")
        tensors = [*(case.tensors for case in cases), *(unit.tensors for unit in units)]
        used = {"".join(tensor.axes) for own in tensors for tensor in own.values()}
        for order in (order for order in layout.orders if not {order, "g" + order} & used):
            raise OperandError(f"--order {order} fits no tensor; these have the axes {', '.join(sorted(used))}")
        (scratch / TOPOLOGY).write_text("".join(_topology(cases)), newline="\n")
        manifest = blank.model_copy(
            update={"cases": tuple(cases), "units": tuple(units), "topology": _listed(scratch, TOPOLOGY)}
        )
        (scratch / entries.NAME).write_text(json.dumps(manifest.model_dump(mode="json"), indent=1) + "\n", newline="\n")
    return Export(Path(folder), manifest)


def _topology(cases: Iterable[CaseEntry]) -> Iterator[str]:
    """SCALE-Sim's GEMM topology, with a line for each of a case's products."""
    yield "Layer,M,N,K,\n"
    for case in cases:
        sizes = case.sizes
        for g in range(sizes.g):
            yield f"{case.folder}{f'_g{g}' if sizes.g > 1 else ''},{sizes.m},{sizes.n},{sizes.k},\n"


def _listed(root: Path, path: str) -> FileEntry:
    return FileEntry(path=path, sha256=checksum(root / path))


def _write_case(root: Path, folder: str, workload: Workload, layout: Layout, manifest: Manifest) -> CaseEntry:
    if "accumulators" not in workload.tensors:
        workload = workload.solved()
    arrangement, spec, grid, geometry = Arrangement(layout.arrangement), workload.spec, workload.grid, workload.geometry
    if arrangement is Arrangement.WHOLE and not workload.images:
        arrangement = Arrangement.MATRICES
    arranged, table = (_tiles if arrangement is Arrangement.TILES else _whole)(workload, layout), None
    packed = PackedWeights.of(workload)
    arranged = chain(arranged, _conversions(workload, layout), _packed(packed, layout))
    written, tensors = _write_folder(root, folder, arranged, layout)
    if geometry and (misfit := workload.savings.misfit):
        message = f"{workload.name} is exported without the {spec.sparsity.pattern} pattern: {misfit}"
        warnings.warn(message, HwsimWarning, stacklevel=3)
    if (multiplier := spec.product.multiplier) and not knows_formats(multiplier):
        np.save(
            root / folder / "multiplier.npy", multiplier.table(spec.inputs.number_format, spec.weights.number_format)[0]
        )
        table = _listed(root, f"{folder}/multiplier.npy")
    entry = CaseEntry.model_validate(
        {
            "name": workload.name,
            "folder": folder,
            "purpose": workload.purpose,
            "samples": workload.samples,
            "arrangement": arrangement,
            "sizes": workload.sizes._asdict(),
            "tiles": workload.tiling.count,
            "cycles": workload.cycles,
            "overflows": {},
            "blocks": workload.blocks,
            "layer": geometry and asdict(geometry),
            "output_stage": grid and grid_entry(grid),
            "tensors": tensors,
            "multiplier_table": table,
            "spec": spec.model_copy(update={"layers": ()}).to_dict(without_code=True),
            "sparsity": _sparsity(workload, packed),
        }
    )
    return entry.model_copy(update={"overflows": _prove(Case(root, manifest, entry), written, workload)})


def _write_unit(
    root: Path, folder: str, op: Operation, layout: Layout, manifest: Manifest, cases_before: int
) -> UnitEntry:
    outputs = op.computed()[0] if op.outputs is None else op.outputs
    (constants, memories), order = described(op.settings), layout.order_of(ROW_AXES)
    streams = [*zip(UNIT_OPERANDS, op.operands, op.sources, strict=False), ("outputs", outputs, op.target)]
    arranged = [
        (name, Signal.of(reordered(x, ROW_AXES, order), grid.format), tuple(order)) for name, x, grid in streams
    ]
    arranged += [(name, signal, ("entry" if name == "table" else "n",)) for name, signal in memories.items()]
    written, tensors = _write_folder(root, folder, arranged, layout)
    entry = UnitEntry.model_validate(
        {
            "name": op.name,
            "folder": folder,
            "purpose": op.purpose,
            "samples": op.samples,
            "cases_before": cases_before,
            "rows": outputs.shape[0],
            "row_length": outputs.shape[1],
            "clipped": 0,
            "origin": op.origin and op.origin._asdict(),
            "sources": [*map(grid_entry, op.sources)],
            "output_stage": grid_entry(op.target),
            "settings": constants,
            "tensors": tensors,
        }
    )
    # Through JSON, so that the proof has no more than a reader of the manifest has.
    case = UnitCase(root, manifest, UnitEntry.model_validate_json(entry.model_dump_json()))
    _read_back(case, written)
    again, clipped = case.operation().computed()
    _require_same(op.name, "outputs", again, outputs)
    return entry.model_copy(update={"clipped": clipped})


def _write_folder(
    root: Path, folder: str, arranged: Iterable[_Arranged], layout: Layout
) -> tuple[dict[str, Array], dict[str, TensorEntry]]:
    (root / folder).mkdir()
    written, tensors = {}, {}
    for name, signal, axes in arranged:
        packing = layout.packing(name, signal, signal.stored.shape[-1])
        memory = Memory(f"{folder}_{name}", signal.word, axes, signal.stored.shape, packing)
        written[name], tensors[name] = signal.stored, _write_tensor(root, f"{folder}/{name}", memory, signal, layout)
    return written, tensors


def _write_tensor(root: Path, stem: str, memory: Memory, signal: Signal, layout: Layout) -> TensorEntry:
    files, word = {}, signal.word
    for kind in map(FileType, layout.file_types):
        write_file(root / (stem + SUFFIXES[kind]), kind, memory, signal.stored)
        files[kind] = _listed(root, stem + SUFFIXES[kind])
    return TensorEntry(
        format=str(word),
        bits=word.bits,
        signed=word.signed,
        fraction_bits=word.fraction_bits,
        axes=memory.axes,
        shape=memory.shape,
        lane_bits=memory.packing.lane_bits,
        lanes=memory.packing.lanes,
        words=memory.depth,
        files=files,
    )


def _spelled_out(workload: Workload) -> Iterator[tuple[str, Signal]]:
    """A setting has an entry for each product and column. Only one that varies by row has one for each of those too."""
    for name in (name for name in AXES if name in workload.tensors):
        signal = workload.tensors[name]
        lengths = dict(zip(AXES[name], signal.stored.shape, strict=True)) | {"g": workload.sizes.g}
        lengths |= {"n": workload.sizes.n} if "n" in lengths else {}
        yield name, signal.holding(np.broadcast_to(signal.stored, tuple(lengths.values())))


def _whole(workload: Workload, layout: Layout) -> Iterator[_Arranged]:
    tensors = {name: (signal, AXES[name]) for name, signal in _spelled_out(workload)}
    if layout.arrangement is Arrangement.WHOLE and workload.images and workload.geometry:
        tensors |= {name: (signal, IMAGE_AXES[name]) for name, signal in workload.images.items()}
        for name in RESULTS:
            signal = workload.tensors[name]
            tensors[name] = signal.holding(workload.geometry.as_outputs(signal.stored)), IMAGE_AXES[name]
    for name, (signal, axes) in tensors.items():
        order = layout.order_of(axes)
        yield name, signal.holding(reordered(signal.stored, axes, order)), tuple(order)


def _conversions(workload: Workload, layout: Layout) -> Iterator[_Arranged]:
    if workload.spec.is_analog and (layout.adc_codes or workload.geometry is None):
        conversions, levels = workload.sums().conversions, workload.spec.adc.level_count
        assert conversions is not None
        codes = Signal(
            conversions.codes(), Word(32) if levels is None else Word((levels - 1).bit_length(), signed=False)
        )
        for name, signal in zip(CONVERSIONS, (codes, Signal(conversions.sums(), Word(32))), strict=True):
            yield name, signal, ("g", "m", "n", "group", "pass", "slice")


def _packed(packed: PackedWeights | None, layout: Layout) -> Iterator[_Arranged]:
    order = layout.order_of(AXES["weights"])
    for name, signal in zip(PACKED, (packed.values, packed.indices) if packed else (), strict=False):
        yield name, signal.holding(reordered(signal.stored, AXES["weights"], order)), tuple(order)


def _sparsity(workload: Workload, packed: PackedWeights | None) -> entries.SparsityEntry | None:
    if not workload.spec.sparsity.is_on:
        return None
    return entries.SparsityEntry(
        packing=None if packed is None else entries.PackingEntry(**packed.pattern._asdict()),
        misfit=workload.savings.misfit,
        macs_saved=workload.savings.macs,
        cycles_saved=None if workload.cycles is None else workload.savings.cycles,
    )


def _tiles(workload: Workload, layout: Layout) -> Iterator[_Arranged]:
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


def _read_back(case: Case | UnitCase, written: Mapping[str, Array]) -> None:
    for name, tensor in case.entry.tensors.items():
        for kind, file in tensor.files.items():
            if not np.array_equal(case.in_file_order(name, kind), written[name]):
                raise FileError(f"{file.path} does not read back as it was written")


def _require_same(case: str, tensor: str, again: Array, expected: Array) -> None:
    if (bad := np.asarray(again != expected)).any():
        raise OperandError(
            f"{case} was not exported: from its files, {locate(bad, again, tensor)}, and not {expected[bad][0]}"
        )


def _prove(case: Case, written: Mapping[str, Array], original: Workload) -> dict[str, int]:
    """Gives the overflows by stage."""
    _read_back(case, written)
    read = case.workload()
    if (packed := case.packed_weights()) is not None:
        _require_same(case.name, "weights", packed.rebuilt(read), with_plain_zeros(read))
    result = read.sums()
    again = {"accumulators": Signal.of_result(result)}
    if read.has_output_stage:
        again["outputs"] = read.outputs_of(again["accumulators"])
    if (
        result.conversions
        and ADC_CODES in written
        and not np.array_equal(result.conversions.codes(), written[ADC_CODES])
    ):
        raise OperandError(f"{case.name} was not exported: its files give other ADC codes")
    for name, signal in again.items():
        for expected in (read.tensors[name].stored, original.tensors[name].stored):
            _require_same(case.name, name, signal.stored, expected)
    return result.overflows.by_stage
