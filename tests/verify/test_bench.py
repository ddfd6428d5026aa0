"""compare and identify start from a bench's own operands and results, with no export."""

import json

import numpy as np
import pytest

import hwsim
from hwsim.verify.comparison import BenchFiles, compare, compare_bench
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.identification import read_bench
from hwsim.verify.identification.multipliers import approximate_multiplier
from hwsim.verify.vectors import Signal, Workload
from hwsim.verify.words import Word
from tests.support.recordings import RECORDED_CHIPS

INT8 = hwsim.accelerator("int8").spec


@pytest.fixture(autouse=True)
def brief_search(monkeypatch, tmp_path):
    monkeypatch.setattr("hwsim.verify.identification.search.EFFORT", 0)
    monkeypatch.setattr("hwsim.verify.identification.diagnosis._BRIEF_EFFORT", 30)
    monkeypatch.setattr("hwsim.verify.comparison.evidence._EFFORT", 10)
    monkeypatch.chdir(tmp_path)


def draw(*shape, most=128, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-most, most, shape)


def write_hex(path, x, bits):
    np.savetxt(path, np.ravel(x) % (1 << bits), f"%0{bits // 4}x")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda a, b: a @ b | 32, "stuck_bit"),
        (lambda a, b: a[:, :-1] @ b[:-1], "dead_row"),
        (lambda a, b: np.where(np.arange(18) % 16 == 1, 0, a @ b), "dead_column"),
        (lambda a, b: hwsim.accelerator("int8", {"accumulator.bits": 16}).matmul(a, b).values, "datapath"),
        (lambda a, b: (a & -4) @ (b & -2), "multiplier"),
    ],
)
def test_the_diagnosis_is_that_of_an_export(fault, kind):
    a, b = draw(20, 14), draw(14, 18)
    np.savez("bench.npz", a=a, b=b, d=fault(a, b))
    np.save("accumulators.npy", fault(a, b))
    tensors = {"inputs": Signal(a[None], Word(8)), "weights": Signal(b[None], Word(8))}
    write_export("golden", [Workload("fc", INT8, tensors)], Layout("matrices"))
    own, exported = compare_bench(INT8, BenchFiles("bench.npz")), compare("golden", "accumulators.npy")
    assert own.findings == exported.findings
    assert own.findings[0].kind == kind
    places = [(x.first.mismatches, x.first.first.tile, x.first.first.pe, x.first.first.cycle) for x in (own, exported)]
    assert places[0] == places[1]


def test_each_kind_of_file_and_both_layouts(hwsim_cli):
    a, b, c = draw(6, 4), draw(4, 5), draw(6, 5, most=999)
    np.savez("bench.npz", A=a, b=b, c=c, d=a @ b + c, plain=a @ b + c)
    np.savez("lines.npz", a=a, b=a[::-1], measured=(a * a[::-1]).sum(1), products=a * a[::-1])
    np.save("a.npy", a)
    np.savetxt("c.csv", c, "%d", ",")
    for name, x, bits in (("a", a, 8), ("b", b, 8), ("d", a @ b + c, 32)):
        write_hex(f"{name}.hex", x, bits)
    for files, total in [
        ("bench.npz", 30),
        ("bench.npz --name plain", 30),
        ("bench.npz d.hex", 30),
        ("bench.npz d.hex --hw int8", 30),
        ("bench.npz --measured d.hex", 30),
        ("a.hex b.hex d.hex --c c.csv", 30),
        ("--a a.npy --b bench.npz:b --c c.csv --measured d.hex", 30),
        ("lines.npz", 6),
        ("lines.npz --name products", 24),
    ]:
        done = hwsim_cli(f"compare {files}")
        assert (done.status, f"All {total} numbers match" in done.out) == (0, True), (files, done.err)
    write_hex("d.hex", a @ b + c + (np.arange(30) == 7).reshape(6, 5), 32)
    assert "accumulators[1, 2] (d.hex, line 8)" in hwsim_cli("compare a.hex b.hex d.hex --c c.csv").out


def test_requantized_outputs_with_their_scales(hwsim_cli, monkeypatch):
    monkeypatch.setattr("hwsim.verify.identification.search.EFFORT", 20)
    a, b, bias = draw(12, 9), draw(9, 12), draw(12, most=4000)
    scale = np.float32(np.linspace(-0.004, 0.004, 12) * (np.arange(12) != 3))
    chip = hwsim.accelerator("int8", {"bias.position": "output"})
    outputs = chip.requantize(chip.matmul(a, b, bias=bias), scale, 3).stored
    np.savez("bench.npz", a=a, b=b, bias=bias, scale=scale, zero_point=3, d=outputs)
    np.savetxt("scales.txt", scale)
    write_hex("scales.hex", scale.view(np.uint32).astype(int), 32)
    for flags in ("", "--scale scales.txt", "--scale scales.hex --zero-point 3"):
        assert "All 144 numbers match" in hwsim_cli(f"compare bench.npz --set bias.position=output {flags}").out
    np.savez("floor.npz", a=a, b=b, d=np.clip(a @ b >> 8, -128, 127))
    found = json.loads(hwsim_cli(f"identify floor.npz --scale {2**-8} --json").out)
    assert (found["matched"], found["changes"]) == (144, {"requantize.rounding": "floor"})


def test_a_sampled_output_keeps_the_shift_that_its_row_shares():
    a, b, scale = draw(20, 9), draw(9, 12), np.r_[0.5, -0.7, np.linspace(0.001, 0.003, 10)]
    chip = hwsim.accelerator("nvdla")
    np.savez("bench.npz", a=a, b=b, scale=scale, d=chip.requantize(chip.matmul(a, b), scale).stored)
    whole = read_bench(chip.spec, BenchFiles("bench.npz")).evidence
    for sample in (whole, whole.at(whole.positions), whole.at(whole.positions).at(whole.positions[::-2])):
        assert not sample.missed(chip.spec).size
        assert sample.missed(chip.spec.updated({"requantize.shared_shift": False})).size


@pytest.mark.parametrize(
    ("fault", "formula", "kind"),
    [
        (lambda a, b: (a - 3) @ b, "Σab − 3·Σb", "linear_error"),
        (lambda a, b: a @ b + 28, "Σab + 28", "offset"),
        (lambda a, b: a @ b * 2, "2·Σab", "bit_shift"),
    ],
)
def test_exact_products_are_not_taken_for_approximate_ones(hwsim_cli, fault, formula, kind):
    a, b = draw(20, 14), draw(14, 18)
    np.savez("bench.npz", a=a, b=b, d=fault(a, b))
    assert [x.kind for x in compare_bench(INT8, BenchFiles("bench.npz")).findings if x.explains] == [kind]
    assert f"Cause: the chip gives {formula} in place of Σab" in hwsim_cli("identify bench.npz").out


def test_a_recorded_output_stage_needs_no_operands(hwsim_cli, real_data):
    recorded = np.load(real_data("rtl") / "gemmini/scale.npz")
    np.savez("bench.npz", **{name: recorded[name][recorded["relu"] == 0] for name in ("c", "scale", "d")})
    assert hwsim_cli("compare bench.npz --hw gemmini-ws").status == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare", "give EXPORT DUMPS, BENCH.npz, or A B MEASURED"),
        ("compare bench.npz", "has a, b, wide, multipliers, and no array d; give --measured FILE:NAME"),
        ("compare bench.npz --name wide --a bench.npz:wide", "give --set inputs.format=NAME (the file fits int16)"),
        ("compare bench.npz --name wide --zero-point 3", "requantized outputs need --scale"),
        ("compare bench.npz --name wide --scale nan", "a scale must be finite"),
        ("compare bench.npz --name wide --scale bench.npz:multipliers", "give multiplier / 2^shift"),
        ("compare bench.npz --name wide --hw nvdla --bias bench.npz:a --set bias.operand_bits=4", "one left shift"),
        ("compare bench.npz --name wide --model digits-resnet", "do not apply to a bench's own operands"),
        ("identify bench.npz --name wide --table bench.npy --a bench.npy", "would replace an input"),
    ],
)
def test_bad_input(hwsim_cli, line, message):
    np.savez("bench.npz", a=draw(4, 4), b=draw(4, 4), wide=draw(4, 4, most=9999), multipliers=np.uint16([5, 6, 7, 8]))
    np.save("bench.npy", draw(4, 4))
    done = hwsim_cli(line)
    assert (done.status, message in done.err) == (2, True), done.err


def test_codes_of_other_formats_get_their_flags(hwsim_cli):
    a, b = (np.float16(draw(40, 4, seed=seed) / 64) for seed in (0, 1))
    np.savez("bench.npz", a=a.view(np.uint16), b=b.view(np.uint16), d=np.float32(a * b).sum(1).view(np.uint32))
    for command in ("compare", "identify"):
        done = hwsim_cli(f"{command} bench.npz --set inputs.format=int16 --set weights.format=int16")
        assert done.status == 1
        assert "--hw fp16 --set inputs.format=fp16 --set weights.format=fp16 --set accumulator.format=fp32" in done.out


def test_the_misses_are_listed_with_what_they_share(hwsim_cli):
    a, b = draw(30, 3), draw(3, 20)
    d = a @ b + draw(30, 20, seed=1) * (np.arange(20) == 7)
    np.savez("bench.npz", a=a, b=b, d=d)
    found = json.loads(hwsim_cli("identify bench.npz --json").out)
    assert (found["changes"], found["multiplier"]) == ({}, None)
    assert [trait["text"] for trait in found["misses"]["shared"]] == ["All misses lie in column 7; no match does"]
    assert [miss["index"] for miss in found["misses"]["cases"]] == np.argwhere(d != a @ b).tolist()
    operands = f"a = {' '.join(map(str, a[0]))}; b = {' '.join(map(str, b[:, 7]))}"
    assert f"[0, 7]: expected {(a @ b)[0, 7]}, measured {d[0, 7]}; {operands}" in hwsim_cli("identify bench.npz").out


def test_what_the_misses_of_a_float_unit_share():
    from hwsim.verify.identification import Evidence
    from hwsim.verify.identification.misses import misses_of

    a, fp16 = np.float16(draw(200) / 8 + 1 / 16), Word.named("fp16")
    a[:5], a[5:8], a[8:14] = 0, np.nan, 2.0**-20
    d = a.view(np.uint16).copy()
    d[:5], d[5:8], d[8:14] = 0x8000, 0x7FFF, 0x2000 + np.arange(6)
    tensors = {"inputs": a.view(np.uint16), "weights": np.full(200, 0x3C00, np.uint16), "accumulators": d}
    spec = hwsim.accelerator("fp16").spec
    workload = Workload("bench", spec, {name: Signal(x.reshape(-1, 1, 1), fp16) for name, x in tensors.items()})
    shared = misses_of(spec, [Evidence(workload)]).shared
    assert [(trait.kind, trait.count) for trait in shared] == [("zero_sign", 5), ("nan_code", 3), ("subnormal", 6)]


def multiplier_of(a, b, d, bits):
    np.savez("bench.npz", a=a, b=b, d=d)
    spec = INT8.updated({"inputs.format": f"int{bits}", "weights.format": f"int{bits}"})
    return approximate_multiplier(spec, [read_bench(spec, BenchFiles("bench.npz")).evidence])


def test_only_the_entries_that_the_sums_settle_are_recovered():
    codes = np.r_[0:8, -8:0]
    table = np.outer(codes, codes) + draw(16, 16, most=3)
    a, b = draw(900, 3, most=8), draw(900, 3, most=8, seed=1)
    a[a == 5] = 4
    # These two pairs occur only together, so just their sum is known.
    a[0, :2], b[0, :2] = 5, (1, 2)
    found = multiplier_of(a, b, table[a, b].sum(1), 4)
    assert (found.rule, found.whole_table, found.settled) == (None, None, 240)
    np.testing.assert_array_equal(found.table, np.where(np.arange(16)[:, None] == 5, np.nan, table))
    assert "the other 16 are unknown" in found.text


@pytest.mark.parametrize(("count", "wrong"), [(60, 60), (900, 900), (900, 12)])
def test_errors_that_no_multiplier_makes_get_no_table(count, wrong):
    a, b = draw(count, 3, most=8), draw(count, 3, most=8, seed=1)
    assert multiplier_of(a, b, (a * b).sum(1) + draw(count) * (np.arange(count) < wrong), 4) is None


def test_a_bias_for_each_column_gets_no_table():
    a, b = draw(400, 30, most=8), draw(30, 4, most=8)
    assert multiplier_of(a, b, a @ b + draw(4), 4) is None


def test_a_rule_that_the_operands_do_not_test_gives_no_table():
    a, b = draw(300, 4) & 127, draw(300, 4, seed=1)
    found = multiplier_of(a, b, ((a & -2) * b).sum(1), 8)
    assert (found.untested, found.whole_table) == (9, None)


def test_a_recorded_multiplier_is_recovered_and_saved(hwsim_cli, real_data):
    path = real_data("rtl") / "evoapprox/mul8s_1L2H.npz"
    done = hwsim_cli(f"identify {path} --out chip.yaml --table table.npy")
    assert (done.status, "reads bit 0 of a and bit 0 of b as 0" in done.out) == (0, True)
    spec, table, recorded = hwsim.accelerator("chip.yaml").spec, np.load("table.npy"), np.load(path)["table"]
    formats = spec.inputs.number_format, spec.weights.number_format
    np.testing.assert_array_equal(spec.product.multiplier.table(*formats)[0], recorded.view(np.int16))
    is_settled = ~np.isnan(table)
    assert 0 < is_settled.sum() < 1000
    np.testing.assert_array_equal(table[is_settled], recorded.view(np.int16)[is_settled])


@pytest.mark.parametrize("name", ["Gemmini, weight-stationary", "tiny-tpu", "CVFPU FMA", "x86 VDPBF16PS"])
def test_recorded_chips_from_their_formats_alone(hwsim_cli, real_data, monkeypatch, name):
    """benchmarks/identify.py has the slower ones."""
    monkeypatch.setattr("hwsim.verify.identification.search.EFFORT", 2000)
    chip = RECORDED_CHIPS[name]
    found = json.loads(hwsim_cli(f"identify {' '.join(chip.flags(real_data('rtl').parent))} --json").out)
    assert (found["fits"], found["changes"]) == (True, chip.changes)
