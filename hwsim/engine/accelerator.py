"""The public face of the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_integers, as_numbers, locate
from hwsim.arith.random import Noise, stream_key
from hwsim.arith.rounding import signed_range
from hwsim.arith.tile import instruction_sets
from hwsim.engine import output
from hwsim.engine.analog.cells import conductances
from hwsim.engine.analog.macros import check_digits
from hwsim.engine.analog.placement import Placement, Site
from hwsim.engine.analog.programmed import programmed
from hwsim.engine.backend import Backend
from hwsim.engine.convolution import Convolution
from hwsim.engine.fast import KernelBackend
from hwsim.engine.grid import Grid
from hwsim.engine.matmul import MatrixProduct
from hwsim.engine.ports import group_size, integers, on_port
from hwsim.engine.products import NOTHING, broadcastable, read_noise
from hwsim.engine.real_plan import slow_path_warning
from hwsim.engine.real_result import RealResult, exact_start
from hwsim.engine.result import Overflows, Result
from hwsim.engine.scoreboard import Scoreboard
from hwsim.engine.slow import ReferenceBackend
from hwsim.engine.sparse import SparseWeights
from hwsim.engine.window import Window
from hwsim.errors import HwsimError, OperandError, SlowPathWarning, SpecError, suggest, warn
from hwsim.files import StrPath
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor, get_format
from hwsim.formats.multipliers import is_findable
from hwsim.formats.qtensor import checked_scale, checked_zero_point
from hwsim.spec import Spec, load_spec
from hwsim.spec.reading import save_spec
from hwsim.spec.sections import ZeroPoints


def backend_named(kernels: str) -> Backend:
    """`vector` is the widest instruction set that the host has."""
    choices = ("vector", *instruction_sets(), "reference")
    if kernels not in choices:
        raise HwsimError(f"there are no '{kernels}' kernels on this machine; {suggest(str(kernels), choices)}")
    if kernels == "reference":
        return ReferenceBackend()
    return KernelBackend(instruction_sets()[0] if kernels == "vector" else kernels)


@dataclass(frozen=True, repr=False)
class Accelerator:
    """A spec that computes. It keeps no state between calls."""

    spec: Spec
    kernels: str = "vector"

    def __post_init__(self) -> None:
        if not isinstance(self.spec, Spec):
            raise SpecError("Accelerator takes a Spec; call hwsim.accelerator for a preset or a file")
        backend_named(self.kernels)

    @cached_property
    def backend(self) -> Backend:
        return backend_named(self.kernels)

    def using(self, kernels: str) -> "Accelerator":
        """The same accelerator on the `vector`, `portable` or `reference` path. All give the same bits."""
        return replace(self, kernels=kernels)

    def matmul(self, a: ArrayLike, b: ArrayLike, c: ArrayLike | None = None, *, first_sample: int = 0) -> Result:
        """a @ b + c, broadcast as in numpy. c is where the accumulators start."""
        output.checked_first_sample(first_sample)
        result = self._scoreboard and self._scoreboard.matmul(a, b, c, self._matmul)
        return result or self._matmul(a, b, c, first_sample)

    @cached_property
    def _scoreboard(self) -> Scoreboard | None:
        return None if self.kernels == "reference" else Scoreboard.of(self.spec)

    def _matmul(self, a: ArrayLike, b: ArrayLike, c: ArrayLike | None, first_sample: int = 0) -> Result:
        spec, left, right = self.operands(a, b)
        product = programmed(partial(MatrixProduct, self.backend, spec), spec, right, self.kernels)
        return _with_savings(product(left, _start(spec, c), noise=self._noise("sums", first_sample)), left, right)

    def conv2d(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike | None = None,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] | str = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        *,
        first_sample: int = 0,
    ) -> Result:
        """As torch's conv2d, of NCHW images and OIHW filters. A c with one axis has a start for each filter."""
        spec, images, filters = self.operands(a, b, (1, 2, 3), (1, 2, 3))
        if filters.ndim != 4 or 0 in filters.shape:
            raise OperandError(f"filters have the shape (O, C / groups, h, w), all above 0, not {filters.shape}")
        window, start = Window.of(filters.shape[2:], stride, padding, dilation), _start(spec, c)
        make = partial(Convolution, self.backend, spec, window=window, groups=groups)
        convolution = programmed(make, spec, filters, self.kernels, window, repr(groups))
        result = convolution(
            images, start.reshape(-1, 1, 1) if start.ndim == 1 else start, noise=self._noise("sums", first_sample)
        )
        return _with_savings(result, images, filters, window, groups)

    def requantize(
        self,
        result: Result,
        scale: ArrayLike,
        zero_point: int = 0,
        format: str | Format | None = None,
        *,
        first_sample: int = 0,
    ) -> output.Requantized:
        """Run the output stage: result.values · scale, rounded, plus the zero point, and saturated.

        The format is `inputs.format` unless given. `scale` broadcasts against the result; after a
        convolution, one with a single axis has a scale for each filter. The outcome's own scale makes it
        stand for the same real numbers as the result.
        """
        if not isinstance(result, Result):
            raise OperandError("requantize takes the Result of matmul or conv2d")
        fmt = get_format(format or self.spec.inputs.format)
        if isinstance(fmt, BlockFormat):
            raise OperandError(f"{fmt} chooses its own scales; use hwsim.quantize(result.dequantize(), '{fmt}')")
        zero = checked_zero_point(zero_point, fmt)
        if zero.size != 1 or (zero.any() and self.spec.zero_points is ZeroPoints.UNSUPPORTED):
            raise OperandError("the output stage takes one zero point, and none with zero_points: unsupported")
        scales = checked_scale(scale)
        if scales.ndim == 1 and result.is_convolution:
            scales = scales.reshape(-1, 1, 1)
        scales = broadcastable(scales, result.shape, "scale")
        noise = self._noise("requantize", first_sample)
        if isinstance(result, RealResult) or not isinstance(fmt, IntegerFormat):
            return output.requantize_in_float(
                self.backend, result, scales, fmt, zero, self.spec.requantize.rounding, noise
            )
        # The registers are the result's; the stage that reads them is this accelerator's.
        spec = result.spec.model_copy(update={"requantize": self.spec.requantize})
        if spec.fraction_bits.bias != result.spec.fraction_bits.bias and result.output_bias.any():
            raise OperandError("this result's bias waits for the output stage in the units of another readout_shift")
        grid, own_scale = Grid.whole(fmt, 1, zero.item()), result.scale / scales
        out = output.requantize(self.backend, replace(result, spec=spec), scales / fmt.step, grid, noise)
        own_scale = own_scale.reshape(()) if own_scale.size == 1 else own_scale
        tensor = output.Requantized.from_storage(out.array, fmt, own_scale, grid.zero_point)
        tensor.overflows, tensor.clipped = Overflows({"readout": out.readout_overflows}), out.clipped
        return tensor

    def placement(self, depth: int, outputs: int, layer: str = "") -> Site:
        """The tile, macro, row and column of each weight of a (depth, outputs) matrix, and of each of its slices."""
        if not self.spec.is_analog:
            raise SpecError("only an analog array has macros and conductances; set array.compute: analog")
        at = np.ogrid[:depth, :outputs, : len(self.spec.slicing.weights.digits)]
        return Site(*np.broadcast_arrays(*Placement(self.spec, layer, depth, outputs).site(0, *at)))

    def conductances(self, b: ArrayLike, layer: str = "") -> Array:
        """A matrix's cells in µS, as they are read: by its axes, slice, and cell of a pair, the positive first."""
        weights = on_port(b, "b", self.spec.weights, "weights", -2)
        if weights.ndim != 2:
            raise OperandError(f"b must be a matrix, and has the shape {weights.shape}")
        site, cut = self.placement(*weights.shape, layer), self.spec.slicing.weights  # type: ignore[call-arg,arg-type]
        steps = integers(weights, self.spec.weights, "b")
        steps = steps - weights.spread(weights.zero_point) if self.spec.zero_points is ZeroPoints.SUBTRACT else steps
        check_digits(cut, steps, "weights")
        placement = Placement(self.spec, layer, *weights.shape)
        by_slice = Site(*(np.moveaxis(x, -1, 0) for x in site))
        return np.moveaxis(conductances(placement, cut.of(steps), by_slice)[1], 0, 2).copy()

    def save(self, path: StrPath) -> None:
        """Write every setting as a YAML file that `hwsim.accelerator` reads."""
        for multiplier in self.spec.multipliers:
            if not is_findable(multiplier):
                raise SpecError(
                    f"a file can only name a multiplier, so register {multiplier} or save its table as .npy"
                )
        save_spec(self.spec, path)

    def operands(
        self, a: ArrayLike, b: ArrayLike, a_axes: tuple[int, ...] = (-1,), b_axes: tuple[int, ...] = (-2,)
    ) -> tuple[Spec, QTensor, QTensor]:
        """As its ports take them, with the spec to run them on: real datapaths take scales by group as they come."""
        spec, operands = self.spec, []
        for x, name, section, axes in ((a, "a", "inputs", a_axes), (b, "b", "weights", b_axes)):
            port = getattr(spec, section)
            operands.append(tensor := on_port(x, name, port, section, axes[0]))
            if (
                tensor.scale.size * tensor.zero_point.size > 1
                and tensor.ndim > max(*axes, 0)
                and not (port.block_size or spec.is_integer)
            ):
                size = group_size(tensor, tuple(max(axis, -tensor.ndim) for axis in axes))
                if size is not None:
                    spec = spec.updated({f"{section}.granularity": max(size, 2), "inputs.dynamic": True})
        return spec, operands[0], operands[1]

    def _noise(self, stage: str, first_sample: int) -> Noise:
        if stage == "sums" and self.spec.is_analog:
            return read_noise(self.spec, "", output.checked_first_sample(first_sample))
        return Noise(stream_key(self.spec.seed, stage), output.checked_first_sample(first_sample))

    @property
    def summary(self) -> str:
        spec, array = self.spec, self.spec.array
        operands = f"{spec.inputs.format}×{spec.weights.format}"
        parts = [
            f"{array.rows}×{array.cols} {'analog' if spec.is_analog else array.dataflow}"
            if spec.fused.alignment_bits is None
            else f"fused blocks of {spec.tree.size}",
            f"{operands} by {spec.product.multiplier}" if spec.product.multiplier else operands,
            *[f"{_adc_name(spec)} ADC"] * spec.is_analog,
            *[f"{spec.sparsity.pattern} sparse"] * (spec.sparsity.pattern is not None),
            *[f"skips zeros in {spec.sparsity.skip}"] * (spec.sparsity.skip is not None),
            f"{spec.accumulator_name} accumulator",
            spec.accumulator.overflow,
        ]
        return f"{spec.name} ({', '.join(parts)})"

    def __repr__(self) -> str:
        return f"<Accelerator {self.summary}>"


def accelerator(
    source: StrPath | Mapping[str, Any] | Spec | Accelerator = "int8",
    overrides: Mapping[str, Any] | None = None,
    *,
    kernels: str | None = None,
) -> Accelerator:
    """An accelerator from a preset's name, a YAML file or a mapping, with overrides such as {"array.rows": 8}."""
    given, usual = (source.spec, source.kernels) if isinstance(source, Accelerator) else (source, "vector")
    chip = Accelerator(load_spec(given, overrides), kernels or usual)
    if chip.kernels != "reference" and (warning := slow_path_warning(chip.spec)):
        warn(warning, SlowPathWarning)
    return chip


def _with_savings(result: Result, a: QTensor, b: QTensor, window: Window | None = None, groups: int = 1) -> Result:
    if not result.spec.sparsity.is_on:
        return result
    savings = SparseWeights(result.spec, b, window, groups).savings(result.gemm, a)
    if savings.misfit:
        message = f"this product runs without the {result.spec.sparsity.pattern} pattern: {savings.misfit}"
        warn(message)
    return replace(result, savings=savings)


def _adc_name(spec: Spec) -> str:
    levels = spec.adc.level_count
    return "ideal" if levels is None else f"{levels}-level" if levels & levels - 1 else f"{levels.bit_length() - 1}-bit"


def _start(spec: Spec, c: ArrayLike | None) -> Array:
    if c is None:
        return NOTHING
    if not spec.is_integer:
        return exact_start(spec, c)
    given, bits, point = as_numbers(c, "c"), spec.accumulator.bits, spec.fraction_bits.accumulator
    registers, bad = as_integers(given, *signed_range(bits), point)
    if bad is not None:
        steps = f" in steps of {2.0**-point:g}" if point else ""
        raise OperandError(f"{locate(bad, given, 'c')} is not a value of the {bits}-bit accumulator{steps}")
    return np.array(registers, np.int64)
