"""The conformance kit passes sound formats and catches broken ones."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.arith.random import rounding_noise, stream_key
from hwsim.formats.catalogue import named_formats
from hwsim.reference.rounding import rounds_up_at_random
from hwsim.verify import assert_conforms, check_format, conformance, strategies

E4M3, E5M2 = hwsim.get_format("fp8_e4m3"), hwsim.get_format("fp8_e5m2")
OTHERS = (
    "int1 uint1 int8_narrow uint3_narrow fixed20_7 uint32 sm6 sm24_3 posit2_0 posit5_8 posit8_0 posit32_2 posit32_5 "
    "log8_3 ulog5_0 pot4 apot5_2 uapot4_2 binary8p1 p3109_k8p8uf e5m0_ieee e11m1_ieee e8m12_ieee_nosub ue8m12_fn "
    "e3m2_finite_nozero bfp8_16 mxfp4_ceil nf4_block64_fp32 int4_block8_e5m2 binary_block4_e4m3 posit8_block8_e8m0 "
    "e5m6_fnuz"
)
CHECKED = {}


def checked_once(name, *_):
    """Block formats share their parts, and a float32 scale takes seconds to check."""
    if (fmt := hwsim.get_format(name)).name not in CHECKED:
        CHECKED[fmt.name] = check_format(fmt)
    return CHECKED[fmt.name]


@pytest.mark.parametrize("name", [*(name for name in named_formats() if name not in ("fp16", "bf16")), *OTHERS.split()])
def test_built_in_formats_conform(name, monkeypatch):
    monkeypatch.setattr(conformance, "check_format", checked_once)
    assert_conforms(name)


@settings(max_examples=30)
@given(strategies.formats(max_bits=9))
def test_formats_with_random_parameters_conform(fmt):
    assert_conforms(fmt)


@settings(max_examples=150)
@given(strategies.formats(max_bits=24), st.integers(1, 32), st.data())
def test_stochastic_rounding_equals_fractions(fmt, random_bits, data):
    x = np.clip(data.draw(st.lists(strategies.numbers(fmt), min_size=1, max_size=8)) * 8, fmt.min_value, fmt.max_value)
    below, above = (fmt.decode(fmt.encode(x, mode)).tolist() for mode in ("floor", "ceil"))
    noise = rounding_noise(stream_key(3), x.shape, random_bits).tolist()
    by_magnitude = np.signbit(x) & (not isinstance(fmt, hwsim.IntegerFormat))
    expected = [
        high if rounds_up_at_random(Fraction(one), is_negative, Fraction(low), Fraction(high), draw) else low
        for one, is_negative, low, high, draw in zip(x.tolist(), by_magnitude, below, above, noise, strict=True)
    ]
    assert fmt.decode(fmt.encode(x, "stochastic", seed=3, random_bits=random_bits)).tolist() == expected


def like(model, encode=None, table=None, **attributes):
    """A plug-in that copies a sound format, but for what is given."""
    values = model.value_table if table is None else table
    members = {"name": "suspect", "bits": model.bits, "decode": lambda self, codes: values[codes], **attributes}
    if encode is not None:
        members["encode"] = lambda self, x, rounding, saturate, seed: encode(x, rounding, saturate, seed)
    return type("Suspect", (hwsim.Format,), members)()


def changed(model, codes, values):
    table = model.value_table.copy()
    table[codes] = values
    return table


def in_place_of(mode, other):
    return lambda x, rounding, *rest: E4M3.encode(x, other if rounding == mode else rounding, *rest)


def after(change, model=E4M3):
    return lambda x, *rest: model.encode(change(x), *rest)


def through_fp16(x):
    fp16 = hwsim.get_format("fp16")
    return fp16.decode(fp16.encode(x))


def through_float32(x):
    return np.clip(x, -1e30, 1e30).astype(np.float32)


BROKEN = {
    "ties away from zero": (
        like(E4M3, in_place_of("nearest_even", "nearest_away")),
        "midpoints, nearest_even",
        "encode(0.0009765625, 'nearest_even') gives 0b00000001 = 0.001953125; it should give 0b00000000 = 0.0",
    ),
    "truncates": (like(E4M3, in_place_of("nearest_even", "toward_zero")), "midpoints, nearest_even", "0.000976562500"),
    "floor cuts toward zero": (like(E4M3, in_place_of("floor", "toward_zero")), "midpoints, floor", "(-5e-324,"),
    "flushes subnormals": (like(E4M3, after(lambda x: x * (np.abs(x) >= 2**-6))), "round trip", "(0.001953125,"),
    "one subnormal lost": (like(E4M3, table=changed(E4M3, [1], [0.0])), "distinct values", "0b00000001 are both 0.0"),
    "rounds twice through float32": (like(E4M3, after(through_float32)), "midpoints, nearest_even", "0.000976562500"),
    "rounds twice through fp16": (like(E4M3, after(through_fp16)), "midpoints, nearest_even", "0.000976562500"),
    "duplicate code": (like(E4M3, table=changed(E4M3, [0x39], [1.0])), "distinct values", "0b00111000 and 0b00111001"),
    "swapped codes": (
        like(E4M3, table=changed(E4M3, [9, 10], E4M3.decode([10, 9])), code_order="sign_magnitude"),
        "order",
        "0b00001001 = 0.01953125 comes before",
    ),
    "no carry out of the subnormals": (
        like(E4M3, after(lambda x: np.where((x > 7 / 512) & (x < 1 / 64), 7 / 512, x))),
        "midpoints, nearest_even",
        "(0.0146484375,",
    ),
    "never saturates": (
        like(E5M2, lambda x, mode, _, seed: E5M2.encode(x, mode, False, seed)),
        "saturation",
        "61440.0",
    ),
    "always saturates": (like(E4M3, lambda x, mode, _, seed: E4M3.encode(x, mode, True, seed)), "overflow", "464.0000"),
    "NaN becomes zero": (like(E4M3, after(lambda x: np.where(x != x, 0, x))), "special values", "encode(nan"),
    "loses the sign of zero": (like(E4M3, after(lambda x: x + 0.0)), "special values", "encode(-0.0"),
    "wrong largest value": (like(E4M3, max_value=240.0), "range", "max_value is 240.0"),
    "biased draws": (like(E4M3, in_place_of("stochastic", "nearest_even")), "stochastic", "of the time"),
    "ignores its seed": (like(E4M3, lambda x, mode, saturate, _: E4M3.encode(x, mode, saturate)), "stochastic", "seed"),
    "draws only two bits": (
        like(E4M3, lambda x, mode, saturate, seed: E4M3.encode(x, mode, saturate, seed, 2)),
        "stochastic",
        "of the time",
    ),
    "overflows when it draws": (
        like(E4M3, lambda x, mode, saturate, seed: E4M3.encode(x, mode, saturate and mode != "stochastic", seed)),
        "saturation",
        "'stochastic') gives 0b01111111 = nan",
    ),
    "negative scales": (like(E4M3, scale_for=lambda self, amax: -amax), "scale rule", "a scale is positive"),
    "wrong only in long arrays": (
        like(E4M3, after(lambda x: through_float32(x) if x.size > 4000 else x)),
        "midpoints, ceil",
        "5e-324",
    ),
    "returns no code": (
        like(E4M3, lambda x, *rest: E4M3.encode(x, *rest) + 300 * (x == 2)),
        "round trip",
        "not one of",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_formats_are_caught(fault):
    fmt, name, words = BROKEN[fault]
    found = {check.name: check.counterexample for check in check_format(fmt).failed}
    assert words in found[name]
    with pytest.raises(AssertionError, match="suspect fails"):
        assert_conforms(fmt)


@pytest.mark.parametrize("model", [E4M3, E5M2], ids=str)
def test_the_copy_that_those_start_from_conforms(model):
    assert_conforms(like(model, model.encode, code_order="sign_magnitude"))
    assert_conforms(like(model))


def test_a_broken_block_rule_is_caught(monkeypatch):
    right = hwsim.BlockFormat.block_scales
    monkeypatch.setattr(
        hwsim.BlockFormat, "block_scales", lambda self, amax, outer: right(self, amax * (1 + 1e-7), outer)
    )
    assert [check.name for check in check_format("mxfp4").failed] == ["block scaling"]


class Halves(hwsim.Format):
    name, bits = "halves", 3

    def decode(self, code):
        return Fraction(code, 2)

    def encode(self, x):
        return round(min(max(2 * x, 0), 7))


def test_a_wide_format_whose_rounding_cannot_be_checked_does_not_pass():
    model = hwsim.get_format("tf32")
    values = model.decode(np.arange(1 << model.bits))
    found = check_format(like(model, model.encode, values, min_value=model.min_value, max_value=model.max_value))
    [unchecked] = [check for check in found.failed if check.name.startswith("midpoints")]
    assert "code_order" in unchecked.counterexample


def test_modes_that_a_formats_own_encode_lacks_are_skipped():
    found = check_format(Halves())
    assert found.passed
    assert {check.name for check in found.checks if check.skipped} >= {"midpoints, floor", "stochastic", "overflow"}


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: round(min(max(2 * x, 0), 7)), None),
        (lambda x: np.clip(np.rint(2 * x), 0, 7) / 2, None),
        (lambda x: math.floor(min(max(2 * x + 0.5, 0), 7)), "your reference gives the code 1"),
        (lambda x, rounding: np.clip(np.rint(2 * x), 0, 7) / 2, "encode(0.25, 'nearest_away') gives 0b001 = 0.5; your"),
    ],
)
def test_the_users_own_encoder(reference, words):
    found = check_format("ufixed3_1", reference).checks[-1]
    assert (found.name, not found.failures) == ("your reference", words is None)
    assert words is None or words in found.counterexample


def test_the_users_own_decoder():
    assert check_format("ufixed3_1", reference_decode=lambda code: Fraction(int(code), 2))
    [failed] = check_format("fixed3_1", reference_decode=lambda code: code / 2).failed
    assert failed.counterexample == "0b100 = -2.0, but your reference gives 2.0"


@given(st.data())
def test_the_strategies_keep_to_their_format(data):
    fmt = data.draw(st.sampled_from(["ternary", "e5m2", "posit32_2", "mxfp4", "int20_narrow"]).map(hwsim.get_format))
    value, mode = data.draw(strategies.values(fmt)), data.draw(strategies.roundings(stochastic=True))
    assert fmt.decode(fmt.encode(value, mode)) == value
    assert fmt.min_value <= fmt.decode(fmt.encode(data.draw(strategies.numbers(fmt)), mode)) <= fmt.max_value
