"""Functions of many codes go through a table, and give the same bits."""

import pytest
import torch
from torch import nn

import hwsim
from hwsim.graph import executor


@pytest.mark.parametrize("outputs", ["int16", "uint8"])
def test_a_large_batch_gives_the_bits_of_small_ones(outputs, monkeypatch):
    x, lookups = torch.randn(4200, 8), []
    look_up = executor.look_up
    monkeypatch.setattr(executor, "look_up", lambda *given: lookups.append(look_up(*given)))
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU()).eval()
    sim = hwsim.compile(model, hwsim.accelerator("int8", {"outputs.format": outputs}), [x[:8]])
    by_formula = torch.cat([sim(part) for part in x[:600].split(15)])
    assert not lookups
    assert torch.equal(sim(x)[:600].view(torch.int32), by_formula.view(torch.int32))
    assert lookups
