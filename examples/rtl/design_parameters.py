"""Which specs the design implements, and the Verilog parameters for one."""

import re
from pathlib import Path
from typing import Any

DESIGN = Path(__file__).resolve().parent / "design"

# Keys that are not here choose the operands, or belong to a stage that one of these rules out.
IMPLEMENTED = {
    "array.dataflow": ["ws"],
    "array.timing": ["systolic", "overlapped"],
    "inputs.granularity": ["tensor", "token"],
    "weights.granularity": ["tensor", "channel"],
    "zero_points": ["fold", "unsupported"],
    "product.multiplier": [None],
    "product.drop_bits": [0],
    "product.bits": [None],
    "product.format": [None],
    "tree.size": [1],
    "tree.format": [None],
    "fused.alignment_bits": [None],
    "partial.bits": [None],
    "partial.format": [None],
    "accumulator.format": [None],
    "accumulator.fraction_bits": [None, 0],
    "accumulator.overflow": ["saturate", "wrap"],
    "bias.position": ["first"],
    "bias.bits": [64],
    "requantize.readout_shift": [0],
    "requantize.readout_bits": [64],
    "requantize.method": ["multiplier"],
    "requantize.multiplier_bits": [32],
    "requantize.double_rounding": [False],
    "requantize.rounding": ["nearest_even", "nearest_away", "nearest_up", "toward_zero", "floor", "ceil", "odd"],
}

Integer = tuple[int, bool]  # bits, signed


class Unsupported(Exception):
    """The design or its bench cannot run this."""


def integer_format(name: str) -> Integer:
    found = re.fullmatch(r"(u?)int(\d+)", name)
    if not found:
        raise Unsupported(f"the design takes intN and uintN, not {name}")
    return int(found[2]), not found[1]


def design_parameters(
    spec: dict[str, Any], inputs: Integer, weights: Integer, outputs: Integer, rows: int
) -> dict[str, int | str]:
    """For products of up to `rows` rows. `spec` is nested, as in a manifest."""
    for key, choices in IMPLEMENTED.items():
        section, _, name = key.partition(".")
        value = spec[section].get(name) if name else spec[section]
        if value not in choices:
            known = " or ".join("none" if choice is None else str(choice) for choice in choices)
            raise Unsupported(f"{key} is {value}, but the design implements only {known}")
    return {
        "ROWS": spec["array"]["rows"],
        "COLS": spec["array"]["cols"],
        "INPUT_BITS": inputs[0],
        "INPUT_SIGNED": int(inputs[1]),
        "WEIGHT_BITS": weights[0],
        "WEIGHT_SIGNED": int(weights[1]),
        "ACC_BITS": spec["accumulator"]["bits"],
        "SATURATE": int(spec["accumulator"]["overflow"] == "saturate"),
        "OUTPUT_BITS": outputs[0],
        "ROUNDING": f'"{spec["requantize"]["rounding"]}"',
        "ROW_BITS": max(1, (rows - 1).bit_length()),
        "OVERLAPPED": int(spec["array"]["timing"] == "overlapped"),
        "BURST": spec["array"].get("burst", 1),
    }
