"""The kernel for datapaths on real numbers, against the reference in fractions and against APyTypes."""

import apytypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.datapaths.floating.slow import FloatReference
from hwsim.verify.trial import same
from tests.support.float_strategies import one_of, real_datapaths, real_operand, real_start
from tests.support.strategies import KERNELS, generators

pytestmark = pytest.mark.filterwarnings("ignore::hwsim.HwsimWarning")


def outcome(call):
    try:
        result = call()
    except hwsim.HwsimError as error:
        return str(error)
    counts = result.overflows.by_stage, result.underflows, result.nans, result.observed_bits
    return result.codes.tolist(), counts, result.overflow_map().tolist()


def assert_kernels_equal_the_reference(spec, call):
    expected = outcome(lambda: call(hwsim.accelerator(spec, kernels="reference")))
    for kernels in {KERNELS[0], KERNELS[-1]}:
        assert outcome(lambda: call(hwsim.accelerator(spec, kernels=kernels))) == expected  # noqa: B023


@settings(max_examples=500)
@given(real_datapaths(), generators)
def test_matmul(spec, rng):
    m, k, n = rng.integers(1, 6), rng.choice([0, 1, 2, 5, 19, 40, 70]), rng.choice([1, 3, 3, 17])
    specials, batch = rng.random() < 0.25 and not spec.product.multiplier, (2,) * (rng.random() < 0.2)
    a = real_operand(rng, spec.inputs.number_format, (*batch, m, k), -1, specials)
    b = real_operand(rng, spec.weights.number_format, (*batch[: rng.integers(2)], k, n), -2, specials)
    c = real_start(rng, spec, (m, n))
    assert_kernels_equal_the_reference(spec, lambda chip: chip.matmul(a, b, c, first_sample=3))


@settings(max_examples=150)
@given(real_datapaths(), generators)
def test_convolution(spec, rng):
    groups, channels = [(1, rng.choice([1, 6, 18])), (3, 1), (2, 4)][rng.choice([0, 0, 1, 2])]
    specials, outputs = rng.random() < 0.2 and not spec.product.multiplier, groups * rng.integers(1, 3)
    a = real_operand(rng, spec.inputs.number_format, (rng.integers(1, 3), groups * channels, 3, 3), 1, specials)
    b = real_operand(rng, spec.weights.number_format, (outputs, channels, *rng.integers(1, 3, 2)), 1, specials)
    c, geometry = real_start(rng, spec, (outputs,)), (rng.integers(1, 3, 2), rng.integers(0, 2, 2), rng.integers(1, 3))
    assert_kernels_equal_the_reference(spec, lambda chip: chip.conv2d(a, b, c, *geometry, groups))


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("fp16", {}),
        ("fp16", {"accumulator.rounding": "stochastic", "product.format": "fp16"}),
        ("fp16", {"inputs.format": "posit8_2", "weights.format": "posit8_2", "accumulator.format": "quire"}),
        ("fp16", {"weights.format": "log8_3", "accumulator.bits": 40}),
        ("fp16", {"weights.format": "int4", "weights.granularity": 32, "accumulator.format": "fp32"}),
        ("mxfp8", {"inputs.format": "nvfp4", "weights.format": "mxfp8_e5m2"}),
        ("h100-fp8", {"partial.format": "fp32", "partial.terms": 128}),
        ("a100-bf16", {}),
        ("cdna3-fp8", {}),
        ("b200-nvfp4", {}),
    ],
)
def test_ordinary_numbers_need_no_reference_and_no_thread_count(preset, overrides, monkeypatch, use_threads):
    """Lost outputs go to the reference, so without this a kernel that lost them all would pass the tests above."""
    chip, rng = hwsim.accelerator(preset, overrides), np.random.default_rng(0)
    a = hwsim.quantize(rng.normal(size=(150, 200)), chip.spec.inputs.format)
    b = hwsim.quantize(
        rng.normal(size=(200, 70)), chip.spec.weights.format, 0, granularity=chip.spec.weights.block_size
    )
    corner = hwsim.QTensor(a.codes[:1], a.format, a.scale[:1] if a.block else a.scale, 0, a.block, a.tensor_scale)
    expected = chip.using("reference").matmul(corner, b).codes
    monkeypatch.delattr(FloatReference, "completed")
    use_threads(1)
    alone = chip.matmul(a, b)
    use_threads(3)
    assert (chip.matmul(a, b).codes == alone.codes).all()
    assert (alone.codes[:1] == expected).all()
    exact = a.dequantize() @ b.dequantize()
    assert np.abs(alone.dequantize() - exact).max() < 0.01 * np.abs(exact).max()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_sums_in_float32_lanes(size):
    """Operands that are proven to stay in range take the processor's own float32 additions."""
    rng, spec = np.random.default_rng(size), hwsim.accelerator("cdna2-bf16" if size > 1 else "x86-bf16").spec
    spec = spec.updated({"tree.size": size, "inputs.flush_to_positive": False, "accumulator.flush_c": "signed"})
    a, b = (hwsim.quantize(rng.normal(size=x) * 2.0 ** rng.integers(-6, 6, x), "bf16") for x in ((3, 23), (23, 3)))
    assert_kernels_equal_the_reference(spec, lambda chip: chip.matmul(a, b, np.float32([0.1, -0.0, 7])))
    assert_kernels_equal_the_reference(spec, lambda chip: chip.matmul([-0.0] * 5, np.abs(b.values[:5]), -0.0))


MODES = {
    "nearest_even": "TIES_EVEN",
    "nearest_away": "TIES_AWAY",
    "toward_zero": "TO_ZERO",
    "floor": "TO_NEG",
    "ceil": "TO_POS",
}


def with_apytypes_rounding(fmt, mode, is_fused=False):
    settings = {f"{key}.format": fmt for key in ("inputs", "weights", "accumulator")} | {"accumulator.rounding": mode}
    return settings | ({} if is_fused else {"product.format": fmt, "product.rounding": mode}), getattr(
        apytypes.QuantizationMode, MODES[mode]
    )


@settings(max_examples=100)
@given(st.integers(2, 23), st.sampled_from(list(MODES)), st.booleans(), generators)
def test_stepwise_accumulation_equals_apytypes_matmul(mantissa_bits, mode, is_fused, rng):
    """It rounds each product to the accumulator, so it is fused only where that changes nothing.

    It mishandles subnormal sums there, which the next test covers.
    """
    fmt = hwsim.FloatFormat(8, mantissa_bits)
    operand = hwsim.FloatFormat(8, (mantissa_bits - 1) // 2) if is_fused else hwsim.get_format("fp16")
    a, b = (
        operand.encode(rng.choice([-1, 1], shape) * 2 ** rng.uniform(-6, 6, shape)) for shape in ((5, 40), (40, 19))
    )
    settings, their_mode = with_apytypes_rounding(fmt, mode, is_fused)
    left, right = (apytypes.APyFloatArray.from_bits(x, operand.exponent_bits, operand.mantissa_bits) for x in (a, b))
    with apytypes.APyFloatAccumulatorContext(8, mantissa_bits, quantization=their_mode):
        expected = (left @ right).to_numpy()
    chip = hwsim.accelerator("fp16", settings | {"inputs.format": operand, "weights.format": operand})
    np.testing.assert_array_equal(chip.matmul(operand.decode(a), operand.decode(b)).values, expected)


@settings(max_examples=100)
@given(st.integers(3, 8), st.integers(2, 23), st.sampled_from(list(MODES)), generators)
def test_stepwise_accumulation_equals_apytypes_step_by_step(exponent_bits, mantissa_bits, mode, rng):
    fmt = hwsim.FloatFormat(exponent_bits, mantissa_bits)
    size = np.sqrt(rng.choice([fmt.least_positive * 2**mantissa_bits, 1, fmt.max_value / 4]))
    a, b = fmt.encode(rng.normal(size=(2, 20, 50)) * size)
    settings, their_mode = with_apytypes_rounding(fmt, mode)
    held = apytypes.APyFloatArray.from_float(np.zeros(50), exponent_bits, mantissa_bits)
    with apytypes.APyFloatQuantizationContext(their_mode):
        for pair in zip(a, b, strict=True):
            x, y = (apytypes.APyFloatArray.from_bits(codes, exponent_bits, mantissa_bits) for codes in pair)
            held = held + x * y
    found = hwsim.accelerator("fp16", settings).matmul(fmt.decode(a.T[:, None]), fmt.decode(b.T[..., None])).values
    assert same(found.ravel(), held.to_numpy()).all()


@settings(max_examples=150)
@given(
    one_of("fp16 log8_3 fp8_e5m2 mxfp4"), st.integers(6, 70), st.integers(-2, 6), st.sampled_from([1, 1, 4]), generators
)
def test_fixed_point_sums_near_their_limits(name, bits, integer_bits, tree_size, rng):
    settings = {"weights.format": name, "tree.size": tree_size, "accumulator.bits": bits}
    spec = hwsim.accelerator("fp16", settings | {"accumulator.fraction_bits": bits - integer_bits - 1}).spec
    a = hwsim.quantize(rng.integers(-4, 5, (2, 9)) / 4, "fp16")
    b = hwsim.quantize(rng.choice([0.25, -0.5, 1, 0.1], (9, 3)), name, 0, scale=1.0)
    assert_kernels_equal_the_reference(spec, lambda chip: chip.matmul(a, b))
