"""What a command makes of a model and its data: the preprocessing, the labels, and which samples are scored."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from hwsim.cli.options import Request
from hwsim.cli.preparation import open_source, prepare, prepare_unscored
from hwsim.errors import DataError, HwsimError, HwsimWarning, ModelError
from hwsim.models.data import open_dataset
from hwsim.models.preprocess import Preprocess
from hwsim.models.sources import load_model
from hwsim.models.texts import TokenDataset

LABELS = np.arange(12) % 3
PIXELS = (100 + 40 * np.eye(3)[LABELS][:, None, None] + np.random.default_rng(0).random((12, 8, 8, 3)) * 9).astype("u1")
pytestmark = pytest.mark.filterwarnings("ignore:without --calibration")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import torch\ndef build(): torch.manual_seed(0); return torch.nn.Linear(4, 3)")
    for number, (label, pixels) in enumerate(zip(LABELS, PIXELS, strict=True)):
        (tmp_path / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{label}/{number:02}.png")


def brightest_colour(dtype="FLOAT", shape=(3, 8, 8)):
    """An ONNX model that needs pixels from 0 to 255: darker ones all fall into class 0."""
    onnx = pytest.importorskip("onnx")
    make, types = onnx.helper, onnx.TensorProto
    nodes = [
        make.make_node("Cast", ["x"], ["c"], to=types.FLOAT),
        make.make_node("Flatten", ["c"], ["f"]),
        make.make_node("Gemm", ["f", "w", "b"], ["y"]),
    ]
    means = np.kron(np.eye(3), np.ones((64, 1))) if shape[0] == 3 else np.tile(np.eye(3), (64, 1))
    constants = {"w": means / 64, "b": np.array([15, 0, 0])}
    graph = make.make_graph(
        nodes,
        "g",
        [make.make_tensor_value_info("x", getattr(types, dtype), ["n", *shape])],
        [make.make_tensor_value_info("y", types.FLOAT, ["n", 3])],
        [onnx.numpy_helper.from_array(x.astype("f4"), name) for name, x in constants.items()],
    )
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9), "m.onnx")
    return "m.onnx"


def inputs_of(data):
    return np.concatenate([inputs for inputs, _ in data.batches(5)])


@pytest.mark.parametrize(
    ("dtype", "shape"), [("FLOAT", (3, 8, 8)), ("FLOAT", (8, 8, 3)), ("UINT8", (3, 8, 8)), ("UINT8", (8, 8, 3))]
)
def test_images_need_a_stated_preprocessing(hwsim_cli, dtype, shape):
    line = f"run {brightest_colour(dtype, shape)} --data images --json"
    assert "--preprocess" in hwsim_cli(line).err
    document = json.loads(hwsim_cli(f"{line} --preprocess raw --save p.hwsim").out)
    assert document["float"]["top1"] == document["simulated"]["top1"] == 1
    assert document["scored"] == {"first": 6, "count": 6}
    assert json.loads(hwsim_cli("run p.hwsim --data images --json").out)["output_sha256"] == document["output_sha256"]


def test_uint8_arrays_reach_only_an_integer_input_as_they_are():
    np.save("x.npy", planes := PIXELS.transpose(0, 3, 1, 2))
    source = open_source(Request(brightest_colour("UINT8"), data="x.npy"))
    np.testing.assert_array_equal(inputs_of(source.all_data), planes, strict=True)
    for recipe in ("imagenet", "unit"):
        with pytest.raises(ModelError, match="never normalized"):
            load_model("m.onnx", recipe)
    with pytest.raises(DataError, match=r"x\.npy: .*--preprocess"):
        open_source(Request(brightest_colour(), data="x.npy"))


def test_recipes_take_their_size_from_the_model():
    name = brightest_colour()
    assert load_model(name).preprocess is None
    assert load_model(name, "imagenet").preprocess == Preprocess.for_shape((3, 8, 8))
    np.testing.assert_allclose(
        inputs_of(open_dataset("images", load_model(name, "unit").preprocess)), PIXELS.transpose(0, 3, 1, 2) / 255
    )
    assert load_model("net.py:build", "unit", 16).preprocess.shape == (3, 16, 16)
    assert load_model("digits-resnet", "raw").preprocess == Preprocess(resize=(8, 8), rescale=1, channels=1)


@pytest.mark.parametrize(
    "text",
    [
        "resize: [8, 8]\nrescale: 1/2\nmean: [1, 2, 3]\nbgr: true\n",
        "\ufeff# Caffe\r\nresize:\r\n  - 8\r\n  - 8\r\nrescale: 5e-1\r\nmean: [1.0, 2, 3]\r\nbgr: True\r\n",
        '{\n\t"resize": [8, 8], "rescale": 0.5, "mean": [1, 2, 3], "bgr": true\n}',
    ],
)
def test_a_file_of_settings(tmp_path, text):
    (tmp_path / "caffe.yaml").write_bytes(text.encode())
    pixels = load_model("net.py:build", "caffe.yaml").preprocess(Image.fromarray(PIXELS[0]))
    np.testing.assert_array_equal(pixels, (PIXELS[0, ..., ::-1] / 2 - [1, 2, 3]).transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "one setting"), ("men: 1", "did you mean 'mean'"), ("std: 0,5", "std must"), ("std: 1\nstd: 2", "twice")],
)
def test_bad_settings_name_their_file(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(ModelError, match=rf"p\.yaml: .*{message}"):
        load_model("net.py:build", "p.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"preprocess": "imagnet"}, "did you mean 'imagenet'"),
        ({"preprocess": "unit", "image_size": 16}, "takes images of 8×8"),
        ({"image_size": 8}, "belongs to --preprocess"),
        ({"preprocess": "unit"}, "reaches the model as it is"),
    ],
)
def test_flags_that_cannot_act_are_refused(flags, message):
    np.save("x.npy", np.ones((2, 3, 8, 8)))
    with pytest.raises(HwsimError, match=message):
        open_source(Request(brightest_colour(), data="x.npy", **flags))


@pytest.mark.parametrize("command", ["run", "size", "sweep --vary accumulator.bits=24,32"])
def test_two_folders_do_not_label_three_outputs(hwsim_cli, tmp_path, command):
    for label, name in enumerate(["n01", "n02", ".n03"]):
        (tmp_path / f"images/{label}").rename(tmp_path / "images" / name)
    done = hwsim_cli(f"{command} {brightest_colour()} --data images --preprocess raw")
    assert done.status == 2
    assert "2 folders and the model 3 outputs" in done.err


def test_a_program_says_that_it_cannot_store_a_processor(hwsim_cli):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained("hf")
    transformers.MobileViTImageProcessorPil(size={"shortest_edge": 9}, crop_size=8).save_pretrained("hf")
    first = hwsim_cli("run hf --data images --save p.hwsim --json")
    assert "cannot store MobileViTImageProcessor" in first.err
    refused = hwsim_cli("run p.hwsim --data images")
    assert (refused.status, "cannot store MobileViTImageProcessor" in refused.err) == (2, True)
    again = hwsim_cli("run p.hwsim --data images --preprocess hf/preprocessor_config.json --json")
    assert json.loads(again.out)["output_sha256"] == json.loads(first.out)["output_sha256"]


def numbered(count):
    """Samples that hold their own number."""
    np.savez("d.npz", inputs=np.arange(count, dtype="f4")[:, None].repeat(4, 1), labels=np.arange(count) % 3)
    return "d.npz"


@pytest.mark.parametrize(
    ("count", "flags", "calibrating"),
    [(200, {}, 64), (200, {"limit": 3}, 64), (9, {}, 4), (9, {"limit": 1}, 4), (200, {"calibration_limit": 150}, 150)],
)
def test_samples_that_calibrate_are_not_scored(count, flags, calibrating):
    source = open_source(Request("net.py:build", data=numbered(count), **flags))
    with pytest.warns(HwsimWarning, match=f"the first {calibrating} of"):
        scored = source.data.take(flags.get("limit"))
    expected = np.arange(calibrating, count)[: flags.get("limit")]
    assert inputs_of(source.calibration)[:, 0].tolist() == list(range(calibrating))
    np.testing.assert_array_equal(inputs_of(scored)[:, 0], expected)
    np.testing.assert_array_equal(scored.labels, expected % 3)
    assert scored.span == {"first": calibrating, "count": len(expected)}


def test_a_saved_program_knows_the_samples_that_calibrated_it():
    sim, _, data = prepare(Request("net.py:build", data=numbered(10)))
    sim.save("p.hwsim")
    assert data.span == prepare(Request("p.hwsim", data="d.npz"))[2].span == {"first": 5, "count": 5}
    np.save("other.npy", np.ones((3, 4)))
    assert prepare(Request("p.hwsim", data="other.npy"))[2].span == {"first": 0, "count": 3}
    with pytest.raises(HwsimError, match="keeps its scales"):
        prepare(Request("p.hwsim", data="d.npz", calibration="other.npy"))


@pytest.mark.parametrize("flags", [{"hw": "fp16"}, {"calibration": "d.npz"}])
def test_all_samples_are_scored_unless_they_calibrate_by_default(flags):
    assert prepare(Request("net.py:build", data=numbered(10), **flags))[2].span == {"first": 0, "count": 10}


def test_one_sample_can_be_exported_but_not_scored():
    request = Request("net.py:build", data=numbered(1))
    assert prepare_unscored(request)[1].span == {"first": 0, "count": 1}
    with pytest.raises(DataError, match=r"none to score.*--calibration"):
        prepare(request)


def test_an_exported_program_states_its_input_but_no_preprocessing():
    torch.export.save(torch.export.export(nn.Conv2d(1, 2, 3), (torch.ones(2, 1, 6, 5),)), "net.pt2")
    assert load_model("net.pt2").preprocess is None
    assert load_model("net.pt2", "unit").preprocess == Preprocess(resize=(6, 5), channels=1)


def test_windows_that_calibrate_are_not_scored():
    windows = TokenDataset.of([{"input_ids": np.full(2 + n % 2, n)} for n in range(6)], np.arange(6)).take(5).drop(2)
    assert windows.span == {"first": 2, "count": 3}
    groups = [(group.inputs["input_ids"][:, 0].tolist(), group.labels.tolist()) for group in windows.groups(4)]
    assert groups == [([2, 4], [2, 4]), ([3], [3])]
