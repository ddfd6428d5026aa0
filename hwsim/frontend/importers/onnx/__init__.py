"""ONNX models: float, QDQ, QLinear and QONNX."""

from inspect import Parameter, Signature
from typing import Any

from hwsim.frontend.importers.onnx.files import load_proto
from hwsim.frontend.importers.onnx.graph import Graph
from hwsim.frontend.importers.onnx.module import OnnxModule, module_with
from hwsim.frontend.importers.onnx.names import identifiers, path_of


def read_onnx(source: Any) -> OnnxModule:
    """From a path, a ModelProto or qonnx's ModelWrapper. The module returns one tensor, or several in a dict."""
    proto, path = load_proto(source)
    graph = Graph.of(proto, path, path_of)
    names = identifiers(port.name for port in graph.ports)
    module = module_with(
        graph,
        Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]),
        lambda bound: bound.args,
        lambda results: results[0] if len(results) == 1 else dict(zip(graph.outputs, results, strict=True)),
    )
    module.example_inputs, module.origin = graph.example(), path or proto
    return module
