"""The families, the formats that have names of their own, and the names that other libraries give them."""

from functools import cache

from hwsim.formats.base import Format
from hwsim.formats.blocks import BlockFormat, Float32BlockFormat
from hwsim.formats.codebooks import Codebook
from hwsim.formats.floats import FloatFormat
from hwsim.formats.integer import IntegerFormat
from hwsim.formats.posits import PositFormat
from hwsim.formats.powers import LogFormat, PowerSumFormat

FAMILIES: dict[str, type[Format]] = {
    "codebook": Codebook,
    "float": FloatFormat,
    "integer": IntegerFormat,
    "posit": PositFormat,
    "log": LogFormat,
    "powers": PowerSumFormat,
    "block": BlockFormat,
}
"""By their names in a spec. One with `from_name` also makes formats from names that spell out their parameters."""

# Quantiles of the normal distribution in float32 (Dettmers et al., 2023, "QLoRA").
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

DTYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float8_e4m3fnuz": "fp8_e4m3fnuz",
    "float8_e5m2fnuz": "fp8_e5m2fnuz",
    "float8_e4m3b11fnuz": "e4m3b11_fnuz",
    "float8_e4m3": "e4m3_ieee",
    "float8_e3m4": "e3m4_ieee",
    "float8_e5m3fnu": "ue5m3_fn",
    "float8_e8m0fnu": "e8m0",
    "float6_e2m3fn": "fp6_e2m3",
    "float6_e3m2fn": "fp6_e3m2",
    "float4_e2m1fn": "fp4_e2m1",
    **{name: name for bits in (1, 2, 4, 8, 16, 32) for name in (f"int{bits}", f"uint{bits}")},
}
"""The types of numpy, ml_dtypes and torch that hold one code in each element."""

ALIASES = {
    **{dtype: name for dtype, name in DTYPES.items() if dtype != name},
    **{"half": "fp16", "float": "fp32", "binary16": "fp16", "binary32": "fp32", "tensorfloat32": "tf32"},
    **{"e4m3": "fp8_e4m3", "e5m2": "fp8_e5m2", "e2m3": "fp6_e2m3", "e3m2": "fp6_e3m2", "e2m1": "fp4_e2m1"},
    **{"fp8_e4m3fn": "fp8_e4m3", "fp4": "fp4_e2m1", "float4_e2m1fn_x2": "fp4_e2m1", "ue8m0": "e8m0"},
    **{"fp6_e2m3fn": "fp6_e2m3", "fp6_e3m2fn": "fp6_e3m2", "fp4_e2m1fn": "fp4_e2m1"},
    **{"e2m3fn": "fp6_e2m3", "e3m2fn": "fp6_e3m2", "e2m1fn": "fp4_e2m1"},
    **{"mxfp8": "mxfp8_e4m3", "mxfp6": "mxfp6_e2m3", "mxfp4_e2m1": "mxfp4"},
}

PATTERNS = {
    "int8, uint4, int8_narrow": "integers of 1 to 32 bits; a narrow one leaves out its outermost code",
    "fixed8_4, ufixed8_4": "fixed point: bits, fraction bits",
    "sm8, sm8_4": "sign and magnitude: bits, fraction bits",
    "e3m4_ieee, ue5m3b12_fn": "floats: [u]eXmY[bBIAS]_{ieee,fn,fnuz,p3109,finite}[_nosub,_nozero]",
    "p3109_k8p4se, binary8p4": "IEEE P3109: bits, precision, signed or unsigned, extended or finite",
    "posit8_2": "posits: bits, es",
    "log8_3, ulog8_3": "logarithmic: bits, fraction bits",
    "pot4, apot5_2, upot4": "powers of two, and their sums: bits, terms",
    "bfp8_16": "block floating point: bits of a sign-magnitude element, block size",
    "int4_block128_fp16": "any block format: ELEMENT_blockSIZE_SCALE[+TENSORSCALE][_floor,_ceil,_nearest]",
}
"""Families whose names spell out their parameters."""

LISTED_EXAMPLES = ("int8", "uint8", "int4", "posit8_2")
USUAL_RIVALS = (
    "bf16",
    *("int8", "fp8_e4m3", "fp8_e5m2", "posit8_1", "mxint8", "mxfp8_e4m3", "mxfp6_e2m3"),
    *("int4", "nf4", "fp4_e2m1", "mxfp4", "nvfp4"),
)


@cache
def named_formats() -> dict[str, Format]:
    fp32, e8m0 = FloatFormat(8, 23, name="fp32"), FloatFormat(8, 0, "fn", signed=False, zero=False, name="e8m0")
    e4m3, e5m2 = FloatFormat(4, 3, "fn", name="fp8_e4m3"), FloatFormat(5, 2, name="fp8_e5m2")
    e2m3, e3m2, e2m1 = (
        FloatFormat(e, m, "finite", name=f"fp{1 + e + m}_e{e}m{m}") for e, m in ((2, 3), (3, 2), (2, 1))
    )
    formats = [
        *(fp32, FloatFormat(8, 10, name="tf32"), FloatFormat(5, 10, name="fp16"), FloatFormat(8, 7, name="bf16")),
        *(e4m3, e5m2, FloatFormat(4, 3, "fnuz", name="fp8_e4m3fnuz"), FloatFormat(5, 2, "fnuz", name="fp8_e5m2fnuz")),
        *(e2m3, e3m2, e2m1, e8m0),
        Codebook(_NF4, "nf4"),
        Codebook((-1, 1), "binary"),
        IntegerFormat(2, narrow=True, name="ternary"),
        *(BlockFormat(element, e8m0, name=f"mx{element}") for element in (e4m3, e5m2, e2m3, e3m2)),
        BlockFormat(e2m1, e8m0, name="mxfp4"),
        BlockFormat(IntegerFormat(8, fraction_bits=6), e8m0, name="mxint8"),
        BlockFormat(e2m1, e4m3, 16, tensor_scale=fp32, name="nvfp4"),
        Float32BlockFormat(e2m1, e4m3, 16, tensor_scale=fp32, name="nvfp4_torchao"),
    ]
    return {fmt.name: fmt for fmt in formats}
