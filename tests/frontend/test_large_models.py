"""A large model's program keeps its weights in temporary files. Here every model counts as large."""

import pickle
import tempfile

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.arith import mapped
from hwsim.frontend import builder


@pytest.mark.parametrize("has_room", [True, False])
def test_weights_in_files_give_the_same_bits(has_room, monkeypatch, tmp_path):
    model, ids = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 80)), torch.randint(50, (2, 150))
    usual = hwsim.compile(model, calibration=[ids])
    monkeypatch.setattr(builder, "_LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(mapped, "_LEAST_BYTES", 1000)
    if not has_room:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    sim, expected = hwsim.compile(model, calibration=[ids]), usual(ids)
    tables = [x for node in sim.program.nodes for x in node.args if isinstance(x, np.ndarray)]
    assert [mapped.is_mapped(x) for x in (*tables, sim.program.layers[0].args[1].stored)] == [has_room] * 2

    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(sim(ids), expected)
    assert sim.report().to_dict() == usual.report().to_dict()
    sim.save(tmp_path / "net.hwsim")
    for other in (sim, hwsim.load(tmp_path / "net.hwsim"), pickle.loads(pickle.dumps(sim))):
        assert torch.equal(other(ids), expected)
