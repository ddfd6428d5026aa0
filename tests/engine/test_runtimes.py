"""The presets that follow software runtimes: against those runtimes, and kernels against the reference."""

import platform
import warnings
import zlib
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.engine.backend import backend_named
from hwsim.engine.output import AddInFloat32
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.runtimes import ScaledCodes, divided
from hwsim.errors import HwsimWarning, OperandError, SpecError
from hwsim.graph.checks import float32_notes
from hwsim.reference import runtimes as reference
from hwsim.spec.sections import Average, Division, Elementwise, QuantizeMethod, Sum
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.vectors import Workload
from tests.engine.test_output_stage import assert_same, grids, integers, shapes
from tests.support import runtimes
from tests.support.strategies import fixed_roundings, formats, full_range, generators

# The CRC-32 of the codes that torch 2.13 and ONNX Runtime 1.32 gave on x86-64, for the cases of `simulated`.
RECORDED = {
    "qnnpack": {
        "conv_per_channel": 0x1D236760,
        "linear": 0x28B62E4F,
        "quantize": 0x1CE7E108,
        "add": 0x6D70D426,
        "cat": 0xCF20289C,
        "pool": 0x6970F752,
        "windows": 0x73770BD9,
    },
    "fbgemm": {
        "conv_per_channel": 0x29FDB967,
        "linear": 0x668B15C2,
        "quantize": 0x1CE7E108,
        "add": 0xFE22B57E,
        "cat": 0xCF20289C,
        "pool": 0xA0242EE5,
        "windows": 0x46DE9CE2,
    },
    "x86": {"conv_per_channel": 0x185AA37A},
    "onnxruntime": {
        "conv_per_channel": 0x35586CC5,
        "linear": 0x2CF143B6,
        "quantize": 0xD2EBEB1D,
        "add": 0xB0890BA8,
        "cat": 0x6B07EAD5,
        "pool": 0x49C41A5D,
    },
}
CASES = [(preset, operation) for preset, operations in RECORDED.items() for operation in operations]
scales = st.sampled_from([1.0, 0.25, 0.1, 0.075]) | st.floats(2**-12, 4)


@cache
def simulated(preset, operation):
    case = runtimes.for_preset(preset, runtimes.draw(operation, np.random.default_rng(1), size=0.25))
    sim = runtimes.compiled(case, preset, has_bias_codes=preset == "onnxruntime")
    return case, sim, runtimes.as_codes(case, sim(*runtimes.float_inputs(case)))


@pytest.mark.parametrize(("preset", "operation"), CASES)
def test_a_preset_gives_its_runtimes_codes(preset, operation):
    case, _, codes = simulated(preset, operation)
    assert zlib.crc32(codes.astype(np.uint8).tobytes()) == RECORDED[preset][operation]
    if platform.machine() != "x86_64" or (preset == "x86" and not torch.cpu._is_vnni_supported()):
        return
    if preset == "onnxruntime":
        pytest.importorskip("onnxruntime")
    elif preset not in torch.backends.quantized.supported_engines:
        pytest.skip(f"torch has no {preset} engine")
    np.testing.assert_array_equal(codes, runtimes.in_runtime(preset, case))


def test_equal_scales_by_channel_are_not_taken_for_one_scale():
    case, _, per_tensor = simulated("fbgemm", "linear")
    by_channel = runtimes.Case("linear_per_channel", case.inputs, case.grids, case.constants)
    codes = runtimes.in_hwsim("fbgemm", by_channel)
    assert (codes != per_tensor).any()
    np.testing.assert_array_equal(codes, runtimes.in_torch("fbgemm", by_channel))


@pytest.mark.parametrize("key", [("qnnpack", "linear"), ("fbgemm", "linear"), ("x86", "conv_per_channel")])
def test_exports_and_saved_programs_give_the_same_codes(key, tmp_path):
    case, sim, codes = simulated(*key)
    inputs = runtimes.float_inputs(case)
    sim.save(tmp_path / "saved.hwsim")
    for again in (hwsim.load(tmp_path / "saved.hwsim"), sim.on(hwsim.accelerator(key[0], {"accumulator.bits": 30}))):
        np.testing.assert_array_equal(runtimes.as_codes(case, again(*inputs)), codes)
    [layer] = sim.trace(*inputs).layers
    write_export(tmp_path / "vectors", [Workload.from_trace(layer)], Layout("matrices"))
    read = open_export(tmp_path / "vectors").cases[0].workload()
    by_row = np.moveaxis(codes, 1, -1).reshape(1, -1, codes.shape[1])
    np.testing.assert_array_equal(read.on(read.spec).solved().tensors["outputs"].stored, by_row)


def test_a_program_keeps_the_way_in_which_its_bias_was_made():
    with pytest.raises(SpecError, match=r"changing requantize\.division"):
        simulated("qnnpack", "linear")[1].on("onnxruntime")


def test_float32_steps_are_noted():
    [note] = float32_notes(simulated("fbgemm", "add")[1].program)
    assert "elementwise.add: dequantized" in note
    assert "elementwise.add" not in float32_notes(simulated("qnnpack", "add")[1].program)[0]


def test_bias_codes_keep_the_bits_that_float32_lacks():
    case = runtimes.draw("linear", np.random.default_rng(0), size=0.01)
    case.constants["bias_codes"] += (1 << 30) + 1
    [layer] = runtimes.compiled(case, "onnxruntime", has_bias_codes=True).program.layers
    np.testing.assert_array_equal(layer.args[2].bias, case.constants["bias_codes"])


def test_a_coarse_bias_is_pointed_out_and_fake_quant_keeps_it():
    case = runtimes.draw("linear", np.random.default_rng(0), size=0.25)
    case.grids[-1] = (float(np.float32(case.grids[-1][0] * 1.2345)), 128)  # No ties, which float32 would decide.
    inputs = runtimes.float_inputs(case)
    expected = runtimes.as_codes(case, runtimes.Model(case)(*inputs))
    with pytest.warns(HwsimWarning, match=r"moves about .*readout_shift"):
        coarse = runtimes.compiled(case, "int8")
    with warnings.catch_warnings():
        warnings.simplefilter("error", HwsimWarning)
        fine = runtimes.compiled(case, "fake-quant")
    shares = [np.mean(runtimes.as_codes(case, sim(*inputs)) != expected) for sim in (coarse, fine)]
    assert shares[1] < 0.001 < shares[0] < 1.2 * coarse.program.layers[0].args[2].bias_error


ONLY_INTEGERS = {"nonlinear.method": "table", "nonlinear.allow_float": False}


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"bias.method": "float32"}, "needs bias.position: output"),
        ({"accumulator.format": "fp32", "requantize.division": "float32"}, "belong to integer datapaths"),
        ({"nonlinear.method": "ibert", "outputs.format": "fp16"}, "needs an integer outputs.format"),
        ({"nonlinear.allow_float": False}, "but nonlinear.method: float"),
        (ONLY_INTEGERS | {"accumulator.format": "fp32"}, "but a datapath with float registers"),
        (ONLY_INTEGERS | {"inputs.format": "fp8_e4m3"}, "but inputs.format"),
        (ONLY_INTEGERS | {"inputs.dynamic": True}, "but inputs.dynamic"),
        (ONLY_INTEGERS | {"requantize.method": "float32"}, "but requantize.method"),
        (ONLY_INTEGERS | {"elementwise.add": "fused"}, "but elementwise.add"),
        (ONLY_INTEGERS | {"elementwise.rescale": "quantizer"}, "but elementwise.rescale"),
        (ONLY_INTEGERS | {"elementwise.average": "float32"}, "but elementwise.average"),
        (ONLY_INTEGERS | {"layers.pool.elementwise.window_average": "fused"}, "but elementwise.window_average"),
    ],
)
def test_unfit_combinations_are_refused(overrides, reason):
    with pytest.raises(SpecError, match=reason):
        hwsim.accelerator("int8", overrides)


def test_a_scale_that_float32_cannot_work_with_is_refused():
    with pytest.raises(OperandError, match="float32 steps"):
        backend_named("vector").quantize(
            np.ones(1, np.float32), QuantParams.whole(hwsim.get_format("int8"), 1e-44), QuantizeMethod.FUSED
        )


@settings(max_examples=40)
@given(st.sampled_from([8, 26, 32, 64]), shapes, generators)
def test_offsets_are_added_with_one_rounding(bits, shape, rng):
    x = integers(rng, bits, shape)
    # Next to half of float32's last place, by less than float64 can tell once x is added.
    halves = np.spacing(np.abs(x).astype(np.float32) + 1).astype(np.float64) / 2 * rng.choice([-3, -1, 1, 3], shape)
    offsets = np.asarray(halves * (1 + rng.choice([-(2.0**-45), 0, 2.0**-45, 0.3], shape)))
    np.testing.assert_array_equal(AddInFloat32(offsets).run(x, "portable")[0], AddInFloat32(offsets).reference(x)[0])


@settings(max_examples=30)
@given(st.sampled_from(QuantizeMethod), grids(), shapes, generators)
def test_quantizers(method, grid, shape, rng):
    ties = (full_range(rng, grid.format.low, grid.format.high, shape) - (grid.zero_point + 0.5)) * grid.unit
    x = np.where(rng.random(shape) < 0.1, rng.choice([np.inf, -np.inf, 3e38, 1e-45], shape), ties).astype(np.float32)
    assert_same(lambda backend: backend.quantize(x, grid, method))


@settings(max_examples=30)
@given(
    st.sampled_from([Sum.FLOAT32_RATIOS, Sum.DEQUANTIZED, Sum.FUSED]),
    st.builds(Elementwise, multiplier_bits=st.sampled_from([8, 23, 32]), rounding=fixed_roundings),
    st.lists(st.tuples(formats(), scales), min_size=1, max_size=2),
    grids(),
    shapes,
    generators,
)
def test_sums(method, unit, operands, grid, shape, rng):
    terms = [
        ScaledCodes(
            fmt.clipped(full_range(rng, fmt.low, fmt.high, shape)),
            int(full_range(rng, fmt.low, fmt.high, ())),
            scale * grid.unit * 2.0 ** min(grid.format.bits - fmt.bits - 1, 8),
        )
        for fmt, scale in operands
    ]
    assert_same(lambda backend: backend.add(unit, method, terms, grid))


@settings(max_examples=30)
@given(st.sampled_from(list(Average)[1:]), scales, grids(), shapes, generators)
def test_averages(method, ratio, grid, shape, rng):
    sums = integers(rng, grid.format.bits + 4, shape).astype(np.int64)
    counts = np.asarray(rng.integers(1, 50, [(), shape[-1:], shape][rng.integers(3)]))
    assert_same(lambda backend: backend.average(method, sums, counts, ratio * grid.unit, grid))


@settings(max_examples=50)
@given(st.sampled_from(list(Division)[1:]), st.floats(-1e9, 1e9), scales)
def test_divisions(division, x, scale):
    assert Fraction(divided(division, np.array(x), scale).item()) == reference.divided(division, x, scale)
