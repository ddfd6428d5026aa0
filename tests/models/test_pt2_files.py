"""A .pt2 file runs no code. Each payload would only create a marker file."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

from hwsim.errors import ModelError
from hwsim.models.exported import load_pt2

GRAPH, WEIGHTS = "archive/models/model.json", "archive/data/weights/model_weights_config.json"
MARK = "open('marker', 'w').close()"


class OddLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.offset = nn.Linear(4, 2), torch.ones(2)

    def forward(self, x, *, mode):
        with torch.no_grad():
            y = self.fc(x) + self.offset
        return {"y": (y if x.shape[1] % 2 else -y) * x.shape[1] ** -0.5}


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


def pickled_marker():
    torch.save(Marker(), stream := io.BytesIO())
    return stream.getvalue()


@cache
def saved():
    model, free = OddLengths(), dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = torch.export.export(model, (torch.ones(2, 3, 4),), {"mode": "a"}, dynamic_shapes=(free, None))
    torch.export.save(program, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return model, {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def with_members(members):
        with zipfile.ZipFile("m.pt2", "w") as archive:
            for name, data in (saved()[1] | members).items():
                archive.writestr(name, data)
        return load_pt2(Path("m.pt2"))

    monkeypatch.chdir(tmp_path)
    yield with_members
    assert not (tmp_path / "marker").exists()


def test_sample_inputs_are_never_unpickled_and_shape_conditions_still_hold(load):
    module, x = load({"archive/data/sample_inputs/model.pt": pickled_marker()}), torch.randn(3, 5, 4)
    torch.testing.assert_close(module(x, mode="a"), saved()[0](x, mode="a"))
    with pytest.raises(AssertionError, match="Guard failed"):
        module(x[:, :4], mode="a")


def test_pickled_weights_are_refused(load):
    config = saved()[1][WEIGHTS].replace(b'"use_pickle": false', b'"use_pickle": true', 1)
    with pytest.raises(ModelError, match=r"'fc\.weight' as a pickled object.*file\.py:function"):
        load({WEIGHTS: config, "archive/data/weights/weight_0": pickled_marker()})
    with pytest.raises(ModelError, match="pickled weights"):
        load({"archive/data/weights/model.pt": pickled_marker()})


def in_json(text, depth=1):
    return text if depth == 0 else in_json(json.dumps(text)[1:-1], depth - 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"expr_str": "', f'"expr_str": "{MARK} or '),
        ('"expr_str": "', '"expr_str": "' + in_json(f'Max("{MARK}", 1) + ')),
        ('"guards_code": ["', f'"guards_code": ["{MARK} or '),
        ('"forward_arg_names": ["x", "mode"', f'"forward_arg_names": ["x", "mode={MARK}"'),
        ('"fc.weight"', json.dumps(f'fc.w", {MARK}) or getattr(self.fc, "weight')),
        ('"as_string": "a"', f'"as_string": "a\' or {MARK} or \'"'),
        ("torch.ops.aten.linear.default", "torch.ops.aten.from_file.default"),
        ("torch.ops.aten.linear.default", "torch.os.mkdir"),
        (in_json('["y"]', 2), in_json('[{"__enum__": true, "fqn": "this:s", "name": "a"}]', 2)),
        ("builtins.dict", "collections.defaultdict"),
    ],
)
def test_code_in_the_graphs_strings_is_refused(load, old, new):
    graph = saved()[1][GRAPH].decode()
    assert old in graph
    with pytest.raises(ModelError, match=r"could run code.*file\.py:function"):
        load({GRAPH: graph.replace(old, new)})
