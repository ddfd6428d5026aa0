"""Float, block and table datapaths beside their peers, in the same run and on the same threads."""

from collections.abc import Callable
from functools import partial

import apytypes
import mmaemu
import numpy as np
import torch

import hwsim
from benchmarks.common import median_seconds
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads

Peer = Callable[[hwsim.QTensor, hwsim.QTensor], Callable[[], object]]


def on_torch(a: hwsim.QTensor, b: hwsim.QTensor) -> Callable[[], object]:
    return partial(torch.matmul, *(torch.from_numpy(x.dequantize(np.float32)) for x in (a, b)))


def on_mmaemu(a: hwsim.QTensor, b: hwsim.QTensor) -> Callable[[], object]:
    operands = (hwsim.to_torch(np.ascontiguousarray(codes), a.format) for codes in (a.codes, b.codes.T))
    call = partial(mmaemu.accumulate, *operands, use_fast_accum=True, splitk=1)
    assert np.array_equal(call(), hwsim.accelerator("h100-fp8").matmul(a, b).values)
    return call


def on_apytypes(a: hwsim.QTensor, b: hwsim.QTensor) -> Callable[[], object]:
    left, right = (apytypes.APyFloatArray.from_bits(x.codes, 5, 10) for x in (a, b))

    def call() -> object:
        with apytypes.APyFloatAccumulatorContext(5, 10):
            return left @ right

    return call


PEERS: dict[str, Peer] = {"torch float32": on_torch, "mmaemu": on_mmaemu, "APyTypes": on_apytypes}
POSITS = {"inputs.format": "posit8_2", "weights.format": "posit8_2", "accumulator.format": "exact"}
LOGARITHMS = {"inputs.format": "log8_3", "weights.format": "log8_3"}
RACES = [
    ("`h100-fp8`", "h100-fp8", {}, "mmaemu", 512),
    ("`fp16`", "fp16", {}, "APyTypes", 384),
    ("`fp16`, with products rounded too", "fp16", {"product.format": "fp16"}, "APyTypes", 384),
    ("`mxfp8`", "mxfp8", {}, "torch float32", 1024),
    ("`nvfp4`", "mxfp8", {"inputs.format": "nvfp4", "weights.format": "nvfp4"}, "torch float32", 1024),
    ("`posit8_2` into a quire", "fp16", POSITS, "torch float32", 1024),
    ("`log8_3` into 32 bits of fixed point", "int8", LOGARITHMS, "torch float32", 1024),
    ("`a100-bf16`", "a100-bf16", {}, "torch float32", 1024),
    ("`int8` with a table multiplier", "int8", {"product.multiplier": "mitchell"}, "torch float32", 1024),
]


def main() -> None:
    rng, rows = np.random.default_rng(0), []
    for name, preset, overrides, peer, size in RACES:
        chip = hwsim.accelerator(preset, overrides)
        a, b = (hwsim.quantize(rng.normal(size=(size, size)), chip.spec.inputs.format, axis) for axis in (1, 0))
        calls = [PEERS[peer](a, b), lambda chip=chip, a=a, b=b: chip.matmul(a, b).values]
        rows.append([name, f"{size}³", peer])
        for threads in (1, 2):
            use_threads(threads)
            apytypes.reset_thread_pool(threads)
            theirs, ours = median_seconds(calls, 7 if PEERS[peer] is on_torch else 3)
            rows[-1].append(f"{theirs / ours:.0f}" if theirs > 10 * ours else f"{theirs / ours:#.2g}")
    print_table(["Datapath", "Size", "Compared with", "Times its speed, 1 thread", "2 threads"], rows)


if __name__ == "__main__":
    main()
