"""The executor's short cuts give the bits of the operations that they stand for."""

import pytest
import torch
from torch import nn

import hwsim
from hwsim.engine import dynamic
from hwsim.graph import executor


def same_bits(x, y):
    return torch.equal(x.view(torch.int32), y.view(torch.int32))


@pytest.mark.parametrize("outputs", ["int16", "uint8"])
def test_a_function_of_codes_is_looked_up(outputs, monkeypatch):
    x, lookups = torch.randn(4, 2, 5, 3), []
    look_up = executor.look_up
    monkeypatch.setattr(executor, "look_up", lambda *given: lookups.append(look_up(*given)))
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.GELU()).eval()
    sim = hwsim.compile(model, hwsim.accelerator("int8", {"outputs.format": outputs}), [x[:1]])
    lookups.clear()
    by_formula = sim.using("reference")(x)
    assert not lookups
    assert same_bits(sim(x), by_formula)
    assert lookups


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.narrow = nn.Linear(8, 4), nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.gate(x) * self.up(x) + self.narrow(x)


def test_layers_that_quantize_a_tensor_alike_share_the_work(monkeypatch):
    x, calls = torch.randn(3, 8), []
    chip = hwsim.accelerator("int8-llm", {"layers": {"narrow": {"inputs.format": "int4"}}})
    sim, quantized = hwsim.compile(Gated().eval(), chip, [x]), dynamic.quantized
    monkeypatch.setattr(dynamic, "quantized", lambda *given: calls.append(given[1].format.name) or quantized(*given))
    assert same_bits(sim(x), sim.using("reference")(x))
    assert calls == ["int8", "int4"]


@pytest.mark.parametrize(
    "overrides", [{}, {"requantize.readout_shift": 3}, {"requantize.readout_bits": 12}, {"accumulator.bits": 14}]
)
def test_a_kernel_scales_its_own_sums_only_if_the_output_stage_does_no_more(overrides):
    x = torch.randn(3, 8)
    sim = hwsim.compile(nn.Linear(8, 70, bias=False).eval(), hwsim.accelerator("int8-llm", overrides), [x])
    slow = sim.using("reference")
    assert same_bits(sim(x), slow(x))
    assert sim.report() == slow.report()
