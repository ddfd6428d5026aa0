import numpy as np
import pytest
import torch
from brevitas import nn as qnn
from brevitas import quant
from brevitas.inject.enum import FloatToIntImplType
from brevitas.quant.float_quant_ocp import Fp8e4m3OCPWeightPerTensorFloat
from onnx.helper import make_node
from torch import nn

import hwsim
from hwsim.errors import ModelError
from hwsim.frontend.calls import Call
from hwsim.frontend.importers.brevitas import from_brevitas
from hwsim.frontend.importers.onnx import read_onnx
from tests.brevitas_models import DigitsNet, changed_weights, differences, trained
from tests.onnx_models import graph_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:brevitas", "ignore::UserWarning:torch")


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
    ],
    ids=["weights rounded down", "zero points", "binary", "inputs rounded up"],
)
def test_other_quantizers(options):
    x = torch.randn(50, 16)
    model = settled(qnn.QuantLinear(16, 5, **{"input_quant": quant.Int8ActPerTensorFloat} | options), x)
    torch.testing.assert_close(from_brevitas(model, Call((x[:2],), {}))(x), model(x).detach())


def test_nine_bits_need_a_wider_port():
    x = torch.randn(8, 4)
    model = settled(nn.Sequential(qnn.QuantIdentity(bit_width=9), qnn.QuantLinear(4, 2)), x)
    with pytest.raises(ModelError, match=r"layer 1 takes codes from -256 to 255, but inputs\.format is int8"):
        hwsim.compile(model, example=x)


def test_float_quantizers_are_refused():
    model = nn.Sequential(qnn.QuantLinear(4, 2, weight_quant=Fp8e4m3OCPWeightPerTensorFloat))
    with pytest.raises(ModelError, match=r"'0\.weight_quant.*FloatQuant\): this operator is not supported"):
        hwsim.compile(model, example=torch.randn(2, 4))


@pytest.mark.parametrize(
    ("op", "constants", "attributes", "expected"),
    [
        ("IntQuant", [1, 1, 3], {"signed": 0, "narrow": 1}, [-1, -1, 0, 1, 2, 5]),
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
