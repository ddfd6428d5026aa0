"""compare finds the first difference, and names its cause."""

import gzip
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import hwsim
from hwsim.models.zoo import load_builtin
from hwsim.verify.comparison import Tolerance, compare
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.measurements import Reading
from hwsim.verify.vectors import Signal, Workload, directed
from hwsim.verify.words import Word

ARRAY = {"array.rows": 4, "array.cols": 6, "accumulator.bits": 24}


@pytest.fixture(scope="module")
def workload():
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-128, 128, shape) for shape in ((1, 40, 14), (1, 14, 18), (1, 1, 18)))
    tensors = {"inputs": Signal(a, Word(8)), "weights": Signal(b, Word(8)), "bias": Signal(99 * bias, Word(64))}
    return Workload("fc", hwsim.accelerator("int8", ARRAY).spec, tensors).solved()


@pytest.fixture(scope="module")
def golden(workload, tmp_path_factory):
    return write_export(tmp_path_factory.mktemp("golden"), [workload], Layout("tiles")).root


def dump(folder, matrix, in_tiles=True, digits=6):
    """As a bench writes it."""
    numbers = np.reshape(matrix, (40, 3, 6)).swapaxes(0, 1) if in_tiles else matrix
    (folder / "fc").mkdir(exist_ok=True)
    (path := folder / "fc/accumulators.hex").write_text(
        "".join(f"{x % 16**digits:0{digits}x}\n" for x in np.ravel(numbers).tolist())
    )
    return path


def test_the_first_difference_has_its_tile_pe_and_cycle(hwsim_cli, golden, workload, tmp_path):
    sums = workload.tensors["accumulators"].stored[0].copy()
    dump(tmp_path, sums)
    assert (done := hwsim_cli(f"compare {golden} {tmp_path}")).status == 0
    assert "All 720 numbers match" in done.out
    sums[2, 13] += 1
    sums[30, 8] -= 5  # Its tile comes first.
    path = dump(tmp_path, sums)
    done = hwsim_cli(f"compare {golden} {path} --json")
    [case] = json.loads(done.out)["cases"]
    assert (done.status, case["mismatches"], case["largest_error"]) == (1, 2, 5)
    first = case["first"]
    assert (first["index"], first["error"], first["where"]) == ([0, 30, 8], -5, f"{path}, line {240 + 30 * 6 + 3}")
    assert (first["tile"], first["pe"], first["cycle"]) == (7, [3, 2], 7 * (8 + 6 + 40 - 2) + 4 + 30 + 3 + 2)
    assert "No known pattern" in hwsim_cli(f"compare {golden}/fc/accumulators.hex {path}").out


def swapped_bytes(x):
    return np.array([int.from_bytes((v % 2**24).to_bytes(3), "little") for v in x.ravel().tolist()])


def with_line(x, index, value):
    x = x.copy()
    x[index] = value
    return x


FAULTS = {
    "stuck": (lambda x, a, b: x | 32, "stuck_bit", {"bits": [5], "levels": [1]}),
    "stuck in a column": (lambda x, a, b: with_line(x, np.s_[:, 2::6], x[:, 2::6] & ~8), "stuck_bit", {"columns": [2]}),
    "dead column": (lambda x, a, b: with_line(x, np.s_[:, 4::6], 0), "dead_column", {"columns": [4], "of": "array"}),
    "dead output row": (lambda x, a, b: with_line(x, 7, 0), "dead_row", {"rows": [7], "of": "output"}),
    "dead row of PEs": (lambda x, a, b: x - a[:, 1::4] @ b[1::4], "dead_row", {"row": 1}),
    "dead PE": (
        lambda x, a, b: x - a[:, 3::4] @ b[3::4] * (np.arange(18) % 6 == 5),
        "dead_pe",
        {"row": 3, "col": 5},
    ),
    "stuck input line": (
        lambda x, a, b: x + (~a[:, 2::4] & 4) @ b[2::4],
        "stuck_bit",
        {"of": "input", "bits": [2], "levels": [1], "row": 2},
    ),
    "no sign extension": (lambda x, a, b: x + 65536 * (a[:, :, None] * b < 0).sum(1), "sign_extension", {"bits": 16}),
    "unsigned weights": (lambda x, a, b: x + a @ (256 * (b < 0)), "signedness", {"of": "weights"}),
    "no bias": (lambda x, a, b: a @ b, "bias", {}),
    "last product": (lambda x, a, b: x - np.outer(a[:, -1], b[-1]), "missing_product", {"k": 13}),
    "a row late": (lambda x, a, b: with_line(np.roll(x, 1, 0), 0, 0), "shifted", {"shift": 6}),
    "bytes": (lambda x, a, b: swapped_bytes(x), "byte_order", {}),
    "lanes": (lambda x, a, b: x.reshape(40, 3, 6)[..., ::-1], "lane_order", {"lanes": 6}),
    "zero-extended": (lambda x, a, b: x % 2**20, "signedness", {"bits": 20}),
    "offset binary": (lambda x, a, b: x + 2**23, "signedness", {}),
    "halved": (lambda x, a, b: x >> 1, "bit_shift", {"bits": -1}),
    "offset": (lambda x, a, b: x - 3, "offset", {"offset": -3}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_named(golden, workload, tmp_path, name):
    fault, kind, details = FAULTS[name]
    dump(
        tmp_path,
        fault(*(workload.tensors[x].stored[0].astype(np.int64) for x in ("accumulators", "inputs", "weights"))),
    )
    cause = compare(golden, tmp_path).findings[0]
    assert (cause.kind, {key: cause.details.get(key) for key in details}) == (kind, details)
    assert cause.explains > 0.95


@pytest.mark.parametrize(("order", "axes"), [((0, 1), ["m", "n_tile", "n"]), ((1, 0), ["n_tile", "n", "m"])])
def test_data_that_was_not_written_in_tiles(golden, workload, tmp_path, order, axes):
    dump(tmp_path, workload.tensors["accumulators"].stored[0].transpose(order), in_tiles=False)
    cause = compare(golden, tmp_path).findings[0]
    assert (cause.kind, cause.details["axes"]) == ("transposed", axes)


def causes(folder, expected, measured):
    np.save(folder / "x.npy", expected.astype(np.int16))
    np.save(folder / "y.npy", measured.astype(np.int16))
    return [x.kind for x in compare(folder / "x.npy", folder / "y.npy").findings if x.explains]


def test_a_cause_that_adds_nothing_to_a_better_one_is_left_out(tmp_path):
    x = np.random.default_rng(0).integers(-110, 110, (40, 6))
    x[:, 2] += 300
    assert causes(tmp_path, x, x.clip(-100, 100)) == ["clamped"]  # Column 2 is at 100 throughout.


def test_a_column_of_ties_is_not_dead(tmp_path):
    x = np.random.default_rng(0).integers(-99, 99, (10, 6))
    x[:, 2], errors = 7, np.zeros_like(x)
    errors[:, 2], errors[1:5, 0], errors[5:9, 5] = -1, 1, 1
    assert causes(tmp_path, x, x + errors) == []
    assert causes(tmp_path, x, x + 7 * errors) == ["dead_column"]


def test_noise_has_no_cause(golden, workload, tmp_path):
    dump(tmp_path, workload.tensors["accumulators"].stored + np.random.default_rng(0).integers(-40, 41, (1, 40, 18)))
    assert [finding for finding in compare(golden, tmp_path).findings if finding.explains] == []


@pytest.mark.parametrize(
    ("preset", "bug"),
    [
        ("int8", {"accumulator.bits": 33}),
        ("gemmini-ws", {"requantize.rounding": "nearest_away"}),
        ("v100-fp16", {"fused.alignment_bits": 24}),
    ],
)
def test_another_datapath_is_named(preset, bug, tmp_path):
    chip = hwsim.accelerator(preset)
    write_export(tmp_path / "golden", cases := directed(chip), Layout(file_types="npy"))
    write_export(tmp_path / "chip", [case.on(chip.spec.updated(bug)) for case in cases])
    cause = compare(tmp_path / "golden", tmp_path / "chip").findings[0]
    assert (cause.kind, cause.details, cause.explains) == ("datapath", {"settings": bug}, 1)


def test_a_tolerance_gives_bias_spread_and_snr_by_column(hwsim_cli, golden, workload, tmp_path):
    sums = workload.tensors["accumulators"].stored[0]
    errors = np.random.default_rng(0).integers(-3, 4, sums.shape) + 10 * (np.arange(18) % 6 == 2)
    dump(tmp_path, sums + errors)
    [found] = compare(golden, tmp_path, tolerance=Tolerance(13)).differences
    column = found.columns[2]
    assert found.passes
    assert (column.bias, column.spread) == pytest.approx((errors[:, 2::6].mean(), errors[:, 2::6].std()))
    assert column.snr_db == pytest.approx(10 * np.log10(sums[:, 2::6].var() / np.mean(errors[:, 2::6] ** 2)))
    assert found.channels[8].bias == pytest.approx(errors[:, 8].mean())
    statuses = [
        hwsim_cli(f"compare {golden} {tmp_path} {flags}").status
        for flags in ("--tolerance 12", "--max-bias 11", "--min-snr 70")
    ]
    assert statuses == [1, 0, 1]
    assert [
        line.split()[0]
        for line in hwsim_cli(f"compare {golden} {tmp_path} --max-bias 2").out.splitlines()
        if "FAILS" in line
    ] == ["2"]


def test_a_zipped_dump_is_found(golden, workload, tmp_path):
    path = dump(tmp_path, workload.tensors["accumulators"].stored[0])
    path.with_suffix(".hex.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    assert compare(golden, tmp_path).passes


def test_unknown_bits_are_never_zeros(hwsim_cli, tmp_path):
    (tmp_path / "a.hex").write_text("00\n00\n7f\n")
    (tmp_path / "b.hex").write_text("00\nxx\n7f\n")
    done = hwsim_cli(f"compare {tmp_path}/a.hex {tmp_path}/b.hex --tolerance 5")
    assert done.status == 1
    assert "b.hex, line 2)\n  expected 0, measured x or z" in done.out


def test_padding_is_not_compared(workload, tmp_path):
    write_export(tmp_path / "golden", [workload.part(cols=slice(0, 17))], Layout("tiles"))
    path = dump(tmp_path, workload.tensors["accumulators"].stored)
    path.write_text(path.read_text()[:-7] + "xxxxxx\n")
    assert compare(tmp_path / "golden", path).passes


def test_floats_differ_in_ulps(tmp_path):
    x = np.array([[1, -0.0, 6e-8], [65504, np.nan, -2]], np.float16)
    np.save(tmp_path / "a.npy", x)
    np.save(tmp_path / "b.npy", np.array([[1.002, 0, -6e-8], [np.inf, np.nan, -2]], np.float16))
    [found] = compare(tmp_path / "a.npy", tmp_path / "b.npy").differences
    assert (found.mismatches, found.unit, found.largest_error, found.first.error) == (4, "ULP", 2, 2)
    assert compare(tmp_path / "a.npy", tmp_path / "b.npy", tolerance=Tolerance(2)).passes


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[:-1], "accumulators.hex, line 719: the file ends with 719 numbers, not 720"),
        (lambda lines: [*lines, "0"], "accumulators.hex, line 721"),
        (lambda lines: [*lines[:99], "12g4", *lines[100:]], "accumulators.hex, line 100"),
    ],
)
def test_short_long_and_malformed_files(hwsim_cli, golden, workload, tmp_path, edit, message):
    path = dump(tmp_path, workload.tensors["accumulators"].stored)
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    done = hwsim_cli(f"compare {golden} {tmp_path}")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert message in done.err


def test_measured_layers_are_fed_back(hwsim_cli, digits, tmp_path):
    sim = hwsim.compile(load_builtin("digits-resnet"), hwsim.accelerator("int8"), [digits.calibration[:32]])
    sim.save(tmp_path / "p.hwsim")
    np.savez(tmp_path / "d.npz", x=digits.images[:12], y=digits.labels[:12])
    model, broken = f"{tmp_path}/p.hwsim --data {tmp_path}/d.npz", {"layers.layer1.0.conv2.accumulator.bits": 13}
    hwsim_cli(f"export {model} --out {tmp_path}/v --layer layer1.0.conv2 --layer fc --samples 2:12 --layout tiles")
    layer, last = (case.workload() for case in open_export(tmp_path / "v").cases)
    write_export(
        tmp_path / "chip",
        [layer.on(layer.spec.updated({"accumulator.bits": 13})), last],
        Layout("tiles", file_types="npy"),
    )
    x = digits.images[2:12]
    right, wrong = sim(x).double(), sim.on(broken)(x).double()
    for tensor in ("accumulators", "outputs"):
        found = json.loads(
            hwsim_cli(f"compare {tmp_path}/v {tmp_path}/chip --tensor {tensor} --no-explain --json --model {model}").out
        )
        assert [cost["layer"] for cost in found["feedback"]] == [found["first_layer"]] == ["layer1.0.conv2"]
        assert found["feedback"][0]["measured_top1"] == (wrong.argmax(1) == digits.labels[2:12]).double().mean()
        assert found["feedback"][0]["sqnr_db"] == pytest.approx(
            10 * (right.square().sum() / (right - wrong).square().sum()).log10().item()
        )
    done = hwsim_cli(f"compare {tmp_path}/v {tmp_path}/chip --no-explain --model {model} --set accumulator.bits=14")
    assert "other numbers in layer1.0.conv2" in done.err


def test_an_snr_never_passes_what_it_cannot_measure(tmp_path):
    np.save(tmp_path / "one_row.npy", np.arange(6)[None])
    np.save(tmp_path / "garbage.npy", np.full((1, 6), 999))
    x = np.arange(8, dtype=np.float16).reshape(4, 2)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "infinite.npy", np.where(x > 5, np.float16(np.inf), x))
    for expected, measured in (("one_row", "garbage"), ("x", "infinite")):
        assert not compare(
            tmp_path / f"{expected}.npy", tmp_path / f"{measured}.npy", tolerance=Tolerance(snr_db=0)
        ).passes


def test_a_stuck_bit_is_no_offset(tmp_path):
    x = np.maximum(np.random.default_rng(0).integers(-100, 100, (50, 8)), 0)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x | 4)
    assert compare(tmp_path / "x.npy", tmp_path / "y.npy").findings[0].kind == "stuck_bit"


def test_an_export_is_no_dump_of_itself(golden, workload, tmp_path):
    own, copy = golden / "fc/accumulators.hex", shutil.copytree(golden, tmp_path / "copy")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/fc").symlink_to(golden / "fc")
    for measured in (golden, copy, tmp_path / "links"):
        with pytest.raises(hwsim.HwsimError, match="has no dump"):
            compare(golden, measured)
    for expected, measured in ((golden, own), (own, own), (copy / "topology.csv",) * 2):
        with pytest.raises(hwsim.HwsimError, match="the expected numbers themselves"):
            compare(expected, measured)
    dump(copy, workload.tensors["accumulators"].stored)
    assert compare(golden, copy).passes


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    case = directed(hwsim.accelerator("int8", {"array.rows": 2, "array.cols": 2}))[-1]
    cases = [replace(case, name=name) for name in ("block.fc", "head")]
    return write_export(tmp_path_factory.mktemp("two"), cases).root


def bench(export, folder, right, others):
    """Right dumps under their own names, and other files: wrong numbers, unless their text is given."""
    wrong = "7f\n" * (len((export / "head/outputs.hex").read_text().splitlines()) - 1)
    texts = {name: (export / name).read_text() for name in right} | {name: x or wrong for name, x in others.items()}
    for name, content in texts.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(content)


SUMS = ["block_fc/accumulators.hex", "head/accumulators.hex"]
EVERY_RESULT = [*SUMS, "block_fc/outputs.hex", "head/outputs.hex"]


@pytest.mark.parametrize(
    "name", ["head/outputs.log", "Head/Outputs.HEX", "head/outputs", "head-outputs.out", "block.fc/outputs.hex"]
)
def test_a_dump_is_read_however_its_name_is_spelt(two_layers, tmp_path, name):
    bench(two_layers, tmp_path, SUMS, {name: None})
    found = compare(two_layers, tmp_path, reading=Reading(radix="hex"), explain=False)
    assert (found.first.file, found.unread) == (str(tmp_path / name), [])


@pytest.mark.parametrize(
    ("right", "name", "content", "is_likely"),
    [
        (SUMS, "head/output.hex", None, True),
        (SUMS, "head/y.log", None, True),
        (SUMS, "head/dut_out.log", "t=5 y=7f\n", True),
        (SUMS, "run2/head/outputs.hex", None, True),
        (SUMS, "outputs.hex", None, True),
        (SUMS, "sim.log", "Simulation finished at 100 ns\n", False),
        (SUMS, "head/inputs.hex", None, False),
        (SUMS, "accumulator.v", "module accumulator; endmodule\n", False),
        (EVERY_RESULT, "head/outputs_rtl.hex", None, True),
        (EVERY_RESULT, "head/outputs.log", None, True),
        (EVERY_RESULT, "haed/outputs.hex", None, True),
        (EVERY_RESULT, "firmware.hex", None, False),
        (EVERY_RESULT, "output.log", "Simulation finished at 100 ns\n", False),
        (EVERY_RESULT[1::2], "head/trace.csv", "cycle,sum\n" + "1,2\n" * 9, False),
    ],
)
def test_every_other_file_is_named_and_a_likely_dump_fails(two_layers, tmp_path, right, name, content, is_likely):
    bench(two_layers, tmp_path, right, {name: content})
    found = compare(two_layers, tmp_path)
    assert [(one.path, one.is_likely_dump) for one in found.unread] == [(str(tmp_path / name), is_likely)]
    assert (found.passes, found.first) == (not is_likely, None)


def test_what_was_not_compared_reaches_every_view(hwsim_cli, two_layers, tmp_path):
    bench(two_layers, dumps := tmp_path / "d", SUMS[1:], {"head/output.hex": None, "notes.txt": "second run\n"})
    done = hwsim_cli(f"compare {two_layers} {dumps} --report {tmp_path}/page.html")
    assert (done.status, "All " in done.out) == (1, False)
    for view in (" ".join(done.out.split()), page := (tmp_path / "page.html").read_text()):
        assert all(part in view for part in ("no dump: block.fc, head outputs", "output.hex looks like", "notes.txt"))
    assert "incomplete" in page
    found = json.loads(hwsim_cli(f"compare {two_layers} {dumps} --json").out)
    assert (found["passes"], found["missing"], len(found["unread"])) == (False, ["block.fc"], 2)
    assert found["missing_tensors"] == {"block.fc": ["accumulators", "outputs"], "head": ["outputs"]}
    assert "output.hex looks like a dump" in hwsim_cli(f"identify {two_layers} {dumps}").err
    assert compare(two_layers, dumps, tensor="accumulators").passes


def test_dumps_of_layers_that_were_not_chosen_do_not_fail(two_layers, tmp_path):
    bench(two_layers, tmp_path, SUMS, {"block_fc/outputs.hex": None, "block_fc/output_rtl.hex": None})
    found = compare(two_layers, tmp_path, layers=["head"])
    assert (found.passes, len(found.unread)) == (True, 3)
    assert compare(two_layers, tmp_path / "head").missing == ["block.fc"]
    with pytest.raises(hwsim.HwsimError, match="nothing to compare"):
        compare(two_layers, tmp_path, layers=[])


@pytest.mark.parametrize("content", ["\n", "// started\n", "00\n"])
def test_an_empty_or_short_dump_beside_right_ones_is_refused(two_layers, tmp_path, content):
    bench(two_layers, tmp_path, SUMS, {"head/outputs.hex": content})
    with pytest.raises(hwsim.HwsimError, match=r"outputs\.hex"):
        compare(two_layers, tmp_path)


def test_adc_codes_are_compared_without_being_asked_for(tmp_path):
    a, b = (np.random.default_rng(0).integers(0, 8, shape) for shape in ((1, 3, 8), (1, 8, 2)))
    tensors = {"inputs": Signal(a, Word(8)), "weights": Signal(b, Word(8))}
    spec = hwsim.accelerator("int8", {"array.compute": "analog"}).spec
    [case] = write_export(tmp_path / "v", [Workload("fc", spec, tensors)]).cases
    np.save(tmp_path / "fc_accumulators.npy", case.in_file_order("accumulators"))
    np.save(tmp_path / "fc_adc_codes.npy", case.in_file_order("adc_codes") ^ 1)
    assert compare(tmp_path / "v", tmp_path).first.tensor == "adc_codes"


@pytest.mark.parametrize("limit", ["error", "bias", "snr_db"])
def test_a_tolerance_that_nothing_can_miss_is_refused(limit):
    with pytest.raises(hwsim.HwsimError, match="NaN"):
        Tolerance(**{limit: float("nan")})
