"""The simulator's IR drop against a nodal solve of the bit lines, by circuit, operands and load.

The load is a = rows · wire resistance · g_max · Σ|w||x|, with w and x of at most 1. Each case takes the resistance that
gives its columns that mean load. Where hwsim refuses a column's load, the entry is that of the formula, with its
factor stopped at 1.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import hwsim
from benchmarks.tables import print_table
from hwsim.arith.arrays import Array
from hwsim.errors import OperandError
from tests.support.analog_oracles import approximate_column, rms, solved_column

LOADS = (0.1, 1, 2, 3)
SAMPLES, COLUMNS = 16, 32
G_MAX = 25
FULL_SCALE = 127

Draw = Callable[[np.random.Generator, tuple[int, int]], Array]
INPUTS: dict[str, Draw] = {
    "0/1": lambda rng, shape: rng.integers(0, 2, shape),
    "0/1, far half only": lambda rng, shape: rng.integers(0, 2, shape) * (np.arange(shape[1]) >= shape[1] // 2),
    "±1": lambda rng, shape: rng.choice([-1, 1], shape),
    "8 levels": lambda rng, shape: rng.integers(0, 8, shape) / 7,
    "ReLU": lambda rng, shape: np.clip(rng.normal(0, 1 / 4, shape), 0, 1),
}
WEIGHTS: dict[str, Draw] = {
    "positive": lambda rng, shape: rng.random(shape),
    "normal": lambda rng, shape: np.clip(rng.normal(0, 1 / 3, shape), -1, 1),
    "±1": lambda rng, shape: rng.choice([-1, 1], shape),
}


def pulse_widths(x: Array, w: Array, cell_over_wire: float) -> Array:
    """All pulses start together, and the ADC integrates."""
    ends = np.unique(x)
    currents = [solved_column(1.0 * (x >= end), w, cell_over_wire) for end in ends]
    return np.tensordot(np.diff(ends, prepend=0), currents, 1)


CIRCUITS: dict[str, Callable[[Array, Array, float], Array]] = {
    "gated": solved_column,
    "gated, shared line": partial(solved_column, shared_line=True),
    "not gated": partial(solved_column, gated=False),
    "pulse widths": pulse_widths,
}


class Case(NamedTuple):
    inputs: str
    weights: str
    circuit: str = "gated"
    rows: int = 512


CASES = {
    "0/1": Case("0/1", "normal"),
    "0/1, positive weights": Case("0/1", "positive"),
    "0/1, 128 rows": Case("0/1", "normal", rows=128),
    "0/1, 32 rows": Case("0/1", "normal", rows=32),
    "±1 inputs and weights, a pair on one line": Case("±1", "±1", "gated, shared line"),
    "±1 inputs and weights": Case("±1", "±1"),
    "0/1, only in the far half": Case("0/1, far half only", "normal"),
    "8 levels, as pulse widths": Case("8 levels", "normal", "pulse widths"),
    "0/1, not gated": Case("0/1", "normal", "not gated"),
    "ReLU outputs as voltages, not gated": Case("ReLU", "normal", "not gated"),
}


def simulated(a: Array, b: Array, ohms: float) -> Array:
    settings = {
        "array.compute": "analog",
        "array.rows": len(b),
        "inputs.format": "int8_narrow",
        "weights.format": "int8_narrow",
        "adc.bits": "ideal",
        "cells.g_max": G_MAX,
        "macro.wire_resistance": ohms,
    }
    return hwsim.accelerator("int8", settings).matmul(a, b).values / FULL_SCALE**2


def errors(case: Case) -> list[str]:
    rng = np.random.default_rng(0)
    drawn = INPUTS[case.inputs](rng, (SAMPLES, case.rows)), WEIGHTS[case.weights](rng, (case.rows, COLUMNS))
    a, b = (np.rint(FULL_SCALE * operand).astype(np.int8) for operand in drawn)
    x, w = a / FULL_SCALE, b / FULL_SCALE
    ohms_for_unit_load = 1e6 / (G_MAX * case.rows * np.mean(np.abs(x) @ np.abs(w)))
    cells = [f"{ohms_for_unit_load:.3g}"]
    for load in LOADS:
        ohms = load * ohms_for_unit_load
        true = CIRCUITS[case.circuit](x, w, ohms * G_MAX / 1e6)
        try:
            error = rms(simulated(a, b, ohms) - true)
        except OperandError:
            error = rms(approximate_column(x, w, ohms * G_MAX / 1e6, largest_factor=1) - true)
        cells.append(f"{100 * error / rms(x @ w - true):.0f} / {100 * error / rms(x @ w):.1f}")
    return cells


def main() -> None:
    rows = [[title, *errors(case)] for title, case in CASES.items()]
    print_table(["Inputs and circuit", "Ω at a = 1", "a = 0.1", "a = 1", "a = 2", "a = 3"], rows)


if __name__ == "__main__":
    main()
