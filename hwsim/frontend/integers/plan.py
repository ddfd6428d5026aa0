"""Which operations of a network the non-linear unit takes. It is settled before calibration, which needs to know."""

from collections.abc import Callable
from functools import cached_property

from torch.fx import Node

from hwsim.frontend import operators as ops
from hwsim.frontend.integers.patterns import Masking, NormPattern, Pointwise, find_maskings, find_norms, find_pointwise
from hwsim.frontend.integers.tflite_patterns import Pattern, find_operators
from hwsim.frontend.network import Network, module_path
from hwsim.frontend.operators import is_float, kind
from hwsim.spec import Spec
from hwsim.spec.sections import Approximation, Nonlinear

_LOOK_UPS = ("embedding", "index", "index_select", "gather")
EXTREMES = ("amax", "amin", "argmax", "argmin")
_ARITHMETIC = {"add", "sub", "mul", "neg", "cat", "where", "maximum", "minimum", *EXTREMES}
_MOVES = {*ops.MOVE_NAMES, "_to_copy", "constant_pad_nd", "slice_scatter"} - {"embedding"}
_MASK_BUILDING = _ARITHMETIC | ops.CLAMPS | _MOVES


class NonlinearPlan:
    def __init__(self, network: Network, spec: Spec) -> None:
        self.network, self.spec = network, spec
        self.functions: dict[Node, NormPattern | Pointwise] = {}
        """The norms and pointwise functions, by the node that has the result."""
        self.inner: set[Node] = set()
        """The other nodes of those functions."""
        self.softmaxes: set[Node] = set()
        self.maskings: dict[Node, Masking] = {}
        self.masks: set[Node] = set()
        """Floats that serve only as what is added to scores."""
        self.arithmetic: set[Node] = set()
        """Sums, products and the like, which take codes even if an operand has to be quantized for them."""
        self.computed: set[Node] = set()
        """The tensors that depend on the inputs through operations that never build a mask."""
        self.tables: set[Node] = set()
        """Look-ups in a constant, which is stored as codes."""
        self.is_used = spec.nonlinear.works_on_codes or any("nonlinear.method" in dict(x.settings) for x in spec.layers)
        if self.is_used:
            self._fill()
        self.tflite: dict[Node, Pattern] = {}
        """The functions that become TFLite's operators if their inputs are codes, by each of their nodes."""
        if spec.nonlinear.method is Approximation.TFLITE or self.is_used:
            self._find_tflite_operators()

    @cached_property
    def from_input(self) -> set[Node]:
        """The nodes that depend on the inputs' elements, and not only on their shapes."""
        return self._following(lambda node: node in self.network.inputs)

    @property
    def tensors(self) -> set[Node]:
        """The tensors that the unit reads or writes."""
        others = self.softmaxes | self.arithmetic | set(self.maskings)
        read = {x for node in others for x in node.all_input_nodes} | {one.source for one in self.functions.values()}
        results = {*self.functions, *(pattern.nodes[-1] for pattern in self.tflite.values())}
        return (read | others | results) - self.masks

    def _following(self, is_start: Callable[[Node], bool]) -> set[Node]:
        found: set[Node] = set()
        for node in self.network.graph.nodes:
            if is_start(node) or (kind(node) not in ops.SIZES and not found.isdisjoint(node.all_input_nodes)):
                found.add(node)
        return found

    def takes(self, node: Node) -> bool:
        return node in self.functions or node in self.inner or node in self.maskings

    def _is_no_mask(self, node: Node) -> bool:
        if node not in self.from_input or node.op == "placeholder" or not is_float(node):
            return False
        is_square = kind(node) == "mul" and node.args[0] is node.args[1]
        is_look_up = kind(node) in _LOOK_UPS and node.args[0] in self.network.constants
        return is_square or is_look_up or kind(node) not in _MASK_BUILDING

    def _unit(self, node: Node, label: str) -> Nonlinear:
        return self.spec.for_layer(f"{module_path(node)}.{label}".lstrip("."), "").nonlinear

    def _works_on_codes(self, node: Node, label: str) -> bool:
        return self._unit(node, label).works_on_codes

    def _find_tflite_operators(self) -> None:
        free = {node for node in self.from_input if not self.takes(node)}
        for pattern in find_operators(self.network, free - self.masks):
            is_chosen = self._unit(pattern.nodes[-1], pattern.name).method is Approximation.TFLITE
            if is_chosen and free.issuperset(pattern.nodes):
                free.difference_update(pattern.nodes)
                self.tflite |= dict.fromkeys(pattern.nodes, pattern)

    def _fill(self) -> None:
        network, nodes = self.network, [node for node in self.network.graph.nodes if node in self.from_input]
        self.computed = computed = self._following(self._is_no_mask)
        self.softmaxes = {
            node for node in nodes if kind(node) in ops.SOFTMAXES and self._works_on_codes(node, "softmax")
        }
        for node in self.softmaxes:
            self.maskings |= find_maskings(network, node.args[0], computed)
        for node in reversed(nodes):
            if all(user in self.masks or self._is_added_by(node, user) for user in ops.consumers(node)):
                self.masks.update({node} - computed)
        free = set(nodes) - self.masks - set(self.maskings)

        def claim(found: NormPattern | Pointwise) -> None:
            if free.issuperset(found.nodes):
                free.difference_update(found.nodes)
                if self._works_on_codes(found.nodes[-1], found.label):
                    self.functions[found.nodes[-1]] = found
                    self.inner.update(found.nodes[:-1])

        for norm in find_norms(network):
            claim(norm)
        for function in [*find_pointwise(network, free)]:
            claim(function)
        for node in (x for x in free if is_float(x) or kind(x) in EXTREMES):
            if kind(node) in _LOOK_UPS and node.args[0] in network.constants and self._works_on_codes(node, kind(node)):
                self.tables.add(node)
            elif kind(node) in _ARITHMETIC and self._works_on_codes(node, kind(node)):
                self.arithmetic.add(node)

    def _is_added_by(self, node: Node, user: Node) -> bool:
        return user in self.maskings and self.maskings[user].other is node
