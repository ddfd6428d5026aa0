"""The kinds of datapath, and the kernels of each.

A spec runs on the last kind in this table that claims it. A product runs on the first of that kind's kernels that
accepts the spec and the operands, and on the kind's reference if none does.
"""

from hwsim.datapaths.analog import AnalogDatapath
from hwsim.datapaths.analog.kernel import MacroKernel
from hwsim.datapaths.custom import FloatPeDatapath, IntegerPeDatapath
from hwsim.datapaths.custom.compiled import CompiledKernel
from hwsim.datapaths.custom.sliced import SlicedKernel
from hwsim.datapaths.faults import (
    FaultyFloatDatapath,
    FaultyFloatPeDatapath,
    FaultyIntegerDatapath,
    FaultyIntegerPeDatapath,
)
from hwsim.datapaths.floating import FloatDatapath
from hwsim.datapaths.floating.kernel import FloatKernel
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.integer.kernels.direct import DirectKernel, SmallMatmul
from hwsim.datapaths.integer.kernels.paired import PairedKernel
from hwsim.datapaths.integer.kernels.staged import StagedKernel
from hwsim.datapaths.integer.kernels.tiled import TiledKernel
from hwsim.datapaths.interface import Datapath, datapath_of, register_datapath

__all__ = ["Datapath", "datapath_of", "register_datapath"]

_INTEGER_KERNELS, _PE_KERNELS = (DirectKernel, PairedKernel, TiledKernel, StagedKernel), (CompiledKernel, SlicedKernel)

register_datapath(FloatDatapath, lambda spec: True, FloatKernel)
register_datapath(FaultyFloatDatapath, lambda spec: spec.has_array_faults, FloatKernel)
register_datapath(IntegerDatapath, lambda spec: spec.is_integer, SmallMatmul, *_INTEGER_KERNELS)
register_datapath(FaultyIntegerDatapath, lambda spec: spec.is_integer and spec.has_array_faults, *_INTEGER_KERNELS)
register_datapath(AnalogDatapath, lambda spec: spec.is_analog, MacroKernel)
register_datapath(FloatPeDatapath, lambda spec: bool(spec.pe.name), *_PE_KERNELS)
register_datapath(FaultyFloatPeDatapath, lambda spec: bool(spec.pe.name) and spec.has_array_faults, *_PE_KERNELS)
register_datapath(IntegerPeDatapath, lambda spec: bool(spec.pe.name) and spec.is_integer, *_PE_KERNELS)
register_datapath(
    FaultyIntegerPeDatapath, lambda spec: bool(spec.pe.name) and spec.is_integer and spec.has_array_faults, *_PE_KERNELS
)
