"""Models of a memory cell, by name. The built-in ones are in `hwsim.engine.analog.devices`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from hwsim.arith.arrays import Array
from hwsim.errors import SpecError, suggest
from hwsim.formats.completeness import NAME

if TYPE_CHECKING:
    from hwsim.spec.analog import Cells

BUILT_IN = ("linear", "pcm", "rram", "table")
Normal = Callable[[str], Array]
"""Gives a standard normal number for each cell, from the stream of this name: the same ones on every call."""


class Device:
    """How a cell misses its target conductance, in µS. Each method gives what the effect adds.

    hwsim calls one only if its switch is on, multiplies the outcome by that switch, and clips conductances at 0.
    `cells` has `g_min`, `g_max` and `time`.
    """

    name = ""

    def programming_error(self, cells: "Cells", target: Array, normal: Normal) -> Array | float:
        return 0.0

    def drift(self, cells: "Cells", target: Array, programmed: Array, normal: Normal) -> Array | float:
        return 0.0

    def flicker_noise(self, cells: "Cells", programmed: Array, drifted: Array, normal: Normal) -> Array | float:
        return 0.0


D = TypeVar("D", bound=Device | type[Device])
_registered: dict[str, Device] = {}


def register_device(device: D) -> D:
    """Make a `Device`, or its class, known to `cells.model`. A later one of the same name replaces it."""
    model = device() if isinstance(device, type) and issubclass(device, Device) else device
    if not isinstance(model, Device) or not NAME.fullmatch(key := str(model.name).lower()):
        raise SpecError("register_device takes a hwsim.Device that has a plain `name`")
    if key in BUILT_IN:
        raise SpecError(f"the name '{key}' already belongs to a built-in device; choose another")
    _registered[key] = model
    return device


def registered_devices() -> dict[str, Device]:
    return dict(_registered)


def known_device(name: object) -> str:
    if isinstance(name, Device):
        return str(register_device(name).name).lower()
    if (key := str(name).strip().lower()) not in (*BUILT_IN, *_registered):
        raise ValueError(
            f"unknown device '{name}'; {suggest(key, (*BUILT_IN, *_registered))}, or load it with --plugin"
        )
    return key
