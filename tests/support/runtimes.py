"""Single quantized operations, run by torch's and ONNX Runtime's kernels and by the presets that follow them."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

import hwsim
from hwsim.frontend.quantizers import dequantize_per_channel, dequantize_per_tensor, on_grid

PRESETS = ("qnnpack", "fbgemm", "x86", "onnxruntime")
OPERATIONS = ("conv", "conv_per_channel", "linear", "linear_per_channel", "quantize", "add", "cat", "pool", "windows")
WINDOW = ((3, 2), (2, 2))
f32 = np.float32


@dataclass
class Case:
    operation: str
    inputs: list
    """Codes; floats for `quantize`."""
    grids: list
    """(scale, zero point) of each input, and then of the output."""
    constants: dict = field(default_factory=dict)

    @property
    def is_per_channel(self):
        return self.operation.endswith("per_channel")


def draw(operation, rng, size=1.0):
    """Scales are in simple ratios, and biases next to a tie, so that the last bit of each float32 step counts."""
    base = f32(rng.uniform(0.01, 0.1))
    scales = [f32(base * k) for k in (rng.integers(1, 9), rng.integers(1, 9), rng.choice([4, 6, 10, 12]))]
    a, b, out = [(float(scale), int(rng.choice([0, *rng.integers(0, 256, 3)]))) for scale in scales]

    def codes(*shape, high=256):
        return rng.integers(0, high, (max(int(shape[0] * size), 1), *shape[1:])).astype(np.uint8)

    if operation == "quantize":
        ties = ((codes(1024, 64) - (out[1] - 0.5)) * out[0]).astype(f32)
        return Case(operation, [(ties.view(np.int32) + rng.integers(-2, 3, ties.shape, np.int32)).view(f32)], [out])
    if operation in ("add", "cat"):
        return Case(operation, [codes(64, 64, 4, 4), codes(64, 64, 4, 4)], [a, b, out])
    if operation == "windows":
        return Case(operation, [codes(128, 128, 7, 4)], [a, out])
    if operation == "pool":
        return Case(operation, [codes(512, 128, *rng.choice([2, 3, 6, 7, 10], 2))], [a, out])
    # Without VNNI, the x86 kernels clip pairs of products unless activations have 7 bits.
    x = codes(16, 4, 10, 10, high=128) if operation.startswith("conv") else codes(1024, 36, high=128)
    weights = rng.integers(-3, 4, (64, 4, 3, 3) if x.ndim == 4 else (64, 36)).astype(np.int8)
    weights[::8] = rng.integers(-128, 128, weights[::8].shape)
    multiples = rng.integers(1, 4, 64) if operation.endswith("per_channel") else np.ones(64)
    weight_scales = (f32(rng.uniform(0.001, 0.01)) * multiples).astype(f32)
    unit = a[0] * weight_scales.astype(np.float64)
    bias = (unit * (rng.integers(-300, 300, 64) + rng.choice([0, 0.5, 0.5], 64))).astype(f32)
    grids = [(a[0], a[1] // 2), (float(f32(unit.min() * rng.choice([10, 12, 14, 30]))), out[1])]
    constants = {"weights": weights, "scales": weight_scales, "bias": bias}
    return Case(operation, [x], grids, constants | {"bias_codes": np.rint(bias / unit).astype(np.int32)})


class Model(torch.nn.Module):
    """As an importer writes it."""

    def __init__(self, case, has_bias_codes=False):
        super().__init__()
        self.case, self.has_bias_codes = case, has_bias_codes
        for name, value in case.constants.items():
            self.register_buffer(name, torch.from_numpy(value))

    def forward(self, *inputs):
        case = self.case
        if case.operation == "quantize":
            return on_grid(inputs[0], *case.grids[-1], 0, 255)
        x = [on_grid(one, *grid, 0, 255) for one, grid in zip(inputs, case.grids, strict=False)]
        if case.constants:
            y = (functional.conv2d if x[0].ndim == 4 else functional.linear)(x[0], *self.operands())
        elif case.operation == "pool":
            y = functional.adaptive_avg_pool2d(x[0], 1)
        elif case.operation == "windows":
            y = functional.avg_pool2d(x[0], *WINDOW)
        else:
            y = x[0] + x[1] if case.operation == "add" else torch.cat(x, 1)
        return on_grid(y, *case.grids[-1], 0, 255)

    def operands(self):
        zeros, bias = torch.zeros(len(self.scales), dtype=torch.int64), self.bias
        if self.has_bias_codes:
            bias = dequantize_per_channel(self.bias_codes, self.scales * self.case.grids[0][0], zeros, 0)
        if self.case.is_per_channel:
            return dequantize_per_channel(self.weights, self.scales, zeros, 0), bias
        return dequantize_per_tensor(self.weights, float(self.case.constants["scales"][0]), 0), bias


def float_inputs(case):
    if case.operation == "quantize":
        return (torch.from_numpy(case.inputs[0]),)
    pairs = zip(case.inputs, case.grids, strict=False)
    return tuple((torch.from_numpy(x).float() - zero) * scale for x, (scale, zero) in pairs)


def compiled(case, chip, has_bias_codes=False):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no operation of this model runs on the array")
        # With fixed shapes, it exports several times faster.
        exported = torch.export.export(Model(case, has_bias_codes), float_inputs(case))
        return hwsim.compile(exported, chip, example=float_inputs(case))


def as_codes(case, floats):
    scale, zero = case.grids[-1]
    return np.rint(floats.double().numpy() / scale).astype(np.int64) + zero


def for_preset(preset, case):
    """torch's pools keep their input's grid."""
    if case.operation in ("pool", "windows") and preset != "onnxruntime":
        case.grids[-1] = case.grids[0]
    return case


def in_hwsim(preset, case):
    return as_codes(case, compiled(case, preset, preset == "onnxruntime")(*float_inputs(case)))


@contextmanager
def engine(name):
    before, torch.backends.quantized.engine = torch.backends.quantized.engine, name
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The quantized dtypes are deprecated.
            yield
    finally:
        torch.backends.quantized.engine = before


def in_torch(name, case):
    with engine(name):
        return _in_torch(case).int_repr().numpy()


def _in_torch(case):
    ops, out = torch.ops.quantized, case.grids[-1]
    if case.operation == "quantize":
        return torch.quantize_per_tensor(torch.from_numpy(case.inputs[0]), *out, torch.quint8)
    pairs = zip(case.inputs, case.grids, strict=False)
    x = [torch._make_per_tensor_quantized_tensor(torch.from_numpy(codes), *grid) for codes, grid in pairs]
    # As convolutions leave them.
    x = [one.contiguous(memory_format=torch.channels_last) if one.ndim == 4 else one for one in x]
    if case.operation == "pool":
        return functional.adaptive_avg_pool2d(x[0], 1)
    if case.operation == "windows":
        return functional.avg_pool2d(x[0], *WINDOW)
    if not case.constants:
        return ops.add(*x, *out) if case.operation == "add" else ops.cat(x, 1, *out)
    codes, scales, bias = (torch.from_numpy(case.constants[name]) for name in ("weights", "scales", "bias"))
    if case.is_per_channel:
        weights = torch._make_per_channel_quantized_tensor(codes, scales.double(), torch.zeros(len(scales)).long(), 0)
    else:
        weights = torch._make_per_tensor_quantized_tensor(codes, scales[0].item(), 0)
    if codes.ndim == 2:
        return ops.linear(x[0], ops.linear_prepack(weights, bias), *out)
    return ops.conv2d(x[0], ops.conv2d_prepack(weights, bias, [1, 1], [0, 0], [1, 1], 1), *out)


def in_onnxruntime(case):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    *operands, out = [[np.array(scale, f32), np.array(zero, np.uint8)] for scale, zero in case.grids]
    x, attributes = [[codes, *grid] for codes, grid in zip(case.inputs, operands, strict=False)], {}
    if case.constants:
        weights, scales, bias = (case.constants[name] for name in ("weights", "scales", "bias_codes"))
        scales = scales if case.is_per_channel else np.array(scales[0])
        w = [weights, scales, np.zeros(scales.shape, np.int8)]
        op, arguments = "QLinearConv", [*x[0], *w, *out, bias]
        if weights.ndim == 2:
            op, arguments, attributes = "QGemm", [*x[0], *w, bias, *out], {"transB": 1}
            if not bias.any():
                op, arguments, attributes = "QLinearMatMul", [*x[0], weights.T, *w[1:], *out], {}
    elif case.operation == "quantize":
        op, arguments = "QuantizeLinear", [case.inputs[0], *out]
    elif case.operation == "pool":
        op, arguments = "QLinearGlobalAveragePool", [*x[0], *out]
    elif case.operation == "windows":
        op, arguments, attributes = (
            "QLinearAveragePool",
            [*x[0], *out],
            {"kernel_shape": WINDOW[0], "strides": WINDOW[1]},
        )
    elif case.operation == "add":
        op, arguments = "QLinearAdd", [*x[0], *x[1], *out]
    else:
        op, arguments, attributes = "QLinearConcat", [*out, *x[0], *x[1]], {"axis": 1}
    names = [f"x{i}" for i in range(len(arguments))]
    fed = {name: value for name, value in zip(names, arguments, strict=True) if any(value is x for x in case.inputs)}
    domain = "" if op in ("QLinearConv", "QLinearMatMul", "QuantizeLinear") else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in fed.items()],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, None)],
        [numpy_helper.from_array(v, k) for k, v in zip(names, arguments, strict=True) if k not in fed],
    )
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()
    return onnxruntime.InferenceSession(model, options).run(None, fed)[0]


def in_runtime(name, case):
    return in_onnxruntime(case) if name == "onnxruntime" else in_torch(name, case)
