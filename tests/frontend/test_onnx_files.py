"""Published files, recurrent layers and dynamic quantization, each against its runtime."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import hwsim
from hwsim.frontend.importers.onnx import read_onnx
from hwsim.spec import load_spec
from tests.support.networks import relative_error
from tests.support.onnx_models import exported, graph_of, session

pytest.importorskip("qonnx")

RANDOM = np.random.default_rng(0)
WIDE = {"accumulator.bits": 64, "bias.bits": 64, "weights.format": "int20"} | {
    f"{part}.{key}": x for part in ("inputs", "outputs") for key, x in (("format", "int20"), ("calibration", "minmax"))
}


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32) / 2


@pytest.mark.parametrize(
    "name",
    ["finn/TFC_1W1A", "finn/multithreshold"]
    + [f"qonnx/{name}" for name in ("attention", "eltwise_chanlast", "espcn_subpixel", "floatquant_fp8", "mnist_conv")],
)
def test_a_published_file_follows_its_runtime(real_data, name):
    module = read_onnx(real_data("models") / f"{name}.onnx")
    runtime, inputs = module.runtime(), [torch.rand_like(x) for x in module.example_inputs]
    if name in ("finn/multithreshold", "qonnx/eltwise_chanlast"):  # They state that they take bytes.
        inputs = [(x * 255).round() for x in inputs]
    chip = runtime.preset if "floatquant" in name else hwsim.accelerator(load_spec("fake-quant").updated(WIDE))
    found = hwsim.compile(module, chip, [inputs])(*inputs)
    expected = runtime.run([x.numpy() for x in inputs]).outputs
    for ours, theirs in zip(found.values() if isinstance(found, dict) else [found], expected, strict=True):
        # A few values near a tie move by a code.
        assert relative_error(ours.float(), torch.from_numpy(theirs).float()) < 3e-3


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("LSTM", 4, {"direction": "bidirectional", "clip": 0.7}),
        ("GRU", 3, {"direction": "reverse"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Relu"]}),
    ],
)
def test_recurrent_layers_take_any_length(op, gates, attributes):
    ways = 1 + (attributes.get("direction") == "bidirectional")
    constants = {"w": floats(ways, 3 * gates, 4), "r": floats(ways, 3 * gates, 3), "b": floats(ways, 6 * gates)}
    node = make_node(op, ["x", *constants], ["y", "h"], hidden_size=3, **attributes)
    model, x = graph_of([node], {"x": (onnx.TensorProto.FLOAT, ["steps", 2, 4])}, constants, "yh", 14), floats(9, 2, 4)
    sim = hwsim.compile(model, hwsim.accelerator("int8", WIDE | {"inputs.headroom": 4, "outputs.headroom": 4}), [x[:5]])
    for ours, theirs in zip(sim(x).values(), session(model).run(None, {"x": x}), strict=True):
        assert relative_error(ours, torch.from_numpy(theirs)) < 1e-3


def test_dynamic_quantization_keeps_its_codes(tmp_path):
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    onnx.save(exported(layers, {"input.1": (x := torch.randn(6, 2, 4, 4))}), tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", path := tmp_path / "dynamic.onnx", weight_type=QuantType.QUInt8)
    sim = hwsim.compile(path, "int8")
    assert hwsim.check_runtime(sim, path, input_1=x).matches
    assert len(sim.program.layers) == 2
