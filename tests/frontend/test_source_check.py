"""Compiling compares the captured graph with the model itself."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch import nn

import hwsim
from hwsim.errors import ModelError
from hwsim.frontend.capture import Capture
from hwsim.frontend.importers import sources
from hwsim.frontend.importers.ao import fake
from hwsim.frontend.importers.onnx import read_onnx
from tests.support.networks import Function, compiled, relative_error
from tests.support.onnx_models import graph_of

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def around(function, **parts):
    inner = Function(function, fc=nn.Linear(16, 16), **parts)
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), inner, nn.Linear(16, 4)).eval()


def counting(m, x):
    m.calls += 1
    return m.fc(x) * m.calls


def warming_up(m, x):
    m.held.calls += 1
    return m.fc(x) * (m.held.calls < 1000)


def leaking(m, x):
    m.past.append(x.mean(0))
    return m.fc(x + sum(m.past))


@pytest.mark.parametrize(("function", "name"), [(counting, "calls"), (warming_up, "held"), (leaking, "past")])
def test_state_is_refused_and_left_as_it_was(function, name):
    model = around(function, calls=0, held=SimpleNamespace(calls=0), past=[])
    with pytest.raises(ModelError, match=f"module 2 changes its attribute {name}"):
        Capture(model, [X])
    assert (model[2].calls, model[2].held.calls, model[2].past) == (0, 0, [])


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda m, x: m.fc(x) if x.shape[0] > 1 else -m.fc(x), 1),
        (lambda m, x: m.fc(x) if x.shape[0] < 100 else -m.fc(x), 100),
        (lambda m, x: m.fc(x) if x.shape[0] != 7 else -m.fc(x), 7),
        (lambda m, x: m.fc(x) / len(x), 1),
    ],
)
def test_a_branch_on_the_batch_size_is_refused(function, size):
    with pytest.raises(ModelError, match=f"module 2 is not captured right: on a batch of {size},"):
        Capture(around(function), [X])


def test_a_branch_on_values_that_the_export_does_not_see_is_refused():
    model = around(lambda m, x: m.fc(x if torch.compiler.is_exporting() or x.abs().max() < 20 else x / 255))
    with pytest.raises(ModelError, match="module 2 is not captured right: on the example scaled up"):
        Capture(model, [X])


@pytest.mark.parametrize(
    "function", [lambda m, x: m.fc(x) / x.shape[0], lambda m, x: m.fc(x) + torch.arange(x.shape[0])[:, None]]
)
def test_a_model_that_reads_its_batch_is_simulated_call_by_call(function):
    model = Function(function, fc=nn.Linear(16, 16))
    sim = hwsim.compile(model, hwsim.accelerator("int8", {"inputs.dynamic": True}), example=X)
    assert all(relative_error(sim(X[:n]), model(X[:n])) < 0.02 for n in (1, 3, 8))
    assert "depend on the batch size" in sim.report().notes[0]


def logging(m, x):
    m.calls, m.latest = m.calls + 1, x
    return m.fc(x)


@pytest.mark.parametrize(
    "function",
    [
        logging,
        lambda m, x: m.fc((x + 9).log()),
        lambda m, x: m.fc((x * 999).round()),
        lambda m, x: m.fc(x.bfloat16().float()),
        lambda m, x: m.fc(x) + torch.zeros(8, 16),
    ],
    ids=["state without effect", "NaN on other inputs", "ties", "half precision", "one batch size"],
)
def test_ordinary_models_pass(function):
    model = around(function, calls=0).train()
    assert Capture(model, [X]).interface.notes == ()
    assert (model.training, model[2].calls, hasattr(model[2], "latest")) == (True, 0, False)


def test_a_misread_quantizer_is_refused_and_observers_stay_as_they_were(monkeypatch):
    quantizer = torch.ao.quantization.FakeQuantize(quant_min=0, quant_max=15)
    model = nn.Sequential(nn.Linear(16, 16), quantizer, nn.Linear(16, 4))
    model(X)
    before = copy.deepcopy(model.state_dict())
    assert Capture(model, example=X).interface.notes == ()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    monkeypatch.setattr(fake, "_per_tensor", lambda x, *levels: fake.Levels(*levels)._replace(high=9).nearest(x))
    with pytest.raises(ModelError, match="module 1 is not captured right"):
        Capture(model, example=X)


def onnx_layer():
    nodes = [make_node("MatMul", ["x", "w"], ["h"], name="fc"), make_node("Tanh", ["h"], ["y"], name="act")]
    return graph_of(nodes, {"x": X.numpy()}, {"w": np.eye(16, dtype=np.float32)})


def test_an_onnx_graph_is_compared_with_onnx_runtime():
    module = read_onnx(onnx_layer())
    assert Capture(module, [X]).interface.notes == ()
    module.origin.graph.node[1].op_type = "Sigmoid"
    with pytest.raises(ModelError, match=r"module act is not captured right.*ONNX Runtime"):
        Capture(module, [X])


def test_an_integer_softmax_may_be_a_step_off():
    scales = {"sx": np.float32(0.1), "sy": np.float32(1 / 255), "zx": np.uint8(128), "zy": np.uint8(0)}
    nodes = [
        make_node("QuantizeLinear", ["x", "sx", "zx"], ["q"]),
        make_node("QLinearSoftmax", ["q", "sx", "zx", "sy", "zy"], ["p"], domain="com.microsoft", axis=-1, opset=13),
        make_node("DequantizeLinear", ["p", "sy", "zy"], ["y"]),
    ]
    assert Capture(graph_of(nodes, {"x": X.numpy()}, scales), [5 * X]).interface.notes == ()


def test_a_comparison_that_did_not_happen_is_reported(monkeypatch):
    monkeypatch.setattr(sources, "find_spec", lambda name: None)
    assert "not compared with its source, since onnxruntime" in Capture(onnx_layer(), [X]).interface.notes[0]


@pytest.mark.parametrize(
    "weights",
    [
        lambda m: torch.fake_quantize_per_tensor_affine(m.w, 0.5, 0, -8, 7),
        lambda m: torch.fake_quantize_per_channel_affine(m.w, m.scales, torch.zeros(4, dtype=torch.int32), 0, -8, 7),
        lambda m: m.codes.float() * m.scales[:, None],
        lambda m: 0.5 * m.codes,
    ],
)
def test_codes_that_the_model_makes_itself_are_kept(weights):
    codes = torch.randint(-7, 8, (4, 16), dtype=torch.int8)
    model = Function(lambda m, x: nn.functional.linear(x, weights(m)), w=codes / 2)
    model.register_buffer("scales", torch.full((4,), 0.5))
    model.register_buffer("codes", codes)
    sim = compiled(model, X)
    (layer,) = sim.program.layers
    assert np.array_equal(sim.trace(X)[layer.name].weights, codes.T)
    assert relative_error(sim(X), model(X)) < 0.03


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: torch.jit.trace(nn.Linear(16, 4), X), "TorchScript"),
        (lambda: nn.Sequential(torch.jit.script(nn.Linear(16, 4))), "does not export"),
        (lambda: nn.Sequential(nn.LazyLinear(4)), "module 0 is lazy"),
        (lambda: nn.Linear(16, 4, device="meta"), "meta device"),
        (lambda: Function(lambda m, x: x @ m.w, w=torch.eye(16).to_sparse()), "sparse_coo"),
        (lambda: torch.relu, "forward of a module"),
        (lambda: nn.Linear, "an instance"),
        (lambda: nn.Linear(16, 4).state_dict(), "state dict"),
    ],
)
def test_other_kinds_of_model_get_one_line(model, message):
    with pytest.raises(ModelError, match=message):
        Capture(model(), [X])
