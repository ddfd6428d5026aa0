"""A weight that several layers use is stored, scaled, sized, compressed and programmed once."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.compiler import compressed
from hwsim.compress.pruning import masks, prune
from hwsim.explore.costs import costs
from hwsim.explore.sizing import size
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from hwsim.models.dataset import Dataset
from hwsim.verify.vectors.workload import Workload
from tests.support.networks import Function


def tied(function=lambda m, x: m.b(m.a(x).relu())):
    model = Function(function, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    model.b.weight = model.a.weight
    return model


def norm():
    module = nn.BatchNorm2d(4)
    module.weight.data.uniform_(0.5, 2)
    return module


def convolution(function):
    return Function(function, conv=nn.Conv2d(4, 4, 3, padding=1), bn=norm(), other=norm())


MODELS = {
    "gru": (lambda: Function(lambda m, x: m.gru(x)[0][:, -1], gru=nn.GRU(8, 16, batch_first=True)), (3, 8), 2),
    "called twice": (lambda: Function(lambda m, x: m.fc(3 * m.fc(x).tanh()), fc=nn.Linear(16, 16)), (16,), 1),
    "tied": (tied, (16,), 1),
    "one norm": (lambda: convolution(lambda m, x: m.bn(m.conv(m.bn(m.conv(x)).relu()))), (4, 4, 4), 1),
    "two norms": (lambda: convolution(lambda m, x: m.other(m.conv(m.bn(m.conv(x)).relu()))), (4, 4, 4), 1),
    "side by side": (lambda: tied(lambda m, x: torch.cat([m.a(x), m.b(x)], 1)), (16,), 1),
}


@functools.cache
def captured(name):
    torch.manual_seed(0)
    make, shape, _ = MODELS[name]
    model, x = make().eval(), torch.randn(32, *shape)
    return model, x, Capture(model, [x])


def compiled(name, preset="int8", settings=None, methods=()):
    return compressed(captured(name)[2].copy(), hwsim.accelerator(preset, settings or {}), methods)


def stored_tensors(sim):
    return len({(x.args[1].stored.tobytes(), x.args[1].scale.tobytes()) for x in sim.program.layers})


def sqnr(sim, name):
    model, x, _ = captured(name)
    expected = model(x).detach()
    return float(10 * torch.log10(expected.square().sum() / (sim(x) - expected).square().sum()))


@pytest.mark.parametrize("name", MODELS)
def test_a_shared_weight_is_stored_and_scaled_once(name):
    sim, count = compiled(name), MODELS[name][2]
    assert stored_tensors(sim) == count < sum(node.args[2].runs for node in sim.program.layers)
    assert sum(layer.bits_stored > 0 for layer in costs(sim).layers) == count
    trace = sim.trace(captured(name)[1])
    for node in sim.program.layers:
        own, first = trace[node.name], trace[node.args[2].weights_of or node.name]
        assert (own.inputs.scale, own.inputs.zero_point) == (first.inputs.scale, first.inputs.zero_point)
    assert sqnr(sim, name) > 25


def test_costs_count_each_use_but_one_copy():
    total = costs(compiled("called twice")).total
    assert (total.macs, total.bits_stored) == (2 * 256, 256 * 8 + 16 * 32)


def test_equal_values_or_other_formats_do_not_share():
    model = tied()
    model.b.weight = nn.Parameter(model.a.weight.detach().clone())
    equal = hwsim.compile(model, "int8", [torch.randn(8, 16)])
    narrow = compiled("tied", settings={"layers.b.weights.format": "int4"})
    assert [x.bits_stored for x in costs(equal).layers] == [256 * 8 + 16 * 32] * 2
    assert [x.bits_stored for x in costs(narrow).layers] == [256 * 8 + 16 * 32, 256 * 4 + 16 * 32]


def test_a_saved_program_holds_one_copy(tmp_path):
    sim, x, path = compiled("gru", "pcm"), captured("gru")[1], tmp_path / "gru.hwsim"
    sim.save(path)
    assert path.read_bytes().count(sim.program.layers[-1].args[1].stored.tobytes()) == 1
    loaded = hwsim.load(path)
    assert torch.equal(loaded(x), sim(x))
    assert costs(loaded).total.bits_stored == costs(sim).total.bits_stored


@pytest.mark.parametrize("name", ["gru", "tied", "one norm"])
@pytest.mark.parametrize(
    "methods",
    [
        ["gptq"],
        ["adaround:steps=10,fit_biases=true"],
        ["qdrop:steps=10"],
        ["bias_correction"],
        ["prune:sparsity=0.1", "accumulator_aware"],
    ],
    ids="+".join,
)
def test_methods_choose_one_set_of_codes(name, methods):
    sim = compiled(name, settings={"weights.format": "int6", "accumulator.bits": 18}, methods=methods)
    assert stored_tensors(sim) == sum(not x.args[2].weights_of for x in sim.program.layers) == MODELS[name][2]
    assert sqnr(sim, name) > 15


@pytest.mark.parametrize("name", ["gru", "called twice"])
def test_smoothquant_keeps_one_weight(name):
    sim = compiled(name, methods=["smoothquant"])
    assert stored_tensors(sim) == MODELS[name][2]
    assert sqnr(sim, name) > 25


@pytest.mark.parametrize("method", ["gptq", "adaround:steps=60,fit_scales=false"])
def test_rounding_learns_from_the_later_uses_too(method):
    """The first use sees only zeros, as a recurrent layer's first step does."""
    torch.manual_seed(0)
    model, x = tied(lambda m, x: m.a(x * 0) + m.b(x)), torch.randn(64, 3) @ torch.randn(3, 16)
    capture, chip = Capture(model, [x]), hwsim.accelerator("int8", {"weights.format": "int3"})
    plain, learned = ((compressed(capture.copy(), chip, m)(x) - model(x)).square().mean() for m in ([], [method]))
    assert learned < plain / 2


def test_the_accumulator_bound_holds_for_every_use():
    model, x = tied(), torch.randn(16, 16)
    model.b.bias.data += 1
    sim = hwsim.compile(model, hwsim.accelerator("int8", {"accumulator.bits": 16}), [x], methods="accumulator_aware")
    assert stored_tensors(sim) == 1
    assert all(layer.proven_bits <= 16 for layer in sim.report().layers)


@pytest.mark.parametrize("later", ["gptq", "adaround:steps=1"])
def test_corrected_biases_are_not_left_behind_by_new_codes(later):
    with pytest.raises(hwsim.HwsimError, match="must come before the biases are corrected"):
        compiled("tied", methods=["bias_correction", later])


def test_training_keeps_one_weight():
    model, x, _ = captured("gru")
    trained = hwsim.compress.prepare(model, "int8", [x], quantizer="lsq")
    assert sum(p.shape == (48, 16) for p in trained.parameters()) == 1
    trained(x).square().sum().backward()
    torch.optim.Adam(trained.parameters(), 0.01).step()
    sim = hwsim.compile(trained)
    assert stored_tensors(sim) == 2
    assert (sim(x) - trained(x)).abs().max() < 0.05


def test_global_pruning_counts_a_tied_weight_once():
    model = tied()
    model.c = nn.Linear(16, 16)
    model.c.weight.data = 10 + model.c.weight.data
    assert prune(model, 0.25, "global") == {"a": 0.5, "b": 0.5, "c": 0}
    assert torch.equal(masks(model)["a"], masks(model)["b"])


@pytest.mark.parametrize(("preset", "what"), [("int8", "accumulator"), ("int8", "precision"), ("pcm", "adc")])
@pytest.mark.parametrize("name", ["called twice", "tied"])
def test_sizing_gives_one_width(name, preset, what):
    _, x, capture = captured(name)
    found = size(
        simulation(capture, hwsim.accelerator(preset)), Dataset.from_arrays(x.numpy()), what, 20, capture=capture
    )
    first, second = (found.spec.for_layer(node.name, "linear") for node in found.simulation.program.layers)
    [layer] = found.layers
    assert first == second
    assert layer.chosen < layer.given


def test_uses_share_their_cells_but_not_their_read_noise():
    x = captured("side by side")[1]
    no_bias = {"bias.position": "output"}
    still, noisy = (compiled("side by side", "pcm", no_bias | {"reads.adc_noise": n}).trace(x) for n in (0, 1))
    assert not np.array_equal(
        still["a"].adc_codes(), compiled("side by side", "pcm", {"seed": 1}).trace(x)["a"].adc_codes()
    )
    assert np.array_equal(still["a"].adc_codes(), still["b"].adc_codes())
    assert not np.array_equal(noisy["a"].adc_codes(), noisy["b"].adc_codes())


def test_a_later_use_is_exported_with_the_first_one_s_cells():
    sim, x = compiled("called twice", "pcm", {"reads.adc_noise": 1}), captured("called twice")[1][:2]
    workload = Workload.from_trace(sim.trace(x)["fc:2"])
    assert np.array_equal(workload.sums().stored, workload.tensors["accumulators"].stored)
    assert torch.equal(sim.using("reference")(x), sim(x))
