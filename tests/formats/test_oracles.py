"""Formats against other people's implementations: every code, every midpoint, and the numbers beside them."""

from fractions import Fraction

import gfloat
import ml_dtypes
import numpy as np
import pytest
import softposit
import torch
from gfloat import Domain, RoundMode, Signedness
from gfloat import formats as theirs
from scipy.stats import norm
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3, DTYPE_FP6_E3M2

import hwsim
from hwsim.arith.random import rounding_noise, stream_key
from hwsim.formats.catalogue import DTYPES
from hwsim.reference.rounding import round_to_float32


def same(x, y):
    x, y = np.asarray(x, float), np.asarray(y, float)
    return ((x == y) & (np.signbit(x) == np.signbit(y))) | (np.isnan(x) & np.isnan(y))


def all_codes(fmt):
    if fmt.bits <= 16:
        return np.arange(1 << fmt.bits)
    starts = np.append(np.random.default_rng(0).integers(1 << fmt.bits, size=5000), np.arange(512) << (fmt.bits - 9))
    return np.unique(np.add.outer(starts, np.arange(-2, 2)) % (1 << fmt.bits))


def hard_numbers(values, dtype=np.float64):
    """From the oracle's own values: each, each midpoint, the one past the end, and the neighbours of all."""
    rising = np.unique(values[np.isfinite(values)]).astype(float)
    top, gap = rising[-1], rising[-1] - rising[-2]
    past = np.array([top + gap / 2, top + gap, top * 1.5, top * 2, top * 4])
    with np.errstate(over="ignore", under="ignore"):
        marks = np.concatenate([rising, rising[:-1] / 2 + rising[1:] / 2, past, -past, [-0.0]]).astype(dtype)
        return np.concatenate([marks, np.nextafter(marks, dtype(np.inf)), np.nextafter(marks, dtype(-np.inf))])


@pytest.mark.parametrize("name", [name for name in DTYPES if "float" in name and name != "float32"])
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_ml_dtypes(name, source):
    fmt, dtype = hwsim.get_format(name), getattr(ml_dtypes, name, None) or np.float16
    codes = all_codes(fmt).astype(f"u{np.dtype(dtype).itemsize}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype).astype(float)
    assert (same(fmt.decode(codes), values)).all()

    has_nan = np.isnan(values).any()
    specials = [np.inf, -np.inf] + [np.nan, -np.nan] * bool(has_nan)  # It turns NaN into −0 where there is none.
    x = np.append(hard_numbers(values, source), np.array(specials, source))
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).view(codes.dtype)
    rounding = "nearest_away" if fmt.name == "e8m0" else "nearest_even"  # Its E8M0 takes ties up.
    np.testing.assert_array_equal(fmt.encode(x, rounding, saturate=not has_nan), expected)


GFLOAT = {
    "fp32": theirs.format_info_binary32,
    "fp16": theirs.format_info_binary16,
    "bf16": theirs.format_info_bfloat16,
    "e8m0": theirs.format_info_ocp_e8m0,
    "fixed8_6": theirs.format_info_ocp_int8,
    **{name: getattr(theirs, f"format_info_ocp_{name}") for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")},
    **{
        info.name: info
        for bits in (3, 4, 6, 8, 10)
        for precision in range(1, bits)
        for sign in Signedness
        for domain in Domain
        for info in [theirs.format_info_p3109(bits, precision, sign, domain)]
    },
}
GFLOAT_MODES = {
    "nearest_even": RoundMode.TiesToEven,
    "nearest_away": RoundMode.TiesToAway,
    "toward_zero": RoundMode.TowardZero,
    "floor": RoundMode.TowardNegative,
    "ceil": RoundMode.TowardPositive,
    "stochastic": RoundMode.StochasticFastest,
}


@pytest.mark.parametrize("name", GFLOAT)
def test_gfloat(name):
    fmt, info = hwsim.get_format(name), GFLOAT[name]
    codes = all_codes(fmt)
    values = gfloat.decode_ndarray(info, codes)
    assert same(fmt.decode(codes), values).all()

    x = hard_numbers(values)
    if not info.is_signed:  # There gfloat leaves numbers below the range as they are, or encodes them as NaN.
        x = x[(x >= info.min) & ~np.signbit(x)]
    for rounding, mode in GFLOAT_MODES.items():
        draws = rounding_noise(stream_key(5), x.shape, 12) >> 20
        if rounding == "stochastic" and name == "fixed8_6":
            continue  # Two's complement adds the draw to the signed number, and gfloat to the magnitude.
        for saturate in (True, False) if info.num_nans else (True,):
            with np.errstate(all="ignore"):
                expected = gfloat.round_ndarray(info, x, mode, saturate, draws, 12)
            found = fmt.decode(fmt.encode(x, rounding, saturate, seed=5, random_bits=12))
            for i in np.flatnonzero(~same(found, expected)):
                # gfloat adds the draw in float64, which can round a sum that is just short of a step up to it.
                assert rounding == "stochastic"
                inner, outer, number = (abs(Fraction(v)) for v in (found[i], expected[i], x[i]))
                assert 0 < outer - number - (outer - inner) * Fraction(int(draws[i]), 1 << 12) < outer / 2**52


def softposit_code(x, bits, es):
    if es == 2:
        return softposit.convertDoubleToPX2(x, bits).v >> (32 - bits)
    return {8: softposit.convertDoubleToP8, 16: softposit.convertDoubleToP16}[bits](x).v


def softposit_value(code, bits, es):
    name = "_2" if es == 2 else bits
    posit = getattr(softposit, f"posit{name}_t")()
    posit.v = code << (32 - bits) * (es == 2)
    return getattr(softposit, "convertPX2ToDouble" if es == 2 else f"convertP{bits}ToDouble")(posit)


@pytest.mark.parametrize(("bits", "es"), [(8, 0), (16, 1), *((bits, 2) for bits in (3, 4, 5, 6, 8, 11, 16, 24, 32))])
def test_softposit(bits, es):
    fmt = hwsim.get_format(f"posit{bits}_{es}")
    codes = np.setdiff1d(all_codes(fmt), [1 << (bits - 1)])
    values = np.array([softposit_value(code, bits, es) for code in codes.tolist()])
    assert same(fmt.decode(codes), values).all()

    # Where exponent bits are cut off, ties lie at powers of two.
    powers = np.ldexp([[1.0], [-1.0]], np.arange(-130, 130)).ravel()
    x = np.concatenate([hard_numbers(values), hard_numbers(powers), [np.inf, np.nan]])
    np.testing.assert_array_equal(fmt.encode(x, saturate=False), [softposit_code(v, bits, es) for v in x.tolist()])


def test_nf4_is_the_normal_distributions_quantiles():
    sides = [sign * norm.ppf(np.linspace(0.9677083, 0.5, count + 1)[:-1]) for sign, count in ((1, 8), (-1, 7))]
    quantiles = np.sort(np.concatenate([*sides, [0]]))
    np.testing.assert_allclose(hwsim.get_format("nf4").value_table, quantiles / quantiles[-1], atol=3e-7)


def blocks_of_many_sizes(rows, coarse=False):
    """Coarse numbers, as in a bfloat16 checkpoint, often fall on ties."""
    x = torch.randn(rows, 64) * 2.0 ** torch.randint(-20, 20, (rows, 1))
    return x.bfloat16().float() if coarse else x


@pytest.mark.parametrize("info", theirs.all_block_formats, ids=lambda info: info.name)
@pytest.mark.parametrize("rounding", ["nearest_even", "nearest_away", "floor"])
def test_mx_equals_gfloat(info, rounding):
    x = torch.cat([blocks_of_many_sizes(40), blocks_of_many_sizes(40, True)]).double().numpy().reshape(-1, 32)
    x[0], x[1], x[2], x[3, 0] = 0, x[1] * 1e-42, x[2] * 1e45, np.inf
    expected = [gfloat.quantize_block(info, row, gfloat.compute_scale_amax, GFLOAT_MODES[rounding]) for row in x]
    assert same(hwsim.quantize(x, info.name, rounding=rounding).dequantize(), expected).all()


TORCHAO = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": DTYPE_FP6_E2M3,
    "mxfp6_e3m2": DTYPE_FP6_E3M2,
    "mxfp4": torch.float4_e2m1fn_x2,
}


@pytest.mark.parametrize("name", TORCHAO)
@pytest.mark.parametrize(("rule", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
def test_mx_equals_torchao(name, rule, mode):
    x = torch.cat([blocks_of_many_sizes(4000), blocks_of_many_sizes(4000, True)])
    scales, elements = mx_tensor.to_mx(x, TORCHAO[name], 32, mx_tensor.ScaleCalculationMode[mode])
    q = hwsim.quantize(x, name, scale_rule=rule)
    np.testing.assert_array_equal(q.scale_codes, scales.view(torch.uint8))
    assert hwsim.pack(q.codes, 4 if name == "mxfp4" else 8, "lsb") == elements.view(torch.uint8).numpy().tobytes()
    np.testing.assert_array_equal(
        q.dequantize(np.float32), mx_tensor.to_dtype(elements, scales, TORCHAO[name], 32, x.dtype)
    )


def test_torchao_halves_tiny_mx_blocks():
    """It divides by 2**-126 and stores 2**-127."""
    x = torch.full((1, 32), 2.0**-124)
    scales, elements = mx_tensor.to_mx(x, torch.float8_e4m3fn, 32)
    assert (mx_tensor.to_dtype(elements, scales, torch.float8_e4m3fn, 32, x.dtype) == x / 2).all()
    np.testing.assert_array_equal(hwsim.quantize(x, "mxfp8_e4m3").dequantize(), x)


def torchaos_nvfp4(x):
    outer = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    scales, packed = nvfp4_tensor.nvfp4_quantize(x, 16, outer)
    return outer.item(), scales.view(torch.uint8).numpy(), hwsim.unpack(packed, 4, order="lsb").reshape(x.shape)


@pytest.mark.parametrize("coarse", [False, True])
def test_nvfp4_torchao_equals_torchao_on_any_block(coarse):
    x = torch.cat([blocks_of_many_sizes(4000, coarse), torch.zeros(1, 64)])
    q, (outer, scales, codes) = hwsim.quantize(x, "nvfp4_torchao"), torchaos_nvfp4(x)
    assert q.tensor_scale == outer
    np.testing.assert_array_equal(q.scale_codes, scales)
    np.testing.assert_array_equal(q.codes, codes)


@pytest.mark.parametrize("coarse", [False, True])
def test_nvfp4_differs_from_torchao_only_where_that_rounds_twice(coarse):
    x = torch.randn(4000, 256)
    x = x.bfloat16().float() if coarse else x
    q, (outer, scales, codes) = hwsim.quantize(x, "nvfp4"), torchaos_nvfp4(x)
    assert q.tensor_scale == outer == round_to_float32(Fraction(x.abs().max().item()) / (6 * 448))

    def assert_ours_is_nearer(fmt, exact, ours, other):
        near, far = (abs(exact - Fraction(float(fmt.decode(code)))) for code in (ours, other))
        assert 0 <= far - near < abs(exact) / 2**20

    amax, is_same_scale = x.abs().reshape(4000, -1, 16).amax(-1), q.scale_codes == scales
    for at in zip(*np.nonzero(~is_same_scale), strict=True):
        assert_ours_is_nearer(
            q.format.scale, Fraction(amax[at].item()) / 6 / Fraction(outer), q.scale_codes[at], scales[at]
        )
    for i, j in zip(*np.nonzero((q.codes != codes) & q.spread(is_same_scale)), strict=True):
        assert_ours_is_nearer(
            q.format, Fraction(x[i, j].item()) / Fraction(q.scale[i, j // 16]), q.codes[i, j], codes[i, j]
        )
    assert np.mean(q.codes != codes) < (0.01 if coarse else 1e-4)


def test_torchao_loses_tiny_and_all_zero_nvfp4_blocks():
    """It uses no subnormal scale, and divides by a tensor scale of zero."""
    x = torch.tensor([[2688.0] * 16, [2.0**-9] * 16])
    assert not torchaos_nvfp4(x)[2][1].any()
    np.testing.assert_array_equal(hwsim.quantize(x, "nvfp4").dequantize(), x)
    assert np.isnan(hwsim.get_format("e4m3").decode(torchaos_nvfp4(0 * x)[1])).all()
    assert not hwsim.quantize(0 * x, "nvfp4").dequantize().any()
