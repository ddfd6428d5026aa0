"""`hwsim compare`."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import FOUND_A_DIFFERENCE, decibels, show, show_json, show_lines, text_table, write_report
from hwsim.errors import OperandError
from hwsim.graph.tables import plain_table, share

if TYPE_CHECKING:
    from hwsim.models.feedback import Feedback
    from hwsim.verify.comparison import Comparison, Difference
    from hwsim.verify.measurements import Reading

_SHOWN_COLUMNS, _SHOWN_FINDINGS = 16, 5
_MODEL_HELP = "Feed the measured layers back into this model, named as for export, and score it."


@options.with_dump_flags
@options.with_model_flags
def compare(
    expected: Annotated[str, typer.Argument(metavar="EXPORT|FILE", help="What hwsim export wrote, or any file.")],
    measured: Annotated[
        str, typer.Argument(metavar="DUMPS|FILE", help="A folder laid out as the export is, or a file.")
    ],
    layers: options.Layers = None,
    tensor: options.Tensor = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="E", help="Allow errors up to E LSBs or ULPs.")
    ] = None,
    max_bias: Annotated[
        float | None, typer.Option(min=0, metavar="E", help="Allow each column this mean error.")
    ] = None,
    min_snr: Annotated[float | None, typer.Option(metavar="DB", help="Ask this SNR of each column.")] = None,
    number_format: Annotated[
        str | None, typer.Option("--format", metavar="NAME", help="Of a plain file's numbers, such as int24 or fp16.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(metavar="M,N", help="Of a plain file; its last axis is the columns.")
    ] = None,
    explain: Annotated[bool, typer.Option(help="Look for the cause of a difference.")] = True,
    *,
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
    from hwsim.verify import comparison
    from hwsim.verify.words import Word

    if model is None and (request.hw or request.overrides or request.needs_a_model):
        raise OperandError("--hw, --set, --method and the flags of data belong to --model; an export has its spec")
    found = comparison.compare(
        expected,
        measured,
        layers=layers or None,
        tensor=tensor,
        reading=reading,
        tolerance=comparison.Tolerance(tolerance, max_bias, min_snr),
        word=None if number_format is None else Word.named(number_format),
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
    yield from found.omissions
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
            yield f"  finished in tile {first.tile}, PE {first.pe}{when}; hwsim trace shows it with --output {output}"
    for finding in found.findings[:_SHOWN_FINDINGS]:
        share = f" ({finding.explains:.0%} of the mismatches)" if finding.explains else ""
        yield f"{'Cause' if finding.explains >= 0.5 else 'Clue'}: {finding.text}{share}"
    if any(finding.kind == "datapath" for finding in found.findings):
        yield "hwsim identify says which other settings would fit as well."
    if any(one.is_diagnosed for one in found.differences) and not any(x.explains >= 0.5 for x in found.findings):
        yield "No known pattern explains this." + _further_search(found)


def _further_search(found: "Comparison") -> str:
    from hwsim.verify.exports import Case

    names = _differing(found, on_array=True)
    specs = [dump.case.spec for dump in found.dumps if isinstance(dump.case, Case) and dump.case.name in names]
    if pe := next((spec.pe.name for spec in specs if spec.pe.name), None):
        return f" Faults inside the PE {pe} were not looked for; hwsim pe check tests the PE alone."
    return " hwsim identify searches further." * bool(names)
