"""Random single operators of TFLite's, each as a part of a .tflite file and as a step of a program."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from ai_edge_litert import interpreter

import hwsim
from hwsim.datapaths.gather import Window
from hwsim.engine.backend import backend_named
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.tflite import settings
from hwsim.formats import IntegerFormat, QTensor
from hwsim.frontend.integers.tflite_patterns import FUNCTIONS
from hwsim.graph import elementwise, nonlinear, pooling, tflite
from hwsim.graph.layer import Layer, run_layer
from hwsim.graph.step import Step
from tests.support.tflite_files import Writer

TYPES = ("int8", "uint8", "int16")
# The bounds of each fused activation, by its number in the schema.
BOUNDS = ((None, None), (0, None), (-1, 1), (0, 6))


class Draw(Writer):
    """A file that grows by one random operator for each call. Each method returns its operator as a function of a Step.

    A third of the scales are simple multiples of one number, so that the roundings meet ties.
    """

    def __init__(self, seed, size):
        super().__init__(seed)
        self.size, self.inputs, self.kind = size, [], "int8"
        self.base = self.random.choice([1, self.random.uniform(1, 2)]) if self.random.integers(3) == 0 else None

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def scale(self, near):
        if self.base is None:
            return float(np.float32(near * 2 ** self.random.uniform(-1.5, 1.5)))
        return float(np.float32(self.base) * np.float32(2.0 ** np.floor(np.log2(near)) * self.pick(0.5, 1, 1.5, 2, 3)))

    def grid(self, reach=6.0, kind=None):
        fmt = IntegerFormat.from_name(kind or self.kind)
        zero = 0 if fmt.bits > 8 else self.pick(fmt.low, *self.random.integers(fmt.low, fmt.high + 1, 3))
        return QuantParams.whole(fmt, self.scale(reach / 2 ** (min(fmt.bits, 24) - 1)), zero)

    def image(self, least=1):
        height, width = (int(n) for n in self.random.integers(least, 13, 2))
        return 1, height, width, max(self.size // (height * width), 1)

    def operand(self, grid, shape, is_constant=False, low=None):
        """The tensor's number and its codes."""
        codes = self.random.integers(grid.low if low is None else low, grid.high, shape, grid.format.name, True)
        if is_constant:
            number = self.constant(codes, grid.format.name, grid.scale, grid.zero_point)
        else:
            number = self.input(shape, grid.format.name, grid.scale, grid.zero_point)
            self.inputs.append(codes)
        return number, grid.tensor(codes.astype(grid.dtype))

    def result(self, op, inputs, grid, options=None, *, fuses=False, **fields):
        """Add the operator. Return its result's quantization, with any fused activation."""
        number = self.tensor(grid.format.name, grid.scale, grid.zero_point)
        if fuses:
            fields["fusedActivationFunction"] = activation = self.pick(0, 0, 1, 2, 3)
            grid = clamped(grid, BOUNDS[activation])
        self.add(op, inputs, number, options, **fields)
        return grid

    def pair(self, are_slopes=False):
        shape, kind = self.image(), "int8" if are_slopes and self.kind == "int16" else None
        other = self.pick(shape, shape, shape[-1:], (*shape[:-1], 1))
        is_constant = are_slopes or self.pick(True, False)
        return zip(
            self.operand(self.grid(), shape), self.operand(self.grid(kind=kind), other, is_constant), strict=True
        )

    def sum_of_two(self, sign):
        (numbers, tensors), op = self.pair(), "Add" if sign > 0 else "Sub"
        grid = self.result(op.upper(), numbers, self.grid(9), op, fuses=True, potScaleInt16=False)
        return lambda step: elementwise.weighted_sum(step, tensors, [1.0, sign], 0.0, grid)

    def multiply(self):
        numbers, tensors = self.pair()
        grid = self.result("MUL", numbers, self.grid(24), "Mul", fuses=True)
        return lambda step: nonlinear.multiply(step, *tensors, grid)

    def binary(self, name):
        numbers, tensors = self.pair(name == "prelu")
        grid = self.result(name.upper(), numbers, self.grid(12 if name == "prelu" else 60))
        return lambda step: tflite.binary(step, *tensors, name, grid)

    def average_pool(self):
        size, stride = ([int(n) for n in self.random.integers(1, most, 2)] for most in (6, 3))
        (number, x), is_same = self.operand(grid := self.grid(), self.image(5)), self.pick(True, False)
        fields = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), size + stride, strict=True))
        grid = self.result("AVERAGE_POOL_2D", [number], grid, "Pool2D", fuses=True, padding=1 - is_same, **fields)
        window = same_window(x.shape[1:3], size, stride) if is_same else Window.of(size, stride, 0, 1)
        return on_images(lambda step, x: pooling.average_pool(step, x, window, False, False, None, grid), x)

    def reduction(self, op):
        axes, keeps = self.pick([1, 2], [1], [2], [0, 2]), self.pick(True, False)
        *shape, channels = self.image()
        count = int(np.prod([shape[axis] for axis in axes]))
        number, x = self.operand(self.grid(), (*shape, channels * count))
        grid = self.grid(6 * count if op == "SUM" else 4)
        self.result(op, [number, self.constant(axes)], grid, "Reducer", keepDims=keeps)
        return lambda step: pooling.reduce_sum(step, x, axes, keeps, op == "MEAN", grid)

    def softmax(self, widens=False):
        length, beta = self.pick(2, 3, 10, 12, 100, 500), self.pick(1.0, 1.0, float(np.float32(0.7)), 2.0)
        number, x = self.operand(source := self.grid(self.pick(1, 6, 30)), (1, max(self.size // length, 1), length))
        wide = QuantParams.whole(IntegerFormat(16), 2.0**-16, -32768)
        grid = wide if widens else settings.fixed_target("softmax", source)
        self.result("SOFTMAX", [number], grid, "Softmax", beta=beta)
        scores = QuantParams.whole(source.format, source.scale * beta, source.zero_point).tensor(x.stored)
        return lambda step: tflite.softmax(step, scores, -1, grid)

    def function(self, op, name):
        source, slope = self.grid(), self.pick(0.01, 0.1, 0.2, 0.5, 1.5, -0.25)
        number, x = self.operand(source, self.image(), low=source.zero_point if name == "rsqrt" else None)
        grid = settings.fixed_target(name, source) if name in ("sigmoid", "tanh") else self.grid()
        self.result(op, [number], grid, **{"options": "LeakyRelu", "alpha": slope} if op == "LEAKY_RELU" else {})
        return lambda step: tflite.function(step, x, name, slope, grid)

    def table(self, op, name):
        number, x = self.operand(source := self.grid(3), self.image())
        options = {"options": "Gelu", "approximate": True} if name == "gelu_tanh" else {}
        grid = self.result(op, [number], self.grid(), **options)
        exact = FUNCTIONS[name](torch.from_numpy(settings.table_inputs(source))).numpy()
        return lambda step: tflite.table(step, x, exact, grid)

    def relu(self):
        (number, x), which = self.operand(self.grid(), self.image()), self.pick(1, 3, 1 if self.kind == "int16" else 2)
        grid = clamped(self.result(("RELU", "RELU_N1_TO_1", "RELU6")[which - 1], [number], self.grid()), BOUNDS[which])
        return lambda step: elementwise.weighted_sum(step, [x], [1.0], 0.0, grid)

    def requantize(self):
        number, x = self.operand(self.grid(), self.image())
        kind = self.pick("int8", "int16", "int32" if self.kind == "int16" else "uint8")
        grid = self.result("QUANTIZE", [number], self.grid(kind=kind))
        return lambda step: elementwise.weighted_sum(step, [x], [1.0], 0.0, grid)

    def quantize(self):
        grid, shape = self.grid(), self.image()
        ties = np.float32((self.random.integers(grid.low, grid.high, shape) - grid.zero_point + 0.5) * grid.scale)
        self.inputs.append(x := (ties.view(np.int32) + self.random.integers(-1, 2, shape, np.int32)).view(np.float32))
        self.result("QUANTIZE", [self.input(shape, "float32")], grid)
        return lambda step: elementwise.quantize(step, x, grid)

    def concatenate(self):
        shape = self.image()
        numbers, parts = zip(*(self.operand(self.grid(), shape) for _ in range(2)), strict=True)
        grid = self.result("CONCATENATION", numbers, self.grid(), "Concatenation", axis=1)
        return lambda step: elementwise.concatenate(step, [tflite.rescale(step, x, grid) for x in parts], 1)

    def resize(self):
        (_, *size, channels), (aligns, is_half) = self.image(), self.pick((False, False), (True, False), (False, True))
        number, x = self.operand(grid := self.grid(), (*self.image()[:3], channels))
        fields = {"alignCorners": aligns, "halfPixelCenters": is_half}
        self.result("RESIZE_BILINEAR", [number, self.constant(size)], grid, "ResizeBilinear", **fields)
        return on_images(lambda step, x: tflite.resize(step, x, size, aligns, is_half), x)

    def _layer(self, shape, filters, bias_kind, axis=0):
        """The input's, the weights' and the bias's numbers, the result's quantization, and a function to run them."""
        (number, x), count = self.operand(source := self.grid(), shape), filters[axis]
        is_uint8 = self.kind == "uint8"
        scales = np.array([self.scale(0.002) for _ in range(1 if is_uint8 else self.pick(1, count))])
        zero, kind = (int(self.random.integers(100, 156)), "uint8") if is_uint8 else (0, "int8")
        codes = self.random.integers(-127, 128, filters) + 128 * is_uint8
        bias = self.random.integers(-100, 100, count) << source.format.bits - 1
        numbers = [number, self.constant(codes, kind, scales, zero, axis=axis)]
        numbers.append(self.constant(bias, bias_kind, scales * source.scale))

        def run(step, kind, order, grid, window=None, groups=1):
            types = f"/{source.format.name}{'/int32' * (source.format.bits == 16 and bias_kind == 'int32')}"
            step.spec = step.spec.for_layer("layer", kind + types)
            fmt, along = step.spec.inputs.number_format, (-1, 1, 1) if window else (-1,)
            a = QTensor.from_storage(x.stored - 128 * is_uint8, fmt, x.scale, x.zero_point - 128 * is_uint8)
            own = scales.reshape(*along, 1) if window else scales
            weights = (codes - 128 * is_uint8).transpose(order).astype(np.int8)
            b = QTensor.from_storage(weights, IntegerFormat(8), own, zero - 128 * is_uint8)
            layer = Layer(kind, None, grid, bias.reshape(along), (a.zero_point.item(), 0), window, groups)
            return on_images(partial(run_layer, b=b, layer=layer), a)(step) if window else run_layer(step, a, b, layer)

        return numbers, run

    def convolution(self, is_depthwise=False, has_short_bias=False):
        (_, height, width, count), size = self.image(), [int(n) for n in self.random.integers(1, 4, 2)]
        stride, bias_kind = self.pick(1, 1, 2), "int64" if self.kind == "int16" and not has_short_bias else "int32"
        shape = 1, height * stride, width * stride, count if is_depthwise else int(self.random.integers(1, 9))
        filters = (1, *size, count) if is_depthwise else (count, *size, shape[3])
        numbers, run = self._layer(shape, filters, bias_kind, 3 * is_depthwise)
        fields = {"strideH": stride, "strideW": stride, "fuses": True}
        if is_depthwise:
            grid = self.result(
                "DEPTHWISE_CONV_2D", numbers, self.grid(), "DepthwiseConv2D", depthMultiplier=1, **fields
            )
        else:
            grid = self.result(
                "CONV_2D", numbers, self.grid(), "Conv2D", quantizedBiasType=2 * has_short_bias, **fields
            )
        window, order = same_window(shape[1:3], size, [stride] * 2), (3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2)
        return lambda step: run(step, "conv", order, grid, window, count if is_depthwise else 1)

    def fully_connected(self):
        depth, count = (int(n) for n in self.random.integers(2, 40, 2))
        shape = 1, max(self.size // count, 1), depth
        numbers, run = self._layer(shape, (count, depth), "int64" if self.kind == "int16" else "int32")
        grid = self.result("FULLY_CONNECTED", numbers, self.grid(), "FullyConnected", fuses=True, keepNumDims=True)
        return lambda step: run(step, "linear", (1, 0), grid)

    def batch_matmul(self, has_weights=False):
        depth, count = (int(n) for n in self.random.integers(2, 20, 2))
        shapes = (1, max(self.size // count, 1), depth), (1, depth, count)
        right = replace(self.grid(kind="int8"), zero_point=0) if has_weights else self.grid()
        operands = self.operand(self.grid(), shapes[0]), self.operand(right, shapes[1], has_weights)
        numbers, (a, b) = zip(*operands, strict=True)
        grid = self.result("BATCH_MATMUL", numbers, self.grid(100), "BatchMatMul")
        kind = f"linear/{self.kind}/batched" if has_weights else f"matmul/{self.kind}"

        def run(step):
            step.spec = step.spec.for_layer("layer", kind)
            return run_layer(step, a, b, Layer("matmul", None, grid, None, (a.zero_point.item(), b.zero_point.item())))

        return run

    def operator(self, name, kind):
        self.kind = kind
        return OPERATORS[name][0](self)

    def in_litert(self):
        """The results of the reference kernels, one for each operator."""
        kernels = interpreter.OpResolverType.BUILTIN_REF
        runtime = interpreter.Interpreter(model_content=self.content(), experimental_op_resolver_type=kernels)
        runtime.allocate_tensors()
        for number, x in zip(self.graph.inputs, self.inputs, strict=True):
            runtime.set_tensor(number, x)
        runtime.invoke()
        return [runtime.get_tensor(number) for number in self.graph.outputs]


SIGNED, NARROW = ("int8", "int16"), ("int8", "uint8")
# Each operator, and the types for which LiteRT has it.
OPERATORS = {
    "convolution": (Draw.convolution, TYPES),
    "convolution with a 32-bit bias": (partial(Draw.convolution, has_short_bias=True), ("int16",)),
    "depthwise convolution": (partial(Draw.convolution, is_depthwise=True), TYPES),
    "fully connected": (Draw.fully_connected, TYPES),
    "batch matmul": (Draw.batch_matmul, SIGNED),
    "batch matmul by weights": (partial(Draw.batch_matmul, has_weights=True), SIGNED),
    "add": (partial(Draw.sum_of_two, sign=1.0), TYPES),
    "subtract": (partial(Draw.sum_of_two, sign=-1.0), TYPES),
    "multiply": (Draw.multiply, TYPES),
    "squared difference": (partial(Draw.binary, name="squared_difference"), ("int8",)),
    "average pool": (Draw.average_pool, TYPES),
    "mean": (partial(Draw.reduction, op="MEAN"), TYPES),
    "sum": (partial(Draw.reduction, op="SUM"), TYPES),
    "softmax": (Draw.softmax, TYPES),
    "softmax to int16": (partial(Draw.softmax, widens=True), ("int8",)),
    "logistic": (partial(Draw.function, op="LOGISTIC", name="sigmoid"), TYPES),
    "tanh": (partial(Draw.function, op="TANH", name="tanh"), TYPES),
    "hard-swish": (partial(Draw.function, op="HARD_SWISH", name="hardswish"), NARROW),
    "leaky ReLU": (partial(Draw.function, op="LEAKY_RELU", name="leaky_relu"), TYPES),
    "PReLU": (partial(Draw.binary, name="prelu"), TYPES),
    "rsqrt": (partial(Draw.function, op="RSQRT", name="rsqrt"), SIGNED),
    "abs": (partial(Draw.function, op="ABS", name="abs"), SIGNED),
    "GELU": (partial(Draw.table, op="GELU", name="gelu"), TYPES),
    "GELU by tanh": (partial(Draw.table, op="GELU", name="gelu_tanh"), TYPES),
    "ELU": (partial(Draw.table, op="ELU", name="elu"), ("int8",)),
    "exp": (partial(Draw.table, op="EXP", name="exp"), SIGNED),
    "ReLU": (Draw.relu, TYPES),
    "quantize": (Draw.quantize, TYPES),
    "requantize": (Draw.requantize, TYPES),
    "concatenation": (Draw.concatenate, ("uint8",)),
    "bilinear resize": (Draw.resize, TYPES),
}
CASES = [(name, kind) for name, (_, kinds) in OPERATORS.items() for kind in kinds]


def clamped(grid, bounds):
    """TFLite divides a bound by the scale in float32, and rounds ties away from zero."""
    steps = (x and float(np.float32(x) / np.float32(grid.scale)) for x in bounds)
    return grid.clamped(*(x and np.trunc(x + np.copysign(0.5, x)) * grid.scale for x in steps))


def same_window(image, size, stride):
    totals = [max(k - 1 - (n - 1) % s, 0) for n, k, s in zip(image, size, stride, strict=True)]
    return Window(tuple(size), tuple(stride), tuple((n // 2, n - n // 2) for n in totals), (1, 1))


def on_images(run, x):
    """Run a step that takes channels first on a tensor that has them last."""
    return lambda step: run(step, x.transposed((0, 3, 1, 2))).transposed((0, 2, 3, 1))


@cache
def preset():
    return hwsim.accelerator("tflite").spec


def in_hwsim(run, kernels="vector"):
    """The result's codes, and how many of them were clipped."""
    step = Step("step", preset(), backend_named(kernels), 0, {})
    return run(step).stored, step.clipped


def both(name, kind, seed, size):
    """The codes of one random operator, in hwsim and in LiteRT."""
    draw = Draw(seed, size)
    found, (expected,) = in_hwsim(draw.operator(name, kind))[0], draw.in_litert()
    assert found.shape == expected.shape
    return found, expected
