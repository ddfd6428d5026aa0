"""The bit-sliced kernel against the netlist's plain evaluator, and against the built-in saturating datapath."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hwsim
from hwsim.arith.tile import PORTABLE
from hwsim.datapaths.custom import machine_code, sliced
from hwsim.errors import HwsimError, SlowPathWarning
from tests.support.strategies import KERNELS, full_range, generators

pytest.importorskip("pyosys")

# `scramble` is small, so that the plain evaluator is quick, and yet the place of every bit matters to it.
SOURCE = """
module saturating (input signed [7:0] a, b, input signed [15:0] acc, output [15:0] out);
  wire signed [16:0] sum = acc + a * b;
  assign out = sum[16] == sum[15] ? sum[15:0] : {sum[16], {15{~sum[16]}}};
endmodule

module pipelined (input clock, reset, load, input signed [7:0] a, b, input [15:0] acc, output logic [15:0] out);
  logic [7:0] held_a, held_b;
  wire [15:0] sum;
  saturating mac (held_a, held_b, out, sum);
  always_ff @(posedge clock) {held_a, held_b, out} <= reset ? '0 : {a, b, load ? acc : sum};
endmodule

module scramble #(A = 15, B = 9, W = 64) (input [A-1:0] a, input [B-1:0] b, input [W-1:0] acc, output [W-1:0] out);
  assign out = {acc[W-4:0], acc[W-1:W-3]} ^ W'({b, a}) ^ W'(a[0] ? b : ~a[B-1:0] & b);
endmodule

module scaled (input [15:0] a, input [7:0] b, a_scale, b_scale, input [31:0] acc, output [31:0] out);
  scramble #(24, 16, 32) mix ({a_scale, a}, {b_scale, b}, acc ^ {b_scale, 24'd0}, out);
endmodule
"""
PLAIN = "a", "b", "acc", "out"
SATURATING = {"accumulator.bits": 16, "zero_points": "fold"}
BATCHES = [((), ()), ((), ()), ((2,), ()), ((3,), (3,)), ((2, 1), (2,)), ((), (2,)), ((0,), ())]
short, long = st.sampled_from([1, 2, 5, 0]), st.sampled_from([63, 65, 129, 257, 512, 513, 1100])
sides = st.tuples(short, long) | st.tuples(long, short) | st.tuples(short, short) | st.just((130, 515))


@pytest.fixture(scope="module")
def chips(tmp_path_factory):
    path = tmp_path_factory.mktemp("rtl") / "pes.sv"
    path.write_text(SOURCE)

    def chip(preset, top, roles, keys):
        pe = {"pe.verilog": [path], "pe.top": top, "pe.ports": {role: role for role in roles}}
        return hwsim.accelerator(preset, pe | keys)

    packed = {"inputs.format": "int5", "weights.format": "uint3", "tree.size": 3, "accumulator.bits": 64}
    scaled = {"inputs.format": "mxfp8_e4m3", "weights.format": "mxfp4", "tree.size": 2}
    return {
        "saturating": chip("int8", "saturating", PLAIN, SATURATING),
        "pipelined": chip("int8", "pipelined", (*PLAIN, "clock", "reset", "load"), SATURATING | {"pe.latency": 2}),
        "packed": chip("int8", "scramble", PLAIN, packed),
        "scaled": chip("mxfp8", "scaled", (*PLAIN, "a_scale", "b_scale"), scaled),
    }


def on_every_path(chip, call):
    """The codes on each instruction set, with either operand across the lanes, in one task and in many."""
    layout_of, threads_before = sliced.SlicedKernel._layout, hwsim.get_threads()
    try:
        for kernels, role, threads in itertools.product(KERNELS, "ab", (1, 2)):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sliced.SlicedKernel, "_layout", lambda *x, r=role: layout_of(*x)._replace(sliced=r))
                patch.setattr(sliced, "_LEAST_GATES_A_TASK", 1)
                patch.setattr(sliced, "_GATES_TO_CUT_A_CODE", 0)
                hwsim.set_threads(threads)
                yield call(chip.using(kernels)).codes
    finally:
        hwsim.set_threads(threads_before)


def assert_every_path_gives(expected, chip, call, corner=...):
    first, *others = on_every_path(chip, call)
    np.testing.assert_array_equal(first[corner], expected.codes, strict=True)
    for codes in others:
        np.testing.assert_array_equal(codes, first, strict=True)


def integers(rng, name, shape):
    fmt = hwsim.get_format(name)
    return full_range(rng, fmt.low, fmt.high, shape)


def broadcasting(rng, shape):
    return tuple(n if rng.random() < 0.6 else 1 for n in shape)


@settings(max_examples=40)
@given(
    st.sampled_from(["saturating", "pipelined"]),
    st.sampled_from(BATCHES),
    sides,
    st.sampled_from([1, 7, 8, 9, 33, 0]),
    generators,
)
def test_a_saturating_pe_equals_the_built_in_datapath(chips, name, batches, sides, k, rng):
    a, b = integers(rng, "int8", (*batches[0], sides[0], k)), integers(rng, "int8", (*batches[1], k, sides[1]))
    c = integers(rng, "int16", broadcasting(rng, (*np.broadcast_shapes(*batches), *sides)))
    expected = hwsim.accelerator("int8", SATURATING).matmul(a, b, c)
    assert_every_path_gives(expected, chips[name], lambda on: on.matmul(a, b, c))


@pytest.mark.parametrize("shape", [*itertools.product((1, 2), (1, 3), (1, 130)), (130,), ()], ids=str)
def test_c_of_every_shape(chips, shape):
    rng = np.random.default_rng(0)
    a, b, c = rng.integers(-128, 128, (2, 3, 2)), rng.integers(-128, 128, (2, 2, 130)), rng.integers(-999, 999, shape)
    expected = hwsim.accelerator("int8", SATURATING).matmul(a, b, c)
    assert_every_path_gives(expected, chips["saturating"], lambda on: on.matmul(a, b, c))


@settings(max_examples=25)
@given(
    st.sampled_from([(1, 3, 4), (2, 2, 3), (5, 1, 1), (1, 1, 130)]),
    st.sampled_from([(3, 3), (1, 1), (2, 3)]),
    st.fixed_dictionaries({key: st.integers(1, 2) for key in ("stride", "dilation")} | {"padding": st.integers(0, 2)}),
    st.sampled_from([0, 0, -128, 37]),
    generators,
)
def test_a_convolution_equals_the_built_in_datapath(chips, channels, taps, window, zero_point, rng):
    groups, inputs, filters = channels
    codes = integers(rng, "int8", (2, groups * inputs, 19, 16)).astype(np.int8).view(np.uint8)
    images = hwsim.QTensor(codes, hwsim.get_format("int8"), 1.0, zero_point)
    weights, c = integers(rng, "int8", (groups * filters, inputs, *taps)), integers(rng, "int12", groups * filters)

    def call(on):
        return on.conv2d(images, weights, c, groups=groups, **window)

    assert_every_path_gives(call(hwsim.accelerator("int8", SATURATING)), chips["saturating"], call)


def some_of(rng, count):
    """The last, which lies in a ragged block, and two more."""
    return np.append(rng.integers(0, count, 2), count - 1) if count else np.arange(0)


@settings(max_examples=20)
@given(st.sampled_from(["packed", "packed", "saturating"]), sides, st.sampled_from([1, 3, 13, 44]), generators)
def test_integers_equal_the_plain_evaluator(chips, name, sides, k, rng):
    chip, (rows, cols) = chips[name], (some_of(rng, n) for n in sides)
    a, b = integers(rng, chip.spec.inputs.format, (sides[0], k)), integers(rng, chip.spec.weights.format, (k, sides[1]))
    half = 1 << chip.spec.accumulator.bits - 1
    c = full_range(rng, -half, half - 1, sides)
    expected = chip.using("reference").matmul(a[rows], b[:, cols], c[np.ix_(rows, cols)])
    assert_every_path_gives(expected, chip, lambda on: on.matmul(a, b, c), np.ix_(rows, cols))


def test_a_convolution_with_idle_multipliers_equals_the_plain_evaluator(chips):
    chip, rng = hwsim.accelerator(chips["packed"].spec, {"convolution.channel_block": 3}), np.random.default_rng(0)
    images, filters = rng.integers(-16, 16, (2, 4, 3, 4)), rng.integers(0, 8, (2, 4, 2, 2))

    def call(on):
        return on.conv2d(images, filters, padding=1)

    assert_every_path_gives(call(chip.using("reference")), chip, call)


@settings(max_examples=10)
@given(st.sampled_from([(2, 515), (515, 2), (1, 1), (5, 65)]), st.sampled_from([32, 33, 71]), generators)
def test_block_scales_equal_the_plain_evaluator(chips, sides, k, rng):
    chip, (rows, cols) = chips["scaled"], (some_of(rng, n) for n in sides)
    a, b = (np.ldexp(rng.normal(size=(n, k)), rng.integers(-90, 90, (n, 3)).repeat(32, 1)[:, :k]) for n in sides)

    def call(on, a=a, b=b):
        return on.matmul(hwsim.quantize(a, "mxfp8_e4m3"), hwsim.quantize(b.T, "mxfp4", axis=0))

    assert_every_path_gives(call(chip.using("reference"), a[rows], b[cols]), chip, call, np.ix_(rows, cols))


@pytest.mark.parametrize("isa", KERNELS)
@pytest.mark.parametrize("b_shape", [(9, 70), (2, 9, 70)])
def test_one_plan_takes_left_operands_of_other_shapes(chips, isa, b_shape):
    rng, int8 = np.random.default_rng(0), hwsim.get_format("int8")
    b = hwsim.QTensor(rng.integers(0, 256, b_shape), int8)
    plan, built_in = chips["saturating"].datapath.plan(b, isa), hwsim.accelerator("int8", SATURATING)
    for shape in [(3, 9), (1100, 9), (3, 9), (3, 2, 4, 9), (2, 1, 9), (9,)]:
        a = hwsim.QTensor(rng.integers(0, 256, shape), int8)
        np.testing.assert_array_equal(plan(a).codes, built_in.matmul(a, b).codes)


@pytest.mark.parametrize(("rows", "cols", "role"), [(1024, 1024, "b"), (1, 100, "b"), (3, 3, "b"), (1024, 16, "a")])
def test_the_lanes_run_across_the_rows_where_columns_are_few(chips, rows, cols, role):
    kernel = sliced.SlicedKernel(
        chips["saturating"].datapath.plan(hwsim.quantize([1.0], "int8"), None), None, KERNELS[0]
    )
    assert kernel._layout(rows, cols).sliced == role


@pytest.fixture
def miscompile(monkeypatch):
    """Makes these instruction sets store the sum's bits in one another's places."""
    emit = machine_code._CircuitWriter.vectors

    def on(*isas):
        def vectors(self, wanted, read):
            is_wrong = wanted is self.circuit.finish and 64 * self.vector.count in map(
                machine_code.VECTOR_BITS.get, isas
            )
            return emit(self, wanted[::-1] if is_wrong else wanted, read)

        monkeypatch.setattr(machine_code._CircuitWriter, "vectors", vectors)

    machine_code.compiled.cache_clear()
    yield on
    machine_code.compiled.cache_clear()


@pytest.mark.skipif(len(KERNELS) == 1, reason="this CPU has only the portable kernels")
def test_miscompiled_code_gives_way_to_the_portable_kernel(chips, miscompile):
    miscompile(KERNELS[0])
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 200, 200))
    with pytest.warns(SlowPathWarning, match="kernel for a Verilog PE differs"):
        codes = chips["saturating"].matmul(a, b).codes
    np.testing.assert_array_equal(codes, hwsim.accelerator("int8", SATURATING).matmul(a, b).codes)


def test_miscompiled_portable_code_is_refused(chips, miscompile):
    miscompile(PORTABLE)
    with pytest.raises(HwsimError, match="use the reference kernels"):
        chips["saturating"].using(PORTABLE).matmul([[1]], [[1]])
