"""The short paths that language models take, against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.datapaths.integer.kernels.paired import PairedKernel
from hwsim.datapaths.plan import NOTHING, ShortCuts
from hwsim.engine import dynamic
from hwsim.engine.output import OutputStage
from hwsim.errors import FormatError
from hwsim.formats.quantize import SLAB
from hwsim.formats.scaling import ScaleRule
from tests.support.strategies import KERNELS, formats, full_range, generators, operand, overflows, widths_near


def floats(rng, shape):
    """Of any sign and size, or halves that make ties, with axes in any order in memory."""
    x = [
        rng.normal(size=shape) * 2.0 ** rng.integers(-150, 125),
        rng.normal(size=shape) * 2.0 ** rng.integers(-150, 125, shape),
        full_range(rng, -255, 255, shape) / 2,
        full_range(rng, 0, 510, shape) / 2,
        -np.abs(rng.normal(size=shape)),
        rng.choice([0.0, -0.0], shape),
    ][rng.integers(6)]
    order = rng.permutation(len(shape))
    return np.ascontiguousarray(x.transpose(order), np.float32).transpose(np.argsort(order))


@settings(max_examples=150)
@given(
    st.builds(ScaleRule, formats(), st.booleans(), st.booleans(), headroom=st.sampled_from([1.0, 0.7, 1.3])),
    st.tuples(*[st.sampled_from([1, 2, 5, 37])] * 3),
    st.sampled_from([None, [-1], [-2], [-3], [-3, -1], [-3, -2, -1]]),
    generators,
)
def test_dynamic_scales_equal_their_definition(rule, shape, axes, rng):
    x = floats(rng, shape)
    found, expected = dynamic.quantized(x, rule, axes), dynamic.quantized_in_numpy(x, rule, axes)
    for part in ("stored", "scale", "zero_point"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part), strict=True)


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_dynamic_scales_name_a_number_that_is_not_finite(bad, axis):
    x = np.ones((3, 40), np.float32)
    x[2, 7] = bad
    with pytest.raises(FormatError, match=r"x\[2, 7\]"):
        dynamic.quantized(x, ScaleRule(hwsim.get_format("int8")), [axis])


def scaled_operand(rng, fmt, shape, k_axis):
    x = operand(rng, fmt, shape, [k_axis])
    per_vector = tuple(1 if axis - len(shape) == k_axis else n for axis, n in enumerate(shape))
    scale = np.exp(rng.normal(size=[(), per_vector, per_vector[-2:]][rng.integers(3)]))
    return hwsim.QTensor(x.codes, fmt, scale, x.zero_point)


def as_floats(result, isa):
    return OutputStage.of_layer(result.spec, result.scales, None, None).run(result.held, isa).array


def assert_same_product(found, expected, isa, other_isa):
    for part in ("registers", "scale"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part))
    for part in ("observed_bits", "proven_bits", "gemm"):
        assert getattr(found, part) == getattr(expected, part)
    assert found.overflows.by_stage == expected.overflows.by_stage
    np.testing.assert_array_equal(as_floats(found, isa), as_floats(expected, other_isa))


@settings(max_examples=80)
@given(
    st.tuples(formats(11), formats(11)),
    st.sampled_from([((), ()), ((2,), ()), ((2,), (2,))]),
    st.tuples(st.sampled_from([1, 2, 5]), st.sampled_from([1, 7, 66]), st.sampled_from([2, 17, 67])),
    st.data(),
    generators,
)
def test_direct_products_equal_the_reference(pair, batches, sizes, data, rng):
    (m, k, n), bits = sizes, pair[0].bits + pair[1].bits
    overrides = {
        "inputs.format": pair[0].name,
        "weights.format": pair[1].name,
        "accumulator.bits": data.draw(widths_near(bits)),
        "accumulator.overflow": data.draw(overflows),
        "bias.bits": data.draw(st.just(32) | widths_near(bits + 4)),
        "zero_points": data.draw(st.sampled_from(["fold", "fold", "subtract"])),
        "requantize.readout_shift": data.draw(st.sampled_from([0, 2, -3])),
    }
    chip = hwsim.accelerator("int8", overrides)
    a, b = scaled_operand(rng, pair[0], (*batches[0], m, k), -1), scaled_operand(rng, pair[1], (*batches[1], k, n), -2)
    bias = full_range(rng, -(1 << bits), 1 << bits, n) if rng.random() < 0.5 else NOTHING
    expected = chip.datapath.plan(b, None)(a, bias=bias)
    for isa in (chip.using(kernels).backend.isa for kernels in KERNELS):
        assert_same_product(chip.datapath.plan(b, isa)(a, bias=bias), expected, isa, None)
        scaled = chip.datapath.plan(b, isa)(a, bias=bias, short_cuts=ShortCuts(wants_floats=True))
        by_definition = (expected.registers * expected.scale).astype(np.float32)
        np.testing.assert_array_equal(scaled.held, expected.held if scaled.sums.clipped is None else by_definition)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((1, 1536), (1536, 3000)), ((3, 70, 130), (3, 130, 101)), ((3, 70, 130), (130, 101))]
)
@pytest.mark.parametrize("granularity", ["token", "tensor"])
@pytest.mark.parametrize("is_b_symmetric", [True, False])
def test_large_direct_products_equal_the_general_path(a_shape, b_shape, granularity, is_b_symmetric, monkeypatch):
    chip, rng = hwsim.accelerator("int8"), np.random.default_rng(0)
    a, b = (
        hwsim.quantize(rng.normal(1, size=shape), "int8", axis, granularity=granularity, symmetric=symmetric)
        for shape, axis, symmetric in ((a_shape, -1, False), (b_shape, -2, is_b_symmetric))
    )
    expected = chip.matmul(a, b, 0)  # The direct kernel takes no c.
    monkeypatch.setattr(PairedKernel, "run", None)
    assert_same_product(chip.matmul(a, b), expected, "portable", "portable")


@pytest.mark.parametrize("rows", [1, 70])
def test_a_plan_follows_changes_of_zero_point_and_bias(rows):
    chip, rng = hwsim.accelerator("int8"), np.random.default_rng(0)
    a, b, bias = (rng.integers(-128, 128, shape) for shape in ((rows, 64), (64, 70), 70))
    plan = chip.datapath.plan(hwsim.QTensor(b % 256, "int8"), chip.backend.isa)
    for zero, added in ((0, 0), (5, 0), (5, 1), (-3, 0), (0, 1)):
        bias += added
        found = plan(hwsim.QTensor(a % 256, "int8", 1.0, zero), bias=bias)
        np.testing.assert_array_equal(found.registers, (a - zero) @ b + bias)


@pytest.mark.parametrize("granularity", ["tensor", "channel", 32, 50, (16, 48)])
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_tensors_are_quantized_in_slabs_as_they_would_be_at_once(granularity, axis, order):
    x = np.asarray(np.random.default_rng(0).normal(0.5, size=(2 * SLAB // 384 + 11, 384)), np.float32, order)
    found = hwsim.quantize(x, "uint4", axis, granularity=granularity)
    scale, zero = found.spread(found.scale), found.spread(found.zero_point)
    np.testing.assert_array_equal(found.stored, np.clip(np.rint(x / scale) + zero, 0, 15))
    assert (np.abs(found.dequantize() - x) <= 0.500001 * scale).all()
