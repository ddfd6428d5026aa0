"""Python PEs against recordings of open RTL that no built-in datapath describes."""

import numpy as np
import pytest

import hwsim
from tests.support import python_pes


def chip_of(preset, pe, fmt, keys):
    return hwsim.accelerator(preset, {"pe.model": pe, "inputs.format": fmt, "weights.format": fmt} | keys)


@pytest.mark.parametrize(
    ("file", "pe", "fmt", "accumulator"),
    [
        ("tiny-tpu/q8_8.npz", python_pes.tiny_tpu, hwsim.IntegerFormat(16, True, False, 8), (16, 8)),
        ("evoapprox/mul16s_HDG.npz", python_pes.mul16s_hdg, hwsim.get_format("int16"), (48, 0)),
    ],
    ids=["tiny-tpu", "EvoApprox"],
)
def test_fixed_point_units(real_data, file, pe, fmt, accumulator):
    (bits, point), recorded = accumulator, np.load(real_data("rtl") / file)
    chip = chip_of("int8", pe, fmt.name, {"accumulator.bits": bits, "accumulator.fraction_bits": point})
    a, b = (fmt.decode(recorded[name]) for name in "ab")
    c = np.ldexp(python_pes.signed(recorded["c"].astype(np.int64), bits), -point)
    result = chip.matmul(a[:, None], b[..., None], c[:, None, None])
    np.testing.assert_array_equal(result.codes.ravel(), recorded["d"])
    assert result.inexact > len(c) / 4


def test_nvdla_in_fp16(real_data):
    recorded = np.load(real_data("rtl") / "nvdla/fp16.npz")
    chip = chip_of("fp16", python_pes.NvdlaFp16, "fp16", {"tree.size": 64, "accumulator.format": "fp32"})
    result = chip.matmul(*(hwsim.QTensor(recorded[name], "fp16") for name in "ab"))
    np.testing.assert_array_equal(result.codes, recorded["d"])
    assert len(np.unique(result.codes[np.isnan(result.values)])) > 1
