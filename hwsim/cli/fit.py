"""`hwsim fit`."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, show, show_json, show_lines, write_report
from hwsim.errors import OperandError
from hwsim.graph.tables import plain_table

if TYPE_CHECKING:
    from hwsim.verify.fitting import AdcFit, CellFit
    from hwsim.verify.measurements import Reading

_LOG_HELP = "ADC reads (ideal, code), a matrix of P(code | ideal sum), cell reads (time, conductance), or an export."
_COLUMNS_HELP = "Which column is which, by heading or by number from 1, as in ideal=sum,code=3. Repeatable."
_SHOWN_FAULTS, _SHOWN_LEVELS = 24, 8


@options.with_dump_flags
def fit(
    log: Annotated[str, typer.Argument(metavar="LOG|EXPORT", help=_LOG_HELP)],
    dumps: Annotated[str | None, typer.Argument(metavar="[DUMPS]", help="The bench's adc_codes for an export.")] = None,
    hw: Annotated[
        str | None, typer.Option(metavar="PRESET|FILE", help="The macro that was measured. An export has its own.")
    ] = None,
    settings: options.Settings = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the fitted spec as YAML.")] = None,
    tabular: Annotated[bool, typer.Option("--tabular", help="Keep a table of codes, and assume no shape.")] = False,
    force: options.Force = False,
    chip: Annotated[str | None, typer.Option(metavar="NAME", help="Only this chip's reads.")] = None,
    condition: Annotated[str | None, typer.Option(metavar="NAME", help="Only reads under this condition.")] = None,
    sums: Annotated[
        str | None, typer.Option(metavar="LOW:HIGH", help="The ideal sums of a matrix's first and last row.")
    ] = None,
    columns: Annotated[list[str] | None, typer.Option(metavar="ROLE=COLUMN,...", help=_COLUMNS_HELP)] = None,
    unit: Annotated[
        str | None, typer.Option(metavar="S|mS|uS|ohm", help="Of cell reads whose file does not say.")
    ] = None,
    time_unit: Annotated[
        str | None, typer.Option(metavar="ms|s|min|h", help="Of their times, likewise. Seconds unless given.")
    ] = None,
    layers: options.Layers = None,
    *,
    reading: "Reading",
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    report: options.ReportFile = None,
) -> None:
    """Estimate an analog macro's gain, offset, nonlinearity and noise, or its cells' errors, from bench data."""
    from hwsim.spec import load_spec
    from hwsim.spec.reading import save_spec
    from hwsim.verify import fitting
    from hwsim.verify.exports import is_export, open_export

    found: AdcFit | CellFit
    chosen: dict[str, Any] = {"chip": chip, "condition": condition, "unit": unit, "time_unit": time_unit}
    if dumps is not None:
        _refuse(chosen | {"sums": sums, "columns": columns}, "a log")
        export = open_export(log)
        spec = (
            load_spec(hw or next((case.spec for case in export.cases), "int8"), options.overrides(settings))
            if hw or settings
            else None
        )
        found = fitting.fit_dumps(export, dumps, spec, layers=layers or None, reading=reading, tabular=tabular)
    elif is_export(log):
        raise OperandError(f"{log} is an export; name the folder of its dumps after it")
    elif hw is None:
        raise OperandError("give --hw PRESET|FILE, the macro that was measured, such as xnor-sram")
    else:
        _refuse(vars(reading) | {"name": None, "skip": reading.skip or None, "layer": layers}, "an export's dumps")
        spec = load_spec(hw, options.overrides(settings))
        found = fitting.fit(
            log, spec, tabular=tabular, sums=_ends(sums), columns=_roles(columns), name=reading.name, **chosen
        )

    if out is not None:
        save_spec(found.spec, out)
    if as_json:
        show_json(found.to_dict())
    else:
        if isinstance(found, fitting.CellFit):
            _print_cells(found)
        else:
            show_lines(line for key, one in found.groups.items() for line in _lines(key, one.to_dict()))
        last = "--out FILE writes the spec." if out is None else f"Wrote the spec to {out}."
        show_lines([*(f"Note: {note}" for note in found.notes), last])
    write_report(report, "fit", found.to_dict())
    if isinstance(found, fitting.AdcFit) and not found.adequate:
        raise typer.Exit(FOUND_A_DIFFERENCE)


def _refuse(flags: dict[str, Any], meant_for: str) -> None:
    if given := [flag for flag, value in flags.items() if value not in (None, [])]:
        raise OperandError(f"--{given[0].replace('_', '-')} is only for {meant_for}")


def _ends(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        first, last = map(float, text.replace("−", "-").split(":"))
    except ValueError:
        first = last = math.nan
    if not math.isfinite(first - last) or first == last:
        raise OperandError(f"--sums takes the sums of the first and last row, as in -45:45, not '{text}'")
    return first, last


def _roles(given: list[str] | None) -> dict[str, str]:
    pairs = [part.partition("=") for text in given or () for part in text.split(",")]
    if bad := [pair for pair in pairs if not all(x.strip() for x in pair)]:
        raise OperandError(f"--columns takes ROLE=COLUMN, as in ideal=1,code=2, not '{''.join(bad[0])}'")
    return {role.strip().lower(): column.strip() for role, _, column in pairs}


def _lines(key: tuple[str | None, str | None], found: dict[str, Any]) -> Iterator[str]:
    which = [f"{what} {label}" for what, label in zip(("chip", "condition"), key, strict=True) if label is not None]
    amount = "probabilities" if found["reads"] is None else f"{found['reads']:,} reads"
    yield f"From {', '.join([amount, *which])}, in units of the ideal sum:"
    for name in ("gain", "offset", *("bow", "bend") * found["nonlinear"], "sigma"):
        error, each = (found["errors"] or {}).get(name), [column[name] for column in found["columns"]]
        spread = f"columns from {min(each):.4g} to {max(each):.4g}" if found["columns_differ"] else ""
        yield f"  {name:<7}{found[name]:>10.4g} {'' if error is None else f'± {error:.2g}':<11}{spread}".rstrip()
    has_macros = any(place["macro"] for place in (*found["faults"], *found["columns"]))
    for kind in ("dead", "stuck", "scrambled", "misshapen"):
        places = [f"{x['macro']}:" * has_macros + str(x["column"]) for x in found["faults"] if x["kind"] == kind]
        more = f", and {len(places) - _SHOWN_FAULTS} more" * (len(places) > _SHOWN_FAULTS)
        if places:
            yield f"{kind.capitalize()} {'macro:column' if has_macros else 'columns'}: " + (
                ", ".join(places[:_SHOWN_FAULTS]) + more
            )
    if found["adequate"] and found["misfit"] is not None:
        yield f"The model is adequate: its misfit on held-out reads is {found['misfit']:.3f}."
    yield from (f"The model is NOT adequate: {problem}." for problem in found["problems"])
    yield from (f"Note: {note}" for note in found["notes"])


def _print_cells(found: "CellFit") -> None:

    stride = -(-len(found.levels) // _SHOWN_LEVELS)
    table = plain_table("seconds", *(f"{level:.3g} µS" for level in found.levels[::stride]))
    for time, shifts, spreads in zip(found.times, found.shifts[:, ::stride], found.spreads[:, ::stride], strict=True):
        table.add_row(f"{time:.3g}", *(f"{mean:+.2f} ± {sd:.2f}" for mean, sd in zip(shifts, spreads, strict=True)))
    which = f"{len(found.levels[::stride])} of {len(found.levels)} levels"
    show_lines([f"Mean ± σ of the change in µS, from {found.counts.sum():,} reads, at {which}:"])
    show(table)
