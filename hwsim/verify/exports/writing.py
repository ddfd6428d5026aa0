"""Writing an export: tensors are put in file order, written, and proved from the files before anyone sees them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hwsim import __version__
from hwsim.arith.arrays import Array, locate
from hwsim.errors import FileError, OperandError, warn
from hwsim.formats.multipliers import knows_formats
from hwsim.io import StrPath
from hwsim.verify.exports import manifest as entries
from hwsim.verify.exports.filetypes import SUFFIXES, Memory, write_file
from hwsim.verify.exports.layout import IMAGE_AXES, Arrangement, FileType, Layout, Tiles, reordered
from hwsim.verify.exports.manifest import CaseEntry, FileEntry, Manifest, TensorEntry, UnitEntry, checksum
from hwsim.verify.exports.reading import ROW_AXES, Case, Export, UnitCase
from hwsim.verify.exports.staging import staged
from hwsim.verify.vectors.layers import MAX_ELEMENTS
from hwsim.verify.vectors.operations import Operation
from hwsim.verify.vectors.signals import ADC_CODES, AXES, BY_BLOCK, CONVERSIONS, PACKED, RESULTS, UNIT_OPERANDS, Signal
from hwsim.verify.vectors.workload import PackedWeights, Workload, with_plain_zeros
from hwsim.verify.words import Word

TOPOLOGY = "topology.csv"
_MAX_NAME_LENGTH = 64
_WINDOWS_DEVICES = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
Arranged = tuple[str, Signal, tuple[str, ...]]
"""A tensor's name, its numbers in file order, and the names of their axes."""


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
    layout, taken = layout or Layout(), set[str]()
    cases, units = list[CaseEntry](), list[UnitEntry]()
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
        (scratch / TOPOLOGY).write_text("".join(_topology(cases)), newline="\n")
        contents = {"cases": tuple(cases), "units": tuple(units), "topology": _listed(scratch, TOPOLOGY)}
        manifest = blank.model_copy(update=contents)
        _check_orders(layout, manifest)
        manifest = entries.write_manifest(scratch, manifest)
    return Export(Path(folder), manifest)


def _check_orders(layout: Layout, manifest: Manifest) -> None:
    used = {"".join(tensor.axes) for tensor in manifest.tensors}
    for order in layout.orders:
        if not {order, "g" + order} & used:
            raise OperandError(f"--order {order} fits no tensor; these have the axes {', '.join(sorted(used))}")


def _topology(cases: Iterable[CaseEntry]) -> Iterator[str]:
    """SCALE-Sim's GEMM topology, with a line for each of a case's products."""
    yield "Layer,M,N,K,\n"
    for case in cases:
        sizes = case.sizes
        for g in range(sizes.g):
            yield f"{case.folder}{f'_g{g}' if sizes.g > 1 else ''},{sizes.m},{sizes.n},{sizes.k},\n"


def _listed(root: Path, path: str) -> FileEntry:
    return FileEntry(path=path, sha256=checksum(root / path))


def _write_case(root: Path, folder: str, workload: Workload, layout: Layout, blank: Manifest) -> CaseEntry:
    if "accumulators" not in workload.tensors:
        workload = workload.solved()
    spec, grid, geometry, table = workload.spec, workload.grid, workload.geometry, None
    packed = PackedWeights.of(workload)
    written, tensors = _write_folder(root, folder, _arranged_layer(workload, packed, layout), layout)
    if geometry and (misfit := workload.savings.misfit):
        warn(f"{workload.name} is exported without the {spec.sparsity.pattern} pattern: {misfit}")
    if (multiplier := spec.product.multiplier) and not knows_formats(multiplier):
        path = f"{folder}/multiplier.npy"
        np.save(root / path, multiplier.table(spec.inputs.number_format, spec.weights.number_format)[0])
        table = _listed(root, path)
    # Only a whole convolution has tensors of its own.
    is_plain = layout.arrangement is Arrangement.WHOLE and not workload.images
    entry = CaseEntry(
        name=workload.name,
        folder=folder,
        purpose=workload.purpose,
        samples=workload.samples,
        arrangement=Arrangement.MATRICES if is_plain else Arrangement(layout.arrangement),
        sizes=entries.SizesEntry(**workload.sizes._asdict()),
        tiles=workload.tiling.count,
        cycles=workload.cycles,
        overflows={},
        blocks=workload.blocks,
        layer=None if geometry is None else entries.LayerEntry(**asdict(geometry)),
        output_stage=None if grid is None else entries.OutputStageEntry.of(grid),
        tensors=tensors,
        multiplier_table=table,
        spec=spec.model_copy(update={"layers": ()}).to_dict(without_code=True),
        weights_of=workload.weights_of,
        sparsity=_sparsity(workload, packed),
    )
    # A PE in Python is the one thing that the files do not hold.
    bound = entry.spec | ({"pe": entry.spec["pe"] | {"model": spec.pe.model}} if spec.pe.model else {})
    case = Case(root, blank, entry.model_copy(update={"spec": bound}))
    return entry.model_copy(update={"overflows": _prove_layer(case, written, workload)})


def _write_unit(root: Path, folder: str, op: Operation, layout: Layout, blank: Manifest, position: int) -> UnitEntry:
    outputs = op.computed()[0] if op.outputs is None else op.outputs
    constants, memories = entries.split_settings(op.settings)
    written, tensors = _write_folder(root, folder, _arranged_operation(op, outputs, memories, layout), layout)
    entry = UnitEntry(
        name=op.name,
        folder=folder,
        purpose=op.purpose,
        samples=op.samples,
        cases_before=position,
        rows=outputs.shape[0],
        row_length=outputs.shape[1],
        clipped=0,
        origin=None if op.origin is None else entries.OriginEntry(**op.origin._asdict()),
        sources=tuple(map(entries.OutputStageEntry.of, op.sources)),
        output_stage=entries.OutputStageEntry.of(op.target),
        settings=constants,
        tensors=tensors,
    )
    # Through JSON, so that the proof has no more than a reader of the manifest has.
    case = UnitCase(root, blank, UnitEntry.model_validate_json(entry.model_dump_json()))
    _read_back(case, written)
    again, clipped = case.operation().computed()
    _require_same(op.name, "outputs", again, outputs)
    return entry.model_copy(update={"clipped": clipped})


def _write_folder(
    root: Path, folder: str, arranged: Iterable[Arranged], layout: Layout
) -> tuple[dict[str, Array], dict[str, TensorEntry]]:
    (root / folder).mkdir()
    written, tensors = {}, {}
    for name, signal, axes in arranged:
        packing = layout.packing(name, signal)
        memory = Memory(f"{folder}_{name}", signal.word, axes, signal.stored.shape, packing)
        files, word = {}, signal.word
        for kind in map(FileType, layout.file_types):
            path = f"{folder}/{name}{SUFFIXES[kind]}"
            write_file(root / path, kind, memory, signal.stored)
            files[kind] = _listed(root, path)
        written[name] = signal.stored
        tensors[name] = TensorEntry(
            format=str(word),
            bits=word.bits,
            signed=word.signed,
            fraction_bits=word.fraction_bits,
            axes=axes,
            shape=memory.shape,
            lane_bits=packing.lane_bits,
            lanes=packing.lanes,
            words=memory.depth,
            files=files,
        )
    return written, tensors


def _sparsity(workload: Workload, packed: PackedWeights | None) -> entries.SparsityEntry | None:
    if not workload.spec.sparsity.is_on:
        return None
    return entries.SparsityEntry(
        packing=None if packed is None else entries.PackingEntry(**packed.pattern._asdict()),
        misfit=workload.savings.misfit,
        macs_saved=workload.savings.macs,
        cycles_saved=None if workload.cycles is None else workload.savings.cycles,
    )


def safe_name(name: str, taken: set[str]) -> str:
    """A name that suits a folder, a C or Verilog identifier and a CSV cell. It is new to `taken`, and joins it."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-_MAX_NAME_LENGTH:].lstrip("_")
    if not stem[:1].isalpha() or _WINDOWS_DEVICES.fullmatch(stem):
        stem = f"layer_{stem}".rstrip("_")
    found, number = stem, 1
    while found.lower() in taken:
        number += 1
        found = f"{stem}_{number}"
    taken.add(found.lower())
    return found


def _prove_layer(case: Case, written: Mapping[str, Array], original: Workload) -> dict[str, int] | None:
    """Work the results out again from the files alone, and return the overflows by stage, if they can be seen."""
    _read_back(case, written)
    read = case.workload()
    if (packed := case.packed_weights()) is not None:
        _require_same(case.name, "weights", packed.rebuilt(read), with_plain_zeros(read))
    result = read.sums()
    codes = written.get(ADC_CODES)
    if result.conversions and codes is not None and not np.array_equal(result.conversions.codes(), codes):
        raise OperandError(f"{case.name} was not exported: its files give other ADC codes")
    for name, signal in read.results(result).items():
        for expected in (read.tensors[name].stored, original.tensors[name].stored):
            _require_same(case.name, name, signal.stored, expected)
    return result.sums.overflows if read.datapath.sees_overflows else None


def _read_back(case: Case | UnitCase, written: Mapping[str, Array]) -> None:
    for name, tensor in case.entry.tensors.items():
        for kind, file in tensor.files.items():
            if not np.array_equal(case.in_file_order(name, kind), written[name]):
                raise FileError(f"{file.path} does not read back as it was written")


def _require_same(case: str, tensor: str, again: Array, expected: Array) -> None:
    if (bad := np.asarray(again != expected)).any():
        found = locate(bad, again, tensor)
        raise OperandError(f"{case} was not exported: from its files, {found}, and not {expected[bad][0]}")


def _arranged_layer(workload: Workload, packed: PackedWeights | None, layout: Layout) -> Iterator[Arranged]:
    yield from (_tiles if layout.arrangement is Arrangement.TILES else _whole)(workload, layout)
    yield from _conversions(workload, layout)
    if packed is not None:
        for name, signal in zip(PACKED, (packed.values, packed.indices), strict=True):
            yield _in_order(name, signal, AXES["weights"], layout)


def _arranged_operation(
    op: Operation, out: Array, memories: Mapping[str, Signal], layout: Layout
) -> Iterator[Arranged]:
    for name, x, params in (*zip(UNIT_OPERANDS, op.operands, op.sources, strict=False), ("outputs", out, op.target)):
        yield _in_order(name, Signal.of(x, params.format), ROW_AXES, layout)
    for name, signal in memories.items():
        yield name, signal, ("entry" if name == "table" else "n",)


def _in_order(name: str, signal: Signal, axes: str, layout: Layout) -> Arranged:
    order = layout.order_of(axes)
    return name, signal.holding(reordered(signal.stored, axes, order)), tuple(order)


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
    return (_in_order(name, signal, axes, layout) for name, (signal, axes) in tensors.items())


def _conversions(workload: Workload, layout: Layout) -> Iterator[Arranged]:
    if workload.datapath.conversions_per_output(1) and (layout.adc_codes or workload.geometry is None):
        conversions, levels = workload.sums().conversions, workload.spec.adc.level_count
        assert conversions is not None
        word = Word(32) if levels is None else Word((levels - 1).bit_length(), signed=False)
        signals = Signal(conversions.codes(), word), Signal(conversions.sums(), Word(32))
        for name, signal in zip(CONVERSIONS, signals, strict=True):
            yield name, signal, ("g", "m", "n", "group", "pass", "slice")


def _tiles(workload: Workload, layout: Layout) -> Iterator[Arranged]:
    tiling = workload.tiling
    if layout.skew and not tiling.is_skewed:
        raise OperandError(f"--skew is for a systolic array, and this one has array.timing: {tiling.array.timing}")
    if layout.skew and tiling.rate != 1:
        raise OperandError(f"--skew is for one product a cycle, and pe.products_per_cycle is {tiling.rate}")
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
