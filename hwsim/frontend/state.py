"""What a module holds between calls. Compiling runs the user's model, so it notices changes and undoes them."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 3
"""How far into an attribute's lists, dicts and objects a snapshot reaches."""
_TORCHS_OWN = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_MANY_CALLS = 10**6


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
            if not (value.is_quantized or value.is_inference() or value.is_meta or value.layout != torch.strided):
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
