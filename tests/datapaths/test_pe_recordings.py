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
    result = hwsim.accelerator("nvdla-fp16").matmul(*(hwsim.QTensor(recorded[name], "fp16") for name in "ab"))
    np.testing.assert_array_equal(result.codes, recorded["d"])
    assert len(np.unique(result.codes[np.isnan(result.values)])) > 1


def test_nvdla_in_fp16_adds_to_any_c():
    chip = hwsim.accelerator("nvdla-fp16", kernels="reference")
    c = np.float32([[1.5, -1, -3.25, 1e30, -3.4028235e38, np.inf, np.nan, 1e-30, -(2.0**-126), 1e-40, -1e-45, 0]])
    for x in (0, 2):
        np.testing.assert_array_equal(chip.matmul([[x]], np.ones_like(c), c).values, c + np.float32(x))


def test_a_pe_that_ships_with_hwsim_can_be_saved_and_not_replaced(tmp_path):
    import torch

    x = torch.linspace(-1, 1, 12).reshape(3, 4)
    sim = hwsim.compile(torch.nn.Linear(4, 2), hwsim.accelerator("nvdla-fp16", kernels="reference"), calibration=x)
    sim.save(tmp_path / "net.hwsim")
    assert hwsim.load(tmp_path / "net.hwsim").program.spec.pe.model.is_built_in
    with pytest.raises(hwsim.HwsimError, match="ships with hwsim"):
        hwsim.register_pe(python_pes.tiny_tpu, "nvdla_fp16")
    with pytest.raises(hwsim.HwsimError, match=r"written for weights\.format: fp16"):
        hwsim.accelerator("nvdla-fp16", {"weights.format": "bf16"})
