"""The float network: an exported graph with its constants worked out, its shared weights and its layers' names."""

import dataclasses
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from hwsim.arith.arrays import Array, locate
from hwsim.errors import ModelError
from hwsim.formats import QTensor
from hwsim.frontend.calls import to_torch
from hwsim.frontend.operators import (
    CONVOLUTIONS,
    PRODUCTS,
    RESHAPES,
    SOFTMAXES,
    arguments,
    feeds_softmax,
    kind,
    shape_of,
)
from hwsim.graph.control import Loop
from hwsim.graph.program import Axis, Input
from hwsim.spec.sections import Tensors

Evaluator = Callable[[Node, Mapping[Node, Any]], Any]
Change = Callable[[Tensor], Tensor]
_PARAMETRIZED = re.compile(r"parametrizations\.(\w*weight)\..*")
# Pruning, weight norm, parametrizations and torch.ao keep a layer's weights under other names.
_WEIGHT_SUFFIX = re.compile(
    r"(\.|^)(parametrizations|_packed_params|_packed_weight_\d+)\..*|[._]?weight(_orig|_mask|_g|_v)?$"
)
_LOOP_PARTS: dict[str, Any] = {
    "begin_loop": Loop.begin,
    "loop_position": lambda loop: torch.tensor([loop.position]),
    "carried": Loop.carried,
    "end_loop": Loop.following,
    "last_turn": lambda end, x: x,
    "stack_turns": lambda end, x, slot, axis, length: torch.stack(end.outputs(slot), axis),
}


def evaluate(node: Node, values: Mapping[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return _LOOP_PARTS.get(kind(node), node.target)(*args, **kwargs)


def in_running_order(nodes: Sequence[Node], values: dict[Node, Any]) -> Iterator[Node]:
    """The nodes, with those of a loop once for each turn. The caller puts each one's result into `values`."""
    place = 0
    while place < len(nodes):
        yield (node := nodes[place])
        if kind(node) == "end_loop" and values[node].goes_on:
            begin = node.all_input_nodes[0]
            values[begin], place = values[node], nodes.index(begin)
        place += 1


def loop_regions(nodes: Iterable[Node]) -> dict[Node, Node]:
    """For each node in a loop, the loop's `begin_loop`, which is not in it."""
    found, begin = {}, None
    for node in nodes:
        if begin is not None:
            found[node] = begin
        begin = node if kind(node) == "begin_loop" else None if kind(node) == "end_loop" else begin
    return found


def last_needed(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the values that can be dropped once it has run. What a loop reads outlasts all its turns."""
    in_loops, read, last = loop_regions(nodes), list[Node](), dict[Node, Node]()
    for node in nodes:
        read += node.all_input_nodes
        if node not in in_loops:
            last |= dict.fromkeys(read, node)
            read = []
    dead = defaultdict[Node, list[Node]](list)
    for value, node in last.items():
        dead[node].append(value)
    return dead


@dataclass
class Network:
    graph: Graph
    inputs: list[Node]
    """The placeholders of the call's tensors."""
    constants: dict[Node, Any]
    output_spec: Any
    ranges: Mapping[Any, Any]
    """The lengths that each free axis may have."""
    sources: dict[Node, str] = field(default_factory=dict)
    """The parameter that a constant is, or was made from."""
    codes: dict[Node, tuple[Tensor, ...]] = field(default_factory=dict)
    """For weights that came quantized: integers, scales and zero points, all of the weights' shape."""
    chosen_weights: dict[Node, QTensor] = field(default_factory=dict)
    """By layer, in torch's layout: the codes that a method or training chose."""
    chosen_scales: dict[tuple[Node, Tensors], tuple[float, int]] = field(default_factory=dict)
    """By activation and settings: the scale and zero point that a method or training chose."""
    notes: list[str] = field(default_factory=list)
    epsilon: float = 0.0
    """The epsilon of the coarsest float type that the model computes in. The network computes in float32 throughout."""
    odd_lengths: Collection[int] = ()
    """Lengths for which the model may take another path, so that its axes could not be left free."""
    other_sizes: tuple[Any, ...] | None = None
    """As in `Input`, for a network whose one input is an image."""
    changes_parameters: bool = False
    """Whether the model writes to a parameter as it runs, as one that clips its weights does."""

    @classmethod
    def of(cls, program: ExportedProgram) -> "Network":
        graph, signature = program.graph, program.graph_signature
        network = cls(graph, [], {}, program.call_spec.out_spec, program.range_constraints)
        stored = {**program.state_dict, **program.constants}
        for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT and isinstance(node.meta.get("val"), Tensor):
                network.inputs.append(node)
            elif spec.kind is InputKind.USER_INPUT:
                network.constants[node] = spec.arg.value
            elif isinstance(tensor := stored.get(spec.target or ""), Tensor):
                network.constants[node], network.sources[node] = tensor.detach(), str(spec.target)
                if node.users and tensor.is_floating_point() and tensor.isnan().any():
                    values, (layer, _, name) = tensor.detach().numpy(), str(spec.target).rpartition(".")
                    raise ModelError(f"layer {layer or '(the model itself)'}: {locate(values != values, values, name)}")
            else:
                raise ModelError(f"the model holds {spec.target}, which is not a tensor")

        output, kept = graph.output_node(), []
        for value, spec in zip(output.args[0], signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                kept.append(value)
            elif spec.kind is OutputKind.BUFFER_MUTATION and not str(spec.target).endswith("num_batches_tracked"):
                raise ModelError(
                    f"the model changes its buffer {spec.target} as it runs; a program keeps no state, "
                    "so export it in eval mode, or pass the state in and out"
                )
        output.args = (tuple(kept),)
        network.changes_parameters = any(x.kind is OutputKind.PARAMETER_MUTATION for x in signature.output_specs)
        dtypes: set[Any] = {getattr(node.meta.get("val"), "dtype", None) for node in graph.nodes}
        network.epsilon = max((torch.finfo(x).eps for x in dtypes & {torch.float16, torch.bfloat16}), default=0.0)
        return network

    @property
    def outputs(self) -> tuple[Any, ...]:
        return tuple(self.graph.output_node().args[0])  # type: ignore[arg-type]

    def resolved(self, argument: Any) -> Any:
        """An argument's value if it is a constant, and else the argument."""
        return self.constants.get(argument, argument) if isinstance(argument, Node) else argument

    def add_constant(self, value: Tensor, like: Node) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(f"{like.name}_folded")
        node.meta["val"], self.constants[node] = value, value
        if like in self.sources:
            self.sources[node] = self.sources[like]
        return node

    def change_constant(self, users: Sequence[Node], position: int, value: Tensor) -> None:
        """Give these nodes one new constant as their argument at this position. Other users keep the old one."""
        old: list[Any] = [user.args[position] for user in users]
        new = self.add_constant(value, old[0])
        for user, constant in zip(users, old, strict=True):
            user.update_arg(position, new)
            self.drop_if_unused(constant)

    def drop_if_unused(self, constant: Node) -> None:
        if not constant.users:
            self.graph.erase_node(constant)
            del self.constants[constant]
            self.codes.pop(constant, None)

    def copy(self) -> tuple["Network", dict[Node, Node]]:
        """A copy of the network that shares its tensors, and the new node for each old one."""
        graph, new = Graph(), dict[Node, Node]()
        graph.output(graph.graph_copy(self.graph, new))
        by_node: dict[str, Any] = {
            name: {new[node]: x for node, x in getattr(self, name).items() if node in new}
            for name in ("constants", "sources", "codes", "chosen_weights")
        }
        scales = {(new[node], settings): x for (node, settings), x in self.chosen_scales.items()}
        inputs, notes = [new[node] for node in self.inputs], [*self.notes]
        return dataclasses.replace(self, graph=graph, inputs=inputs, chosen_scales=scales, notes=notes, **by_node), new

    def run(
        self, inputs: Sequence[Array], watch: Callable[[Node, Any], None] | None = None, evaluator: Evaluator = evaluate
    ) -> list[Any]:
        """Evaluate the graph with torch. `watch` sees each value that is not a constant."""
        values = self.constants | {node: to_torch(x) for node, x in zip(self.inputs, inputs, strict=True)}
        dead = last_needed(nodes := list(self.graph.nodes))
        with torch.no_grad():
            for node in in_running_order(nodes, values):
                if node.op == "output" or node in self.constants:
                    continue
                if node.op == "call_function":
                    values[node] = evaluator(node, values)
                if watch is not None:
                    watch(node, values[node])
                for used in dead[node]:
                    del values[used]
        return list(map_arg(self.outputs, values.__getitem__))

    def input_specs(self, names: Sequence[str], batched: Sequence[bool]) -> tuple[Input, ...]:
        def axis(length: Any) -> int | Axis:
            if isinstance(length, int) or length.node.expr.is_Integer:
                return int(length)
            limits = self.ranges[length.node.expr]
            # torch reasons as if no free axis could have length 1, but its graphs mostly hold there too.
            least = int(limits.lower) if limits.lower > 2 else 1
            return Axis(str(length.node.expr), least, int(limits.upper) if limits.upper < 1 << 62 else None)

        def spec(name: str, node: Node, is_batched: bool) -> Input:
            example = node.meta["val"]
            shape = (*example.shape[:2], *shape_of(node)[2:]) if example.ndim == 4 else example.shape
            return Input(name, dtype_name(example.dtype), tuple(map(axis, shape)), is_batched, self.other_sizes)

        return tuple(spec(*parts) for parts in zip(names, self.inputs, batched, strict=True))

    def structure(self) -> Any:
        """The model's result as plain tuples, lists and dicts, with each leaf's position among the outputs."""
        markers = [torch.tensor(i) for i in range(len(self.outputs))]

        def plain(value: Any) -> Any:
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                value = dict(zip(value._fields, value, strict=True))
            elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
                value = vars(value)
            if isinstance(value, Mapping):
                return {key: plain(item) for key, item in value.items() if item is not None}
            if isinstance(value, Tensor):
                return int(value)
            items = [plain(item) for item in (value if isinstance(value, list | tuple) else pytree.tree_leaves(value))]
            return items if isinstance(value, list) else tuple(items)

        return plain(pytree.tree_unflatten(markers, self.output_spec))


def dtype_name(dtype: torch.dtype) -> str:
    """Floats off the array are always float32."""
    return "float32" if dtype.is_floating_point else str(dtype).removeprefix("torch.")


def run_nodes(
    nodes: Iterable[Node],
    values: dict[Node, Any],
    before: Mapping[tuple[Node, Node], Change],
    after: Mapping[Node, Change],
) -> None:
    """Add the nodes' results to `values`. `before` changes what one node gets from another, and `after` its result."""
    for node in in_running_order([x for x in nodes if x.op == "call_function" and x not in values], values):
        changed = {x: before[node, x](values[x]) for x in node.all_input_nodes if (node, x) in before}
        value = evaluate(node, ChainMap(changed, values))
        values[node] = after[node](value) if node in after else value


def weights_of(network: Network, layer: Node) -> Node | None:
    """The layer's constant operand. A product of two activations has none."""
    return next((x for x in layer.args[:2] if isinstance(x, Node) and x in network.constants), None)


def layers_sharing_weights(network: Network) -> Iterator[list[Node]]:
    """Groups of layers whose weights come from one parameter and are equal. Equal values alone do not tie layers."""
    by_source = defaultdict[object, list[tuple[Node, list[Node]]]](list)
    for layer in network.graph.nodes:
        if kind(layer) in PRODUCTS and layer not in network.constants and (weights := weights_of(network, layer)):
            groups = by_source[network.sources.get(weights, weights)]
            if group := next((layers for first, layers in groups if _are_equal(network, first, weights)), None):
                group.append(layer)
            else:
                groups.append((weights, [layer]))
    return (layers for groups in by_source.values() for _, layers in groups if len(layers) > 1)


def merge_shared_weights(network: Network) -> None:
    """Folding gives each use of a weight its own copy. This leaves one constant for all, and likewise for a bias."""
    for layers in layers_sharing_weights(network):
        kept: list[Node] = []
        for layer in layers:
            for own in (weights_of(network, layer), arguments(layer).get("bias")):
                if own is None or own not in network.constants:
                    continue
                first = next((x for x in kept if _are_equal(network, x, own)), None)
                if first is None:
                    kept.append(own)
                    continue
                layer.replace_input_with(own, first)
                network.drop_if_unused(own)


def _are_equal(network: Network, a: Node, b: Node) -> bool:
    left, right = ([network.constants[x], *network.codes.get(x, ())] for x in (a, b))
    return a is b or (len(left) == len(right) and all(map(torch.equal, left, right)))


def joined(groups: Iterable[Iterable[Node]]) -> dict[Node, tuple[Node, ...]]:
    """The group of each node, after groups that have a node in common have been joined."""
    found: dict[Node, tuple[Node, ...]] = {}
    for group in groups:
        members = tuple(dict.fromkeys(x for node in group for x in found.get(node, (node,))))
        found |= dict.fromkeys(members, members)
    return found


def module_path(node: Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1] if paths and not paths[-1].startswith("_empty_nn_module") else ""
    return str(path).partition("@")[0]


class Names:
    """A layer takes its module's path. Other operations add their own name; repeats get :2, :3 and so on."""

    def __init__(self, network: Network) -> None:
        self._taken: Counter[str] = Counter()
        products = [node for node in network.graph.nodes if kind(node) in PRODUCTS]
        self.layers = {node: self.unique(_layer_name(network, node)) for node in products}

    def unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name}:{self._taken[name]}"

    def within(self, node: Node, label: str) -> str:
        """An operation's name within its module, before it is made unique."""
        return f"{module_path(node) if node.op != 'placeholder' else node.name}.{label}".lstrip(".")


def _layer_name(network: Network, node: Node) -> str:
    path = module_path(node)
    weights = next((x for x in node.all_input_nodes if x in network.constants), None)
    if weights is None:
        source = node.all_input_nodes[0]
        while kind(source) in RESHAPES or "quantize" in kind(source):
            source = source.all_input_nodes[0]
        label = "context" if kind(source) in SOFTMAXES else "scores" if feeds_softmax(node) else "matmul"
        return f"{path}.{label}".lstrip(".")
    # A module that uses its child's weights directly, as nn.MultiheadAttention does, is told apart by them.
    owner = _WEIGHT_SUFFIX.sub("", _PARAMETRIZED.sub(r"\1", network.sources.get(weights, path)))
    is_inside = owner.startswith(f"{path}." if path else "") and "_frozen_param" not in owner
    return (owner if is_inside else path) or ("conv" if kind(node) in CONVOLUTIONS else "linear")
