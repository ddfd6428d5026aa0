from decimal import Decimal

import numpy as np
import pydantic
import pytest
import yaml

import hwsim
from hwsim.spec import load_spec, preset_names, preset_text

CLEAN = "name: mine\narray:\n  rows: 8\n  dataflow: os\naccumulator:\n  bits: 16\ninputs:\n  headroom: 99.9\n"


def read(tmp_path, content):
    path = tmp_path / "chip.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return hwsim.accelerator(path).spec


@pytest.mark.parametrize("name", preset_names())
def test_presets_say_what_they_rest_on_and_survive_saving(name, tmp_path):
    chip = hwsim.accelerator(name, {"layers.*.fc.array.cols": 40})
    assert chip.spec.name == name
    assert chip.spec.evidence == ""
    assert load_spec(name).evidence.startswith(
        ("Measured silicon", "Matched RTL", "Matched runtime", "Documentation only", "Definition only", "Model only")
    )
    chip.save(tmp_path / "saved.yaml")
    assert hwsim.accelerator(str(tmp_path / "saved.yaml")) == chip
    assert read(tmp_path, preset_text(name)) == load_spec(name)


def test_int8_is_the_defaults():
    assert load_spec({}) == load_spec("int8", {"name": "custom", "description": "", "evidence": ""})


def test_a_spec_is_frozen():
    with pytest.raises(pydantic.ValidationError):
        load_spec("int8").accumulator.bits = 8


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# 8 × 16\n{CLEAN}".encode("cp1252"),
        CLEAN.replace("  ", "\xa0\xa0"),
        CLEAN.replace("99.9", "9.99e1").replace("16", "016").replace("os", "OS").replace("array", "Array"),
        "{name: mine, array.rows: '8', array.dataflow: os, accumulator: {bits: 16.0}, inputs.headroom: 99.9}",
        f"---\nversion: 1\nweights:\nlayers:\n{CLEAN}",
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


def shouted(value):
    """Names in capitals, and numbers with an exponent, as in 1.6E+1."""
    if isinstance(value, dict):
        return "{" + ",\r\n".join(f"{key.upper().replace('_', '-')}: {shouted(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(shouted, value))}]"
    return f"{Decimal(str(value)):E}" if type(value) in (int, float) else f"{value}".upper()


@pytest.mark.parametrize("name", ["int8-only", "tflite", "h100-fp8", "xnor-sram", "pcm"])
def test_every_key_takes_capitals_and_exponents(name, tmp_path):
    settings = load_spec(name).to_dict()
    settings = {key: x for key, x in settings.items() if key not in ("name", "description", "evidence")}
    clean = read(tmp_path, yaml.dump(settings, sort_keys=False))
    assert read(tmp_path, shouted(settings).encode("utf-8-sig")) == clean


def test_so_do_formats_and_layer_rules(tmp_path):
    small = {"family": "float", "exponent_bits": 3, "mantissa_bits": 2, "specials": "fn", "signed": True}
    settings = {
        "base": "mxfp8",
        "formats": {"small": small, "block": {"element": "small", "block_size": 32, "rule": "ceil"}},
        "layers": {"kind:linear": {"weights.format": "block"}},
    }
    clean, found = (
        read(tmp_path, text).for_layer("fc", "linear").weights.number_format
        for text in (yaml.dump(settings, sort_keys=False), shouted(settings))
    )
    assert (found, found.name) == (clean, "BLOCK")
    assert read(tmp_path, "base: PCM\ncells.mismatch: 1e-3\n").cells.mismatch == 0.001


def test_a_file_builds_on_a_preset_but_not_on_its_evidence(tmp_path):
    spec = read(tmp_path, "base: gemmini-ws\npartial.bits: 18\n")
    assert (spec.name, spec.evidence, spec.partial.bits, spec.partial.overflow) == ("chip", "", 18, "wrap")


def test_later_layer_rules_win():
    rules = {
        "kind:conv": {"weights.format": "int4"},
        "layer1": {"weights": {"format": "int6"}, "accumulator.bits": 20},
    }
    spec = load_spec("int8", {"layers": rules, "layers.*.conv2.weights.format": "int2"})
    names = ["conv1", "layer1.0.conv1", "layer10.conv1", "layer1.0.conv2"]
    assert [spec.for_layer(name, "conv").weights.format for name in names] == ["int4", "int6", "int4", "int2"]
    assert spec.for_layer("layer1.0.conv2", "conv").accumulator.bits == 20
    assert spec.for_layer("layer1.scores", "matmul").weights.format == "int8"


def test_an_override_leaves_the_order_of_rules_alone():
    spec = load_spec({"layers": {"*": {"weights.format": "int4"}, "conv1": {"weights.format": "int8"}}})
    first = spec.updated({"layers.*.accumulator.bits": 24}).for_layer("conv1", "conv")
    assert (first.weights.format, first.accumulator.bits) == ("int8", 24)
    assert spec.updated({"layers": None}).layers == ()


def test_a_rule_may_build_on_an_earlier_one():
    spec = load_spec({"layers": {"block": {"partial.bits": 20}, "block.0": {"partial.terms": 4}}})
    assert spec.for_layer("block.0", "conv").partial_terms == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"acumulator.bits": 16}, "did you mean 'accumulator.bits'"),
        ({"accumulator": {"bist": 16}}, "did you mean 'accumulator.bits'"),
        ({"dataflow": "os"}, "did you mean 'array.dataflow'"),
        ({"accumulator": 16}, "is a section"),
        ({"accumulator.bits": 65}, "accumulator.bits: must be from 2 to 64 with integer operands, not 65"),
        ({"accumulator.bits": 0}, "must be from 2 to"),
        ({"accumulator.bits": 16.5}, "accumulator.bits: must be a valid integer, not 16.5"),
        ({"accumulator.bits": True}, "bits cannot be true"),
        ({"accumulator.overflow": "ieee"}, "no infinity"),
        ({"accumulator.overflow": "wrapp"}, "did you mean 'wrap'"),
        ({"accumulator.fraction_bits": 40}, "accumulator.fraction_bits must be from -62 to 24"),
        ({"weights.format": "int40"}, "weights.format: int40"),
        ({"weights.granularity": 1}, "a group has from 2"),
        ({"inputs.granularity": "token"}, "needs inputs.dynamic"),
        ({"product.rounding": "stochastic"}, "only requantize.rounding"),
        ({"partial.terms": 4}, "until partial.bits or partial.format is set"),
        ({"zero_points": "unsupported"}, "needs inputs.symmetric: true"),
        ({"layers.fc.weights.fromat": "int4"}, "did you mean 'weights.format'"),
        ({"layers": {"fc": {"accumulator.bits": 99}}}, "layers.fc: accumulator.bits"),
        ({"layers": {"kind:liner": {}}}, "did you mean 'kind:linear'"),
        ({"layers": ["fc"]}, "maps each name pattern"),
        ({"partial": None}, "is a section; set one of its keys, such as partial.bits"),
        ({"partial.overflow": "wrap"}, "does nothing until partial.bits"),
        ({"accumulator.overflow": "clip"}, "choose from saturate, wrap, error, ieee$"),
        ({"layers.kind:matmul.weights.format": "int4"}, "follow inputs"),
        ({"layers": {"fc": {"seed": 1}}, "layers.fc.seed": 2}, "set twice"),
        ({"version": 2}, "version 1, not 2"),
    ],
)
def test_bad_settings(overrides, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.accelerator("int8", overrides)


BOMB = "name: &a0 [x, x]\n" + "".join(f"k{i}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "key: value"),
        ("array:\n\trows: 8\n", "line 2: YAML takes spaces"),
        ("seed: 1\nseed: 2\n", "line 2: 'seed' is set twice"),
        ("array: {rows: 8}\narray.rows: 4\n", "array.rows is set twice"),
        ("layers:\n  *.fc: {seed: 1}\n", "in quotes"),
        ("base:\n", "base is empty"),
        ("base: int9\n", "did you mean 'int8'"),
        ("seed: !!python/object/apply:os.getpid []\n", "line 1"),
        ("array: " + "[" * 5000, "nested more than"),
        ("#" * 300_000, "larger than the limit"),
        (BOMB, "line 7: .* passes the limit of 2,000,000 characters"),
        (b"\x00\x01\xff", "not a text file"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files(content, message, tmp_path):
    with pytest.raises(hwsim.HwsimError, match=f"chip.yaml.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("kernels", ["vector", "reference"])
@pytest.mark.parametrize(("preset", "fmt"), [("int8", "int2"), ("int8", "int16"), ("fp16", "int2"), ("pcm", "int2")])
def test_no_path_takes_more_terms_than_the_limit(preset, fmt, kernels):
    chip = hwsim.accelerator(preset, {"inputs.format": fmt, "weights.format": fmt}, kernels=kernels)
    ones = hwsim.QTensor.from_storage(np.broadcast_to(np.int8(1), (2**24 + 1, 2)), hwsim.get_format("int2"), 1.0, 0)
    with pytest.raises(hwsim.HwsimError, match="16,777,217 terms is past the limit"):
        chip.matmul(ones.transposed((1, 0)), ones)
    images = ones.rearranged(lambda x: x.T[..., None, None])
    with pytest.raises(hwsim.HwsimError, match="16,777,217 terms is past the limit"):
        chip.conv2d(images, images)


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("int8", {"layers.fc.inputs.format": "int33"}, "int33"),
        ("int8", {"layers.fc.partial.bits": 65}, "from 2 to 64"),
        ("fp16", {"accumulator.bits": 8193}, "from 2 to 8192"),
        ("pcm", {"weights.format": "int17"}, "up to 16 bits"),
        ("int8", {"array.cols": 16385, "layers.fc.array.compute": "analog"}, "at most 16,384"),
        ("pcm", {"adc.bits": 23}, "from 1 to 22"),
        ("pcm", {"adc.levels": 2**22 + 1}, "from 2 to 4194304"),
    ],
)
def test_the_stated_limits_hold(preset, changes, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.accelerator(preset, changes)
