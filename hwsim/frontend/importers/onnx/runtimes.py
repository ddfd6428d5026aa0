"""Running a file in its own runtime, ONNX Runtime or qonnx, for its outputs and the codes of its activations."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from hwsim.arith.arrays import Array
from hwsim.errors import first_line, ignoring_warnings
from hwsim.frontend.importers.onnx.float_quant import FLOAT_QUANT
from hwsim.frontend.importers.onnx.graph import Graph, domain_of
from hwsim.frontend.importers.onnx.nodes import QONNX, Codes
from hwsim.frontend.importers.onnx.qonnx import QUANTIZERS, threshold_unit
from hwsim.frontend.importers.runtime import Runtime, RuntimeResult, RuntimeTensor
from hwsim.frontend.importers.sources import NoSourceError

Feed = dict[str, Array]
Runner = Callable[[ModelProto, Graph, Feed], RuntimeResult]


def runtime_of(graph: Graph, origin: Path | ModelProto) -> Runtime:
    name, package, preset, runner = (
        ("qonnx", "qonnx", "fake-quant", _by_qonnx)
        if graph.is_qonnx
        else ("ONNX Runtime", "onnxruntime", "onnxruntime", _by_onnx_runtime)
    )
    if find_spec(package) is None:
        raise NoSourceError(f"{name} is not installed; pip install {package}")

    def run(inputs: Sequence[Array]) -> RuntimeResult:
        model = (
            onnx.load(origin, "protobuf")
            if isinstance(origin, Path)
            else ModelProto.FromString(origin.SerializeToString())
        )
        types = {x.name: x.type.tensor_type.elem_type for x in model.graph.input}
        feed = {
            port.name: np.array(x, onnx.helper.tensor_dtype_to_np_dtype(types[port.name]))
            for port, x in zip(graph.ports, inputs, strict=True)
        }
        try:
            with ignoring_warnings():
                return runner(model, graph, feed)
        except Exception as error:  # Neither runtime's errors have a common base.
            raise NoSourceError(f"{name} does not run it ({first_line(error)})") from error

    return Runtime(name, "a100-fp16" if any(step.op == FLOAT_QUANT for step in graph.steps) else preset, run)


def _by_onnx_runtime(model: ModelProto, graph: Graph, feed: Feed) -> RuntimeResult:
    """Only codes become outputs, so each QDQ group still fuses into its integer kernel."""
    import onnxruntime

    values = graph.try_on([x.shape for x in feed.values()])
    # numpy has no arrays of the 4-bit codes that ONNX Runtime packs.
    codes = {name: x for name, x in values.items() if isinstance(x, Codes) and x.dtype.kind in "iu"}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in codes if name not in graph.outputs)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if any(x.dtype == np.uint8 for x in codes.values()):  # Or pairs of products saturate without VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.qdqisint8allowed", "1")  # Or x86-64 runs some int8 layers in float.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    found = dict(zip((x.name for x in session.get_outputs()), session.run(None, feed), strict=True))
    tensors = [RuntimeTensor(name, found[name], x.scale, x.zero_point) for name, x in codes.items()]
    return RuntimeResult([found[name] for name in graph.outputs], tensors)


def _by_qonnx(model: ModelProto, graph: Graph, feed: Feed) -> RuntimeResult:
    """qonnx needs every shape stated, so the inputs' own take the place of free axes."""
    for entry in model.graph.input:
        if entry.name in feed:
            entry.CopyFrom(
                onnx.helper.make_tensor_value_info(entry.name, entry.type.tensor_type.elem_type, feed[entry.name].shape)
            )
    for node in model.graph.node:
        node.domain = "qonnx.custom_op.general" if domain_of(node) == QONNX else node.domain
    import_module("onnxruntime").set_default_logger_severity(3)  # It warns of each node that qonnx hands it.
    wrapper = import_module("qonnx.core.modelwrapper").ModelWrapper(model)
    # Its shape inference takes minutes for large images with their channels last.
    if any(None in (port.shape or [None]) for port in graph.ports) or not wrapper.check_all_tensor_shapes_specified():
        wrapper = wrapper.transform(import_module("qonnx.transformation.infer_shapes").InferShapes())
    found = import_module("qonnx.core.onnx_exec").execute_onnx(wrapper, feed, return_full_exec_context=True)
    tensors = []
    for step in graph.steps:
        if step.op in QUANTIZERS and (name := step.outputs[0]) in found:
            scale = float(graph.constants[step.inputs[1]].flat[0])
            tensors.append(RuntimeTensor(name, np.rint(found[name] / scale).astype(np.int64), scale))
        elif step.op == f"{QONNX}.MultiThreshold" and (unit := threshold_unit(step)):
            tensors.append(RuntimeTensor(name := step.outputs[0], np.rint(found[name] / unit).astype(np.int64), unit))
    return RuntimeResult([found[name] for name in graph.outputs], tensors)
