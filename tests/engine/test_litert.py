"""The `tflite` preset against LiteRT's reference kernels, on one-operator models."""

import numpy as np
import pytest

import hwsim

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
interpreter = pytest.importorskip("ai_edge_litert.interpreter")
flatbuffers = pytest.importorskip("flatbuffers")

X_SCALE, X_ZERO, Y_SCALE, Y_ZERO = float(np.float32(0.0213)), -7, float(np.float32(0.0731)), 11


def made(kind, **fields):
    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table


def litert(operator, options, x, weights, weight_scale, bias, out_shape):
    def tensor(number, shape, kind, scale, zero):
        scale = np.atleast_1d(scale).astype(np.float32)
        scaling = made("QuantizationParameters", scale=scale, zeroPoint=np.full(len(scale), zero, np.int64))
        return made(
            "Tensor",
            shape=list(shape),
            type=getattr(schema.TensorType, kind),
            buffer=number,
            quantization=scaling,
        )

    tensors = [
        tensor(0, x.shape, "INT8", X_SCALE, X_ZERO),
        tensor(1, weights.shape, "INT8", weight_scale, 0),
        tensor(2, bias.shape, "INT32", X_SCALE * weight_scale, 0),
        tensor(0, out_shape, "INT8", Y_SCALE, Y_ZERO),
    ]
    code, kind = (
        getattr(schema.BuiltinOperator, operator),
        getattr(schema.BuiltinOptions, type(options).__name__[:-1]),
    )
    node = made("Operator", inputs=[0, 1, 2], outputs=[3], builtinOptionsType=kind, builtinOptions=options)
    model = made(
        "Model",
        version=3,
        operatorCodes=[made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)],
        subgraphs=[made("SubGraph", tensors=tensors, inputs=[0], outputs=[3], operators=[node])],
        buffers=[
            made("Buffer"),
            *(made("Buffer", data=np.frombuffer(a.tobytes(), np.uint8)) for a in (weights, bias)),
        ],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    runtime = interpreter.Interpreter(
        model_content=bytes(builder.Output()),
        experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_REF,
    )
    runtime.allocate_tensors()
    runtime.set_tensor(0, x)
    runtime.invoke()
    return runtime.get_tensor(3)


def operands(x_shape, weight_shape, per_channel):
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.002, 0.02, weight_shape[0] if per_channel else 1).astype(np.float32).astype(float)
    x, weights = rng.integers(-128, 128, x_shape, np.int8), rng.integers(-127, 128, weight_shape, np.int8)
    return x, weights, scale, rng.integers(-9000, 9000, weight_shape[0], np.int32)


def as_layer(kind, x, multiply, weight_scale):
    chip = hwsim.accelerator(hwsim.accelerator("tflite").spec.for_layer("layer", kind))
    result = multiply(chip, hwsim.QTensor(x.view(np.uint8), "int8", zero_point=X_ZERO))
    return chip.requantize(result, X_SCALE * weight_scale / Y_SCALE, Y_ZERO).values


@pytest.mark.parametrize("per_channel", [True, False])
def test_convolution(per_channel):
    x, weights, scale, bias = operands((16, 64, 64, 3), (32, 3, 3, 3), per_channel)
    options = made("Conv2DOptions", padding=schema.Padding.SAME, strideW=1, strideH=1)
    expected = litert("CONV_2D", options, x, weights, scale, bias, (16, 64, 64, 32))
    filters = weights.transpose(0, 3, 1, 2)
    ours = as_layer("conv", x.transpose(0, 3, 1, 2), lambda chip, q: chip.conv2d(q, filters, bias, padding=1), scale)
    np.testing.assert_array_equal(ours.transpose(0, 2, 3, 1), expected)


@pytest.mark.parametrize("per_channel", [True, False])
def test_fully_connected(per_channel):
    x, weights, scale, bias = operands((32768, 24), (64, 24), per_channel)
    expected = litert("FULLY_CONNECTED", made("FullyConnectedOptions"), x, weights, scale, bias, (32768, 64))
    np.testing.assert_array_equal(
        as_layer("linear", x, lambda chip, q: chip.matmul(q, weights.T, bias), scale), expected
    )
