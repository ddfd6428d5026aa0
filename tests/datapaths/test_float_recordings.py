"""Float datapaths against recordings of an x86 processor and of CVFPU's Verilog."""

import numpy as np
import pytest

import hwsim
from tests.support.python_pes import vdpbf16ps
from tests.support.strategies import KERNELS

MODES = ("toward_zero", "floor", "ceil", "nearest_away")


def mismatches(chip, lines, d):
    """On x86, any NaN equals a NaN: the preset carries no payload. The reference gets every 64th line."""
    spec, step = chip.spec, 64 if chip.kernels == "reference" else 1
    a, b = (spec.inputs.number_format.decode(lines[name][::step]) for name in "ab")
    fmt, d = spec.registers.accumulator.format, d[::step]
    result = chip.matmul(a[:, None], b[..., None], fmt.decode(lines["c"][::step, None, None]))
    is_nan = np.isnan(result.values.ravel()) & np.isnan(fmt.decode(d)) & (spec.name == "x86-bf16")
    return np.count_nonzero((result.codes.ravel() != d) & ~is_nan)


def test_x86_bf16(real_data):
    lines = np.load(real_data("x86") / "vdpbf16ps.npz")

    def count(changes, kernels=KERNELS[-1]):
        return mismatches(hwsim.accelerator("x86-bf16", changes, kernels=kernels), lines, lines["d"])

    assert count({}) == count({}, "reference") == 0
    assert all(count(change) for change in ({"tree.order": None}, {"accumulator.flush_c": "never"}))


def test_every_bit_of_x86_with_its_rule_for_nan(real_data):
    lines = np.load(real_data("x86") / "vdpbf16ps.npz")
    found = []
    for acc, a, b in zip(*(lines[name].tolist() for name in "cab"), strict=True):
        for k in range(0, len(a), 2):
            acc = vdpbf16ps(acc, a[k : k + 2], b[k : k + 2])
        found.append(acc)
    np.testing.assert_array_equal(found, lines["d"])


@pytest.mark.parametrize(
    ("file", "operands", "result", "modes"),
    [
        ("cvfpu-fma/fp16", "fp16", "fp16", MODES),
        ("cvfpu-sdotp/e4m3-fp16", "e4m3_ieee", "fp16", MODES),
        ("cvfpu-sdotp/e5m2-fp16", "fp8_e5m2", "fp16", MODES),
        ("cvfpu-sdotp/e5m2-fp16-chain", "fp8_e5m2", "fp16", ()),
        # Into fp32, the directed modes are not one rounding of the exact sum: the adder's sticky bit has no sign.
        ("cvfpu-sdotp/fp16-fp32", "fp16", "fp32", ("nearest_away",)),
        ("cvfpu-sdotp/bf16-fp32", "bf16", "fp32", ("nearest_away",)),
    ],
)
@pytest.mark.parametrize("kernels", ["reference", KERNELS[-1]])
def test_cvfpu(real_data, file, operands, result, modes, kernels):
    lines = np.load(real_data("rtl") / f"{file}.npz")
    settings = {"inputs.format": operands, "weights.format": operands, "accumulator.format": result}
    settings["tree.size"] = 2 if "sdotp" in file else 1
    for mode, d in {"nearest_even": lines["d"], **{x: lines["d_modes"][MODES.index(x)] for x in modes}}.items():
        chip = hwsim.accelerator("fp16", settings | {"accumulator.rounding": mode}, kernels=kernels)
        assert mismatches(chip, lines, d) == 0, mode
