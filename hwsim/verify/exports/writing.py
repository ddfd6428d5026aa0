"""Writing workloads as an export, whose files no one sees until they are proved."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hwsim import __version__
from hwsim.arith.arrays import Array
from hwsim.errors import OperandError, warn
from hwsim.files import StrPath
from hwsim.formats.multipliers import knows_formats
from hwsim.verify.exports import manifest as entries
from hwsim.verify.exports.arranging import Arranged, arranged_layer, arranged_operation, arrangement_of
from hwsim.verify.exports.filetypes import SUFFIXES, Memory, write_file
from hwsim.verify.exports.folders import checksum, grid_entry
from hwsim.verify.exports.layout import FileType, Layout
from hwsim.verify.exports.manifest import CaseEntry, FileEntry, Manifest, TensorEntry, UnitEntry
from hwsim.verify.exports.names import safe_name
from hwsim.verify.exports.proving import prove_layer, prove_operation
from hwsim.verify.exports.reading import Case, Export
from hwsim.verify.exports.staging import staged
from hwsim.verify.exports.unit_cases import UnitCase
from hwsim.verify.exports.unit_settings import described
from hwsim.verify.vectors.operations import Operation
from hwsim.verify.vectors.packed import PackedWeights
from hwsim.verify.vectors.signals import Signal
from hwsim.verify.vectors.workload import Workload

TOPOLOGY = "topology.csv"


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
        (scratch / TOPOLOGY).write_text("".join(_topology(cases)), newline="\n")
        manifest = blank.model_copy(
            update={"cases": tuple(cases), "units": tuple(units), "topology": _listed(scratch, TOPOLOGY)}
        )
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


def _write_case(root: Path, folder: str, workload: Workload, layout: Layout, manifest: Manifest) -> CaseEntry:
    if "accumulators" not in workload.tensors:
        workload = workload.solved()
    spec, grid, geometry, table = workload.spec, workload.grid, workload.geometry, None
    packed = PackedWeights.of(workload)
    written, tensors = _write_folder(root, folder, arranged_layer(workload, packed, layout), layout)
    if geometry and (misfit := workload.savings.misfit):
        warn(f"{workload.name} is exported without the {spec.sparsity.pattern} pattern: {misfit}")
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
            "arrangement": arrangement_of(workload, layout),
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
            "weights_of": workload.weights_of,
            "sparsity": _sparsity(workload, packed),
        }
    )
    return entry.model_copy(update={"overflows": prove_layer(Case(root, manifest, entry), written, workload)})


def _write_unit(
    root: Path, folder: str, op: Operation, layout: Layout, manifest: Manifest, cases_before: int
) -> UnitEntry:
    outputs = op.computed()[0] if op.outputs is None else op.outputs
    constants, memories = described(op.settings)
    written, tensors = _write_folder(root, folder, arranged_operation(op, outputs, memories, layout), layout)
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
    return entry.model_copy(update={"clipped": prove_operation(case, written, outputs)})


def _write_folder(
    root: Path, folder: str, arranged: Iterable[Arranged], layout: Layout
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


def _sparsity(workload: Workload, packed: PackedWeights | None) -> entries.SparsityEntry | None:
    if not workload.spec.sparsity.is_on:
        return None
    return entries.SparsityEntry(
        packing=None if packed is None else entries.PackingEntry(**packed.pattern._asdict()),
        misfit=workload.savings.misfit,
        macs_saved=workload.savings.macs,
        cycles_saved=None if workload.cycles is None else workload.savings.cycles,
    )
