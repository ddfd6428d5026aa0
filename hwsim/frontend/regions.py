"""Lowering the operations that open and close the region of an expert or a loop."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from hwsim.engine.quant_params import QuantParams
from hwsim.frontend.builder import Builder, Value
from hwsim.frontend.experts import ends_region
from hwsim.frontend.operators import LOOPS, QUANTIZERS, arguments, consumers, is_float, kind
from hwsim.graph.program import Place, Ref


class RegionLowering:
    def __init__(self, builder: Builder) -> None:
        self.builder, self._experts = builder, builder.experts
        self._rows: dict[Node, Ref] = {}
        self._state_grids: dict[tuple[Node, int], QuantParams | None] = {}

    def lower(self, node: Node) -> Value | None:
        """Return None for any other operation."""
        builder = self.builder
        if kind(node) == "nonzero":
            rows = self._rows[node] = self._emit(node, "choose_rows", builder.plain(node.args[0]))
            builder.origins[builder.nodes[-1].name] = node
            return Value(self._emit(node, "row_positions", rows))
        if ends_region(node, self._experts):
            given, adds = builder.plain(list(arguments(node).values())), arguments(node)["accumulate"]
            name = builder.names.within(node, "index_add" if adds else "index_put")
            place = Place.FLOAT if adds and is_float(node) else Place.LAYOUT
            return Value(builder.emit("put_rows", name, place, self._rows[self._experts[node]], *given))
        return self._of_loop(node, *node.args) if kind(node) in LOOPS else None

    def _emit(self, node: Node, op: str, *args: Any) -> Ref:
        return self.builder.emit(op, self.builder.names.within(node, op), Place.LAYOUT, *args)

    def _value(self, node: Node) -> Value:
        return self.builder.values.get(node) or Value(self.builder.plain(node))

    def _of_loop(self, node: Node, first: Any, *rest: Any) -> Value:
        op, loop = kind(node), self._value(first).ref
        if op == "last_turn":
            return self._value(rest[0])
        if op == "stack_turns":
            return replace(self._value(rest[0]), ref=self._emit(node, op, loop, *rest[1:3]))
        if op == "carried":
            grid = self._state_grids[first, rest[1]] = self._state_grid(node)
            return Value(self._emit(node, op, loop, self._as_state(node, rest[0], grid), rest[1]), grid)
        if op == "end_loop":
            states = [self._as_state(node, x, self._state_grids.get((first, i))) for i, x in enumerate(rest[0])]
            return Value(self._emit(node, op, loop, states, [self._value(x).ref for x in rest[1]]))
        return Value(self._emit(node, op, loop, *rest))

    def _state_grid(self, node: Node) -> QuantParams | None:
        """A state passes from step to step in float, unless its gates are integer or the model quantizes it."""
        name, spec = self.builder.named(node, "state")
        if self.builder.is_imported:
            is_coded = all(kind(user) in QUANTIZERS for user in consumers(node))
        else:
            is_coded = spec.nonlinear.works_on_codes or not spec.nonlinear.allow_float
        return self.builder.output_grid(node, spec, name) if is_coded and is_float(node) else None

    def _as_state(self, node: Node, x: Node, grid: QuantParams | None) -> Any:
        builder = self.builder
        return builder.plain(x) if grid is None else builder.on_grid(x, grid, builder.names.within(node, "state")).ref
