"""The tensor-core recordings, as operands, settings and the bits that the chips gave."""

import json
from typing import NamedTuple

import numpy as np

import hwsim
from hwsim.spec import load_spec

TYPES = {"E4M3": "fp8_e4m3", "E5M2": "fp8_e5m2"}
PROMOTED = {"partial.format": "fp32", "partial.terms": 128}


class Recording(NamedTuple):
    name: str
    preset: str
    settings: dict
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray | None
    d: np.ndarray
    """float32 bit patterns."""
    scale: np.float32 | None = None

    def mismatches(self, changes=None, kernels="vector"):
        chip = hwsim.Accelerator(load_spec(self.preset).updated(self.settings | (changes or {})), kernels)
        result = chip.matmul(self.a, self.b, self.c)
        floats = result.values.astype(np.float32) * (1 if self.scale is None else self.scale)
        is_plain = self.scale is None and result.codes.dtype == np.uint32
        return int(np.count_nonzero((result.codes if is_plain else floats.view(np.uint32)) != self.d))


def _floats(path, base):
    words = [[int(word, base) for word in line.split()] for line in path.read_text().splitlines()]
    return np.array(words, np.uint32).view(np.float32)


def read_all(folder):
    for path in sorted(folder.glob("*/*/d_*.txt")):
        chip, kind, result = path.parts[-3], path.parts[-2], path.stem[-4:]
        a, b = (_floats(next(path.parent.glob(f"{name}_*")), 16) for name in "ab")
        c = next((_floats(found, 2)[..., None] for found in path.parent.glob("c_*")), None)
        fmt, preset = TYPES.get(kind, kind), f"{chip.lower()}-{'fp8' if kind in TYPES else kind}"
        settings = {"inputs.format": fmt, "weights.format": fmt, "accumulator.format": result}
        c = c.astype(np.float16) if result == "fp16" else c
        d = _floats(path, 2).view(np.uint32)[..., None]
        yield Recording(f"{chip} {kind} {result}", preset, settings, a[:, None], b[..., None], c, d)

    for entry in json.loads((folder / "RTX4060/manifest.json").read_text()):
        arrays = np.load(folder / entry["file"])
        settings = {"inputs.format": entry["fmt_a"], "weights.format": entry["fmt_b"]}
        a, b = (hwsim.get_format(entry[f"fmt_{name}"]).decode(arrays[name]) for name in "ab")
        if entry["kind"] == "gemm":
            settings |= {} if entry["fast_accum"] else PROMOTED
            yield Recording(entry["file"], "ada-fp8", settings, a, b.T, None, arrays["d"], arrays["scales"].prod())
            continue
        c, d = arrays["c"].view(np.float32), arrays["d"]
        if entry["layout"] == "vector":
            a, b, c, d = a[:, None], b[:, None], c[:, None, None], d[:, None, None]
        yield Recording(entry["file"], "ada-fp8", settings, a, b.swapaxes(1, 2), c, d)


def identify_flags(results):
    """For `hwsim identify`: a set's raw files, and a start that has nothing but its formats."""
    kind, files = results.parent.name, results.parent.glob("[abc]_*")
    formats = {f"{side}.format": TYPES.get(kind, kind) for side in ("inputs", "weights")}
    settings = (f"--set={key}={name}" for key, name in (formats | {"accumulator.format": results.stem[-4:]}).items())
    return [*(f"--{file.name[0]}={file}" for file in files), f"--measured={results}", "--hw=fp16", *settings]


class RecordedChip(NamedTuple):
    """A recording for `hwsim identify`, with nothing but its formats."""

    path: str
    operands: str
    result: str | None = None
    changes: dict | None = None
    """What identify must find, where the recording leaves only one way to spell it."""

    def flags(self, data):
        if self.path.endswith(".txt"):
            return identify_flags(data / self.path)
        start = ["--hw=fp16", f"--set=accumulator.format={self.result}"] if self.result else []
        return [str(data / self.path), *start, *(f"--set={x}.format={self.operands}" for x in ("inputs", "weights"))]


_WRAPS = {"accumulator.overflow": "wrap"}
_ROUNDED_PRODUCTS = {"product.drop_bits": 8, "product.rounding": "nearest_up", "product.bits": 16}
RECORDED_CHIPS = {
    "NVDLA int8": RecordedChip("rtl/nvdla/int8.npz", "int8", None, {"tree.size": 64, "accumulator.bits": 34}),
    "NVDLA int16": RecordedChip("rtl/nvdla/int16.npz", "int16", None, {"tree.size": 64, "accumulator.bits": 48}),
    "NVDLA fp16": RecordedChip("rtl/nvdla/fp16.npz", "fp16", "fp32"),
    "Gemmini, weight-stationary": RecordedChip("rtl/gemmini/ws.npz", "int8", None, _WRAPS),
    "Gemmini, output-stationary": RecordedChip("rtl/gemmini/os.npz", "int8"),
    "tiny-tpu": RecordedChip("rtl/tiny-tpu/q8_8.npz", "fixed16_8", None, _ROUNDED_PRODUCTS | {"accumulator.bits": 16}),
    "CVFPU FMA": RecordedChip("rtl/cvfpu-fma/fp16.npz", "fp16", "fp16", {}),
    **{
        f"CVFPU dot product, {name}": RecordedChip(f"rtl/cvfpu-sdotp/{name}.npz", fmt, result, {"tree.size": 2})
        for name, fmt, result in [
            ("e5m2-fp16", "fp8_e5m2", "fp16"),
            ("e5m2-fp16-chain", "fp8_e5m2", "fp16"),
            ("e4m3-fp16", "e4m3_ieee", "fp16"),
            ("fp16-fp32", "fp16", "fp32"),
            ("bf16-fp32", "bf16", "fp32"),
        ]
    },
    "B200 FP8 to fp32": RecordedChip("tensor-cores/B200/E4M3/d_B200_fp32.txt", "fp8_e4m3", "fp32"),
    "B200 FP8 to fp16": RecordedChip("tensor-cores/B200/E4M3/d_B200_fp16.txt", "fp8_e4m3", "fp16"),
    "x86 VDPBF16PS": RecordedChip(
        "x86/vdpbf16ps.npz", "bf16", "fp32", {"tree.order": "1 0", "accumulator.flush_subnormals": True}
    ),
    "EvoApprox mul8s_1L2H": RecordedChip("rtl/evoapprox/mul8s_1L2H.npz", "int8"),
    "EvoApprox mul8s_1KR3": RecordedChip("rtl/evoapprox/mul8s_1KR3.npz", "int8"),
}
