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
    from hwsim.arith.arrays import Array
    from hwsim.engine.accelerator import Accelerator
    from hwsim.verify.identification import BenchFiles, Identification
    from hwsim.verify.measurements import Reading

_SHOWN_MISSES = 5
_TABLE_HELP = "Write an approximate multiplier's products, with NaN for each that the data does not settle."
_FILES_HELP = (
    "EXPORT DUMPS; a bench's own .npz with a, b, c and d; or A B MEASURED. FILE:NAME picks an array or a column."
)
_HW_HELP = "Where the search starts, and the formats of operands and results: an export's own spec, or else int8."


@options.with_bench_flags
@options.with_dump_flags
def identify(
    files: Annotated[list[str] | None, typer.Argument(metavar="FILES", help=_FILES_HELP)] = None,
    hw: Annotated[str | None, typer.Option(metavar="PRESET|FILE", help=_HW_HELP)] = None,
    settings: options.Settings = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the spec as YAML.")] = None,
    vectors: Annotated[
        str | None, typer.Option(metavar="DIR", help="Export vectors that settle what is left open.")
    ] = None,
    table: Annotated[str | None, typer.Option(metavar="FILE.npy", help=_TABLE_HELP)] = None,
    force: options.Force = False,
    layers: options.Layers = None,
    tensor: options.Tensor = None,
    *,
    bench: "BenchFiles",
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
    from hwsim.verify.identification import BenchFiles, diagnose, read_bench
    from hwsim.verify.identification.bench import is_archive
    from hwsim.verify.identification.other_formats import register_width

    files, changes, layout = files or [], options.overrides(settings), Layout()
    if vectors is not None:
        check_target(Path(vectors), force)
    if table is not None and not table.endswith(".npy"):
        raise OperandError(f"--table writes a .npy file, not {table}")
    if len(files) == 2 and bench == BenchFiles() and not is_archive(files[0]):
        export = open_export(files[0])
        start, evidence, notes = read_dumps(export, Path(files[1]), layers or None, tensor, reading)
        start, layout = respecified(start, hw, changes), replace(export.layout, orders=())
    else:
        start = load_spec(hw or "int8", changes)
        one, _, notes = read_bench(start, bench := bench.with_arguments(files), reading, tensor)
        if reading.bits is None and (bits := register_width(one)):
            one, _, notes = read_bench(start, bench, replace(reading, bits=bits, signed=False), tensor)
            notes.append(f"no result is negative and the largest has {bits} bits, so --bits {bits} was assumed")
        notes += [f"{one.known.size - one.count:,} unknown results were left out"] if one.known is not None else []
        evidence = [one]

    found, written = diagnose(start, evidence, notes), None
    if out is not None:
        save_changes(_with_table_file(found, Path(out)), out, found.preset or hw, start)
    if table is not None and found.multiplier and found.multiplier.table is not None:
        _write_table(table, found.multiplier.table)
    if vectors is not None and found.vectors:
        written = write_export(vectors, found.vectors, layout, force=force, source={"separates": list(found.ambiguous)})
    inseparable = found.inseparable if vectors is not None else None
    if as_json:
        show_json(found.to_dict() | {"inseparable": inseparable, "vectors": written and vectors})
    else:
        show_lines(_lines(found, inseparable, out, vectors if written else None))
        if table is not None and found.multiplier and found.multiplier.table is not None:
            show_lines([f"Wrote the table to {table}, with NaN for each entry that the data does not settle."])
        elif table is not None:
            show_lines([f"There is no multiplier's table to write to {table}."])
    if not found.fits:
        raise typer.Exit(FOUND_A_DIFFERENCE)


def _write_table(path: str | Path, table: "Array") -> None:
    import numpy as np

    from hwsim.io.writing import replacing

    with replacing(path) as scratch, open(scratch, "wb") as file:
        np.save(file, table)


def _with_table_file(found: "Identification", out: Path) -> "Accelerator":
    """A spec's file can only name a table, so a recovered one goes beside it, under a name made from its contents."""
    from hwsim.engine.accelerator import accelerator

    chip, name = found.accelerator, str(found.changes.get("product.multiplier"))
    if found.multiplier is None or (table := found.multiplier.whole_table) is None or "@" not in name:
        return chip
    _write_table(path := out.with_name(f"{out.stem}-{name.partition('@')[2]}.npy"), table)
    return accelerator(chip, {"product.multiplier": str(path), "evidence": chip.spec.evidence})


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


def _misses(found: "Identification") -> Iterator[str]:
    misses = found.misses
    yield from (f"{trait.text}." for trait in misses.shared)
    if misses.count:
        more = f"; here are the first {_SHOWN_MISSES}, and --json has {len(misses.cases)}" * (
            misses.count > _SHOWN_MISSES
        )
        yield f"It misses {misses.count:,}{more}:"
    for miss in misses.cases[:_SHOWN_MISSES]:
        place = f"{miss.name} {miss.tensor}{list(miss.index)}"
        given = "".join(f"; {name} = {' '.join(map(str, x))}" for name, x in miss.operands.items())
        yield f"  {place}: expected {miss.expected}, measured {miss.measured}{given}"


def _lines(
    found: "Identification", inseparable: dict[str, tuple[Any, ...]] | None, out: str | None, vectors: str | None
) -> Iterator[str]:
    from hwsim.verify.identification.space import ALL_OF_K

    if found.flags:
        yield f"No datapath explains these outputs in these formats. They make sense in others; give {found.flags}"
    elif found.preset:
        yield f"All {found.total:,} outputs match the preset {found.accelerator.summary}."
        yield f"No datapath that was searched ({found.tried:,} specs) explains them."
    elif found.fits:
        yield f"All {found.total:,} outputs match the spec {found.accelerator.summary}" + (
            ", with:" if found.changes else ", as it was given."
        )
    else:
        yield f"No datapath that was searched ({found.tried:,} specs) explains these outputs."
        yield f"The nearest matches {found.matched:,} of {found.total:,}" + (
            ", with:" if found.changes else ", and is the one that was given."
        )
    for key, value in () if found.preset or found.flags else found.changes.items():
        yield f"  {key}: {_values((value,))}" + " (all of k)" * (key == "partial.terms" and value == ALL_OF_K)
    if found.matching_presets:
        yield f"Presets that match as well: {', '.join(found.matching_presets)}."
    if cause := found.multiplier.text if found.multiplier else found.linear_error:
        yield f"Cause: {cause}."
    elif not (found.fits or found.flags):
        yield from _misses(found)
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
