"""identify finds a datapath from its outputs, and is honest about what they leave open."""

import json

import numpy as np
import pytest

import hwsim
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.vectors import directed
from tests.support.hidden_chips import mispredicted, random_chip, recover
from tests.support.recordings import TYPES, identify_flags

# Block size, alignment bits and result bits. A recording of one block shows only that the block is no shorter.
PUBLISHED = {
    "V100/fp16": (4, 23, None),
    **{f"{chip}/{kind}": (8, 24, None) for chip in ("A100", "Ada") for kind in ("fp16", "bf16")},
    **{f"{chip}/tf32": (4, 24, None) for chip in ("A100", "Ada")},
    **{f"Ada/{kind}": (16, 13, 13) for kind in TYPES},
    **{f"H100/{kind}": (32, 13, 13) for kind in TYPES},
    **{f"H100/{kind}": (16, 25, None) for kind in ("fp16", "bf16")},
    "H100/tf32": (4, 25, None),
}


def test_each_tensor_core_from_its_raw_files(hwsim_cli, real_data, tmp_path):
    paths = sorted(path for name in PUBLISHED for path in real_data("tensor-cores").glob(f"{name}/d_*.txt"))
    assert len(paths) == 20
    for path in paths:
        kind, result = path.parent.name, path.stem[-4:]
        done = hwsim_cli(f"identify {' '.join(identify_flags(path))} --out {tmp_path}/s.yaml --force")
        assert (done.status, done.out[:23]) == (0, "All 5,000 outputs match"), path
        spec = hwsim.accelerator(tmp_path / "s.yaml").spec
        block, alignment, bits = PUBLISHED[f"{path.parts[-3]}/{kind}"]
        assert spec.tree.size == block
        if result == "fp32":
            assert (spec.fused.alignment_bits, spec.fused.result_bits, spec.accumulator.rounding) == (
                alignment,
                bits,
                "toward_zero",
            )


@pytest.mark.parametrize("seed", [7, 9])
def test_a_hidden_integer_chip_is_recovered(seed):
    """benchmarks/identify.py does this for 50."""
    start, chip = random_chip(seed)
    found = recover(start, chip)
    assert found.fits
    assert mispredicted(found.accelerator, chip)[0] == 0 < mispredicted(start, chip)[0]


def operands(rows=600, depth=48, most=128):
    rng = np.random.default_rng(0)
    return rng.integers(-most, most, (rows, 1, depth)), rng.integers(-most, most, (rows, depth, 1))


@pytest.mark.parametrize(
    "hidden",
    [
        {"tree.size": 4, "accumulator.bits": 16},
        {
            "product.drop_bits": 2,
            "product.rounding": "nearest_up",
            "accumulator.bits": 13,
            "accumulator.overflow": "wrap",
        },
        {"partial.bits": 16, "partial.overflow": "wrap", "partial.terms": 8},
    ],
)
def test_random_operands_are_enough_for_a_narrow_datapath(hidden):
    (a, b), c = operands(), 4 * np.arange(-300, 300).reshape(-1, 1, 1)
    found = hwsim.identify(
        a, b, hwsim.accelerator("int8", hidden).matmul(a, b, c).values, c, start=hwsim.accelerator("int8")
    )
    assert (found.matched, found.total, found.changes) == (600, 600, hidden)


def test_a_requantizer_from_its_outputs_alone():
    a, b = (x.reshape(-1, 48) for x in operands(40))
    chip = hwsim.accelerator("int8", {"accumulator.bits": 17, "requantize.rounding": "toward_zero"})
    measured = chip.requantize(chip.matmul(a, b.T), scale := np.linspace(0.001, 0.002, 40), 5)
    found = hwsim.identify(a, b.T, measured, scale=scale, zero_point=5)
    assert found.changes == {"accumulator.bits": 17, "requantize.rounding": "toward_zero"}


@pytest.mark.parametrize(
    "hidden",
    [
        {"product.format": "fp16", "accumulator.rounding": "toward_zero"},
        {"tree.size": 4, "tree.format": "fp16"},
    ],
)
def test_float_datapaths_that_are_not_fused(hidden):
    a, b = (np.random.default_rng(seed).normal(size=(24, 24)).astype(np.float16) for seed in (0, 1))
    found = hwsim.identify(a, b, hwsim.accelerator("fp16", hidden).matmul(a, b).values, start="fp16")
    assert found.fits
    assert hwsim.accelerator("fp16", found.changes).spec.registers == hwsim.accelerator("fp16", hidden).spec.registers


def test_what_is_left_open_is_said_and_the_vectors_settle_it(hwsim_cli, tmp_path):
    chip, (a, b) = hwsim.accelerator("int8", {"accumulator.bits": 22, "tree.size": 8}), operands(most=16)
    np.savez(tmp_path / "bench.npz", a=a[:, 0], b=b[..., 0], d=chip.matmul(a, b).values)
    files = " ".join(f"{tmp_path}/bench.npz:{name}" for name in "abd")
    found = json.loads(hwsim_cli(f"identify {files} --vectors {tmp_path}/v --json").out)
    assert found["changes"] == {}
    assert {22, 32, 64} <= set(found["ambiguous"]["accumulator.bits"])
    assert (8 in found["ambiguous"]["tree.size"], "accumulator.bits" in found["inseparable"]) == (True, False)
    write_export(
        tmp_path / "chip",
        [case.workload().on(chip.spec) for case in open_export(tmp_path / "v").cases],
        open_export(tmp_path / "v").layout,
    )
    found = json.loads(hwsim_cli(f"identify {tmp_path}/v {tmp_path}/chip --bits 22 --tensor accumulators --json").out)
    assert found["changes"] == {"tree.size": 8, "accumulator.bits": 22}
    assert "accumulator.bits" not in found["ambiguous"]


def test_if_nothing_fits_the_nearest_is_shown(hwsim_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("hwsim.verify.identification.search.EFFORT", 300)
    a, b = operands(60, 6)
    measured = hwsim.accelerator("int8", {"accumulator.bits": 15}).matmul(a, b).values.ravel()
    measured[:3] ^= 21
    for name, x in (("a", a[:, 0]), ("b", b[..., 0]), ("d", measured)):
        np.savetxt(tmp_path / f"{name}.csv", x, "%d", ",")
    done = hwsim_cli(f"identify {tmp_path}/a.csv {tmp_path}/b.csv {tmp_path}/d.csv")
    assert done.status == 1
    assert "The nearest matches 57 of 60, with:\n  accumulator.bits: 15\nIt misses 3:" in done.out
    found = hwsim.identify(a, b, np.ma.masked_array(measured, np.arange(60) < 3))
    assert (found.matched, found.total) == (57, 57)


def test_bad_input(hwsim_cli, tmp_path):
    a, b = operands(4, 3)
    with pytest.raises(hwsim.HwsimError, match=r"measured has shape \(5,\), but a @ b has \(4, 1, 1\)"):
        hwsim.identify(a, b, np.zeros(5))
    with pytest.raises(hwsim.HwsimError, match=r"measured\[0, 0, 0\] = 0.5"):
        hwsim.identify(a, b, np.full(4, 0.5))
    for name, text in (("a", "-1 2\n3 4\n"), ("d", "-5\n6\n7\n"), ("x", "0x1 0x2\n0x3 xx\n"), ("big", "-1 2\n3 400\n")):
        (tmp_path / f"{name}.txt").write_text(text)
    for names, message in [
        ("a a d", "d.txt, line 3"),
        ("x a d", "line 2"),
        ("a big d", "line 2: 400"),
        ("a", "A B MEASURED"),
    ]:
        done = hwsim_cli("identify " + " ".join(f"{tmp_path}/{name}.txt" for name in names.split()))
        assert (done.status, message in done.err) == (2, True), done.err


def test_a_layer_that_differs_is_never_left_out(hwsim_cli, tmp_path):
    chip = hwsim.accelerator("int8", {"array.rows": 2, "array.cols": 3})
    products, *_, ties = directed(chip)
    ties = ties.on(chip.spec.updated({"requantize.rounding": "floor"}))
    write_export(tmp_path / "v", [products, ties], Layout("tiles", lanes="row"))
    write_export(tmp_path / "chip", [products, ties.on(chip.spec)], Layout("tiles", lanes="row"))
    found = json.loads(hwsim_cli(f"identify {tmp_path}/v {tmp_path}/chip --vectors {tmp_path}/more --json").out)
    assert found["changes"] == {"requantize.rounding": "nearest_even"}
    assert {case.entry.tensors["outputs"].lanes for case in open_export(tmp_path / "more").cases} == {3}


def test_files_keep_their_shapes(hwsim_cli, tmp_path):
    a, b = (x.reshape(6, 6) for x in operands(6, 6))
    for name, x in (("a", a), ("b", b), ("c", a[:, :1]), ("d", a @ b + a[:, :1]), ("wide", (a @ b).reshape(4, 9))):
        np.save(tmp_path / f"{name}.npy", x)
    operand_files = f"identify {tmp_path}/a.npy {tmp_path}/b.npy --c {tmp_path}/c.npy"
    assert "All 36 outputs match" in hwsim_cli(f"{operand_files} {tmp_path}/d.npy").out
    assert "has the shape (4, 9)" in hwsim_cli(f"{operand_files} {tmp_path}/wide.npy").err


def degenerate_cases():
    a, b = (x.reshape(12, 16) for x in operands(12, 16))
    c, zeros, small = np.arange(-72, 72).reshape(12, 12) << 14, np.zeros((12, 12), int), np.array([[100], [-90], [70]])
    wrapping = hwsim.accelerator("int8", {"accumulator.bits": 4, "accumulator.overflow": "wrap"})
    return {
        "in reset": (a, b.T, zeros, None, "constant"),
        "stuck at all ones": (a, b.T, zeros - 1, None, "constant"),
        "one known output": (a, b.T, np.ma.masked_array(a @ b.T, c != 0), None, "one output"),
        "dead multipliers": (a // 16, b.T // 16, c, c, "inputs of zero"),
        "idle inputs": (0 * a, b.T, c, c, "inputs of zero"),
        "three nibbles": (small, [[3]], wrapping.matmul(small, [[3]]).values, None, "by chance"),
    }


@pytest.mark.parametrize("name", degenerate_cases())
def test_data_that_cannot_tell_datapaths_apart_is_refused(name):
    *arrays, message = degenerate_cases()[name]
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.identify(*arrays)


def test_a_dead_chip_leaves_no_spec(hwsim_cli, tmp_path):
    a, b = operands(8, 4)
    np.savez(tmp_path / "bench.npz", a=a[:, 0], b=b[..., 0], d=np.zeros(8, int))
    done = hwsim_cli(f"identify {' '.join(f'{tmp_path}/bench.npz:{name}' for name in 'abd')} --out {tmp_path}/s.yaml")
    assert (done.status, "constant" in done.err, (tmp_path / "s.yaml").exists()) == (2, True, False)


def test_low_bits_that_the_operands_never_set_are_left_open():
    a, b = operands(40, 8, most=16)
    assert hwsim.identify(4 * a, b, 4 * a @ b).ambiguous["product.drop_bits"] == (0, 1, 2)


def test_bits_is_the_width_of_c_too(hwsim_cli, tmp_path):
    a, b = operands(40, 8)
    c = np.random.default_rng(1).integers(-(2**32), 2**32, (40, 1, 1))
    patterns = {name: (x % 2**34).astype(np.uint64).ravel() for name, x in (("c", c), ("d", a @ b + c))}
    np.savez(path := tmp_path / "bench.npz", a=a[:, 0], b=b[..., 0], **patterns)
    found = json.loads(hwsim_cli(f"identify {path}:a {path}:b {path}:d --c {path}:c --bits 34 --json").out)
    assert (found["matched"], found["changes"]) == (40, {"accumulator.bits": 33})


def test_vectors_that_leave_the_multipliers_idle_identify_a_requantizer(hwsim_cli, tmp_path):
    chip = hwsim.accelerator("int8", {"array.rows": 2, "array.cols": 2})
    [ties] = (case for case in directed(chip) if case.name == "requantize")
    write_export(tmp_path / "v", [ties])
    write_export(tmp_path / "chip", [ties.on(chip.spec.updated({"requantize.rounding": "nearest_up"}))])
    found = json.loads(hwsim_cli(f"identify {tmp_path}/v {tmp_path}/chip --json").out)
    assert found["changes"] == {"requantize.rounding": "nearest_up"}
    (tmp_path / "chip/requantize/outputs.hex").write_text("xx\n" * found["total"])
    assert "outputs.hex is x or z" in hwsim_cli(f"identify {tmp_path}/v {tmp_path}/chip").err
