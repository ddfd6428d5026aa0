from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.arith.modes import Rounding
from hwsim.reference.rounding import round_to_integer
from tests.support.strategies import fixed_roundings, formats, generators


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("int8", -128, 127),
        ("UINT4", 0, 15),
        ("int8_narrow", -127, 127),
        ("uint8_narrow", 0, 254),
        ("int1", -1, 0),
        ("uint32", 0, 2**32 - 1),
        ("fixed8_4", -8, 7.9375),
        ("ufixed4_6", 0, 15 / 64),
    ],
)
def test_ranges(name, least, most):
    fmt = hwsim.get_format(name)
    assert fmt.decode(fmt.encode([-np.inf, -1e300, 1e300, np.inf])).tolist() == [least, least, most, most]


def test_codes_are_unsigned_bit_patterns():
    codes = hwsim.get_format("int4").encode([-8, -1, 0, 7])
    assert (codes.tolist(), codes.dtype) == ([8, 15, 0, 7], np.uint8)


@settings(max_examples=400)
@given(formats(), fixed_roundings, st.data())
def test_encoding_equals_exact_rounding(fmt, rounding, data):
    halves = data.draw(st.integers(2 * fmt.low - 3, 2 * fmt.high + 3) | st.integers(-3, 3)) / 2 * fmt.step
    x = [
        halves,
        np.nextafter(halves, -np.inf),
        np.nextafter(halves, np.inf),
        data.draw(st.floats(-1e10, 1e10)),
    ]
    exact = [round_to_integer(Fraction(v) * 2**fmt.fraction_bits, Rounding(rounding)) for v in x]
    expected = [min(max(n, fmt.low), fmt.high) * fmt.step for n in exact]
    assert fmt.decode(fmt.encode(x, rounding)).tolist() == expected


def test_stochastic_rounding_is_seeded_and_takes_its_random_bits():
    fmt, x = hwsim.get_format("int8"), np.full(100_000, -1.7)
    draw = lambda **options: fmt.decode(fmt.encode(x, "stochastic", **options))  # noqa: E731
    assert draw().mean() == pytest.approx(-1.7, abs=0.005)
    assert draw(random_bits=2).mean() == pytest.approx(-1.75, abs=0.005)
    assert (draw(seed=1) == draw(seed=1)).all()
    assert (draw(seed=1) != draw(seed=2)).any()


@pytest.mark.parametrize(
    ("granularity", "axis", "scales"),
    [
        ("tensor", -1, ()),
        ("channel", 0, (1, 33)),
        ("token", -1, (5, 1)),
        (16, -1, (5, 3)),
        (2, 0, (3, 33)),
        ((2, 8), -1, (3, 5)),
    ],
)
@pytest.mark.parametrize("name", ["int8", "uint4", "fixed12_5", "int32"])
@settings(max_examples=12)
@given(rng=generators, symmetric=st.booleans(), power_of_two=st.booleans())
def test_min_max_scales_keep_every_value_within_half_a_step(
    granularity, axis, scales, name, rng, symmetric, power_of_two
):
    x = rng.normal(rng.normal(), 1, (5, 33)) * 10.0 ** rng.integers(-3, 3, (5, 1))
    q = hwsim.quantize(x, name, axis, granularity=granularity, symmetric=symmetric, power_of_two=power_of_two)
    assert q.scale.shape == scales
    assert (np.abs(q.dequantize() - x) <= 0.50001 * q.spread(q.scale) * q.format.step).all()
    assert not power_of_two or (np.frexp(q.scale)[0] == 0.5).all()


def test_a_ragged_block_never_spans_two_rows():
    x = np.ones((2, 33))
    x[0, 32], x[1, 0] = 7, 70
    np.testing.assert_allclose(hwsim.quantize(x, "int4", granularity=32).scale * 7, [[1, 7], [70, 1]])


@pytest.mark.parametrize("calibration", ["minmax", "percentile", "mse"])
@pytest.mark.parametrize("name", ["int8", "uint8"])
def test_an_all_zero_channel(calibration, name):
    q = hwsim.quantize([[0, 0], [1, -3]], name, granularity="channel", calibration=calibration, power_of_two=True)
    assert q.dequantize().tolist() == [[0, 0], [1, -3]]
    assert ((q.scale > 0) & np.isfinite(q.scale)).all()


def test_static_scales_give_torchs_codes():
    x, scale, zero = (
        torch.randn(4, 1000),
        torch.tensor([2**-5, 2**-4, 2**-7, 1]),
        torch.tensor([0, 3, -100, 7]).int(),
    )
    q = hwsim.quantize(x, "int8", granularity="channel", scale=scale, zero_point=zero)
    np.testing.assert_array_equal(q.dequantize(), torch.fake_quantize_per_channel_affine(x, scale, zero, 0, -128, 127))


@pytest.mark.parametrize("symmetric", [True, False])
def test_calibration_methods(symmetric):
    x = np.random.default_rng(0).laplace(size=20_000)
    made = {
        method: hwsim.quantize(x, "int4", symmetric=symmetric, calibration=method, **options)
        for method, options in {"minmax": {}, "percentile": {"percentile": 99}, "mse": {}}.items()
    }
    error = {method: np.mean((q.dequantize() - x) ** 2) for method, q in made.items()}
    assert error["mse"] <= error["percentile"] < error["minmax"]
    expected = np.percentile(np.abs(x), 99) / 7 if symmetric else np.ptp(np.percentile(x, [1, 99])) / 15
    assert made["percentile"].scale == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("granularity", ["tensor", "channel", 4])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tensors(granularity, shape):
    assert hwsim.quantize(np.zeros(shape), "int8", granularity=granularity).dequantize().shape == shape


def test_a_quantized_tensor_keeps_its_scale_when_quantized_again():
    again = hwsim.quantize(hwsim.quantize([-3.5, 1.5], "int8"), "int4")
    assert again.dequantize().tolist() == pytest.approx([-3.5, 1.5])


class Squares(hwsim.Format):
    name, bits, min_value, max_value = "Squares2", 2, 0.0, 9.0

    def decode(self, codes):
        return self.checked_codes(codes) ** 2.0

    def encode(self, x, *settings, **named):
        return np.abs(np.asarray(x)[..., None] - np.arange(4) ** 2).argmin(-1)


def test_a_registered_format_can_be_scaled_and_cannot_take_a_name():
    fmt = hwsim.register_format(Squares())
    assert hwsim.get_format("squares2") is fmt
    assert hwsim.quantize([0, 2.1, 7, 18], "squares2").dequantize().tolist() == [0, 2, 8, 18]
    with pytest.raises(hwsim.HwsimError, match="already belongs"):
        hwsim.register_format(hwsim.IntegerFormat(5, name="int8"))


INT8 = hwsim.get_format("int8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: INT8.encode([[0, 1], [np.nan, 2]]), r"x\[1, 0\] = nan, and int8 has no NaN"),
        (lambda: INT8.encode([127.4, 127.5], saturate=False), r"x\[1\] = 127.5 is outside int8"),
        (lambda: INT8.encode(1, "nearest"), "did you mean 'nearest_"),
        (lambda: INT8.decode([0, -1]), r"codes\[1\] = -1 is no code of int8"),
        (lambda: INT8.decode(256), "no code of int8"),
        (lambda: hwsim.get_format("int8_narrow").decode(128), "leaves out"),
        (lambda: hwsim.get_format("int33"), "from 1 to 32 bits"),
        (lambda: hwsim.get_format("itn8"), "did you mean 'int8'"),
        (lambda: hwsim.quantize([1, np.inf], "int8"), r"x\[1\] = inf"),
        (lambda: hwsim.quantize([1], "int8", granularity="chanel"), "did you mean 'channel'"),
        (lambda: hwsim.quantize([1], "int8", granularity=0), "positive group size"),
        (lambda: hwsim.quantize([1], "int8", 1, granularity=4), "axis 1 does not exist"),
        (lambda: hwsim.quantize(np.eye(2), "int8", 0, granularity="channel", scale=[[1], [2]]), "do not broadcast"),
        (lambda: hwsim.quantize([1], "int8", scale=3, power_of_two=True), "do not go with scale="),
        (lambda: INT8.encode(hwsim.quantize([1], "int8")), "takes plain numbers"),
        (lambda: hwsim.quantize([1], "int8", scale=-1), "positive and finite"),
        (lambda: hwsim.quantize([1], "int8", scale=1, zero_point=128), "from -128 to 127"),
        (lambda: hwsim.quantize([[1]] * 3, "int8", granularity="channel", scale=[1, 2]), "do not broadcast"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        call()
