"""From a traced layer, or a user's operands, to a workload."""

import math
from collections.abc import Callable

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.modes import Overflow, Rounding
from hwsim.engine.accelerator import backend_named
from hwsim.engine.analog.ranging import digital_twin
from hwsim.engine.grid import Grid
from hwsim.engine.multipliers import requantizer_settings
from hwsim.engine.output import scale_after_readout, scale_to_grid, separate_scales
from hwsim.engine.ports import Reals
from hwsim.engine.real_result import accumulator_codes
from hwsim.errors import OperandError
from hwsim.formats import BlockFormat, Format, QTensor
from hwsim.graph.layer import layer_noise, layer_product
from hwsim.graph.trace import LayerTrace
from hwsim.spec import Spec
from hwsim.spec.sections import BiasMethod, BiasPosition, Method, ZeroPoints
from hwsim.verify.vectors.geometry import Geometry, Unrolling
from hwsim.verify.vectors.signals import FLOAT32, PATTERN64, Signal, accumulator_word, compact
from hwsim.verify.vectors.workload import Workload
from hwsim.verify.words import Word

MAX_ELEMENTS = 1 << 28
SHIFT = Word(8)
_Lower = Callable[[Array, Array | int], Array]
"""Lays a tensor out as matrices. The second argument fills a left operand's padding, and a right one's idle slots."""


def lowered(trace: LayerTrace) -> Workload:
    if not isinstance(trace, LayerTrace):
        raise OperandError(f"{getattr(trace, 'name', trace)} does not run on the array, so it has no vectors")
    spec, layer, shape = trace.ranged_spec, trace.layer, trace.accumulators.shape
    if layer.kind == "matmul" and spec.sparsity.pattern:  # A pattern is for fixed weights.
        spec = spec.updated({"sparsity.pattern": None})
    if layer.window is None:
        bare = of_matrices(trace.name, spec, trace.inputs, trace.weights)
    else:
        bare = _of_convolution(trace)
    geometry = Geometry(shape, bare.sizes.g, layer.window)

    def per_output(x: Array, word: Word) -> Signal:
        return Signal(compact(geometry.as_matrices(x)), word)

    def as_floats(x: Array) -> Signal:
        return per_output(Signal.of_floats(x).stored, FLOAT32)

    result = layer_product(backend_named("vector"), keeping_the_bias(spec), trace.name, trace.weights, layer)(
        trace.inputs, bias=layer.array_bias
    )
    tensors, accumulator, scale = {}, accumulator_word(spec), result.scale
    if spec.is_integer:
        tensors["bias"] = per_output(result.output_bias, Word(spec.bias.bits))
        scale = scale_after_readout(
            spec, scale if layer.grid is None else scale_to_grid(result, trace.inputs, layer.grid)
        )
        stage = requantizer_tensors(spec, scale, layer.grid)
        if layer.grid is not None and spec.bias.method is BiasMethod.SCALED:
            pair = map(Signal.of_floats, separate_scales(result, trace.inputs))
            stage = dict(zip(("prescales", "scales"), pair, strict=True))
        tensors |= {name: per_output(signal.stored, signal.word) for name, signal in stage.items()}
    else:
        if trace.bias is not None and layer.float_bias is None:
            preloaded = in_accumulator(spec, trace.bias.reshape(layer.array_bias.shape))
            tensors["bias"] = per_output(preloaded.stored, accumulator)
        tensors["scales"] = as_floats(scale)
    if layer.float_bias is not None:
        tensors["offsets"] = as_floats(layer.float_bias)
    if layer.offsets is not None:
        is_single = (layer.offsets == layer.offsets.astype(np.float32)).all()
        tensors["offsets"] = (
            as_floats(layer.offsets) if is_single else per_output(layer.offsets.view(np.uint64), PATTERN64)
        )

    one_sample = (shape[0] // len(trace.samples), *shape[1:])
    if spec.is_integer and layer.grid is not None and spec.requantize.rounding is Rounding.STOCHASTIC:
        draws = [layer_noise(spec, trace.name, sample).of_shape(one_sample) for sample in trace.samples]
        tensors["draws"] = Signal(geometry.as_matrices(np.concatenate(draws)), Word(32, signed=False))
    if spec.is_analog:
        count = math.prod(geometry.matrix_shape[layer.window is not None : 2]) // len(trace.samples)
        grouped = layer.window is not None
        numbers = np.add.outer(np.multiply(trace.samples, count), np.arange(count)).astype(np.uint64)
        tensors["read_numbers"] = Signal(numbers.reshape(1 if grouped else geometry.groups, -1, 1), PATTERN64)
    if spec.sums_at_random:
        keys = [layer_noise(spec, trace.name, sample, "sums").keys(one_sample) for sample in trace.samples]
        tensors["keys"] = Signal(geometry.as_matrices(np.concatenate(keys).view(np.uint64)), PATTERN64)

    sums = trace.accumulators if accumulator.format is None else in_accumulator(spec, trace.accumulators).stored
    outputs = trace.outputs
    final = Signal.of(outputs.stored, outputs.format) if isinstance(outputs, QTensor) else Signal.of_floats(outputs)
    tensors["accumulators"] = Signal(geometry.as_matrices(sums), accumulator)
    tensors["outputs"] = final.holding(geometry.as_matrices(final.stored))
    tensors = {**bare.tensors, **tensors}
    return Workload(
        trace.name, spec, tensors, layer.grid, bare.blocks, geometry, bare.images, trace.samples, "", layer.weights_of
    )


def keeping_the_bias(spec: Spec) -> Spec:
    """A twin whose result shows the bias register, with the zero points folded in."""
    spec = digital_twin(spec) if spec.is_analog else spec
    if not spec.is_integer or spec.bias.position is BiasPosition.OUTPUT:
        return spec
    changes = {"bias.position": "output", "requantize.readout_shift": 0}
    return spec.updated(changes | {"accumulator.overflow": Overflow.WRAP})


def in_accumulator(spec: Spec, values: Array) -> Signal:
    """Values of a real datapath's accumulator, in stored form."""
    word = accumulator_word(spec)
    if word.format is not None:
        return Signal(accumulator_codes(spec, values), word)
    steps = np.ldexp(values, word.fraction_bits)
    exact = np.array([int(x) for x in steps.flat], object).reshape(steps.shape)
    return Signal(exact if word.bits > 64 else exact.astype(np.int64), word)


def requantizer_tensors(spec: Spec, scale: Array, grid: Grid | None) -> dict[str, Signal]:
    """What an integer datapath's output stage is programmed with, for a scale of the numbers that it reads out."""
    if grid is None:
        return {"float64_scales": Signal(np.array(scale, np.float64).view(np.uint64), PATTERN64)}
    multipliers, shifts = requantizer_settings(spec.requantize, scale)
    if spec.requantize.method is Method.FLOAT32:
        return {"scales": Signal.of_floats(multipliers)}
    return {"multipliers": Signal(multipliers, Word(spec.requantize.multiplier_bits)), "shifts": Signal(shifts, SHIFT)}


def of_matrices(name: str, spec: Spec, a: QTensor, b: QTensor) -> Workload:
    """The operands of a @ b alone. Zero points that the spec folds into the bias are left out."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else None

    def lower(tensor: QTensor) -> _Lower:
        def stacked(x: Array, _: Array | int) -> Array:
            x = np.atleast_2d(x) if tensor is a or x.ndim > 1 else x[:, None]
            if batch is None:
                return x.reshape(1, -1, x.shape[-1])
            return np.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:])

        return stacked

    blocks = _block(spec, "inputs", a, (-1,)), _block(spec, "weights", b, (-2 if b.ndim > 1 else -1,))
    tensors = _operand(spec, "inputs", a, lower(a), blocks[0]) | _operand(spec, "weights", b, lower(b), blocks[1])
    return Workload(name, spec, tensors, blocks=blocks)


def _of_convolution(trace: LayerTrace) -> Workload:
    spec, layer, a, b = trace.spec, trace.layer, trace.inputs, trace.weights
    assert layer.window is not None
    if (count := trace.accumulators.size // b.shape[0] * layer.groups * math.prod(b.shape[1:])) > MAX_ELEMENTS:
        raise OperandError(
            f"{trace.name} unrolls to {count:,} inputs, past the limit of {MAX_ELEMENTS:,}; take fewer samples"
        )
    if np.any(layer.window.padding) and not _has_zero(spec.inputs.number_format):
        raise OperandError(
            f"{trace.name} pads its inputs with zeros, which {spec.inputs.format} has no code for; "
            "choose layers without padding with --layer"
        )
    own = _block(spec, "inputs", a, (1, 2, 3)), _block(spec, "weights", b, (1, 2, 3))
    unrolling = Unrolling.of(spec, b.shape, layer.window, layer.groups, tuple(filter(None, own)))
    has_idle_slots = unrolling.depth > math.prod(b.shape[1:])
    if has_idle_slots and not any(_has_zero(port.number_format) for port in (spec.inputs, spec.weights)):
        raise OperandError(
            f"{trace.name} leaves multipliers idle, and neither operand has a code for zero to give them"
        )
    blocks = (own[0] and unrolling.block, own[1] and unrolling.block)
    tensors = _operand(spec, "inputs", a, unrolling.left, blocks[0])
    tensors |= _operand(spec, "weights", b, unrolling.right, blocks[1])
    if unrolling.block is not None:
        return Workload(trace.name, spec, tensors, blocks=blocks)
    images = {
        side: Signal.of(x.stored, getattr(spec, side).number_format) for side, x in (("inputs", a), ("weights", b))
    }
    images["padding"] = images["inputs"].holding(_zero(a, images["inputs"].word, None).reshape(-1))
    return Workload(trace.name, spec, tensors, images=images)


def _has_zero(fmt: Format) -> bool:
    code_format = Word.of(fmt).format
    return code_format is None or code_format.decode(code_format.encode(np.zeros(1)))[0] == 0


def _block(spec: Spec, side: str, x: QTensor, k_axes: tuple[int, ...]) -> int | None:
    return None if spec.is_integer else Reals.of(x, getattr(spec, side), side, k_axes)[0].block


def _zero(x: QTensor, word: Word, block: int | None) -> Array:
    """What stands for zero in stored form: one number, or one for each sample or filter."""
    if word.format is not None:
        return word.format.encode(np.zeros(1))
    return np.zeros(1, np.int64) if block or not x.zero_point.any() else x.spread(x.zero_point)


def _operand(spec: Spec, side: str, x: QTensor, lower: _Lower, block: int | None) -> dict[str, Signal]:
    fmt, k_axis = getattr(spec, side).number_format, 2 if side == "inputs" else 1
    codes = Signal.of(x.stored, fmt)
    subtracts = bool(x.zero_point.any()) and (not spec.is_integer or spec.zero_points is ZeroPoints.SUBTRACT)

    def by_block(per_block: Array, filler: Array | int) -> Array:
        matrices = lower(np.broadcast_to(x.spread(per_block), x.shape), filler)
        return matrices.take(np.arange(0, matrices.shape[k_axis], block or matrices.shape[k_axis]), k_axis)

    zero = _zero(x, codes.word, block)
    filler = zero if subtracts or side == "inputs" or codes.word.format else 0
    tensors = {side: codes.holding(lower(codes.stored, filler))}
    if subtracts:
        tensors[f"{side[:-1]}_zero_points"] = codes.holding(compact(by_block(x.zero_point, zero)))
    if block is not None:
        scale_format = fmt.scale if isinstance(fmt, BlockFormat) else FLOAT32.format
        assert scale_format is not None
        inner = with_axes(x.scale, x.ndim) / with_axes(x.tensor_scale, x.ndim)
        word = Word.of(scale_format)
        one, scales = (word.stored(scale_format.encode(y)) for y in (np.ones(1), inner))
        tensors[f"{side[:-1]}_scales"] = Signal(by_block(scales, one), word)
    return tensors
