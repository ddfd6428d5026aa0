"""Running a user's module in eval mode, in float32 and on the CPU, and undoing whatever the run changes in it."""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from hwsim.errors import ModelError, first_line
from hwsim.frontend.isolation import alone

_CPU = torch.device("cpu")
_DEPTH = 3
"""How far into an attribute's lists, dicts and objects a snapshot reaches."""
_TORCHS_OWN = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_MANY_CALLS = 10**6


@contextmanager
def prepared(model: nn.Module) -> Iterator[nn.Module]:
    """The model in eval mode, or a copy if it is not in float32 on the CPU, or was made in inference mode."""
    _refuse_unconverted(model)
    with in_eval_mode(on_cpu_in_float32(model)) as module:
        yield module


def on_cpu_in_float32(model: nn.Module) -> nn.Module:
    return in_float32(model) if any(map(_must_move, _tensors(model))) else model


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[nn.Module]:
    with alone():
        # The flags are set directly, since exported modules refuse eval().
        training = [module for module in model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield model
        finally:
            for module in training:
                module.training = True


def in_float32(model: nn.Module) -> nn.Module:
    """A copy on the CPU. Each tensor goes straight there, since a GPU may have no room for a second model."""
    try:
        twin = copy.deepcopy(model, {id(x): _moved(x) for x in _tensors(model) if _must_move(x)})
    except Exception as error:
        raise ModelError(f"cannot copy the model to float32 on the CPU: {first_line(error)}") from error
    for module in twin.modules():
        if isinstance(module, GraphModule):
            _name_the_cpu(module)
    return twin


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    """The parameters and buffers, and the plain attributes on another device or in half precision, which `to` skips."""
    plain = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    return chain(model.parameters(), model.buffers(), (x for x in plain if x.device != _CPU or x.itemsize == 2))


def _must_move(x: Tensor) -> bool:
    return x.device != _CPU or x.is_inference() or (x.is_floating_point() and x.dtype != torch.float32)


def _moved(x: Tensor) -> Tensor:
    moved = x.detach().to(_CPU, torch.float32 if x.is_floating_point() else x.dtype, copy=True)
    return nn.Parameter(moved, x.requires_grad) if isinstance(x, nn.Parameter) else moved


def _name_the_cpu(module: GraphModule) -> None:
    """An exported graph spells out the device that it was exported on."""

    def on_cpu(argument: Any) -> Any:
        return _CPU if isinstance(argument, torch.device) else argument

    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), on_cpu)
    module.recompile()


def _refuse_unconverted(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(base.__name__ == "ObserverBase" for base in type(module).__mro__):
            raise ModelError(
                f"{name} is an observer, so the model is not quantized yet; "
                "finish its flow with convert, convert_fx or convert_pt2e first"
            )


class Snapshot:
    """The attributes of a module tree. Parameters are large, so their values are kept only on request."""

    def __init__(self, model: nn.Module, with_parameters: bool) -> None:
        self._with_parameters = with_parameters
        self._modules = [(path, vars(module), dict(vars(module))) for path, module in model.named_modules()]
        self._held: dict[int, tuple[tuple[str, str], Any, Any]] = {}
        self._storages: list[tuple[Tensor, Tensor]] = []
        for path, _, attributes in self._modules:
            for name, value in attributes.items():
                if name not in _TORCHS_OWN:
                    self._keep((path, name), value, _DEPTH)

    def _keep(self, place: tuple[str, str], value: Any, depth: int) -> None:
        if id(value) in self._held or depth < 0:
            return
        items: Any = ()
        if isinstance(value, Tensor):
            is_plain = type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
            if is_plain and not (
                value.is_quantized or value.is_inference() or value.is_meta or value.layout != torch.strided
            ):
                self._storages.append((value, value.data))
                if self._with_parameters or not isinstance(value, nn.Parameter):
                    self._held[id(value)] = place, value, value.detach().clone()
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._held[id(value)] = place, value, value.copy()
        elif isinstance(value, dict):
            self._held[id(value)], items = (place, value, dict(value)), value.values()
        elif isinstance(value, list | deque | set):
            self._held[id(value)], items = (place, value, list(value)), value
        elif isinstance(value, tuple):
            items = value
        elif _is_plain_object(value):
            items = [vars(value)]
        for item in items:
            self._keep(place, item, depth - 1)

    def changed(self) -> list[tuple[str, str]]:
        """(module's path, attribute) of all that differs from the snapshot."""
        rebound = [
            (path, name)
            for path, now, then in self._modules
            for name, value in now.items()
            if name not in then or then[name] is not value
        ]
        return rebound + [place for place, now, then in self._held.values() if not _is_same(now, then)]

    def advance_counters(self, call: Callable[[], object]) -> bool:
        """Set each number that this call changes to what it would be after many more. False if there is none."""
        stores = [now for _, now, _ in (*self._modules, *self._held.values()) if isinstance(now, dict)]
        numbers = [(store, key, x) for store in stores for key, x in store.items() if type(x) in (int, float)]
        call()
        counters = [(store, key, x) for store, key, x in numbers if type(store.get(key)) is type(x) and store[key] != x]
        for store, key, start in counters:
            store[key] += (store[key] - start) * _MANY_CALLS
        return bool(counters)

    def restore(self) -> None:
        for tensor, data in self._storages:
            if not tensor.is_set_to(data):
                tensor.data = data
        entries: list[tuple[Any, Any, Any]] = [*self._modules, *self._held.values()]
        for _, now, then in entries:
            if _is_same(now, then):
                continue
            if isinstance(now, Tensor):
                now.data.copy_(then)
            elif isinstance(now, np.ndarray):
                now[...] = then
            else:
                now.clear()
                (now.update if isinstance(now, dict | set) else now.extend)(then)


@contextmanager
def preserved(model: nn.Module, with_parameters: bool = False) -> Iterator[Snapshot]:
    snapshot = Snapshot(model, with_parameters)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _is_plain_object(value: Any) -> bool:
    """Loggers, queues and the like are left out, since other threads use them too."""
    package = type(value).__module__.partition(".")[0]
    is_shared = package in sys.stdlib_module_names and type(value).__name__ not in ("SimpleNamespace", "Namespace")
    return hasattr(value, "__dict__") and not (is_shared or isinstance(value, nn.Module | type) or package == "torch")


def _is_same(now: Any, then: Any) -> bool:
    if isinstance(now, Tensor):
        return torch.equal(now, then) or (now.shape == then.shape and bool(((now == then) | (then != then)).all()))
    if isinstance(now, np.ndarray):
        return bool(now.tobytes() == then.tobytes())
    if isinstance(now, dict):
        return now.keys() == then.keys() and all(now[key] is then[key] for key in now)
    return len(now) == len(then) and all(x is y for x, y in zip(now, then, strict=True))
