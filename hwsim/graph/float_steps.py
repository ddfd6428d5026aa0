"""Holding a program to `nonlinear.allow_float: false`."""

from hwsim.errors import ModelError
from hwsim.formats import QTensor
from hwsim.graph.program import Node, Place, Program, map_leaves, refs


def check_float_steps(program: Program) -> None:
    """Once values are codes they stay codes, until they leave the model."""
    if program.spec.nonlinear.allow_float and not any(
        "nonlinear.allow_float" in dict(r.settings) for r in program.spec.layers
    ):
        return
    quantized: set[int] = set()
    stray: dict[int, Node] = {}
    """Floats that came from codes, each with the last operation that made or moved them."""
    for index, node in enumerate(program.nodes, len(program.inputs)):
        sources = [] if node.op == "size" else [ref.index for ref in refs(node.args)]
        if quantized.isdisjoint(sources) and node.place is not Place.CONVERSION and not _reads_codes(node):
            continue
        quantized.add(index)
        earlier = next((stray[source] for source in sources if source in stray), None)
        if node.place is Place.FLOAT:
            _refuse(program, node)
        elif node.op == "dequantize" or (node.place is Place.ARRAY and node.args[2].grid is None):
            stray[index] = node
        elif earlier is not None and node.place is Place.CONVERSION:
            _refuse(program, earlier)
        elif earlier is not None:
            stray[index] = node if node.op in ("plain", "pad") else earlier


def _reads_codes(node: Node) -> bool:
    leaves: list[object] = []
    map_leaves(leaves.append, node.args)
    return any(isinstance(leaf, QTensor) for leaf in leaves)


def _refuse(program: Program, node: Node) -> None:
    if not program.spec.for_layer(node.name, node.kind).nonlinear.allow_float:
        raise ModelError(
            f"{node.name} ({node.label}) has no integer form here, and nonlinear.allow_float is false; "
            "write it with other operations, or allow it with a layer rule"
        )
