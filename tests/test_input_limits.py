"""Each limit on a file, passed by a small file or a sparse one, so that a test ends at once unless it is obeyed."""

import io
import json
import os
import struct
import zipfile

import numpy as np
import pytest
import transformers
from onnx import TensorProto, helper
from PIL import Image

import hwsim
from hwsim.explore.energy import read_energy
from hwsim.explore.store import Store
from hwsim.graph.storage import load_program
from hwsim.models import exported
from hwsim.models.data import open_dataset
from hwsim.models.preprocess import Preprocess
from hwsim.models.sources import load_model
from hwsim.models.tensors import read_tensors
from hwsim.models.text_files import read_rows
from hwsim.spec import load_spec
from tests.support.onnx_models import graph_of

ROWS = {"x": np.ones((1, 4), np.float32)}
RELU = helper.make_node("Relu", ["x"], ["y"])


def samples(path):
    return list(open_dataset(path, Preprocess(resize=(4, 4))).batches(1))


def model(path):
    return load_model(str(path))


def tensors(path):
    return list(read_tensors(str(path)))


def npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def safetensors_header(size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header


def aliases(item, levels):
    return "a: &a0 x\n" + "".join(f"k{i}: &a{i + 1} [{item.format(f'*a{i}')}]\n" for i in range(levels))


def claiming(kind, old, new):
    """An image of 5×6 pixels, with other numbers in its header."""
    Image.new("RGB", (5, 6)).save(file := io.BytesIO(), kind)
    assert file.getvalue().count(old) == 1
    return file.getvalue().replace(old, new)


def onnx_file(nodes, inputs=ROWS, constants=None):
    return graph_of(nodes, inputs, constants).SerializeToString()


def onnx_functions(levels, calls):
    """Each calls the one before it so many times."""
    proto = graph_of([helper.make_node(f"f{levels}", ["x"], ["y"], domain="own")], ROWS)
    for level in range(levels + 1):
        body = [helper.make_node(f"f{level - 1}", ["x"], ["y"], domain="own")] * calls if level else [RELU]
        proto.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], body, proto.opset_import))
    return proto.SerializeToString()


FILLS = [helper.make_node("ConstantOfShape", [shape], [f"{shape} fill"]) for shape in ("small", "large")]
# A file's name, its start, its length if zeros follow, its reader and the message.
CASES = [
    ("chip.yaml", "", 256_001, load_spec, "256,000 bytes"),
    ("chip.yaml", aliases("{0}", 20), 0, load_spec, "more than 16 deep"),
    ("chip.yaml", "seed: &a [*a]", 0, load_spec, "inside what it names"),
    ("chip.yaml", "formats:\n" + "".join(f" f{i}: [0, 1]\n" for i in range(65)), 0, load_spec, "limit of 64"),
    ("energy.yaml", aliases("{0}, " * 10, 12), 0, read_energy, "2,000,000 characters"),
    ("energy.csv", "", 64_001, read_energy, "64,000 bytes"),
    (
        "gains.npy",
        npy_header((1 << 25,)),
        128 + (1 << 25),
        lambda path: load_spec("pcm", {"columns.gain": path}),
        "16,777,216 numbers",
    ),
    (
        "products.npy",
        npy_header((2048, 2048)),
        128 + (1 << 22),
        lambda path: load_spec("int8", {"product.multiplier": path}),
        r"2\*\*20 products",
    ),
    ("data.npy", npy_header((1 << 40, 8)), 0, samples, "claims the shape"),
    ("data.npy", npy_header((1, 1 << 29)), 128 + (1 << 29), samples, "256 MiB"),
    ("data.npy", npy_header((1 << 15, 1 << 14)), 128 + (1 << 29), tensors, "256 MiB"),
    ("p.hwsim", struct.pack("<Q", 100_000_001), 1 << 27, load_program, "too large"),
    ("p.hwsim", safetensors_header(1 << 42), 0, load_program, "damaged"),
    ("w.safetensors", safetensors_header(1 << 42), 0, tensors, "cannot read"),
    ("m.onnx", "", 1 << 31, model, "2 GiB"),
    ("m.onnx", onnx_functions(30, 2), 0, model, "1,048,576 nodes"),
    ("m.onnx", onnx_functions(70, 1), 0, model, "more than 64 deep"),
    (
        "m.onnx",
        onnx_file(
            [*FILLS, helper.make_node("Sum", ["x", "small fill", "large fill"], ["y"])],
            ROWS,
            {"small": [99], "large": [1 << 28]},
        ),
        0,
        model,
        "'large fill'.* limit",
    ),
    ("m.onnx", onnx_file([RELU], dict.fromkeys("xuv", (TensorProto.FLOAT, [1, 1 << 27]))), 0, model, "'v'.* limit"),
    ("config.json", "", (256 << 20) + 1, lambda path: model(path.parent), "268,435,456 bytes"),
    ("config.json", "[" * 100_000, 0, lambda path: model(path.parent), "recursion"),
    ("a.ppm", "P6 20000 20000 255 ", 0, lambda path: samples(path.parent), "178,?956,?970 pixels"),
    (
        "a.jpg",
        claiming("jpeg", struct.pack(">BHH", 8, 6, 5), struct.pack(">BHH", 8, 9000, 9000)),
        0,
        lambda path: samples(path.parent),
        "claims 9000×9000 pixels",
    ),
    (
        "a.tif",
        claiming("tiff", struct.pack("<HHII", 257, 4, 1, 6), struct.pack("<HHII", 257, 4, 1, 1 << 24)),
        0,
        lambda path: samples(path.parent),
        "claims 5×16777216 pixels",
    ),
    ("labels.csv", "", (256 << 20) + 1, samples, "268,435,456 bytes"),
    ("texts.txt", "", (256 << 20) + 1, read_rows, "268,435,456 bytes"),
    ("texts.csv", "1," * 20_000, 0, read_rows, "limit of 16,384"),
    ("texts.tsv", "text\tlabel\n" + "a" * 140_000, 0, read_rows, "line 2: .* 131,072 characters"),
    ("texts.jsonl", "[" * 100_000, 0, read_rows, "line 1"),
]


@pytest.mark.parametrize(
    ("name", "start", "length", "read", "message"), CASES, ids=[f"{case[0]} {case[-1]}" for case in CASES]
)
def test_past_the_limit(name, start, length, read, message, tmp_path):
    (path := tmp_path / name).write_bytes(start if isinstance(start, bytes) else start.encode())
    if length:
        os.truncate(path, length)
    with pytest.raises(hwsim.HwsimError, match=message):
        read(path)


def test_layer_rules():
    with pytest.raises(hwsim.HwsimError, match="4,097 rules, past the limit of 4,096"):
        load_spec({"layers": {f"layer{i}": {"seed": i} for i in range(4097)}})


def test_a_stored_point(tmp_path):
    store = Store(tmp_path)
    store.put("a", {})
    os.truncate(tmp_path / "point-a.json", 1 << 36)
    with pytest.warns(UserWarning, match="computed again"):
        assert store.get("a") is None


def test_folders_inside_one_another(tmp_path):
    tmp_path.joinpath(*"a" * 70).mkdir(parents=True)
    with pytest.raises(hwsim.HwsimError, match="limit of 64 folders"):
        samples(tmp_path)


def test_an_archive_that_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(exported, "MAX_GROWTH_BYTES", 1 << 16)
    with zipfile.ZipFile(tmp_path / "m.pt2", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m/models/model.json", bytes(1 << 20))
    with pytest.raises(hwsim.HwsimError, match="unpacks to more than the limit"):
        model(tmp_path / "m.pt2")


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"num_layers": 1 << 31}, "num_layers is past the limit of 1,024"),
        ({"attention_types": [[["global"], 1 << 20]]}, "attention_types is past the limit of 1,024"),
        ({"depths": [1000, 1000]}, "the sum of depths is past the limit of 1,024"),
        ({"num_labels": 1 << 21}, "num_labels is past the limit of 1,048,576"),
        ({"vocab_size": 1 << 40}, "parameters, but its files have only"),
        ({"max_position_embeddings": 1 << 20}, "buffers of 1,099,511,627,776 numbers"),
    ],
)
def test_what_a_config_claims(claims, message, tmp_path):
    sizes = {"vocab_size": 4, "hidden_size": 2, "num_layers": 1, "num_heads": 1, "attention_types": [[["global"], 1]]}
    config = transformers.GPTNeoConfig(architectures=["GPTNeoForCausalLM"], **sizes)
    (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | claims))
    with pytest.raises(hwsim.HwsimError, match=message):
        model(tmp_path)
