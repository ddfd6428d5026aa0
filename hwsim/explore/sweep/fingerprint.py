"""Hashes of what a result depends on, by content: a renamed file keeps its results, and an edited one does not."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg

from hwsim.arith.arrays import Array
from hwsim.errors import HwsimError
from hwsim.formats import Format, QTensor, get_format
from hwsim.frontend.naming import module_path
from hwsim.frontend.network import Network
from hwsim.spec import Spec


def fingerprint(*things: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(things):
        digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(thing: Any) -> Iterator[bytes]:
    if isinstance(thing, torch.Tensor):
        plain = (thing.dequantize() if thing.is_quantized else thing).detach()
        yield f"{thing.dtype}{tuple(thing.shape)}".encode()
        yield plain.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(thing, np.ndarray):
        yield f"{thing.dtype}{thing.shape}".encode()
        yield from _pieces(thing.tolist()) if thing.dtype == object else [thing.tobytes()]
    elif isinstance(thing, QTensor):
        yield from _pieces([getattr(thing, name) for name in QTensor.__slots__])
    elif isinstance(thing, Format):
        yield from _pieces(thing.name)
    elif isinstance(thing, Spec):
        yield from _pieces(thing.to_dict(without_code=True))
        yield from (table.tobytes() for table in _multiplier_tables(thing))
    elif isinstance(thing, Network):
        yield from _pieces(_steps(thing))
    elif dataclasses.is_dataclass(thing):
        yield from _pieces([getattr(thing, field.name) for field in dataclasses.fields(thing)])
    elif isinstance(thing, Mapping):
        yield from _pieces(list(thing.items()))
    elif isinstance(thing, list | tuple | Iterator):
        yield b"["
        for item in thing:
            yield from _pieces(item)
        yield b"]"
    else:
        yield f"{thing!r},".encode()


def _multiplier_tables(spec: Spec) -> Iterator[Array]:
    """A spec names its multipliers without their contents. Layer rules may give them any pair of its formats."""
    named = [x for keys in (spec.flat().items(), *(rule.settings for rule in spec.layers)) for x in keys]
    formats = [get_format(name, spec.scope) for key, name in named if key in ("inputs.format", "weights.format")]
    for multiplier, a, b in product(spec.multipliers, formats, formats):
        with suppress(HwsimError):
            yield multiplier.table(a, b)[0]


def _steps(network: Network) -> Iterator[tuple[Any, ...]]:
    """Nodes by number, since torch names them anew in a copy. Module paths count: layer rules match them."""
    numbers = {node: f"%{number}" for number, node in enumerate(network.graph.nodes)}
    for node in numbers:
        operation = f"{node.target.__module__}.{node.target.__name__}" if callable(node.target) else node.op
        held = [known.get(node) for known in (network.sources, network.constants, network.codes)]
        yield operation, map_arg((node.args, node.kwargs), numbers.__getitem__), module_path(node), held
