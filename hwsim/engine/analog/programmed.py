"""Keeping the last few right operands programmed. That is slow, and gives the same cells each time."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.devices import registered_devices

T = TypeVar("T")
_MOST_KEPT_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class _Request:
    key: Hashable
    make: Callable[[], Any] = field(compare=False)


@lru_cache(maxsize=4)
def _made(request: _Request) -> Any:
    return request.make()


def programmed(make: Callable[[QTensor], T], spec: Spec, b: QTensor, *settings: Hashable) -> T:
    """`settings` are whatever else `make` depends on."""
    if not spec.is_analog or b.stored.size > _MOST_KEPT_WEIGHTS:
        return make(b)
    parts = [np.array(x, order="C") for x in (b.stored, b.scale, b.zero_point)]
    contents = tuple((x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()) for x in parts)
    own = QTensor.from_storage(parts[0], b.format, parts[1], parts[2], b.block)
    device = registered_devices().get(spec.cells.model)
    found: T = _made(
        _Request((spec, contents, b.format.name, b.block, id(device), settings), lambda: (device, make(own)))
    )[1]
    return found
