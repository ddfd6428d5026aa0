"""Recurrent layers run as loops, at any length."""

from functools import cache

import pytest
import torch
from torch import nn

import hwsim
from hwsim.explore.costs import costs
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.frontend.recurrence import scan
from tests.support.networks import Function, in_batches, relative_error

WIDE = {"inputs.format": "int16", "weights.format": "int16", "accumulator.bits": 48}
WIDE |= {"inputs.headroom": 2, "outputs.headroom": 2}


def with_states(m, x):
    y, (hidden, cell) = m.rnn(x)
    return torch.cat([y.flatten(1), hidden.transpose(0, 1).flatten(1), cell.transpose(0, 1).flatten(1)], 1)


def own_cell(m, x):
    def step(states, items):
        state = (m.rnn(states[0]) + items[0]).tanh()
        return [state], [2 * state]

    return scan(step, [torch.zeros_like(x[:, 0])], [x], 1, reverse=True)[1][0]


MODELS = {
    "lstm": (with_states, lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3)),
    "gru": (lambda m, x: m.rnn(x)[0], lambda: nn.GRU(4, 6, batch_first=True)),
    "last state": (lambda m, x: m.rnn(x.transpose(0, 1))[1][0], lambda: nn.RNN(4, 6, 1, "relu", bias=False)),
    "own cell": (own_cell, lambda: nn.Linear(4, 4)),
}


@cache
def captured(name):
    torch.manual_seed(0)
    model = Function(MODELS[name][0], rnn=MODELS[name][1]()).eval()
    return model, Capture(model, [torch.randn(16, 5, 4), torch.randn(16, 8, 4)])


def on(name, preset="int8", overrides=None):
    return simulation(captured(name)[1], hwsim.accelerator(preset, overrides))


@pytest.mark.parametrize("preset", ["int8", "int8-only"])
@pytest.mark.parametrize("name", MODELS)
def test_it_follows_float_at_any_length(name, preset):
    sim = on(name, preset, WIDE)
    for length in (1, 5, 23):
        x = torch.randn(3, length, 4)
        assert relative_error(sim(x), captured(name)[0](x)) < 5e-3
    assert min(sim.sqnr(x).values()) > 40
    assert bool(sim.report().float_ops) <= (preset == "int8")


def test_every_step_is_counted():
    sim, each = on("gru"), hwsim.accelerator("int8").matmul([[0] * 6], [[0] * 18] * 6).cycles
    for length in (5, 9):  # The first is the example's, before any run.
        recurrent = sim.report().layers[1]
        assert (recurrent.name, recurrent.shape) == ("rnn.weight_hh_l0", {"count": length, "m": 1, "k": 6, "n": 18})
        assert (recurrent.macs, recurrent.cycles) == (length * 6 * 18, length * each)
        assert costs(sim).total.macs == length * (4 + 6) * 18
        sim(torch.randn(3, 9, 4))
        sim(torch.randn(2, 4, 4))


def test_each_step_has_its_own_trace_and_noise(tmp_path):
    sim, x = on("gru", "pcm", {"reads.noise": 2000}), torch.randn(5, 3, 4)
    trace = sim.trace(x, layers="rnn.weight_hh_l0")
    assert [layer.name for layer in trace.layers] == ["rnn.weight_hh_l0", "rnn.weight_hh_l0@2", "rnn.weight_hh_l0@3"]
    steady = sim.trace(torch.ones(1, 40, 4), layers="rnn.weight_hh_l0").layers
    assert len({layer.accumulators.tobytes() for layer in steady}) == 40
    sim.save(tmp_path / "gru.hwsim")
    assert torch.equal(in_batches(hwsim.load(tmp_path / "gru.hwsim"), x, 2), sim(x))
    outputs = trace["rnn.weight_hh_l0@3"].outputs
    changed = sim.substituting({"rnn.weight_hh_l0@3": getattr(outputs, "stored", outputs) * 0})(x)
    assert (changed != sim(x)).any(2).any(0).tolist() == [False, False, True]
