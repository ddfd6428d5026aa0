"""Keeping the captures of hwsim's own models in the user's cache, since torch.export takes most of a short run.

A capture depends on code as well as on weights, so only a model whose code is part of this package can be kept.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from hwsim.errors import ignoring_warnings
from hwsim.frontend.calls import ModelCall, tensors_in
from hwsim.frontend.network import Network
from hwsim.frontend.operators import shape_of
from hwsim.graph.program import Program, Ref
from hwsim.io.writing import read_cached, write_cached

Captured = tuple[Network, Program]
_BY_NODE = ("constants", "sources", "codes")


def kept(name: str, model: torch.nn.Module, call: ModelCall, capture: Callable[[], Captured]) -> Captured:
    """A model has one file. It begins with a hash of its contents and of all that they depend on."""
    key, (digest, _, data) = _key(model, call), read_cached("captures", name).partition(b"\n")
    if digest != _digest(key, data):
        data = _flattened(*capture())
        write_cached("captures", name, _digest(key, data) + b"\n" + data)
    return _restored(data)  # The first run too, so that it is like every other.


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest().encode()


def _key(model: torch.nn.Module, call: ModelCall) -> bytes:
    tensors = [*model.state_dict().values(), *tensors_in(call)]
    versions = sys.version, torch.__version__, torch.version.git_version, np.__version__
    facts = versions, torch.backends.cpu.get_cpu_capability(), [(x.dtype, x.shape) for x in tensors], [*call.kwargs]
    return _digest(_sources(), repr(facts).encode(), *(x.numpy().tobytes() for x in tensors))


@cache
def _sources() -> bytes:
    # In a checkout some of the packages are links, which ** alone does not follow.
    package = Path(__file__).parent.parent
    files = [*package.glob("*.py"), *(path for folder in package.glob("*/") for path in folder.rglob("*.py"))]
    return _digest(*(path.read_bytes() for path in sorted(files)))


def _flattened(network: Network, interface: Program) -> bytes:
    """Nodes by number, operators by name, and each value's type and shape in the example."""
    numbers: dict[Node, Any] = {node: Ref(number) for number, node in enumerate(network.graph.nodes)}
    rows = []
    for node in numbers:
        paths = {key: (path, None) for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items()}
        meta: dict[str, Any] = {"nn_module_stack": paths}
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            meta["val"] = torch.zeros((), dtype=value.dtype).expand(shape_of(node))
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        target = str(node.target) if is_operator else node.target
        arguments = map_arg((node.args, node.kwargs), numbers.__getitem__)
        rows.append((node.op, is_operator, target, arguments, node.name, meta))
    flat: dict[str, Any] = {"graph": rows, "inputs": [numbers[node] for node in network.inputs], "ranges": {}}
    for name in _BY_NODE:
        flat[name] = {numbers[node]: x for node, x in getattr(network, name).items() if node in numbers}
    return pickle.dumps((replace(network, **flat), interface))


def _restored(data: bytes) -> Captured:
    with ignoring_warnings():  # torch deprecates a class that its own output specs hold.
        flat, interface = pickle.loads(data)
    graph, nodes = Graph(), list[Node]()
    for op, is_operator, target, arguments, name, meta in flat.graph:
        args, kwargs = map_aggregate(arguments, lambda x: nodes[x.index] if isinstance(x, Ref) else x)
        nodes.append(
            graph.create_node(op, attrgetter(target)(torch.ops) if is_operator else target, args, kwargs, name)
        )
        nodes[-1].meta = meta
    by_node = {name: {nodes[x.index]: y for x, y in getattr(flat, name).items()} for name in _BY_NODE}
    return replace(flat, graph=graph, inputs=[nodes[x.index] for x in flat.inputs], **by_node), interface
