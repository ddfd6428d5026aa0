"""`hwsim compare`."""

import contextlib
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, decibels, show, show_json, show_lines, text_table, write_report
from hwsim.errors import OperandError
from hwsim.graph.tables import plain_table, share

if TYPE_CHECKING:
    from hwsim.models.feedback import Feedback
    from hwsim.verify.comparison import BenchFiles, Comparison, Difference
    from hwsim.verify.measurements import Reading

_SHOWN_COLUMNS, _SHOWN_FINDINGS = 16, 5
_FIRST_HELP = "What hwsim export wrote; a bench's own .npz with a, b, c and d; its left operands; or any file."
_SECOND_HELP = "A folder laid out as the export is; the right operands; or a file."
_MODEL_HELP = "Feed the measured layers back into this model, named as for export, and score it."


@options.with_bench_flags
@options.with_dump_flags
@options.with_model_flags
def compare(
    expected: Annotated[str | None, typer.Argument(metavar="EXPORT|BENCH|A|FILE", help=_FIRST_HELP)] = None,
    second: Annotated[str | None, typer.Argument(metavar="DUMPS|B|FILE", help=_SECOND_HELP)] = None,
    third: Annotated[str | None, typer.Argument(metavar="MEASURED", help="The results for A and B.")] = None,
    layers: options.Layers = None,
    tensor: options.Tensor = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="E", help="Allow errors up to E LSBs or ULPs.")
    ] = None,
    max_bias: Annotated[
        float | None, typer.Option(min=0, metavar="E", help="Allow each column this mean error.")
    ] = None,
    min_snr: Annotated[float | None, typer.Option(metavar="DB", help="Ask this SNR of each column.")] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="M,N", help="Of a plain file; its last axis is the columns.")
    ] = None,
    explain: Annotated[bool, typer.Option(help="Look for the cause of a difference.")] = True,
    *,
    bench: "BenchFiles",
    reading: "Reading",
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)] = None,
    request: options.Request,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    methods: options.Methods = None,
    report: options.ReportFile = None,
    force: options.Force = False,
) -> None:
    """Compare measured with simulated outputs: where they first differ, by how much, and why."""
    from hwsim.spec import load_spec
    from hwsim.verify import comparison
    from hwsim.verify.identification.bench import has_operands, is_archive
    from hwsim.verify.words import Word

    files, limits = list(filter(None, (expected, second, third))), comparison.Tolerance(tolerance, max_bias, min_snr)
    has_spec = model is None and bool(request.hw or request.overrides)
    has_bench_flags = replace(bench, format=None) != comparison.BenchFiles()
    is_bench = len(files) != 2 or has_bench_flags or (has_spec and is_archive(files[0]))
    if is_bench or (reading.name is None and has_operands(files[0])):
        if model or request.needs_a_model or layers or shape:
            raise OperandError("--model, --layer and --shape do not apply to a bench's own operands")
        spec, bench = load_spec(request.hw or "int8", request.overrides), bench.with_arguments(files)
        found = comparison.compare_bench(spec, bench, tensor=tensor, reading=reading, tolerance=limits, explain=explain)
    elif has_spec or (model is None and request.needs_a_model):
        raise OperandError("--hw, --set, --method and the flags of data belong to --model; an export has its spec")
    else:
        found = comparison.compare(
            files[0],
            files[1],
            layers=layers or None,
            tensor=tensor,
            reading=reading,
            tolerance=limits,
            word=None if bench.format is None else Word.named(bench.format),
            shape=None if shape is None else tuple(options.numbers(shape.lower().replace("x", ","), "--shape")),
            explain=explain,
        )
    feedback = None
    if model is not None:
        from hwsim.cli.preparation import prepare_unscored
        from hwsim.models.feedback import feed_back
        from hwsim.verify.exports import Case
        from hwsim.verify.vectors.signals import RESULTS

        layer_dumps = [dump for dump in found.dumps if isinstance(dump.case, Case)]
        if not layer_dumps and found.dumps:
            raise OperandError("--model feeds back layers on the array, and these dumps are of operations beside it")
        layer_dumps = [dump for dump in layer_dumps if dump.tensor in RESULTS] or layer_dumps
        sim, samples = prepare_unscored(request)
        with contextlib.redirect_stdout(sys.stderr):
            feedback = feed_back(sim, samples, (dump.read(reading) for dump in layer_dumps))
    document = found.to_dict() | {"feedback": None if feedback is None else [vars(cost) for cost in feedback]}
    if as_json:
        show_json(document)
    else:
        _print(found, feedback)
    write_report(report, "compare", document)
    if not found.passes:
        raise typer.Exit(FOUND_A_DIFFERENCE)


def _print(found: "Comparison", feedback: "list[Feedback] | None") -> None:

    table = plain_table("layer", "tensor", "numbers", "mismatches", "unknown", "largest error", "RMS error", "", left=2)
    for one in found.differences:
        counts = (f"{n:,}" for n in (one.total, one.mismatches, one.unknown))
        errors = f"{one.largest_error:,.0f} {one.unit}", f"{one.rms_error:,.2f}"
        cells = one.name, one.tensor, *counts, *errors, "ok" if one.passes else "DIFFERS"
        table.add_row(*(Text(cell, "" if one.passes else "red") for cell in cells))
    show(table)
    noisy = found.first or next((one for one in found.differences if one.largest_error), None)
    if noisy is not None and noisy.channels:
        _print_columns(noisy)
    lines = ["", *_verdict(found)]
    lines += dict.fromkeys(f"Note: {note}" for one in found.differences for note in one.notes)
    show_lines(lines)
    if feedback:
        table = plain_table("measured layer", "top-1", "agreement", "SQNR dB")
        table.add_row("none", share(feedback[0].simulated_top1))
        for cost in feedback:
            table.add_row(Text(cost.layer), share(cost.measured_top1), share(cost.agreement), decibels(cost.sqnr_db))
        show_lines(["", f"The network on {feedback[0].samples:,} samples, with one measured layer at a time:"])
        show(table)
    elif feedback is not None:
        show_lines(["No layer differs, so the network's outputs stay the same."])
    if feedback is not None and (left_out := _differing(found, on_array=False)):
        show_lines([f"Not fed back, since they run beside the array: {', '.join(left_out)}"])


def _differing(found: "Comparison", on_array: bool) -> list[str]:
    from hwsim.verify.exports import Case

    names = {dump.case.name for dump in found.dumps if isinstance(dump.case, Case) == on_array}
    return [one.name for one in found.differences if one.name in names and (one.largest_error or not one.passes)]


def _print_columns(one: "Difference") -> None:

    by_channel = not one.columns or (
        all(line.passes for line in one.columns) and not all(x.passes for x in one.channels)
    )
    lines = one.channels if by_channel else one.columns
    worst = sorted(lines, key=lambda line: (line.passes, -math.hypot(line.bias, line.spread)))[:_SHOWN_COLUMNS]
    headings = "output column" if by_channel else "array column", "numbers", "bias", "spread", "SNR dB", ""
    rows = [
        (
            str(x.column),
            f"{x.count:,}",
            f"{x.bias:+.2f}",
            f"{x.spread:.2f}",
            decibels(x.snr_db),
            "" if x.passes else "FAILS",
        )
        for x in sorted(worst)
    ]
    which = f", the worst {len(worst)} of {len(lines):,}" * (len(worst) < len(lines))
    show_lines(["", f"Errors of {one.name} {one.tensor} in {one.unit}s{which}:"])
    show(text_table(headings, rows))


def _verdict(found: "Comparison") -> Iterator[str]:
    from hwsim.engine.accelerator import Accelerator

    yield from found.omissions
    if found.bench is not None:
        yield f"The expected numbers are those of {Accelerator(found.bench.workload.spec).summary}."
    if (one := found.first) is None:
        is_exact = not any(one.largest_error for one in found.differences)
        total = sum(one.total for one in found.differences)
        outcome = "match" if is_exact else "are within the tolerance"
        if found.passes:
            yield f"All {total:,} numbers {outcome}."
        else:
            yield f"No pass: the {total:,} numbers that were read {outcome}, but a likely dump is unread."
        return
    if (first := one.first) is None:
        yield f"The first to fail is {one.name} {one.tensor}, by the bias or SNR of its columns."
    else:
        yield f"First difference: {one.name} {one.tensor}{list(first.index)} ({first.where})"
        error = "" if first.error is None else f", off by {first.error:+,.0f} {one.unit}"
        measured = "x or z (unknown)" if first.measured is None else first.measured
        yield f"  expected {first.expected}, measured {measured}{error}"
        if first.position and first.pe:
            when = "" if first.cycle is None else f", cycle {first.cycle:,}"
            output = ",".join(map(str, first.position.values()))
            trace = "" if found.bench else f"; hwsim trace shows it with --output {output}"
            yield f"  finished in tile {first.tile}, PE {first.pe}{when}{trace}"
    for finding in found.findings[:_SHOWN_FINDINGS]:
        share = f" ({finding.explains:.0%} of the mismatches)" if finding.explains else ""
        yield f"{'Cause' if finding.explains >= 0.5 else 'Clue'}: {finding.text}{share}"
    if any(finding.kind == "datapath" for finding in found.findings):
        yield "hwsim identify says which other settings would fit as well."
    if any(finding.kind == "multiplier" for finding in found.findings):
        yield "hwsim identify recovers as much of its table as the data settles."
    if any(one.is_diagnosed for one in found.differences) and not any(x.explains >= 0.5 for x in found.findings):
        yield "No known pattern explains this." + _further_search(found)


def _further_search(found: "Comparison") -> str:
    from hwsim.verify.exports import Case

    names = _differing(found, on_array=True)
    specs = [dump.case.spec for dump in found.dumps if isinstance(dump.case, Case) and dump.case.name in names]
    specs += [found.bench.workload.spec] if found.bench else []
    if pe := next((spec.pe.name for spec in specs if spec.pe.name), None):
        return f" Faults inside the PE {pe} were not looked for; hwsim pe check tests the PE alone."
    return " hwsim identify searches further." * bool(specs)
