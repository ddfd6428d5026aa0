"""The output stages and float functions: kernels against the reference, and against outside formulas."""

import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import hwsim
from hwsim.arith.floats import FUNCTIONS
from hwsim.engine import output
from hwsim.engine.backend import backend_named
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import ScaledTerm
from hwsim.spec.sections import QuantizeMethod
from tests.support.strategies import (
    KERNELS,
    ROUNDINGS,
    fixed_roundings,
    formats,
    full_range,
    generators,
    unchecked_chip,
)

REFERENCE = backend_named("reference")
shapes = st.sampled_from([(1, 1), (3, 5), (2, 37), (2, 2, 9), (600,), (0, 4), (4, 0), ()])


@st.composite
def requantizers(draw):
    stage = {
        "rounding": draw(st.sampled_from(ROUNDINGS)),
        "readout_shift": draw(st.sampled_from([0, 0, 1, 7, -16])),
        "readout_bits": draw(st.just(64) | st.integers(2, 64)),
        "readout_rounding": draw(fixed_roundings),
        "readout_guard_bits": draw(st.sampled_from([None, 0, 1, 3])),
    }
    if draw(st.integers(0, 3)) == 0:
        stage["method"] = "float32"
    else:
        stage |= {
            "multiplier_bits": draw(st.just(32) | st.integers(2, 32)),
            "double_rounding": draw(st.booleans()),
            "max_shift": draw(st.just(62) | st.integers(0, 62)),
            "flush_small_scales": draw(st.booleans()),
            "shift": draw(st.none() | st.none() | st.integers(0, 40)),
        }
        stage["shared_shift"] = not stage["double_rounding"] and draw(st.booleans())
    return unchecked_chip("int8", {"requantize": stage}).spec.requantize


@st.composite
def grids(draw):
    fmt = draw(formats())
    grid = QuantParams.whole(fmt, draw(st.sampled_from([1.0, 0.25, 0.0123])), draw(st.integers(fmt.low, fmt.high)))
    return grid.clamped(draw(st.sampled_from([None, 0.0])), draw(st.sampled_from([None, None, 6.0])))


def integers(rng, bits, shape):
    dtype = np.int16 if bits <= 16 else np.int32 if bits <= 32 else np.int64
    return np.asarray(full_range(rng, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, shape), dtype)


def ratios(rng, octave, shape):
    """One, one a column or one an element; often short binary fractions, which make ties."""
    size = [(), shape[-1:], shape][rng.integers(3)]
    fraction = rng.integers(4, 8, size) / 8 if rng.random() < 0.5 else rng.uniform(0.5, 1, size)
    return np.asarray(np.ldexp(np.where(rng.random(size) < 0.1, 1 - 2.0**-40, fraction), octave))


def assert_same(call):
    expected, count = call(REFERENCE)
    for kernels in KERNELS:
        result, own_count = call(backend_named(kernels))
        np.testing.assert_array_equal(result, expected)
        assert (result.shape, own_count) == (expected.shape, count)


def assert_step_is_exact(step, x):
    assert_same(lambda backend: step.run(x, backend.isa) if backend.isa else step.reference(x))


@settings(max_examples=400)
@given(requantizers(), grids(), st.sampled_from([4, 20, 32, 33, 64]), st.integers(-40, 3), shapes, generators)
def test_requantize(stage, grid, bits, headroom, shape, rng):
    x = integers(rng, bits, shape)
    octave = min(grid.format.bits - bits + (headroom if rng.random() < 0.3 else headroom // 10), 12)
    if stage.shift is not None:
        octave = min(octave, stage.multiplier_bits - 2 - stage.shift)
    if stage.shared_shift:
        octave = min(octave, stage.multiplier_bits - 2)
    scale, noise = ratios(rng, octave, shape), np.asarray(full_range(rng, 0, 2**32 - 1, shape))
    scale = np.asarray(scale * rng.choice([1, 1, 1, 2.0**-5, -1, 0], scale.shape))
    assert_step_is_exact(output.Requantizer(stage, scale, grid, noise), x)


@settings(max_examples=100)
@given(st.integers(2**30, 2**31 - 1), st.integers(30, 62), st.sampled_from(["int8", "int16", "int32"]), generators)
def test_products_longer_than_a_float_round_once(multiplier, shift, name, rng):
    """Each x·M lies on a tie or within a few units of one, where a product rounded to float64 would land on it."""
    multiplier |= 1
    inverse = pow(multiplier, -1, 2**shift)
    x = [(2 ** (shift - 1) + miss) * inverse % 2**shift for miss in range(-300, 301)]
    x = np.array([n for n in x if n < 2**31] + list(rng.integers(-(2**31), 2**31, 40)), np.int32)
    stage, grid = hwsim.accelerator("int8").spec.requantize, QuantParams.whole(hwsim.get_format(name), 1.0, 3)
    assert_step_is_exact(output.Requantizer(stage, np.asarray(multiplier / 2**shift), grid, np.array(0)), x)


@settings(max_examples=150)
@given(requantizers(), st.sampled_from([20, 32, 64]), st.sampled_from([8, 32, 64]), shapes, generators)
def test_read_out(stage, bits, bias_bits, shape, rng):
    x, bias = integers(rng, bits, shape), integers(rng, bias_bits, shape[-1:]).astype(np.int64)
    assert_step_is_exact(output.Readout(stage), x)
    assert_step_is_exact(output.AddBias(bias), x)
    assert_step_is_exact(output.AddShiftedBias(bias, int(rng.choice([2, 6, 16, 64])), -1), x)
    assert_step_is_exact(output.Rectify(), x)


@settings(max_examples=100)
@given(st.sampled_from([8, 32, 64, None]), st.sampled_from([(3, 17), (2, 1, 5), (2, 3, 1)]), generators)
def test_steps_in_float(bits, shape, rng):
    """On integers, and on floats of every kind. Scales reach overflow and underflow."""
    x = integers(rng, bits, shape) if bits else rng.integers(0, 2**32, shape, np.uint32).view(np.float32)
    rows, cols = (
        np.ldexp(rng.uniform(0.5, 1, n), rng.integers(-90, 60, n)) for n in ((*shape[:-1], 1), (1, shape[-1]))
    )
    offsets = rng.normal(size=shape[-1]) * 2.0 ** (bits or 0)
    steps = [output.ScaleInFloat32(cols), output.AddInFloat32(offsets), output.AddInFloat32(offsets.astype("f4"))]
    steps += [output.ScaleInFloat64((rows, cols)), output.ScaleInFloat64((rows * cols,))] if bits else []
    for step in steps:
        with np.errstate(all="ignore"):
            found, expected = step.run(x.copy(), "portable")[0], step.reference(x)[0]
        np.testing.assert_array_equal(found, expected, strict=True)
        assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all()


@settings(max_examples=200)
@given(
    st.integers(2, 32),
    fixed_roundings,
    st.lists(formats(), min_size=1, max_size=2),
    grids(),
    shapes,
    generators,
)
def test_combine(multiplier_bits, rounding, term_formats, grid, shape, rng):
    unit = hwsim.accelerator("int8", {"elementwise": {"multiplier_bits": multiplier_bits, "rounding": rounding}})
    tensors = [fmt.clipped(full_range(rng, fmt.low, fmt.high, shape)) for fmt in term_formats]
    terms = [
        ScaledTerm(
            int(full_range(rng, fmt.low, fmt.high, ())),
            ratios(rng, min(grid.format.bits - fmt.bits, 12) - int(rng.integers(3)), shape) * rng.choice([1, -1, 0]),
        )
        for fmt in term_formats
    ]
    offset = ratios(rng, grid.format.bits - 2, shape) * rng.choice([0, 1, -1])
    assert_same(lambda backend: backend.combiner(unit.spec.elementwise, terms, offset, grid)(*tensors))


@settings(max_examples=150)
@given(
    grids(),
    arrays.arrays(
        np.float32,
        shapes,
        elements=st.floats(width=32, allow_nan=False) | st.integers(-600, 600).map(lambda n: n / 8),
    ),
)
def test_quantize(grid, x):
    assert_same(lambda backend: backend.quantize(x, grid))


@pytest.mark.parametrize("kernels", ["vector", "reference"])
@pytest.mark.parametrize("method", list(QuantizeMethod))
def test_quantize_names_a_nan(kernels, method):
    x, grid = np.ones((40, 3), np.float32).T, QuantParams.whole(hwsim.get_format("int8"), 0.1)
    x[1, 33] = np.nan
    with pytest.raises(hwsim.errors.DataError, match=r"its input\[1, 33\] = nan, which int8 cannot hold"):
        backend_named(kernels).quantize(x, grid, method)


def test_quantize_equals_torchs():
    x = np.random.default_rng(0).normal(size=2_000_000).astype(np.float32)
    grid = QuantParams.whole(hwsim.get_format("uint8"), np.float32(0.0213), 119)
    expected = torch.clamp(torch.round(torch.from_numpy(x) * (1 / grid.scale)) + 119, 0, 255)
    np.testing.assert_array_equal(backend_named("vector").quantize(x, grid)[0], expected)


def test_double_rounding_equals_tosas_formula():
    rng = np.random.default_rng(0)
    x, multiplier = rng.integers(-(2**22), 2**22, (20_000, 100)), rng.integers(2**30, 2**31, 100)
    multiplier[::2] &= -(2**27)
    shift = rng.integers(25, 46, 100)
    nudge = np.where(shift > 31, np.where(x >= 0, 2**30, -(2**30)), 0)
    chip = hwsim.accelerator("tflite")
    result = chip.matmul(np.zeros((len(x), 1)), np.zeros((1, 100)), x)
    out = chip.requantize(result, np.ldexp(multiplier, -shift), format="int32")
    np.testing.assert_array_equal(out.values, (x * multiplier + (1 << (shift - 1)) + nudge) >> shift)


def test_the_float32_scale_equals_numpys():
    rng = np.random.default_rng(0)
    x, scale = rng.integers(-(2**31), 2**31, (1_000_000, 1)), np.float32(6.1e-8)
    chip = hwsim.accelerator("gemmini-ws")
    out = chip.requantize(chip.matmul(np.zeros((len(x), 1)), [[0]], x), scale)
    np.testing.assert_array_equal(out.values, np.clip(np.rint(x.astype(np.float32) * scale), -128, 127))


any_floats = arrays.arrays(
    np.float32,
    st.sampled_from([(1, 1), (2, 3), (3, 6), (2, 45), (1, 8)]),
    elements=st.floats(width=32) | st.floats(-9, 9, width=32),
)


@settings(max_examples=150)
@given(any_floats)
def test_float_kernels_equal_the_reference_bit_for_bit(x):
    calls = [lambda on, name=name: on.function(name, x) for name in FUNCTIONS]
    calls += [lambda on: on.total(x), lambda on: on.softmax(x), lambda on: on.normalize(x, 1e-5)]
    calls += [lambda on: on.normalize(x, 1e-5, x[0], x[-1]), lambda on: on.normalize(x, 0, None, x[0])]
    for call in calls:
        result, expected = call(backend_named("vector")), call(REFERENCE)
        np.testing.assert_array_equal(result, expected, strict=True)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


ORACLES = {
    "exp": np.exp,
    "log": np.log,
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
    "erf": scipy.special.erf,
    "sin": np.sin,
    "cos": np.cos,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x),
    "gelu_tanh": lambda x: x * scipy.special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float_functions_are_within_one_ulp(name):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=200_000) * 10 ** rng.uniform(-8, 1.2, 200_000)).astype(np.float32)
    x = np.abs(x) if name == "log" else x
    expected = ORACLES[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(backend_named("vector").function(name, x), expected, 1)


def test_softmax_and_normalization_follow_torch_in_float64():
    x = torch.randn(50, 197, generator=torch.Generator().manual_seed(0)) * 8
    kernels = backend_named("vector")
    np.testing.assert_allclose(kernels.softmax(x.numpy()), x.double().softmax(-1), rtol=1e-7, atol=1e-44)
    np.testing.assert_allclose(kernels.normalize(x.numpy(), 1e-5), torch.layer_norm(x.double(), [197]), rtol=1e-7)
