"""Mixtures of experts. In the network an expert is a `nonzero`, operations on the rows that it picks, and `index_put`.

A hand-written loop over experts has that form already. transformers' experts are given it as they are exported.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn import functional

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.frontend.network import Network, evaluate, module_path
from hwsim.frontend.operators import PRODUCTS, arguments, depends_on_values, insert, kind, shape_of
from hwsim.graph.control import STAND_IN_ROWS, Rows

aten = torch.ops.aten
LOOP_OVER_EXPERTS = (
    "write a mixture of experts as `for e, expert in enumerate(experts)`, with `rows, slot = torch.where(chosen == e)` "
    "and `out.index_add_(0, rows, ...)`, and without a test for empty rows"
)
_IMPLEMENTATION = "hwsim"


@torch.library.custom_op("hwsim::any_expert", mutates_args=())
def _any_expert(chosen: Tensor, count: int) -> Tensor:
    """An expert's number. One expert is exported for all, since exporting hundreds would take minutes."""
    raise NotImplementedError


@torch.library.custom_op("hwsim::part_of_expert", mutates_args=())
def _part_of_expert(stacked: Tensor, expert: Tensor) -> Tensor:
    raise NotImplementedError


_any_expert.register_fake(lambda chosen, count: chosen.new_empty(()))
_part_of_expert.register_fake(lambda stacked, expert: stacked.new_empty(stacked.shape[1:]))


def _run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An implementation of transformers' interface for experts."""
    expert = _any_expert(top_k_index, len(module.down_proj))

    def project(x: Tensor, name: str) -> Tensor:
        weight = _part_of_expert(getattr(module, name), expert)
        bias = _part_of_expert(getattr(module, f"{name}_bias"), expert) if module.has_bias else None
        return functional.linear(x, weight.transpose(0, 1) if module.is_transposed else weight, bias)

    token, slot = torch.nonzero(top_k_index == expert).unbind(1)
    x = hidden_states[token]
    x = module._apply_gate(project(x, "gate_up_proj")) if module.has_gate else module.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        x = module._apply_post_expert_norm(x, top_k_index[token, slot])
    return torch.zeros_like(hidden_states).index_put([token], x * top_k_weights[token, slot].unsqueeze(1), True)


@contextmanager
def exportable_experts(model: torch.nn.Module) -> Iterator[None]:
    """Make transformers' experts use our implementation. The check against the model runs their own."""
    experts: list[Any] = [x for x in model.modules() if hasattr(x, "_apply_gate") and hasattr(x, "has_gate")]
    own = [(module.config, module.config._experts_implementation) for module in experts]
    if experts:
        sys.modules["transformers.integrations.moe"].ExpertsInterface.register(_IMPLEMENTATION, _run_experts)
    try:
        for config, _ in own:
            config._experts_implementation = {"": _IMPLEMENTATION}  # The empty key leaves sub-configs as they are.
        yield
    finally:
        for config, implementation in own:
            config._experts_implementation = {"": implementation}


def expand_experts(network: Network) -> None:
    """Drop torch's checks on numbers of rows, and copy each exported expert once for each that it stands for."""
    graph = network.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if depends_on_values(node.args[0]):
            graph.erase_node(node)
    for anchor in graph.find_nodes(op="call_function", target=torch.ops.hwsim.any_expert.default):
        template, [end] = _region(anchor)
        total, path = end.all_input_nodes[0], module_path(anchor)
        for number in range(anchor.args[1]):
            copies: dict[Any, Any] = {anchor: number, end.args[0]: total}
            for node in (*template, end):
                copies[node] = _copy_for_expert(network, node, copies, end, path, number)
            total = copies[end]
        end.replace_all_uses_with(total)
        for node in reversed([anchor, *template, end]):
            graph.erase_node(node)


def _copy_for_expert(network: Network, node: Node, copies: dict[Any, Any], end: Node, path: str, number: int) -> Node:
    """The copy lies in the module `path`.`number`, as it would in a ModuleList."""

    def within(name: str) -> str:
        return f"{path}.{number}.{name.removeprefix(path).lstrip('.')}".strip(".")

    if kind(node) == "part_of_expert":
        stacked = node.all_input_nodes[0]
        if stacked not in network.constants:
            raise ModelError(f"the experts of {path} compute their weights; remove the pruning or parametrization")
        part = network.add_constant(network.constants[stacked][number], stacked)
        network.sources[part] = within(network.sources[stacked])
        return part
    with network.graph.inserting_before(end):
        copy = network.graph.node_copy(node, lambda x: copies.get(x, x))
    copy.meta["nn_module_stack"] = {"": (within(module_path(node)), None)}
    if copy.target is aten.eq.Tensor and isinstance(copy.args[1], int):
        copy.target = aten.eq.Scalar
    return copy


def _region(opener: Node) -> tuple[list[Node], list[Node]]:
    """The nodes that depend on the opener, in order, and the `index_put`s that store them in a tensor from outside."""
    inside, ends, waiting = set[Node](), set[Node](), [*opener.users]
    while waiting:
        if (node := waiting.pop()) in inside:
            continue
        if kind(node) == "index_put" and not depends_on_values(node):
            ends.add(node)
            continue
        inside.add(node)
        if kind(opener) != "nonzero" or depends_on_values(node):
            waiting += node.users
    return sorted(inside), sorted(ends)


def find_experts(network: Network) -> None:
    """Give every mask that picks rows one `nonzero`, and check its region."""
    if not any(node.meta.get("unbacked_bindings") for node in network.graph.nodes):
        return
    _index_by_positions(network)
    seen: set[Node] = set()
    for opener in _openers(network):
        inside, ends = _region(opener)
        leaks = [x for x in inside if not depends_on_values(x) or kind(x) in ("nonzero", "begin_loop")]
        leaks += [x for x in ends if None in x.args[1] or set(inside).isdisjoint(x.args[1])]  # type: ignore[operator, arg-type]
        if leak := next(iter([*leaks, *seen.intersection(inside + ends)]), None):
            what = "the result" if leak.op == "output" else f"{leak.target} in {module_path(leak) or 'the model'}"
            raise ModelError(
                f"{what} takes a number of rows that depends on a tensor's values; replace boolean indexing with "
                f"torch.where, or {LOOP_OVER_EXPERTS}"
            )
        seen.update(inside + ends)
        for node in (opener, *inside):
            node.meta.pop("unbacked_bindings", None)


def note_routing(network: Network, example: Sequence[Array]) -> None:
    """Note the share of the example that each expert gets, for a report that is asked for before any run."""

    def note_share(node: Node, values: Mapping[Node, Any]) -> Any:
        if kind(node) == "nonzero":
            node.meta["share"] = float((values[node.all_input_nodes[0]] != 0).double().mean())
        return evaluate(node, values)

    if _openers(network):
        network.run(example[: len(network.inputs)], evaluator=note_share)  # A cache's length is no input.


def _openers(network: Network) -> list[Node]:
    return list(network.graph.find_nodes(op="call_function", target=aten.nonzero.default))


def _index_by_positions(network: Network) -> None:
    """Rewrite x[mask] and x[mask] = y. A mask that the model works out twice is the same mask."""
    firsts, same, positions = dict[str, Node](), dict[Node, Node](), dict[Node, Node]()

    def is_mask(x: Any) -> bool:
        return isinstance(x, Node) and x.meta["val"].dtype == torch.bool and x not in network.constants

    def by_axis(mask: Node, user: Node) -> list[Node]:
        if same[mask] not in positions:
            positions[same[mask]] = insert(user, aten.nonzero.default, mask)
        return [insert(user, aten.select.int, positions[same[mask]], 1, axis) for axis in range(len(shape_of(mask)))]

    for node in list(network.graph.nodes):
        same[node] = firsts.setdefault(str((node.target, map_arg((node.args, node.kwargs), same.get))), node)
        if kind(node) == "nonzero":
            if (first := positions.setdefault(same[node.all_input_nodes[0]], node)) is not node:
                node.replace_all_uses_with(first)
                network.graph.erase_node(node)
        elif kind(node) == "index" or (kind(node) == "index_put" and depends_on_values(node.args[2])):
            indices = [by_axis(x, node) if is_mask(x) else [x] for x in arguments(node)["indices"]]
            node.update_arg(1, [x for part in indices for x in part])


def expert_regions(network: Network) -> dict[Node, Node]:
    """For each node of an expert, its `index_put`s included, the `nonzero` that picks its rows."""
    return {node: opener for opener in _openers(network) for part in _region(opener) for node in part}


def ends_region(node: Node, regions: Mapping[Node, Node]) -> bool:
    return node in regions and not depends_on_values(node)


class WithStandIns:
    """Evaluates the network so that every expert sees enough tokens to be calibrated on. Its results are unchanged."""

    def __init__(self, network: Network) -> None:
        self._regions, self._rows = expert_regions(network), dict[Node, Rows]()
        self._lacking = {opener: STAND_IN_ROWS for node, opener in self._regions.items() if kind(node) in PRODUCTS}

    def __call__(self, node: Node, values: Mapping[Node, Any]) -> Any:
        if node in self._lacking:
            rows = self._rows[node] = Rows.of(values[node.all_input_nodes[0]].numpy(), self._lacking[node])
            self._lacking[node] -= len(rows.positions)
            return torch.from_numpy(rows.positions)
        if ends_region(node, self._regions) and self._regions[node] in self._rows:
            given: Any = map_arg(tuple(arguments(node).values()), lambda x: values[x].numpy())
            return torch.from_numpy(self._rows[self._regions[node]].put(*given))
        return evaluate(node, values)
