"""Costs in words, for the terminal and for a page. Both read the JSON document."""

from collections.abc import Iterator, Mapping
from typing import Any

from hwsim.graph.tables import short

_Document = Mapping[str, Any]
_PREFIXES = ((1.0, ""), (1e-3, "m"), (1e-6, "µ"), (1e-9, "n"), (1e-12, "p"), (1e-15, "f"))


def with_unit(amount: float | None, unit: str | None) -> str:
    if amount is None or unit is None or amount == 0:
        return "-" if amount is None else f"{amount:.4g}"
    size, prefix = next((one for one in _PREFIXES if amount >= one[0]), _PREFIXES[-1])
    return f"{amount / size:.4g} {prefix}{unit}"


def cost_rows(costs: _Document) -> list[dict[str, str]]:
    """A row for each layer, and one for all. An empty cell is a dash."""
    has_stalls, unit = costs["total"]["stall_cycles"], (costs["energy"] or {}).get("unit")
    return [
        {
            "layer": layer["name"],
            "time": with_unit(layer["seconds"], "s"),
            "cycles": short(layer["cycles"]),
            "stalls": short(layer["stall_cycles"] if has_stalls else None),
            "vector\ncycles": short(layer["vector_cycles"] or None),
            "bound\nby": ((has_stalls or layer["vector_cycles"]) and layer["bound"]) or "-",
            "util.": "-" if layer["utilization"] is None else f"{layer['utilization']:.0%}",
            "bits\nstored": short(layer["bits_stored"]),
            "DRAM\nbits": short(layer["dram_bits"]),
            "SRAM\nbits": short(layer["sram_bits"]),
            "bit-\noperations": short(layer["bit_operations"]),
            "ADC\nconversions": short(layer["adc_conversions"] or None),
            "toggles": short(layer["toggles"] or None),
            "energy": with_unit(layer["energy"], unit),
        }
        for layer in (*costs["layers"], costs["total"])
    ]


def cost_notes(costs: _Document) -> Iterator[str]:
    total, batch, energy = costs["total"], costs["batch"], costs["energy"]
    rate = f": {batch / total['seconds']:,.1f} samples a second" if total["seconds"] else ""
    yield f"Costs are for {'one sample' if batch == 1 else f'a batch of {batch:,}'}{rate}."
    if (tokens := costs["tokens"]) and tokens["tokens_per_second"]:
        first, count = with_unit(tokens["first_token_seconds"], "s"), tokens["prompt_tokens"]
        prompt = f" of a prompt of {count:,}" if count > 1 else ""
        yield f"The first token{prompt} takes {first}; then come {tokens['tokens_per_second']:,.1f} a second."
    if check := total["check_bits"]:
        yield f"Check bits are {check:,} of the bits stored, or {check / total['bits_stored']:.1%}."
    if pe := costs["pe"]:
        area = "" if pe["area_um2"] is None else f", and {pe['area_um2']:,.1f} µm² of cells"
        yield f"The PE has {pe['gates']:,} gates and {pe['flip_flops']:,} flip-flops{area}."
    if area := costs["area"]:
        yield f"Area: {area['mm2']:.4g} mm² ({', '.join(f'{part} {x:.4g}' for part, x in area['by_part'].items())})"
    if energy and energy["by_event"]:
        parts = ", ".join(f"{event} {with_unit(x, energy['unit'])}" for event, x in energy["by_event"].items())
        yield f"Energy by event{'' if energy['unit'] else ', in the unit of the table'}: {parts}"
    if energy and energy["unpriced"]:
        yield f"Not in the table, so counted as free: {', '.join(energy['unpriced'])}"
