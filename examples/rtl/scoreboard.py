"""A cocotb test of the design, with hwsim as its scoreboard.

    python examples/rtl/scoreboard.py [KEY=VALUE ...]

Each KEY=VALUE changes the int8 preset, for the design and the scoreboard alike. COCOTB_RANDOM_SEED repeats a run.
"""

import json
import os
import random
import sys
import tempfile
from typing import Any

import cocotb
import numpy as np
from cocotb.clock import Clock
from cocotb.triggers import FallingEdge, ReadOnly
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner
from design_parameters import DESIGN, Unsupported, design_parameters, integer_format

import hwsim
from hwsim.spec import load_spec

JOBS, MOST_ROWS = 12, 8
SMALL_ARRAY = {"array.rows": 4, "array.cols": 6}


def pack(lanes: Any, bits: int) -> int:
    return sum((int(lane) % 2**bits) << (index * bits) for index, lane in enumerate(lanes))


def unpack(bus: Any, count: int) -> list[int]:
    """Raises on x and z."""
    word, bits = int(bus.value), len(bus) // count
    return [(word >> (index * bits)) % 2**bits for index in range(count)]


def limits(format_name: str) -> tuple[int, int]:
    bits, signed = integer_format(format_name)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def tiled(tensor: np.ndarray, lanes: int) -> np.ndarray:
    """[g][rows][columns] as a memory of [g][tile][rows] words, padded with zeros."""
    padded = np.pad(tensor, ((0, 0), (0, 0), (0, -tensor.shape[2] % lanes)))
    return padded.reshape(*tensor.shape[:2], -1, lanes).swapaxes(1, 2).reshape(-1, lanes)


class Job:
    """Random full-range operands, in sizes that need not fill the last tiles."""

    def __init__(self, spec: hwsim.Spec, rng: np.random.Generator) -> None:
        g, m, k, n = rng.integers(1, [2, MOST_ROWS, 4 * spec.array.rows, 3 * spec.array.cols], endpoint=True)
        self.a = rng.integers(*limits(spec.inputs.format), (g, m, k), endpoint=True)
        self.b = rng.integers(*limits(spec.weights.format), (g, k, n), endpoint=True)
        # Biases of every length that the accumulator holds.
        shape, bits = (g, rng.choice([1, m]), n), min(spec.accumulator.bits - 1, 62)
        self.bias = rng.integers(-(2**bits), 2**bits, shape) >> rng.integers(0, bits, shape)
        # Half of the multipliers are powers of two, since only short ones give ties.
        self.multipliers = np.where(rng.random((g, 1, n)) < 0.5, 2**30, rng.integers(2**30, 2**31, (g, 1, n)))
        self.shifts = rng.integers(30, 42, (g, 1, n))
        low, high = limits(spec.outputs.format)
        self.zero_point = int(rng.integers(low, high, endpoint=True))


async def run_job(dut: Any, job: Job, spec: hwsim.Spec) -> tuple[np.ndarray, np.ndarray, int]:
    """Plays the design's memories. Returns its accumulators and outputs as bit patterns, and its busy cycles."""
    rows, cols = spec.array.rows, spec.array.cols
    (g, m, k), n = job.a.shape, job.b.shape[2]
    k_tiles, n_tiles = -(-k // rows), -(-n // cols)
    inputs, weights = tiled(job.a, rows), tiled(np.pad(job.b, ((0, 0), (0, -k % rows), (0, 0))), cols)
    banks = [
        (dut.bias_addresses, dut.biases, tiled(job.bias, cols)),
        (dut.scale_addresses, dut.multipliers, tiled(job.multipliers, cols)),
        (dut.scale_addresses, dut.shifts, tiled(job.shifts, cols)),
    ]
    results = np.full((2, g * n_tiles * m, cols), None)

    await FallingEdge(dut.clk)
    dut.groups.value, dut.n_tiles.value, dut.k_tiles.value, dut.rows.value = g, n_tiles, k_tiles, m
    dut.bias_by_row.value, dut.zero_point.value = job.bias.shape[1] > 1, job.zero_point
    dut.low.value, dut.high.value = limits(spec.outputs.format)
    dut.start.value = 1
    cycles = 0
    while True:
        await FallingEdge(dut.clk)
        dut.start.value = 0
        for address, bus, memory in (
            (dut.input_address, dut.inputs, inputs),
            (dut.weight_address, dut.weights, weights),
        ):
            bus.value = pack(memory[int(address.value) % len(memory)], len(bus) // memory.shape[1])
        for addresses, bus, memory in banks:
            bus.value = pack(memory[unpack(addresses, cols), range(cols)], len(bus) // cols)
        await ReadOnly()
        buses = dut.result_valid, dut.result_addresses, dut.accumulators, dut.outputs
        for col, (valid, address, *words) in enumerate(zip(*(unpack(bus, cols) for bus in buses), strict=True)):
            if valid:
                results[:, address, col] = words
        if not dut.busy.value:
            break
        cycles += 1
    accumulators, outputs = results.reshape(2, g, n_tiles, m, cols).swapaxes(2, 3).reshape(2, g, m, -1)[..., :n]
    return accumulators, outputs, cycles


@cocotb.test(timeout_time=10, timeout_unit="ms")
async def random_products_match_hwsim(dut: Any) -> None:
    chip = hwsim.accelerator("int8", json.loads(os.environ["SCOREBOARD_SETTINGS"]))
    rng = np.random.default_rng(random.getrandbits(64))
    Clock(dut.clk, 10, "ns").start(start_high=False)
    dut.reset.value, dut.start.value = 1, 0
    await dut.clk.rising_edge
    dut.reset.value = 0

    for _ in range(JOBS):
        job = Job(chip.spec, rng)
        result = chip.matmul(job.a, job.b, job.bias)
        scale = job.multipliers / 2.0**job.shifts
        expected = chip.requantize(result, scale, job.zero_point, chip.spec.outputs.format)

        accumulators, outputs, cycles = await run_job(dut, job, chip.spec)
        np.testing.assert_array_equal(accumulators, result.codes, "accumulators")
        np.testing.assert_array_equal(outputs, expected.codes, "outputs")
        assert cycles == result.cycles
        cocotb.log.info(f"{job.a.shape} by {job.b.shape}: {cycles} cycles, {int(result.overflows)} overflows")


def main(arguments: list[str]) -> int:
    settings = SMALL_ARRAY | {key: value for key, _, value in (argument.partition("=") for argument in arguments)}
    try:
        spec = load_spec("int8", settings)
        formats = spec.inputs.format, spec.weights.format, spec.outputs.format
        parameters = design_parameters(spec.to_dict(), *map(integer_format, formats), MOST_ROWS)
    except (hwsim.HwsimError, Unsupported) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    runner = get_runner("icarus")
    with tempfile.TemporaryDirectory() as build:
        common = {"hdl_toplevel": "accelerator", "build_dir": build}
        runner.build(sources=sorted(DESIGN.glob("*.v")), parameters=parameters, timescale=("1ns", "1ns"), **common)
        # Left alone, cocotb spends seconds rewriting the asserts of every library that hwsim imports.
        environment = {"SCOREBOARD_SETTINGS": json.dumps(settings), "COCOTB_REWRITE_ASSERTION_FILES": "scoreboard.py"}
        report = runner.test("scoreboard", extra_env=environment, **common)
        tests, failures = get_results(report)
    return int(failures > 0 or tests == 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
