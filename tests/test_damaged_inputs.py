"""Each reader of specs, data, models and stored results, on damaged files: one line that says so, or a value.

Where the file has a checksum, that value is the undamaged one.
"""

import io
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import yaml
from google.protobuf import json_format
from hypothesis import given, settings
from PIL import Image
from safetensors import safe_open
from torch import nn

import hwsim
import hwsim.compress
from hwsim.explore.energy import read_energy
from hwsim.explore.store import Store
from hwsim.explore.sweep.fingerprint import fingerprint
from hwsim.graph import storage
from hwsim.models.data import open_dataset
from hwsim.models.preprocess import Preprocess
from hwsim.models.sources import load_model
from hwsim.models.tensors import read_tensors
from hwsim.models.text_files import read_rows
from hwsim.models.tokenizer import Tokenizer
from hwsim.spec import load_spec
from hwsim.spec.reading import save_spec
from tests.support import SAMPLES
from tests.support.damage import damaged, damaged_document
from tests.support.onnx_models import graph_of

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.arange(48, dtype=np.float32).reshape(3, 16)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
PREPROCESS = Preprocess(resize=4, crop=(4, 4))
CLASSES = ("cat", "dog")
DIGITAL = """\
base: int8
version: 1
formats:
  my2: {values: [-1, 0, 1/2, 1]}
  small: {family: float, exponent_bits: 3, mantissa_bits: 2, specials: fn}
  grouped: {element: small, block_size: 16}
array: {rows: 8, dataflow: os}
inputs: {calibration: percentile, percentile: 9.99e1, granularity: tensor}
accumulator:
  bits: 20
sparsity.pattern: "2:4"
layers:
  "*.fc": &narrow {weights.format: my2}
  kind:conv: *narrow
"""
ANALOG = """\
base: pcm
array: {rows: 32, cols: 4}
cells: {time: 1e3, mismatch: 1e-3, faults: null}
columns:
  gain: [1, 1.01, 0.99, 1]
adc:
  thresholds: [-20, 0, 20]
  values: [-30, -10, 10, 30]
"""
ENERGY = {"unit": "pJ", "mac": 0.25, "cycle": "3 fJ", "adc_conversion": 1e-3}
PROCESSOR = {
    "image_processor_type": "ViTImageProcessor",
    "size": {"height": 4, "width": 4},
    "resample": 2,
    "do_normalize": True,
    "image_mean": [0.5, 0.5, 0.5],
    "rescale_factor": 0.25,
}


@dataclass
class Reader:
    content: Callable[[], bytes]
    read: Callable[[Path], object]
    has_checksum: bool = False
    examples: int = 40


def written(write):
    def content():
        write(file := io.BytesIO())
        return file.getvalue()

    return content


def spec_that_survives_saving(path):
    spec = load_spec(path)
    save_spec(spec, path.with_name("saved.yaml"))
    assert load_spec(path.with_name("saved.yaml")).to_dict() == spec.to_dict()
    return spec


def samples(path, preprocess=PREPROCESS, limit=None):
    return list(open_dataset(path, preprocess, CLASSES, limit=limit).batches(2))


def listed_images(path):
    for name in ("a.png", "b.png"):
        Image.fromarray(PIXELS).save(path.with_name(name))
    return samples(path)


def multiplier(path):
    spec = load_spec("int8", {"inputs.format": "int2", "weights.format": "int2", "product.multiplier": path})
    return spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)[0]


def conductances(setting):
    return load_spec("pcm", {"array": {"rows": 3, "cols": 8}, "cells.conductances": setting}).cells.conductances


def stored_point(path):
    shutil.copy(SAMPLES / "sweep-v1/store.json", path.parent)
    if (record := Store(path.parent).get(path.stem.removeprefix("point-"))) is None:
        raise hwsim.HwsimError("it is computed again")
    return record


def onnx_model():
    node = onnx.helper.make_node
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        node("DequantizeLinear", ["q", "s", "z"], ["d"]),
        node("Conv", ["d", "w"], ["c"], name="/conv/Conv", pads=[1, 1, 1, 1], strides=[2, 2], auto_pad="NOTSET"),
        node("Constant", [], ["shape"], value_ints=[1, -1]),
        node("Reshape", ["c", "shape"], ["y"]),
    ]
    constants = {"s": np.float32(0.5), "z": np.int8(0), "w": np.ones((1, 1, 2, 2), np.float32)}
    return graph_of(nodes, {"x": np.ones((1, 1, 4, 4), np.float32)}, constants).SerializeToString()


def tokenizer_settings():
    words = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "[CLS]": 1, "a": 2}, unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B", [("[CLS]", 1)])
    return Tokenizer(words.to_str(), context=4).to_dict()


def tokens(settings):
    tokenizer = Tokenizer.from_dict(settings)
    return tokenizer.encode("a b a", "a a"), tokenizer.start_ids, tokenizer.ids("a b")


def image(suffix, **options):
    content = written(lambda file: Image.fromarray(PIXELS).save(file, suffix, **options))
    return Reader(content, lambda path: samples(path.parent), has_checksum=suffix == "png", examples=25)


def text(content, read, **options):
    return Reader(content.encode, read, **options)


POINT = next((SAMPLES / "sweep-v1-sha256").glob("point-*"))
ARCHIVE = {"x": X, "y": np.array([0, 1, 0])}
READERS = {
    "digital.yaml": text(DIGITAL, spec_that_survives_saving),
    "analog.yaml": text(ANALOG, spec_that_survives_saving),
    "cells.npy": Reader(written(lambda file: np.save(file, X)), conductances),
    "cells.npz": Reader(written(lambda file: np.savez_compressed(file, X)), conductances, has_checksum=True),
    "packed.txt": Reader(
        lambda: conductances(np.where(X == 5, np.nan, X)).encode(),
        lambda path: conductances(path.read_text("latin-1")),
        has_checksum=True,
    ),
    "products.npy": Reader(written(lambda file: np.save(file, np.arange(16).reshape(4, 4))), multiplier),
    "energy.csv": text('Prices\nevent;energy (pJ)\nmac;0,25\n"cycle";3\n', read_energy),
    "energy.yaml": text(yaml.dump(ENERGY), read_energy),
    "program.hwsim": Reader((SAMPLES / "program-v1.hwsim").read_bytes, storage.load_program, True, 80),
    POINT.name: Reader(POINT.read_bytes, stored_point, has_checksum=True),
    "store.json": Reader((SAMPLES / "sweep-v1/store.json").read_bytes, lambda path: Store(path.parent)),
    "data.npy": Reader(written(lambda file: np.save(file, PIXELS[None])), samples),
    "data.npz": Reader(written(lambda file: np.savez(file, x=X.repeat(40, 0))), partial(samples, limit=1), True),
    "labelled.npz": Reader(written(lambda file: np.savez_compressed(file, **ARCHIVE)), samples),
    "weights.safetensors": Reader(
        lambda: safetensors.torch.save({"w": torch.ones(2, 2)}), lambda path: list(read_tensors(str(path)))
    ),
    "labels.csv": text('# photos\npath,label\na.png,0\n"b.png",dog\n', listed_images),
    **{f"image.{suffix}": image(suffix) for suffix in ("png", "jpeg", "bmp", "gif", "tiff", "webp", "ppm")},
    "texts.tsv": text('sentence\tlabel\na "good" film\t1\ndull\tcat\n', read_rows),
    "texts.csv": text('1,"good, ""very"""\n0,dull\n1,fine\n', read_rows),
    "texts.jsonl": text('{"text": "caf\\u00e9", "label": 1}\n{"sentence1": "a", "sentence2": "b"}\n', read_rows),
    "texts.txt": text("Un café.\n\nDéjà vu.\n", read_rows),
    "tokenizer.json": Reader(
        lambda: tokenizer_settings()["definition"].encode(),
        lambda path: tokens(tokenizer_settings() | {"definition": path.read_text("latin-1")}),
    ),
    "model.onnx": Reader(onnx_model, lambda path: load_model(str(path)), examples=60),
    "model.pt2": Reader(
        written(lambda file: torch.export.save(torch.export.export(nn.Linear(16, 8), (torch.ones(2, 16),)), file)),
        lambda path: dict(load_model(str(path)).module.state_dict()),
        has_checksum=True,
        examples=15,
    ),
}


def outcome(read, *arguments):
    """None for a refusal."""
    try:
        return [read(*arguments)]
    except hwsim.HwsimError as error:
        message = str(error)
    assert 0 < len(message.splitlines()) < 2 or "'" in message  # A quoted name may hold a line end.
    return None


def feed_damaged(name, folder, examples):
    reader, path = READERS[name], folder / name
    path.write_bytes(content := reader.content())
    clean = fingerprint(reader.read(path))

    @settings(max_examples=examples)
    @given(damaged(content))
    def check(data):
        path.write_bytes(data)
        if (found := outcome(reader.read, path)) and reader.has_checksum:
            assert fingerprint(found[0]) == clean

    check()


@pytest.mark.parametrize("name", READERS)
def test_damaged_bytes(name, tmp_path):
    feed_damaged(name, tmp_path, READERS[name].examples)


def through(name, dump, read):
    def from_file(folder, document):
        (path := folder / name).write_text(dump(document))
        return read(path)

    return from_file


def program_with_a_fitting_checksum(folder, graph):
    tensors, text = safetensors.numpy.load_file(SAMPLES / "program-v1.hwsim"), json.dumps(graph)
    header = {"kind": storage.KIND, "version": "1", "graph": text, "sha256": storage._checksum(text, tensors)}
    safetensors.numpy.save_file(tensors, folder / "p.hwsim", header)
    return storage.load_program(folder / "p.hwsim")


def sample_graph():
    with safe_open(SAMPLES / "program-v1.hwsim", "numpy") as file:
        return json.loads(file.metadata()["graph"])


def onnx_document(folder, document):
    try:
        model = json_format.ParseDict(document, onnx.ModelProto())
    except (json_format.ParseError, TypeError):  # No file could hold it.
        return None
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return load_model(str(path))


@cache
def tiny_vit():
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=4, patch_size=2, **sizes))


def model_folder(name):
    def read(folder, document):
        if not (folder / name).exists():
            tiny_vit().save_pretrained(folder)
        (folder / name).write_text(json.dumps(document))
        return load_model(str(folder))

    return read


@cache
def calibrated():
    return hwsim.compress.prepare(nn.Sequential(nn.Linear(16, 2)), "int8", [torch.from_numpy(X)])._calibrated


SPEC_FILE = through("chip.yaml", partial(yaml.dump, sort_keys=False), spec_that_survives_saving)
DOCUMENTS = {
    "digital spec": (lambda: yaml.safe_load(DIGITAL), SPEC_FILE),
    "analog spec": (lambda: yaml.safe_load(ANALOG), SPEC_FILE),
    "digital mapping": (lambda: load_spec(yaml.safe_load(DIGITAL)).to_dict(), lambda _, given: load_spec(given)),
    "analog mapping": (lambda: load_spec(yaml.safe_load(ANALOG)).to_dict(), lambda _, given: load_spec(given)),
    "energy": (lambda: ENERGY, through("energy.json", json.dumps, read_energy)),
    "program": (sample_graph, program_with_a_fitting_checksum),
    "record": (lambda: {"text": "good", "label": 1}, through("texts.jsonl", json.dumps, read_rows)),
    "preprocessing": (PREPROCESS.to_dict, lambda _, given: Preprocess.from_dict(given)(Image.fromarray(PIXELS))),
    "onnx": (lambda: json_format.MessageToDict(onnx.load_from_string(onnx_model())), onnx_document),
    "model config": (lambda: json.loads(tiny_vit().config.to_json_string()), model_folder("config.json")),
    "image processor": (lambda: PROCESSOR, model_folder("preprocessor_config.json")),
    "training state": (lambda: calibrated().state(), lambda _, given: calibrated().restore(given)),
    "tokenizer": (tokenizer_settings, lambda _, given: tokens(given)),
}


def feed_damaged_documents(name, folder, examples):
    document, read = DOCUMENTS[name]
    read(folder, clean := document())

    @settings(max_examples=examples)
    @given(damaged_document(clean))
    def check(given):
        outcome(read, folder, given)

    check()


@pytest.mark.parametrize("name", DOCUMENTS)
def test_damaged_documents(name, tmp_path):
    feed_damaged_documents(name, tmp_path, 10 if name in ("program", "model config", "image processor") else 30)
