"""The kernel of a Verilog PE. One operand is cut into bit planes, and the other is shared by all lanes."""

from typing import ClassVar

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.threads import get_threads, run_all, spans
from hwsim.arith.tile import VECTOR_BITS
from hwsim.datapaths.custom import planes
from hwsim.datapaths.custom.machine_code import InputLayout, compiled
from hwsim.datapaths.custom.steps import PeKernel, Vectors
from hwsim.datapaths.plan import ANY, Plan
from hwsim.spec.pe import circuit, scale_format

# Work is counted in gates: the time that one gate takes on one vector.
_GATES_TO_CUT_A_CODE = 8
_LEAST_GATES_A_TASK, _MOST_GATES_A_TASK = 1 << 22, 1 << 28
"""A smaller task is not worth a thread, and a larger one would keep Ctrl-C waiting."""
_CACHED_WORDS = 1 << 15
"""The planes of a task's blocks should stay in the second-level cache."""


class _SlicedOperand:
    """The operand whose vectors lie across the lanes."""

    def __init__(self, vectors: Vectors, layout: InputLayout, lanes: int) -> None:
        self.vectors, self.lanes = vectors, lanes
        self.blocks = len(vectors.rows.batches) * -(-len(vectors.rows.rows) // lanes)
        first_slots = np.arange(0, len(vectors.rows.ks), layout.size)[:, None, None]
        self.fields = np.reshape(np.array(layout.fields(layout.sliced)) + first_slots * (1, 0, 0), (-1, 3))
        self.words_a_block = (int(self.fields[:, 2].sum()) + 64) * lanes // 64

    def cut(self, first_block: int, end_block: int) -> Array:
        made = aligned((end_block - first_block) * self.words_a_block, np.int64).reshape(-1, self.words_a_block)
        planes.cut(*self.vectors, self.fields, first_block, made, aligned(self.lanes, np.int64))
        return made

    def tasks(self, shared_vectors: int, gates_a_vector: int) -> list[planes.SlicedTask]:
        """Small blocks are taken several at a time, and large ones meet the shared vectors in parts."""
        gates_a_block = shared_vectors * gates_a_vector
        share = self.blocks * gates_a_block // (1 if get_threads() == 1 else 4 * get_threads())
        cutting = len(self.fields) * self.lanes * _GATES_TO_CUT_A_CODE  # Each part may cut its block again.
        gates_a_task = min(max(share, 4 * cutting, _LEAST_GATES_A_TASK), _MOST_GATES_A_TASK)
        together = max(min(gates_a_task // gates_a_block, _CACHED_WORDS // self.words_a_block), 1)
        return [
            planes.SlicedTask(first, min(first + together, self.blocks), *span)
            for first in range(0, self.blocks, together)
            for span in spans(shared_vectors, -(-gates_a_block // gates_a_task))
        ]


class SlicedKernel(PeKernel):
    implements: ClassVar = PeKernel.implements | {"pe.verilog": ANY}

    def codes(self, plan: Plan, a: Vectors, b: Vectors, start: Array) -> Array:
        out = np.empty((len(a.rows.batches), len(a.rows.rows), len(b.rows.rows)), np.int64)
        if out.size == 0:
            return out
        layout = self._layout(*out.shape[1:])
        code, steps = compiled(circuit(self.spec), layout, self.isa), len(a.rows.ks) // layout.size
        vectors, shared, axes = (b, a, (0, 2, 1)) if layout.sliced == "b" else (a, b, (0, 1, 2))
        sliced = _SlicedOperand(vectors, layout, code.lanes)
        starts, sums = (_strided(x, out.shape, axes) for x in (np.ascontiguousarray(start, np.int64), out))
        starts = starts._replace(data=flat(starts.data))
        # The weights' planes are kept, unless they would be mostly empty.
        is_kept = vectors is b and 8 * len(b.rows.rows) >= code.lanes
        kept = plan.kept((planes, id(b), code.lanes), lambda: sliced.cut(0, sliced.blocks)) if is_kept else None

        def work(task: planes.SlicedTask) -> None:
            first, end = task.first_block, task.end_block
            own = sliced.cut(first, end) if kept is None else kept[first:end]
            scratch = np.empty(len(shared.rows.ks), np.int64), aligned(3 * code.lanes, np.int64).reshape(3, -1)
            planes.accumulate(code.address, steps, task, own, len(vectors.rows.rows), *shared, starts, sums, *scratch)

        run_all(work, sliced.tasks(len(shared.rows.rows), (steps + 1) * self._gates))
        return out

    @property
    def _gates(self) -> int:
        assert self.spec.pe.netlist is not None
        return len(self.spec.pe.netlist.gates) + 1

    def _layout(self, rows: int, cols: int) -> InputLayout:
        """The lanes run across the columns, unless the rows fill them so much better that cutting them pays."""
        spec, lanes, ports = self.spec, VECTOR_BITS[self.isa], (self.spec.inputs, self.spec.weights)
        across_columns = -(-cols // lanes) * rows * self._gates
        across_rows = -(-rows // lanes) * cols * self._gates + rows * spec.tree.size * _GATES_TO_CUT_A_CODE
        code_bits = tuple(port.number_format.bits for port in ports)
        scale_bits = tuple(fmt.bits if (fmt := scale_format(port)) else 0 for port in ports)
        sliced = "b" if across_columns <= across_rows else "a"
        return InputLayout(sliced, spec.tree.size, code_bits, scale_bits)


def _strided(x: Array, shape: tuple[int, ...], axes: tuple[int, ...]) -> planes.Strided:
    strides = np.broadcast_to(x, shape).transpose(axes).strides
    return planes.Strided(x.reshape(-1), *(stride // x.itemsize for stride in strides))
