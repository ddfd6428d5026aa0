"""Number formats: code to value and back, the registry, scaling, and quantized tensors."""

if __name__ != "hwsim.formats":
    # A second copy of the package would have its own registry and would spoil numba's cache.
    raise ImportError("import this package as hwsim.formats")

from hwsim.formats.base import Format
from hwsim.formats.blocks import BlockFormat
from hwsim.formats.codebooks import Codebook
from hwsim.formats.exchange import codes_of, to_numpy, to_torch
from hwsim.formats.floats import FloatFormat
from hwsim.formats.integer import IntegerFormat
from hwsim.formats.multipliers import register_multiplier
from hwsim.formats.packing import pack, unpack
from hwsim.formats.posits import PositFormat
from hwsim.formats.powers import LogFormat, PowerSumFormat
from hwsim.formats.qtensor import QTensor
from hwsim.formats.quantize import quantize
from hwsim.formats.registry import get_format, load_plugin, register_format

__all__ = [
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
]
