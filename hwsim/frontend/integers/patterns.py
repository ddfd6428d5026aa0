"""Finding norms, pointwise functions and attention masks in a graph, as single operators or spelled out."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from hwsim.frontend import operators as ops
from hwsim.frontend.folding import affine_parts
from hwsim.frontend.network import Network, evaluate
from hwsim.frontend.operators import arguments, consumers, is_float, kind, only_consumer, shape_of
from hwsim.graph.nonlinear import MASK_LEVEL
from hwsim.graph.plain import ARITHMETIC

_ONE, _ZERO = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
_TOLERANCE = 2e-5


@dataclass(frozen=True)
class NormPattern:
    source: Node
    nodes: tuple[Node, ...]
    """All the nodes that it replaces. The last has its result."""
    axes: int
    subtracts_mean: bool
    epsilon: float
    weight: Tensor = _ONE
    bias: Tensor = _ZERO

    @property
    def label(self) -> str:
        return "layer_norm" if self.subtracts_mean else "rms_norm"


def find_norms(network: Network) -> Iterator[NormPattern]:
    for node in network.graph.nodes:
        if norm := _operator(network, node) or _spelled_out(network, node):
            yield _with_affine(network, norm)


def _operator(network: Network, node: Node) -> NormPattern | None:
    if kind(node) != "layer_norm":
        return None
    given = arguments(node)
    weight, bias = (network.resolved(given[key]) for key in ("weight", "bias"))
    if isinstance(weight, Node) or isinstance(bias, Node):
        return None
    parts = _ONE if weight is None else weight.double(), _ZERO if bias is None else bias.double()
    return NormPattern(given["input"], (node,), len(given["normalized_shape"]), True, given["eps"], *parts)


def _last_axes(total: Any, name: str = "mean") -> int:
    """How many last axes a mean or a sum is over; 0 for any other node."""
    if kind(total) != name or not arguments(total).get("keepdim"):
        return 0
    rank = len(shape_of(total))
    axes = sorted(axis % rank for axis in arguments(total)["dim"] or ())
    return len(axes) if axes == list(range(rank - len(axes), rank)) else 0


def _centred(x: Any, axes: int) -> Node | None:
    """The tensor of which x is the distance from its mean."""
    is_centred = kind(x) == "sub" and not x.kwargs and _last_axes(x.args[1]) == axes and x.args[1].args[0] is x.args[0]
    return x.args[0] if is_centred else None


def _is_power(network: Network, node: Any, exponent: float) -> bool:
    if kind(node) != "pow":
        return kind(node) == {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent, "mul") and len(set(node.args)) == 1
    given = network.resolved(node.args[1])
    return not isinstance(given, Node) and bool((torch.as_tensor(given) == exponent).all())


def _spelled_out(network: Network, total: Node) -> NormPattern | None:
    """x / √(a·Σx² + ε), where x may be a tensor less its own mean, which the model may work out twice."""
    square: Any = total.args[0] if (axes := _last_axes(total) or _last_axes(total, "sum")) else None
    if not _is_power(network, square, 2) or only_consumer(square) is not total:
        return None
    x, nodes, epsilon = square.args[0], {square, total}, 0.0
    share = 1.0 if kind(total) == "mean" else float(math.prod(shape_of(x)[-axes:]))
    if kind(total) == "sum" and not all(isinstance(n, int) for n in x.meta["val"].shape[-axes:]):
        return None
    root: Any = only_consumer(total)
    while root and (parts := affine_parts(network, root)) and parts[1].numel() == parts[2].numel() == 1:
        nodes.add(root)
        share, epsilon, root = share * float(parts[1]), epsilon * float(parts[1]) + float(parts[2]), only_consumer(root)
    last: Any = root and only_consumer(root)
    if last is None or epsilon < 0 or share <= 0 or last.kwargs or len(last.all_input_nodes) != 2:
        return None
    [scaled] = (one for one in last.all_input_nodes if one is not root)
    multiplies = _is_power(network, root, -0.5) and kind(last) == "mul"
    if not (multiplies or (_is_power(network, root, 0.5) and kind(last) == "div" and last.args[1] is root)):
        return None
    if shape_of(last) != shape_of(x):
        return None
    nodes |= {root, last}
    settings = epsilon / share, _ONE / math.sqrt(share)
    if (source := _centred(x, axes)) is not None and source is _centred(scaled, axes):
        whole = nodes | {x, scaled, x.args[1], scaled.args[1]}
        if all(set(consumers(one)) <= whole for one in whole - {last}):
            return NormPattern(source, tuple(sorted(whole)), axes, True, *settings)
    return NormPattern(x, tuple(sorted(nodes)), axes, False, *settings) if scaled is x else None


def _with_affine(network: Network, norm: NormPattern) -> NormPattern:
    """Absorb the constant factors and offsets that follow the norm, and are the same for every row."""
    while (user := only_consumer(norm.nodes[-1])) and (parts := affine_parts(network, user)):
        if shape_of(user) != shape_of(norm.source) or any(n > 1 for x in parts[1:] for n in x.shape[: -norm.axes]):
            break
        factor, offset = (x.reshape(x.shape[-norm.axes :]) for x in parts[1:])
        norm = replace(norm, nodes=(*norm.nodes, user), weight=norm.weight * factor, bias=norm.bias * factor + offset)
    return norm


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


@dataclass(frozen=True)
class Pointwise:
    source: Node
    nodes: tuple[Node, ...]
    """All the nodes that it replaces. The last has its result."""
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
    """Find functions of one tensor, such as GELU. Each ends at its last step that needs a table."""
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


class Masking(NamedTuple):
    """The scores gain `other`; or, with `kept_if`, stay only where `other` has that value; or, with neither, pass."""

    scores: Node
    other: Any = None
    kept_if: bool | None = None


def find_maskings(network: Network, node: Any, computed: Collection[Node]) -> dict[Node, Masking]:
    """Walk back from softmax's input. `computed` holds the layers and all else that cannot be a mask."""
    if len(ops.consumers(node)) != 1:
        return {}
    if step := _masking(network, node, computed):
        return {node: step} | find_maskings(network, step.scores, computed)
    if kind(node) in ops.RESHAPES:
        return find_maskings(network, node.args[0], computed)
    if (parts := affine_parts(network, node)) and parts[1].ndim == 0 and parts[1] > 0 and not parts[2].any():
        return find_maskings(network, parts[0], computed)
    if kind(node) == "add" and not node.kwargs:  # A bias that the model computes may come after the mask.
        for scores, other in (node.args[:2], node.args[1::-1]):
            if isinstance(scores, Node) and (earlier := find_maskings(network, scores, computed)):
                return {node: Masking(scores, other)} | earlier
    return {}


def _removes(network: Network, argument: Any) -> bool:
    """Whether it is a constant so low that it stands for −∞."""
    if kind(argument) == "full":
        argument = argument.args[1]
    value = network.resolved(argument)
    return value is not None and not isinstance(value, Node) and bool((torch.as_tensor(value) <= MASK_LEVEL).all())


def _masking(network: Network, node: Node, computed: Collection[Node]) -> Masking | None:
    name, args = kind(node), list[Any](node.args)
    if name == "where":
        for kept_if, scores, fill in ((True, args[1], args[2]), (False, args[2], args[1])):
            if isinstance(network.resolved(scores), Node) and _removes(network, fill):
                return Masking(scores, args[0], kept_if)
    elif (bounds := ops.clamp_bounds(node)) is not None:
        return Masking(args[0]) if _removes(network, bounds[0]) and bounds[1] is None else None
    elif name in ("add", "maximum") and not node.kwargs:
        for scores, other in (args[:2], args[1::-1]):
            if scores in computed and other not in computed:
                if name == "add":
                    return Masking(scores, other) if ops.is_float(other) or not isinstance(other, Node) else None
                return Masking(scores) if _removes(network, other) else None
    return None
