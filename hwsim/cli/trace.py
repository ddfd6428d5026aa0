"""`hwsim trace`."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.terminal import show_json, show_lines
from hwsim.errors import OperandError

if TYPE_CHECKING:
    from hwsim.verify.exports import Case
    from hwsim.verify.tracing import Activity
    from hwsim.verify.vectors import Workload

_OUTPUT_HELP = "One output: m,n or g,m,n in the layer's matrices, or its index in the layer's own tensor of four axes."
_HEADINGS = {"last_place": "cut at 2^", "aligned_register": "aligned sum"}
_NUMBERS = ("a", "b", "product", "last_place", "aligned", "aligned_register", "tree", "scale", "partial", "accumulator")


@options.with_model_flags
def trace(
    source: Annotated[str, typer.Argument(metavar="EXPORT|MODEL", help="An export's folder, or a model as for run.")],
    layer: Annotated[str | None, typer.Option(metavar="NAME", help="Needed where there are several.")] = None,
    output: Annotated[str | None, typer.Option(metavar="INDEX", help=_OUTPUT_HELP)] = None,
    tile: Annotated[int | None, typer.Option(min=0, metavar="N", help="All PEs during one tile.")] = None,
    stream: Annotated[
        str | None, typer.Option(metavar="A:B", help="Only these of the vectors that stream through the tile.")
    ] = None,
    vcd: Annotated[str | None, typer.Option(metavar="FILE", help="Write a waveform in place of the table.")] = None,
    as_hex: Annotated[bool, typer.Option("--hex", help="Print numbers in hexadecimal.")] = False,
    *,
    request: options.Request,
    sample: Annotated[int, typer.Option(min=0, metavar="N", help="Which sample of a model's data.")] = 0,
    force: options.Force = False,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    methods: options.Methods = None,
) -> None:
    """Show each PE's operands, product and sum, cycle by cycle, for one output or one tile."""
    from hwsim.verify.exports import is_export, open_export
    from hwsim.verify.exports.reading import respecified
    from hwsim.verify.tracing import trace_conversions, trace_output, trace_tile
    from hwsim.verify.vectors import Workload

    if (output is None) == (tile is None):
        raise OperandError("give either --output m,n or --tile N")
    if stream is not None and tile is None:
        raise OperandError("--stream belongs to --tile")
    index, streamed = options.numbers(output or "0", "--output"), options.span(stream, "--stream")
    patterns = None if layer is None else [layer]
    if is_export(source):
        if request.needs_a_model or sample:
            raise OperandError("--method, --sample and the flags of data belong to a MODEL; an export has its operands")
        cases = open_export(source).matching(patterns)
        workload = _the_one(layer, [case.name for case in cases], lambda i: _operands_of(cases[i]))
        if request.hw or request.overrides:
            workload = workload.on(respecified(workload.spec, request.hw, request.overrides, workload))
    else:
        from hwsim.cli.preparation import traced

        _, names, traces = traced(replace(request, model=source), patterns, str(sample), with_units=False)
        workload = _the_one(layer, names, lambda i: Workload.from_trace(list(traces)[i]))

    if workload.datapath.conversions_per_output(1) and tile is None and vcd is None:
        found = trace_conversions(workload, *_position(workload, index))
        show_json(found) if as_json else show_lines(_conversion_lines(found))
        return
    activity = (
        trace_output(workload, *_position(workload, index)) if tile is None else trace_tile(workload, tile, streamed)
    )
    if vcd is not None:
        activity.save_vcd(vcd)
    if as_json:
        show_json(activity.to_dict())
    else:
        show_lines(
            [f"Wrote {len(activity.events):,} products to {vcd}."] if vcd else _lines(activity, tile is None, as_hex)
        )


def _operands_of(case: "Case") -> "Workload":
    """An export holds only the name of a Python PE, and the plug-in may have changed since."""
    workload = case.workload(with_results=bool(pe := case.spec.pe.model))
    if pe and (workload.solved().tensors["accumulators"].stored != workload.tensors["accumulators"].stored).any():
        raise OperandError(f"the plug-in's {pe} does not give this export's sums; load the PE that it was exported on")
    return workload.on(workload.spec)


def _the_one(layer: str | None, names: list[str], load: Callable[[int], "Workload"]) -> "Workload":
    if layer not in names and len(names) > 1:
        raise OperandError(f"name one layer with --layer: {', '.join(names[:12])}{', ...' * (len(names) > 12)}")
    return load(names.index(layer) if layer in names else 0)


def _position(workload: "Workload", index: list[int]) -> tuple[int, ...]:
    geometry = workload.geometry
    if len(index) in (2, 3):
        return (0, *index)[-3:]
    if geometry is None or len(index) != len(shape := geometry.output_shape):
        raise OperandError(f"--output takes m,n or g,m,n{', or an index into the layer' * bool(geometry)}, not {index}")
    if any(i >= n for i, n in zip(index, shape, strict=True)):
        raise OperandError(f"--output {index} lies outside the layer's shape, {shape}")
    return geometry.position(tuple(index))


def _aligned(columns: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.rjust, cells, widths)).rstrip() for cells in zip(*columns, strict=True)]


def _conversion_lines(found: dict[str, Any]) -> list[str]:
    steps = found["conversions"]
    table = _aligned([[key, *(str(step[key]) for step in steps)] for key in steps[0]])
    return [f"{found['layer']}: {len(steps):,} conversions", "", *table, "", f"accumulator {found['accumulator']}"]


def _lines(activity: "Activity", is_one_output: bool, as_hex: bool) -> list[str]:
    """A plain table, since a tile has tens of thousands of rows."""
    from hwsim.engine.accelerator import Accelerator

    def text(x: Any, is_data: bool = True) -> str:
        if as_hex and is_data and isinstance(x, int | float):
            return hex(x) if isinstance(x, int) else x.hex()
        return "" if x is None else str(x)

    document, workload = activity.to_dict(), activity.workload
    steps = document.pop("steps")
    places = ("cycle", "tile", "row", "col", "k") if is_one_output else ("cycle", "row", "col", "m", "k", "n")
    columns = [
        [_HEADINGS.get(key, key), *(text(step[key], key not in (*places, "last_place")) for step in steps)]
        for key in (*places, *_NUMBERS)
        if any(step[key] is not None for step in steps)
    ]
    if any(step["overflows"] for step in steps):
        columns.append(["overflow", *(" ".join(step["overflows"]) for step in steps)])
    rows = _aligned(columns)
    first, around = activity.events[0], {key: text(x, key != "shift") for key, x in document.items() if key != "layer"}
    what = f"tile {first.place.tile}"
    if is_one_output:
        position = first.at.along("gmn")
        what = f"output g,m,n = {','.join(map(str, position))}"
        what += f", which is {list(workload.geometry.index(*position))}" if workload.geometry else ""
    head = [f"{workload.name}, {what}, on {Accelerator(workload.spec).summary}", ""]
    if not workload.datapath.sees_overflows:
        head.insert(1, "Products and overflows inside the PE cannot be seen.")
    if not is_one_output:
        return head + rows
    start = around.pop("start")
    return [
        *head,
        f"The accumulator starts at {start}.",
        *rows,
        "",
        ", ".join(f"{key} {x}" for key, x in around.items()),
    ]
