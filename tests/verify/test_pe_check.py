"""`hwsim pe check` finds planted faults, claims a proof only where it has one, and names what a PE really is."""

import json

import numpy as np
import pytest

import hwsim
from hwsim.errors import HwsimError

FEW = 1 << 14
MODULES = """
module mac #(parameter KIND = 0) (input signed [3:0] x, w, input signed [11:0] c, output logic signed [11:0] q);
  wire signed [7:0] p = x * w;
  wire signed [9:0] narrow = c + p;
  always_comb case (KIND)
    0: q = c + p;
    1: q = narrow;
    2: q = c + (p >>> 2);
    3: q = c == 12'h5a3 && x == 5 && w == 3 ? 0 : c + p;
  endcase
endmodule
module from_reset (input clk, rst, input signed [3:0] x, w, output logic signed [11:0] q);
  always_ff @(posedge clk) if (rst) q <= 0; else q <= q + x * w;
endmodule
module multiplier (input signed [7:0] x, w, output signed [15:0] p);
  assign p = x * w;
endmodule
module lanes (input [15:0] x, w, input signed [31:0] c, output signed [31:0] q);
  wire signed [31:0] sum = c + $signed(x[7:0]) * $signed(w[7:0]) + $signed(x[15:8]) * $signed(w[15:8]);
  assign q = sum ^ ({x[15:8], w[15:8]} == 'h5bc7);
endmodule
module xnor4 (input [3:0] x, w, input signed [7:0] c, output signed [7:0] q);
  assign q = c + 4 - 2 * $countones(x ^ w);
endmodule
"""
INT4 = {"inputs.format": "int4", "weights.format": "int4", "accumulator.bits": 12, "accumulator.overflow": "wrap"}
STEP = "a=x,b=w,acc=c,out=q"
E5M2 = dict.fromkeys(("inputs.format", "weights.format", "accumulator.format"), "fp8_e5m2")
VALUES = hwsim.get_format("fp8_e5m2").value_table.copy()
MAGNITUDES = np.append(VALUES[:124], 65536.0)


@pytest.fixture(scope="module")
def verilog(tmp_path_factory):
    path = tmp_path_factory.mktemp("pe") / "modules.sv"
    path.write_text(MODULES)
    return lambda top, ports, keys: hwsim.accelerator(
        "int8", {"pe.verilog": path, "pe.top": top, "pe.ports": ports} | keys
    )


def fma8(acc, a, b):
    """An IEEE fused multiply-add in E5M2, whose NaN is not hwsim's."""
    x = VALUES[acc] + VALUES[a] * VALUES[b]
    if x != x:
        return 0x7D
    code = 0
    while code < 124 and abs(x) * 2 > MAGNITUDES[code] + MAGNITUDES[code + 1]:
        code += 1
    if code < 124 and abs(x) * 2 == MAGNITUDES[code] + MAGNITUDES[code + 1]:
        code += code & 1
    return code | (128 if np.signbit(x) else 0)


def codes_of(example):
    return example.start.code, [x.code for x in example.a], [x.code for x in example.b]


def test_a_small_pe_is_proven(verilog):
    found = hwsim.check_pe(verilog("mac", STEP, INT4), sums=1 << 20, depth=4)
    assert found.is_proof
    assert (found.coverage[0].name, found.coverage[0].sums) == ("every step", 16 * 16 * 4096)
    assert (found.counterexample, found.errors, found.nearest) == (None, [], None)


def test_a_sample_is_no_proof(verilog):
    found = hwsim.check_pe(verilog("mac", STEP, INT4), sums=FEW)
    assert (found.is_equal, found.is_proof) == (True, False)
    assert "no proof: a step has 2^20 cases" in str(found)


def test_one_wrong_step_in_a_million_is_found(verilog):
    found = hwsim.check_pe(verilog("mac", STEP, INT4 | {"pe.parameters.KIND": 3}), sums=FEW, exhaustive=True, depth=1)
    assert (found.differing, codes_of(found.counterexample)) == (1, (0x5A3, [5], [3]))
    assert not found.nearest.is_exact
    assert "No built-in datapath that was searched is exact for mac" in str(found)


def test_all_pairs_prove_a_multiplier_only_beside_the_same_adder(verilog):
    chip = verilog("multiplier", "a=x,b=w,out=p", {})
    assert hwsim.check_pe(chip, sums=1 << 16, depth=1).is_proof
    assert not hwsim.check_pe(chip, sums=FEW, depth=1).is_proof
    for other in ({"partial.bits": 32}, {"tree.size": 2}):
        found = hwsim.check_pe(chip, None, other, sums=1 << 16, depth=1)
        assert (found.is_equal, found.is_proof) == (True, False)


def test_one_wrong_pair_in_one_lane_is_found(verilog):
    found = hwsim.check_pe(verilog("lanes", STEP, {"tree.size": 2, "accumulator.overflow": "wrap"}), sums=1 << 16)
    assert codes_of(found.counterexample) == (0, [0, 0x5B], [0, 0xC7])


def test_a_pe_without_a_load_port_is_driven_to_overflow(verilog):
    chip = verilog("from_reset", "a=x,b=w,out=q,clock=clk,reset=rst", INT4)
    assert "no proof: the PE from_reset keeps a state" in str(hwsim.check_pe(chip, sums=FEW))
    example = hwsim.check_pe(chip, None, {"accumulator.overflow": "saturate"}, sums=FEW).counterexample
    products = [a.value * b.value for a, b in zip(example.a, example.b, strict=True)]
    assert abs(sum(products)) >= 2048 > abs(sum(products[:-1]))
    assert example.result.code == sum(products) % 4096
    assert "8 products do not reach" in str(hwsim.check_pe(chip, sums=FEW, depth=8))


def test_operands_without_a_zero_fill_whole_steps(verilog):
    keys = INT4 | {"inputs.format": "binary", "weights.format": "binary", "accumulator.bits": 8, "tree.size": 4}
    chip = verilog("xnor4", STEP, keys)
    assert hwsim.check_pe(chip, sums=1 << 16).is_proof
    assert len(hwsim.check_pe(chip, None, {"accumulator.overflow": "saturate"}, sums=FEW).counterexample.a) == 4


@pytest.mark.parametrize(
    ("kind", "against", "changes"),
    [
        (0, {"accumulator.overflow": "saturate"}, {"accumulator.overflow": "wrap"}),
        (1, {}, {"accumulator.bits": 10}),
        (2, {}, {"product.drop_bits": 2}),
    ],
)
def test_an_integer_pe_is_named(verilog, kind, against, changes):
    chip = verilog("mac", STEP, INT4 | ({"pe.parameters.KIND": kind} if kind else {}))
    nearest = hwsim.check_pe(chip, None, against, sums=FEW, depth=20).nearest
    assert (nearest.is_exact, nearest.changes) == (True, changes)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_float_pe_is_named_whatever_its_nan():
    chip = hwsim.accelerator("fp16", E5M2 | {"pe.model": fma8})
    found = hwsim.check_pe(chip, None, {"accumulator.rounding": "floor"}, sums=FEW, depth=3)
    assert (found.nearest.is_exact, found.nearest.changes) == (True, {"accumulator.rounding": "nearest_even"})
    example = found.counterexample  # Only rounding down keeps the sign of -0 + 0.
    assert (codes_of(example), example.result.code, example.expected.code) == ((0x80, [0], [0]), 0, 0x80)

    assert "NaNs of different codes" in str(lenient := hwsim.check_pe(chip, sums=FEW, depth=1))
    assert lenient.is_equal
    assert hwsim.check_pe(chip, sums=FEW, depth=1, exact_nans=True).counterexample.result.code == 0x7D


@pytest.mark.parametrize(
    ("preset", "change", "depth"),
    [
        ("fp16", {"accumulator.rounding": "nearest_away"}, 1),
        ("fp16", {"weights.flush_subnormals": True}, 1),
        ("mxfp8", {"accumulator.rounding": "nearest_away"}, 1),
        ("int8", {"partial.bits": 32, "partial.terms": 64}, 2),
        ("int8", {"tree.size": 2}, 2),
    ],
)
def test_a_counterexample_is_short_and_can_be_run_again(preset, change, depth):
    example = hwsim.check_pe(preset, preset, change, sums=FEW, depth=70).counterexample
    a, b = (
        np.array([x.value for x in codes]) * ([x.value for x in scales] or 1)
        for codes, scales in ((example.a, example.a_scales), (example.b, example.b_scales))
    )
    chips = hwsim.accelerator(preset, kernels="reference"), hwsim.accelerator(preset, change, kernels="reference")
    results = [chip.matmul(a[None], b[:, None], example.start.value).codes.item() for chip in chips]
    assert (len(a), results) == (depth, [example.result.code, example.expected.code])
    assert results[0] != results[1]


def test_error_statistics_equal_published_ones():
    """EvoApproxLib's mul8s_1L2H clears bit 0 of both operands. Its file gives EP, MAE, WCE and MRE."""
    hwsim.register_multiplier(lambda a, b: ((a & 254 ^ 128) - 128) * ((b & 254 ^ 128) - 128), "mul8s_1l2h")
    chip = hwsim.accelerator("int8", {"product.multiplier": "mul8s_1l2h"})
    x = hwsim.check_pe(chip, "int8", sums=1 << 16, depth=1).errors[0]
    assert (x.is_exhaustive, x.sums, x.worst_case, round(x.mean_absolute)) == (True, 65536, 255, 53)
    assert (round(x.error_rate, 4), round(x.mean_relative, 4)) == (0.7461, 0.0441)
    assert x.mean_error == (-1) ** 2 - (-0.5) ** 2  # The operands' means are -1, and -0.5 with their last bits.


@pytest.mark.parametrize(
    ("against", "change", "message"),
    [
        ("fp16", {}, "the inputs are int8 on one side and fp16 on the other"),
        ("int8", {"accumulator.bits": 24}, "int32 on one side and int24 on the other.*accumulator.bits=32"),
        ("int8", {"product.drop_bits": 2}, "accumulator.fraction_bits=0"),
        ("int8", {"accumulator.overflow": "error"}, "makes sums overflow"),
        ("pcm", {}, "analog"),
        (None, {}, "both sides are the same"),
        ("int8", {"array.rows": 8, "requantize.rounding": "floor"}, "both sides are the same"),
    ],
)
def test_sides_that_cannot_be_compared_are_refused(against, change, message):
    with pytest.raises(HwsimError, match=message):
        hwsim.check_pe("int8", against, change)


def test_the_command_has_three_statuses(hwsim_cli):
    line = f"pe check --set accumulator.overflow=wrap --sums {FEW} --depth 5 --against-set"
    assert hwsim_cli(f"{line} tree.size=4").status == 0
    different = hwsim_cli(f"{line} accumulator.overflow=saturate --json")
    example = json.loads(different.out)["counterexample"]
    assert (different.status, example["start"]["code"], example["result"]["value"]) == (1, 2**31 - 1, -(2**31))
    refused = hwsim_cli(f"{line} tree.size=4 --depth 0")
    assert (refused.status, refused.out, refused.err.count("\n")) == (2, "", 1)


def test_identify_starts_from_a_pes_built_in_twin(verilog):
    chip = verilog("mac", STEP, INT4 | {"pe.parameters.KIND": 1})
    a, b = np.random.default_rng(0).integers(0, 8, (2, 60, 60))
    assert hwsim.identify(a, b, chip.matmul(a, b).values, start=chip).changes == {"accumulator.bits": 10}
