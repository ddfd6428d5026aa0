"""Finding functions of one tensor, such as GELU, whether they are one operator or spelled out."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from hwsim.frontend import operators as ops
from hwsim.frontend.network import Network, evaluate
from hwsim.frontend.operators import consumers, is_float, kind, shape_of
from hwsim.graph.plain import ARITHMETIC

_POINTWISE = (
    set(ARITHMETIC) | ops.FUNCTIONS | ops.CLAMPS
    | {"pow", "where", "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not", "_to_copy"}
)  # fmt: skip
_NAMED: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Pointwise:
    source: Node
    nodes: tuple[Node, ...]
    """All that it replaces. The last has its result."""
    network: Network

    def __call__(self, x: Tensor) -> Tensor:
        values = self.network.constants | {self.source: x}
        for node in self.nodes:
            values[node] = evaluate(node, values)
        result: Tensor = values[self.nodes[-1]].reshape(-1)
        return result

    def named(self) -> tuple[str, float] | None:
        """The well-known function of which it is a multiple, and the factor."""
        far = torch.logspace(1, 5, 64, dtype=torch.float32)
        x = torch.cat([torch.linspace(-10, 10, 1024, dtype=far.dtype), far, -far, far.new_tensor([2.0])])
        own = self(x)
        for name, function in _NAMED.items():
            factor = float(f"{float(own[-1] / function(x[-1])):.5g}")
            if factor > 0 and torch.allclose(own / factor, function(x), _TOLERANCE, _TOLERANCE):
                return name, factor
        return None

    @property
    def label(self) -> str:
        name = (self.named() or (kind(self.nodes[0]) if len(self.nodes) == 1 else "activation", 1))[0]
        return name.removesuffix("_tanh")


def find_pointwise(network: Network, candidates: Collection[Node]) -> Iterator[Pointwise]:
    """Each runs from the last tensor that it needs to its last step that the elementwise unit could not take."""
    operands = {
        node: found for node in network.graph.nodes if node in candidates and (found := _operands(network, node))
    }
    taken: set[Node] = set()
    for node in operands:
        if node in taken or not _needs_a_table(network, node):
            continue
        starts = sorted(_ancestors(node, operands, taken), reverse=True)
        regions = [region for start in starts for region in _regions(network, start, operands) if node in region[1]]
        if regions:
            source, nodes = max(regions, key=lambda region: region[1][-1])
            taken.update(nodes)
            yield Pointwise(source, nodes, network)


def _operands(network: Network, node: Node) -> list[Node]:
    """The tensors of a node that is pointwise, with single numbers for its constants; nothing for any other."""
    if kind(node) not in _POINTWISE:
        return []
    tensors = [x for x in node.all_input_nodes if x not in network.constants]
    are_numbers = all(
        torch.as_tensor(network.constants[x]).numel() == 1 for x in node.all_input_nodes if x not in tensors
    )
    are_alike = all(isinstance(x.meta.get("val"), Tensor) and shape_of(x) == shape_of(node) for x in tensors)
    return tensors if are_numbers and are_alike else []


def _needs_a_table(network: Network, node: Node) -> bool:
    if not is_float(node):
        return False
    if kind(node) == "mul":
        return all(isinstance(network.resolved(x), Node) for x in node.args)
    if kind(node) == "div":
        return isinstance(network.resolved(node.args[1]), Node) or bool(node.kwargs.get("rounding_mode"))
    return kind(node) not in ("add", "sub", "neg") and ops.clamp_bounds(node) is None


def _ancestors(node: Node, operands: dict[Node, list[Node]], taken: set[Node]) -> set[Node]:
    found, waiting = set[Node](), [node]
    while waiting:
        fresh = set(operands[waiting.pop()]) - found
        found |= fresh
        waiting += [x for x in fresh if x in operands and x not in taken]
    return found


def _regions(
    network: Network, start: Node, operands: dict[Node, list[Node]]
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """The functions of `start` alone whose inner values nothing else reads."""
    needs, waiting = {start: set[Node]()}, list(start.users) if is_float(start) else []
    while waiting:
        node = waiting.pop()
        if node in needs or node not in operands or not all(x in needs for x in operands[node]):
            continue
        needs[node] = region = {node}.union(*(needs[x] for x in operands[node]))
        waiting += node.users
        if _needs_a_table(network, node) and all(set(x.users) <= region for x in region - {node}) and consumers(node):
            yield start, tuple(sorted(region))
