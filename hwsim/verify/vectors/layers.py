"""The tensors of a workload, from a traced layer or a user's operands."""

import math
from collections.abc import Callable

import numpy as np

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.modes import Rounding
from hwsim.datapaths import datapath_of
from hwsim.datapaths.floating.result import accumulator_codes
from hwsim.datapaths.operands import Side
from hwsim.engine.output import OutputStage
from hwsim.errors import OperandError
from hwsim.formats import BlockFormat, Format, QTensor
from hwsim.graph.layer import rounding_noise
from hwsim.graph.trace import LayerTrace
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition
from hwsim.verify.vectors.geometry import Geometry, Unrolling
from hwsim.verify.vectors.signals import FLOAT32, PATTERN64, Signal, accumulator_word, compact
from hwsim.verify.words import Word

MAX_ELEMENTS = 1 << 28
SHIFT = Word(8)
_Lower = Callable[[Array, Array | int], Array]
"""It lays a tensor out as matrices. Its second argument fills the inputs' padding, or the weights' idle slots."""
OperandTensors = tuple[dict[str, Signal], tuple[int | None, int | None], dict[str, Signal]]
"""A workload's `tensors`, `blocks` and `images`."""


def after_the_operands(spec: Spec, trace: LayerTrace, geometry: Geometry) -> dict[str, Signal]:
    """The bias, the output stage's settings, the random draws and the results."""
    datapath, layer, shape = datapath_of(spec), trace.layer, trace.accumulators.shape
    plan = datapath.plan(trace.compiled_weights, None, layer.weights_of or trace.name, layer.window, layer.groups)
    call = plan.call(trace.inputs, bias=layer.array_bias)
    stage, bias = layer.output_stage(spec, plan.scales(call)), datapath.loaded_bias(plan, call)
    if bias is not None and spec.bias.position is BiasPosition.OUTPUT:
        stage.bias = bias
    settings = ({} if bias is None else {"bias": in_bias_register(spec, bias)}) | output_stage_tensors(stage)
    tensors = {name: x.holding(compact(geometry.as_matrices(x.stored))) for name, x in settings.items()}

    one_sample = (shape[0] // len(trace.samples), *shape[1:])
    if stage.requantizer and spec.requantize.rounding is Rounding.STOCHASTIC:
        draws = [rounding_noise(spec, trace.name, sample).of_shape(one_sample) for sample in trace.samples]
        tensors["draws"] = Signal(geometry.as_matrices(np.concatenate(draws)), Word(32, signed=False))
    if datapath.holds_weights_in_cells:
        grouped = layer.window is not None
        count = math.prod(geometry.matrix_shape[grouped:2]) // len(trace.samples)
        numbers = np.add.outer(np.multiply(trace.samples, count), np.arange(count)).astype(np.uint64)
        tensors["read_numbers"] = Signal(numbers.reshape(1 if grouped else geometry.groups, -1, 1), PATTERN64)
    if spec.sums_at_random or any(fault.rate and not fault.site.is_memory for fault in spec.fault_list):
        streams = (datapath.layer_noise(trace.name, sample, 1) for sample in trace.samples)
        keys = [stream.keys(one_sample) for stream in streams if stream]
        tensors["keys"] = Signal(geometry.as_matrices(np.concatenate(keys).view(np.uint64)), PATTERN64)

    accumulator, outputs = accumulator_word(spec), trace.outputs
    sums = trace.accumulators if accumulator.format is None else accumulator.stored(trace.accumulator_codes())
    final = Signal.of(outputs.stored, outputs.format) if isinstance(outputs, QTensor) else Signal.of_floats(outputs)
    tensors["accumulators"] = Signal(geometry.as_matrices(sums), accumulator)
    tensors["outputs"] = final.holding(geometry.as_matrices(final.stored))
    return tensors


def in_bias_register(spec: Spec, bias: Array) -> Signal:
    """Store what `Datapath.loaded_bias` gives. A float datapath's bias goes into the accumulator itself."""
    return Signal(bias, Word(spec.bias.bits)) if bias.dtype == np.int64 else in_accumulator(spec, bias)


def in_accumulator(spec: Spec, values: Array) -> Signal:
    """Return values of a float datapath's accumulator in stored form."""
    word = accumulator_word(spec)
    if word.format is not None:
        return Signal(accumulator_codes(spec, values), word)
    steps = np.ldexp(values, word.fraction_bits)
    exact = np.array([int(x) for x in steps.flat], object).reshape(steps.shape)
    return Signal(exact if word.bits > 64 else exact.astype(np.int64), word)


def output_stage_tensors(stage: OutputStage) -> dict[str, Signal]:
    """Return the tensors that program the stage's steps."""
    words = {"multipliers": Word(stage.spec.requantize.multiplier_bits), "shifts": SHIFT}
    words |= {"bias": Word(stage.spec.bias.operand_bits or stage.spec.bias.bits), "bias_shifts": SHIFT}

    def signal(name: str, x: Array) -> Signal:
        if name in words:
            return Signal(x, words[name])
        is_wide = name == "float64_scales" or (name == "offsets" and (x != x.astype(np.float32)).any())
        return Signal.of_float64_bits(x) if is_wide else Signal.of_floats(x)

    registers = {name: x for step in stage.steps for name, x in step.registers.items()}
    return {name: signal(name, registers[name]) for name in sorted(registers, key="offsets".__eq__)}


def of_matrices(spec: Spec, a: QTensor, b: QTensor) -> OperandTensors:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else None

    def left(x: Array, _: Array | int) -> Array:
        x = np.atleast_2d(x)
        if batch is None:
            return x.reshape(1, -1, x.shape[-1])
        return np.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(-1, *x.shape[-2:])

    def right(x: Array, filler: Array | int) -> Array:
        return left(x if x.ndim > 1 else x[:, None], filler)

    blocks = _block(spec, "inputs", a, (-1,)), _block(spec, "weights", b, (-2 if b.ndim > 1 else -1,))
    tensors = _operand(spec, "inputs", a, left, blocks[0]) | _operand(spec, "weights", b, right, blocks[1])
    return tensors, blocks, {}


def of_convolution(trace: LayerTrace) -> OperandTensors:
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
        return tensors, blocks, {}
    images = {"inputs": Signal.of(a.stored, spec.inputs.number_format)}
    images["weights"] = Signal.of(b.stored, spec.weights.number_format)
    images["padding"] = images["inputs"].holding(_zero(a, images["inputs"].word, None).reshape(-1))
    return tensors, (None, None), images


def _has_zero(fmt: Format) -> bool:
    code_format = Word.of(fmt).format
    return code_format is None or code_format.decode(code_format.encode(np.zeros(1)))[0] == 0


def _block(spec: Spec, side: Side, x: QTensor, k_axes: tuple[int, ...]) -> int | None:
    return datapath_of(spec).operand(x, side, side, k_axes).block


def _zero(x: QTensor, word: Word, block: int | None) -> Array:
    """What stands for zero in stored form: one number, or one for each sample or filter."""
    if word.format is not None:
        return word.format.encode(np.zeros(1))
    return np.zeros(1, np.int64) if block or not x.zero_point.any() else x.spread(x.zero_point)


def _operand(spec: Spec, side: str, x: QTensor, lower: _Lower, block: int | None) -> dict[str, Signal]:
    fmt, k_axis = getattr(spec, side).number_format, 2 if side == "inputs" else 1
    codes = Signal.of(x.stored, fmt)
    subtracts = bool(x.zero_point.any()) and not datapath_of(spec).folds_zero_points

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
