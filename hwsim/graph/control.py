"""The regions of a program, whose nodes do not run exactly once: an expert, and the step of a recurrent layer.

An expert's region is all that depends on a `choose_rows` node, up to the `put_rows` nodes that store its results.
It is skipped if no row is chosen. A loop's region is every node after `begin_loop`, up to its `end_loop`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import OperandError
from hwsim.formats import QTensor
from hwsim.graph.plain import OTHERS
from hwsim.graph.program import Node, Program, Ref, refs
from hwsim.graph.step import Step

OPENERS = ("choose_rows", "begin_loop")
STAND_IN_ROWS = 512
"""An expert is calibrated on at least so many rows. Tokens that went to other experts make up the number."""


class Rows(NamedTuple):
    """The tokens that go to one expert."""

    positions: Array
    """An index into the mask for each row. Only the first `chosen` are the router's; the others are stand-ins."""
    chosen: int
    length: int
    """The elements of the mask."""

    @classmethod
    def of(cls, mask: Array, least: int = 0) -> "Rows":
        positions = np.argwhere(mask)
        if (chosen := len(positions)) < least:
            others = np.argwhere(mask == 0)
            count = min(least - chosen, len(others))
            positions = np.concatenate([positions, others[np.arange(count) * len(others) // max(count, 1)]])
        return cls(positions, chosen, mask.size)

    @property
    def is_idle(self) -> bool:
        return not len(self.positions)

    def put(self, x: Array, indices: Sequence[Array], values: Array, accumulate: bool) -> Array:
        """torch's index_put, without the stand-ins."""
        if not self.chosen:
            return x
        indices = np.broadcast_arrays(*indices)
        values = np.broadcast_to(values, indices[0].shape + x.shape[len(indices) :])
        if self.chosen < len(self.positions):
            indices, values = [index[: self.chosen] for index in indices], values[: self.chosen]
        if accumulate and indices[0].ndim == 1 and indices[0][0] >= 0 and (np.diff(indices[0]) > 0).all():
            values, accumulate = x[tuple(indices)] + values, False  # No place repeats, and np.add.at is slow.
        return np.asarray(OTHERS["index_put"](x, indices, values, accumulate))


class Loop(NamedTuple):
    """One turn of a loop. The float network uses it too, with torch's tensors."""

    length: int
    reverse: bool
    history: list[Sequence[Any]]
    """The outputs of each turn so far."""
    turn: int = 0
    states: Sequence[Any] = ()
    is_idle: bool = False

    @classmethod
    def begin(cls, sequence: Any, axis: int, reverse: bool) -> "Loop":
        if not sequence.shape[axis]:
            raise OperandError("the sequence is empty")
        return cls(sequence.shape[axis], reverse, [])

    @property
    def position(self) -> int:
        return self.length - 1 - self.turn if self.reverse else self.turn

    @property
    def goes_on(self) -> bool:
        return self.turn < self.length

    def carried(self, start: Any, slot: int) -> Any:
        return self.states[slot] if self.turn else start

    def following(self, states: Sequence[Any], outputs: Sequence[Any]) -> "Loop":
        self.history.append(outputs)
        return self._replace(turn=self.turn + 1, states=states)

    def outputs(self, slot: int) -> list[Any]:
        """One output of every turn, in the order of the sequence."""
        return [outputs[slot] for outputs in self.history[:: -1 if self.reverse else 1]]


def regions(program: Program) -> dict[Node, Ref]:
    """For each node in a region, the node that opens the region."""
    found: dict[Node, Ref] = {}
    if not any(node.op in OPENERS for node in program.nodes):
        return found
    routed: dict[Ref, Ref] = {}
    loop = None
    for index, node in enumerate(program.nodes, len(program.inputs)):
        rows = None if node.op == "put_rows" else next((routed[x] for x in refs(node.args) if x in routed), None)
        if opener := rows or loop:
            found[node] = opener
        if rows or node.op == "choose_rows":
            routed[Ref(index)] = rows or Ref(index)
        loop = Ref(index) if node.op == "begin_loop" else None if node.op == "end_loop" else loop
    return found


def opener_of(program: Program, region: Ref) -> Node:
    return program.nodes[region.index - len(program.inputs)]


def routed_names(program: Program) -> set[str]:
    """The nodes of all experts."""
    return {node.name for node, region in regions(program).items() if opener_of(program, region).op == "choose_rows"}


def with_stand_ins(program: Program) -> Program:
    """The same program with the same results, in which every expert runs, on other experts' tokens if need be."""
    nodes = (replace(x, args=(x.args[0], STAND_IN_ROWS)) if x.op == "choose_rows" else x for x in program.nodes)
    return replace(program, nodes=tuple(nodes))


def row_positions(step: Step, rows: Rows) -> Array:
    return rows.positions


def loop_position(step: Step, loop: Loop) -> Array:
    return np.array([loop.position])


def stack_turns(step: Step, loop: Loop, slot: int, axis: int) -> QTensor | Array:
    parts = loop.outputs(slot)
    if isinstance(parts[0], QTensor):
        return parts[0].rearranged(lambda _: np.stack([x.stored for x in parts], axis))
    return np.stack(parts, axis)


OPS: dict[str, Callable[..., Any]] = {
    "choose_rows": lambda step, *arguments: Rows.of(*arguments),
    "row_positions": row_positions,
    "put_rows": lambda step, *arguments: Rows.put(*arguments),
    "begin_loop": lambda step, *arguments: Loop.begin(*arguments),
    "loop_position": loop_position,
    "carried": lambda step, *arguments: Loop.carried(*arguments),
    "end_loop": lambda step, *arguments: Loop.following(*arguments),
    "stack_turns": stack_turns,
}
