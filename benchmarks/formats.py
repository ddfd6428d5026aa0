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
    fp8, my6 = (partial(hwsim.get_format(name).encode, x) for name in ("fp8_e4m3", "my6"))
    # ml_dtypes and gfloat have no second thread.
    races = [
        ("encode `fp8_e4m3`", 1, "ml_dtypes", partial(x.astype, ml_dtypes.float8_e4m3fn), fp8),
        ("encode the plug-in `my6`", 1, "gfloat, on FP6", partial(gfloat_codes, x), my6),
    ]
    for name, dtype in (("mxfp8_e4m3", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)):
        calls = partial(torchao_round_trip, x, dtype), partial(round_trip, x, name)
        races += [(f"`{name}` and back to float32", threads, "torchao", *calls) for threads in (1, 2)]
    rows = []
    for job, threads, peer, *calls in races:
        use_threads(threads)
        theirs, ours = median_seconds(calls, 15)
        rows.append([job, str(threads), f"{x.size / ours / 1e6:,.0f}M", peer, f"{theirs / ours:.1f}"])
    print_table(["Job", "Threads", "Values a second", "Compared with", "Times its speed"], rows)


if __name__ == "__main__":
    main()
