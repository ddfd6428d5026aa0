"""Writing small .tflite files, and comparing a simulation with LiteRT at every operator."""

from collections import Counter, defaultdict

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import hwsim

FLOAT32 = {
    "inputs.format": "fp32",
    "weights.format": "fp32",
    "outputs.format": "fp32",
    "accumulator.format": "fp32",
}


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(made).keys(), fields
    vars(made).update(fields)
    return made


class Writer:
    """Tensors are numbers. LiteRT works out the shapes of results, so they may be left out."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.model = table("Model", version=3, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
        self.graph = self.subgraph()

    def subgraph(self):
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        return self.graph

    def tensor(self, kind="int8", scale=None, zero=0, shape=(), axis=0, name=None, **fields):
        scaling = None
        if scale is not None:
            scale = np.atleast_1d(scale).astype(np.float32)
            zeros = np.full(len(scale), zero, np.int64)
            scaling = table("QuantizationParameters", scale=scale, zeroPoint=zeros, quantizedDimension=axis)
        number, kind = len(self.graph.tensors), getattr(schema.TensorType, kind.upper())
        fields |= {"name": name or f"t{number}", "shape": list(shape), "type": kind, "quantization": scaling}
        self.graph.tensors.append(table("Tensor", **fields))
        return number

    def like(self, number):
        """A new tensor with another's type, scale and zero point."""
        other, new = self.graph.tensors[number], self.tensor()
        self.graph.tensors[new].type, self.graph.tensors[new].quantization = other.type, other.quantization
        return new

    def input(self, shape, kind="int8", scale=None, zero=0, **fields):
        self.graph.inputs.append(self.tensor(kind, scale, zero, shape, **fields))
        return self.graph.inputs[-1]

    def constant(self, values, kind="int32", scale=None, zero=0, **fields):
        stored = values = np.asarray(values, kind.replace("int4", "int8"))
        if kind == "int4":
            halves = np.append(values.reshape(-1), [0] * (values.size % 2)).astype(np.uint8) & 15
            stored = halves[::2] | halves[1::2] << 4
        self.model.buffers.append(table("Buffer", data=np.frombuffer(stored.tobytes(), np.uint8)))
        return self.tensor(kind, scale, zero, values.shape, buffer=len(self.model.buffers) - 1, **fields)

    def weights(self, shape, kind="int8", scale=None, **fields):
        if kind == "float32":
            return self.constant(self.random.normal(0, 0.3, shape), kind, **fields)
        low, high = {"int4": (-7, 8), "uint8": (0, 256), "int8": (-127, 128)}.get(kind, (-3000, 3000))
        return self.constant(self.random.integers(low, high, shape), kind, scale, **fields)

    def add(self, op, inputs, outputs=None, options=None, *, returned=True, intermediates=None, custom=None, **fields):
        """Add an operator, whose output is like its first input unless given. `options` names its table of those."""
        outputs = self.like(inputs[0]) if outputs is None else outputs
        listed, code = np.atleast_1d(outputs).astype(int).tolist(), getattr(schema.BuiltinOperator, op)
        codes = self.model.operatorCodes
        codes.append(table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), customCode=custom))
        node = table("Operator", opcodeIndex=len(codes) - 1, inputs=inputs, outputs=listed, intermediates=intermediates)
        if options:
            node.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            node.builtinOptions = table(f"{options}Options", **fields)
        self.graph.operators.append(node)
        self.graph.outputs += listed * returned
        return outputs

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path


def random_inputs(module, count, seed=0):
    """`count` batches of the file's own size for each input, joined."""
    random = np.random.default_rng(seed)

    def drawn(port):
        shape = (count * port.shape[0], *port.shape[1:])
        if port.type == "float32":
            return random.normal(size=shape).astype(np.float32)
        return random.integers(np.iinfo(port.type).min, np.iinfo(port.type).max, shape, port.type, endpoint=True)

    return [drawn(port) for port in module.ports]


def as_list(result):
    return [np.asarray(x) for x in (result.values() if isinstance(result, dict) else [result])]


def litert_results(module, inputs):
    """One result for each batch of the file's own size."""
    run, size = module.runtime().run, module.ports[0].shape[0]
    return [run([x[first : first + size] for x in inputs]) for first in range(0, len(inputs[0]), size)]


def mismatches(module, sim, inputs):
    """The number of codes that each operator gives, and of those that differ from LiteRT's. The outputs come last.

    A tensor of LiteRT's is compared with the nearest of the program's that have its scale and its shape.
    """
    results, steps, outputs = litert_results(module, inputs), defaultdict(lambda: defaultdict(list)), None

    def keep(event):
        if isinstance(x := event.output, hwsim.QTensor) and x.scale.size == 1:
            steps[x.scale.item()][event.node.name].append(x.stored - x.zero_point.astype(np.int32))

    outputs = sim.executor.run(inputs, 0, keep)
    counts, differing = Counter(), Counter()
    for same in zip(*(result.tensors for result in results), strict=True):
        expected = _joined([x.codes for x in same]).astype(np.int32) - same[0].zero_point
        found = (x for x in map(_joined, steps[same[0].scale].values()) if x.shape == expected.shape)
        counts[same[0].name] += expected.size
        differing[same[0].name] += min((np.count_nonzero(x != expected) for x in found), default=expected.size)
    for found, *parts in zip(outputs, *(result.outputs for result in results), strict=True):
        expected = _joined(parts)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (found.shape, expected.shape)
        counts["outputs"] += expected.size
        differing["outputs"] += np.count_nonzero(found != expected)
    return counts, +differing


def _joined(parts):
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
