"""The presets that rest on mmasim's models beside mmasim itself: their bits, and their speed on one thread."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import hwsim
from benchmarks.common import median_seconds
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads
from tests.support.vendor_models import INSTRUCTIONS, as_torch, by_hwsim, by_mmasim, differences, full_range

CASES, SIZE, LARGE_TILE, CALLS = 100_000, 768, 128, 10


def on_mmasim(instruction: Any, a: hwsim.QTensor, rows: int, cols: int) -> Callable[[], object]:
    """Several calls, on the first rows of `a` and as much of k as the instruction has."""
    fmt, depth = a.format, instruction.k
    scales = fmt.scale.encode(a.scale / a.tensor_scale)[:, : depth // fmt.block_size] if a.block else None  # type: ignore[attr-defined]
    x, x_scales = as_torch(instruction, fmt, a.codes[:, :depth], scales)
    both_scales = () if x_scales is None else (x_scales[:rows], x_scales[:cols].T)
    operands = x[:rows], x[:cols].T, torch.ones(rows, cols), *both_scales
    return lambda: [instruction(*operands) for _ in range(CALLS)]


def main() -> None:
    use_threads(1)
    rng, rows = np.random.default_rng(0), []
    for preset, instruction in INSTRUCTIONS.items():
        chip = hwsim.accelerator(preset)
        cases = full_range(rng, chip.spec, CASES, instruction.k)
        wrong = differences(chip.spec, by_hwsim(chip, cases), by_mmasim(instruction, chip.spec, cases))
        a, b = (hwsim.quantize(rng.normal(size=(SIZE, SIZE)), chip.spec.inputs.format, axis) for axis in (1, 0))
        tiles = (instruction.m, instruction.n), (LARGE_TILE, LARGE_TILE)
        calls = [lambda chip=chip, a=a, b=b: chip.matmul(a, b).values, *(on_mmasim(instruction, a, *x) for x in tiles)]
        macs = SIZE**3, *(CALLS * m * n * instruction.k for m, n in tiles)
        ours, *theirs = (count / seconds / 1e9 for count, seconds in zip(macs, median_seconds(calls, 3), strict=True))
        figures = [ours, *(x for rate in theirs for x in (rate, ours / rate))]
        rows.append(
            [f"`{preset}`", f"{wrong.sum():,} of {CASES:,}", *(f"{x:.3g}" if x < 100 else f"{x:,.0f}" for x in figures)]
        )
    print_table(
        [
            "Preset",
            "Cases that differ",
            "hwsim",
            "mmasim, by instruction",
            "Times that",
            "mmasim, by 128×128 tile",
            "Times that",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
