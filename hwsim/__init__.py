"""A bit-accurate simulator of AI accelerator datapaths."""

import threading
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hwsim.errors import HwsimError, HwsimWarning

if TYPE_CHECKING:
    from hwsim.arith.threads import get_threads, set_threads
    from hwsim.compiler import compile
    from hwsim.datapaths.result import Result
    from hwsim.engine.accelerator import Accelerator, accelerator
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
    from hwsim.frontend.importers import read_tflite
    from hwsim.frontend.runtime_check import check_runtime
    from hwsim.frontend.simulation import Simulation, load
    from hwsim.pe.python import register_pe
    from hwsim.spec import Spec
    from hwsim.spec.analog import Device, register_device
    from hwsim.verify.equivalence import check_pe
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
    "check_pe",
    "check_runtime",
    "codes_of",
    "compile",
    "get_format",
    "get_threads",
    "identify",
    "load",
    "load_plugin",
    "pack",
    "quantize",
    "read_tflite",
    "register_device",
    "register_format",
    "register_multiplier",
    "register_pe",
    "set_threads",
    "to_numpy",
    "to_torch",
    "unpack",
]

# Names load on first use, so that only those who need numba or torch wait for them. The others are in `formats`.
_HOMES = {
    "Accelerator": "engine.accelerator",
    "Device": "spec.analog",
    "Result": "datapaths.result",
    "Simulation": "frontend.simulation",
    "Spec": "spec",
    "accelerator": "engine.accelerator",
    "check_pe": "verify.equivalence",
    "check_runtime": "frontend.runtime_check",
    "compile": "compiler",
    "get_threads": "arith.threads",
    "identify": "verify.identification",
    "load": "frontend.simulation",
    "read_tflite": "frontend.importers",
    "register_device": "spec.analog",
    "register_pe": "pe.python",
    "set_threads": "arith.threads",
}
# Threads that enter one package by different modules can each hold an import lock that the other needs.
_importing = threading.RLock()


def __getattr__(name: str) -> Any:
    if name not in (*__all__, "compress"):
        raise AttributeError(f"module 'hwsim' has no attribute '{name}'")
    with _importing:
        if name == "compress":
            return import_module("hwsim.compress")
        globals()[name] = found = getattr(import_module(f"hwsim.{_HOMES.get(name, 'formats')}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
