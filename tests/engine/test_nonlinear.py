"""The non-linear unit: kernels against the reference, and both against the real functions."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwsim.engine.backend import backend_named
from hwsim.engine.nonlinear import settings as programmed
from hwsim.engine.nonlinear.settings import tabulated
from hwsim.engine.nonlinear.units import Unit
from hwsim.engine.quant_params import QuantParams
from hwsim.formats import IntegerFormat
from hwsim.graph.nonlinear import add_to_scores
from hwsim.graph.step import Step
from hwsim.reference import nonlinear
from hwsim.spec import Spec
from hwsim.spec.sections import Nonlinear
from tests.support.nonlinear_errors import FUNCTION, largest_error

units = st.builds(
    Nonlinear,
    method=st.sampled_from(["table", "ibert", "ivit"]),
    entries=st.sampled_from([2, 3, 16, 100, 256, 513, 4096]),
    interpolate=st.booleans(),
    value_bits=st.sampled_from([4, 9, 16, 20]),
    reciprocal_bits=st.sampled_from([24, 32, 38]),
    multiplier_bits=st.sampled_from([2, 8, 23]),
)


@st.composite
def grids(draw, most_bits, octaves):
    """Its whole range is about 2**octaves."""
    fmt = IntegerFormat(
        draw(st.sampled_from([n for n in (2, 8, 12, 16, 24, 32) if n <= most_bits])), draw(st.booleans())
    )
    scale = math.ldexp(draw(st.floats(1, 2)), draw(st.integers(*octaves)) - fmt.bits)
    return QuantParams.whole(fmt, scale, draw(st.sampled_from([0, fmt.low, fmt.high, fmt.high // 3])))


def rows(grid, seed, length):
    """Anywhere in the range, at its ends, close together, and all alike."""
    rng, low, high = np.random.default_rng(seed), grid.low, grid.high
    close = np.clip(grid.zero_point + rng.integers(-9, 9, length), low, high)
    found = [rng.integers(low, high + 1, length), rng.choice([low, high], length), close, np.full(length, low)]
    return np.array(found, grid.dtype)


def assert_same(unit, source, target, x):
    (fast, clipped), (slow, counted) = (Unit(unit, source, target, slowly)(x) for slowly in (False, True))
    np.testing.assert_array_equal(fast, slow)
    assert clipped == counted


@settings(max_examples=120)
@given(units, st.sampled_from(programmed.ACTIVATIONS), grids(16, (-12, 12)), grids(16, (-2, 6)), st.integers(0, 99))
def test_activations_equal_the_reference(unit, name, source, target, seed):
    assert_same(programmed.activation(unit, name, 1, source, target, FUNCTION), source, target, rows(source, seed, 40))


@settings(max_examples=100)
@given(units, grids(16, (-12, 12)), grids(32, (-1, 2)), st.integers(1, 70), st.booleans())
def test_softmax_equals_the_reference(unit, source, target, length, has_mask):
    source = QuantParams.whole(IntegerFormat(16), source.scale) if has_mask else source
    unit = programmed.softmax(unit, source, target, has_mask, FUNCTION)
    assert_same(unit, source, target, rows(source, length, length))


@settings(max_examples=150)
@given(units, grids(32, (-30, 20)), grids(16, (0, 8)), st.sampled_from([1, 2, 7, 64, 300]), st.booleans(), st.data())
def test_norms_equal_the_reference(unit, source, target, length, subtracts_mean, data):
    weight, bias = np.random.default_rng(length).normal(size=(2, length))
    epsilon = data.draw(st.sampled_from([0, 1e-12, 1e-5, 1]))
    unit = programmed.norm(unit, source, target, subtracts_mean, weight, bias, epsilon)
    assert_same(unit, source, target, rows(source, length, length))


def test_a_table_of_513_entries_is_tosas():
    codes = np.arange(-32768, 32768)
    table = tabulated(Nonlinear(), -32768, 30000 * np.sin(codes / 9000))
    assert (table.first, table.last, len(table.entries)) == (-32768, 32767, 513)
    for q in (-32768, -1, 0, 77, 12345, 32767):
        i, f = (q + 32768) >> 7, q % 128
        assert nonlinear.value(table, q) == 128 * table.entries[i] + f * (table.entries[i + 1] - table.entries[i])


def test_eight_bits_index_a_table_of_output_codes():
    source, target = QuantParams.whole(IntegerFormat(8), 0.05, 3), QuantParams.whole(IntegerFormat(8), 1 / 256, -128)
    unit = programmed.activation(Nonlinear(method="table", entries=256), "sigmoid", 1, source, target, FUNCTION)
    expected = [min(round(256 / (1 + math.exp(-0.05 * (q - 3)))) - 128, 127) for q in range(-128, 128)]
    assert list(unit.curve.entries) == expected
    assert Unit(unit, source, target)(np.arange(-128, 128, dtype=np.int16))[0].tolist() == expected


@pytest.mark.parametrize("entries", [2, 5, 100, 256, 1000])
@pytest.mark.parametrize("interpolate", [False, True])
def test_a_table_has_no_more_entries_than_asked_and_about_half_at_least(entries, interpolate):
    table = tabulated(Nonlinear(entries=entries, interpolate=interpolate), 0, np.arange(40000.0))
    assert entries / 2 <= len(table.entries) <= entries


@pytest.mark.parametrize(
    ("method", "name", "bound"),
    [
        ("table", "gelu", 4e-4),
        ("table", "silu", 4e-4),
        ("table", "sigmoid", 1e-4),
        ("table", "tanh", 3e-4),
        ("table", "softmax", 1e-3),
        ("table", "layer_norm", 2e-3),
        ("table", "rms_norm", 2e-3),
        ("ibert", "gelu", 0.019),  # The published bound.
        ("ibert", "softmax", 4e-3),
        ("ibert", "tanh", 4e-3),
        ("ibert", "layer_norm", 4e-3),
        ("ivit", "gelu", 0.04),
        ("ivit", "sigmoid", 0.02),
        ("ivit", "softmax", 0.03),
    ],
)
def test_each_method_is_near_the_real_function(method, name, bound):
    assert bound / 50 < largest_error(Nonlinear(method=method), name) < bound


def test_the_exponentials_keep_their_published_bounds():
    for method, bound in (("ibert", 0.0022), ("ivit", 0.05)):
        exp = programmed.exponential(
            Nonlinear(method=method, value_bits=20), 0.01 if method == "ivit" else 2e-4, FUNCTION
        )
        step, one = 0.01 if method == "ivit" else 2e-4, nonlinear.value(exp, 0)
        errors = [abs(nonlinear.value(exp, -q) / one - math.exp(-q * step)) for q in range(0, int(8 / step), 3)]
        assert bound / 4 < max(errors) < bound * (1.5 if method == "ibert" else 1)


def test_masked_scores_stay_masked_when_more_is_added():
    grid, step = QuantParams.whole(IntegerFormat(16), 1.0), Step("add", Spec(), backend_named("vector"), 0, {})
    scores = grid.tensor(np.array([5, programmed.MASKED, 7], np.int16))
    found = add_to_scores(step, scores, np.array([2, 3, -np.inf], np.float32), True, grid)
    assert (found.stored.tolist(), step.clipped) == ([7, programmed.MASKED, programmed.MASKED], 0)
