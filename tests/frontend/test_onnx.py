import importlib
import json
import pkgutil
import sys
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from onnx.backend.test.case import node as node_tests
from onnx.helper import make_node
from torch import nn

import hwsim
from hwsim.errors import HwsimError, ModelError
from hwsim.frontend.importers.interpreter import identifiers
from hwsim.frontend.importers.onnx import read_onnx
from hwsim.frontend.importers.onnx.files import path_of
from hwsim.frontend.importers.onnx.nodes import OPERATORS
from hwsim.models.zoo import load_builtin
from tests.support import onnx_random
from tests.support.networks import Function, relative_error
from tests.support.onnx_models import FORMS, case, exported, graph_of, quantized, session

RANDOM = np.random.default_rng(0)
FAR = np.iinfo(np.int64).max


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype)


def refusal(source):
    with pytest.raises(HwsimError) as caught:
        hwsim.compile(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


IMAGE, ROWS, WHOLE = floats(2, 4, 7, 6), floats(2, 5, 8), RANDOM.integers(-9, 9, (3, 4))
BYTES, ZERO = codes(np.uint8, 2, 4, 7, 6), np.uint8(120)
UNARY = "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsNaN LeakyRelu LogSoftmax Mish Neg"
UNARY += " Reciprocal Relu Round Sigmoid Sign Sin Softmax Softplus Tanh Shape Size Flatten Transpose Dropout"
UNARY += " GlobalAveragePool GlobalMaxPool ArgMax ArgMin Trilu com.microsoft.Gelu com.microsoft.QuickGelu"
BINARY = "Add Sub Mul Div Max Min Mean Sum PRelu Equal Greater GreaterOrEqual Less LessOrEqual"
BINARY += " com.microsoft.BiasGelu com.microsoft.FastGelu"
FILTERS, COLUMNS, BY_CHANNEL = codes(np.int8, 2, 4, 3, 3), codes(np.int8, 6, 2), np.float32([0.013, 0.021])
BIAS = np.int32([900, -7000])
CASES = [
    *(case(op, IMAGE) for op in UNARY.split()),
    *(case(op, IMAGE, floats(6)) for op in BINARY.split()),
    *(case(op, abs(IMAGE)) for op in ("Log", "Sqrt")),
    *(case(op, IMAGE > 0, floats(6) > 0) for op in ("And", "Or", "Xor")),
    *(case(f"Reduce{op}", IMAGE, [1, -1], keepdims=0) for op in ("L2", "Max", "Mean", "Min", "Prod", "Sum")),
    *(case("Pad", IMAGE, [0, 0, 1, 2, 0, 0, 3, 0], mode=mode) for mode in ("constant", "edge", "reflect", "wrap")),
    *(case("DepthToSpace", IMAGE, blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    *(
        case("Resize", IMAGE, None, None, [2, 4, 12, 4], mode=mode, coordinate_transformation_mode=positions)
        for mode in ("nearest", "linear")
        for positions in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ),
    case("Resize", IMAGE, None, np.float32([1, 1, 2, 1.5]), nearest_mode="floor"),
    case("ReduceMean", IMAGE, axes=[2, 3], version=11),
    case("Softmax", IMAGE, axis=2, version=11),
    case("Gelu", IMAGE, approximate="tanh"),
    case("SpaceToDepth", IMAGE[:, :, :6], blocksize=2),
    case("Selu", IMAGE),
    case("LRN", IMAGE, size=3, alpha=0.5),
    case("ScatterND", IMAGE, [[0, 1]], floats(1, 7, 6)),
    case("ConvTranspose", IMAGE, floats(4, 2, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    case("Conv", IMAGE[None], floats(3, 2, 2, 3, 3), pads=[1, 0, 0, 0, 1, 1]),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 2.0], version=7),
    case("Div", WHOLE, -4),
    case("Mod", WHOLE, 4),
    case("Mod", WHOLE, 4, fmod=1),
    case("Pow", IMAGE, 3.0),
    case("Clip", IMAGE, 0.0, 0.5),
    case("Clip", IMAGE, None, 0.5),
    case("Cast", IMAGE * 9, to=TensorProto.INT32),
    case("Where", IMAGE > 0, 1.0, floats(6)),
    case("CumSum", WHOLE, 1),
    case("Pad", IMAGE, [1, -2], 3.0, [-1]),
    case("Reshape", IMAGE, [0, -1, 3]),
    case("Flatten", IMAGE, axis=-1),
    case("Unsqueeze", ROWS, [-1, 1]),
    case("Unsqueeze", ROWS, axes=[0], version=11),
    case("Squeeze", floats(1, 3, 1), [-1]),
    case("Expand", floats(3, 1), [2, 1, 4]),
    case("Tile", WHOLE, [2, 3]),
    case("Concat", ROWS, floats(2, 1, 8), axis=-2),
    case("Slice", IMAGE, [1, -5], [FAR, -1], [1, -1], [1, 2]),
    case("Slice", IMAGE, [-1, 4], [-FAR, 0], [2, 3], [-1, -3]),
    case("Split", ROWS, outputs=("y", "z"), axis=1, num_outputs=2),
    case("Split", ROWS, outputs=("y", "z"), axis=-1, split=[3, 5], version=11),
    case("Gather", ROWS, -1, axis=1),
    case("Gather", ROWS, [[0, -2], [1, 1]], axis=-1),
    case("GatherElements", WHOLE, [[-1, 0], [2, 1], [3, 3]], axis=1),
    case("GatherND", ROWS, [[1, -1], [0, 2]]),
    case("Conv", IMAGE, floats(6, 2, 3, 2), floats(6), group=2, pads=[1, 0, 2, 1], dilations=[2, 1]),
    case("Conv", IMAGE, floats(3, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    case("Conv", ROWS, floats(3, 5, 2), auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, floats(4, 3, 3, 3), strides=[2, 2], pads=[1, 0, 0, 1], output_padding=[1, 0]),
    case("MaxPool", IMAGE - 9, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("MaxPool", ROWS, kernel_shape=[3], strides=[2], ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[0, 0, 2, 1]),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[0, 0, 2, 1], count_include_pad=1),
    case("MatMul", ROWS, floats(8, 3)),
    case("Einsum", ROWS, floats(3, 8), equation="bik,jk->bji"),
    case("Gemm", floats(4, 3), floats(4, 5), floats(1, 5), transA=1, alpha=0.5, beta=2.0),
    case("Gemm", floats(4, 3), floats(5, 3), floats(5), transB=1),
    case("Attention", ROWS, floats(2, 5, 4), floats(2, 5, 4), q_num_heads=2, kv_num_heads=1, is_causal=1, version=23),
    case("BatchNormalization", IMAGE, floats(4), floats(4), floats(4), abs(floats(4)), epsilon=0.1),
    case("InstanceNormalization", IMAGE, floats(4), floats(4)),
    case("GroupNormalization", IMAGE, floats(4), floats(4), num_groups=2),
    case("LayerNormalization", IMAGE, floats(7, 6), floats(7, 6), axis=2),
    case("RMSNormalization", ROWS, floats(8), version=23),
    *(case("QuantizeLinear", IMAGE, 0.01, zero) for zero in (None, np.int8(-3), np.int16(9), np.uint16(40000))),
    case("DequantizeLinear", BYTES, 0.1, ZERO),
    case("QLinearConv", BYTES, 0.1, ZERO, FILTERS, BY_CHANNEL, np.int8([0, 0]), 0.9, ZERO, BIAS),
    case("QLinearMatMul", BYTES, 0.1, ZERO, codes(np.uint8, 6, 2), BY_CHANNEL, np.uint8([99, 130]), 0.47, ZERO),
    case("com.microsoft.QGemm", BYTES[0, 0], 0.1, ZERO, COLUMNS, 0.013, np.int8(0), BIAS, alpha=0.5),
    case("com.microsoft.QLinearAdd", BYTES, 0.1, ZERO, codes(np.uint8, 6), 0.0713, np.uint8(3), 0.1531, ZERO),
    case("com.microsoft.QLinearMul", BYTES, 0.1, ZERO, codes(np.uint8, 6), 0.0713, np.uint8(3), 1.531, ZERO),
    case("com.microsoft.QLinearSigmoid", BYTES, 0.05, ZERO, 1 / 256, np.uint8(0)),
    case("com.microsoft.QLinearLeakyRelu", BYTES, 0.05, ZERO, 0.0371, ZERO, alpha=0.2),
    case("com.microsoft.QLinearSoftmax", BYTES, 0.02, ZERO, 1 / 256, np.uint8(0), axis=-1, opset=13),
    case("com.microsoft.QLinearGlobalAveragePool", BYTES, 0.05, ZERO, 0.0171, ZERO, channels_last=1),
    case("com.microsoft.QLinearAveragePool", BYTES, 0.05, ZERO, 0.0371, ZERO, kernel_shape=[3, 3]),
]


@pytest.mark.parametrize(("model", "x"), CASES, ids=[model.graph.node[0].op_type for model, _ in CASES])
def test_operators_equal_onnx_runtime(model, x):
    ours = read_onnx(model)(torch.from_numpy(x))
    pairs = zip(ours.values() if isinstance(ours, dict) else [ours], session(model).run(None, {"x": x}), strict=True)
    for result, expected in pairs:
        assert result.shape == expected.shape
        tolerance = 2e-5 if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(result.double(), expected.astype(float), tolerance, tolerance)


@pytest.mark.parametrize("kind", onnx_random.KINDS)
def test_random_attributes_are_right_or_refused(kind):
    found = onnx_random.verdicts(kind, 40)
    assert [seed for seed, word in found.items() if word == "wrong"] == []
    assert list(found.values()).count("right") >= 15


def test_onnxs_own_node_tests_are_right_or_refused():
    """Importing an operator's module makes its cases. Attention's are many, and slow to make."""
    wanted, found = {op.lower() for op in OPERATORS} - {"attention"}, {}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_tests.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    for example in node_tests._NodeTestCases:
        inputs, expected = example.data_sets[0]
        is_of_tensors = all(isinstance(x, np.ndarray | np.generic | TensorProto) for x in inputs)
        if inputs and is_of_tensors and [node.op_type in OPERATORS for node in example.model.graph.node] == [True]:
            inputs, expected = (
                [onnx.numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in arrays]
                for arrays in (inputs, expected)
            )
            is_half = inputs[0].dtype.name.endswith("float16")
            found[example.name] = onnx_random.verdict(example.model, inputs, expected, 2e-2 if is_half else 1e-3)
    assert [name for name, word in found.items() if word == "wrong"] == []
    assert list(found.values()).count("right") > 400


def counting(length):
    return np.arange(length, dtype=np.float32).reshape(1, 1, length)


HUNDREDS = np.full((1, 1, 3, 3), 100, np.uint8)
OVERHANGING = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}


@pytest.mark.filterwarnings("ignore:no operation")
@pytest.mark.parametrize(
    ("example", "expected"),
    [
        (case("com.microsoft.QLinearAveragePool", HUNDREDS, *[0.1, np.uint8(0)] * 2, **OVERHANGING), [100, 50, 50, 25]),
        (case("Resize", counting(20), None, None, [1, 1, 6], nearest_mode="round_prefer_ceil"), [1, 5, 8, 11, 15, 18]),
        (case("Resize", counting(10), None, np.float32([1, 1, 0.7])), [0, 2, 3, 4, 6, 7, 9]),
        (case("Pad", counting(5), [0, 0, -1, 0, 0, 2], mode="wrap"), [1, 2, 3, 4, 1, 2]),
        (case("Cast", np.float32([[-9, -8.5, 7, 8]]), to=TensorProto.INT4), [0, -8, 7, 0]),
        (case("Cast", np.int32([[-9, -8, 7, 8]]), to=TensorProto.INT4), [7, -8, 7, -8]),
        (case("Cast", np.float32([[70000, 2049, 1e-8]]), to=TensorProto.FLOAT16), [np.inf, 2048, 0]),
        (case("CastLike", np.float32([[257, 259]]), np.zeros(1, ml_dtypes.bfloat16)), [256, 260]),
    ],
)
def test_edge_cases_in_a_program(example, expected):
    model, x = example
    assert hwsim.compile(model, "onnxruntime")(x).ravel().tolist() == expected


def test_a_cast_to_half_precision_keeps_codes():
    model, stored = linear()
    *quantizers, product = model.graph.node
    casts = [make_node("Cast", [name], [f"{name}16"], to=TensorProto.FLOAT16) for name in "ab"]
    product.input[:] = "a16", "b16"
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            [*quantizers, *casts, product], "test", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    assert np.array_equal(hwsim.compile(model).trace(floats(2, 6))["fc"].weights.values, stored)


@pytest.mark.parametrize(("stated", "given"), [(IMAGE, BYTES), (BYTES, IMAGE)])
def test_floats_and_integers_do_not_stand_in_for_each_other(stated, given):
    with pytest.raises(HwsimError, match=f"the ONNX input 'x' takes .*, not {given.dtype}"):
        read_onnx(case("Abs", stated)[0])(torch.from_numpy(given))


@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_resnet_gives_onnx_runtimes_codes(digits, form):
    in_float = exported(load_builtin("digits-resnet"), {"x": digits.images[:2]})
    model = quantized(in_float, [{"x": digits.calibration.numpy()}], form, per_channel=True)
    sim = hwsim.compile(model, "onnxruntime")
    assert np.array_equal(sim(digits.images), session(model).run(None, {"x": digits.images.numpy()})[0])
    assert [layer.name for layer in sim.program.layers][:2] == ["conv1", "layer1.0.conv1"]
    assert not sim.report().float_ops


def test_concatenated_and_moved_codes():
    def network(m, x):
        both = torch.cat([m.left(x).relu(), m.right(x)], 1)
        return m.head(nn.functional.max_pool2d(both, 2).permute(0, 2, 3, 1).flatten(1))

    x = torch.randn(16, 2, 5, 5)
    module = Function(network, left=nn.Conv2d(2, 3, 2), right=nn.Conv2d(2, 2, 2), head=nn.Linear(20, 4))
    model = quantized(exported(module, {"x": x}), [{"x": x.numpy()}], "QOperator")
    assert "QLinearConcat" in {node.op_type for node in model.graph.node}
    assert np.array_equal(hwsim.compile(model, "onnxruntime")(x), session(model).run(None, {"x": x.numpy()})[0])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 8), nn.Embedding(40, 8)
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)

    def forward(self, ids, mask):
        samples, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length).expand(samples, -1))
        q, k, v = self.qkv(x).view(samples, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, (1.0 - mask[:, None, None]) * -1e9)
        return self.norm(x + y.transpose(1, 2).reshape(samples, length, -1))


def test_a_float_transformer_keeps_its_batch_and_sequence_free():
    module, ids, mask = Encoder(), torch.randint(20, (8, 9)), (torch.arange(9) < torch.arange(2, 10)[:, None]).long()
    model = exported(module, {"input.ids": ids, "mask": mask}, free_axes=(0, 1))
    with pytest.raises(ModelError, match="needs calibration data"):
        hwsim.compile(model)
    sim = hwsim.compile(model, "int8", [{"input_ids": ids, "mask": mask}])
    assert [layer.name for layer in sim.program.layers] == ["qkv", "scores", "context"]
    for part in (np.s_[:3, :5], np.s_[:1]):
        assert relative_error(sim(input_ids=ids[part], mask=mask[part]), module(ids[part], mask[part])) < 0.03


def linear(activations=np.uint8, zero=3, weights=np.int8, scales=0.02, batch="n"):
    """A QDQ layer called fc, and its weights' codes."""
    stored = codes(weights, 6, 4)
    constants = {"s": np.float32(0.03), "z": np.array(zero, activations), "w": stored, "ws": np.float32(scales)}
    nodes = [
        make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        make_node("DequantizeLinear", ["q", "s", "z"], ["a"]),
        make_node("DequantizeLinear", ["w", "ws"], ["b"], axis=1),
        make_node("MatMul", ["a", "b"], ["y"], "/fc/MatMul"),
    ]
    return graph_of(nodes, {"x": (TensorProto.FLOAT, [batch, 6])}, constants), stored.astype(np.int64)


@pytest.mark.parametrize(("activations", "weights"), [("int4", "int4"), ("uint16", "int16")])
def test_narrow_and_wide_codes_are_kept(activations, weights):
    model, stored = linear(np.dtype(activations), weights=np.dtype(weights), scales=[0.1, 0.2, 0.3, 0.4])
    chip = hwsim.accelerator("int8", {"inputs.format": activations, "weights.format": weights, "accumulator.bits": 48})
    x, limits = floats(5, 6), ml_dtypes.iinfo(activations)
    layer = hwsim.compile(model, chip).trace(x)["fc"]
    steps = np.clip(np.rint(x / np.float32(0.03)) + 3, limits.min, limits.max) - 3
    assert np.array_equal(layer.weights.values, stored)
    assert np.array_equal(layer.accumulators, steps @ stored)


@pytest.mark.parametrize(
    ("options", "overrides", "key"),
    [
        ({"activations": np.int16}, {}, "inputs.format"),
        ({"weights": np.int16}, {}, "weights.format"),
        ({}, {"zero_points": "unsupported", "inputs.symmetric": True, "outputs.symmetric": True}, "zero_points"),
        ({"scales": [0.1, 0.2, 0.3, 0.4]}, {"weights.granularity": "tensor"}, "weights.granularity"),
    ],
)
def test_what_the_accelerator_lacks_is_named(options, overrides, key):
    with pytest.raises(ModelError, match=f"layer fc .* {key} is"):
        hwsim.compile(linear(**options)[0], hwsim.accelerator("int8", overrides))


def test_a_fixed_batch_runs_from_the_command_line(tmp_path, hwsim_cli):
    onnx.save(linear(batch=1)[0], tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.save(tmp_path / "x.npy", floats(11, 6))
    run = hwsim_cli(f"run {tmp_path}/m.onnx --data {tmp_path}/x.npy --json")
    result = json.loads(run.out)
    assert (run.status, result["samples"], result["agreement"], result["layers"][0]["name"]) == (0, 11, 1, "fc")
    assert "calibration" not in run.err


def test_codes_read_with_another_scale():
    nodes = [make_node("QuantizeLinear", ["x", "s"], ["q"]), make_node("DequantizeLinear", ["q", "t", "z"], ["y"])]
    model = graph_of(nodes, {"x": ROWS}, {"s": np.float32(0.01), "t": np.float32(0.3), "z": ZERO})
    with pytest.warns(hwsim.errors.HwsimWarning, match="no operation"):
        assert np.array_equal(hwsim.compile(model)(ROWS), session(model).run(None, {"x": ROWS})[0])


def test_every_truncation_is_refused(tmp_path):
    whole, file = linear()[0].SerializeToString(), tmp_path / "m.onnx"
    for data in [*(whole[:length] for length in range(len(whole))), b"PK\x03\x04 a zip file", b"version https://"]:
        file.write_bytes(data)
        assert "m.onnx is not an ONNX model" in refusal(file)
    assert "there is no file" in refusal(tmp_path / "gone.onnx")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (case("NonZero", ROWS), "node 'the/node' (NonZero): its result's shape depends on the data"),
        (case("my.Relu", ROWS), "(my.Relu): this operator"),
        (case("Relu", ROWS, slope=2), "the attribute slope is not supported"),
        (case("Resize", IMAGE, None, None, [2, 4, 9, 9], mode="cubic"), "mode='cubic' is not supported"),
        (case("MaxPool", ROWS, outputs=("y", "z"), kernel_shape=[2]), "only its first output"),
        (case("DynamicQuantizeLinear", ROWS), "quantize_static"),
        (case("Relu", ROWS, version=5), "opset 5"),
        (case("MatMul", ROWS, floats(3, 3)), "(MatMul) fails"),
        (case("QuantizeLinear", ROWS, 0.0), "not a positive, finite number"),
        (case("QuantizeLinear", ROWS, abs(floats(5))), "a scale for each channel"),
        (case("QuantizeLinear", ROWS, 1.0, np.zeros((), ml_dtypes.float8_e4m3fn)), "FLOAT8E4M3FN is not supported"),
        (case("Expand", ROWS, [1 << 40, 1, 1, 1]), "too large"),
        (case("Relu", (TensorProto.FLOAT, [1, 1 << 20, 1 << 20])), "too large"),
        (case("Relu", (TensorProto.FLOAT, ["n", 3, "h", "w"])), "needs sample inputs"),
    ],
)
def test_refusals(model, message):
    assert message in refusal(model[0])


def test_constants_that_claim_huge_sizes():
    nodes = [make_node("ConstantOfShape", ["shape"], ["c"]), make_node("Add", ["x", "c"], ["y"])]
    assert "too large" in refusal(graph_of(nodes, {"x": ROWS}, {"shape": [1 << 20, 1 << 20]}))
    model = linear()[0]
    model.graph.initializer[2].dims[0] = 1 << 40
    assert "'w': it claims the shape" in refusal(model)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.data"}, "is missing"),
        ({"location": "../outside.data"}, "outside the model's folder"),
        ({"location": "link.data"}, "outside the model's folder"),
        ({"location": "short.data", "length": str(1 << 50)}, "is truncated"),
        ({"location": "short.data"}, "cannot read the ONNX tensor 'w'"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    folder, model = tmp_path / "model", linear()[0]
    folder.mkdir()
    (tmp_path / "outside.data").write_bytes(bytes(24))
    (folder / "short.data").write_bytes(bytes(5))
    (folder / "link.data").symlink_to(tmp_path / "outside.data")
    weights = model.graph.initializer[2]
    weights.ClearField("raw_data")
    weights.data_location = TensorProto.EXTERNAL
    weights.external_data.extend(onnx.StringStringEntryProto(key=key, value=value) for key, value in entries.items())
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    assert message in refusal(folder / "m.onnx")
    assert "pass the model's path" in refusal(model)


def test_missing_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hwsim.frontend.importers.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in refusal("m.onnx")


def test_names():
    names = {
        "/layer1/layer1.0/conv1/Conv_quant": "layer1.0.conv1",
        "/encoder/layer.0/attention/MatMul_1": "encoder.layer.0.attention",
        "model/dense:0": "model.dense_0",
        "Conv_3": "Conv_3",
    }
    assert {name: path_of(make_node("Conv", [], [], name)) for name in names} == names
    node = make_node("Conv", [], [], "node_conv2d")
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'stem', 'stem.0', 'conv2d']")
    assert path_of(node) == "stem.0"
    assert identifiers(["input.1", "input:1", "0", "in"]) == ["input_1", "input_1_", "input_0", "in_"]
