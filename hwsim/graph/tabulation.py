"""A float function of dequantized codes meets few different numbers, so it is worked out once for each."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.floats import look_up
from hwsim.arith.threads import over_rows
from hwsim.formats import QTensor
from hwsim.graph.elementwise import dequantize
from hwsim.graph.plain import function
from hwsim.graph.program import Program, Ref
from hwsim.graph.step import Step


def functions_of_codes(program: Program) -> dict[int, int]:
    """For the position of each such node, the index of the value that holds the codes."""
    sources = {
        index: node.args[0].index
        for index, node in enumerate(program.nodes, len(program.inputs))
        if node.op == "dequantize" and isinstance(node.args[0], Ref)
    }
    return {
        position: sources[node.args[1].index]
        for position, node in enumerate(program.nodes)
        if node.op == "function" and isinstance(node.args[1], Ref) and node.args[1].index in sources
    }


def tabulated(step: Step, name: str, x: Array, codes: QTensor) -> Array:
    """The same bits as `function` gives for x, which is the codes dequantized."""
    size = codes.stored.itemsize
    if x.size < 4 << 8 * size:
        return function(step, name, x)
    every_code = codes.rearranged(lambda stored: np.arange(1 << 8 * size, dtype=f"u{size}").view(stored.dtype))
    table = function(step, name, dequantize(step, every_code))
    places, out = flat(codes.stored).view(f"u{size}"), np.empty(x.size, np.float32)
    over_rows(lambda first, end: look_up(table, places[first:end], out[first:end]), x.size, 1)
    return out.reshape(x.shape)
