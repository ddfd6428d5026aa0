"""Hashes of what a result depends on, by content: a renamed file keeps its results, and an edited one does not."""

import dataclasses
import hashlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from itertools import product
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_arg

from hwsim.arith.arrays import Array
from hwsim.errors import HwsimError
from hwsim.formats import Format, QTensor, get_format
from hwsim.frontend.network import Network, module_path
from hwsim.frontend.simulation import Simulation
from hwsim.spec import Spec
from hwsim.spec.analog import registered_devices

# What hwsim works out for a format and keeps on it, once the format is used.
_KEPT_ON_FORMATS = ("_span", "_is_complete")


def fingerprint(*things: Any) -> str:
    """An iterator among the things is read to its end, an item at a time."""
    digest = hashlib.sha256()
    for thing in things:
        for item in thing if isinstance(thing, Iterator) else [thing]:
            for piece in _pieces([item], {}):
                digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(thing: Any, met: dict[int, Any]) -> Iterator[bytes]:
    """`met` holds the objects and code that were walked already, since they may refer to each other."""
    if isinstance(thing, torch.Tensor):
        plain = (thing.dequantize() if thing.is_quantized else thing).detach()
        yield f"{thing.dtype}{tuple(thing.shape)}".encode()
        yield plain.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(thing, np.ndarray):
        yield f"{thing.dtype}{thing.shape}".encode()
        yield from _pieces(thing.tolist(), met) if thing.dtype == object else [thing.tobytes()]
        if np.ma.is_masked(thing):
            yield np.ma.getmaskarray(thing).tobytes()
    elif isinstance(thing, list | tuple):
        yield b"["
        for item in thing:
            yield from _pieces(item, met)
        yield b"]"
    elif (parts := _parts(thing, met)) is not None:
        yield from _pieces(parts, met)
    else:
        yield f"{thing!r},".encode()


def _parts(thing: Any, met: dict[int, Any]) -> list[Any] | None:
    """What a thing consists of, or None if its repr says it all."""
    if isinstance(thing, QTensor):
        return [x.name if isinstance(x := getattr(thing, name), Format) else x for name in QTensor.__slots__]
    if isinstance(thing, Spec):
        named = [x for keys in (thing.flat().items(), *(rule.settings for rule in thing.layers)) for x in keys]
        devices = [registered_devices().get(name) for key, name in named if key == "cells.model"]
        pes = [pe.source for key, pe in named if key == "pe.model" and pe]
        return [thing.to_dict(without_code=True), [*_multiplier_tables(thing, named)], thing.scope, devices, *pes]
    if isinstance(thing, Network):
        return list(_steps(thing))
    if isinstance(thing, Simulation):
        return [thing.program, thing.executor.substitutes]
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, set | frozenset):
        return sorted(map(repr, thing))
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, property | cached_property):
        return [thing.fget if isinstance(thing, property) else thing.func]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, str | int | Enum) or not hasattr(thing, "__dict__"):
        return None
    if id(thing) in met:
        return []
    met[id(thing)] = thing
    return _contents(thing)


def _contents(thing: Any) -> list[Any] | None:
    """A plug-in is its code and whatever that code names, whether it came from a file or a notebook."""
    if isinstance(thing, ModuleType | type | FunctionType):
        module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        if (library := _library_of(module)) is not None and not getattr(thing, "__closure__", None):
            return [library, thing.__name__]
    if isinstance(thing, FunctionType):
        used = {name: thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__}
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used]
    if isinstance(thing, ModuleType | type):
        own = {name: x for name, x in vars(thing).items() if callable(x) or not name.startswith(("__", "_abc_"))}
        return [getattr(thing, "__bases__", None), own]
    if hasattr(thing, "__wrapped__"):
        return [thing.__wrapped__]
    kind = type(thing)
    if dataclasses.is_dataclass(thing):
        return [kind, [getattr(thing, field.name) for field in dataclasses.fields(thing)]]
    if _library_of(kind.__module__) not in (None, "hwsim"):
        with suppress(Exception):  # Its repr may leave out its numbers, but not everything can be pickled.
            return [hashlib.sha256(pickle.dumps(thing)).hexdigest()]
        return None
    state = thing.__getstate__() if isinstance(thing, Format) else vars(thing)
    derived = {*_KEPT_ON_FORMATS, *(key for key in state if isinstance(getattr(kind, key, None), cached_property))}
    return [kind, {key: x for key, x in state.items() if key not in derived}]


def _library_of(module: str | None) -> str | None:
    """The name of an installed package with its version, or None for a user's own module."""
    name = str(module).partition(".")[0]
    if name == "hwsim" or name in sys.stdlib_module_names:
        return name
    package = sys.modules.get(name)
    is_installed = "-packages" in str(getattr(package, "__file__", ""))
    return f"{name} {getattr(package, '__version__', '')}" if is_installed else None


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x))]


def _multiplier_tables(spec: Spec, named: list[tuple[str, Any]]) -> Iterator[Array]:
    """A spec names its multipliers without their contents. Layer rules may give them any pair of its formats."""
    formats = [get_format(name, spec.scope) for key, name in named if key in ("inputs.format", "weights.format")]
    for multiplier, a, b in product(spec.multipliers, formats, formats):
        with suppress(HwsimError):
            yield multiplier.table(a, b)[0]


def _steps(network: Network) -> Iterator[tuple[Any, ...]]:
    """Nodes by number, since torch names them anew in a copy. Module paths count: layer rules match them."""
    numbers = {node: f"%{number}" for number, node in enumerate(network.graph.nodes)}
    by_node = [known for known in vars(network).values() if isinstance(known, dict)]
    for node in numbers:
        operation = f"{node.target.__module__}.{node.target.__name__}" if callable(node.target) else node.op
        held = [known.get(node) for known in by_node]
        yield operation, map_arg((node.args, node.kwargs), numbers.__getitem__), module_path(node), held
