"""Finding the functions that TFLite has an operator for."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from hwsim.frontend import operators as ops
from hwsim.frontend.folding import affine_parts
from hwsim.frontend.integers.patterns import Pointwise, find_pointwise
from hwsim.frontend.network import Network
from hwsim.frontend.operators import kind, only_consumer

_TOLERANCE = 1e-5
_Function = Callable[[Tensor], Tensor]


def _rounded_once(function: _Function) -> _Function:
    return lambda x: function(x.double()).float()


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * _rounded_once(torch.erfc)(x * -math.sqrt(0.5))


def _gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + _rounded_once(torch.tanh)(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


# Those that fill a table take the float32 steps that LiteRT takes.
FUNCTIONS: dict[str, _Function] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "abs": torch.abs,
    "rsqrt": torch.rsqrt,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "elu": _rounded_once(functional.elu),
    "exp": _rounded_once(torch.exp),
    "log": _rounded_once(torch.log),
}
OTHER = "activation"


class Pattern(NamedTuple):
    name: str
    sources: tuple[Node, ...]
    nodes: tuple[Node, ...]
    """All the nodes that it replaces. The last has its result."""
    function: _Function | None = None
    slope: float = 0.0


def find_operators(network: Network, candidates: Collection[Node]) -> Iterator[Pattern]:
    free = set(candidates)
    for node in network.graph.nodes:
        if node in free and (found := _softmax(node) or _prelu(network, node) or _squared_difference(node)):
            free.difference_update(found.nodes)
            yield found
    for function in find_pointwise(network, free):
        if [*map(kind, function.nodes)] != ["mul"]:  # A tensor times itself is a product.
            yield _identified(network, function)


def _softmax(node: Node) -> Pattern | None:
    return Pattern("softmax", (node.all_input_nodes[0],), (node,)) if kind(node) in ops.SOFTMAXES else None


def _prelu(network: Network, node: Node) -> Pattern | None:
    """where(x > 0, x, x·slopes), with constant slopes that came quantized or differ by channel."""
    if kind(node) != "where":
        return None
    test, x, product = list[Any](node.args)
    if kind(test) not in ("gt", "ge") or test.args != (x, 0) or kind(product) != "mul" or x not in product.args:
        return None
    slopes = product.args[product.args[0] is x]
    is_constant = slopes in network.codes or (slopes in network.constants and network.constants[slopes].numel() > 1)
    if not is_constant or only_consumer(test) is not node or only_consumer(product) is not node:
        return None
    return Pattern("prelu", (x, slopes), (test, product, node))


def _squared_difference(node: Node) -> Pattern | None:
    if kind(node) != "mul" or node.args[0] is not node.args[1]:
        return None
    difference: Any = node.args[0]
    if kind(difference) != "sub" or difference.kwargs or only_consumer(difference) is not node:
        return None
    are_tensors = all(map(ops.is_float, difference.args))
    return Pattern("squared_difference", difference.args, (difference, node)) if are_tensors else None


def _identified(network: Network, function: Pointwise) -> Pattern:
    """Name a function by its values. The constant factors after it may be a part of it, as hard-swish's 1/6 is."""
    far = torch.logspace(1, 4, 16, dtype=torch.float32)
    x = torch.cat([far.new_tensor([-1.0]), torch.linspace(-10, 10, 512, dtype=far.dtype), far, -far])
    while True:
        own = function(x)
        known = FUNCTIONS | {"leaky_relu": partial(functional.leaky_relu, negative_slope=(slope := -float(own[0])))}
        for name, candidate in known.items():
            if torch.allclose(own, candidate(x), _TOLERANCE, _TOLERANCE, equal_nan=True):
                return Pattern(name.removesuffix("_tanh"), (function.source,), function.nodes, candidate, slope)
        user = only_consumer(function.nodes[-1])
        parts = user and affine_parts(network, user)
        if user is None or not parts or parts[1].ndim or parts[2].ndim:
            return Pattern(OTHER, (function.source,), function.nodes, function)
        function = replace(function, nodes=(*function.nodes, user))
