"""Directed vectors notice a change of any one setting, and traces show what the kernels compute."""

import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings

import hwsim
from hwsim.verify.exports import write_export
from hwsim.verify.measurements import Reading, read_measurement
from hwsim.verify.tracing import trace_output, trace_tile
from hwsim.verify.vectors import Signal, Workload, directed
from hwsim.verify.words import Word
from tests.support.float_strategies import real_datapaths
from tests.support.strategies import datapaths, unchecked_chip

ROUNDINGS = ["nearest_even", "nearest_away", "nearest_up", "toward_zero", "floor", "ceil", "odd"]
DEEP = {
    "product.drop_bits": 3,
    "product.bits": 12,
    "tree.size": 4,
    "partial.bits": 14,
    "partial.terms": 16,
    "accumulator.bits": 18,
}
FUSED = {
    "tree.size": [7, 9, 16],
    "fused.alignment_bits": [23, 25],
    "fused.rounding": ROUNDINGS,
    "fused.normalize": [True],
    "fused.addend": ["late"],
    "fused.result_bits": [22],
    "accumulator.rounding": ["nearest_even", "floor", "odd"],
    "accumulator.nan": ["quiet"],
    "accumulator.overflow": ["saturate"],
    "inputs.flush_subnormals": [True],
    "weights.flush_subnormals": [True],
    "accumulator.flush_subnormals": [True],
}
MUTANTS = [
    (
        "int8",
        {},
        {
            "accumulator.bits": [31, 33],
            "accumulator.overflow": ["wrap"],
            "tree.size": [2, 16],
            "product.bits": [15],
            "bias.position": ["last"],
            "requantize.rounding": ROUNDINGS,
            "requantize.multiplier_bits": [24, 30],
            "requantize.double_rounding": [True],
            "requantize.method": ["float32"],
        },
    ),
    (
        "int8",
        DEEP,
        {
            "product.rounding": ROUNDINGS,
            "tree.size": [3, 5, 8],
            "partial.terms": [12, 15, 17, 32],
            **{f"{stage}.bits": [DEEP[f"{stage}.bits"] + d for d in (-1, 1)] for stage in ("product", "partial")},
            **{f"{stage}.overflow": ["wrap"] for stage in ("product", "partial", "accumulator")},
        },
    ),
    (
        "gemmini-os",
        {},
        {"partial.bits": [19, 21], "partial.overflow": ["saturate"], "requantize.method": ["multiplier"]},
    ),
    (
        "nvdla",
        {"requantize.readout_shift": 1},
        {
            "accumulator.bits": [33, 35],
            "tree.size": [32, 63, 65],
            "requantize.readout_rounding": ROUNDINGS,
            "requantize.readout_bits": [31, 33],
            "bias.bits": [31],
        },
    ),
    ("tflite", {"inputs.format": "uint8"}, {"requantize.double_rounding": [False], "requantize.rounding": ROUNDINGS}),
    ("a100-bf16", {}, FUSED),
    (
        "fp16",
        {},
        {
            "accumulator.rounding": ROUNDINGS,
            "product.format": ["fp16", "tf32"],
            "tree.size": [2],
            "accumulator.overflow": ["saturate"],
            "accumulator.flush_subnormals": [True],
        },
    ),
    ("mxfp8", {}, {"accumulator.rounding": ROUNDINGS, "partial.format": ["fp32"]}),
]


def results(cases, spec):
    solved = [case.on(spec).solved().tensors for case in cases]
    return [
        tensors[name].stored.tolist() for tensors in solved for name in ("accumulators", "outputs") if name in tensors
    ]


@pytest.mark.parametrize(("preset", "overrides", "mutants"), MUTANTS)
def test_each_other_setting_gives_other_results(preset, overrides, mutants):
    spec = hwsim.accelerator(preset, overrides).spec
    cases, own = directed(spec), spec.flat()
    right = results(cases, spec)
    changes = [{key: value} for key, values in mutants.items() for value in values if value != own[key]]
    assert [change for change in changes if results(cases, spec.updated(change)) == right] == []


def test_each_stage_overflows():
    cases = directed(hwsim.accelerator("int8", DEEP))
    for stage in ("product", "partial", "accumulator"):
        assert sum(case.sums().overflows[stage] for case in cases) > 100


def test_a_register_that_must_not_overflow_does_not():
    cases = directed(hwsim.accelerator("int8", {"accumulator.bits": 18, "accumulator.overflow": "error"}))
    assert max(int(case.tensors["accumulators"].stored.max()) for case in cases) == 2**17 - 1


def check_traces(spec):
    for case in directed(spec):
        sums, (_, m, _, n) = case.tensors["accumulators"], case.sizes
        if case.sizes.k > 200:
            continue
        end = trace_output(case, 0, m // 2, n - 1).around["accumulator"]
        stored = sums.stored[:, m // 2, n - 1]
        if spec.is_integer:
            assert end == stored[0]
        elif sums.word.format is None:
            assert end == int(stored[0]) / Fraction(2) ** sums.word.fraction_bits
        else:
            np.testing.assert_equal(float(end) + 0.0, sums.word.values(stored)[0] + 0.0)


@settings(max_examples=25)
@given(datapaths())
def test_any_integer_spec_has_vectors_whose_traces_end_in_the_kernels_results(drawn):
    check_traces(unchecked_chip("int8", drawn).spec)


@pytest.mark.filterwarnings("ignore::hwsim.errors.SlowPathWarning")
@settings(max_examples=4)
@given(real_datapaths().filter(lambda spec: spec.accumulator.bits <= 32))
def test_so_has_any_real_spec(drawn):
    check_traces(drawn)


def small(dataflow, **more):
    rng, overrides = np.random.default_rng(0), {"array.rows": 4, "array.cols": 6, "array.dataflow": dataflow} | more
    a, b = (Signal(rng.integers(-128, 128, shape), Word(8)) for shape in ((2, 10, 13), (2, 13, 7)))
    return Workload("w", hwsim.accelerator("int8", overrides).spec, {"inputs": a, "weights": b}).solved()


@pytest.mark.parametrize(("dataflow", "cycles"), [("ws", 176), ("os", 126), ("is", 152)])
def test_tiles_hold_each_product_once_and_each_pe_one_at_a_time(dataflow, cycles):
    workload = small(dataflow)
    events = [event for tile in range(workload.tiling.count) for event in trace_tile(workload, tile).events]
    assert len({event.at for event in events}) == len({event.place[1:] for event in events}) == len(events) == 1820
    assert max(event.place.cycle for event in events) < workload.tiling.cycles == 2 * cycles
    a, b = (workload.tensors[side].stored for side in ("inputs", "weights"))
    for _, (g, m, k, n), step in events:
        assert (step.a, step.b, step.sum) == (a[g, m, k], b[g, k, n], a[g, m, : k + 1] @ b[g, : k + 1, n])


def test_trees_and_partial_sums_end_where_they_should():
    workload = small("ws", **{"tree.size": 2, "partial.bits": 14, "partial.terms": 6})
    steps = [event.step for event in trace_output(workload, 1, 2, 3).events]
    assert [step.k for step in steps if step.partial is not None] == [1, 3, 5, 7, 9, 11, 12]
    assert [step.k for step in steps if step.accumulator is not None] == [5, 11, 12]
    assert steps[3].tree == steps[2].product + steps[3].product
    assert (
        [step.k for step in steps if step.overflows]
        == [step.k for step in steps if step.partial in (8191, -8192)]
        != []
    )
    in_tile = [event.step for event in trace_tile(workload, 8, slice(2, 3)).events if event.at.n == 3]
    assert in_tile == steps[:4]


def test_a_fused_unit_shows_its_aligned_terms(hwsim_cli, tmp_path):
    fp16, fp32 = (Word.named(name) for name in ("fp16", "fp32"))
    a, b = np.array([0xBD85, 0xBD37, 0xB0E6, 0xB5D0]), np.array([0xB0D1, 0x3E6D, 0x4065, 0xB8E3])
    tensors = {"inputs": Signal(a.reshape(1, 1, 4), fp16), "weights": Signal(b.reshape(1, 4, 1), fp16)}
    tensors["start"] = Signal(np.array([[[0x3F4C6B1F]]]), fp32)
    write_export(tmp_path, [Workload("dot", hwsim.accelerator("v100-fp16").spec, tensors)])
    steps = json.loads(hwsim_cli(f"trace {tmp_path} --output 0,0 --json").out)["steps"]
    assert {step["last_place"] for step in steps} == {-23}
    assert [step["aligned"] for step in steps] == [np.trunc(step["product"] * 2**23) / 2**23 for step in steps]
    assert sum(step["aligned"] for step in steps) + steps[-1]["aligned_register"] == fp32.values(np.array(0xBF99EE40))
    assert "aligned sum" in hwsim_cli(f"trace {tmp_path} --output 0,0").out


def test_a_waveform_reads_back_as_the_table(hwsim_cli, tmp_path):
    write_export(tmp_path / "v", [small("ws")])
    line = f"trace {tmp_path}/v --tile 1 --vcd {tmp_path}/t.vcd --json"
    steps = json.loads(hwsim_cli(line).out)["steps"]
    reading = Reading(name="pe_2_3.accumulator", clock="clk", valid="pe_2_3.valid")
    sampled = read_measurement(tmp_path / "t.vcd", Word(32), reading).stored.tolist()
    assert sampled == [step["sum"] for step in steps if (step["row"], step["col"]) == (2, 3)]
    assert len(sampled) == 10
    assert "--force" in hwsim_cli(line).err
    for flags, message in [("--tile 16", "16 tiles"), ("--output 10,0", "no output"), ("", "either")]:
        assert message in hwsim_cli(f"trace {tmp_path}/v {flags}").err
