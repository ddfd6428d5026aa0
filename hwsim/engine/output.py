"""The output stage: the steps from the accumulators to the next tensor.

`OutputStage.steps` is the one place that puts them in order, for `requantize`, layers, traces and exports alike.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import ClassVar, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, locate, with_axes
from hwsim.arith.buffers import aligned, flat, largest_magnitude, memory_order, spelled_out
from hwsim.arith.clamping import Clamp
from hwsim.arith.modes import Rounding
from hwsim.arith.random import Noise
from hwsim.arith.rounding import round_float, signed_range
from hwsim.arith.threads import over_rows
from hwsim.datapaths import datapath_of
from hwsim.datapaths.plan import NOTHING
from hwsim.engine import runtimes
from hwsim.engine.backend import Backend, KernelBackend, ReferenceBackend, clamped, each
from hwsim.engine.kernels import output as kernels
from hwsim.engine.multipliers import bias_settings, channel_maximum, requantizer_settings
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import NO_INTEGERS, Rescaler, clamp_of, requantized_in_float32
from hwsim.errors import OperandError, warn
from hwsim.formats import Format, IntegerFormat
from hwsim.reference import output as reference
from hwsim.spec import Spec
from hwsim.spec.sections import BiasMethod, BiasPosition, Division, QuantizeMethod, Requantize, RequantizeMethod

_ONE, _ZERO = np.array(1), np.array(0)
_FAR = float(1 << 40)
Counted = tuple[Array, int]
"""A step's results, and how many of them saturated."""


class OutputStep(ABC):
    """One step of the output stage. Its arrays broadcast against its input."""

    is_readout: ClassVar[bool] = False
    """Whether what it saturates counts as an overflow of the readout, or else as a clipped output."""

    @abstractmethod
    def run(self, x: Array, isa: str) -> Counted: ...

    @abstractmethod
    def reference(self, x: Array) -> Counted:
        """Compute what `run` does with `hwsim.reference`, one number at a time."""

    @property
    def registers(self) -> dict[str, Array]:
        """What a test bench programs it with, by the names of an export's tensors."""
        return {}


@dataclass
class Readout(OutputStep):
    """The accumulator, shifted and saturated to `requantize.readout_bits`."""

    stage: Requantize
    is_readout = True

    def run(self, x: Array, isa: str) -> Counted:
        stage = self.stage
        if not stage.readout_shift and stage.readout_bits >= 8 * x.itemsize:
            return x, 0
        unseen = 0 if stage.readout_guard_bits is None else max(stage.readout_shift - stage.readout_guard_bits, 0)
        x, shift = x >> min(unseen, 8 * x.itemsize - 1) if unseen else x, np.array(stage.readout_shift - unseen)
        dtype = np.dtype(np.int64) if stage.readout_shift < 0 else x.dtype
        return Rescaler(isa, [0], [_ONE], _ZERO, shift, stage.readout_rounding, _register(stage.readout_bits), dtype)(x)

    def reference(self, x: Array) -> Counted:
        return _saturating(lambda register: reference.read_out(self.stage, register), x)


@dataclass
class AddBias(OutputStep):
    """A bias that has waited for the output stage joins the readout, in 64 bits."""

    bias: Array
    is_readout = True

    def run(self, x: Array, isa: str) -> Counted:
        dtype = x.dtype if largest_magnitude(x) + largest_magnitude(self.bias) < 1 << 31 else np.dtype(np.int64)
        return Rescaler(isa, [0], [_ONE], self.bias, _ZERO, Rounding.FLOOR, _register(64), dtype)(x)

    def reference(self, x: Array) -> Counted:
        return _saturating(reference.add_bias, x, self.bias)


@dataclass
class AddShiftedBias(OutputStep):
    """The same, for a bias of `bias.operand_bits` in each channel and one left shift, as in NVDLA's X1 stage."""

    bias: Array
    bits: int
    channel_axis: int
    is_readout = True

    @cached_property
    def _adder(self) -> AddBias:
        return AddBias(np.asarray(self.registers["bias"] << self.registers["bias_shifts"]))

    def run(self, x: Array, isa: str) -> Counted:
        return self._adder.run(x, isa) if self.bias.any() else (x, 0)

    def reference(self, x: Array) -> Counted:
        def add(number: int, bias: int, least: int, most: int) -> tuple[int, bool]:
            return reference.add_bias(number, reference.shifted_bias(bias, self.bits, least, most))

        least, most = ~channel_maximum(~self.bias, self.channel_axis), channel_maximum(self.bias, self.channel_axis)
        return _saturating(add, x, self.bias, least, most)

    @cached_property
    def registers(self) -> dict[str, Array]:
        return dict(zip(("bias", "bias_shifts"), bias_settings(self.bias, self.bits, self.channel_axis), strict=True))


class Rectify(OutputStep):
    """A ReLU ahead of the scale. Under a positive scale it equals the clamp that follows a layer."""

    def run(self, x: Array, isa: str) -> Counted:
        return np.where(x < 0, 0, x), 0

    def reference(self, x: Array) -> Counted:
        return np.array(each(reference.rectify, x), x.dtype).reshape(x.shape), 0


@dataclass
class Requantizer(OutputStep):
    """The requantizer: times a scale, by `requantize.method`, rounded and clamped."""

    stage: Requantize
    scale: Array
    target: QuantParams
    draws: Array
    """The random numbers of stochastic rounding."""
    channel_axis: int = -1
    _rescalers: dict[str, Rescaler] = field(default_factory=dict, init=False)

    def run(self, x: Array, isa: str) -> Counted:
        stage, target, is_random = self.stage, self.target, self.stage.rounding is Rounding.STOCHASTIC
        if stage.method is RequantizeMethod.FLOAT64:
            products = np.clip(x * self.scale.astype(np.float64), -_FAR, _FAR)
            return target.held(round_float(products, stage.rounding.number, self.draws if is_random else 0))
        if stage.method is RequantizeMethod.FLOAT32:

            def run(x: Array, scale: Array, draws: Array) -> Counted:
                noise = flat(np.broadcast_to(draws, x.shape)) if is_random else NO_INTEGERS
                return requantized_in_float32(x, scale, stage.rounding, noise, target)

            return _in_memory_order(run, x, self.settings[0], self.draws)
        if isa not in self._rescalers:
            (multiplier, shift), first_shift = self.settings, stage.multiplier_bits - 1 if stage.double_rounding else 0
            given = stage.rounding, clamp_of(target), target.dtype, first_shift
            self._rescalers[isa] = Rescaler(isa, [0], [multiplier], _ZERO, shift, *given)
        return self._rescalers[isa](x, draws=self.draws if is_random else None)

    @cached_property
    def settings(self) -> tuple[Array, Array]:
        """The multipliers and the shifts."""
        return requantizer_settings(self.stage, self.scale, self.channel_axis)

    def reference(self, x: Array) -> Counted:
        ends = -channel_maximum(-self.scale, self.channel_axis), channel_maximum(self.scale, self.channel_axis)
        results = each(lambda *numbers: reference.requantize(self.stage, *numbers), x, self.scale, self.draws, *ends)
        return clamped(results, x.shape, self.target)

    @property
    def registers(self) -> dict[str, Array]:
        multipliers, shifts = self.settings
        if self.stage.method is RequantizeMethod.MULTIPLIER:
            return {"multipliers": multipliers, "shifts": shifts}
        return {"scales" if self.stage.method is RequantizeMethod.FLOAT32 else "float64_scales": multipliers}


@dataclass
class ScaleInFloat64(OutputStep):
    """f32(x·scale), with the products taken in float64. The scale may come as a row's and a column's."""

    factors: tuple[Array, ...]

    def run(self, x: Array, isa: str) -> Counted:
        by_row, by_column = self.factors[0], self.factors[-1]
        is_matrix = len(self.factors) == 2 and x.ndim > 1 and x.size and x.flags.c_contiguous
        if not (is_matrix and by_row.shape[-1:] == by_column.shape[-2:-1] == (1,)):
            return np.asarray(x * self.registers["float64_scales"], np.float32), 0
        *batch, rows, cols = x.shape
        if by_column.size == by_column.shape[-1]:
            rows, b_scales = x.size // cols, spelled_out(by_column, (*by_column.shape[:-1], cols), np.float64)
        else:
            b_scales = spelled_out(by_column, (*batch, 1, cols), np.float64)
        source, a_scales = flat(x), spelled_out(by_row, (*x.shape[:-1], 1), np.float64)
        out = aligned(x.size, np.float32)
        over_rows(lambda i, j: kernels.to_floats(i, j, rows, source, a_scales, b_scales, out), len(a_scales), cols)
        return out.reshape(x.shape), 0

    def reference(self, x: Array) -> Counted:
        return _floats(
            lambda number, *factors: reference.scale_in_float64(number, math.prod(factors)), x, *self.factors
        )

    @property
    def registers(self) -> dict[str, Array]:
        return {"float64_scales": np.asarray(reduce(np.multiply, self.factors))}


@dataclass
class ScaleInFloat32(OutputStep):
    """f32(f32(x)·f32(scale))."""

    scale: Array
    name: str = "scales"

    def run(self, x: Array, isa: str) -> Counted:
        with np.errstate(all="ignore"):
            floats = x.astype(np.float32, copy=False)
            return np.asarray(floats * self.scale.astype(np.float32) if (self.scale != 1).any() else floats), 0

    def reference(self, x: Array) -> Counted:
        return _floats(reference.scale_in_float32, x, self.scale)

    @property
    def registers(self) -> dict[str, Array]:
        return {self.name: self.scale}


@dataclass
class AddInFloat32(OutputStep):
    """f32(f32(x) + offset), rounded once. Offsets are float64 where their own product is fused with this sum."""

    offsets: Array

    def run(self, x: Array, isa: str) -> Counted:
        if x.dtype == self.offsets.dtype == np.float32:
            with np.errstate(all="ignore"):
                return np.add(x, self.offsets, out=x), 0  # An earlier step made x.
        return _in_memory_order(lambda x, offsets: (runtimes.multiply_add(x, 1.0, offsets), 0), x, self.offsets)

    def reference(self, x: Array) -> Counted:
        return _floats(reference.add_in_float32, x, self.offsets)

    @property
    def registers(self) -> dict[str, Array]:
        return {"offsets": self.offsets}


@dataclass
class Quantize(OutputStep):
    """The quantizer from float32 to an integer format, by `elementwise.quantize`."""

    target: QuantParams
    method: QuantizeMethod

    def on(self, backend: Backend, x: Array) -> Counted:
        return backend.quantize(x.astype(np.float32, copy=False), self.target, self.method)

    def run(self, x: Array, isa: str) -> Counted:
        return self.on(KernelBackend(isa), x)

    def reference(self, x: Array) -> Counted:
        return self.on(ReferenceBackend(), x)


@dataclass
class Encode(OutputStep):
    """The encoder from float32 to any format. It rounds as the format does, which the conformance kit checks."""

    format: Format
    zero_point: int
    mode: Rounding
    draws: Noise

    def run(self, x: Array, isa: str = "") -> Counted:
        fmt, mode, x = self.format, self.mode, np.asarray(x, np.float64)
        if fmt.nan_codes is None and np.isnan(x).any():
            raise OperandError(f"{locate(np.isnan(x), x, 'output')}, and {fmt} has no NaN")
        noise = self.draws.of_shape(x.shape).reshape(-1) if mode is Rounding.STOCHASTIC else 0
        if isinstance(fmt, IntegerFormat):
            steps = fmt.rounded_steps(x.reshape(-1), mode, noise) + self.zero_point
            stored = fmt.clipped(steps)
            return stored.reshape(x.shape), int(np.count_nonzero(stored != steps))
        if fmt.has_own_encode:
            codes = fmt.encode(x, mode, seed=self.draws.key + self.draws.first_sample)
        else:
            codes = fmt.codes_or_none(x.reshape(-1), mode, True, noise)
        return fmt.to_storage(codes).reshape(x.shape), int(np.count_nonzero((x < fmt.min_value) | (x > fmt.max_value)))

    def reference(self, x: Array) -> Counted:
        return self.run(x)


class Output(NamedTuple):
    array: Array
    readout_overflows: int
    clipped: int


@dataclass
class OutputStage:
    """How one spec's output stage is programmed. Its arrays broadcast against the accumulators."""

    spec: Spec
    scales: tuple[Array, ...]
    """Their product is the scale of the numbers that leave the readout."""
    target: QuantParams | Encode | None = None
    """None leaves the outputs in float32."""
    bias: Array = field(default_factory=lambda: NOTHING)
    prescale: Array | None = None
    """Under `bias.method: scaled`, the input's scale, which is applied before the weights'."""
    offsets: Array | None = None
    """A float bias."""
    draws: Array = field(default_factory=lambda: NOTHING)
    channel_axis: int = -1
    """The accumulators' axis of output channels, counted from the end. Settings that share a shift lie along it."""
    relu: bool = False
    converter_offset: int | None = None
    """What a converter subtracts from a number of the readout's width, before it scales."""

    @classmethod
    def of_layer(
        cls, spec: Spec, scales: tuple[Array, Array], target: QuantParams | None, offsets: Array | None
    ) -> "OutputStage":
        """`scales` are the inputs' and the weights'. With a target, the inputs have only one."""
        if not has_readout(spec):
            return cls(spec, scales, target, offsets=offsets)
        if target is None:
            return cls(spec, (scales[0], after_readout(spec, scales[1])), offsets=offsets)
        own, product, division = scales[0].item(), np.asarray(scales[0] * scales[1]), spec.requantize.division
        if spec.bias.method is BiasMethod.SCALED:  # oneDNN is handed the input's scale as its reciprocal.
            first, rest = np.asarray(np.float32(1) / runtimes.reciprocal(own)), after_readout(spec, product / own)
            return cls(spec, (rest,), target, prescale=first, offsets=offsets)
        if division is not Division.FLOAT64:
            product = runtimes.product_scale(division, own, np.asarray(product / own))
        return cls(
            spec, (after_readout(spec, runtimes.divided(division, product, target.unit)),), target, offsets=offsets
        )

    @cached_property
    def steps(self) -> list[OutputStep]:
        """A step keeps what it has prepared, so the fields must not change after this."""
        stage, target, reads_out = self.spec.requantize, self.target, has_readout(self.spec)
        steps: list[OutputStep] = [Readout(stage)] if reads_out else []
        if self.bias is not NOTHING and (bits := bias_operand_bits(self.spec)):
            steps.append(AddShiftedBias(self.bias, bits, self.channel_axis))
        elif self.bias is not NOTHING and self.bias.any():
            steps.append(AddBias(self.bias))
        if self.relu:
            steps.append(Rectify())
        if self.converter_offset is not None:
            steps += [Readout(Requantize(readout_bits=stage.readout_bits)), AddBias(np.array(-self.converter_offset))]
        offsets = [] if self.offsets is None else [AddInFloat32(self.offsets)]
        if reads_out and target is None:
            return [*steps, ScaleInFloat64(self.scales), *offsets]
        scale = np.asarray(reduce(np.multiply, self.scales))
        if reads_out and isinstance(target, QuantParams) and self.prescale is None:
            return [*steps, *offsets, Requantizer(stage, scale, target, self.draws, self.channel_axis)]
        if reads_out and isinstance(target, Encode):
            steps.append(ScaleInFloat64((after_readout(self.spec, np.ones(())),)))
        if self.prescale is not None:
            steps.append(ScaleInFloat32(self.prescale, "prescales"))
        steps += [ScaleInFloat32(scale), *offsets]
        if isinstance(target, QuantParams):
            return [*steps, Quantize(target, self.spec.elementwise.quantize)]
        return steps if target is None else [*steps, target]

    @property
    def requantizer(self) -> Requantizer | None:
        """The last step, if codes are reached without a float in between."""
        return last if isinstance(last := self.steps[-1], Requantizer) else None

    def as_one_product(self) -> tuple[Array, Clamp] | None:
        """The scales and the clamp, if the stage takes an int32 sum x to the int16 code of nearest_even(x·scale)."""
        stage, step = self.spec.requantize, self.requantizer
        if step is None or len(self.steps) != 2 or stage.readout_shift or stage.readout_bits < 32:
            return None
        if (
            stage.method is not RequantizeMethod.MULTIPLIER
            or stage.double_rounding
            or stage.rounding is not Rounding.NEAREST_EVEN
        ):
            return None
        multipliers, shifts = step.settings
        scales = np.asarray(np.ldexp(multipliers, -shifts))
        is_exact = largest_magnitude(multipliers) < 1 << 53 and bool((np.abs(scales) < 1 << 19).all())
        return (scales, clamp_of(step.target)) if is_exact and step.target.dtype == np.int16 else None

    @property
    def only_scales_to_floats(self) -> bool:
        """Whether the stage takes any int32 sum x to f32(x·scale), with the scale of the sums themselves."""
        stage, kinds = self.spec.requantize, [type(step) for step in self.steps]
        keeps_sums = stage.readout_bits >= 32 and stage.readout_shift == self.spec.fraction_bits.accumulator == 0
        return kinds == [Readout, ScaleInFloat64] and keeps_sums and self.spec.bias.position is not BiasPosition.OUTPUT

    def check_scales(self) -> None:
        if (step := self.requantizer) is not None:
            largest = np.asarray(step.scale.flat[np.abs(step.scale).argmax()] if step.scale.size else 0.0)
            if requantizer_settings(step.stage, largest)[0] == 0 and largest:  # This also refuses what is too large.
                warn("a scale is too small for requantize.shift or max_shift: its multiplier is 0")

    def run(self, x: Array, isa: str | None) -> Output:
        """x is a result's `for_output_stage`. With no instruction set, the reference runs."""
        counts = [0, 0]
        for step in self.steps:
            x, count = step.reference(x) if isa is None else step.run(x, isa)
            counts[step.is_readout] += count
        return Output(x, counts[True], counts[False])


def has_readout(spec: Spec) -> bool:
    """Whether the stage begins with the registers' integers, or else with their values in float32."""
    return datapath_of(spec).dtype.kind == "i"


def bias_operand_bits(spec: Spec) -> int | None:
    """The bits that the output stage stores of each channel's bias, if it does not take the bias whole."""
    return spec.bias.operand_bits if spec.bias.position is BiasPosition.OUTPUT and has_readout(spec) else None


def requantizes(spec: Spec, target: QuantParams | None) -> bool:
    """Whether a layer's outputs come from the requantizer, or else by way of float32 numbers."""
    return target is not None and can_requantize(spec, target.format) and spec.bias.method is not BiasMethod.SCALED


def can_requantize(spec: Spec, fmt: Format) -> bool:
    """Whether the requantizer takes this datapath's accumulators to this format, with no float in between."""
    return has_readout(spec) and isinstance(fmt, IntegerFormat)


def after_readout(spec: Spec, scale: Array) -> Array:
    """A scale for a result's values, as one for the integers that leave the readout."""
    shift = spec.requantize.readout_shift - spec.fraction_bits.accumulator
    return np.asarray(np.ldexp(scale, shift) if shift else scale)


def _register(bits: int) -> Clamp:
    return Clamp(0, *signed_range(bits), 1, 1)


def _in_memory_order(run: Callable[..., Counted], x: Array, *settings: Array) -> Counted:
    """Kernels read x as it lies, such as channels last, and leave their results in the same order."""
    order, back = memory_order(x)
    out, count = run(x.transpose(order), *(with_axes(one, x.ndim).transpose(order) for one in settings))
    return out.transpose(back), count


def _saturating(function: Callable[..., tuple[int, bool]], x: Array, *settings: Array) -> Counted:
    pairs = each(function, x, *settings)
    return np.array([held for held, _ in pairs], np.int64).reshape(x.shape), sum(lost for _, lost in pairs)


def _floats(function: Callable[..., float], x: Array, *settings: Array) -> Counted:
    return np.array(each(function, x, *settings), np.float32).reshape(x.shape), 0
