"""ONNX nodes with random attributes. `python -m tests.support.onnx_random COUNT` compares many with ONNX Runtime."""

import sys
from collections import Counter

import numpy as np
import onnxruntime
import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper

from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx import read_onnx
from tests.support.onnx_models import case, session

FAR = np.iinfo(np.int64).max
BYTE = np.uint8


class Draw:
    """Each public method gives a model of one node, and its input."""

    def __init__(self, seed):
        self._random = np.random.default_rng(seed)

    def _one(self, *options):
        return options[self._random.integers(len(options))]

    def _whole(self, low, high, count=None):
        return self._random.integers(low, high + 1, count).tolist()

    def _floats(self, *shape):
        return np.asarray(self._random.normal(size=shape), np.float32)

    def _codes(self, dtype, *shape):
        return np.asarray(self._random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape), dtype)

    def _axes(self, rank):
        return [axis - self._one(0, rank) for axis in self._random.permutation(rank)[: self._whole(1, rank)].tolist()]

    def _window(self, is_dilated=True):
        rank = self._one(1, 2, 2)
        kernel, padding = self._whole(1, 4, rank), self._one("pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER")
        window = {"kernel_shape": kernel, "strides": self._whole(1, 3, rank)}
        if padding == "pads":
            window["pads"] = [self._whole(0, n - 1) for n in kernel * 2]
        else:
            window["auto_pad"] = padding
        # ONNX Runtime's SAME ignores dilations, and crops where a stride passes the window.
        if padding.startswith("SAME"):
            window["strides"] = list(map(min, window["strides"], kernel))
        elif is_dilated and self._one(0, 1):
            window["dilations"] = self._whole(1, 2, rank)
        return self._whole(7, 10, rank), window

    def convolution(self):
        (size, window), groups = self._window(), self._one(1, 2)
        op, x = self._one("Conv", "ConvTranspose"), self._floats(2, 4, *size)
        if op == "ConvTranspose":
            window["output_padding"] = [self._whole(0, n - 1) for n in window["strides"]]
        filters = self._floats(4, 4 // groups, *window["kernel_shape"])
        return case(op, x, filters, self._one(None, self._floats(4)), group=groups, **window)

    def max_pool(self):
        size, window = self._window()
        return case("MaxPool", self._floats(2, 2, *size) - 2, ceil_mode=self._one(0, 1), **window)

    def average_pool(self):
        size, window = self._window()
        options = {"ceil_mode": self._one(0, 1), "count_include_pad": self._one(0, 1)}
        return case("AveragePool", self._floats(2, 2, *size), **window, **options)

    def quantized_pool(self):
        (size, window), is_last = self._window(is_dilated=False), self._one(0, 1)
        x = self._codes(BYTE, 2, *([*size, 3] if is_last else [3, *size]))
        options = {"ceil_mode": self._one(0, 1), "count_include_pad": self._one(0, 1), "channels_last": is_last}
        return case("com.microsoft.QLinearAveragePool", x, 0.05, BYTE(99), 0.061803, BYTE(7), **window, **options)

    def quantized_convolution(self):
        (size, window), count = self._window(), self._one(1, 4)
        filters, scales = self._codes(BYTE, 4, 2, *window["kernel_shape"]), abs(self._floats(count)) / 99
        constants = filters, scales, np.full(count, 120, BYTE), 0.9, BYTE(99), np.int32(self._whole(-999, 999, 4))
        return case("QLinearConv", self._codes(BYTE, 1, 4, *size), 0.1, BYTE(50), *constants, group=2, **window)

    def resize(self):
        x = self._floats(1, 1, *self._whole(1, 24, 2))
        scales = np.float32([1, 1, *(self._one(0.3, 0.5, 0.6, 0.7, 0.9, 1, 1.1, 4 / 3, 1.5, 2, 3) for _ in "hw")])
        return case(
            "Resize",
            x,
            None,
            *self._one([scales], [None, [1, 1, *self._whole(1, 30, 2)]]),
            mode=self._one("nearest", "nearest", "linear"),
            nearest_mode=self._one("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            coordinate_transformation_mode=self._one("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
        )

    def pad(self):
        axes, mode = self._axes(3), self._one("constant", "edge", "reflect", "wrap")
        pads = self._whole(-2, 3, 2 * len(axes))
        return case("Pad", self._floats(6, 7, 8), pads, self._one(None, 1.5), axes, mode=mode)

    def slice(self):
        x = self._floats(*self._whole(1, 5, self._one(1, 3)))
        axes = self._axes(x.ndim)
        starts, ends = ([self._one(-FAR, *self._whole(-7, 7, 4)) for _ in axes] for _ in "se")
        return case("Slice", x, starts, ends, axes, [self._one(-2, -1, 1, 3) for _ in axes])

    def reduction(self):
        x = self._floats(*self._whole(1, 4, self._one(1, 3))) * 3
        op, axes = self._one("L2", "Max", "Mean", "Min", "Prod", "Sum"), self._one(None, self._axes(x.ndim))
        options = {"keepdims": self._one(0, 1), "noop_with_empty_axes": self._one(0, 1)}
        return case(f"Reduce{op}", x.astype(self._one(np.float32, np.int32)), axes, **options)

    def along_an_axis(self):
        op, x = self._one("Softmax", "LogSoftmax", "Flatten", "ArgMax", "ArgMin"), self._floats(2, 3, 4).round()
        return case(op, x, axis=self._whole(-3, 2), version=self._one(11, 13))

    def arithmetic(self):
        op, dtype = self._one("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min"), self._one(np.float32, np.int64)
        x, y = (self._floats(*self._one((), (1,), (3,), (1, 1, 1), (2, 3))) * 4 for _ in "xy")
        y = abs(y).round() if op == "Pow" else y + np.sign(y)
        options = {"fmod": self._one(1, int(dtype is np.float32))} if op == "Mod" else {}
        return case(op, np.asarray(x, dtype), np.asarray(y, dtype), **options)

    def gemm(self):
        x, bias = self._floats(3, 3), self._one(None, *(self._floats(*n) for n in ((), (3,), (3, 1), (1, 3), (3, 3))))
        options = {"alpha": self._one(1.0, -0.5), "beta": self._one(1.0, 0.0, 2.0)}
        return case("Gemm", x, self._floats(3, 3), bias, transA=self._one(0, 1), transB=self._one(0, 1), **options)

    def attention(self):
        heads, rows = self._one(1, 2), self._one(1, 3, 5)
        mask = self._floats(*self._one((rows, 4), (1, 4), (2, 1, rows, 4)))
        key, value, mask = self._floats(2, heads, 4, 3), self._floats(2, heads, 4, 2), self._one(None, mask, mask > -1)
        options = self._one({}, {"scale": 0.3}) | {"is_causal": self._one(0, 1)}
        return case("Attention", self._floats(2, 4, rows, 3), key, value, mask, version=self._one(23, 24), **options)

    def cast(self):
        floats = self._floats(2, 40) * np.float32(10) ** np.float32(self._whole(-9, 6, 40))
        if self._one(0, 1):
            return case("Cast", floats, to=self._one(TensorProto.FLOAT16, TensorProto.BOOL, TensorProto.INT64))
        to = self._one("BOOL", "INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32", "FLOAT16")
        return case("Cast", floats.astype(np.int64), to=getattr(TensorProto, to))

    def quantizer(self):
        x, dtype = self._floats(3, 3).round(1), self._one(np.int8, np.uint8, np.int16, np.uint16)
        shape, axis = self._one((), (3,)), self._whole(-2, 1)
        op, x = self._one(("QuantizeLinear", x), ("DequantizeLinear", self._codes(dtype, 3, 3)))
        scale = np.float32(np.reshape([self._one(0.2, 0.04, 0.003) for _ in range(np.prod(shape, dtype=int))], shape))
        return case(op, x, scale, self._codes(dtype, *shape), axis=axis)


KINDS = [name for name in vars(Draw) if not name.startswith("_")]


def verdict(model, inputs, expected, tolerance=1e-4):
    """Right, wrong or refused. The first input is tried as data and as a constant, which other code works out."""
    found = set()
    for constants in (inputs[1:], inputs):
        try:
            results = _imported(model, inputs, constants)
        except ModelError:
            found.add("refused")
            continue
        for ours, theirs in zip(results, expected, strict=True):
            limit = 0 if theirs.dtype.kind in "iub" else tolerance
            same = ours.shape == theirs.shape and np.allclose(ours, theirs.astype(float), limit, limit, equal_nan=True)
            found.add("right" if same else "wrong")
    return next(word for word in ("wrong", "right", "refused") if word in found)


def _imported(model, inputs, constants):
    changed = ModelProto.FromString(model.SerializeToString())
    names = [entry.name for entry in model.graph.input][len(inputs) - len(constants) :]
    changed.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
    x = inputs[0]
    if len(constants) == len(inputs):
        changed.graph.input.append(helper.make_tensor_value_info("unused", TensorProto.FLOAT, [1]))
        x = np.zeros(1, np.float32)
    module = read_onnx(changed)
    is_float = "float" in x.dtype.name
    results = module(torch.from_numpy(x.astype(np.float32 if is_float else np.int64)))
    return [y.double().numpy() for y in (results.values() if isinstance(results, dict) else [results])]


def verdicts(kind, count):
    """By seed, for the nodes that ONNX Runtime takes."""
    onnxruntime.set_default_logger_severity(4)
    found = {}
    for seed in range(count):
        model, x = getattr(Draw(seed), kind)()
        try:
            expected = session(model).run(None, {"x": x})
        except Exception:  # ONNX Runtime's errors have no common base.
            continue
        found[seed] = verdict(model, [x], expected)
    return found


if __name__ == "__main__":
    for kind in KINDS:
        found = verdicts(kind, int(sys.argv[1]))
        print(kind, dict(Counter(found.values())), [seed for seed, word in found.items() if word == "wrong"][:9])
