"""Small inputs that other tools round wrongly, and the families' definitions."""

import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.formats import lookup
from hwsim.formats.catalogue import DTYPES, named_formats
from hwsim.formats.packing import pack_slowly, unpack_slowly
from hwsim.verify import strategies
from hwsim.verify.trial import same
from tests.support.strategies import generators


@pytest.fixture(params=[1, lookup.LEAST_SIZE], ids=["numpy", "kernel"])
def rounded(request):
    def call(name, x, **options):
        fmt = hwsim.get_format(name)
        return fmt.decode(fmt.encode(np.full(request.param, x), **options))[-1]

    return call


@pytest.mark.parametrize(
    ("name", "x", "options", "expected"),
    [
        ("fp8_e4m3", -431.99999999999994, {}, -416),
        ("fp16", 1.00048828125, {}, 1),
        ("fp8_e4m3", 0.0146484375, {}, 0.015625),
        ("fp8_e4m3", 464.0, {}, 448),
        ("fp8_e4m3", 465.0, {}, 448),
        ("fp8_e4m3", 464.0, {"saturate": False}, 448),
        ("fp8_e4m3", 465.0, {"saturate": False}, np.nan),
        ("fp8_e5m2", -np.inf, {}, -57344),
        ("fp8_e4m3fnuz", -1e-7, {}, 0.0),
        ("e8m0", 2.0**-128, {}, 2.0**-127),
        ("e8m0", 0.0, {}, 2.0**-127),
        ("fp32", 2**62 + 2**38 + 1, {}, 2**62 + 2**39),
        ("bf16", 2**100 + 2**92 + 1, {}, 2**100 + 2**93),
        ("fp32", np.nextafter(np.longdouble(1 + 2.0**-24), 2), {}, 1 + 2.0**-23),
        ("posit8_2", 1e-300, {}, 2.0**-24),
        ("posit8_2", 2.0**22 * 1.01, {}, 2.0**24),
        ("posit8_2", 1e300, {"rounding": "ceil", "saturate": False}, 2.0**24),
        ("log4_0", 1.42, {}, 2),
        ("pot4", 0.74, {}, 0.5),
        ("binary", 0.0, {}, 1),
        ("binary", -0.3, {"rounding": "toward_zero"}, -1),
        ("sm4", -0.2, {}, -0.0),
    ],
)
def test_rounding(rounded, name, x, options, expected):
    assert same(rounded(name, x, **options), float(expected))


@pytest.mark.parametrize("name", ["fp4_e2m1", "int8", "nf4"])
@pytest.mark.parametrize("rows", [2, lookup.LEAST_SIZE])
def test_nan_for_a_format_without_one(name, rows):
    x = np.zeros((rows, 3), np.float32)
    x[1, 2] = np.nan
    with pytest.raises(hwsim.HwsimError, match=rf"x\[1, 2\] = nan, and {name} has no NaN"):
        hwsim.get_format(name).encode(x)


@pytest.mark.parametrize(
    ("name", "codes", "values"),
    [
        ("fp8_e4m3fnuz", [0, 0x80], [0, np.nan]),
        ("e8m0", [0, 255], [2.0**-127, np.nan]),
        ("tf32", [0x1FC01], [1 + 2.0**-10]),
        ("ternary", [0, 1, 3], [0, 1, -1]),
        ("sm4_1", [7, 8, 9], [3.5, -0.0, -0.5]),
        ("log8_3", [0, 64, 68, 200], [0, 1, 2**0.5, -2]),
        ("pot3", range(5), [0, 0.25, 0.5, 1, -0.0]),
        ("uapot4_2", [0b0101, 0b1111], [1 / 16 + 1 / 32, 1.5]),
        ("e2m1_finite_nosub", [1, 2], [0, 1]),
        ("e2m1b0_finite_nozero", [0, 1, 2], [1, 1.5, 2]),
        ("posit6_3", [1, 0b011101], [2.0**-32, 2.0**20]),
    ],
)
def test_values(name, codes, values):
    assert same(hwsim.get_format(name).decode(codes), np.array(values, float)).all()


def test_logarithmic_values_are_the_nearest_floats():
    for step, value in enumerate(hwsim.get_format("ulog6_5_b0").value_table[1:].tolist(), 1):
        low, high = ((Fraction(value) + Fraction(np.nextafter(value, side))) / 2 for side in (0, 9))
        assert low**32 < 2**step < high**32


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (" FP8_E4M3 ", "fp8_e4m3"),
        (torch.float8_e4m3fn, "fp8_e4m3"),
        ("torch.bfloat16", "bf16"),
        (ml_dtypes.float8_e4m3, "e4m3_ieee"),
        (np.dtype(ml_dtypes.float6_e2m3fn), "fp6_e2m3"),
        (np.float16, "fp16"),
        ("posit8", "posit8_2"),
        ("binary8p3", "p3109_k8p3se"),
        ("fp7_e3m3b3fn", "e3m3_fn"),
        ("MXFP4_floor", "mxfp4"),
        ("nf4_block64_e4m3+fp32_ceil", "nf4_block64_fp8_e4m3+fp32_ceil"),
    ],
)
def test_names(given, name):
    assert hwsim.get_format(given).name == name
    assert hwsim.get_format(name) == hwsim.get_format(given)


@given(strategies.formats(max_bits=32))
def test_a_format_survives_its_name_and_pickle(fmt):
    codes = fmt.encode([0.3, -7, 1e9])
    copy = pickle.loads(pickle.dumps(fmt))
    assert copy == fmt
    assert (copy.encode([0.3, -7, 1e9]) == codes).all()
    assert isinstance(fmt, hwsim.Codebook) or hwsim.get_format(fmt.name) == fmt


@pytest.mark.parametrize(("rule", "expected"), [(None, 896), ("ceil", 960), (lambda amax: amax / 100, 960)])
def test_the_scale_rule(rule, expected):
    assert hwsim.quantize([957.0, 1], "mxfp8_e4m3", scale_rule=rule).dequantize()[0] == expected


@pytest.mark.parametrize("name", [*named_formats(), "posit8", "log8_3", "bfp8_16", "binary_block8_fp16"])
def test_an_all_zero_block_or_channel(name):
    options = {} if isinstance(hwsim.get_format(name), hwsim.BlockFormat) else {"granularity": "channel"}
    for x in (np.zeros((2, 40)), np.outer([0, 1], np.ones(40))):
        q = hwsim.quantize(x, name, **options)
        assert not q.dequantize()[0].any()
        assert np.isfinite(q.scale).all()


@pytest.mark.parametrize("rows", [2, 200])
def test_a_ragged_last_block(rows):
    x = np.ones((rows, 33))
    x[0, 32], x[1, 0] = 6, 6144
    q = hwsim.quantize(x, "mxfp4")
    assert q.scale[:2].tolist() == [[0.25, 1], [1024, 0.25]]
    assert q.scale_codes[:2].tolist() == [[125, 127], [137, 125]]
    assert q.bits_per_value == pytest.approx(4 + 16 / 33)


@pytest.mark.parametrize("rows", [3, 200])
def test_a_nan_spoils_only_its_own_block(rows):
    x = np.ones((rows, 64), np.float32)
    x[1, 40] = np.nan
    q = hwsim.quantize(x, "mxfp4")
    assert q.scale_codes[1].tolist() == [125, 255]
    assert np.flatnonzero(q.dequantize() != 1).tolist() == list(range(96, 128))


BLOCKS = ["mxfp8_e5m2", "mxfp4_ceil", "mxint8", "nvfp4", "bfp5_7", "e4m3fnuz_block5_fp16", "tf32_block3_e8m0"]


@settings(max_examples=150)
@given(st.sampled_from([*BLOCKS, "fp8_e4m3", "bf16", "fp32", "nf4", "posit16_1"]), generators, st.data())
def test_kernels_equal_numpy_on_any_layout(name, rng, data):
    shape = tuple(rng.permutation([rng.integers(1, 4), rng.choice([64, 33, 47]), rng.integers(130, 200)]))
    with np.errstate(over="ignore"):
        x = np.ldexp(rng.normal(size=shape), rng.integers(-8, 8, shape) + rng.choice([0, 0, -135, 110]))
    x = (x * (rng.random(shape) > 0.1)).astype(rng.choice([np.float32, np.float64]))
    options = {
        "axis": data.draw(st.integers(-3, 2)),
        "granularity": data.draw(st.sampled_from([None, None, "channel", 5, (4, 4), (999, 999)])),
        "rounding": data.draw(st.just("nearest_even") | strategies.roundings()),
    }
    fast = hwsim.quantize(x, name, **options)
    values = fast.dequantize(), fast.dequantize(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lookup, "LEAST_SIZE", 1 << 60)
        slow = hwsim.quantize(x, name, **options)
        np.testing.assert_array_equal(fast.scale, slow.scale)
        np.testing.assert_array_equal(fast.codes, slow.codes)
        assert all(same(found, slow.dequantize(found.dtype)).all() for found in values)


@pytest.mark.parametrize(
    "name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4", "e4m3fnuz_block64_e8m0", "e2m3_block32_ue4m0_finite"]
)
def test_the_one_pass_for_float32_equals_the_general_path(name):
    rng = np.random.default_rng(0)
    x = np.ldexp(
        rng.normal(size=(560, 128)), np.arange(-156, 124).repeat(2)[:, None] + rng.integers(-12, 1, (560, 128))
    )
    x[300, 3], x[301] = np.inf, 0
    narrow = x.astype(np.float32)
    found, expected = hwsim.quantize(narrow, name), hwsim.quantize(narrow.astype(np.float64), name)
    np.testing.assert_array_equal(found.scale, expected.scale)
    np.testing.assert_array_equal(found.codes, expected.codes)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8_e4m3", "nf4"])
def test_threads_change_nothing(name, use_threads):
    x, outcomes = np.random.default_rng(0).normal(size=(701, 1001)), []
    for threads in (1, 3):
        use_threads(threads)
        outcomes.append([hwsim.quantize(x, name, axis, granularity=16).dequantize() for axis in (0, 1)])
    np.testing.assert_array_equal(*outcomes)


def test_a_block_tensor_from_its_codes_or_under_static_scales():
    x = np.random.default_rng(0).normal(size=(40, 3))
    q = hwsim.quantize(x, "nvfp4", axis=0)
    for again in (
        hwsim.QTensor.from_blocks(q.codes, "nvfp4", q.scale_codes, 0, q.tensor_scale),
        hwsim.QTensor(q.codes, "nvfp4", q.scale, block=q.block, tensor_scale=q.tensor_scale),
        hwsim.quantize(x, "nvfp4", axis=0, scale=q.scale, tensor_scale=q.tensor_scale),
        hwsim.quantize(x, "nvfp4", axis=0, tensor_scale=q.tensor_scale),
    ):
        np.testing.assert_array_equal(again.dequantize(), q.dequantize())


def test_typed_arrays_are_codes_where_codes_are_asked_for():
    elements, scales = torch.tensor([1.0, 2]).to(torch.float8_e4m3fn), torch.tensor([4.0]).to(torch.float8_e8m0fnu)
    assert hwsim.QTensor.from_blocks(elements, "mxfp8", scales).dequantize().tolist() == [4, 8]
    assert hwsim.pack(elements, 8).hex() == "3840"
    with pytest.raises(hwsim.HwsimError, match="holds codes of fp8_e4m3, not of fp8_e5m2"):
        hwsim.get_format("e5m2").decode(elements)


@pytest.mark.parametrize("name", ["posit16_block32_e8m0", "fp16_block32_fp32", "fp16_block32_e8m0_ceil"])
def test_blocks_put_their_numbers_where_the_elements_are_precise(name):
    x = np.random.default_rng(0).normal(size=64) * 1e-9
    np.testing.assert_allclose(hwsim.quantize(x, name).dequantize(), x, rtol=0.002)


def test_scales_suit_the_family():
    assert [hwsim.quantize([3.0, 0.1], name).scale for name in ("bf16", "posit8_2", "fp4_e2m1")] == [1, 3 / 16, 0.5]
    assert hwsim.quantize([-1000, 1, 2], "ue2m2_finite").dequantize().tolist() == [0, 1, 2]
    assert hwsim.quantize([1e6], "fp16").scale == 16
    assert hwsim.quantize([-2, 0.9], hwsim.Codebook([-1, 0, 1, 4])).dequantize().tolist() == [-2, 0]


@settings(max_examples=200)
@given(st.integers(1, 70) | st.just(200), st.sampled_from(["msb", "lsb"]), st.data())
def test_packing_equals_bitstring(width, order, data):
    codes = data.draw(st.lists(st.integers(0, 2**width - 1) | st.just(2**width - 1), max_size=20))
    packed = hwsim.pack(codes, width, order)
    assert packed == pack_slowly(codes, width, order == "msb")
    assert hwsim.unpack(packed, width, len(codes), order).tolist() == codes
    assert unpack_slowly(packed, width, len(codes), order == "msb") == codes


@pytest.mark.parametrize(("order", "expected"), [("msb", "042fc0"), ("lsb", "81f003")])
def test_bit_orders(order, expected):
    assert hwsim.pack([1, 2, 63], "fp6_e2m3", order).hex() == expected
    many = np.random.default_rng(0).integers(1 << 11, size=70_001)
    np.testing.assert_array_equal(hwsim.unpack(hwsim.pack(many, 11, order), 11, order=order), many)


@pytest.mark.parametrize("dtype", DTYPES)
def test_exchange_shares_memory(dtype):
    fmt = hwsim.get_format(dtype)
    codes = fmt.encode([[0.3, -1, 2], [6, 0.5, 0]])
    views = [hwsim.to_numpy(codes, fmt)]
    if fmt.bits >= 8 and hasattr(torch, dtype):
        views.append(hwsim.to_torch(codes, fmt))
    for view in views:
        back, found = hwsim.codes_of(view.T)
        assert (found, np.shares_memory(back, codes)) == (fmt, True)
        np.testing.assert_array_equal(view.double() if torch.is_tensor(view) else view.astype(float), fmt.decode(codes))
        np.testing.assert_array_equal(fmt.encode(view.T), back)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hwsim.get_format("e4m2"), "does not say which codes are infinity and NaN; add one of _ieee"),
        (lambda: hwsim.get_format("fp8_e4m2_fn"), "add up to 7 bits, not 8"),
        (lambda: hwsim.get_format("e12m3_ieee"), "exponent_bits must be a whole number from 0 to 11"),
        (lambda: hwsim.get_format("e11m4_fn"), "beyond float64's range"),
        (lambda: hwsim.get_format("e8m24_ieee"), "at most 32 bits"),
        (lambda: hwsim.get_format("e1m0_ieee"), "too few bits"),
        (lambda: hwsim.get_format("posit32_6"), r"reaches 2\*\*1920"),
        (lambda: hwsim.get_format("mxfp5"), "did you mean 'mxfp"),
        (lambda: hwsim.get_format("mxfp4_block4_fp16"), "cannot be a part of another"),
        (lambda: hwsim.get_format("fp4_e2m1").decode([3, 16]), r"codes\[1\] = 16 is no code of fp4_e2m1"),
        (lambda: hwsim.get_format("ternary").decode(2), "ternary leaves out"),
        (lambda: hwsim.get_format("fp4_e2m1").encode([7], saturate=False), r"x\[0\] = 7 is outside fp4_e2m1"),
        (lambda: hwsim.get_format("bf16").encode(1, "stochastic", random_bits=0), "random_bits must be from 1"),
        (lambda: hwsim.quantize([1, np.nan], "nvfp4"), r"x\[1\] = nan, so no scale"),
        (lambda: hwsim.quantize([np.nan], "int4_block4_uint8"), "scales of int4_block4_uint8 have no NaN"),
        (lambda: hwsim.quantize([1], "mxfp4", calibration="mse"), "by its own rule"),
        (lambda: hwsim.quantize([1], "mxfp4", scale=3), "= 3.0 is not a value of e8m0"),
        (lambda: hwsim.quantize([1], "mxfp4", tensor_scale=2), "takes no tensor_scale"),
        (lambda: hwsim.quantize([1], "mxfp4", scale_rule=lambda amax: -amax), "a scale is positive"),
        (lambda: hwsim.quantize([1], "int8", scale_rule="ceil"), "scales of a block format"),
        (lambda: hwsim.quantize([1], "nf4", symmetric=False), "take a zero point"),
        (lambda: hwsim.pack([1, 64], 6), r"codes\[1\] = 64 is not an unsigned pattern of 6 bits"),
        (lambda: hwsim.pack(np.float32([2**32]), 32), "not an unsigned pattern"),
        (lambda: hwsim.pack([1.5], 6), "not an unsigned pattern"),
        (lambda: hwsim.pack([1], 6, "big"), "choose from msb, lsb"),
        (lambda: hwsim.unpack(b"abc", 6, 5), "from 0 to 4, not 5"),
        (lambda: hwsim.unpack(b"abc", 16), "end in the middle"),
        (lambda: hwsim.to_torch([1], "nf4"), "torch has no type"),
        (lambda: hwsim.to_numpy(np.uint8([16]), "fp4_e2m1"), "no code of fp4_e2m1"),
        (lambda: hwsim.codes_of(np.zeros(1)), "no format has the layout of float64"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        call()
