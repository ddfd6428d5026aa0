"""Encoding 4M float32 values, beside ml_dtypes, torchao and gfloat, in the same run and on the same threads."""

from functools import partial
from pathlib import Path

import gfloat
import ml_dtypes
import numpy as np
import torch
from gfloat.formats import format_info_ocp_e3m2
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import hwsim
from benchmarks.common import median_seconds
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads

EXAMPLE = Path(__file__).parent.parent / "examples/my6.py"


def torchao_round_trip(x: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    scales, elements = to_mx(torch.from_numpy(x), dtype, 32)
    return to_dtype(elements, scales, dtype, 32, torch.float32)


def round_trip(x: np.ndarray, name: str) -> np.ndarray:
    return hwsim.quantize(x, name).dequantize(np.float32)


def gfloat_codes(x: np.ndarray) -> np.ndarray:
    return gfloat.encode_ndarray(format_info_ocp_e3m2, gfloat.round_ndarray(format_info_ocp_e3m2, x, sat=True))


def main() -> None:
    hwsim.load_plugin(EXAMPLE)
    x = np.random.default_rng(0).normal(size=(2048, 2048)).astype(np.float32)
    encode = {name: partial(hwsim.get_format(name).encode, x) for name in ("fp8_e4m3", "fp8_e5m2", "my6")}
    races = [
        ("encode fp8_e4m3", 1, "ml_dtypes", partial(x.astype, ml_dtypes.float8_e4m3fn), encode["fp8_e4m3"]),
        ("encode fp8_e5m2", 1, "ml_dtypes", partial(x.astype, ml_dtypes.float8_e5m2), encode["fp8_e5m2"]),
        ("encode the plug-in my6", 1, "gfloat, FP6", partial(gfloat_codes, x), encode["my6"]),
    ]
    for name, dtype in (("mxfp8_e4m3", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)):
        calls = partial(torchao_round_trip, x, dtype), partial(round_trip, x, name)
        races += [(f"{name} and back to float32", threads, "torchao", *calls) for threads in (1, 2)]
    rows = []
    for job, threads, peer, *calls in races:
        use_threads(threads)
        theirs, ours = median_seconds(calls, 15)
        rates = (f"{x.size / seconds / 1e6:.0f}" for seconds in (theirs, ours))
        rows.append([job, str(threads), peer, *rates, f"{theirs / ours:.1f}"])
    print_table(["4M float32 values", "threads", "peer", "peer M/s", "hwsim M/s", "speed ratio"], rows)


if __name__ == "__main__":
    main()
