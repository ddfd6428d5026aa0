"""The tables that `hwsim run` adds for --errors and --costs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.graph.tables import plain_table, short

if TYPE_CHECKING:
    from hwsim.explore.costs import Costs, LayerCosts
    from hwsim.explore.error_sources import LayerErrors

_PREFIXES = ((1.0, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n"), (1e-12, "p"), (1e-15, "f"))


def _table(rows: Sequence[dict[str, str]], note: str) -> RenderableType:
    """Without the columns that are empty."""
    headings = [heading for heading in (rows or [{}])[0] if any(row[heading] != "-" for row in rows)]
    table = plain_table(*headings)
    for row in rows:
        table.add_row(*(Text(row[heading]) for heading in headings))
    return Group(Text(), table, Text("\n" + note))


def errors_view(errors: Sequence["LayerErrors"]) -> RenderableType:
    def cells(layer: "LayerErrors") -> dict[str, str]:
        parts = ("weights", "inputs", "accumulation", "analog", "total", "output")
        levels = {part: getattr(layer, f"{part}_db") for part in parts}
        decibels = {f"{part}\ndB": "-" if x is None else f"{x:.1f}" for part, x in levels.items()}
        return {"layer": layer.name, "rank": str(layer.rank), **decibels, "main\ncause": layer.cause or "-"}

    note = "Signal over each layer's own error, on the first samples; lower is worse. Ranked by the model's output."
    return _table([cells(layer) for layer in sorted(errors, key=lambda x: x.rank)], note)


def _energy_text(amount: float | None, unit: str | None) -> str:
    if amount is None or unit is None:
        return "-" if amount is None else f"{amount:.4g}"
    size, prefix = next((one for one in _PREFIXES if amount >= one[0]), _PREFIXES[-1])
    return f"{amount / size:.4g} {prefix}{unit}"


def costs_view(costs: "Costs") -> RenderableType:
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
