"""An analog macro beside torch float32 and AIHWKit's torch tile, in the same run and on the same threads.

Both simulators program their PCM cells before the timed calls, and draw read noise in each. AIHWKit's plain torch tile
has no bit-serial mode, so it gets a layer for each slice and a call for each input bit.
"""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from aihwkit.nn import AnalogLinear
from aihwkit.simulator.configs import BoundManagementType, NoiseManagementType, TorchInferenceRPUConfig

import hwsim
from benchmarks.common import median_seconds
from benchmarks.tables import print_table
from hwsim.arith import buffers
from hwsim.arith.arrays import Array
from hwsim.cli.preparation import use_threads

M, K, N = 1024, 512, 512
BITS = 8
NOISE_IN_STEPS = 0.5


class Scheme(NamedTuple):
    name: str
    rows: int
    dac_bits: int
    cell_bits: int
    rounds: int


SCHEMES = [
    Scheme("multi-bit inputs, one pair, 512 rows", 512, BITS, BITS, 15),
    Scheme("bit-serial, four slices, 128 rows", 128, 1, 2, 5),
]


def macro(scheme: Scheme, seed: int = 0) -> hwsim.Accelerator:
    return hwsim.accelerator(
        "pcm",
        {
            "seed": seed,
            "inputs.format": "int8",
            "inputs.symmetric": True,
            "array.rows": scheme.rows,
            "macro.dac_bits": scheme.dac_bits,
            "macro.cell_bits": scheme.cell_bits,
            "adc.bits": BITS,
            "adc.range": "full",
            "reads.adc_noise": NOISE_IN_STEPS,
        },
    )


def operands(batch: int) -> tuple[hwsim.QTensor, hwsim.QTensor]:
    rng = np.random.default_rng(0)
    b, a = rng.uniform(-1, 1, (K, N)), rng.uniform(-1, 1, (batch, K))
    return hwsim.quantize(a, "int8", granularity="tensor"), hwsim.quantize(b, "int8", 0, granularity="channel")


def signed_digits(x: torch.Tensor, bits: int) -> list[tuple[int, torch.Tensor]]:
    """(place value, digit) pairs."""
    if bits == BITS:
        return [(1, x.float())]
    signs, magnitudes = x.sign(), x.abs()
    return [(1 << shift, (signs * (magnitudes >> shift & (1 << bits) - 1)).float()) for shift in range(0, BITS, bits)]


def on_aihwkit(scheme: Scheme, a: Array, b: Array) -> Callable[[], torch.Tensor]:
    """The call gives a @ b in units of a full-scale input digit."""
    config = TorchInferenceRPUConfig()
    config.mapping.max_input_size, config.mapping.weight_scaling_omega = scheme.rows, 1.0
    io = config.forward
    # Its defaults rescale each input and repeat reads that clip. hwsim does neither, and they cost time.
    io.noise_management, io.bound_management = NoiseManagementType.NONE, BoundManagementType.NONE
    io.inp_res, io.out_res, io.out_bound = -1, 2**BITS - 2, scheme.rows  # The inputs are codes already.
    io.out_noise = NOISE_IN_STEPS * 2 * io.out_bound / io.out_res
    layers = []
    for place, digit in signed_digits(torch.from_numpy(b).int(), scheme.cell_bits):
        layer = AnalogLinear(K, N, bias=False, rpu_config=config).eval()
        layer.set_weights(digit.T)
        layer.drift_analog_weights(0.0)
        layers.append((place, layer))
    full_scale = min(2**scheme.dac_bits - 1, 2 ** (BITS - 1))
    passes = [(place, x / full_scale) for place, x in signed_digits(torch.from_numpy(a).int(), scheme.dac_bits)]

    @torch.no_grad()
    def call() -> torch.Tensor:
        parts = ((by_input * by_weight, layer(x)) for by_input, x in passes for by_weight, layer in layers)
        _, total = next(parts)
        for place, part in parts:
            total.add_(part, alpha=place)
        return total

    return call


def speed() -> None:
    a, b = operands(M)
    integers = a.codes.view(np.int8), b.codes.view(np.int8)
    floats, rows = [torch.tensor(x).float() for x in integers], []
    for scheme in SCHEMES:
        macro(scheme).matmul(*operands(1))  # So that no first call includes compiling the kernels.
        peer = on_aihwkit(scheme, *integers)
        for threads in (1, 2):
            use_threads(threads)
            chip = macro(scheme, seed=threads)  # A chip whose cells are not programmed yet.
            began = time.perf_counter()
            chip.matmul(a, b)
            first = time.perf_counter() - began
            calls = [partial(torch.matmul, *floats), lambda chip=chip: chip.matmul(a, b).values, peer]
            plain, own, theirs = median_seconds(calls, scheme.rounds)
            times = f"{1e3 * first:.0f}", f"{1e3 * own:.1f}"
            rows.append([scheme.name, str(threads), *times, f"{plain / own:.2g}", f"{plain / theirs:.2g}"])
    print_table(["Macro", "Threads", "First call, ms", "Later calls, ms", "Times torch's speed", "AIHWKit's"], rows)


def peak_bytes(scheme: Scheme, batch: int) -> int:
    """Of a call on programmed cells, its result included."""
    chip, (a, b) = macro(scheme), operands(batch)
    chip.matmul(*operands(1))
    buffers.SPARE.clear()  # tracemalloc would not see memory that is used again.
    tracemalloc.start()
    chip.matmul(a, b)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def memory() -> None:
    use_threads(1)
    small, large, rows = M, 8 * M, []
    for scheme in SCHEMES:
        low, high = (peak_bytes(scheme, batch) for batch in (small, large))
        conversions = (K // scheme.rows) * (BITS // scheme.dac_bits) * (BITS // scheme.cell_bits)
        growth = (high - low) / ((large - small) * N)
        rows.append([scheme.name, str(conversions), f"{high / 1e6:.1f}", f"{growth:.1f}"])
    print_table(["Macro", "Conversions for each output", "Peak MB, batch of 8,192", "Bytes for each output"], rows)


if __name__ == "__main__":
    speed()
    memory()
