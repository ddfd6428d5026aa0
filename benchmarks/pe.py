"""Custom PEs beside Verilator, the Python interpreter and torch float32. It needs verilator and a C++ compiler."""

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import hwsim
from benchmarks.common import in_turns, median_seconds
from benchmarks.names import RESNET
from benchmarks.tables import print_table
from hwsim.arith.tile import instruction_sets
from hwsim.models.sources import load_model

SIZE, BITS = 1024, 24
MODULE = """
module mac (input signed [7:0] a, b, input signed [23:0] acc, output [23:0] out);
  wire signed [24:0] sum = acc + a * b;
  assign out = sum[24] == sum[23] ? sum[23:0] : {sum[24], {23{~sum[24]}}};
endmodule
"""
BARE_LOOP = """
#include "Vmac.h"
extern "C" void matmul(int rows, int size, const uint8_t *a, const uint8_t *b_transposed, uint32_t *sums) {
  static Vmac *pe = new Vmac;
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < size; j++) {
      pe->acc = sums[i * size + j];
      for (int k = 0; k < size; k++) {
        pe->a = a[i * size + k];
        pe->b = b_transposed[j * size + k];
        pe->eval();
        pe->acc = pe->out;
      }
      sums[i * size + j] = pe->acc;
    }
}
"""
FOLDER = tempfile.TemporaryDirectory()
A, B = np.random.default_rng(0).integers(-128, 128, (2, SIZE, SIZE), np.int8)
# Sums that start near the accumulator's ends saturate, so that a check covers that logic too.
NEAR_THE_ENDS = np.resize([2 ** (BITS - 1) - 99_999, 99_999 - 2 ** (BITS - 1), 0], SIZE)


def wrapping(acc: int, a: int, b: int) -> int:
    return (acc + ((a ^ 128) - 128) * ((b ^ 128) - 128)) & 0xFFFFFF


def lower_or(acc: int, a: int, b: int) -> int:
    product = ((a ^ 128) - 128) * ((b ^ 128) - 128)
    return ((acc >> 4) + (product >> 4) << 4 | (acc | product) & 15) & 0xFFFFFF


def saturating(acc: int, a: int, b: int) -> int:
    total = (acc ^ 0x800000) - 0x800000 + ((a ^ 128) - 128) * ((b ^ 128) - 128)
    if total > 0x7FFFFF:
        return 0x7FFFFF
    if total < -0x800000:
        return 0x800000
    return total & 0xFFFFFF


@cache
def verilog_chip() -> hwsim.Accelerator:
    (source := Path(FOLDER.name, "mac.sv")).write_text(MODULE)
    pe = {"pe.verilog": [source], "pe.top": "mac", "pe.ports": "a=a,b=b,acc=acc,out=out"}
    return hwsim.accelerator("int8", {"accumulator.bits": BITS, **pe})


def built_in_chip() -> hwsim.Accelerator:
    """The same arithmetic as the module's."""
    return hwsim.accelerator("int8", {"accumulator.bits": BITS, "zero_points": "fold"})


def verilated() -> Callable[[int, np.ndarray], np.ndarray]:
    """Builds the bare loop. It takes a number of A's rows and the starts, and gives the accumulators' codes."""
    folder, b_transposed = Path(FOLDER.name), B.T.copy()
    (folder / "mac.sv").write_text(MODULE)
    (folder / "loop.cpp").write_text(BARE_LOOP)
    command = ["verilator", "--cc", "--exe", "--build", "-j", "2", "-O3", "-Wno-WIDTH", "mac.sv", "loop.cpp"]
    command += ["-MAKEFLAGS", "OPT_FAST='-O3 -march=native' OPT_GLOBAL=-O3", "-o", "loop.so"]
    command += ["-CFLAGS", "-fPIC -fno-semantic-interposition", "-LDFLAGS", "-shared -Wl,-Bsymbolic"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    library = ctypes.CDLL(str(folder / "obj_dir" / "loop.so"))

    def run(rows: int, starts: np.ndarray) -> np.ndarray:
        sums = np.broadcast_to(starts % 2**BITS, (rows, SIZE)).astype(np.uint32, order="C")
        library.matmul(rows, SIZE, A.ctypes, b_transposed.ctypes, sums.ctypes)
        return sums

    return run


def interpreted(function: Callable[[int, int, int], int], row: list[int], columns: list[list[int]], starts: list[int]):
    sums = []
    for acc, column in zip(starts, columns, strict=True):
        for a, b in zip(row, column, strict=True):
            acc = function(acc, a, b)
        sums.append(acc)
    return sums


def on_threads(threads: int, job: Callable[[], object]) -> Callable[[], object]:
    return lambda: (hwsim.set_threads(threads), job())


def beside(chip: hwsim.Accelerator, peer: Callable[[], object], peer_macs: int, rounds: int) -> list[str]:
    """The figures of one row of a table."""
    jobs = [on_threads(threads, lambda: chip.matmul(A, B).values) for threads in (1, 2)]
    peer_seconds, seconds, seconds_2 = median_seconds([peer, *jobs], rounds)
    rate, peer_rate = SIZE**3 / seconds / 1e9, peer_macs / peer_seconds / 1e9
    return [f"{rate:.1f}", f"{peer_rate:.2g}", f"{rate / peer_rate:,.0f}", f"{seconds / seconds_2:.2f}"]


def verilog() -> None:
    loop, rows, table = verilated(), 16, []
    for isa in instruction_sets():
        chip = verilog_chip().using(isa)
        np.testing.assert_array_equal(chip.matmul(A[:rows], B, NEAR_THE_ENDS).codes, loop(rows, NEAR_THE_ENDS))
        table.append([f"`{isa}`", *beside(chip, partial(loop, rows, np.zeros(1, int)), rows * SIZE**2, 3)])
    print_table(
        ["Verilog PE, 1024³, on", "GMAC/s", "Verilator's", "Times its speed", "Gain from a second thread"], table
    )


def python() -> None:
    row, columns, table = A[0].view(np.uint8).tolist(), B.T.view(np.uint8).tolist(), []
    for function in (wrapping, lower_or, saturating):
        chip = hwsim.accelerator("int8", {"accumulator.bits": BITS, "pe.model": function})
        peer = partial(interpreted, function, row, columns)
        np.testing.assert_array_equal(
            chip.matmul(A[0], B, NEAR_THE_ENDS).codes, peer((NEAR_THE_ENDS % 2**BITS).tolist())
        )
        table.append([f"`{function.__name__}`", *beside(chip, partial(peer, [0] * SIZE), SIZE**2, 5)])
    print_table(
        ["Python PE, 1024³", "GMAC/s", "The interpreter's", "Times its speed", "Gain from a second thread"], table
    )


def narrow() -> None:
    images, filters = A.reshape(16, 64, 32, 32), B.reshape(-1)[: 16 * 64 * 9].reshape(16, 64, 3, 3)
    layers = {
        f"{SIZE} × {SIZE} by {SIZE} columns": lambda on: on.matmul(A, B),
        f"{SIZE} × {SIZE} by 16 columns": lambda on: on.matmul(A, B[:, :16]),
        "3 × 3 convolution, 64 channels to 16": lambda on: on.conv2d(images, filters, padding=1),
        "3 × 3 convolution, 16 channels to 16": lambda on: on.conv2d(images[:, :16], filters[:, :16], padding=1),
    }
    chip, macs = verilog_chip(), []
    hwsim.set_threads(1)
    for layer in layers.values():
        np.testing.assert_array_equal((result := layer(chip)).codes, layer(built_in_chip()).codes)
        macs.append(result.macs)
    rates = np.divide(macs, median_seconds([lambda job=job: job(chip).values for job in layers.values()], 7))
    table = [[name, f"{rate / 1e9:.1f}", f"{rate / rates[0]:.2f}"] for name, rate in zip(layers, rates, strict=True)]
    print_table(["Verilog PE, 1 thread", "GMAC/s", "Share of the first row's speed"], table)


def network() -> None:
    x, model = torch.randn(16, 3, 224, 224, generator=torch.Generator().manual_seed(0)), load_model(RESNET).module
    with torch.no_grad():
        sim, twin = (hwsim.compile(model, chip, [x[:2]]) for chip in (verilog_chip(), built_in_chip()))
        np.testing.assert_array_equal(sim(x[:2]).logits, twin(x[:2]).logits)
        peer, own, peer_2, own_2 = in_turns(partial(model, x), partial(sim, x), 1)
    row = [
        "ResNet-18 on the Verilog PE",
        f"{own:.1f}",
        f"{own / peer:.1f}",
        f"{own_2 / peer_2:.1f}",
        f"{own / own_2:.2f}",
    ]
    print_table(
        ["Batch of 16", "Seconds", "Times torch's time, 1 thread", "2 threads", "Gain from a second thread"], [row]
    )


PARTS = {part.__name__: part for part in (verilog, python, narrow, network)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all unless given")
    with FOLDER:
        for part in parser.parse_args().parts or PARTS:
            PARTS[part]()
