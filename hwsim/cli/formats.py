"""`hwsim formats`."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, progress, show, show_json, text_table
from hwsim.errors import FormatError

if TYPE_CHECKING:
    from hwsim.formats import Format

formats = typer.Typer(rich_markup_mode=None)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A format, such as fp8_e4m3, posit8_1 or mxfp4.")]
Hardware = Annotated[str | None, typer.Option("--hw", metavar="FILE", help="An accelerator file that defines formats.")]
_SHOWN_CODES = 256


def _scope(hw: str | None) -> dict[str, "Format"]:
    from hwsim.spec import load_spec

    return {} if hw is None else load_spec(hw).scope


def _named(name: str, hw: str | None) -> "Format":
    from hwsim.formats import get_format

    return get_format(name, _scope(hw))


def _number(x: float | None) -> str:
    return "-" if x is None else f"{x:.0f}" if x == round(x) and abs(x) < 1e10 else f"{x:.4g}"


@formats.callback(invoke_without_command=True)
def about(context: typer.Context, plugins: options.Plugins = None) -> None:
    """List, inspect, check and compare number formats."""
    if context.invoked_subcommand is None:
        list_formats()


@formats.command("list")
def list_formats(hw: Hardware = None, plugins: options.Plugins = None, as_json: options.Json = False) -> None:
    """List the named formats and the families."""
    from hwsim.formats import get_format
    from hwsim.formats.catalogue import LISTED_EXAMPLES, PATTERNS, named_formats
    from hwsim.formats.facts import facts
    from hwsim.formats.registry import plug_ins

    examples = {name: get_format(name) for name in LISTED_EXAMPLES}
    found = [facts(fmt) for fmt in (examples | named_formats() | plug_ins() | _scope(hw)).values()]
    if as_json:
        show_json(
            {"formats": found, "families": [{"examples": k.split(", "), "about": v} for k, v in PATTERNS.items()]}
        )
        return
    rows = [
        [f["name"], _kind(f), *(_number(f[key]) for key in ("bits_per_value", "least_magnitude", "max"))] for f in found
    ]
    show(text_table(["format", "", "bits", "least", "largest"], rows, left=2))
    print()
    show(text_table(["family, by example", ""], PATTERNS.items(), left=2))


def _kind(found: dict[str, Any]) -> str:
    if block := found.get("block"):
        outer = f", {block['tensor_scale']}" if block["tensor_scale"] else ""
        return f"{block['size']} × {block['element']}, {block['scale']}{outer}"
    return ", ".join(word for word, key in (("inf", "infinity"), ("NaN", "nan")) if found[key])


@formats.command("show")
def show_format(
    name: Name,
    every_code: Annotated[bool, typer.Option("--all", help="List every code, up to 16 bits.")] = False,
    hw: Hardware = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """A format's range, precision and code table."""
    import numpy as np

    from hwsim.formats.facts import facts

    fmt = _named(name, hw)
    count, found = 1 << fmt.bits, facts(fmt)
    if count <= _SHOWN_CODES or every_code:
        codes = np.arange(len(fmt.value_table))
    else:
        marks = [0, count // 2, *fmt.encode([1.0, fmt.max_value, -1.0, fmt.min_value]).tolist()]
        codes = np.unique(np.add.outer(marks, np.arange(-2, 3)) % count)
    codes = codes[fmt.is_code(codes)]
    table = list(zip(codes.tolist(), fmt.decode(codes).tolist(), strict=True))
    if as_json:
        show_json(found | {"codes": [{"code": c, "value": v if math.isfinite(v) else str(v)} for c, v in table]})
        return
    step, block = found["finest_relative_step"], found.get("block")
    lines = {
        "also called": ", ".join(found["aliases"]),
        "bits": _number(fmt.bits) + (f", or {found['bits_per_value']:g} with the scales" if block else ""),
        "blocks": block
        and f"{block['size']} of {block['element']} under one {block['scale']} scale, by the {block['rule']} rule",
        "tensor scale": block and block["tensor_scale"],
        "range": f"{found['min']!r} to {found['max']!r}",
        "least magnitude": found["binades"] is not None
        and f"{found['least_magnitude']!r}, {found['binades']:.1f} binades below the largest",
        "precision": step and f"{abs(math.log2(step)):.1f} bits at best: a step of {step:.3g} of the value",
        "special values": _kind(found | {"block": None}) or "none",
    }
    print("\n".join([fmt.name, *(f"  {label:<17}{text}" for label, text in lines.items() if text), ""]))
    digits = -(-fmt.bits // 4)
    rows = [(f"0x{code:0{digits}x}", f"{code:0{fmt.bits}b}", repr(value)) for code, value in table]
    show(text_table(["code", "bits", "value"], rows, left=2))
    if count > _SHOWN_CODES and not every_code:
        print(f"\nThese are {len(table)} of {count:,} codes" + ("; --all lists them all." if fmt.bits <= 16 else "."))


def _function(given: str | None) -> Callable[..., Any] | None:
    from hwsim.usercode import function_in, import_file

    if given is None:
        return None
    file, _, name = given.rpartition(":")
    if not file or not name.isidentifier():
        raise FormatError(f"'{given}' is not FILE.py:FUNCTION")
    path = Path(file).expanduser()
    return function_in(import_file(path, FormatError), path, name, FormatError)


@formats.command()
def check(
    name: Name,
    reference: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Your own encoder: from a number to its code (an int) or value."),
    ] = None,
    reference_decode: Annotated[
        str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Your own decoder: from a code to its value.")
    ] = None,
    hw: Hardware = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Test a format against exact fractions. The exit status is 1 if it fails."""
    from hwsim.verify import check_format

    found = check_format(_named(name, hw), _function(reference), _function(reference_decode))
    if as_json:
        show_json(found.to_dict())
    else:
        print(found)
    if not found.passed:
        raise typer.Exit(FOUND_A_DIFFERENCE)


@formats.command()
def compare(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A .npy, .npz or .safetensors file, or a model as for `hwsim run`.")
    ],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="The formats; a usual few and any plug-ins unless given."),
    ] = None,
    granularity: Annotated[
        str, typer.Option(metavar="tensor|channel|N", help="One scale for how much, where a format has no blocks.")
    ] = "channel",
    calibration: Annotated[
        str, typer.Option(metavar="minmax|percentile|mse", help="How those scales are chosen.")
    ] = "minmax",
    axis: Annotated[int, typer.Option(metavar="N", help="The axis that channels and blocks run along.")] = -1,
    hw: Hardware = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Compare formats on a tensor or a model's weights."""
    from hwsim.formats import facts, get_format
    from hwsim.formats.catalogue import USUAL_RIVALS
    from hwsim.formats.registry import plug_ins

    scope = _scope(hw)
    listed = [name for given in names or () for name in given.split(",") if name.strip()]
    chosen = [get_format(name, scope) for name in listed or [*USUAL_RIVALS, *(plug_ins() | scope)]]
    size = int(granularity) if granularity.strip().isdecimal() else granularity

    from hwsim.models.tensors import read_tensors

    with progress("Tensors compared", None) as advance:
        tensors = (advance(1) or x for x in read_tensors(source))
        errors = facts.compare(tensors, chosen, axis, granularity=size, calibration=calibration)
    rows = sorted((error.to_dict() for error in errors), key=lambda row: (-row["bits_per_value"], row["rms_error"]))
    if as_json:
        show_json({"source": source, "values": errors[0].values, "granularity": size, "formats": rows})
        return
    cells = [
        [
            row["format"],
            f"{row['bits_per_value']:.2f}",
            "exact" if row["sqnr_db"] is None else f"{row['sqnr_db']:.1f}",
            *(f"{row[key]:.3g}" for key in ("rms_error", "max_error")),
            f"{row['flushed_to_zero']:.2%}",
        ]
        for row in rows
    ]
    show(text_table(["format", "bits per value", "SQNR dB", "RMS error", "largest error", "flushed to 0"], cells))
    each = f"each {size}" if isinstance(size, str) else f"every {size} values"
    print(f"\n{errors[0].values:,} values. Bits count the scales; without blocks, there is a float32 one for {each}.")
