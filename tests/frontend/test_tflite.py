"""The .tflite importer against LiteRT's reference kernels. Several operators share a file, since compiling is slow."""

import numpy as np
import pytest

pytest.importorskip("tflite")
pytest.importorskip("ai_edge_litert")

import torch

import hwsim
from hwsim.errors import ModelError, OperandError
from hwsim.verify.exports import Layout, open_export, write_export
from hwsim.verify.vectors.operations import Operation
from tests.support.tflite_files import FLOAT32, Writer, as_list, litert_results, mismatches, random_inputs

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
CODES = {"int8": (0.05, -7), "uint8": (0.05, 121), "int16": (0.0003, 0), "float32": (None, 0)}
WINDOW = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}


@pytest.fixture
def read(tmp_path):
    return lambda writer, **options: hwsim.read_tflite(writer.save(tmp_path / "model.tflite"), **options)


def assert_equals_litert(module, samples=3, chip="tflite"):
    sim = hwsim.compile(module, chip)
    counts, differing = mismatches(module, sim, random_inputs(module, samples))
    assert counts["outputs"]
    assert not differing
    return sim


def assert_close_to_litert(module, run=None):
    """For float files. The module alone shows what was imported."""
    inputs = random_inputs(module, 1)
    found = as_list((run or module)(*map(torch.from_numpy, inputs)))
    for ours, theirs in zip(found, litert_results(module, inputs)[0].outputs, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def with_layers(kind, weight_kind, per_channel=True, bias_kind="int32", **typed):
    file, (scale, zero) = Writer(), CODES[kind]
    x = file.input((1, 7, 6, 4), kind, scale, zero)

    def operands(shape, axis=0):
        if kind == "float32":
            return [file.weights(shape, kind), file.weights([shape[axis]], kind)]
        scales = file.random.uniform(0.5, 1, shape[axis] if per_channel else 1) / (20 if weight_kind == "int4" else 400)
        weights = file.weights(shape, weight_kind, scales, axis=axis, zero=130 * (kind == "uint8"))
        return [weights, file.weights([shape[axis]], bias_kind, scales.astype(np.float32) * np.float32(scale))]

    def result():
        return file.tensor(kind, scale and scale * file.random.uniform(1, 2), zero)

    strided = WINDOW | {"strideH": 2, "strideW": 2, "fusedActivationFunction": RELU6}
    file.add("CONV_2D", [x, *operands((6, 3, 3, 4))], result(), "Conv2D", **strided, **typed)
    dilated = WINDOW | {"dilationHFactor": 2, "padding": VALID}
    file.add("CONV_2D", [x, *operands((6, 2, 3, 2))], result(), "Conv2D", **dilated, **typed)
    file.add(
        "FULLY_CONNECTED", [x, *operands((5, 168))], result(), "FullyConnected", fusedActivationFunction=RELU, **typed
    )
    file.add("FULLY_CONNECTED", [x, operands((3, 4))[0], -1], result(), "FullyConnected", keepNumDims=True, **typed)
    if bias_kind == "int64" or kind != "int16":
        options = WINDOW | {"depthMultiplier": 2, "fusedActivationFunction": RELU_N1_TO_1}
        file.add("DEPTHWISE_CONV_2D", [x, *operands((1, 2, 3, 8), 3)], result(), "DepthwiseConv2D", **options)
    for padding, size in ((SAME, [1, 14, 18, 3]), (VALID, [1, 15, 19, 3])) if weight_kind != "int4" else ():
        weights, bias = operands((3, 3, 4, 4))
        options = {"padding": padding, "strideH": 2, "strideW": 3, **typed}
        file.add("TRANSPOSE_CONV", [file.constant(size), weights, x, bias], result(), "TransposeConv", **options)
    return file


@pytest.mark.parametrize(
    ("kind", "weight_kind", "options"),
    [
        ("int8", "int8", {}),
        ("int8", "int4", {}),
        ("uint8", "uint8", {"per_channel": False}),
        ("int16", "int8", {"bias_kind": "int64"}),
        ("int16", "int8", {"quantizedBiasType": 2}),
    ],
)
def test_layers_give_litert_codes(read, kind, weight_kind, options):
    assert_equals_litert(read(with_layers(kind, weight_kind, **options)), 20)


def test_a_float_file_runs_on_a_float_array_and_is_quantized_for_an_integer_one(read):
    module = read(with_layers("float32", "float32"))
    sim = hwsim.compile(module, hwsim.accelerator("fp16", FLOAT32), random_inputs(module, 8))
    assert_close_to_litert(module, sim)
    with pytest.raises(ModelError, match="needs calibration data"):
        hwsim.compile(module, "tflite")


def test_float_activations_are_quantized_for_integer_weights_as_in_litert(read):
    file = Writer()
    x, by_channel = file.input((1, 7, 6, 4), "float32"), file.random.uniform(0.001, 0.01, 4)
    for scales in (0.01, by_channel):
        layer = [x, file.weights((4, 3, 3, 4), "int8", scales), file.weights([4], "float32")]
        file.add("CONV_2D", layer, None, "Conv2D", **WINDOW)
    layer = [x, file.weights((1, 3, 3, 4), "int8", by_channel, axis=3), file.weights([4], "float32")]
    file.add("DEPTHWISE_CONV_2D", layer, None, "DepthwiseConv2D", depthMultiplier=1, **WINDOW)
    for is_asymmetric in (False, True):
        options = {"asymmetricQuantizeInputs": is_asymmetric}
        layer = [x, file.weights((5, 4), "int8", 0.01), -1]
        file.add("FULLY_CONNECTED", layer, None, "FullyConnected", keepNumDims=True, **options)
        file.add("BATCH_MATMUL", [x, file.weights((4, 5), "int8", 0.01)], None, "BatchMatMul", **options)
    module = read(file)
    assert_close_to_litert(module, hwsim.compile(module, "tflite"))


def with_moves(kind):
    file = Writer()
    x, ints = file.input((1, 4, 6, 8), kind, *CODES[kind]), file.constant
    for op, operands in {
        "TRANSPOSE": [[0, 3, 1, 2]],
        "RESHAPE": [[1, -1, 4]],
        "EXPAND_DIMS": [-1],
        "TILE": [[1, 2, 1, 2]],
        "SLICE": [[0, 1, 2, 0], [1, -1, 3, 8]],
        "PAD": [[[0, 0], [1, 2], [0, 1], [3, 0]]],
        "REVERSE_V2": [[2]],
        "SPACE_TO_BATCH_ND": [[2, 3], [[1, 1], [0, 3]]],
    }.items():
        y = file.add(op, [x, *map(ints, operands)])
    file.add("BATCH_TO_SPACE_ND", [y, ints([2, 3]), ints([[1, 0], [2, 1]])])
    file.add("PADV2", [x, ints([[0, 0], [1, 0], [0, 1], [0, 0]]), ints([33], kind, *CODES[kind])])
    for mode in (0, 1):
        file.add("MIRROR_PAD", [x, ints([[0, 0], [2, 3], [1, 0], [0, 0]])], None, "MirrorPad", mode=mode)
    for parts, masks in (
        (([0, -1, 1, 7], [1, 0, 9, 2], [1, -2, 2, -1]), {}),
        (([0, 2, 5, 0], [0, 3, 0, 0], [1, 1, -1, 3]), {"endMask": 13, "beginMask": 9, "shrinkAxisMask": 2}),
        (([0, 0, 1], [0, 0, 4], [1, 1, 1]), {"ellipsisMask": 1, "newAxisMask": 2}),
    ):
        file.add("STRIDED_SLICE", [x, *map(ints, parts)], None, "StridedSlice", **masks)
    thirds = file.add("SPLIT", [ints(2), x], [file.like(x) for _ in range(3)], "Split", numSplits=3)
    file.add("SPLIT_V", [x, ints([1, -1]), ints(-1)], [file.like(x), file.like(x)], "SplitV", numSplits=2)
    file.add("CONCATENATION", thirds[::-1], None, "Concatenation", axis=-1)
    file.add("PACK", thirds, None, "Pack", axis=1, valuesCount=3)
    file.add("UNPACK", [thirds[0]], [file.like(x), file.like(x)], "Unpack", axis=2, num=2)
    file.add("MAXIMUM", thirds[:2])
    file.add("SQUEEZE", [x], None, "Squeeze")
    file.add("GATHER", [x, ints([[5, 0], [1, 1]])], None, "Gather", axis=2)
    file.add("GATHER", [x, ints([[3, 0, 2]])], None, "Gather", axis=2, batchDims=1)
    file.add("GATHER_ND", [x, ints([[0, 3, 1], [0, 0, 5]])])
    file.add("SPACE_TO_DEPTH", [x], None, "SpaceToDepth", blockSize=2)
    file.add("DEPTH_TO_SPACE", [x], None, "DepthToSpace", blockSize=2)
    file.add("ARG_MAX", [x, ints(3)], file.tensor("int32"), "ArgMax", outputType=2)
    file.add("REDUCE_MAX", [x, ints([1, -2])], None, "Reducer")
    shape = file.add("SHAPE", [x], file.tensor("int32", shape=[4]), "Shape", outType=2, returned=False)
    turned = file.add("REVERSE_V2", [shape, ints([0])], file.tensor("int32", shape=[4]), returned=False)
    file.add("RESHAPE", [x, turned])
    for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
        file.add("RESIZE_NEAREST_NEIGHBOR", [x, ints([7, 4])], None, "ResizeNearestNeighbor", **options)
        file.add("RESIZE_BILINEAR", [x, ints([7, 4])], None, "ResizeBilinear", **options)
    for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        for size, strides, padding in (((2, 4), (1, 2), SAME), ((3, 3), (2, 1), SAME), ((3, 2), (2, 3), VALID)):
            window = dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), (*size, *strides), strict=True))
            file.add(op, [x], None, "Pool2D", padding=padding, fusedActivationFunction=RELU6 * padding, **window)
    return file


@pytest.mark.filterwarnings("ignore:no operation of this model")
def test_moves_and_pools_give_litert_codes(read):
    assert_equals_litert(read(with_moves("int8")), 1)


def test_moves_and_pools_of_floats(read):
    assert_close_to_litert(read(with_moves("float32")))


def with_functions(kind):
    file, (scale, zero) = Writer(), CODES[kind]
    a, b = (
        file.input(shape, kind, scale and scale * factor, zero)
        for shape, factor in (((1, 9, 16), 1), ((1, 1, 16), 0.7))
    )

    def result(own=0.08, own_zero=3):
        return file.tensor(kind, scale and own, own_zero if scale else 0)

    for op in ("Add", "Sub", "Mul"):
        file.add(op.upper(), [a, b], result(), op, fusedActivationFunction=RELU6 * (op == "Add"))
        file.add(op.upper(), [a, file.weights([16], kind, scale)], result(), op)
    for op in ("HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1", "ELU", "ABS"):
        file.add(op, [a], result())
    file.add("SQUARED_DIFFERENCE", [a, b], result(0.3))
    file.add("PRELU", [a, file.weights([1, 16], kind, scale and 0.004)], result())
    file.add("LEAKY_RELU", [a], result(), "LeakyRelu", alpha=0.2)
    file.add("LOGISTIC", [a], result(1 / 256, -128))
    file.add("TANH", [a], result(1 / 128, 0))
    file.add("SOFTMAX", [a], result(1 / 256, -128), "Softmax", beta=0.7)
    file.add("MEAN", [a, file.constant([1])], result(0.02), "Reducer", keepDims=True)
    file.add("SUM", [a, file.constant([-1])], result(0.3), "Reducer")
    file.add("BATCH_MATMUL", [a, b], result(1.1), "BatchMatMul", adjY=True)
    file.add("BATCH_MATMUL", [a, file.weights((16, 5), kind, scale)], result(1.1), "BatchMatMul")
    if scale:
        file.add("QUANTIZE", [a], file.tensor("uint8", 0.031, 100))
        file.add("QUANTIZE", [file.add("DEQUANTIZE", [a], file.tensor("float32"))], result(0.1))
    return file


def test_functions_give_litert_codes_and_their_traces_give_vectors(read, tmp_path):
    module = read(with_functions("int8"))
    trace = assert_equals_litert(module, 50).trace(*random_inputs(module, 2))
    operators = [op for op in trace.values() if getattr(op, "operator", None)]
    assert {"Add", "Multiply", "Mean", "Lookup", "Softmax8"} <= {type(x.operator.settings).__name__ for x in operators}
    write_export(tmp_path / "vectors", [Operation.from_trace(op) for op in operators], Layout())
    cases = open_export(tmp_path / "vectors").in_order
    for op, case in zip(operators, cases, strict=True):
        np.testing.assert_array_equal(case.operation().computed()[0].ravel(), op.outputs.stored.ravel())


def test_functions_of_floats(read):
    assert_close_to_litert(read(with_functions("float32")))


def with_lstm(is_integer, steps=3, cell_scale=2**-11, coupled=False, clip=0.0, units=8):
    file, kind = Writer(), "int8" if is_integer else "float32"

    def tensor(kind, scale, zero=0, **fields):
        return file.tensor(kind, scale, zero, **fields) if is_integer else file.tensor("float32", **fields)

    def by_gate(shape, kind):
        scales = file.random.uniform(0.002, 0.01, 4) if is_integer else [None] * 4
        return [-1 if coupled and not gate else file.weights(shape, kind, scale) for gate, scale in enumerate(scales)]

    x = file.input((1, steps, 5), kind, *CODES[kind])
    weights, biases = (
        by_gate((units, 5), kind) + by_gate((units, units), kind),
        by_gate([units], "int32" if is_integer else kind),
    )
    states = [tensor(*x, shape=(1, units), isVariable=True) for x in (("int8", 0.007, 5), ("int16", cell_scale))]
    inner = [tensor("int16", 2**-12) for _ in range(4)] + [tensor("int8", 0.0071, 4)] if is_integer else None
    inputs, op = [x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1], "UnidirectionalSequenceLSTM"
    options = {"fusedActivationFunction": TANH, "cellClip": clip, "intermediates": inner}
    file.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, tensor("int8", 0.0072, 3, name="net/lstm"), op, **options)
    return file


@pytest.mark.parametrize("options", [{}, {"cell_scale": 2**-15, "coupled": True, "clip": 0.8}])
def test_the_integer_lstm_gives_litert_codes(read, options):
    sim = assert_equals_litert(read(with_lstm(True, units=64, **options)), 200)
    assert {"net.lstm.input_to_forget", "net.lstm.recurrent_to_cell:3"} <= {x.name for x in sim.program.layers}
    assert not sim.report().to_dict().get("float_steps")
    assert "initial state" in sim.program.notes[0]


@pytest.mark.parametrize("options", [{}, {"coupled": True, "clip": 0.3}])
def test_the_float_lstm(read, options):
    assert_close_to_litert(read(with_lstm(False, **options)))


def streaming():
    """An SVDF, and a resource variable that delays the input by a call."""
    file = Writer()
    main, x = file.graph, file.input((1, 6), "int8", 0.05, -7)
    operands = [
        file.weights((8, 6), "int8", 0.01),
        file.weights((8, 3), "int16", 1e-4),
        file.weights([4], "int32", 1e-7),
    ]
    memory = file.tensor("int16", 0.001, shape=(1, 24), isVariable=True)
    file.add("SVDF", [x, *operands, memory], file.tensor("int8", 0.05, 2), "SVDF", rank=2, fusedActivationFunction=RELU)
    file.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    handle = file.add("VAR_HANDLE", [], file.tensor("resource"), "VarHandle", sharedName="last", returned=False)
    last = file.add("READ_VARIABLE", [handle], file.tensor("int8", 0.05, -7, (1, 6)), returned=False)
    file.add("CONCATENATION", [last, x], None, "Concatenation", axis=1)
    file.add("ASSIGN_VARIABLE", [handle, x], [])
    file.subgraph()
    handle = file.add("VAR_HANDLE", [], file.tensor("resource"), "VarHandle", sharedName="last", returned=False)
    file.add("ASSIGN_VARIABLE", [handle, file.weights((1, 6), "int8", 0.05, zero=-7)], [])
    file.graph = main
    return file


def test_each_sample_starts_from_the_initial_state(read):
    assert_equals_litert(read(streaming()), 20)


@pytest.mark.parametrize("file", [streaming(), with_lstm(True, steps=1)])
def test_passed_state_follows_an_interpreter_from_call_to_call(read, file):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    module = read(file, pass_state=True)
    sim, runtime = (
        hwsim.compile(module, "tflite"),
        Interpreter(model_content=file.content(), experimental_op_resolver_type=OpResolverType.BUILTIN_REF),
    )
    runtime.allocate_tensors()
    state, count = module.initial_state(), len(file.graph.outputs)
    for x in random_inputs(module, 6)[0]:
        runtime.set_tensor(file.graph.inputs[0], x[None])
        runtime.invoke()
        results = as_list(sim(x[None], *state))
        state = results[count:]
        for found, index in zip(results[:count], file.graph.outputs, strict=True):
            np.testing.assert_array_equal(found, runtime.get_tensor(index))


def classifier(size=(6, 6), signature=None):
    file = Writer()
    x = file.input((1, *size, 3), "int8", 1 / 255, -128, name="serving_default_image:0", shapeSignature=signature)
    fused = "net/relu/Relu;net/norm/FusedBatchNormV3;net/other/Conv2D;net/stem/Conv2D"
    layer = [file.weights((4, 3, 3, 3), "int8", 0.01, name="net/stem/Conv2D"), file.weights([4], "int32", 0.01 / 255)]
    x = file.add("CONV_2D", [x, *layer], file.tensor("int8", 0.03, 5, name=fused), "Conv2D", returned=False, **WINDOW)
    x = file.add("MEAN", [x, file.constant([1, 2])], file.tensor("int8", 0.02), "Reducer", returned=False)
    weights = file.weights((3, 4), "int8", 0.01, name="net/head/MatMul")
    file.add("FULLY_CONNECTED", [x, weights, -1], file.tensor("int8", 0.03, name="Identity"), "FullyConnected")
    return file


def test_a_file_compiles_by_its_path_and_moves_to_other_accelerators(tmp_path):
    path = classifier().save(tmp_path / "model.tflite")
    sim, [x] = hwsim.compile(path, "tflite"), random_inputs(hwsim.read_tflite(path), 5)
    expected = sim(x).numpy()
    assert (expected.dtype, expected.shape) == (np.int8, (5, 3))
    assert [layer.name for layer in sim.program.layers] == ["net.stem", "net.head"]
    assert {node.place for node in sim.program.nodes} == {"array", "integer", "layout"}
    sim.save(tmp_path / "model.hwsim")
    np.testing.assert_array_equal(hwsim.load(tmp_path / "model.hwsim")(serving_default_image_0=x), expected)
    np.testing.assert_array_equal(sim.using("reference")(x[:1]), expected[:1])
    assert abs(hwsim.compile(path, "int8")(x).numpy() - expected.astype(int)).max() <= 1
    with pytest.raises(OperandError, match="holds float32, but the model takes int8"):
        sim(x.astype(np.float32))


def test_free_axes_take_their_lengths_from_the_example(read):
    module = read(classifier((1, 1), [-1, -1, -1, 3]))
    x = np.random.default_rng(0).integers(-128, 128, (2, 5, 8, 3), np.int8)
    assert not mismatches(module, hwsim.compile(module, "tflite", example=x), [x])[1]


@pytest.mark.parametrize("name", ["ad01_int8", "pretrainedResnet_quant", "vww_96_int8"])
def test_mlperf_tiny_gives_litert_codes_at_every_layer(real_data, name):
    module = hwsim.read_tflite(real_data("models") / "mlperf-tiny" / f"{name}.tflite")
    first_layer, *_ = assert_equals_litert(module, 4).sqnr(*random_inputs(module, 1)).values()
    assert first_layer > 20  # Its ReLU is no error.
