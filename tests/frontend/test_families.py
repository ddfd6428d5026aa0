"""Whole model families, with their non-linear steps in float and in integers."""

from functools import cache

import pytest
import torch
from torch import nn

import hwsim
from hwsim.frontend.capture import Capture
from hwsim.frontend.pipeline import simulation
from tests.support import families
from tests.support.networks import Function, compiled, digest, relative_error

WIDE = {"inputs.format": "int16", "weights.format": "int16", "accumulator.bits": 48}
each_family = pytest.mark.parametrize("family", families.FAMILIES, ids=lambda family: family.__name__)


def logits(output):
    return getattr(output, "logits", output)


@cache
def captured(family):
    torch.manual_seed(0)
    model, inputs = family()
    return Capture(model.eval(), [inputs]), inputs, logits(model(**inputs))


def on(family, preset, overrides=None):
    capture, inputs, expected = captured(family)
    return simulation(capture, hwsim.accelerator(preset, overrides)), inputs, expected


@each_family
def test_at_16_bits_it_follows_its_float_self(family):
    sim, inputs, expected = on(family, "int8", WIDE)
    assert relative_error(logits(sim(**inputs)), expected) < 2e-3


@pytest.mark.parametrize("family", [families.rt_detr, families.dlrm])
def test_a_family_with_float_steps_follows_its_float_self(family):
    sim, inputs, expected = on(family, "int8", WIDE | {"outputs.format": "int16"})
    assert relative_error(logits(sim(**inputs)), expected) < 2e-3


@each_family
def test_with_integers_only_it_follows_its_float_self(family):
    sim, inputs, expected = on(family, "int8-only", WIDE)
    for method, bound in (("table", 3e-3), ("ibert", 0.03), ("ivit", 0.08)):
        assert relative_error(logits(sim.on({"nonlinear.method": method})(**inputs)), expected) < bound
    report = sim.report()
    assert report.float_ops == []
    assert [op.op for op in report.off_array].count("dequantize") == 1


@pytest.mark.parametrize("family", [families.llama, families.gpt2, families.encoder])
def test_integers_only_repeats_its_bits(family, tmp_path, use_threads):
    sim, inputs, _ = on(family, "int8-only")
    sim.save(tmp_path / "saved.hwsim")
    loaded = hwsim.load(tmp_path / "saved.hwsim")(**inputs)
    alone = torch.cat([logits(sim(**{key: x[i : i + 1] for key, x in inputs.items()})) for i in range(4)])
    first = {key: x[1:2] for key, x in inputs.items()}
    assert digest(loaded["logits"] if isinstance(loaded, dict) else loaded) == digest(alone)
    assert digest(logits(sim.using("reference")(**first))) == digest(alone[1:2])


def test_masked_tokens_get_no_attention_and_change_nothing():
    sim, inputs, _ = on(families.bert, "int8-only")
    other = inputs | {"input_ids": torch.where(inputs["attention_mask"] == 1, inputs["input_ids"], 7)}
    assert torch.equal(sim(**inputs).logits, sim(**other).logits)
    [weights] = (step.outputs.dequantize() for step in sim.trace(**inputs, layers="*.softmax").values())
    assert not weights[3, :, :, 2:].any()
    assert weights.sum(-1) == pytest.approx(1, abs=0.03)


def test_spelled_out_functions_are_recognized():
    for family, wanted in ((families.gpt2, {"gelu", "layer_norm"}), (families.llama, {"silu", "rms_norm", "mul"})):
        sim = on(family, "int8-only", {"nonlinear.method": "ibert"})[0]
        assert wanted <= {op.op for op in sim.report().off_array}
        assert not sim.report().notes
    notes = on(families.mobilenet, "int8-only", {"nonlinear.method": "ibert"})[0].report().notes
    assert any("stem.2.activation: ibert has no form of this function" in note for note in notes)


def test_a_rule_picks_the_method_of_one_operation():
    in_float = {"nonlinear.method": "float", "nonlinear.allow_float": True}
    sim, inputs, expected = on(families.einsum, "int8", {"layers.softmax.nonlinear.method": "ivit"})
    assert sim.report().float_ops == []
    sim, inputs, expected = on(families.bert, "int8-only", WIDE | {"layers.*.attention.self": in_float})
    assert {op.op for op in sim.report().float_ops} == {"where", "softmax"}
    assert relative_error(sim(**inputs).logits, expected) < 3e-3


def test_a_program_cannot_move_between_float_and_integers():
    with pytest.raises(hwsim.HwsimError, match=r"nonlinear\.method.*compile the model again"):
        on(families.einsum, "int8")[0].on({"nonlinear.method": "table"})


def test_norms_take_a_32_bit_residual_stream():
    sim, inputs, expected = on(families.encoder, "int8-only", WIDE | {"outputs.format": "int32"})
    assert relative_error(sim(**inputs), expected) < 2e-3


def test_a_float_step_is_an_error_that_names_it():
    def forward(m, x):
        y = m.first(x)
        return m.last(y / y.abs().sum(-1, keepdim=True))

    model, x = Function(forward, first=nn.Linear(4, 4), last=nn.Linear(4, 2)), torch.randn(8, 4)
    with pytest.raises(hwsim.HwsimError, match=r"^div \(div\) has no integer form here, and nonlinear\.allow_float"):
        compiled(model, x, preset="int8-only")


def test_layer_norm_and_gelu_as_onnx_spells_them():
    def forward(m, x):
        y = m.first(x)
        centred = y - y.mean(-1, keepdim=True)
        y = centred / ((centred**2).mean(-1, keepdim=True) + 1e-5).sqrt() * m.weight + m.bias
        return m.last(y * (torch.erf(y / 2**0.5) + 1) * 0.5)

    parts = {"first": nn.Linear(8, 8), "weight": torch.randn(8), "bias": torch.randn(8), "last": nn.Linear(8, 2)}
    model, x = Function(forward, **parts), torch.randn(32, 8)
    sim = compiled(model, x, WIDE, "int8-only")
    assert [op.op for op in sim.report().off_array if op.place == "integer"][:2] == ["layer_norm", "gelu"]
    assert relative_error(sim(x), model(x)) < 2e-3


def test_awkward_spellings_keep_their_meaning():
    """One model with many outputs, since each export takes seconds. Calibration sees no padding."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.table = nn.ModuleList(nn.Linear(6, 6) for _ in range(12)), nn.Embedding(2, 6)
            self.gain, self.zeros = nn.Parameter(torch.rand(6) * 4), nn.Parameter(torch.zeros(6, 6))

        def forward(self, x, mask):
            y, gaps = [layer(x) for layer in self.layers], (1 - mask.float())[:, None]
            centre = y[5].mean(-1, keepdim=True)
            return {
                "factor before a bias of zeros": (y[0] * self.gain + self.zeros).softmax(-1),
                "computed bias": (y[1] + self.table(mask).tanh()).softmax(-1),
                "bias after the mask": (y[2] * 0.1 + gaps * -1e4 + 0.1 * y[3]).softmax(-1),
                "shallow mask": (y[4] * 0.1 + gaps * -30).softmax(-1),
                "centred twice": (y[5] - centre) / ((y[5] - centre).pow(2).mean(-1, keepdim=True) + 1e-5).sqrt(),
                "variance": (y[6] - y[6].mean(-1, keepdim=True)) / (y[6].var(-1, keepdim=True) + 1e-2).sqrt(),
                "log_softmax": y[7].log_softmax(-1),
                "selections": torch.maximum(y[8], y[9]).masked_fill(mask[:, None] == 0, 0.25).amax(1),
                "integer mask": y[10] * mask[:, None],
                "offset": (y[11].relu() + 1 + self.gain).softmax(-1),
            }

    model, x, mask = Model(), torch.randn(16, 6, 6), torch.ones(16, 6, dtype=torch.long)
    sim = hwsim.compile(model, hwsim.accelerator("int8-only", WIDE), [(x, mask)])
    mask[:, 4:] = 0
    found, expected = sim(x, mask), model(x, mask)
    assert {name: error for name in expected if (error := relative_error(found[name], expected[name])) > 4e-3} == {}
    assert sim.report().float_ops == []


def test_a_table_that_cannot_follow_its_function_is_noted():
    sim = compiled(
        Function(lambda m, x: (m.fc(x).relu() + 1e-3).rsqrt(), fc=nn.Linear(4, 4)),
        torch.randn(32, 4),
        None,
        "int8-only",
    )
    assert "its table is off by up to" in sim.report().notes[0]


def test_a_row_too_long_for_the_reciprocal_is_warned_of():
    sim = compiled(nn.Sequential(nn.Linear(2, 5000), nn.Softmax(-1)), torch.randn(2, 2), {"nonlinear.method": "ibert"})
    with pytest.warns(hwsim.HwsimWarning, match="raise nonlinear.reciprocal_bits"):
        sim(torch.randn(1, 2))
