"""What the Gemmini and NVDLA presets need: overlapped timing, shared shifts, and a bias or an offset from the user."""

import json

import numpy as np
import pytest
import torch

import hwsim
from hwsim.datapaths.timing import Sizes
from hwsim.verify.exports import write_export
from hwsim.verify.vectors import Workload, directed
from tests.support import SAMPLES

ZEROS = np.zeros((1, 1)), np.zeros((1, 3))


@pytest.mark.parametrize(
    ("preset", "settings", "sizes", "cycles"),
    [
        ("gemmini-ws", {}, (16, 64, 64), 304),
        ("gemmini-ws", {}, (17, 20, 1), 2 * 32 + 48),
        ("gemmini-os", {}, (17, 20, 1), 2 * 32 + 48),
        ("gemmini-ws", {"array.burst": 1}, (17, 20, 1), 2 * 17 + 48),
        ("gemmini-ws", {"array.burst": 1}, (3, 20, 1), 2 * 16 + 48),
        ("gemmini-ws", {"array.dataflow": "is", "array.cols": 4}, (5, 20, 33), 4 * 48 + 36),
        ("gemmini-ws", {}, (0, 20, 1), 0),
    ],
)
def test_overlapped_cycles(preset, settings, sizes, cycles):
    (m, k, n), chip = sizes, hwsim.accelerator(preset, settings)
    assert chip.matmul(np.zeros((m, k)), np.zeros((k, n))).cycles == cycles
    if m:
        assert chip.datapath.tiling(Sizes(1, m, k, n)).cycles_at(np.full((1, m, n), k)) == cycles


def test_overlapped_tiles_skip_zeros_but_wait_for_their_weights():
    array = {"rows": 2, "cols": 2, "timing": "overlapped"}
    chip = hwsim.accelerator("int8", {"array": array, "sparsity.skip": "inputs"})
    a = np.tri(5, 6)  # Five rows fill a first tile along k, three a second, and one a third.
    assert chip.matmul(a, np.ones((6, 2))).cycles == 5 + 3 + 2 + 6


def test_gemmini_os_empties_its_pes_every_1024_terms():
    a = np.full(2048, 20)
    result = hwsim.accelerator("gemmini-os").matmul(a, a)
    assert (result.values, result.overflows) == (2048 * 400, 0)
    assert hwsim.accelerator("gemmini-os", {"partial.bits": None}).spec.partial_terms is None


@pytest.mark.parametrize("kernels", ["vector", "reference"])
def test_nvdla_worked_examples(kernels):
    chip = hwsim.accelerator("nvdla", kernels=kernels)
    reader = hwsim.accelerator(chip, {"requantize.readout_shift": 18})
    assert reader.requantize(chip.matmul(*ZEROS, [-131069, -131068, 131071]), 2.0**-18).values.tolist() == [[-1, 0, 0]]

    result, scales = chip.matmul(*ZEROS, 1 << 16), np.array([1, -1.3 * 2.0**-14, 0])
    assert chip.requantize(result, scales).values.tolist() == [[127, -4, 0]]  # The shift is 14, so 1.3 becomes 1.
    assert chip.requantize(result, scales[1]).values.tolist() == [[-5] * 3]
    assert chip.requantize(result, [-1, 2.0**-15, 0]).values.tolist() == [[-128, 2, 0]]  # −32768 and 1, at shift 15.

    result = chip.matmul(*ZEROS, [-70_000, 5, 5], bias=[70_004, -8, 0])
    assert chip.requantize(result, 2).values.tolist() == [[8, -6, 10]]
    assert chip.requantize(result, -2, relu=True, offset=1).values.tolist() == [[-6, 2, -8]]


def test_zero_and_negative_scales_keep_the_real_numbers():
    chip = hwsim.accelerator("int8")
    out = chip.requantize(chip.matmul(*ZEROS, 8), [0.5, -0.25, 0], zero_point=3)
    assert (out.values.tolist(), out.dequantize().tolist()) == ([[7, 1, 3]], [[8, 8, 0]])


@pytest.mark.parametrize(("position", "sum_"), [("first", 27), ("last", 100), ("output", 0)])
def test_a_bias_joins_where_the_spec_says(position, sum_):
    chip = hwsim.accelerator("int8", {"accumulator.bits": 8, "bias.position": position})
    result = chip.conv2d(np.full((1, 1, 1, 2), 10), [[[[10, -10]]]] * 2, bias=[100, 0])
    assert result.values.ravel().tolist() == [sum_, 0]
    assert chip.requantize(result, 1).values.ravel().tolist() == [sum_ or 100, 0]


@pytest.mark.parametrize(
    ("preset", "given", "stage", "message"),
    [
        ("nvdla", {"bias": [70_001, 0, 0]}, {}, "must be multiples of 4"),
        ("nvdla", {"bias": 1 << 31}, {}, "not a value of the 32-bit bias register"),
        ("fp16", {"bias": 1}, {}, "give the bias as c"),
        ("nvdla", {}, {"scale": [1, 2, 3], "offset": 1}, "one offset and one scale"),
        ("nvdla", {}, {"scale": 40_000}, "never shifts left"),
    ],
)
def test_what_the_output_stage_cannot_take_is_refused(preset, given, stage, message):
    chip = hwsim.accelerator(preset)
    with pytest.raises(hwsim.HwsimError, match=message):
        chip.requantize(chip.matmul(*ZEROS, **given), **{"scale": 1} | stage)


@pytest.fixture(scope="module")
def nvdla_layer():
    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(4, 4, 3, groups=2), torch.randn(2, 4, 4, 4)
    conv.weight.data *= torch.logspace(-3, 0, 4).reshape(4, 1, 1, 1)
    chip = hwsim.accelerator("nvdla", {"inputs.calibration": "minmax", "outputs.calibration": "minmax"})
    return hwsim.compile(torch.nn.Sequential(conv), chip, [x]).trace(x)["0"]


def test_nvdla_exports_only_what_its_registers_take(nvdla_layer, tmp_path):
    layer = Workload.from_trace(nvdla_layer)
    assert len(np.unique(layer.tensors["shifts"].stored)) == 1
    assert layer.tensors["bias_shifts"].stored.item() > 0
    np.testing.assert_array_equal(layer.preloads()[1].ravel(), nvdla_layer.bias)
    export = write_export(tmp_path, [layer, layer.part(cols=slice(1))])
    for tensors in (case.tensors for case in (*(case.workload() for case in export.cases), *directed(layer.spec))):
        x, bias, left, multiplier, right, y = (
            tensors[name].stored.astype(np.int64)
            for name in ("accumulators", "bias", "bias_shifts", "multipliers", "shifts", "outputs")
        )
        assert tensors["bias"].word.bits == tensors["multipliers"].word.bits == 16
        for shifts in (left, right):
            assert (shifts == shifts[:, :1, :1]).all()
            assert 0 <= shifts.min() <= shifts.max() < 64
        product = (x.clip(-(2**31), 2**31 - 1) + (bias << left)) * multiplier
        rounded = np.sign(product) * ((np.abs(product) + (1 << right >> 1)) >> right)
        np.testing.assert_array_equal(y, rounded.clip(-128, 127))


@pytest.mark.parametrize("preset", ["gemmini-ws", "gemmini-os", "nvdla"])
def test_a_stored_program_keeps_its_bits_and_cycles_when_its_preset_is_corrected(preset):
    """The samples were saved, and their results recorded, by the release before the corrections."""

    def outcome(sim):
        x = np.cos(np.arange(8 * 1100, dtype=np.float32) // 550).reshape(8, 1100).round(2)
        return {"outputs": np.asarray(sim(x)).tolist(), "cycles": sim.report().layers[0].cycles}

    sim, recorded = hwsim.load(SAMPLES / f"{preset}-v1.hwsim"), json.loads((SAMPLES / "presets-v1.json").read_text())
    corrected = hwsim.accelerator(preset, {"outputs.format": "int16"})
    assert outcome(sim) == recorded[preset] != outcome(sim.on(corrected))
