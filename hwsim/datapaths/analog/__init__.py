"""The analog datapath: integer operands, weights held in cells, and columns that ADCs read."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import Keyed, Noise, stream_key
from hwsim.datapaths.analog.cells import conductances
from hwsim.datapaths.analog.macros import ReferenceMacros, check_digits, read_macros
from hwsim.datapaths.analog.placement import Placement, Site
from hwsim.datapaths.analog.ranging import RANDOM_ROWS, digital_twin, ideal_twin, random_operand, ranged, some_of
from hwsim.datapaths.gather import Window, k_axes
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.integer.operands import integers
from hwsim.datapaths.interface import Datapath, Walk, datapath_of
from hwsim.datapaths.plan import NO_SHORT_CUTS, NOTHING, Call, Plan, ShortCuts
from hwsim.datapaths.result import Conversions, Result, Sums, summed_squares
from hwsim.datapaths.timing import NO_SAVINGS, Gemm, Savings, Sizes, Tiling
from hwsim.errors import OperandError, SpecError, warn
from hwsim.formats import QTensor
from hwsim.spec import Spec
from hwsim.spec.analog import AdcRange, registered_devices
from hwsim.spec.sections import PeArray, Timing, ZeroPoints

_MOST_KEPT_WEIGHTS = 1 << 22


def read_noise(spec: Spec, layer: str, first_sample: int) -> Noise:
    """Each chip has reads of its own."""
    return Noise(stream_key(spec.seed, spec.read_seed, layer, "reads"), first_sample)


class LayerReads(NamedTuple):
    """Keys a layer's left vectors by sample, whatever axes they have."""

    noise: Noise
    samples: int

    def keys(self, shape: tuple[int, ...]) -> Array:
        samples = 1 if math.prod(shape) % self.samples else self.samples
        return self.noise.keys((samples, math.prod(shape) // samples)).reshape(shape)


class AnalogPlan(Plan):
    def __call__(
        self,
        a: QTensor,
        start: Array = NOTHING,
        bias: Array = NOTHING,
        noise: Keyed | None = None,
        short_cuts: ShortCuts = NO_SHORT_CUTS,
    ) -> Result:
        spec = self.datapath.spec
        given = a, start, bias, noise or read_noise(spec, self.layer, 0)
        result = super().__call__(*given)

        def on(twin: Callable[[Spec], Spec]) -> Result:
            where = self.weights, self.isa, self.layer, self.window, self.groups
            return self.kept(twin, lambda: datapath_of(twin(spec)).plan(*where))(*given)

        def codes() -> Array:
            adc, by_digit = self.run(replace(self.call(*given), records_adc_codes=True)).adc, spec.slicing.counts
            assert adc is not None
            assert adc.codes is not None
            by_output = np.moveaxis(adc.codes, 0, -1)
            return by_output.reshape(*by_output.shape[:-1], len(adc.codes) // math.prod(by_digit), *by_digit)

        def powers() -> tuple[float, float]:
            exact, point = on(digital_twin), spec.fraction_bits
            whole = exact.registers + np.ldexp(exact.output_bias.astype(np.float64), point.accumulator - point.bias)
            return summed_squares(whole), summed_squares(held - exact.registers)

        held, adc = result.held, result.sums.adc
        assert adc is not None
        if adc.unmeasured:
            where = f"layer {self.layer}" if self.layer else "this product"
            warn(f"{where} reaches sums that were never measured on this chip")
        result.conversions = Conversions(*adc[:3], codes, lambda: _adc_codes(on(ideal_twin)), powers)
        return result


def _adc_codes(result: Result) -> Array:
    assert result.conversions is not None
    return result.conversions.codes()


@dataclass(frozen=True)
class _Programming:
    key: Hashable
    make: Callable[[], tuple[object, Plan]] = field(compare=False)


@lru_cache(maxsize=4)
def _programmed(request: _Programming) -> tuple[object, Plan]:
    return request.make()


class AnalogDatapath(IntegerDatapath):
    counters = ("conversions", "adc_clipped", "unmeasured")
    unread = ("cells", "pe")  # Cells are programmed before any kernel runs.
    plan_type = AnalogPlan
    widths = ("accumulator.bits", "adc.bits")
    holds_weights_in_cells = True

    @classmethod
    def of(cls, spec: Spec, refusal: str) -> "AnalogDatapath":
        """Return the spec's datapath if it is analog, and else raise the refusal."""
        if not isinstance(datapath := datapath_of(spec), cls):
            raise SpecError(refusal)
        return datapath

    def reference(self, plan: Plan, call: Call) -> Sums:
        return read_macros(plan, call, lambda macros: ReferenceMacros(macros).run)

    def plan(self, b: QTensor, isa: str | None, layer: str = "", window: Window | None = None, groups: int = 1) -> Plan:
        """ADCs that have not been calibrated take their ranges from random inputs."""
        plan = super().plan(b, isa, layer, window, groups)
        if not self.needs_calibration:
            return plan
        depth = b.shape[k_axes(window, b.ndim)[1][0]]
        shape = (depth,) if window is None else (depth * groups, window.span(0), window.span(1))
        inputs = random_operand(self.spec.inputs, (RANDOM_ROWS, *shape))
        return self.calibrated(isa, inputs, b, window, groups, True).plan(b, isa, layer, window, groups)

    def plan_for_one_call(self, b: QTensor, isa: str | None, window: Window | None = None, groups: int = 1) -> Plan:
        """Programming is slow, and gives the same cells each time, so the last few plans are kept."""
        if b.stored.size > _MOST_KEPT_WEIGHTS:
            return self.plan(b, isa, "", window, groups)
        parts = [np.array(x, order="C") for x in (b.stored, b.scale, b.zero_point)]
        contents = tuple((x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()) for x in parts)
        own = QTensor.from_storage(parts[0], b.format, parts[1], parts[2], b.block)
        device = registered_devices().get(self.spec.cells.model)  # The cache keeps it alive, and so its id unique.
        key = self.spec, contents, b.format.name, b.block, id(device), isa, window, repr(groups)
        return _programmed(_Programming(key, lambda: (device, self.plan(own, isa, "", window, groups))))[1]

    @property
    def needs_calibration(self) -> bool:
        return self.spec.adc.range is AdcRange.CALIBRATED and self.spec.adc.level_count is not None

    def calibrated(
        self, isa: str | None, a: QTensor | None, b: QTensor, window: Window | None, groups: int, is_fixed: bool
    ) -> Datapath:
        """Return the datapath with its ADCs' ranges fixed. A convolution's `a` holds single windows."""
        if not self.needs_calibration:
            return self
        if a is None:
            raise SpecError(
                "it was compiled for a digital array, and so has no inputs for adc.range: calibrated; compile it again"
            )
        ideal = datapath_of(ideal_twin(self.spec))
        if not is_fixed:
            return datapath_of(
                ranged(self.spec, lambda at: _adc_codes(ideal.plan(some_of(b, at), isa)(some_of(a, at))), a.shape[0])
            )
        if window is None and b.ndim > 2:  # Ranges must not depend on which matrices share a call.
            b, groups = random_operand(self.spec.weights, (b.shape[-2], RANDOM_ROWS)), 1
        plan = ideal.plan(b, isa, "", window and replace(window, padding=((0, 0), (0, 0))), groups)
        return datapath_of(ranged(self.spec, lambda at: _adc_codes(plan(some_of(a, at))), a.shape[0]))

    def noise(self, first_sample: int) -> Keyed:
        return read_noise(self.spec, "", first_sample)

    def layer_noise(self, layer: str, first_sample: int, samples: int) -> Keyed:
        return LayerReads(read_noise(self.spec, layer, first_sample), samples)

    def proven_bits(self, plan: Plan, call: Call) -> None:
        """Noise has no bound."""

    def layer_proven_bits(
        self, b: QTensor | None, window: Window | None, depth: int, zero_points: Sequence[int | None], bias: Array
    ) -> None:
        """Noise has no bound."""

    @property
    def without_noise(self) -> Spec:
        return digital_twin(self.spec)

    def walks(self, a: QTensor, b: QTensor, start: Array, bias: Array, keys: Array) -> Iterator[Walk]:
        raise OperandError("an analog array has no PEs or waveform; --output shows its conversions")

    def sites(self, depth: int, outputs: int, layer: str) -> Site:
        at = np.ogrid[:depth, :outputs, : len(self.spec.slicing.weights.digits)]
        return Site(*np.broadcast_arrays(*Placement(self.spec, layer, depth, outputs).site(0, *at)))

    def conductances(self, b: QTensor, layer: str) -> Array:
        spec, (depth, outputs), steps = self.spec, b.shape, integers(self.spec, b, "weights")
        steps = steps - b.spread(b.zero_point) if spec.zero_points is ZeroPoints.SUBTRACT else steps
        check_digits(spec.slicing.weights, steps, "weights")
        by_slice = Site(*(np.moveaxis(x, -1, 0) for x in self.sites(depth, outputs, layer)))
        read = conductances(Placement(spec, layer, depth, outputs), spec.slicing.weights.of(steps), by_slice)[1]
        return np.moveaxis(read, 0, 2).copy()

    def tiling(self, sizes: Sizes) -> Tiling:
        """A macro holds its weights, and has as many columns as it has whole outputs."""
        cols = self.spec.slicing.outputs_per_macro
        return Tiling(PeArray(rows=self.spec.array.rows, cols=cols, timing=Timing.UNMODELLED), sizes)

    def cycles(self, gemm: Gemm, saved: Savings = NO_SAVINGS) -> int | None:
        """One group of active rows of one macro is read in a cycle."""
        if self.spec.array.timing is Timing.UNMODELLED:
            return None
        slicing = self.spec.slicing
        reads = -(-gemm.slots // slicing.active_rows) * -(-gemm.n // slicing.outputs_per_macro)
        return gemm.count * gemm.m * reads * len(slicing.inputs.digits)

    def conversions_per_output(self, slots: int) -> int:
        return -(-slots // self.spec.slicing.active_rows) * self.steps_per_mac

    @property
    def steps_per_mac(self) -> int:
        return math.prod(self.spec.slicing.counts)

    @property
    def summary(self) -> list[str]:
        array, levels, (_, operands, *rest) = self.spec.array, self.spec.adc.level_count, super().summary
        adc = (
            "ideal"
            if levels is None
            else f"{levels}-level"
            if levels & levels - 1
            else f"{levels.bit_length() - 1}-bit"
        )
        return [f"{array.rows}×{array.cols} analog", operands, f"{adc} ADC", *rest]
