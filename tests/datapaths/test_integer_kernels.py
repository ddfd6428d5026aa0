"""Every kernel against the reference, and the reference against numpy and torch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.arith.buffers import flat
from hwsim.arith.clamping import Clamp
from hwsim.datapaths.gather import Window
from hwsim.datapaths.layout import Requantization, Terms
from hwsim.datapaths.plan import ShortCuts
from tests.support.strategies import KERNELS, datapaths, full_range, generators, operand, start_values, unchecked_chip

any_datapath = datapaths() | datapaths(plain=True)
matmul_shapes = st.tuples(
    st.sampled_from([((), ()), ((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (2,)), ((), (2,)), ((0,), ())]),
    st.sampled_from([1, 2, 3, 9, 0]),
    st.sampled_from([1, 2, 5, 17, 33, 64, 65, 131, 0]),
    st.sampled_from([1, 1, 2, 7, 35, 0]),
)


def assert_kernels_equal_reference(chip, call):
    expected = call(chip.using("reference"))
    for kernels in KERNELS:
        result = call(chip.using(kernels))
        np.testing.assert_array_equal(result.registers, expected.registers, strict=False)
        assert result.shape == expected.shape
        assert result.overflows.by_stage == expected.overflows.by_stage
        assert result.observed_bits == expected.observed_bits
        np.testing.assert_array_equal(result.overflow_map(), expected.overflow_map())
        np.testing.assert_array_equal(result.dequantize(), expected.dequantize())
    assert expected.observed_bits <= expected.proven_bits
    assert (expected.overflows["accumulator"] > 0) == (expected.observed_bits > chip.spec.accumulator.bits)


@settings(max_examples=350)
@given(any_datapath, matmul_shapes, generators)
def test_matmul(overrides, shapes, rng):
    (a_batch, b_batch), m, k, n = shapes
    chip = unchecked_chip("int8", overrides)
    a = operand(rng, chip.spec.inputs.format, (*a_batch, m, k), [-1])
    b = operand(rng, chip.spec.weights.format, (*b_batch, k, n), [-2])
    c = start_values(rng, chip.spec, (*np.broadcast_shapes(a_batch, b_batch), m, n))
    assert_kernels_equal_reference(chip, lambda on: on.matmul(a, b, c))


@settings(max_examples=80)
@given(
    st.sampled_from([("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8"), ("int4", "int2"), ("int20", "uint20")]),
    st.sampled_from([2, 9, 15, 16, 16, 17, 32, 41, 62, 63]),
    st.sampled_from(["saturate", "wrap"]),
    st.tuples(st.sampled_from([1, 5, 9]), st.sampled_from([1, 16, 67, 130]), st.sampled_from([2, 16, 35])),
    st.sampled_from([(), (1,)]),
    generators,
)
def test_plain_arrays_on_one_narrow_register(formats, bits, overflow, sizes, batch, rng):
    """Small matrices take the scoreboard's kernel. With a batch axis, up to 16 bits take 16-bit lanes."""
    keys = "inputs.format", "weights.format", "accumulator.bits", "accumulator.overflow"
    chip, (m, k, n) = hwsim.accelerator("int8", dict(zip(keys, (*formats, bits, overflow), strict=True))), sizes
    left, right = map(hwsim.get_format, formats)
    a = np.asarray(full_range(rng, left.low, left.high, (*batch, m, k)), np.int64)
    b = np.asarray(full_range(rng, right.low, right.high, (n, k)), np.int32).T
    c = np.asarray(full_range(rng, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, (m, n)), np.int64)
    start = c if rng.random() < 0.5 else None
    assert_kernels_equal_reference(chip, lambda on: on.matmul(a, b, start))


@settings(max_examples=80)
@given(
    st.sampled_from(["int8", "uint8", "int9", "uint3"]),
    st.sampled_from(["int8", "uint7", "uint8"]),
    st.sampled_from([14, 16, 18, 20, 32]),
    st.sampled_from(["subtract", "fold"]),
    st.sampled_from([1, 1, 3, 80]),
    st.integers(61, 200),
    generators,
)
def test_long_sums_of_operands_that_just_fit_a_byte_or_just_fail_to(left, right, bits, zero_points, tree, k, rng):
    keys = "inputs.format", "weights.format", "accumulator.bits", "zero_points", "tree.size"
    chip = hwsim.accelerator("int8", dict(zip(keys, (left, right, bits, zero_points, tree), strict=True)))
    a, b = operand(rng, left, (1, 9, k), [-1]), operand(rng, right, (k, 3), [-2])
    assert_kernels_equal_reference(chip, lambda on: on.matmul(a, b, 1))


@pytest.mark.parametrize("kernels", ["vector", "reference"])
@pytest.mark.parametrize("shape", [(4, 4), (1, 4, 4)])
def test_registers_leave_room_for_the_callers_own_arithmetic(kernels, shape):
    result = hwsim.accelerator("int8", kernels=kernels).matmul(np.full(shape, 127), np.full((4, 4), -128))
    assert ((result.registers << 40) == (4 * 127 * -128) << 40).all()


def test_a_scoreboard_may_reuse_its_arrays_and_hears_of_bad_ones():
    chip, a = hwsim.accelerator("int8", {"accumulator.bits": 16}), np.full((2, 3), 127)
    b = a.T.copy()
    result = chip.matmul(a, b)
    a[:], b[:] = 0, 0
    assert (result.overflow_map().tolist(), result.proven_bits) == ([[1, 1], [1, 1]], 17)
    for bad in (a + 128, np.full((2, 3), 2**64 - 1, np.uint64)):
        with pytest.raises(hwsim.HwsimError, match=r"a\[0, 0\] = \d+ is not a value of int8"):
            chip.matmul(bad, b)
    with pytest.raises(hwsim.HwsimError, match="not a value of the 16-bit accumulator"):
        chip.matmul(a, b, np.full((2, 2), 2**15))
    with pytest.raises(hwsim.HwsimError, match="overflowed 4 times"):
        hwsim.accelerator(chip, {"accumulator.overflow": "error"}).matmul(a + 127, b + 127)


@st.composite
def convolutions(draw):
    pair = lambda low, high: (draw(st.integers(low, high)), draw(st.integers(low, high)))  # noqa: E731
    groups, channels, filters = draw(
        st.sampled_from([(1, 1, 1), (1, 3, 4), (1, 8, 2), (2, 3, 2), (5, 1, 1), (2, 1, 2)])
    )
    size, dilation, spare = pair(1, 3), pair(1, 2), pair(0, 2)
    image = [(n - 1) * d + 1 + extra for n, d, extra in zip(size, dilation, spare, strict=True)]
    geometry = {"stride": pair(1, 2), "padding": pair(0, 1), "dilation": dilation, "groups": groups}
    return (
        (draw(st.sampled_from([1, 2, 2, 0])), groups * channels, *image),
        (groups * filters, channels, *size),
        geometry,
    )


@settings(max_examples=200)
@given(any_datapath, convolutions(), generators)
def test_conv2d(overrides, convolution, rng):
    image_shape, filter_shape, geometry = convolution
    chip = unchecked_chip("int8", overrides)
    x = operand(rng, chip.spec.inputs.format, image_shape, [-1, -2, -3])
    w = operand(rng, chip.spec.weights.format, filter_shape, [-1, -2, -3])
    c = start_values(rng, chip.spec, chip.conv2d(x, w, **geometry).shape)
    assert_kernels_equal_reference(chip, lambda on: on.conv2d(x, w, c, **geometry))


@settings(max_examples=50)
@given(datapaths(max_bits=12), st.sampled_from([1, 1, 37]), generators)
def test_the_stages_of_narrow_operands_on_several_tiles(overrides, groups, rng):
    """With 37 groups the layer is depthwise. Products keep their full width, so that the tiled kernel takes them."""
    chip = unchecked_chip("int8", overrides | {"product.bits": None})
    channels = 9 if groups == 1 else 1
    x = operand(rng, chip.spec.inputs.format, (1, groups * channels, 2, 6), [-1, -2, -3])
    w = operand(rng, chip.spec.weights.format, (37, channels, 2, 2), [-1, -2, -3])
    c = start_values(rng, chip.spec, (1, 37, 1, 5))
    assert_kernels_equal_reference(chip, lambda on: on.conv2d(x, w, c, groups=groups))


@settings(max_examples=60)
@given(convolutions(), st.sampled_from(["subtract", "fold"]), st.permutations("hwc"), generators)
def test_a_wide_convolution_equals_torchs(convolution, zero_points, order, rng):
    image_shape, filter_shape, geometry = convolution
    chip = hwsim.accelerator("int8", {"zero_points": zero_points, "convolution.order": "".join(order)})
    x, w = (operand(rng, "int8", shape, [-1, -2, -3]) for shape in (image_shape, filter_shape))
    expected = torch.conv2d(torch.tensor(x.dequantize()), torch.tensor(w.dequantize()), **geometry)
    np.testing.assert_array_equal(chip.conv2d(x, w, **geometry).values, expected)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 2)),
        ((70, 1, 9), (70, 9, 1)),
    ],
)
def test_shapes_broadcast_as_in_numpy(a_shape, b_shape):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, a_shape), rng.integers(-128, 128, b_shape)
    c = rng.integers(-9, 9, (a @ b).shape)
    np.testing.assert_array_equal(hwsim.accelerator().matmul(a, b, c).values, np.asarray(a @ b + c), strict=True)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(301, 700, 203), (3, 2100, 1500)])
@pytest.mark.parametrize("spare_bits", [0, -1, -4])
def test_skipped_blocks_hide_no_overflow(kernels, threads, shape, spare_bits, use_threads):
    """Large enough for many jobs, and for most blocks to be skipped by their bound."""
    use_threads(threads)
    m, k, n = shape
    rng = np.random.default_rng(k)
    a, b = rng.integers(-128, 128, (m, k)), rng.integers(-128, 128, (k, n))
    # One output swings far out and back inside a single block.
    a[-1, 64:128], b[64:96, -1], b[96:128, -1] = -128, -128, 127
    running, least, most = np.zeros((m, n), int), 0, 0
    for i in range(k):
        running += np.outer(a[:, i], b[i])
        least, most = min(least, running.min()), max(most, running.max())
    needed = 1 + int(max(~least, most)).bit_length()

    half, held, events = 2 ** (needed + spare_bits - 1), np.zeros((m, n), int), 0
    for i in range(k):
        exact = held + np.outer(a[:, i], b[i])
        held = np.clip(exact, -half, half - 1)
        events += np.count_nonzero(held != exact)
    result = hwsim.accelerator("int8", {"accumulator.bits": needed + spare_bits}, kernels=kernels).matmul(a, b)
    np.testing.assert_array_equal(result.values, held)
    assert (result.overflows, result.observed_bits) == (events, needed)


@pytest.mark.parametrize(
    "overrides",
    [
        {"product.drop_bits": 4},
        {"product.drop_bits": 4, "product.rounding": "nearest_even", "accumulator.bits": 14},
        {"partial.bits": 18, "partial.overflow": "wrap", "partial.terms": 80},
        {"partial.bits": 18, "partial.terms": 96, "tree.size": 3},
    ],
)
def test_a_swing_within_one_block_of_the_tiled_kernel_is_seen(overrides):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-20, 20, (9, 100)), rng.integers(-20, 20, (100, 2))
    a[-1, 32:64], b[32:48, -1], b[48:64, -1] = -128, -128, 127
    assert_kernels_equal_reference(hwsim.accelerator("int8", overrides), lambda on: on.matmul(a, b))


@pytest.mark.parametrize("bits", [32, 15])
def test_a_depthwise_layer_requantizes_its_own_tiles(bits):
    rng, chip = np.random.default_rng(0), hwsim.accelerator("int8", {"accumulator.bits": bits})
    x, w = (hwsim.quantize(rng.uniform(-1, 1, shape), "int8") for shape in ((1, 37, 3, 7), (37, 1, 3, 3)))
    scales = rng.integers(1, 64, 37) / 4096
    expected = chip.using("reference").conv2d(x, w, groups=37)
    unclamped = np.rint(expected.registers * scales[:, None, None]) + 5
    stage = Requantization(Terms(flat(scales), 1, 0), Clamp(5, -128, 127, 1, 1), False)
    for isa in KERNELS:
        result = chip.datapath.plan(w, isa, "", Window((3, 3)), 37)(x, short_cuts=ShortCuts(requantization=stage))
        np.testing.assert_array_equal(result.held, np.clip(unclamped, -128, 127))
        assert result.sums.clipped == np.count_nonzero(result.held != unclamped) > 0
        assert (result.overflows, result.observed_bits) == (expected.overflows, expected.observed_bits)


@settings(max_examples=60)
@given(
    st.sampled_from([(1, 3, 35), (2, 1, 5), (1, 90, 70)]),
    st.sampled_from([-18, -9, 1, 17]),
    st.sampled_from([(-128, 127, 1, 1), (3, 127, 0, 1), (-32768, 90, 1, 0), (-5, 5, 0, 0)]),
    st.sampled_from([0, 12, 20, 40]),
    generators,
)
def test_short_cuts_change_no_code_and_no_count(sizes, exponent, ends, known_bits, rng):
    """Scales of few bits make ties. With 90 channels the sums are deep enough for long blocks."""
    (groups, channels, filters), chip = sizes, hwsim.accelerator("int8")
    x, w = (
        full_range(rng, -128, 127, (2, groups * channels, 5, 4)),
        full_range(rng, -128, 127, (groups * filters, channels, 3, 3)),
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3)).reshape(2, groups, 1, channels, 3, 2, 3, 3)
    products = windows * w.reshape(groups, filters, channels, 1, 1, 3, 3)
    running = products.transpose(0, 1, 2, 4, 5, 6, 7, 3).reshape(2, groups * filters, 3, 2, -1).cumsum(-1)
    needed = 1 + int(max(~running.min(), running.max())).bit_length()
    scales = np.ldexp(rng.integers(-4, 5, groups * filters), exponent)
    unclamped = np.rint(running[..., -1] * scales[:, None, None]) + 3
    clipped = ends[2] * np.count_nonzero(unclamped < ends[0]) + ends[3] * np.count_nonzero(unclamped > ends[1])
    stage = Requantization(Terms(flat(scales), filters, 0), Clamp(3, *ends), exponent > 0)
    a, b = (hwsim.QTensor.from_storage(one.astype(np.int8), hwsim.get_format("int8"), 1.0, 0) for one in (x, w))
    for isa in KERNELS:
        result = chip.datapath.plan(b, isa, "", Window((3, 3)), groups)(a, short_cuts=ShortCuts(known_bits, stage))
        np.testing.assert_array_equal(result.held, np.clip(unclamped, *ends[:2]))
        assert result.sums.clipped == clipped
        assert needed <= result.observed_bits <= max(needed, known_bits)


@settings(max_examples=40)
@given(st.integers(1, 90), st.sampled_from(["int8", "uint8", "int4", "int16"]), generators)
def test_the_proven_width_is_reached_by_the_worst_input(k, name, rng):
    chip, fmt = (
        hwsim.accelerator("int8", {"inputs.format": name, "accumulator.bits": 48}),
        hwsim.get_format(name),
    )
    b = full_range(rng, -128, 127, (k, 3))
    worst = np.concatenate([np.where(b.T > 0, fmt.high, fmt.low), np.where(b.T > 0, fmt.low, fmt.high)])
    assert chip.matmul(np.zeros((1, k)), b).proven_bits == chip.matmul(worst, b).observed_bits
