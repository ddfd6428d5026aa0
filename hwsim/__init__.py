"""A bit-accurate simulator of AI accelerator datapaths."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hwsim.errors import HwsimError, HwsimWarning

if TYPE_CHECKING:
    from hwsim.arith.threads import get_threads, set_threads
    from hwsim.compress import compile
    from hwsim.engine.accelerator import Accelerator, accelerator
    from hwsim.engine.result import Result
    from hwsim.formats import (
        BlockFormat,
        Codebook,
        FloatFormat,
        Format,
        IntegerFormat,
        LogFormat,
        PositFormat,
        PowerSumFormat,
        QTensor,
        codes_of,
        get_format,
        load_plugin,
        pack,
        quantize,
        register_format,
        register_multiplier,
        to_numpy,
        to_torch,
        unpack,
    )
    from hwsim.frontend.simulation import Simulation, load
    from hwsim.spec import Spec
    from hwsim.spec.devices import Device, register_device
    from hwsim.verify.identification import identify

__version__ = "0.1.0"
__all__ = [
    "Accelerator",
    "BlockFormat",
    "Codebook",
    "Device",
    "FloatFormat",
    "Format",
    "HwsimError",
    "HwsimWarning",
    "IntegerFormat",
    "LogFormat",
    "PositFormat",
    "PowerSumFormat",
    "QTensor",
    "Result",
    "Simulation",
    "Spec",
    "accelerator",
    "codes_of",
    "compile",
    "get_format",
    "get_threads",
    "identify",
    "load",
    "load_plugin",
    "pack",
    "quantize",
    "register_device",
    "register_format",
    "register_multiplier",
    "set_threads",
    "to_numpy",
    "to_torch",
    "unpack",
]

# Names load on first use, so that only those who need numba or torch wait for them.
_HOMES = {
    "formats": (
        "BlockFormat",
        "Codebook",
        "FloatFormat",
        "Format",
        "IntegerFormat",
        "LogFormat",
        "PositFormat",
        "PowerSumFormat",
        "QTensor",
        "codes_of",
        "get_format",
        "load_plugin",
        "pack",
        "quantize",
        "register_format",
        "register_multiplier",
        "to_numpy",
        "to_torch",
        "unpack",
    ),
    "spec": ("Spec",),
    "spec.devices": ("Device", "register_device"),
    "engine.accelerator": ("Accelerator", "accelerator"),
    "engine.result": ("Result",),
    "arith.threads": ("get_threads", "set_threads"),
    "verify.identification": ("identify",),
    "compress": ("compile",),
    "frontend.simulation": ("Simulation", "load"),
}


def __getattr__(name: str) -> Any:
    if name == "compress":
        return import_module("hwsim.compress")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"hwsim.{module}"), name)
    raise AttributeError(f"module 'hwsim' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
