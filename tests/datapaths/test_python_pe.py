"""A Python PE, compiled, equals its reference and the built-in datapath that it imitates."""

import inspect
import math
import pickle
import runpy
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.datapaths import datapath_of
from hwsim.datapaths.gather import Window
from hwsim.datapaths.plan import NOTHING
from hwsim.errors import OperandError, SpecError
from hwsim.spec import load_spec
from tests.support import python_pes
from tests.support.float_strategies import real_operand, real_start
from tests.support.python_pes import signed
from tests.support.strategies import formats, full_range, generators, operand, overflows, start_values

EXAMPLES = Path(__file__).parents[2] / "examples" / "pe"
INT8, FP16 = load_spec("int8"), load_spec("fp16")
around_the_pe = st.fixed_dictionaries(
    {
        "bias.position": st.sampled_from(["first", "last", "output"]),
        "bias.bits": st.sampled_from([64, 32, 12]),
        "convolution.order": st.sampled_from(["hwc", "chw", "whc"]),
        "convolution.channel_block": st.none() | st.integers(1, 4),
    }
)
MATMULS = [((3, 7), (7, 5)), ((2, 2, 4), (2, 4, 3)), ((2, 1, 2, 5), (3, 5, 1)), ((5,), (5, 2)), ((2, 3, 4), (4,))]
MATMULS += [((7,), (7,)), ((0, 3), (3, 2)), ((2, 0), (0, 3)), ((2, 3), (3, 0)), ((1, 2), (2, 300))]


@st.composite
def layouts(draw):
    """The operands' shapes and summed axes, a window or None, and the groups."""
    if draw(st.booleans()):
        a, b = draw(st.sampled_from(MATMULS))
        return (a, (-1,)), (b, (-min(len(b), 2),)), None, 1
    groups, channels, filters = (draw(st.integers(1, most)) for most in (2, 3, 2))
    size, stride, padding = (draw(st.tuples(*[st.integers(low, low + 1)] * 2)) for low in (1, 1, 0))
    images, weights = (2, groups * channels, 3, 3), (groups * filters, channels, *size)
    window = Window.of(size, stride, padding, draw(st.integers(1, 2)))
    return (images, (-3, -2, -1)), (weights, (-3, -2, -1)), window, groups


def run(spec, kernels, a, b, window, groups, *loaded):
    isa = hwsim.Accelerator(spec, kernels).backend.isa
    assert datapath_of(spec).kernels
    return datapath_of(spec).plan(b, isa, "", window, groups)(a, *loaded)


def check_integers(spec, pe, paths, rng, layout):
    *shapes, window, groups = layout
    a, b = (operand(rng, port.format, *x) for port, x in zip((spec.inputs, spec.weights), shapes, strict=True))
    given = a, b, window, groups
    shape = run(spec, "reference", *given).shape
    c = start_values(rng, spec, shape)
    bias = full_range(rng, -(1 << 40), 1 << 40, tuple(n if rng.random() < 0.5 else 1 for n in shape))
    loaded = datapath_of(spec).start(0 if c is None else c), np.asarray(bias >> rng.choice([0, 25, 35]))
    expected = run(spec, "reference", *given, *loaded)
    results = [run(spec.updated({"pe.model": pe}), path, *given, *loaded) for path in paths]
    for result in results:
        np.testing.assert_array_equal(result.registers, expected.registers, strict=True)
        np.testing.assert_array_equal(result.dequantize(), expected.dequantize())
        assert result.sums.overflows == results[0].sums.overflows
    if not expected.overflows and spec.fraction_bits.accumulator >= spec.fraction_bits.exact_product:
        assert results[0].inexact == 0


def integer_spec(a, b, size, bits, overflow, point=None):
    keys = {"inputs.format": a, "weights.format": b, "tree.size": size, "zero_points": "fold"}
    return INT8.updated(
        keys | {"accumulator.bits": bits, "accumulator.overflow": overflow, "accumulator.fraction_bits": point}
    )


@settings(max_examples=40)
@given(formats(), formats(), st.integers(1, 5), st.integers(8, 64), overflows, around_the_pe, generators, layouts())
def test_the_reference_equals_the_integer_datapath(a, b, size, bits, overflow, keys, rng, layout):
    spec = integer_spec(a.name, b.name, size, bits, overflow).updated(keys)
    check_integers(spec, python_pes.imitation(spec), ["reference"], rng, layout)


@cache
def compiled_once(*shape):
    return (spec := integer_spec(*shape)), python_pes.imitation(spec)


@pytest.mark.parametrize("shape", [("uint8", "int4", 3, 8, "wrap", -2), ("uint32", "int32", 1, 64, "saturate")])
@settings(max_examples=20)
@given(around_the_pe, generators, layouts())
def test_compiled_code_equals_the_integer_datapath(shape, keys, rng, layout):
    spec, pe = compiled_once(*shape)
    check_integers(spec.updated(keys), pe, ["vector", "reference"], rng, layout)


FMA = FP16.updated({"accumulator.format": "fp16"})


@settings(max_examples=20)
@given(generators, layouts())
def test_an_fma_equals_the_float_datapath(rng, layout):
    *shapes, window, groups = layout
    a, b = (real_operand(rng, hwsim.get_format("fp16"), shape, 0, rng.random() < 0.3) for shape, _ in shapes)
    given = a, b, window, groups
    c = real_start(rng, FMA, run(FMA, "reference", *given).shape)
    loaded = (NOTHING, np.array(rng.normal())) if c is None else (datapath_of(FMA).start(c),)
    expected = run(FMA, "reference", *given, *loaded)
    fast, slow = (
        run(FMA.updated({"pe.model": python_pes.fp16_fma}), x, *given, *loaded) for x in ("vector", "reference")
    )
    np.testing.assert_array_equal(fast.codes, slow.codes, strict=True)
    np.testing.assert_array_equal(np.where(np.isnan(fast.values), expected.codes, fast.codes), expected.codes)
    assert fast.nans == expected.nans
    assert fast.inexact == slow.inexact


def test_a_nan_keeps_its_payload_and_one_rounding_is_exact():
    chip = hwsim.Accelerator(FMA.updated({"pe.model": python_pes.fp16_fma}))
    a = hwsim.QTensor([[0xFD23, 0], [0x7BFF, 0], [0x7C00, 0], [0x3C01, 0], [0x6800, 0x3C00]], "fp16")
    result = chip.matmul(a, [[1.5], [1]], 1)
    assert result.codes.ravel().tolist() == [0xFD23, 0x7C00, 0x7C00, 0x4101, 0x6A00]
    assert result.inexact == 1  # 1 + 3072 + 1 is a value, and each step rounds down to 3072.
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.inexact, copy.overflows, copy.underflows, copy.codes.tolist()) == (
        1,
        None,
        None,
        result.codes.tolist(),
    )


@settings(max_examples=8)
@given(generators, st.sampled_from([((2, 45), (45, 3)), ((2, 1, 64), (2, 64, 2)), ((1, 38, 2, 2), (2, 38, 2, 1))]))
def test_a_class_keeps_a_wide_state_under_block_scales(rng, shapes):
    fmt, is_convolution = hwsim.get_format("mxfp8_e4m3"), len(shapes[0]) == 4

    def blocks(shape, axis):
        counts = np.add.reduceat(np.zeros(shape), range(0, shape[axis], 32), axis).shape
        codes = rng.integers(0x7F, size=shape) | rng.integers(2, size=shape) << 7
        return hwsim.QTensor.from_blocks(codes, fmt, rng.integers(115, 136, counts), axis)

    a, b = map(blocks, shapes, (1, 1) if is_convolution else (-1, -2))
    exact = FP16.updated({"inputs.format": fmt.name, "weights.format": fmt.name, "accumulator.format": "exact"})
    keys = {"accumulator.format": None, "accumulator.bits": 48, "accumulator.fraction_bits": 4, "tree.size": 4}
    own = exact.updated(keys | {"pe.model": python_pes.MxDot, "accumulator.overflow": "saturate"})
    expected, *results = (
        chip.conv2d(a, b, -2.5, padding=1) if is_convolution else chip.matmul(a, b, -2.5)
        for chip in map(hwsim.Accelerator, (exact, own, own), ("reference", "vector", "reference"))
    )
    shift = exact.fraction_bits.accumulator - 4
    rounded = [python_pes.clamped(python_pes.shifted_to_even(x, shift), 48) for x in expected.registers.flat]
    for result in results:
        assert result.registers.ravel().tolist() == rounded


@pytest.mark.parametrize("kernels", ["vector", "reference"])
def test_only_the_weights_have_scales_by_group(kernels):
    rng = np.random.default_rng(0)
    a, codes, scales = (
        rng.integers(-128, 128, (3, 11)),
        rng.integers(16, size=(11, 2)),
        2.0 ** rng.integers(-8, 4, (3, 2)),
    )
    b = hwsim.QTensor(codes, "int4", scales, block=(4, 1))
    keys = {"weights.format": "int4", "weights.granularity": 4, "tree.size": 2, "accumulator.fraction_bits": 8}
    keys |= {"inputs.symmetric": True, "inputs.dynamic": True, "pe.model": python_pes.by_group}
    result = hwsim.accelerator("int8", keys, kernels=kernels).matmul(a, b)
    np.testing.assert_array_equal(result.values, a @ b.dequantize())
    assert result.inexact == 0


def test_an_idle_multiplier_needs_a_zero_in_one_operand():
    def by_sign(acc, a, b):
        return acc + sum(signed(x, 8) * values[w] for x, w in zip(a, b, strict=True))

    values = hwsim.get_format("binary").value_table.astype(int)
    keys = {"pe.model": by_sign, "weights.format": "binary", "tree.size": 2, "inputs.symmetric": True}
    assert hwsim.accelerator("int8", keys, kernels="reference").matmul([5, 6, 9], [1, -1, -1]).values == -10
    with pytest.raises(OperandError, match="needs a zero for its idle multipliers"):
        hwsim.accelerator("int8", keys | {"inputs.format": "binary"}, kernels="reference").matmul([1] * 3, [1] * 3)


def test_a_sum_past_64_bits_is_inexact():
    spec, pe = compiled_once("uint32", "int32", 1, 64, "saturate")
    a, b = [[2**32 - 1] * 2, [1, 1]], [2**31 - 1] * 2
    assert hwsim.Accelerator(spec.updated({"pe.model": pe})).matmul(a, b).inexact == 1


def test_threads_share_a_pe(use_threads):
    use_threads(3)
    spec, pe = compiled_once("uint8", "int4", 3, 8, "wrap", -2)
    rng, chip = np.random.default_rng(0), hwsim.Accelerator(spec.updated({"pe.model": pe}))
    a, b = rng.integers(256, size=(3, 90, 40)), rng.integers(-8, 8, (40, 260))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda rows: chip.matmul(rows, b).values, a))
    np.testing.assert_array_equal(found, hwsim.Accelerator(spec).matmul(a, b).values)


def test_the_outlier_victim_example_zeroes_the_neighbour_of_an_outlier():
    runpy.run_path(str(EXAMPLES / "outlier_victim.py"))
    keys = {"pe.model": "outlier_victim", "tree.size": 2, "weights.format": "olive4"}
    weights = np.array([[3, -7], [96, 5], [-1, -12], [16, -24], [0, 32]]).T
    result = hwsim.accelerator("int8", keys, kernels="reference").matmul([-100, 1], weights)
    assert result.values.tolist() == [-307, -9600, -12, -24, 32]
    assert result.inexact == 3


# The guard

CODES = np.arange(256)
UNSIGNED = {"inputs.format": "uint8", "weights.format": "uint8"}


def on_all_codes(pe):
    chip = hwsim.accelerator("int8", UNSIGNED | {"pe.model": pe})
    return chip.matmul(CODES[:, None], CODES[None]).codes


def line_of(pe, text):
    lines, first = inspect.getsourcelines(pe)
    return f"test_python_pe.py, line {first + next(i for i, line in enumerate(lines) if text in line)}:"


def test_each_operator_gives_what_python_does():
    """One pair of codes in 65,536 needs more than 64 bits, so no sample would find it."""

    def operators(acc, a, b):
        x, y, n = a - 128, (b - 128) or 7, b % 70
        mixed = x // y + 3 * (x % y) + 5 * (x >> n) + 7 * ~(a > b) + 11 * x ** (b % 3) + 13 * -x.bit_length()
        mixed += min(x, y, 9) * abs(y) + math.floor(x / y) + sum(divmod(x, y)) + (x, y)[a & 1] + (not x)
        return mixed + (((a << 56) + (b << 48) + 0x10000FFFFFFFFFF) >> 40 if a == 127 and b == 1 else 0)

    expected = [[operators(0, a, b) % 2**32 for b in range(256)] for a in range(256)]
    assert on_all_codes(operators).tolist() == expected


def test_tables_give_python_integers_and_changes_are_seen():
    """The reference is held to the same, since the first outputs are compared with it."""
    table, offsets = np.arange(256, dtype=np.uint8), list(range(-100, 156))

    def looked_up(acc, a, b):
        return (table[a] << 8) - table[b] + offsets[b]

    for _ in range(2):
        table[:] = table[::-1]
        wide = table.astype(int)
        np.testing.assert_array_equal(on_all_codes(looked_up), (wide[:, None] * 256 - wide + offsets) % 2**32)


def too_wide(acc, a, b):
    count = 300 if a == 201 and b == 77 else 0
    return 1 << count >> count


def divides_by_zero(acc, a, b):
    return acc + a // (b + a - 510)


def never_ends(acc, a, b):
    while b & 1 == 0:
        b >>= 1
    return b


def gives_a_float(acc, a, b):
    return acc + a * b / 2


def gives_nothing(acc, a, b):
    acc += a * b


def has_a_generator(acc, a, b):
    total = sum(a >> bit & 1 for bit in range(8))
    return acc + total


def wraps_in_numpy(acc, a, b):
    return np.uint8(a) << 4


def prints_bits(acc, a, b):
    acc += 1
    return acc + int(format(a, "b"))


@pytest.mark.parametrize(
    ("pe", "line", "words"),
    [
        (too_wide, "return", "integers have 128 bits"),
        (divides_by_zero, "return", "ZeroDivisionError"),
        (never_ends, "while", "has not ended after"),
        (gives_a_float, "def", "'float' object"),
        (gives_nothing, "def", "'NoneType' object"),
        (has_a_generator, "sum", "a for loop"),
        (wraps_in_numpy, "def", "and in Python"),
        (prints_bits, "format", "numba cannot compile"),
    ],
)
def test_a_fault_gets_one_line_with_its_place(pe, line, words):
    with pytest.raises(SpecError) as failure:
        on_all_codes(pe)
    message = str(failure.value)
    assert words in message
    assert line_of(pe, line) in message
    assert "\n" not in message


def test_a_block_is_taken_in_reverse_and_summed_as_a_list():
    def digits(acc, a, b):
        for i in reversed(range(2)):
            acc = 10 * acc + a[i]
        return acc + sum([100 * w << i for i, w in enumerate(reversed(b))])

    assert hwsim.accelerator("int8", {"pe.model": digits, "tree.size": 2}).matmul([1, 2], [3, 1]).values == 721


def test_the_decorator_takes_a_name():
    @hwsim.register_pe(name="largest")
    def step(acc, a, b):
        return max(acc, a * b)

    assert hwsim.accelerator("int8", {"pe.model": "largest"}, kernels="reference").matmul([2, 5], [3, 1]).values == 6
    with pytest.raises(SpecError, match="not an instance of object"):
        hwsim.accelerator("int8", {"pe.model": object()})
