"""Names for operations, from the modules that they came from."""

import re
from collections import Counter

from torch.fx import Node

from hwsim.frontend.network import Network
from hwsim.frontend.operators import CONVOLUTIONS, PRODUCTS, RESHAPES, SOFTMAXES, feeds_softmax, kind

_PARAMETRIZED = re.compile(r"parametrizations\.(\w*weight)\..*")
# Pruning, weight norm, parametrizations and torch.ao keep a layer's weights under other names.
_WEIGHT_SUFFIX = re.compile(
    r"(\.|^)(parametrizations|_packed_params|_packed_weight_\d+)\..*|[._]?weight(_orig|_mask|_g|_v)?$"
)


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
