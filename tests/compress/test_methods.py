"""Post-training methods, and training with the accelerator's quantizers."""

import copy
import json
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import hwsim
from hwsim import compress
from hwsim.compiler import compressed
from hwsim.compress import registry
from hwsim.frontend.capture import Capture
from tests.support import families
from tests.support.networks import Function, relative_error, with_statistics

LOW = {"weights.format": "int3", "inputs.format": "int4"}


def small_cnn():
    torch.manual_seed(0)
    first = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    second = [
        nn.Conv2d(8, 8, 3, 2, 2, dilation=2, groups=2),
        nn.ReLU(),
        nn.Flatten(2),
        nn.Conv1d(8, 6, 2, padding="same"),
    ]
    return with_statistics(nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(96, 10)))


def outliers():
    """Two linear layers share a norm, and a third has none before it. A few channels are far larger than the rest."""

    def forward(m, x):
        y = m.norm(x)
        return m.out((m.left(y) + m.right(y)) * m.gain + 0.1 * x)

    torch.manual_seed(0)
    sizes, parts = torch.ones(32).index_fill(0, torch.tensor([3, 17]), 60), {}
    for name in ("left", "right", "out"):
        parts[name] = nn.Linear(32, 32)
        parts[name].weight.data /= sizes
    model = Function(forward, norm=nn.LayerNorm(32), gain=sizes, **parts)
    model.norm.weight.data, model.norm.bias.data = sizes.clone(), torch.randn(32)
    return model


@cache
def captured(build):
    model = build()
    x = torch.randn(256, 32) if build is outliers else torch.randn(256, 1, 1, 1) + torch.randn(256, 1, 8, 8) / 3
    return Capture(model, [x]), x, model(x)


def error_after(build, methods, overrides, preset="int8"):
    capture, x, expected = captured(build)
    return relative_error(compressed(capture.copy(), hwsim.accelerator(preset, overrides), methods)(x), expected)


@pytest.fixture(autouse=True)
def own_methods(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


def test_smoothquant_keeps_the_function_and_tames_outliers():
    wide = {"inputs.format": "int16", "weights.format": "int16", "accumulator.bits": 48}
    assert error_after(outliers, "smoothquant", wide) < 5e-3
    assert error_after(outliers, "smoothquant", {}) < error_after(outliers, [], {}) / 4
    assert error_after(outliers, "smoothquant", {}, "int8-only") < error_after(outliers, [], {}, "int8-only") / 4


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("int8", {"weights.format": "int3"}),
        ("int8", {"weights.format": "uint3", "weights.symmetric": False, "weights.granularity": "tensor"}),
        ("int8", {"weights.format": "fp4_e2m1"}),
        ("mxfp8", {"weights.format": "mxfp4"}),
    ],
)
def test_gptq_beats_plain_rounding_in_any_format(preset, overrides):
    assert error_after(small_cnn, "gptq", overrides, preset) < 0.8 * error_after(small_cnn, [], overrides, preset)


def test_methods_chain_in_order():
    overrides = {"weights.format": "int4"}
    both = error_after(outliers, ["smoothquant:alpha=0.6", "GPTQ:damp=0.02,by-importance=false"], overrides)
    assert both < error_after(outliers, ["smoothquant:alpha=0.6"], overrides)
    with pytest.raises(hwsim.HwsimError, match="must come before"):
        error_after(outliers, ["gptq", "smoothquant"], overrides)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("gtpq", "did you mean 'gptq'"),
        ("gptq:dampp=1", "did you mean 'damp'"),
        ("gptq:damp=much", "takes a value like 0.01"),
        ("gptq:damp=nan", "damp must be above 0"),
        ("smoothquant:alpha=2", "from 0 to 1"),
        ("lsq", "learned in training"),
        (3, "no quantizer"),
    ],
)
def test_bad_methods_are_refused_before_the_model_is_touched(method, message):
    with pytest.raises(hwsim.HwsimError, match=message):
        hwsim.compile(None, "int8", methods=[method])


def test_a_method_needs_data():
    with pytest.raises(hwsim.HwsimError, match="gptq needs calibration data"):
        hwsim.compile(nn.Linear(4, 4), "mxfp8", example=torch.randn(2, 4), methods="gptq")
    with pytest.raises(hwsim.HwsimError, match="calibration data is empty"):
        hwsim.compile(nn.Linear(4, 4), "int8", [], methods="gptq")


def test_a_users_quantizer_plugs_in_by_name():
    @compress.register
    class Signs(compress.Quantizer):
        name = "signs"

        def __init__(self, slot, size=1.0):
            super().__init__(slot)
            self.size = size

        def codes(self, x, scale):
            return self.slot.nearest(np.sign(x) * self.size * self.slot.start.scale, self.slot.start.scale)

    capture, x, _ = captured(small_cnn)
    sim = compressed(capture.copy(), hwsim.accelerator(), ["signs:size=5"])
    assert all(set(np.unique(layer.weights.values)) == {-5, 5} for layer in sim.trace(x[:1]).layers)
    with pytest.raises(hwsim.HwsimError, match="already belongs"):
        compress.register(type("Other", (compress.Quantizer,), {"name": "lsq"}))


def trained(trainable, x, target, steps=12, rate=3e-3):
    optimizer, losses = torch.optim.AdamW(trainable.parameters(), rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.mse_loss(trainable(x), target.detach())
        (loss + trainable.penalty()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("quantizer", "preset", "overrides"),
    [
        ("lsq", "int8", LOW),
        ("pact", "int8", LOW | {"inputs.power_of_two": True}),
        ("lsq", "int8", {"weights.format": "nf4", "inputs.format": "fp4_e2m1"}),
        ("ste", "mxfp8", {"weights.format": "mxfp4"}),
    ],
)
def test_what_was_trained_is_what_is_simulated(quantizer, preset, overrides):
    model, (_, x, expected) = small_cnn(), captured(small_cnn)
    before = copy.deepcopy(model.state_dict())
    trainable = compress.prepare(model, hwsim.accelerator(preset, overrides), [x], quantizer=quantizer)
    losses = trained(trainable, x[:64], expected[:64], rate=1e-3)
    assert min(losses[-4:]) < losses[0]
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())

    sim = hwsim.compile(trainable.eval())
    trace = sim.trace(x[:64])
    for name in ("0", "3", "8"):
        layer, weights = trainable.layers.get_submodule(name), trace[name].weights.dequantize(np.float32)
        assert np.array_equal(layer.quantizer(layer.weight).detach(), weights.T if name == "8" else weights)
    learned = [q for q in trainable.activations if q.scale(x) is not None]
    assert len(learned) == (0 if quantizer == "ste" else 4)
    for one, layer in zip(sorted(learned, key=lambda q: q.slot.node), trace.layers, strict=False):
        assert one.growth != 0
        assert one.quantized(x).scale == layer.inputs.scale
    assert relative_error(sim(x[:64]), trainable(x[:64])) < 0.1


def test_lsq_has_the_published_gradients():
    trainable = compress.prepare(
        nn.Linear(2, 1),
        hwsim.accelerator("int8", LOW | {"inputs.symmetric": True}),
        [torch.randn(9, 2)],
        quantizer="lsq",
    )
    [quantizer] = (q for q in trainable.activations if q.slot.format.bits == 4)
    step = quantizer.first.item()
    for quotient, slope, passes in ((1.3, -0.3, 1), (-2.6, -0.4, 1), (9.0, 7, 0), (-20.0, -8, 0)):
        x = torch.tensor(quotient * step, requires_grad=True)
        by_input, by_growth = torch.autograd.grad(quantizer(x), [x, quantizer.growth])
        assert (by_input, by_growth / (4 * step)) == (passes, pytest.approx(slope, rel=1e-4))


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("int8", {"accumulator.bits": 15}),
        ("pcm", {"reads.noise": 20}),
        ("int8", {"inputs.dynamic": True, "weights.format": "int4"}),
    ],
)
def test_in_the_loop_the_forward_pass_is_the_simulator(preset, overrides):
    _, x, expected = captured(small_cnn)
    with warnings.catch_warnings(action="ignore"):
        trainable = compress.prepare(small_cnn(), hwsim.accelerator(preset, overrides), [x], hardware_in_the_loop=True)
        trained(trainable, x[:8], expected[:8], steps=2)
        sim = hwsim.compile(trainable.eval())
    assert all(weights.grad.any() for weights in trainable.parameters())
    assert torch.equal(trainable(x[:8]), sim(x[:8]))
    if "accumulator.bits" in overrides:
        assert sim.report().overflows
    if preset == "pcm":
        assert not torch.equal(trainable.train()(x[:8]), trainable(x[:8]))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"inputs.dynamic": True},
        {"bias.position": "last", "weights.granularity": "tensor"},
        {"product.drop_bits": 2},
    ],
)
def test_accumulator_aware_weights_cannot_overflow(overrides):
    (capture, x, _), chip = captured(small_cnn), hwsim.accelerator("int8", {"accumulator.bits": 14} | overrides)
    sim = compressed(capture.copy(), chip, "accumulator_aware")
    assert {layer.proven_bits for layer in sim.report().layers} <= {13, 14}
    last = sim.trace(x[:1])["8"]
    signs = np.concatenate([last.weights.values.T > 0, last.weights.values.T < 0])
    worst = hwsim.QTensor(np.where(signs, 127, 128), "int8", zero_point=last.inputs.zero_point.item())
    result = chip.matmul(worst, last.weights)
    assert (result.overflows, result.observed_bits) == (0, pytest.approx(14, abs=1))


@pytest.mark.parametrize("overrides", [{}, {"zero_points": "subtract"}, {"product.drop_bits": 2}])
def test_accumulator_aware_refuses_partial_sums_that_can_overflow(overrides):
    model, x = nn.Linear(8, 2, bias=False), torch.ones(2, 8)
    nn.init.ones_(model.weight)
    x[0] = 0

    def compiled(bits, methods="accumulator_aware"):
        chip = hwsim.accelerator("int8", {"partial.bits": bits, "partial.terms": 4} | overrides)
        return hwsim.compile(model, chip, [x], methods=methods)

    # Four products of 127 and 127, or of 127 and 255 once the zero point is subtracted.
    needed = 17 + ("zero_points" in overrides) - overrides.get("product.drop_bits", 0)
    with pytest.raises(hwsim.HwsimError, match=f"may need {needed} bits, but partial.bits is {needed - 1}"):
        compiled(needed - 1)
    narrow, wide = compiled(needed - 1, ()), compiled(needed)
    narrow(x), wide(x)
    assert narrow.report().overflows
    assert not wide.report().overflows


@pytest.mark.parametrize(
    "methods", [["gptq", "adaround:steps=1"], ["gptq", "qdrop:steps=1"], ["adaround:steps=5", "gptq"]]
)
def test_a_method_does_not_discard_the_codes_of_an_earlier_one(methods):
    capture, chip = captured(small_cnn)[0], hwsim.accelerator("int8", LOW)
    with pytest.raises(hwsim.HwsimError, match="would discard the codes that an earlier method chose"):
        compressed(capture.copy(), chip, methods)


@pytest.mark.parametrize(("preset", "first"), [("int8", "accumulator_aware"), ("mxfp8", "ste")])
def test_a_method_may_follow_one_that_chose_only_scales(preset, first):
    x, chip = torch.randn(16, 32), hwsim.accelerator(preset)
    capture = Capture(nn.Linear(32, 4), [x])
    alone, after = (compressed(capture.copy(), chip, methods)(x) for methods in (["gptq"], [first, "gptq"]))
    assert torch.equal(alone, after)


def test_masks_survive_training_and_gptq():
    model, (_, x, expected) = small_cnn(), captured(small_cnn)
    prune.l1_unstructured(model[8], "weight", 0.5)
    trainable = compress.prepare(model, "int8", [x], methods=["gptq"])
    trained(trainable, x[:16], expected[:16] + 1, steps=3)
    weights = hwsim.compile(trainable).trace(x[:1])["8"].weights.values.T
    assert not weights[model[8].weight_mask == 0].any()
    assert weights.any()


def test_a_plug_in_file_gives_the_command_line_a_method(hwsim_cli, tmp_path):
    lines = [
        "import hwsim",
        "@hwsim.compress.register",
        "class Nothing(hwsim.compress.Quantizer):",
        " name = 'nothing'",
    ]
    (tmp_path / "mine.py").write_text("\n".join([*lines, " def codes(s, x, scale): return s.slot.nearest(0 * x)"]))
    run = hwsim_cli(f"run digits-resnet --plugin {tmp_path}/mine.py --method nothing --limit 50 --json")
    assert json.loads(run.out)["simulated"]["top1"] < 0.3


def test_pruning_is_a_method_whose_zeros_later_ones_keep():
    (capture, x, _), chip = captured(small_cnn), hwsim.accelerator("int8", {"layers.8.sparsity.pattern": "2:4"})
    trace = compressed(capture.copy(), chip, ["prune", "gptq"]).trace(x[:1])
    assert np.count_nonzero(trace["8"].weights.values.T.reshape(-1, 4), axis=1).max() == 2
    assert np.count_nonzero(trace["0"].weights.values) > 60


def test_a_pruned_layer_keeps_its_name_and_needs_a_zero():
    model, x = (
        Function(lambda m, x: m.attn(x, x, x)[0], attn=nn.MultiheadAttention(8, 2, batch_first=True)),
        torch.randn(2, 3, 8),
    )
    compress.prune(model, 0.5)
    with pytest.raises(hwsim.HwsimError, match=r"attn\.in_proj is pruned, but weights\.format is binary"):
        hwsim.compile(model, hwsim.accelerator("int8", {"weights.format": "binary"}), [x])


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8))


def test_training_starts_from_a_methods_codes_and_resumes_after_another_calibration(tmp_path):
    x, chip = torch.randn(64, 32), hwsim.accelerator("int8", LOW)
    first, second = (
        compress.prepare(two_layers(), chip, [part], quantizer="lsq", methods=["smoothquant", "gptq"])
        for part in x.split(32)
    )
    assert torch.equal(
        hwsim.compile(first)(x), hwsim.compile(two_layers(), chip, [x[:32]], methods=["smoothquant", "gptq"])(x)
    )
    before = copy.deepcopy(first)
    trained(first, x, torch.ones(64, 8), steps=3)
    torch.save(first.state_dict(), tmp_path / "state.pt")
    second.load_state_dict(torch.load(tmp_path / "state.pt"))
    with torch.autocast("cpu"):
        assert torch.equal(second(x), first(x))
    assert torch.equal(hwsim.compile(second)(x), hwsim.compile(first)(x))
    assert not torch.equal(before(x), first(x))


def test_a_methods_promise_outlasts_training():
    x, chip = torch.randn(16, 32), hwsim.accelerator("int8", {"accumulator.bits": 15})
    trainable = compress.prepare(two_layers(), chip, [x], methods=["gptq", "accumulator_aware"])
    assert max(layer.proven_bits for layer in hwsim.compile(trainable).report().layers) == 15
    trainable.layers.get_submodule("0").weight.data *= 4
    with pytest.raises(hwsim.HwsimError, match="can prove only 17 bits"):
        hwsim.compile(trainable)


def test_a_frozen_pruned_layer_stays_both_and_nvfp4_keeps_its_static_scale():
    model, x = two_layers(), torch.randn(16, 32)
    model[0].requires_grad_(False)
    compress.prune(model, 0.5, layers="0")
    trainable = compress.prepare(model, hwsim.accelerator("mxfp8", {"inputs.format": "nvfp4"}), [x])
    assert [weights.requires_grad for name, weights in trainable.named_parameters() if "weight" in name] == [
        False,
        True,
    ]
    assert compress.prune(trainable, 0.25, exclude="0") == {"2": 0.25}
    assert relative_error(trainable(3 * x), hwsim.compile(trainable)(3 * x)) < 0.01


def test_a_language_model_trains_on_its_caches_format():
    model, inputs = families.llama()
    model.config.use_cache, ids = True, inputs["input_ids"]
    chip = hwsim.accelerator("int8-llm", {"cache.format": "int2", "inputs.format": "int6"})
    trainable = compress.prepare(model, chip, [ids])
    assert (
        relative_error(trainable(ids, attention_mask=torch.ones_like(ids)).logits, hwsim.compile(trainable)(ids).logits)
        < 0.05
    )


def test_bias_correction_removes_a_layers_mean_error():
    x, chip = torch.randn(64, 2, 9) + 3, hwsim.accelerator("int8", {"weights.format": "int3"})
    for layer in (nn.Conv1d(2, 5, 3, 2, padding=1, bias=False), nn.Linear(9, 5)):
        plain, corrected = (
            (hwsim.compile(layer, chip, [x], methods=methods)(x) - layer(x))
            .mean((0, 2 if layer.bias is None else 1))
            .norm()
            for methods in ([], ["bias_correction"])
        )
        assert corrected < plain / 20
