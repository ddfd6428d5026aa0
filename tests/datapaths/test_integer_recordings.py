"""Presets and specs against recordings of open integer RTL: NVDLA, Gemmini, tiny-tpu and EvoApproxLib."""

import numpy as np
import pytest

import hwsim

INT16 = {"inputs.format": "int16", "weights.format": "int16", "accumulator.bits": 48}


@pytest.fixture
def recording(real_data):
    return lambda name: dict(np.load(real_data("rtl") / f"{name}.npz"))


def signed(patterns, bits):
    return (np.asarray(patterns).astype(np.int64) << 64 - bits) >> 64 - bits


def assert_recorded(found, patterns, bits):
    np.testing.assert_array_equal(found, signed(patterns, bits))


def holding(chip, sums):
    """A result whose accumulators hold this matrix."""
    return chip.matmul(np.zeros((len(sums), 1)), np.zeros((1, sums.shape[1])), sums)


@pytest.mark.parametrize(("bits", "settings", "mac_bits"), [(8, {}, 22), (16, INT16, 38)])
def test_nvdla_sums_and_readout(recording, bits, settings, mac_bits):
    rtl, chip = recording(f"nvdla/int{bits}"), hwsim.accelerator("nvdla", settings)
    a, b, width = signed(rtl["a"], bits), signed(rtl["b"], bits), chip.spec.accumulator.bits
    result = chip.matmul(a, b, signed(rtl["c"], width))
    assert_recorded(result.values, rtl["d"], width)
    assert result.overflows["accumulator"]
    for block, channels in enumerate(np.arange(len(b)).reshape(-1, 64)):
        assert_recorded(chip.matmul(a[:, channels], b[channels]).values, rtl["mac"][..., block], mac_bits)
    for n, shift in enumerate(rtl["truncate"].tolist()):
        reader = hwsim.accelerator(chip, {"requantize.readout_shift": shift})
        assert_recorded(reader.requantize(result, 2.0**-shift, format="int32").values[:, n], rtl["readout"][:, n], 32)


def test_nvdla_converter(recording):
    rtl, chip = recording("nvdla/sdp-converter"), hwsim.accelerator("nvdla")
    scales = np.ldexp(signed(rtl["scale"], 16), -rtl["shift"].astype(int))
    for c, offset, scale, bits, d in zip(
        rtl["c"], rtl["offset"], scales, rtl["out_bits"].tolist(), rtl["d"], strict=True
    ):
        result = holding(chip, signed(c, 32)[None])
        out = chip.requantize(result, scale, format=f"int{bits}", offset=signed(offset, 32))
        assert_recorded(out.values[0], d, bits)


@pytest.mark.parametrize(("dataflow", "terms", "bench_cycles"), [("ws", 16, 0), ("os", 96, 16)])
def test_gemmini_sums_and_cycles(recording, dataflow, terms, bench_cycles):
    """Under os, the bench first spends 16 cycles on clearing the PEs."""
    rtl, chip = recording(f"gemmini/{dataflow}"), hwsim.accelerator(f"gemmini-{dataflow}")
    a, b = signed(rtl["a"], 8), signed(rtl["b"], 8)
    result = chip.matmul(a, b, signed(rtl["c"], 32))
    assert_recorded(result.values, rtl["d"], 32)
    assert result.cycles + bench_cycles == rtl["cycles"]
    partials = rtl["partial"].reshape(-1, *result.shape)
    for k, partial in zip(np.arange(len(b)).reshape(-1, terms), partials, strict=True):
        assert_recorded(chip.matmul(a[:, k], b[k]).values, partial, 20)


def test_gemmini_shift_in_the_pe(recording):
    rtl = recording("gemmini/os")
    shift = int(rtl["shift"])
    chip = hwsim.accelerator("gemmini-os", {"accumulator.fraction_bits": -shift})
    result = chip.matmul(signed(rtl["a"], 8), signed(rtl["b"], 8), signed(rtl["c"], 32) << shift)
    assert_recorded(result.registers, rtl["d_shifted"], 32)


@pytest.mark.parametrize("relu", [False, True])
def test_gemmini_scale(recording, relu):
    rtl, chip = recording("gemmini/scale"), hwsim.accelerator("gemmini-ws")
    rows = rtl["relu"] == relu
    scales = rtl["scale"][rows].view(np.float32)[:, None]
    assert (scales < 0).any()
    assert_recorded(
        chip.requantize(holding(chip, signed(rtl["c"][rows], 32)), scales, relu=relu).values, rtl["d"][rows], 8
    )


def test_tiny_tpu(recording):
    rtl, fmt = recording("tiny-tpu/q8_8"), hwsim.IntegerFormat(16, True, False, 8)
    settings = {"inputs.format": fmt.name, "weights.format": fmt.name, "accumulator.bits": 16}
    chip = hwsim.accelerator("int8", settings | {"product": {"drop_bits": 8, "rounding": "nearest_up", "bits": 16}})
    a, b, c = (fmt.decode(rtl[name]) for name in "abc")
    assert_recorded(chip.matmul(a[:, None], b[..., None], c[:, None, None]).registers.ravel(), rtl["d"], 16)


@pytest.mark.parametrize("name", ["mul8s_1L2H", "mul8s_1KR3"])
def test_evoapprox_tables(recording, name, tmp_path):
    """The 16-bit multiplier is too wide for a table, so it is among the Python PEs."""
    rtl, values = recording(f"evoapprox/{name}"), signed(np.arange(256), 8)
    np.save(tmp_path / "table.npy", rtl.get("table", np.outer(values & -64, values)))
    chip = hwsim.accelerator("int8", {"product.multiplier": str(tmp_path / "table.npy")})
    a, b = signed(rtl["a"], 8), signed(rtl["b"], 8)
    assert_recorded(chip.matmul(a[:, None], b[..., None]).values.ravel(), rtl["d"], 32)
    assert_recorded(chip.matmul(a[..., None, None], b[..., None, None]).values[..., 0, 0], rtl["products"], 16)
