"""`hwsim run`."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.cli import options
from hwsim.cli.terminal import decibels, progress, show, show_json, show_lines, text_table, write_report
from hwsim.errors import ModelError, OperandError, printable
from hwsim.graph.tables import share, short

if TYPE_CHECKING:
    from hwsim.explore.costs import Costs, LayerCosts
    from hwsim.explore.error_sources import LayerErrors
    from hwsim.frontend.simulation import Simulation
    from hwsim.models.perplexity import Perplexity

_NEW_TOKENS = 32
_PREFIXES = ((1.0, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n"), (1e-12, "p"), (1e-15, "f"))


@options.with_model_flags
def run(
    model: options.Model,
    *,
    request: options.Request,
    limit: options.Limit = None,
    batch_size: options.BatchSize = 16,
    threads: options.Threads = None,
    kernels: Annotated[
        str, typer.Option(metavar="PATH_NAME", help="vector, portable or reference. All give the same bits.")
    ] = "vector",
    chips: Annotated[int | None, typer.Option(min=2, metavar="N", help="Run N instances of an analog chip.")] = None,
    min_top1: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="With --chips: the yield at this top-1, such as 0.9."),
    ] = None,
    save: options.Save = None,
    plugins: options.Plugins = None,
    as_json: options.Json = False,
    methods: options.Methods = None,
    context: options.Window = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="For a language model to continue.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --prompt: unless given, 32 or as many as fit.")
    ] = None,
    with_errors: Annotated[
        bool, typer.Option("--errors", help="Split each layer's error by cause, and rank the layers by it.")
    ] = False,
    with_costs: Annotated[
        bool, typer.Option("--costs", help="Count bits stored and moved, bit-operations and ADC conversions.")
    ] = False,
    energy: Annotated[
        str | None, typer.Option(metavar="FILE", help="A YAML or CSV table of energy per event. Implies --costs.")
    ] = None,
    report: options.ReportFile = None,
    force: options.Force = False,
) -> None:
    """Run a model on an accelerator: accuracy beside float, and each layer's cycles, bits and overflows."""
    from hwsim.explore.energy import read_energy

    if min_top1 is not None and chips is None:
        raise OperandError("--min-top1 belongs to --chips")
    if max_new_tokens is not None and prompt is None:
        raise OperandError("--max-new-tokens belongs to --prompt")
    request.check_spec()
    prices = None if energy is None else read_energy(energy)

    from hwsim.cli.preparation import is_saved, prepare, save_program, scored_line, use_threads
    from hwsim.explore.costs import costs
    from hwsim.graph.cache import is_language_model
    from hwsim.graph.report import report_view
    from hwsim.models.evaluate import evaluate

    use_threads(threads, with_torch=not is_saved(request))
    sim, float_model, samples = prepare(request)
    if save is not None:
        save_program(sim, save)
    samples = samples.take(limit)
    title = f"{model} on {sim.chip.summary}\n{scored_line(samples)}".rstrip()
    about: dict[str, Any] = {"model": model, "spec": sim.program.spec.to_dict()}
    about["scored"] = None if prompt is not None and request.data is None else samples.span
    analyses: list[RenderableType] = []
    # These two refuse some programs, which must not cost the long run.
    if prices is not None:
        costs(sim, prices)
    if with_errors:
        from hwsim.explore.error_sources import error_sources

        errors = error_sources(sim, samples, progress=progress)
        about["errors"] = [asdict(layer) for layer in errors]
        analyses.append(_errors_view(errors))

    if chips is not None and is_language_model(sim.program):
        raise OperandError("--chips compares top-1, which a language model does not have; run each with --set seed=N")
    population = None
    with contextlib.redirect_stdout(sys.stderr):  # A user's model may print.
        if is_language_model(sim.program):
            generation, scores = None if prompt is None else _generate(sim, prompt, max_new_tokens), None
            if request.data:
                from hwsim.models.perplexity import perplexity

                with progress("Simulating windows", len(samples)) as advance:
                    scores = perplexity(sim, samples, float_model, advance)
            views = [*_language_views(scores, generation), report_view(scores.report if scores else sim.report())]
            document = (scores or sim.report()).to_dict()
            document |= {"generation": generation, "cache_bits": sim.program.metadata.get("cache_bits")}
        else:
            with progress("Simulating", len(samples) * (chips or 1)) as advance:
                if chips is not None:
                    from hwsim.models.chips import check_population, evaluate_chips

                    check_population(sim, samples, chips, min_top1, float_model)
                found = evaluate(sim, samples, float_model, batch_size, advance)
                if chips is not None:
                    population = evaluate_chips(sim, samples, chips, min_top1, batch_size, advance, found, float_model)
            views, document = [found.view()], found.to_dict() | {"chips": population and population.to_dict()}
    if with_costs or prices is not None:
        counted = costs(sim, prices)
        about["costs"] = counted.to_dict()
        analyses.append(_costs_view(counted))
    if as_json:
        show_json(document | about)
    else:
        show(Group(Text(title + "\n", "bold"), *views))
        if population is not None:
            show_lines(["", *population.lines()])
        for view in analyses:
            show(view)
    write_report(report, "run", document | about)


def _generate(sim: "Simulation", prompt: str, count: int | None) -> dict[str, Any]:
    from hwsim.models.tokenizer import Tokenizer

    if not (settings := sim.program.metadata.get("tokenizer")):
        raise ModelError("--prompt needs the model's tokenizer")
    tokenizer, began = Tokenizer.from_dict(settings), time.perf_counter()
    ids = tokenizer.prompt_ids(prompt)
    if count is None:
        context = sim.program.metadata["context"]
        count = _NEW_TOKENS if context is None else max(min(_NEW_TOKENS, context - len(ids)), 1)
    with progress("Generating", count) as advance:
        whole = sim.generate(ids, count, until=lambda _: advance(1))[0].numpy()
    # Decoded alone, the new tokens could lose the space before them.
    text = tokenizer.text(whole).removeprefix(tokenizer.text(ids))
    return {"prompt": prompt, "text": text, "ids": whole[len(ids) :].tolist(), "seconds": time.perf_counter() - began}


def _language_views(scores: "Perplexity | None", generation: dict[str, Any] | None) -> Iterator[RenderableType]:
    def number(x: float | None, style: str) -> str:
        return "not finite" if x is None else format(x, style)

    if scores is not None:
        sides = {"float": scores.float_model, "simulated": scores.simulated}
        rows = [(side, number(x.perplexity, ",.3f"), f"{x.seconds:.2f}") for side, x in sides.items() if x]
        yield text_table([f"{scores.tokens:,} tokens in {scores.windows:,} windows", "perplexity", "seconds"], rows)
        yield Text()
        if scores.agreement is not None:
            yield Text(f"KL divergence from float: {number(scores.kl_divergence, '.4f')} nats a token")
            yield Text(f"Next-token agreement with float: {share(scores.agreement)}")
        yield Text(f"Output SHA-256: {scores.output_sha256}\n")
    if generation is not None:
        shown = "\n".join(map(printable, (generation["prompt"] + generation["text"]).split("\n")))
        yield Text(f"{shown}\n\nGenerated {len(generation['ids']):,} tokens in {generation['seconds']:.2f} s\n")


def _table(rows: Sequence[dict[str, str]], note: str) -> RenderableType:
    """A table without its empty columns, above a note."""
    headings = [heading for heading in (rows or [{}])[0] if any(row[heading] != "-" for row in rows)]
    table = text_table(headings, ([row[heading] for heading in headings] for row in rows))
    return Group(Text(), table, Text("\n" + note))


def _errors_view(errors: Sequence["LayerErrors"]) -> RenderableType:
    def cells(layer: "LayerErrors") -> dict[str, str]:
        parts = ("weights", "inputs", "accumulation", "analog", "total", "output")
        levels = {f"{part}\ndB": decibels(getattr(layer, f"{part}_db")) for part in parts}
        return {"layer": layer.name, "rank": str(layer.rank), **levels, "main\ncause": layer.cause or "-"}

    note = "Signal over each layer's own error, on the first samples; lower is worse. Ranked by the model's output."
    return _table([cells(layer) for layer in sorted(errors, key=lambda x: x.rank)], note)


def _energy_text(amount: float | None, unit: str | None) -> str:
    if amount is None or unit is None:
        return "-" if amount is None else f"{amount:.4g}"
    size, prefix = next((one for one in _PREFIXES if amount >= one[0]), _PREFIXES[-1])
    return f"{amount / size:.4g} {prefix}{unit}"


def _costs_view(costs: "Costs") -> RenderableType:
    unit = costs.table.unit if costs.table else None

    def cells(layer: "LayerCosts") -> dict[str, str]:
        return {
            "layer": layer.name,
            "cycles": short(layer.cycles),
            "util.": "-" if layer.utilization is None else f"{layer.utilization:.0%}",
            "bits\nstored": short(layer.bits_stored),
            "input bits\nmoved": short(layer.input_traffic_bits),
            "weight bits\nmoved": short(layer.weight_traffic_bits),
            "sum bits\nmoved": short(layer.sum_traffic_bits),
            "bit-\noperations": short(layer.bit_operations),
            "ADC\nconversions": short(layer.adc_conversions or None),
            "energy": _energy_text(layer.energy, unit),
        }

    lines = ["Costs are for one sample, on the array alone."]
    if costs.table is not None:
        parts = ", ".join(f"{event} {_energy_text(x, unit)}" for event, x in costs.energy_by_event.items())
        lines.append(f"Energy by event{'' if unit else ', in the unit of the table'}: {parts}")
    if costs.unpriced:
        lines.append(f"Not in the table, so counted as free: {', '.join(costs.unpriced)}")
    return _table([cells(layer) for layer in (*costs.layers, costs.total)], "\n".join(lines))
