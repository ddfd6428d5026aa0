"""Random specs and full-range operands."""

import numpy as np
from hypothesis import strategies as st

import hwsim
from hwsim.arith.modes import Rounding
from hwsim.arith.tile import instruction_sets
from hwsim.spec import load_spec

KERNELS = instruction_sets()
ROUNDINGS = [mode.value for mode in Rounding]
fixed_roundings = st.sampled_from([mode for mode in ROUNDINGS if mode != "stochastic"])
overflows = st.sampled_from(["saturate", "wrap"])
generators = st.integers(0, 2**32).map(np.random.default_rng)


def unchecked_chip(preset, settings, kernels="vector"):
    """It takes keys that do nothing, as random settings have them, which `hwsim.accelerator` would refuse."""
    return hwsim.Accelerator(load_spec(preset).updated(settings), kernels)


@st.composite
def formats(draw, max_bits=32):
    bits = draw(st.sampled_from([b for b in (8, 4, 1, 12, 16, 32) if b <= max_bits]) | st.integers(1, max_bits))
    narrow = bits > 1 and draw(st.sampled_from([False, False, False, True]))
    return hwsim.IntegerFormat(bits, draw(st.booleans()), narrow, draw(st.sampled_from([0, 0, 0, 3])))


def widths_near(bits):
    """Mostly widths that some sums overflow and others do not."""
    near = st.integers(-4, 6).map(lambda offset: min(max(bits + offset, 2), 64))
    return st.one_of(near, near, st.integers(2, 64), st.sampled_from([31, 32, 33, 63, 64]))


@st.composite
def datapaths(draw, plain=False, max_bits=32):
    """Overrides of `int8`. A plain one has exact products and one register, which the paired kernel takes."""
    a, b = draw(formats(10 if plain else max_bits)), draw(formats(10 if plain else max_bits))
    product_bits = a.bits + b.bits
    settings = {
        "inputs.format": a.name,
        "weights.format": b.name,
        "array.rows": draw(st.integers(1, 20)),
        "array.dataflow": draw(st.sampled_from(["ws", "os", "is"])),
        "zero_points": draw(st.sampled_from(["subtract", "fold"])),
        "tree.size": draw(st.sampled_from([1, 1, 2, 3, 4, 7, 64])),
        "accumulator.bits": draw(widths_near(product_bits)),
        "accumulator.overflow": draw(overflows),
        "bias.position": draw(st.sampled_from(["first", "last", "output"])),
        "bias.bits": draw(st.just(64) | widths_near(product_bits)),
        "convolution.order": "".join(draw(st.permutations("hwc"))),
        "convolution.channel_block": draw(st.none() | st.integers(1, 5)),
        "requantize.readout_shift": draw(st.sampled_from([0, 0, 2, -3])),
    }
    if plain:
        return settings
    point = a.fraction_bits + b.fraction_bits
    if draw(st.booleans()):
        settings |= {
            "product.drop_bits": draw(st.integers(0, product_bits // 2)),
            "product.rounding": draw(fixed_roundings),
        }
        point -= settings["product.drop_bits"]
    if draw(st.booleans()):
        settings |= {"product.bits": draw(widths_near(product_bits - 4)), "product.overflow": draw(overflows)}
    levels = ["accumulator"]
    if draw(st.booleans()):
        levels.insert(0, "partial")
        settings |= {
            "partial.bits": draw(widths_near(product_bits - 1)),
            "partial.overflow": draw(overflows),
            "partial.terms": draw(st.none() | st.integers(1, 9)),
        }
    for level in levels:
        if draw(st.integers(0, 3)) == 0:
            point += draw(st.integers(-5, 5))
            settings |= {f"{level}.fraction_bits": point, f"{level}.rounding": draw(fixed_roundings)}
    return settings


def full_range(rng, low, high, shape):
    """Uniform over the whole range, or crowded at its ends, where overflow lives."""
    uniform = rng.integers(low, high, shape, endpoint=True)
    ends = rng.choice([low, high, low, high, 0] if rng.random() < 0.5 else [high], shape)
    return np.where(rng.random(shape) < rng.choice([0, 0.3, 1]), ends, uniform)


def operand(rng, fmt, shape, k_axes):
    """A QTensor with no zero point, one, or one for each vector along k."""
    fmt = hwsim.get_format(fmt)
    per_vector = tuple(1 if axis - len(shape) in k_axes else n for axis, n in enumerate(shape))
    zero = [0, 0, *(full_range(rng, fmt.low, fmt.high, size) for size in ((), per_vector))][rng.integers(4)]
    return hwsim.QTensor(fmt.from_storage(full_range(rng, fmt.low, fmt.high, shape)), fmt, 1.0, zero)


def start_values(rng, spec, shape):
    """A c that float64 holds exactly, or None."""
    if rng.random() < 0.3:
        return None
    half = 2 ** (min(spec.accumulator.bits, rng.choice([12, 50])) - 1)
    broadcast = tuple(n if rng.random() < 0.6 else 1 for n in shape)
    return np.ldexp(full_range(rng, -half, half - 1, broadcast).astype(float), -spec.fraction_bits.accumulator)
