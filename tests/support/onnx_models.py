"""Making ONNX models, and running them in ONNX Runtime."""

import io
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization

FORMS = {"QDQ": quantization.QuantFormat.QDQ, "QOperator": quantization.QuantFormat.QOperator}


def graph_of(nodes, inputs, constants=None, outputs=("y",), opset=21):
    """`inputs` are arrays by name, or (element type, shape) pairs."""
    stated = {
        name: (helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) if isinstance(x, np.ndarray) else x
        for name, x in inputs.items()
    }
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *kind) for name, kind in stated.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    others = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in nodes} - {""}]
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *others], ir_version=10)


def case(op, x, *constants, version=21, outputs=("y",), **attributes):
    """One node, whose first input is the graph's."""
    domain, _, op = op.rpartition(".")
    given = {f"c{i}": np.float32(c) if type(c) is float else c for i, c in enumerate(constants) if c is not None}
    names = ["x", *(f"c{i}" if c is not None else "" for i, c in enumerate(constants))]
    node = helper.make_node(op, names, outputs, "the/node", domain=domain, **attributes)
    return graph_of([node], {"x": x}, given, outputs, version), x


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if any(tensor.data_type == onnx.TensorProto.UINT8 for tensor in model.graph.initializer):
        # Without VNNI, the faster kernels for uint8 by int8 clip pairs of products.
        options.add_session_config_entry("session.x64quantprecision", "1")
    # On x86-64, layers with int8 activations would otherwise run in float where a tensor has two readers.
    options.add_session_config_entry("session.qdqisint8allowed", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def exported(module, inputs, free_axes=(0,), opset=17):
    """`inputs` are tensors by name, in the order of the module's parameters."""
    file, axes = io.BytesIO(), {name: {axis: f"axis{axis}" for axis in free_axes} for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def quantized(model, batches, form, activations="QUInt8", weights="QInt8", **options):
    """By ONNX Runtime's quantize_static. A batch is a dict of arrays."""

    class Reader(quantization.CalibrationDataReader):
        waiting = iter(batches)

        def get_next(self):
            return next(self.waiting, None)

    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(model, source)
            types = {
                "activation_type": quantization.QuantType[activations],
                "weight_type": quantization.QuantType[weights],
            }
            quantization.quantize_static(source, result, Reader(), FORMS[form], **types, **options)
            return onnx.load(result)
    finally:
        logging.disable(before)
