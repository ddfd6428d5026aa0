"""A layer on the array: a product, its bias and its output stage."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import Keyed, Noise, stream_key
from hwsim.engine import output
from hwsim.engine.analog.ranging import ideal_twin, needs_ranges, ranged, some_of
from hwsim.engine.backend import Backend
from hwsim.engine.bounds import Columns, proven_bits, proven_real_bits
from hwsim.engine.convolution import Convolution
from hwsim.engine.grid import Grid
from hwsim.engine.matmul import MatrixProduct
from hwsim.engine.ports import integers
from hwsim.engine.products import NOTHING, read_noise
from hwsim.engine.result import Overflows
from hwsim.engine.schedule import Gemm
from hwsim.engine.window import Window
from hwsim.errors import SpecError
from hwsim.formats import QTensor
from hwsim.formats.spans import span_of
from hwsim.graph import elementwise
from hwsim.graph.step import Step
from hwsim.spec import Spec
from hwsim.spec.sections import BiasMethod


@dataclass(frozen=True, eq=False)
class Layer:
    kind: str
    """`conv` or `linear` with fixed weights; `matmul` for a product of two activations."""
    gemm: Gemm
    """For one sample of the example's size."""
    grid: Grid | None
    """None where the accumulators are turned into floats: after dynamic scales, or at an imported model's end."""
    bias: Array | None
    """int64 in the bias register's units; float64 in a real accumulator's; or float32, and added to the floats."""
    zero_points: tuple[int | None, int | None]
    """Of the left operand, and of a right one that is an activation. None where they change from call to call."""
    window: Window | None = None
    groups: int = 1
    probe: QTensor | None = None
    right_probe: QTensor | None = None
    """On an analog array: some of its calibration operands, from which calibrated ADCs take their ranges."""
    is_sample_major: bool = False
    """Known to have its samples one after the other, so that a batch can key their reads."""
    offsets: Array | None = None
    """In place of `bias`, where a float32 output stage adds it: float64, in the units of the readout."""
    bias_error: float = 0.0
    """How far rounding an imported model's float bias moves the outputs, in codes, on average."""
    weights_of: str = ""
    """The earlier layer whose stored weights, and analog cells, this one uses. Empty if it has its own."""

    @property
    def array_bias(self) -> Array:
        return self.bias if self.bias is not None and self.bias.dtype != np.float32 else NOTHING

    @property
    def float_bias(self) -> Array | None:
        return self.bias if self.bias is not None and self.bias.dtype == np.float32 else None


def layer_product(backend: Backend, spec: Spec, name: str, b: QTensor, layer: Layer) -> MatrixProduct | Convolution:
    if needs_ranges(spec) and layer.probe is None:
        raise SpecError(
            "it was compiled for a digital array, and so has no inputs for adc.range: calibrated; compile it again"
        )
    if layer.window is None:
        return MatrixProduct(backend, spec, b, layer.weights_of or name, layer.probe)
    return Convolution(backend, spec, b, layer.window, layer.groups, layer.weights_of or name, layer.probe)


def _product(step: Step, b: QTensor, layer: Layer) -> MatrixProduct | Convolution:
    """Fixed weights are packed, or programmed, once for all the layers that run them on the same hardware."""
    if layer.kind == "matmul":
        return layer_product(step.backend, _with_ranges(step, layer), step.name, b, layer)
    if step.name not in step.packed:
        key = layer.weights_of or step.name, step.spec, layer.window
        if key not in step.packed:
            step.packed[key] = layer_product(step.backend, step.spec, step.name, b, layer)
        step.packed[step.name] = step.packed[key]
    product: MatrixProduct | Convolution = step.packed[step.name]
    return product


def _with_ranges(step: Step, layer: Layer) -> Spec:
    """For a product of two activations, which is programmed anew on each call."""
    a, b, key = layer.probe, layer.right_probe, f"{step.name} ranges"
    if a is None or b is None or not needs_ranges(step.spec):
        return step.spec
    if key not in step.packed:
        ideal = ideal_twin(step.spec)

        def sums_of(matrices: slice) -> Array:
            conversions = MatrixProduct(step.backend, ideal, some_of(b, matrices))(some_of(a, matrices)).conversions
            assert conversions is not None
            return conversions.codes()

        step.packed[key] = ranged(step.spec, sums_of, a.shape[0])
    spec: Spec = step.packed[key]
    return spec


class LayerReads(NamedTuple):
    """Keys a layer's left vectors by sample, whatever axes they have."""

    noise: Noise
    samples: int

    def keys(self, shape: tuple[int, ...]) -> Array:
        samples = 1 if math.prod(shape) % self.samples else self.samples
        return self.noise.keys((samples, math.prod(shape) // samples)).reshape(shape)


def layer_noise(spec: Spec, name: str, sample: int, *purpose: str) -> Noise:
    """A layer that draws runs one sample at a time."""
    return Noise(stream_key(spec.seed, name, sample, *purpose), 0)


def run_layer(step: Step, a: QTensor, b: QTensor, layer: Layer) -> QTensor | Array:
    product = _product(step, b, layer)
    keyed: Keyed | None = None
    if step.spec.is_analog:
        keyed = LayerReads(read_noise(step.spec, step.name, step.first_sample), step.size)
    elif not product.is_integer:
        keyed = layer_noise(step.spec, step.name, step.first_sample, "sums")
    step.result = result = product(a, bias=layer.array_bias, noise=keyed)

    scales_in_turn = layer.grid is not None and step.spec.bias.method is BiasMethod.SCALED
    is_in_float = layer.grid is None or not product.is_integer or scales_in_turn
    if scales_in_turn:
        x, overflows = step.backend.read_out(step.spec.requantize, result.stored, result.output_bias)
        out = output.Output(output.scaled_in_turn(x, *output.separate_scales(result, a)), overflows, 0)
    elif layer.grid is None or is_in_float:
        out = output.to_float32(step.backend, result)
    else:
        noise = layer_noise(step.spec, step.name, step.first_sample)
        scale = output.scale_to_grid(result, a, layer.grid)
        out = output.requantize(step.backend, result, scale, layer.grid, noise, layer.offsets)
    step.clipped = out.clipped
    step.overflows = Overflows(result.overflows.by_stage | {"readout": out.readout_overflows})
    if layer.float_bias is not None:
        np.add(out.array, layer.float_bias, out=out.array)
    if layer.grid is None:
        return out.array
    return elementwise.quantize(step, out.array, layer.grid) if is_in_float else layer.grid.tensor(out.array)


def layer_proven_bits(spec: Spec, b: Any, layer: Layer, depth: int) -> int | None:
    """A width that no input can overflow. `b` is the weights, unless the layer multiplies two activations."""
    if spec.is_analog:
        return None
    if not spec.is_integer:
        return proven_real_bits(spec, depth, layer.array_bias)
    formats = span_of(spec.inputs.number_format), span_of(spec.weights.number_format)
    a_zeros, b_zeros = (
        np.array([fmt.low, fmt.high] if zero is None else [zero])
        for fmt, zero in zip(formats, layer.zero_points, strict=True)
    )
    if not isinstance(b, QTensor):
        columns = Columns.worst(spec, b_zeros, depth)
    elif layer.window is None:
        columns = Columns.of(spec, integers(b, spec.weights, "b"), b.zero_point, -2)
    else:
        columns = Columns.of(spec, integers(b, spec.weights, "b"), b.zero_point, (1, 2, 3))
    bias = layer.array_bias if layer.window is None else layer.array_bias.reshape(-1, 1, 1, 1)
    return max(proven_bits(spec, columns, zero, NOTHING, bias) for zero in a_zeros)
