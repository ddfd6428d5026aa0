"""Random datapaths on real numbers, and operands with subnormals, infinities, NaNs and cancellation."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import hwsim
from tests.support.strategies import ROUNDINGS, fixed_roundings, unchecked_chip

OPERANDS = "fp16 bf16 tf32 fp32 fp8_e4m3 fp8_e5m2 fp8_e4m3fnuz fp4_e2m1 posit8_2 posit16_1 log8_3 nf4 binary int4 uint8"
BLOCKS = "mxfp8_e4m3 mxfp8_e5m2 mxfp4 mxint8 nvfp4 bfp6_5 int4_block3_fp16 nf4_block8_fp32 binary_block4_e4m3"
FLOATS = "fp16 fp32 bf16 fp8_e5m2 fp8_e4m3 fp8_e5m2fnuz e6m9_ieee e8m23_fn e9m22_ieee"
TABLES = "posit8_1 posit12_2 e4m3_ieee_nosub e5m0_ieee"


def one_of(names):
    return st.sampled_from(names.split())


@st.composite
def register(draw, stage, only_floats=False):
    kind = "float" if only_floats else draw(st.sampled_from(["float"] * 4 + ["table", "fixed", "fixed", "exact"]))
    is_sum, settings = (
        stage in ("partial", "accumulator"),
        {"rounding": draw(st.just("nearest_even") | fixed_roundings)},
    )
    if kind == "exact" and stage == "accumulator":
        settings = {"format": "exact"}
    elif kind == "fixed" and is_sum:
        settings |= {"bits": draw(st.integers(4, 70) | st.just(130)), "overflow": draw(one_of("saturate wrap"))}
        settings["fraction_bits"] = draw(st.none() | st.integers(-3, 50) | st.just(settings["bits"] // 2))
    elif kind == "table":
        settings["format"] = draw(one_of(TABLES))
    else:
        settings |= {"format": draw(one_of(FLOATS)), "overflow": draw(one_of("ieee ieee saturate"))}
        settings["flush_subnormals"] = draw(st.sampled_from([False, False, True]))
        if stage == "accumulator" and settings["flush_subnormals"]:
            settings |= {
                "flush_c": draw(one_of("signed positive never")),
                "tininess": draw(one_of("result after_rounding")),
            }
        if is_sum and draw(st.booleans()):
            settings |= {"rounding": draw(st.sampled_from(ROUNDINGS[::-1])), "random_bits": draw(st.integers(1, 27))}
    return {f"{stage}.{key}": value for key, value in settings.items()}


@st.composite
def fused_stages(draw):
    settings = {
        key: draw(st.booleans()) for key in ("exact_groups", "product_overflow", "always_to_infinity", "negative_zero")
    }
    settings |= {
        "group_size": draw(st.none() | st.integers(2, 5)),
        "sum_bits": draw(st.integers(1, 12) | st.integers(1, 40)),
        "sum_rounding": draw(fixed_roundings),
        "max_addend_shift": draw(st.none() | st.integers(0, 12)),
    }
    return {f"fused.{key}": value for key, value in settings.items()}


@st.composite
def real_datapaths(draw):
    """Overrides of `fp16` that a spec takes."""
    tree = draw(one_of("lone lone exact exact rounded fused fused"))
    names = one_of("fp8_e4m3 fp8_e5m2") if tree == "fused" and draw(st.booleans()) else one_of(OPERANDS)
    names = names | one_of(BLOCKS) if draw(st.integers(0, 2)) == 0 else names
    settings = {"inputs.format": draw(names), "weights.format": draw(names), "inputs.symmetric": True}
    settings["tree.size"] = 1 if tree == "lone" else draw(st.sampled_from([2, 3, 4, 7, 16, 32]))
    if not {settings["inputs.format"], settings["weights.format"]} & set(BLOCKS.split()):
        settings["tree.order"] = draw(st.sampled_from([None, None, "1 0", "3 0 4 2 1"]))
    settings |= {
        "tree.signed_zero": draw(st.sampled_from([True, True, False])),
        "convolution.order": draw(one_of("hwc whc")),
        "convolution.channel_block": draw(st.none() | st.integers(1, 5)),
    }
    has_partial = draw(st.integers(0, 3)) == 0
    if has_partial:
        settings |= draw(register("partial", tree == "fused")) | {"partial.terms": draw(st.none() | st.integers(1, 20))}
    settings |= draw(register("accumulator", tree == "fused" and not has_partial))
    if tree == "fused":
        settings |= {
            "fused.alignment_bits": draw(st.integers(0, 15) | st.integers(0, 45)),
            "fused.rounding": draw(st.just("toward_zero") | fixed_roundings),
            "fused.normalize": draw(st.booleans()),
            "fused.addend": draw(one_of("early early late")),
            "fused.result_bits": draw(st.none() | st.integers(1, 23)),
            "fused.exponent_floor": draw(st.none() | st.integers(-8, 0)),
        }
        settings |= draw(st.just({}) | fused_stages())
    elif draw(st.integers(0, 3)) == 0:
        settings |= draw(register("product"))
    elif draw(st.integers(0, 7)) == 0:
        settings["product.multiplier"] = "mitchell"
    if tree == "rounded":
        settings |= draw(register("tree"))
    for port in ("inputs", "weights"):
        if "fp" in settings[f"{port}.format"][:4] and "bfp" not in settings[f"{port}.format"]:
            settings[f"{port}.flush_subnormals"] = draw(st.sampled_from([False, False, False, True]))
            settings[f"{port}.flush_to_positive"] = draw(st.booleans())
    try:
        return unchecked_chip("fp16", settings).spec
    except hwsim.HwsimError:
        assume(False)


def real_operand(rng, fmt, shape, k_axis, specials):
    """Any codes; or numbers near 1, many of them zero; or a few values of either sign, which cancel and tie."""
    element = getattr(fmt, "element", fmt)
    anything = rng.integers(1 << fmt.bits, size=shape)
    near_one = element.encode(rng.normal(size=shape) * (rng.random(shape) < 0.7) * 2.0 ** rng.integers(-9, 3))
    few = element.decode(rng.choice(np.append(anything, 0) if rng.random() < 0.3 else np.append(near_one, 0), 3))
    few = element.encode(rng.choice(np.where(np.isfinite(few), few, 1), shape) * rng.choice([-1, 1], shape))
    codes = [anything, near_one, near_one, few][rng.integers(4)]
    codes = np.where(np.isfinite(element.decode(codes)), codes, 0)
    odd_ones = [code for code in (*element.infinity_codes, *(element.nan_codes or ())) if code is not None]
    if specials and odd_ones and codes.size:
        codes.flat[rng.integers(codes.size, size=2)] = rng.choice(odd_ones, 2)
    if element is fmt:
        has_zero_point = isinstance(fmt, hwsim.IntegerFormat) and specials
        return hwsim.QTensor(codes, fmt, 1.0, 3 * has_zero_point)
    counts = list(shape)
    counts[k_axis] = -(-counts[k_axis] // fmt.block_size)
    scales = fmt.scale.encode(rng.uniform(0.5, 1, counts) * 2.0 ** rng.integers(-4, 4, counts) ** rng.choice([1, 1, 3]))
    return hwsim.QTensor.from_blocks(codes, fmt, scales, k_axis)


def real_start(rng, spec, shape):
    accumulator = spec.registers.accumulator
    if rng.random() < 0.3:
        return None
    if accumulator.format is not None:
        return real_operand(rng, accumulator.format, shape, 0, rng.random() < 0.2).values
    half = 2 ** (min(accumulator.bits, 20) - 1)
    return np.ldexp(rng.integers(-half, half, shape).astype(float), -min(accumulator.fraction_bits, 200))
