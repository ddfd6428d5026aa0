"""`hwsim identify`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, show_json, show_lines
from hwsim.errors import OperandError

if TYPE_CHECKING:
    from hwsim.verify.identification import Identification
    from hwsim.verify.measurements import Reading

_FILES_HELP = "EXPORT DUMPS, as for compare; or the files A B MEASURED. FILE:NAME picks an array or a column."
_HW_HELP = "Where the search starts, and the formats of operands and results: an export's own spec, or else int8."


@options.with_dump_flags
def identify(
    files: Annotated[list[str] | None, typer.Argument(metavar="FILES", help=_FILES_HELP)] = None,
    a: Annotated[Path | None, typer.Option("--a", metavar="FILE", help="The left operands.")] = None,
    b: Annotated[Path | None, typer.Option("--b", metavar="FILE", help="The right operands.")] = None,
    c: Annotated[Path | None, typer.Option("--c", metavar="FILE", help="Where the accumulators start.")] = None,
    measured: Annotated[Path | None, typer.Option(metavar="FILE", help="The accumulators that the chip gave.")] = None,
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="The products in one sum, if lines do not say.")
    ] = None,
    hw: Annotated[str | None, typer.Option(metavar="PRESET|FILE", help=_HW_HELP)] = None,
    settings: options.Settings = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the spec as YAML.")] = None,
    vectors: Annotated[
        str | None, typer.Option(metavar="DIR", help="Export vectors that settle what is left open.")
    ] = None,
    force: options.Force = False,
    layers: options.Layers = None,
    tensor: options.Tensor = None,
    *,
    reading: "Reading",
    plugins: options.Plugins = None,
    as_json: options.Json = False,
) -> None:
    """Find the datapath that explains a chip's outputs, and say what they leave open."""
    from hwsim.explore.spec_changes import save_changes
    from hwsim.spec import load_spec
    from hwsim.verify.comparison.evidence import read_dumps
    from hwsim.verify.exports import Layout, open_export, write_export
    from hwsim.verify.exports.reading import respecified
    from hwsim.verify.exports.staging import check_target
    from hwsim.verify.identification import explain
    from hwsim.verify.identification.operands import read_evidence

    files, changes, named, layout = files or [], options.overrides(settings), [a, b, measured], Layout()
    if vectors is not None:
        check_target(Path(vectors), force)
    if len(files) == 2 and not any([*named, c, depth]):
        export = open_export(files[0])
        start, evidence, notes = read_dumps(export, Path(files[1]), layers or None, tensor, reading)
        start, layout = respecified(start, hw, changes), replace(export.layout, orders=())
    elif (len(files) == 3 and not any(named)) or (not files and all(named)):
        start = load_spec(hw or "int8", changes)
        paths = dict(zip(("a", "b", "measured"), map(Path, files) if files else named, strict=True))
        one, notes = read_evidence(start, paths | {"c": c}, reading, depth)
        evidence = [one]
    else:
        raise OperandError("give EXPORT DUMPS, or A B MEASURED, or --a, --b and --measured")

    found, written = explain(start, evidence, notes=notes), None
    if out is not None:
        save_changes(found.accelerator, out, hw, start)
    if vectors is not None and found.vectors:
        written = write_export(vectors, found.vectors, layout, force=force, source={"separates": list(found.ambiguous)})
    inseparable = found.inseparable if vectors is not None else None
    if as_json:
        show_json(found.to_dict() | {"inseparable": inseparable, "vectors": written and vectors})
    else:
        show_lines(_lines(found, inseparable, out, vectors if written else None))
    if not found.fits:
        raise typer.Exit(FOUND_A_DIFFERENCE)


def _values(values: tuple[Any, ...]) -> str:
    """List the values, with a run of whole numbers as its two ends."""
    from hwsim.spec.keys import as_typed

    runs: list[list[Any]] = []
    for x in values:
        if runs and type(x) is int and type(runs[-1][-1]) is int and x == runs[-1][-1] + 1:
            runs[-1].append(x)
        else:
            runs.append([x])
    texts = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(as_typed, run)) for run in runs)
    return ", ".join(texts)


def _lines(
    found: "Identification", inseparable: dict[str, tuple[Any, ...]] | None, out: str | None, vectors: str | None
) -> Iterator[str]:
    if found.fits:
        yield f"All {found.total:,} outputs match the spec {found.accelerator.summary}" + (
            ", with:" if found.changes else ", as it was given."
        )
    else:
        yield f"No datapath that was searched ({found.tried:,} specs) explains these outputs."
        yield f"The nearest matches {found.matched:,} of {found.total:,}" + (
            ", with:" if found.changes else ", and is the one that was given."
        )
    yield from (f"  {key}: {_values((value,))}" for key, value in found.changes.items())
    if not found.fits:
        yield "A fault that no spec describes, such as a stuck bit, is for hwsim compare to find."
    if found.ambiguous:
        yield from ("", "The data cannot tell these apart:")
        for key, values in found.ambiguous.items():
            remark = ""
            if inseparable and (rest := inseparable.get(key)):
                remark = " (nor can the vectors)" if rest == values else f" (nor can the vectors: {_values(rest)})"
            yield f"  {key}: {_values(values)}{remark}"
        if inseparable is None:
            yield "--vectors DIR writes vectors that can."
    yield from (f"Note: {note}" for note in found.notes)
    if out is not None:
        yield f"Wrote the {'spec' if found.fits else 'nearest spec'} to {out}."
    if vectors is not None:
        yield f"Wrote vectors to {vectors}. Run them, and give them and their dumps to hwsim identify."
