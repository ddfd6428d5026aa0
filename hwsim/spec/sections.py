"""A datapath's sections, and the one place from which other packages import the digital ones and their choices.

docs/spec.md explains each key, and docs/arithmetic.md what it does to the bits.
"""

from typing import Annotated

from pydantic import Field

from hwsim.spec.analog import Adc, Cells, Columns, Macro, Reads
from hwsim.spec.base import Named, Section, Whole, between
from hwsim.spec.cache import Cache
from hwsim.spec.formats import EXACT
from hwsim.spec.nonlinear import Nonlinear
from hwsim.spec.output import (
    MAX_LEFT_SHIFT,
    Average,
    Division,
    Elementwise,
    Method,
    Quantizer,
    Requantize,
    Rescale,
    Sum,
)
from hwsim.spec.pe_array import Convolution, Dataflow, Order, PeArray, Timing
from hwsim.spec.sparsity import Sparsity
from hwsim.spec.summation import (
    MAX_SUM_BITS,
    Accumulator,
    Addend,
    Bias,
    BiasMethod,
    BiasPosition,
    Fused,
    Level,
    NanCode,
    Partial,
    Product,
    Tree,
)
from hwsim.spec.tensors import Granularity, Inputs, Operands, Outputs, Tensors, Weights, ZeroPoints

__all__ = [
    "EXACT",
    "MAX_LEFT_SHIFT",
    "MAX_SUM_BITS",
    "Accumulator",
    "Addend",
    "Average",
    "Bias",
    "BiasMethod",
    "BiasPosition",
    "Convolution",
    "Dataflow",
    "Division",
    "Elementwise",
    "Fused",
    "Granularity",
    "Inputs",
    "LayerSettings",
    "Level",
    "Method",
    "NanCode",
    "Operands",
    "Order",
    "Outputs",
    "Partial",
    "PeArray",
    "Product",
    "Quantizer",
    "Requantize",
    "Rescale",
    "Section",
    "Sum",
    "Tensors",
    "Timing",
    "Tree",
    "Weights",
    "ZeroPoints",
]

Seed = Annotated[Whole, between(0, (1 << 64) - 1)]


class LayerSettings(Section):
    """Everything that a layer may override."""

    array: PeArray = Field(default_factory=PeArray)
    inputs: Inputs = Field(default_factory=Inputs)
    weights: Weights = Field(default_factory=Weights)
    outputs: Outputs = Field(default_factory=Outputs)
    zero_points: Named[ZeroPoints] = ZeroPoints.FOLD
    product: Product = Field(default_factory=Product)
    tree: Tree = Field(default_factory=Tree)
    fused: Fused = Field(default_factory=Fused)
    partial: Partial = Field(default_factory=Partial)
    accumulator: Accumulator = Field(default_factory=Accumulator)
    bias: Bias = Field(default_factory=Bias)
    convolution: Convolution = Field(default_factory=Convolution)
    requantize: Requantize = Field(default_factory=Requantize)
    elementwise: Elementwise = Field(default_factory=Elementwise)
    nonlinear: Nonlinear = Field(default_factory=Nonlinear)
    sparsity: Sparsity = Field(default_factory=Sparsity)
    cache: Cache = Field(default_factory=Cache)
    macro: Macro = Field(default_factory=Macro)
    cells: Cells = Field(default_factory=Cells)
    columns: Columns = Field(default_factory=Columns)
    reads: Reads = Field(default_factory=Reads)
    adc: Adc = Field(default_factory=Adc)
    seed: Seed = 0
    read_seed: Seed = 0
