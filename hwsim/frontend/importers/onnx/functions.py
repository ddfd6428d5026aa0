"""Writing out the functions that an ONNX model defines for itself."""

from collections.abc import Iterable

from onnx import ModelProto, NodeProto, inliner

from hwsim.errors import ModelError, first_line

MAX_NODES = 1 << 20
MAX_DEPTH = 64


def without_functions(model: ModelProto) -> ModelProto:
    if _node_count(model) > MAX_NODES:
        raise ModelError(f"with its functions written out, the ONNX model passes the limit of {MAX_NODES:,} nodes")
    try:
        return inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise ModelError(f"cannot expand the ONNX model's own functions: {first_line(error)}") from error


def _node_count(model: ModelProto) -> int:
    bodies = {(one.domain, one.name, one.overload): one.node for one in model.functions}
    known: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ModelError(f"the ONNX model's functions call themselves, or nest more than {MAX_DEPTH} deep")
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in bodies and key not in known:
                known[key] = count(bodies[key], depth + 1)
            total += known.get(key, 1)
        return total

    return count(model.graph.node, 0)
