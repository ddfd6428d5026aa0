"""The nodes of a language model's float network from which lowering makes a cache.

The float network has no cache, so calibration and training see an ordinary graph. Some of its nodes have a `Role`.
"""

import operator
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.errors import ModelError
from hwsim.frontend.network import Network
from hwsim.frontend.operators import consumers

CACHED = "hwsim_cached_tokens"
"""An input for the export alone. Its length stands for the number of cached tokens, which thereby stays a symbol."""


class Role(StrEnum):
    CACHED_TOKENS = "cached_tokens"
    """The number of tokens in the cache. It is 0 in the float network."""
    POSITIONS = "positions"
    """The positions of the call's tokens."""
    KEY_POSITIONS = "key_positions"
    """The positions of the cached tokens too."""
    WANTED = "wanted"
    """The tokens whose logits are computed."""
    SCORES = "scores"
    CONTEXT = "context"
    """Self-attention's products, whose right operands are cached."""
    CROSS_SCORES = "cross_scores"
    CROSS_CONTEXT = "cross_context"
    """Cross-attention's products, whose right operands come from the encoder."""
    HISTORY = "history"
    """The zeros before a causal convolution's input, in whose place the program has the last cached inputs."""
    STATE = "state"
    """A scan, which the program starts from the cached state."""
    PLACEHOLDER = "placeholder"
    """Zeros that stand for cached tokens during the export, and are then removed."""


@torch.library.custom_op("hwsim::mark", mutates_args=())
def _mark(x: Tensor, role: str) -> Tensor:
    return x.clone()


_mark.register_fake(lambda x, role: torch.empty_like(x))


def role_of(node: Node) -> Role | None:
    role: Role | None = node.meta.get("role")
    return role


def absorb_marks(network: Network) -> None:
    """A mark carries a role through torch.export, and then hands it to the node before it."""
    graph = network.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.hwsim.mark.default):
        source, role = node.args
        node.replace_all_uses_with(source)
        graph.erase_node(node)
        if role == Role.PLACEHOLDER:
            for reader in consumers(source):
                reader.replace_input_with(source, source.args[0])
        else:
            source.meta["role"] = Role(role)
    if network.inputs and network.inputs[-1].name.endswith(CACHED):
        _remove_cached_input(network)


def _remove_cached_input(network: Network) -> None:
    """Its length becomes n − n, for the length n of an input. A literal 0 would be folded into other constants."""
    graph, cached = network.graph, network.inputs.pop()
    if str(cached.meta["val"].shape[0]).isdigit():
        raise ModelError("it does not export for any number of cached tokens")
    for size in list(cached.users):
        with graph.inserting_before(size):
            length = graph.call_function(torch.ops.aten.sym_size.int, (network.inputs[-1], 1))
        length.meta["val"] = network.inputs[-1].meta["val"].shape[1]
        size.target, size.args, size.meta["role"] = operator.sub, (length, length), Role.CACHED_TOKENS
    graph.erase_node(cached)


@dataclass
class Pass:
    """What the layers share during one call of a model."""

    start: Any = 0
    """The number of cached tokens. During an export it may be a symbol."""
    past: list[Tensor] = field(default_factory=list)
    """What the call before this one kept. Only a trial of the cache has any."""
    is_cached: bool = True
    kept: list[Tensor] = field(default_factory=list)

    def marked(self, x: Tensor, role: Role) -> Tensor:
        return _mark(x, role.value) if self.is_cached else x

    def earlier(self) -> Tensor | None:
        """The earlier call's version of the tensor that is kept next."""
        return self.past[len(self.kept)] if self.past else None

    def extended(self, x: Tensor) -> Tensor:
        """Keys or values after the cached ones."""
        if (before := self.earlier()) is not None:
            x = torch.cat([before, x], -2)
        elif isinstance(self.start, torch.SymInt):
            x = self.marked(torch.constant_pad_nd(x, (0, 0, self.start, 0)), Role.PLACEHOLDER)
        self.kept.append(x)
        return x


current_pass: ContextVar[Pass] = ContextVar("pass")
