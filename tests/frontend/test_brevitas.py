import numpy as np
import pytest
import torch
from brevitas import nn as qnn
from brevitas import quant
from brevitas.inject.enum import FloatToIntImplType
from brevitas.quant.float_quant_ocp import Fp8e4m3OCPWeightPerTensorFloat
from brevitas_examples.common.generative.quantizers import Int8DynamicActPerTensorFloat
from onnx.helper import make_node
from torch import nn

import hwsim
from hwsim.errors import ModelError
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.importers.brevitas import from_brevitas
from hwsim.frontend.importers.onnx import read_onnx
from tests.support.brevitas_models import DigitsNet, changed_weights, differences, trained
from tests.support.networks import Function
from tests.support.onnx_models import graph_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:brevitas", "ignore::UserWarning:torch", "ignore:no operation"
)


def settled(model, *inputs, **named):
    """Activation quantizers take their scales from what they see in training mode."""
    with torch.no_grad():
        model.train()(*inputs, **named)
    return model.eval()


@pytest.mark.parametrize(
    ("options", "preset"),
    [({"bits": 8, "integer_bias": True}, "int8"), ({"bits": 4, "batch_norm": True}, "fake-quant")],
)
def test_each_layer_follows_brevitas(digits, options, preset):
    model, x = trained(DigitsNet(**options), digits.images, digits.labels, 5), digits.images
    before = {name: value.clone() for name, value in model.state_dict().items()}
    sim = hwsim.compile(model, preset, example=x[:1])
    assert changed_weights(model, sim, x) == {"stem.0": 0, "blocks.first.body.0": 0, "head": 0}
    found = differences(model, sim, x)
    assert len(found) == 6
    assert all(layer.largest <= 1 and layer.differing < layer.outputs / 1000 for layer in found), found
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(getattr(module, "export_handler", None) is None for module in model.modules())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = qnn.QuantLinear(4, 3, input_quant=quant.ShiftedUint8ActPerTensorFloat)
        self.out = qnn.QuantIdentity(return_quant_tensor=True)

    def forward(self, x, unused=None, *, offset, twice=False):
        return {"scores": [self.out(self.fc(x + offset) * (1 + twice))], "kind": None}


def test_signature_and_result_keep_their_form():
    x, offset = torch.randn(9, 4), torch.randn(9, 4)
    model = settled(TwoInputs(), x, offset=offset)
    sim = hwsim.compile(model, "fake-quant", example={"offset": offset, "twice": True, "unused": x + 1, "x": x})
    result, expected = (run(x[:5], x[:5], offset=offset[:5], twice=True) for run in (sim, model))
    assert result.keys() == expected.keys()
    assert torch.equal(result["scores"][0], expected["scores"][0].value)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_float_to_int_impl_type": FloatToIntImplType.FLOOR, "weight_bit_width": 3},
        {"weight_quant": quant.ShiftedUint8WeightPerChannelFloat},
        {"weight_quant": quant.SignedBinaryWeightPerTensorConst, "input_quant": quant.SignedBinaryActPerTensorConst},
        {"input_float_to_int_impl_type": FloatToIntImplType.CEIL, "input_narrow_range": True, "input_bit_width": 3},
        {"input_bit_width": 1, "input_signed": False, "weight_bit_width": 1, "weight_narrow_range": False},
        {"input_bit_width": 1},
        {"input_quant": quant.SignedTernaryActPerTensorConst, "input_threshold": 0.2},
        {"bias_quant": quant.Int16Bias, "bias_float_to_int_impl_type": FloatToIntImplType.FLOOR},
        {"weight_quant": quant.Int8AccumulatorAwareWeightQuant, "weight_accumulator_bit_width": 14},
    ],
    ids=lambda options: " ".join(options),
)
def test_other_quantizers(options):
    x = torch.randn(50, 16)
    model = settled(qnn.QuantLinear(16, 5, **{"input_quant": quant.Int8ActPerTensorFloat} | options), x)
    torch.testing.assert_close(from_brevitas(model, ModelCall((x[:2],), {}))(x), model(x).detach())


def test_nine_bits_need_a_wider_port():
    x = torch.randn(8, 4)
    model = settled(nn.Sequential(qnn.QuantIdentity(bit_width=9), qnn.QuantLinear(4, 2)), x)
    with pytest.raises(ModelError, match=r"layer 1 takes codes from -256 to 255, but inputs\.format is int8"):
        hwsim.compile(model, example=x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_quant": Fp8e4m3OCPWeightPerTensorFloat}, r"0\.weight_quant is a float quantizer"),
        ({"weight_quant": quant.MXInt8Weight}, r"0\.weight_quant is a group-wise quantizer"),
        ({"weight_quant_delay_steps": 9}, r"0\.weight_quant gives values that are no multiples"),
        ({"input_quant": Int8DynamicActPerTensorFloat}, r"0\.input_quant takes its scale from each input"),
    ],
)
def test_quantizers_that_are_refused(options, message):
    with pytest.raises(ModelError, match=message):
        hwsim.compile(nn.Sequential(qnn.QuantLinear(4, 2, **options)), example=torch.randn(2, 4))


def entry(**options):
    return qnn.QuantIdentity(return_quant_tensor=True, **options)


def assert_exact(model, x):
    """Without calibration, so no tensor gets a scale of hwsim's."""
    sim = hwsim.compile(settled(model, x), "fake-quant", example=x[:2])
    torch.testing.assert_close(sim(x), model(x).detach())
    return sim


def test_accumulator_aware_weights_and_strided_same_padding():
    a2q = {"weight_quant": quant.Int8AccumulatorAwareWeightQuant, "weight_accumulator_bit_width": 14}
    layers = qnn.QuantConv2d(4, 4, 3, **a2q), entry(), qnn.QuantConv2d(4, 4, 3, 2, "same")
    model, x = nn.Sequential(entry(), *layers), torch.randn(4, 4, 8, 7)
    sim = assert_exact(model, x)
    for name, inputs in [("1", model[:1](x)), ("3", model[:3](x))]:
        assert np.array_equal(sim.trace(x)[name].weights, model[int(name)].quant_weight(inputs).int())
    assert sim.report().layers[0].proven_bits <= 14


@pytest.mark.parametrize(("kind", "batch_first"), [(qnn.QuantRNN, False), (qnn.QuantLSTM, True)])
def test_recurrent_layers_keep_the_codes_of_each_gate(kind, batch_first):
    model = Function(lambda m, x: m.rnn(x)[0], rnn=kind(4, 3, batch_first=batch_first))
    sim = assert_exact(model, x := torch.randn(2, 2, 4))
    for layer in sim.trace(x).layers:
        assert np.array_equal(layer.weights.values.T, model.get_submodule(layer.name.partition(":")[0])().int())
    assert sum(not node.args[2].weights_of for node in sim.program.layers) == (8 if batch_first else 2)
    assert hwsim.check_runtime(sim, model, x).matches


def test_tied_weights_keep_each_layers_codes():
    coarse, fine = qnn.QuantLinear(8, 8, weight_bit_width=2), qnn.QuantLinear(8, 8)
    fine.weight = coarse.weight
    fine.weight_quant.init_tensor_quant()
    model, x = nn.Sequential(entry(), coarse, entry(), fine), torch.randn(4, 8)
    assert changed_weights(model, assert_exact(model, x), x) == {"1": 0, "3": 0}


def test_a_layer_that_is_called_twice_has_one_weight_and_two_biases():
    layer = qnn.QuantLinear(4, 4, bias_quant=quant.Int16Bias)
    sim = assert_exact(nn.Sequential(entry(), layer, entry(), layer), torch.randn(4, 4))
    first, second = (node.args[1] for node in sim.program.layers)
    assert first is second


def test_rows_of_an_embedding_keep_their_codes():
    assert_exact(nn.Sequential(qnn.QuantEmbedding(9, 4), qnn.QuantLinear(4, 2)), torch.randint(9, (4, 5)))


@pytest.mark.parametrize("join", [lambda a, b: torch.cat([a, b], 1)[:, 2:6], lambda a, b: (a + b).relu()])
def test_joined_codes_are_kept(join):
    def network(m, x):
        return m.head(join(m.entry(x).value, m.entry(x.flip(1)).value))

    assert_exact(Function(network, entry=entry(bit_width=7), head=qnn.QuantLinear(4, 2)), torch.randn(9, 4))


def test_a_branch_on_the_data_is_refused_but_not_one_on_a_shape():
    x = torch.rand(4, 4)
    assert_exact(Function(lambda m, x: m.entry(x if x.shape[1] == 4 else -x).value, entry=entry()), x)
    branching = Function(lambda m, x: m.entry(x / 255 if x.max() > 1 else x), entry=entry())
    with pytest.raises(ModelError, match=r"branches on its data.*test_brevitas\.py, line"):
        hwsim.compile(settled(branching, x), example=x)


def test_ties_round_as_the_dpu_does():
    fixed = {"act_quant": quant.Int8ActPerTensorFixedPoint}
    narrow = qnn.QuantIdentity(**fixed, bit_width=6, float_to_int_impl_type=FloatToIntImplType.DPU)
    assert_exact(nn.Sequential(entry(**fixed), narrow), torch.linspace(-2, 2, 256).reshape(32, 8))


@pytest.mark.parametrize(
    ("weight", "zero", "expected"), [(1, 3, [-1, -1, 1, 1, 3]), (1, 2, [-2, 0, 0, 2, 2]), (1.1, 3, [-2, -1, 1, 2, 3])]
)
def test_the_zero_point_is_added_before_rounding_in_integers(weight, zero, expected):
    def quantizer(x, y, scale, zero):
        return make_node("Quant", [x, scale, zero, "eight"], [y], domain="qonnx.custom_op.general")

    nodes = [quantizer("x", "a", "one", "nil"), quantizer("w", "b", "scale", "nil"), make_node("MatMul", "ab", "c")]
    constants = {"nil": 0, "one": 1, "two": 2, "eight": 8, "zero": zero, "scale": weight, "w": [[weight]]}
    x = np.float32([[-3], [-1], [1], [3], [5]])
    model = graph_of(
        [*nodes, quantizer("c", "y", "two", "zero")], {"x": x}, {k: np.float32(c) for k, c in constants.items()}
    )
    sim = hwsim.compile(model, "fake-quant")
    assert not sim.report().float_ops
    assert (sim(x).ravel() / 2).tolist() == expected
    assert any(node.op == "weighted_sum" for node in sim.program.nodes) == (weight == 1 and zero == 3)


@pytest.mark.parametrize(
    ("op", "constants", "attributes", "expected"),
    [
        ("IntQuant", [1, 1, 3], {"signed": 0, "narrow": 1}, [-1, -1, 0, 1, 3, 5]),
        ("Quant", [1, 0, 8], {"rounding_mode": "HALF_UP"}, [-7, -3, 0, 1, 3, 14]),
        ("Quant", [2, 0, 1], {"signed": 1}, [-2, -2, 2, 2, 2, 2]),
        ("BipolarQuant", [0.5], {}, [-0.5, -0.5, 0.5, 0.5, 0.5, 0.5]),
        ("Trunc", [1, 0, 5, 3], {"rounding_mode": "FLOOR"}, [-2, -1, 0, 0, 0, 3]),
        ("Trunc", [1, 0, 5, 4, 3], {"rounding_mode": "ROUND"}, [-8, 0, 0, 0, 0, 12]),
    ],
)
def test_qonnx_operators(op, constants, attributes, expected):
    x, given = np.float32([-7, -2.5, 0, 1, 2.5, 14]), {f"c{i}": np.float32(c) for i, c in enumerate(constants)}
    node = make_node(op, ["x", *given], ["y"], domain="qonnx.custom_op.general", **attributes)
    assert read_onnx(graph_of([node], {"x": x}, given))(torch.from_numpy(x)).tolist() == expected
