"""`hwsim export`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.table import Table
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import progress, show, show_json
from hwsim.errors import OperandError
from hwsim.graph.tables import gemm_text, plain_table, short

if TYPE_CHECKING:
    from hwsim.verify.exports import Export
    from hwsim.verify.exports.manifest import CaseEntry, UnitEntry
    from hwsim.verify.vectors import Operation, Workload

_LAYOUT_HELP = "whole: each layer's own tensors. matrices: convolutions unrolled. tiles: as the array takes them."
_DIRECTED_HELP = "Make vectors from the spec alone: ties, extremes and overflows, or every sum of an analog array."
_BY_TENSOR = "TENSOR=N sets it for one tensor. Repeatable."


@options.with_model_flags
def export(
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=options.MODEL_HELP)] = None,
    directed: Annotated[bool, typer.Option("--directed", "--characterize", help=_DIRECTED_HELP)] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses among directed vectors.")] = 0,
    *,
    request: options.Request,
    layers: options.Layers = None,
    samples: Annotated[str, typer.Option(metavar="0,4:8", help="Which samples of the data.")] = "0",
    groups: Annotated[str | None, typer.Option(metavar="A:B", help="Only these groups or attention heads.")] = None,
    rows: Annotated[str | None, typer.Option(metavar="A:B", help="Only these pixels or tokens: rows of M.")] = None,
    cols: Annotated[str | None, typer.Option(metavar="A:B", help="Only these output channels: columns of N.")] = None,
    layout: Annotated[str, typer.Option(metavar="NAME", help=_LAYOUT_HELP)] = "whole",
    skew: Annotated[bool, typer.Option("--skew", help="Delay lane i of the streamed tiles by i cycles.")] = False,
    orders: Annotated[
        list[str] | None, typer.Option("--order", metavar="AXES", help="Such as nhwc, ohwi or nk. Repeatable.")
    ] = None,
    file_types: Annotated[
        list[str] | None,
        typer.Option("--as", metavar="TYPE", help="hex (the default), bin, coe, mif, raw, npy or c. Repeatable."),
    ] = None,
    word_bits: Annotated[
        list[str] | None, typer.Option(metavar="N", help=f"The width of a memory word. {_BY_TENSOR}")
    ] = None,
    lanes: Annotated[
        list[str] | None,
        typer.Option(metavar="N|row", help=f"Numbers in one word; row takes a whole one. {_BY_TENSOR}"),
    ] = None,
    lane_order: Annotated[str, typer.Option(metavar="lsb|msb", help="Where a word's first number lies.")] = "lsb",
    byte_order: Annotated[str, typer.Option(metavar="little|big", help="Of raw files.")] = "little",
    adc_codes: Annotated[bool, typer.Option("--adc-codes", help="Of analog layers, with their ideal sums.")] = False,
    force: options.Force = False,
    save: options.Save = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    methods: options.Methods = None,
) -> None:
    """Write golden vectors for a test bench: a model's layers and integer operations, or directed ones for a spec."""
    from hwsim.graph.trace import OpTrace
    from hwsim.spec import load_spec
    from hwsim.verify.exports import Layout, write_export
    from hwsim.verify.exports.staging import check_target
    from hwsim.verify.vectors import Operation, Workload

    if directed == (model is not None):
        raise OperandError("name a MODEL, or give --directed" + ", but not both" * directed)
    types = tuple(file_types or ["hex"])
    spec = load_spec(request.hw or "int8", request.overrides if request.hw or directed else None)
    packing = _by_tensor(word_bits), _by_tensor(lanes), lane_order, byte_order
    chosen = Layout(layout, skew, tuple(orders or ()), types, *packing, adc_codes)
    part = [options.span(text, f"--{flag}") for flag, text in (("groups", groups), ("rows", rows), ("cols", cols))]
    options.sample_numbers(samples)
    check_target(Path(out), force)
    if directed and (save or request.needs_a_model or samples != "0"):
        raise OperandError("--save, --method, --samples and the flags of data belong to a MODEL, not to --directed")

    source: dict[str, Any]
    workloads: Iterable[Workload | Operation]
    if model is None:
        workloads, source = _directed(spec, seed, layers), {"directed": True, "seed": seed}
        count, has_layers = len(workloads), any(isinstance(one, Workload) for one in workloads)
    else:
        from hwsim.cli.preparation import save_program, traced

        sim, names, traces = traced(request, layers, samples, with_units=True)
        workloads = (Operation.from_trace(x) if isinstance(x, OpTrace) else Workload.from_trace(x) for x in traces)
        has_layers = any(node.name in names for node in sim.program.layers)
        source, count = {"model": model, "data": request.data}, len(names)
    if (groups or cols) and not has_layers:
        raise OperandError(
            "--groups and --cols take a part of a layer; an operation beside the array takes only --rows"
        )
    with progress("Writing and reading back", count) as advance:
        parts = (one.part(part[1]) if isinstance(one, Operation) else one.part(*part) for one in workloads)
        written = write_export(out, parts, chosen, force=force, source=source, advance=advance)
    if save is not None:
        save_program(sim, save)
    if as_json:
        show_json(written.manifest.model_dump(mode="json"))
    else:
        _print(written)


def _directed(spec: Any, seed: int, patterns: list[str] | None) -> list["Workload | Operation"]:
    from hwsim.engine.accelerator import accelerator
    from hwsim.spec.rules import matching
    from hwsim.verify.vectors import directed, directed_operations

    cases: list[Workload | Operation] = [*directed(accelerator(spec), seed), *directed_operations(spec, seed)]
    names = matching(patterns, {case.name: "" for case in cases})
    return [case for case in cases if case.name in names]


def _by_tensor(given: list[str] | None) -> dict[str, Any]:
    pairs = (part.rpartition("=") for text in given or () for part in text.split(","))
    return {name.strip().lower() or "*": value.strip().lower() for name, _, value in pairs}


def _print(written: "Export") -> None:

    manifest = written.manifest
    tables = [_layer_table(manifest.cases)] if manifest.cases else []
    tables += [_unit_table(manifest.units)] if manifest.units else []
    files = len(manifest.files) + 1
    summary = Text(f"Wrote {files:,} files to {written.root}, read them back, and got the same results from them.")
    show(Group(*(part for table in tables for part in (table, Text())), summary))


def _layer_table(cases: Sequence["CaseEntry"]) -> Table:

    has_purpose = any(case.purpose for case in cases)
    table = plain_table("layer", "folder", "M×K×N", "tiles", "cycles", "overflows", left=2)
    if has_purpose:
        table.add_column("aim")
    for case in cases:
        found = ", ".join(f"{stage} {n:,}" for stage, n in (case.overflows or {}).items() if n)
        overflows = "unknown" if case.overflows is None else found or "0"
        cells = case.name, case.folder, gemm_text(*vars(case.sizes).values()), short(case.tiles), short(case.cycles)
        table.add_row(*map(Text, (*cells, overflows, *[case.purpose] * has_purpose)))
    return table


def _unit_table(units: Sequence["UnitEntry"]) -> Table:

    has_purpose = any(unit.purpose for unit in units)
    table = plain_table("operation", "folder", "M×N", "table", "clipped", *["aim"] * has_purpose, left=2)
    for unit in units:
        rom = unit.tensors.get("table")
        size = "-" if rom is None else f"{rom.shape[0]:,}×{rom.bits} bits"
        cells = unit.name, unit.folder, f"{unit.rows}×{unit.row_length}", size, f"{unit.clipped:,}"
        table.add_row(*map(Text, (*cells, *[unit.purpose] * has_purpose)))
    return table
