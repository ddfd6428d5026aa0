"""Whole networks: accuracy, repeatability, reports and errors."""

import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hwsim
from hwsim.models.resnet import ResNet
from hwsim.models.vit import VisionTransformer
from hwsim.models.zoo import BUILTIN, load_builtin
from tests.support.networks import Function, compiled, digest, in_batches, relative_error, with_statistics
from tests.support.strategies import KERNELS

pytestmark = pytest.mark.filterwarnings("ignore:.*biases do not fit")


@pytest.fixture(scope="module")
def sims(digits):
    return {name: compiled(load_builtin(name), digits.calibration) for name in BUILTIN}


def accuracy(model, digits):
    return float((model(digits.images).argmax(1) == digits.labels).float().mean())


@pytest.mark.parametrize("name", BUILTIN)
def test_accuracy_holds_and_then_collapses(name, sims, digits):
    sim = sims[name].using("vector")
    assert accuracy(sim, digits) >= accuracy(load_builtin(name), digits) - 0.01
    needed = max(layer.observed_bits for layer in sim.report().layers)
    enough, short, narrow = (sim.on({"accumulator.bits": needed - less}) for less in (0, 1, 6))
    assert torch.equal(enough(digits.images), sim(digits.images))
    short(digits.images)
    assert (enough.report().overflows, short.report().overflows > 0) == (0, True)
    assert accuracy(narrow, digits) < 0.3


@pytest.mark.parametrize("preset", ["int8", "gemmini-ws", "gemmini-os", "nvdla", "tflite", "qnnpack"])
def test_a_resnet_is_integer_on_the_integer_presets_and_equals_the_reference(preset, digits):
    sim = compiled(load_builtin("digits-resnet"), digits.calibration, preset=preset)
    assert accuracy(sim, digits) > 0.98
    assert not sim.report().float_ops
    assert [op.op for op in sim.report().off_array if op.place == "conversion"] == ["quantize", "dequantize"]
    small = compiled(
        with_statistics(ResNet((1, 1), (3, 5), in_channels=1, num_classes=4, stem_kernel=3)),
        digits.calibration,
        None,
        preset,
    )
    assert torch.equal(small.using("reference")(digits.images[:1]), small(digits.images[:1]))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {
            "accumulator.bits": 16,
            "inputs.symmetric": False,
            "outputs.symmetric": False,
            "weights.symmetric": False,
        },
        {
            "inputs.format": "ufixed8_3",
            "weights.format": "fixed6_5",
            "product.drop_bits": 3,
            "requantize.rounding": "stochastic",
        },
        {"inputs.dynamic": True, "inputs.granularity": "token", "inputs.symmetric": False},
    ],
)
def test_a_vit_run_wholly_on_the_reference(overrides, digits):
    model = VisionTransformer(
        image_size=8, patch_size=4, in_channels=1, width=24, depth=1, heads=2, mlp_width=16, num_classes=10
    )
    sim, x = compiled(model, digits.calibration, overrides), digits.images[:1]
    slow = sim.using("reference")
    assert torch.equal(slow(x), sim(x))
    assert slow.report().to_dict() == sim.report().to_dict()
    if "accumulator.bits" in overrides:
        assert sim.report().overflows
    else:
        assert accuracy(compiled(load_builtin("digits-vit"), digits.calibration, overrides), digits) > 0.95


@pytest.mark.parametrize("name", BUILTIN)
@pytest.mark.parametrize(
    "overrides", [{"accumulator.bits": 16}, {"requantize.rounding": "stochastic"}, {"inputs.dynamic": True}]
)
def test_one_program_gives_the_same_bits_however_it_is_run(name, overrides, digits, use_threads, tmp_path):
    sim, x = compiled(load_builtin(name), digits.calibration, overrides), digits.images[:20]
    sim.save(tmp_path / "p.hwsim")
    runs = [(sim.using(kernels), 1, 16) for kernels in KERNELS]
    runs += [
        (sim, 2, 1),
        (hwsim.load(tmp_path / "p.hwsim"), 2, 20),
        (pickle.loads(pickle.dumps(sim)), 3, 7),
        (copy.deepcopy(sim), 1, 20),
    ]
    outcomes = set()
    for runner, threads, batch in runs:
        use_threads(threads)
        outcomes.add((digest(in_batches(runner, x, batch)), str(runner.report())))
    assert len(outcomes) == 1


def test_the_report(sims, digits):
    sim = sims["digits-vit"].using("vector")
    before = {layer.name: layer for layer in sim.report().layers}
    sim(digits.images[:5])
    sim.sqnr(digits.images[:2])
    report = sim.report()
    assert report.samples == 5
    assert {op.op for op in report.float_ops} == {"softmax", "layer_norm", "gelu"}
    for layer in report.layers:
        assert (layer.shape, layer.cycles, before[layer.name].observed_bits) == (
            before[layer.name].shape,
            before[layer.name].cycles,
            None,
        )
        assert layer.observed_bits <= layer.proven_bits
        assert 20 < layer.sqnr_db < 60
    scores = before["blocks.1.attn.scores"]
    assert (scores.kind, scores.macs, scores.cycles) == (
        "matmul",
        3 * 17 * 16 * 17,
        3 * 2 * (32 + 16 + 17 - 2),
    )
    sim.reset()
    assert sim.report().samples == 0


def test_the_trace(sims, digits):
    sim, x = sims["digits-resnet"].on({"accumulator.bits": 16}), digits.images[:3]
    trace = sim.trace(x)
    layer = trace["layer1.0.conv1"]
    assert layer.outputs.values.shape == layer.accumulators.shape == (3, 16, 4, 4)
    again = sim.chip.conv2d(layer.inputs, layer.weights, layer.bias, padding=1)
    np.testing.assert_array_equal(again.values, layer.accumulators)
    assert layer.overflow_map().sum() == layer.overflows == again.overflows > 0
    np.testing.assert_array_equal(trace["layer1.0.conv2"].inputs.codes, layer.outputs.codes)
    np.testing.assert_array_equal(trace["fc"].outputs.dequantize().astype(np.float32), sim(x))
    assert list(sim.trace(x, layers="*.downsample")) == ["layer2.0.downsample.0", "layer3.0.downsample.0"]
    assert list(sim.trace(x, layers=["kind:linear"])) == ["fc"]
    with pytest.raises(KeyError, match=r"did you mean 'layer1\.0\.conv1'"):
        trace["layer1.conv1"]
    with pytest.raises(ValueError, match="read-only"):
        layer.weights.stored[:] = 0


def test_a_trace_joins_samples_that_ran_one_by_one(digits):
    sim, x = (
        compiled(load_builtin("digits-resnet"), digits.calibration, {"inputs.dynamic": True}),
        digits.images[:3],
    )
    whole, last = sim.trace(x)["layer1.0.conv2"], sim.trace(x[2:])["layer1.0.conv2"]
    assert whole.inputs.scale.shape == (3, 1, 1, 1)
    np.testing.assert_array_equal(whole.inputs.dequantize()[2:], last.inputs.dequantize())
    np.testing.assert_array_equal(whole.accumulators[2:], last.accumulators)


def test_mixed_precision_and_power_of_two_scales(digits):
    overrides = {f"{section}.power_of_two": True for section in ("inputs", "weights", "outputs")}
    overrides |= {
        "requantize.multiplier_bits": 2,
        "layers": {"layer2": {"weights.format": "int4", "inputs.format": "uint5"}},
    }
    sim = compiled(load_builtin("digits-resnet"), digits.calibration, overrides)
    trace = sim.trace(digits.images[:2])
    for layer in sim.report().layers:
        formats = trace[layer.name].inputs.format.name, trace[layer.name].weights.format.name
        assert formats == (("uint5", "int4") if layer.name.startswith("layer2") else ("int8", "int8"))
        assert (trace[layer.name].multiplier == 1).all()
    assert accuracy(sim, digits) > 0.95


def test_calibration_methods_trade_clipping_for_resolution():
    model, x = nn.Sequential(nn.Linear(64, 4)), torch.distributions.Laplace(0.0, 1.0).sample((500, 64))
    settings = {"inputs.format": "int5", "inputs.symmetric": True}
    inputs = {
        m: compiled(model, x, settings | {"inputs.calibration": m} | more).trace(x)["0"].inputs
        for m, more in (("minmax", {}), ("percentile", {"inputs.percentile": 99}), ("mse", {}))
    }
    assert inputs["minmax"].scale == pytest.approx(x.abs().max().item() / 15)
    assert inputs["percentile"].scale == pytest.approx(x.abs().quantile(0.99).item() / 15, rel=0.01)
    assert inputs["mse"].scale == pytest.approx(hwsim.quantize(x, "int5", calibration="mse").scale, rel=0.03)


def test_every_form_of_calibration_data_gives_the_same_program():
    model, x = nn.Linear(8, 3), torch.randn(12, 8)
    forms = [
        x,
        x.numpy(),
        [x[:1], x[1:]],
        iter(x.split(5)),
        [{"input": x, "labels": x}],
        DataLoader(TensorDataset(x, x[:, 0]), 4),
        [x.double()],
    ]
    assert len({digest(hwsim.compile(model, "int8", form)(input=x)) for form in forms}) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_is_left_as_it_is_and_then_let_go(dtype):
    model, x = (
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.LayerNorm(8)).to(dtype),
        torch.randn(6, 8),
    )
    before = copy.deepcopy(model.state_dict())
    sim = compiled(model, x.to(dtype))
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    logits = sim(x)
    assert relative_error(logits, model.float().eval()(x)) < 0.03
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(sim(x), logits)


Pair = namedtuple("Pair", ["logits", "extra"])


def test_structured_inputs_and_outputs(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 3)

        def forward(self, pair, gain=1.0):
            y = self.fc(pair[0] + pair[1]) * gain
            return Pair(y, [y.argmax(1), None])

    x = torch.randn(4, 8)
    sim = hwsim.compile(Model(), "int8", [{"pair": (x, x + 1), "gain": 2.0}])
    sim.save(tmp_path / "p.hwsim")
    out, loaded = sim((x, x + 1), 2.0), hwsim.load(tmp_path / "p.hwsim")(pair=[x, x + 1], gain=2)
    assert isinstance(out, Pair)
    torch.testing.assert_close(loaded, out._asdict(), rtol=0, atol=0)
    with pytest.raises(hwsim.HwsimError, match="'gain' is not what the model was compiled with"):
        sim((x, x), gain=3.0)
    with pytest.raises(hwsim.HwsimError, match="'gain' is missing"):
        sim((x, x))


@pytest.mark.parametrize("size", [1, 3])
def test_a_model_exported_for_one_batch_size_takes_any(size):
    model, x = nn.Sequential(nn.Linear(8, 3)), torch.randn(7, 8)
    sim = hwsim.compile(torch.export.export(model, (x[:size],)), "int8", [x])
    assert torch.equal(sim(x), compiled(model, x)(x))
    assert (sim.report().samples, sim.trace(x)["0"].accumulators.shape) == (7, (7, 3))


def test_a_length_that_the_graph_depends_on_is_fixed():
    model = Function(lambda m, x: m.fc(x) if x.shape[1] % 2 else -m.fc(x), fc=nn.Linear(8, 8))
    with pytest.raises(hwsim.HwsimError, match=r"takes \(N, 5, 8\)"):
        compiled(model, torch.randn(2, 5, 8))(torch.randn(2, 4, 8))


def test_a_branch_on_one_length_is_not_lost():
    for length in (1, 128):
        model = Function(lambda m, x, n=length: -m.fc(x) if x.shape[1] == n else m.fc(x), fc=nn.Linear(8, 8))
        with pytest.raises(hwsim.HwsimError, match="the model takes"):
            compiled(model, torch.randn(2, 6, 8))(torch.randn(2, length, 8))


def causal_encoder(m, x):
    return m.layer(x, nn.Transformer.generate_square_subsequent_mask(6), is_causal=True)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (lambda: Function(causal_encoder, layer=nn.TransformerEncoderLayer(8, 2, 16)), 6),
        (lambda: Function(lambda m, x: m.fc(x) - m.fc(x).mean(0), fc=nn.Linear(8, 8)), 1),
    ],
)
def test_rows_that_affect_each_other_are_not_run_apart(model, rows):
    model, x = model().eval(), torch.randn(6, 3, 8)
    sim = hwsim.compile(model, hwsim.accelerator("int8", {"inputs.dynamic": True}), example=x[:rows])
    assert relative_error(sim(x), model(x)) < 0.02
    assert "each call counts as one sample" in sim.report().notes[0]


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.GRU(8, 4, batch_first=True),
        lambda: Function(lambda m, x: (m.fc(x[:, 0]).squeeze(),), fc=nn.Linear(8, 1)),
    ],
)
def test_samples_are_joined_along_each_outputs_own_batch_axis(model):
    model, x = model(), torch.randn(5, 2, 8)
    sim = hwsim.compile(model, hwsim.accelerator("int8", {"inputs.dynamic": True}), example=x)
    torch.testing.assert_close(sim(x), model(x), atol=0.02, rtol=0)
    assert torch.equal(sim(x)[0][3:], sim(x[3:])[0])
    assert sim.report().samples == 12


def test_several_inputs_before_the_label_and_a_layer_on_constants():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.query = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, y):
            return self.fc(x - y) + self.query(torch.ones(8))

    model, x = Model(), torch.randn(4, 8)
    sim = hwsim.compile(model, "int8", [(x[:0], x[:0]), (x, -x, torch.arange(4))])
    assert relative_error(sim(x, -x), model(x, -x)) < 0.02
    assert "query: a linear of constants" in sim.report().notes[0]


def poisoned(name, value=float("nan")):
    model = load_builtin("digits-resnet")
    model.state_dict()[name].view(-1)[3] = value
    return model


IMAGES = torch.rand(4, 1, 8, 8)
WITH_NAN = torch.where(torch.arange(8) == 5, torch.nan, IMAGES)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (
            lambda: poisoned("layer2.0.conv1.weight"),
            IMAGES,
            r"layer layer2.0.conv1: weight\[0, 0, 1, 0\] = nan",
        ),
        (lambda: poisoned("bn1.running_var"), IMAGES, r"layer bn1: running_var\[3\] = nan"),
        (lambda: poisoned("layer2.0.conv1.weight", float("inf")), IMAGES, "layer layer2.0.conv1"),
        (
            lambda: load_builtin("digits-resnet"),
            [IMAGES, WITH_NAN],
            r"batch 1: .*\[0, 0, 0, 5\] = nan.*layer conv1",
        ),
        (
            lambda: Function(lambda m, x: m.fc((x - 9).log()), fc=nn.Linear(8, 8)),
            IMAGES,
            "layer fc meets NaN",
        ),
        (lambda: nn.Linear(8, 8), [], "calibration data is empty"),
        (lambda: nn.Linear(8, 8), None, "needs sample inputs"),
        (lambda: nn.Linear(8, 8), ["photo.jpg"], "a batch is a tensor"),
        (lambda: nn.Linear(5, 8), IMAGES, r"itself fails on inputs of shape \(4, 1, 8, 8\)"),
        (lambda: 18, IMAGES, "takes a torch.nn.Module"),
        (
            lambda: Function(lambda m, x: x if x.sum() > 0 else -x),
            IMAGES,
            r"test_networks.py, line \d+.*torch.where",
        ),
        (lambda: Function(lambda m, x: torch.from_numpy(x.numpy())), IMAGES, "leaves torch for numpy"),
        (lambda: Function(lambda m, x: x + torch.randn_like(x)), IMAGES, "random numbers"),
        (lambda: Function(lambda m, x: m.fc(x[x[:, 0, 0, 0] > 0]), fc=nn.Linear(8, 8)), IMAGES, "boolean indexing"),
        (lambda: Function(lambda m, x: torch.polar(x, x).real), IMAGES, "polar.* gives complex numbers"),
        (lambda: Function(lambda m, x: x.lgamma()), IMAGES, "lgamma.* is not supported"),
        (
            lambda: Function(lambda m, x: m.b(x, x), b=nn.Bilinear(8, 8, 2)),
            IMAGES,
            "linear.* in b .*cannot be mapped",
        ),
        (lambda: Function(lambda m, x: torch.cdist(x, x)), IMAGES, "cdist.*cannot be mapped"),
        (lambda: Function(lambda m, x: torch.conv2d(x, x)), IMAGES, "filters are computed from the input"),
    ],
)
def test_models_and_data_that_are_refused(model, data, message):
    with pytest.raises(hwsim.HwsimError, match=message) as caught:
        hwsim.compile(model(), "int8", data)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sim: sim(IMAGES[:, :, :7]), r"shape \(4, 1, 7, 8\), but the model takes \(N, 1, 8, 8\)"),
        (lambda sim: sim(IMAGES.byte()), "holds uint8"),
        (lambda sim: sim(WITH_NAN), r"\[0, 0, 0, 5\] = nan"),
        (lambda sim: sim(IMAGES[:0]), "batch is empty"),
        (lambda sim: sim.sqnr(IMAGES[:0]), "batch is empty"),
        (lambda sim: sim(), "is missing"),
        (lambda sim: sim.on({"weights.format": "int4"}), "compile the model again"),
        (
            lambda sim: sim.on({"layers.conv2.accumulator.bits": 8}),
            r"no layer matches 'conv2'; did you mean '\*.conv2'",
        ),
        (
            lambda sim: sim.on({"accumulator.bits": 12, "accumulator.overflow": "error"})(IMAGES),
            "conv1: the 12-bit",
        ),
    ],
)
def test_calls_that_are_refused(call, message, sims):
    with pytest.raises(hwsim.HwsimError, match=message):
        call(sims["digits-resnet"])
