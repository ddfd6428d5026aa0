"""What ONNX Runtime's quantizers write for each operator that they know, against ONNX Runtime."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.shape_inference import infer_shapes

import hwsim
from tests.support.onnx_models import FORMS, graph_of, quantized

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 4, 6, 6)).astype(np.float32)


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32) / 2


def chain(*links):
    """A convolution, then each (operator, further inputs, attributes) on the result so far. A string names a tensor."""
    nodes, constants = [], {}
    links = [("Conv", [floats(4, 4, 3, 3), floats(4)], {"pads": [1] * 4}), *links]
    for number, (op, others, attributes) in enumerate(links):
        names = [x if isinstance(x, str) else f"c{number}_{i}" for i, x in enumerate(others)]
        constants |= {name: x for name, x in zip(names, others, strict=True) if not isinstance(x, str)}
        names.insert(op == "Where", f"t{number - 1}" if number else "x")
        outputs = [f"t{number}", f"t{number}_more"][: 1 + (op in ("Split", "TopK"))]
        nodes.append(make_node(op, names, outputs, f"{op}{number}", **attributes))
    return infer_shapes(graph_of(nodes, {"x": X}, constants, [nodes[-1].output[0]]))


def link(op, *others, **attributes):
    return op, others, attributes


CHAINS = {
    "images": [
        link("Relu"),
        link("Pad", [0, 0, 1, 0, 0, 0, 0, 1], np.float32(0.5)),
        link("Pad", [0, 0, 0, 1, 0, 0, 1, 0], mode="reflect"),
        link("MaxPool", kernel_shape=[2, 2], strides=[2, 2]),
        link("Resize", "", np.float32([1, 1, 2, 2])),
        link("Resize", "", np.float32([1, 1, 0.75, 0.75])),
        link("Concat", "t0", axis=1),
        link("Conv", floats(3, 8, 3, 3)),
        link("Clip", np.float32(0), np.float32(6)),
        link("GlobalAveragePool"),
        link("Flatten"),
        link("Gemm", floats(5, 3), floats(5), transB=1),
    ],
    "elements": [
        link("LeakyRelu", alpha=0.1),
        link("Add", "t0"),
        link("Mul", floats(4, 1, 1)),
        link("Where", floats(2, 4, 6, 6) > 0, "t0"),
        link("Sigmoid"),
        link("Add", floats(6)),
    ],
    "moves": [
        link("Split", axis=1, num_outputs=2),
        link("Transpose", perm=[0, 2, 3, 1]),
        link("Reshape", [2, 6, 12]),
        link("Unsqueeze", [1]),
        link("Squeeze", [1]),
        link("Gather", [4, 0, 1], axis=1),
        link("MatMul", floats(12, 8)),
        link("Slice", [1], [7], [2]),
        link("GatherElements", RANDOM.integers(0, 6, (2, 3, 5)), axis=2),
        link("TopK", [3]),
        link("ArgMax", axis=1),
    ],
    "norms": [
        link("BatchNormalization", floats(4), floats(4), floats(4), abs(floats(4))),
        link("InstanceNormalization", floats(4), floats(4)),
        link("LayerNormalization", floats(6), floats(6)),
        link("CumSum", np.int64(2)),
        link("AveragePool", kernel_shape=[3, 3]),
    ],
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CHAINS)
def test_each_operator_gives_onnx_runtimes_codes(name, form):
    model = quantized(chain(*CHAINS[name]), [{"x": X}], form, extra_options={"ForceQuantizeNoInputCheck": True})
    check = hwsim.check_runtime(hwsim.compile(model, "onnxruntime"), model, X)
    assert check.matches, str(check)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (link("Resize", "", np.float32([1, 1, 2, 2]), mode="linear"), "decides the values at a tie"),
        (link("Softmax"), "computes it in another way"),
    ],
)
def test_what_may_differ_by_a_code_is_explained(last, reason):
    model = quantized(chain(link("ConvTranspose", floats(4, 2, 2, 2), strides=[2, 2]), last), [{"x": X}], "QDQ")
    check = hwsim.check_runtime(hwsim.compile(model, "onnxruntime"), model, X)
    assert (check.first.name.partition(".")[0], check.first.largest) == (f"{last[0]}2", 1)
    assert reason in check.reason
