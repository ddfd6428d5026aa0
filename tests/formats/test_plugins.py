"""The three ways to add a format, and `hwsim formats`."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given

import hwsim
from hwsim.formats import registry
from hwsim.formats.codebooks import tabulated
from hwsim.formats.definitions import read_definitions, write_definitions
from hwsim.spec import load_spec
from hwsim.verify import assert_conforms, strategies
from hwsim.verify.trial import same
from tests.support import ROOT

EXAMPLE = ROOT / "examples/my6.py"
HEAD = "import hwsim\nimport numpy as np\nclass Mine(hwsim.Format):\n    name, bits = 'mine', 3\n"
DEFINITIONS = """
formats:
  Lut3: [-1, -1/4, 0, 0.25, 1e0, .inf]
  tiny: {family: float, exponent_bits: 2, mantissa_bits: 2, specials: FINITE, bias: -1, subnormals: no}
  tiny_mx: {element: tiny, block_size: 8, rule: ceil}
  learned: {values: [0, 1, 2], thresholds: [0.25, 1.75]}
"""


def plug_in(decode, **members):
    return type("Mine", (hwsim.Format,), {"name": "mine", "bits": 3, "decode": decode, **members})()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "decode",
    [
        lambda self, codes: np.where(codes & 4, -(codes & 3), codes & 3) / 2,
        lambda self, code: Fraction(-(code & 3) if code & 4 else code, 2),
        lambda self, code: [0, 0.5, 1, 1.5, 0, -0.5, -1, -1.5][code],
        staticmethod(lambda codes: np.array([0, 1, 2, 3, 0, -1, -2, -3])[codes] / 2),
    ],
)
def test_decode_is_all_that_it_takes(decode):
    fmt = hwsim.register_format(plug_in(decode, redundant=True))
    assert hwsim.get_format("MINE") is fmt
    assert fmt.encode([[0.25, 0.75, -9]]).tolist() == [[0, 2, 7]]
    assert fmt.decode(np.uint8([7])).tolist() == [-1.5]
    assert hwsim.quantize([3, -1.2], "mine").dequantize().tolist() == [3, -1]
    assert hwsim.quantize([3, -1.2, 0.2], "mine_block2_e8m0").dequantize().tolist() == [3, -1, 0.1875]
    assert_conforms("mine")


def test_its_own_encode_and_scale_rule_are_used_at_any_size():
    fmt = plug_in(
        lambda self, c: c, encode=lambda self, x: np.clip(x, 0, 7) // 1, scale_for=lambda self, amax: amax / 2
    )
    assert hwsim.quantize(np.tile([4, 3.9], 5000), fmt).dequantize()[-2:].tolist() == [4, 2]
    assert hwsim.quantize(np.tile([4, 3.9], 5000), hwsim.BlockFormat(fmt)).dequantize()[-2:].tolist() == [4, 2]
    with pytest.raises(hwsim.HwsimError, match="its own encode, which takes no `rounding`"):
        fmt.encode(1, "ceil")
    table = tabulated(fmt)
    assert table.encode([0.99, 1, 6.9, 7]).tolist() == [0, 1, 6, 7]
    assert_conforms(table)


@pytest.mark.parametrize(
    ("fmt", "message"),
    [
        (plug_in(lambda self, c: c, name="Int8"), "'Int8' already belongs to a built-in format"),
        (plug_in(lambda self, c: c, name="bfloat16"), "already belongs to a built-in format"),
        (plug_in(lambda self, c: c, name="my format"), "needs a `name` of up to 64 letters"),
        (plug_in(lambda self, c: c, bits=0), "bits must be a whole number from 1 to 32"),
        (plug_in(lambda self, c: c, bits=17), "give it its own `encode`, `min_value` and `max_value`"),
        (plug_in(lambda self, c: 0 * c), "at least two different finite values"),
        (plug_in(lambda self, c: None), "mine.decode gives None for code 0"),
        (plug_in(lambda self, c: Fraction(int(c), 3)), r"gives Fraction\(1, 3\) for code 1"),
        (plug_in(lambda self, c: [1, 2]), "must return one number for each"),
        (plug_in(lambda self, c: [1, 2][c]), r"mine.decode failed: .*test_plugins.py, line \d+: IndexError"),
        (plug_in(lambda self, c: 1 << (10 * c)), "does an integer overflow there"),
        (plug_in(lambda self, c: c, max_value=lambda self: 7), "max_value is a number, not a method"),
        (plug_in(lambda self, c: c, past_max=3), "past_max must lie past its largest"),
        (plug_in(lambda self, c: c - 4, midpoints=lambda self, x, y: np.sqrt(x * y)), "which is not between"),
        (plug_in(lambda self, c: c, value_table=[1, 2]), "does not work as a format"),
        (hwsim.Format, "cannot make a Format: .*abstract"),
    ],
)
def test_a_broken_plug_in_is_refused(fmt, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.register_format(fmt)
    assert not registry.registered()


def test_an_instance_is_checked_without_being_registered():
    with pytest.raises(hwsim.HwsimError, match="does an integer overflow there"):
        hwsim.quantize([1], plug_in(lambda self, c: 1 << (10 * c)))


def test_a_subclass_of_a_family_is_taken_at_its_word():
    class WithFive(hwsim.FloatFormat):
        name = "with5"

        def decode(self, codes):
            return np.where(codes == 8, 5, super().decode(codes))

    fmt = hwsim.register_format(WithFive(2, 1, "finite"))
    assert (fmt.name, fmt.decode(fmt.encode([-0.1, 5.1])).tolist()) == ("with5", [0, 5])
    with pytest.raises(hwsim.HwsimError, match="cannot change decode"):
        type("Shifted", (hwsim.IntegerFormat,), {"decode": lambda self, codes: codes + 1})


def test_two_files_cannot_share_a_name_and_one_can_be_loaded_twice():
    for folder in ("a", "b"):
        Path(folder).mkdir()
        blocks = "FORMATS = [hwsim.BlockFormat(Mine(), rule=lambda amax: amax, name='blocks')]"
        Path(folder, "mine.py").write_text(HEAD + f"    def decode(self, c): return c\n{blocks}")
    assert [{fmt.name for fmt in hwsim.load_plugin("a/mine.py")} for _ in range(2)] == [{"mine", "blocks"}] * 2
    with pytest.raises(hwsim.HwsimError, match="already belongs to another format"):
        hwsim.load_plugin("b/mine.py")


def test_a_name_is_taken_once():
    first = hwsim.register_format(hwsim.Codebook([0, 1], "mine"))
    hwsim.register_format(hwsim.Codebook([0, 1], "mine"))
    with pytest.raises(hwsim.HwsimError, match="already belongs to another format"):
        hwsim.register_format(hwsim.Codebook([0, 2], "MINE"))
    assert hwsim.get_format("mine") == first
    hwsim.register_format(hwsim.Codebook([0, 2], "mine"), replace=True)
    assert hwsim.get_format("mine").max_value == 2


def test_entry_points(tmp_path, monkeypatch, request, hwsim_cli):
    (tmp_path / "lab_formats.py").write_text(HEAD + "    def decode(self, c): return c * c\n")
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    entries = "[hwsim.formats]\nlost = lab_missing:Lost\nmine = lab_formats:Mine\n"
    (tmp_path / "lab-1.dist-info/entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    registry._entry_point_failures.cache_clear()
    request.addfinalizer(registry._entry_point_failures.cache_clear)

    assert hwsim.get_format("mine").max_value == 49
    with pytest.raises(hwsim.HwsimError, match=r"the plug-in lost = lab_missing:Lost failed: .*No module named"):
        hwsim.get_format("lost")
    listed = hwsim_cli("formats list")
    assert (listed.status, "\nmine " in listed.out, "warning: the plug-in lost" in listed.err) == (0, True, True)


def test_formats_in_an_accelerator_file_belong_to_it():
    Path("npu.yaml").write_text(DEFINITIONS)
    spec = load_spec("npu.yaml")
    assert spec.scope["lut3"].decode(range(6)).tolist() == [-1, -0.25, 0, 0.25, 1, np.inf]
    assert spec.scope["tiny_mx"] == hwsim.BlockFormat("e2m2b-1_finite_nosub", "e8m0", 8, "ceil")
    assert spec.scope["learned"].encode([0.2, 0.25, 1.7, 1.75]).tolist() == [0, 1, 1, 2]
    with pytest.raises(hwsim.HwsimError, match="unknown format"):
        hwsim.get_format("tiny")
    hwsim.accelerator(spec).save("saved.yaml")
    assert load_spec("saved.yaml") == spec != load_spec({"name": "npu"})


@given(strategies.formats(max_bits=8))
def test_any_format_survives_its_definition(fmt):
    mine = plug_in(lambda self, codes: fmt.value_table[codes], bits=fmt.bits)
    renamed = type(fmt)(**{key: getattr(fmt, key) for key in fmt.__dataclass_fields__} | {"name": "mine"})
    for original in (mine, renamed):
        text = yaml.safe_dump(json.loads(json.dumps(write_definitions([original]), allow_nan=False)))
        assert same(read_definitions(yaml.safe_load(text), {})["mine"].value_table, fmt.value_table).all()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("int4: [0, 1]", "formats.int4: the name 'int4' already belongs"),
        ("a: [0, one]", r"values\[1\] is not a number: 'one'"),
        ("a: [0, 1/0]", "is not a number"),
        ("a: [0, 1e999]", "beyond float64"),
        ("a: {values: 0 1}", "values is a list"),
        ("a: {values: [0, 1, 2], bits: 1}", "with 3 values, bits must be"),
        ("a: {values: [0, 1], thresholds: [2]}", "one threshold between"),
        ("a: {family: flaot}", "did you mean 'float'"),
        ("a: {family: posit, bit: 8}", "did you mean 'bits'"),
        ("a: {family: posit}", "needs `bits`"),
        ("a: {family: log, bits: 8, signed: maybe}", "signed is true or false"),
        ("a: {element: b}", "unknown format 'b'"),
        ("{a: [0, 1], A: [0, 2]}", "one name twice"),
        ("- a", "maps each name to its definition"),
    ],
)
def test_bad_definitions(entry, message):
    Path("npu.yaml").write_text(f"formats:\n  {entry}")
    with pytest.raises(hwsim.HwsimError, match=message):
        load_spec("npu.yaml")


def test_the_example(hwsim_cli):
    for name in ("my6", "my6_blocks"):
        checked = hwsim_cli(f"formats check {name} --plugin {EXAMPLE} --reference {EXAMPLE}:nearest")
        assert (checked.status, checked.out.splitlines()[0]) == (0, f"{name} conforms, on every code")
    shown = json.loads(hwsim_cli(f"--plugin {EXAMPLE} formats show my6 --json").out)
    assert (shown["max"], shown["codes"][33]) == (147.25, {"code": 33, "value": -1.0})


def test_a_failed_check_has_status_1(hwsim_cli):
    Path("mine.py").write_text(HEAD + "    def decode(self, c): print('hello'); return c // 2\n")
    checked = hwsim_cli("formats check mine --plugin mine.py --json")
    assert (checked.status, json.loads(checked.out)["passed"]) == (1, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file 'mine.py'"),
        ("from math import sin", "mine.py defines no format"),
        ("class A(:", "mine.py, line 1: SyntaxError"),
        (HEAD, "cannot make a Mine"),
        (HEAD + "    def decode(self, c): return table[c]", "mine.py, line 5: NameError"),
        (HEAD.replace("mine", "nf4") + "    def decode(self, c): return c", "already belongs"),
    ],
)
def test_a_broken_file_gets_one_line(hwsim_cli, text, message):
    if text is not None:
        Path("mine.py").write_text(text)
    ran = hwsim_cli("formats list --plugin mine.py")
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert message in ran.err


def test_list_and_show(hwsim_cli):
    Path("npu.yaml").write_text(DEFINITIONS)
    listed = json.loads(hwsim_cli("formats list --hw npu.yaml --json").out)["formats"]
    assert {"nvfp4": 4.5, "tiny_mx": 6}.items() <= {fmt["name"]: fmt["bits_per_value"] for fmt in listed}.items()
    assert "0x5   101     inf" in hwsim_cli("formats show lut3 --plugin npu.yaml").out
    assert "24.0 bits at best" in hwsim_cli("formats show float32").out


def test_compare(hwsim_cli):
    x = np.random.default_rng(0).normal(size=(8, 64))
    np.savez("x.npz", first=x[:4], second=x[4:])
    rows = json.loads(hwsim_cli("formats compare x.npz mxfp4,int4 --granularity 16 --json").out)["formats"]
    assert [(row["format"], row["bits_per_value"]) for row in rows] == [("int4", 6), ("mxfp4", 4.25)]
    noise = np.square(hwsim.quantize(x, "mxfp4").dequantize() - x).sum()
    assert rows[1]["sqnr_db"] == pytest.approx(10 * np.log10(np.square(x).sum() / noise))
    assert "nvfp4" in hwsim_cli("formats compare digits-vit").out
    np.save("nan.npy", [1, np.nan])
    assert "nan.npy[1] = nan" in hwsim_cli("formats compare nan.npy").err
