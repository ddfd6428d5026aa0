"""The public face of the engine."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hwsim.arith.arrays import Array, as_numbers, locate
from hwsim.arith.modes import Rounding
from hwsim.arith.random import Noise, stream_key
from hwsim.datapaths import Datapath, datapath_of
from hwsim.datapaths.analog import AnalogDatapath
from hwsim.datapaths.analog.placement import Site
from hwsim.datapaths.gather import Window, broadcastable, matmul_gemm
from hwsim.datapaths.integer import in_register
from hwsim.datapaths.operands import on_port
from hwsim.datapaths.plan import NOTHING, PlainMatmul
from hwsim.datapaths.result import Overflows, Result
from hwsim.engine.backend import Backend, backend_named
from hwsim.engine.multipliers import bias_settings
from hwsim.engine.output import Encode, OutputStage, after_readout, bias_operand_bits, can_requantize, has_readout
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.sparse import SparseWeights
from hwsim.errors import FormatError, OperandError, SlowPathWarning, SpecError, warn
from hwsim.formats import BlockFormat, Format, IntegerFormat, QTensor, get_format
from hwsim.formats.multipliers import is_findable
from hwsim.formats.qtensor import checked_zero_point
from hwsim.io import StrPath
from hwsim.spec import Spec, load_spec
from hwsim.spec.reading import save_spec
from hwsim.spec.sections import BiasMethod, ZeroPoints

_NO_SCALES = np.ones((1, 1)), np.ones((1, 1))
_NOT_ANALOG = "only an analog array has macros and conductances; set array.compute: analog"


class Requantized(QTensor):
    """What `Accelerator.requantize` gives: a tensor, with what happened on the way to it."""

    overflows: Overflows
    """The readout's overflows."""
    clipped: int


def checked_first_sample(first_sample: object) -> int:
    if not isinstance(first_sample, int | np.integer) or not 0 <= first_sample < 1 << 40:
        raise OperandError(f"first_sample must be a whole number from 0 to 2**40, not {first_sample!r}")
    return int(first_sample)


def _by_filter(x: Array, is_convolution: bool) -> Array:
    return x.reshape(-1, 1, 1) if is_convolution and x.ndim == 1 else x


def _channel_axis(is_convolution: bool, has_columns: bool) -> int:
    """A product with a vector has no axis of channels, so it gets one that no array has."""
    return -3 if is_convolution else -1 if has_columns else -sys.maxsize


def _checked_bias(datapath: Datapath, bias: ArrayLike, is_convolution: bool, has_columns: bool) -> Array:
    spec, point = datapath.spec, datapath.bias_fraction_bits
    if point is None or spec.bias.method is not BiasMethod.INTEGER:
        raise OperandError("only an integer datapath with bias.method: integer has a bias register; give the bias as c")
    held = _by_filter(in_register(bias, "bias", spec.bias.bits, point, "bias register"), is_convolution)
    if bits := bias_operand_bits(spec):
        operands, shift = bias_settings(held, bits, _channel_axis(is_convolution, has_columns))
        if (operands << shift != held).any():
            raise OperandError(
                f"with bias.operand_bits: {bits}, biases this large must be multiples of "
                f"{2.0 ** (int(shift.max()) - point):.17g}; round them, or give requantize one offset for all channels"
            )
    return held


def _checked_offset(spec: Spec, offset: float, scales: Array) -> int:
    if not has_readout(spec):
        raise OperandError("only an integer datapath's output stage takes an offset")
    point = spec.fraction_bits.accumulator - spec.requantize.readout_shift
    held = in_register(offset, "offset", min(spec.requantize.readout_bits, 63), point, "offset register")
    if held.size != 1 or (spec.requantize.shared_shift and np.unique(scales).size > 1):
        raise OperandError("the converter has one offset and one scale for all channels; give matmul a bias instead")
    return int(held.item())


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

    @cached_property
    def datapath(self) -> Datapath:
        return datapath_of(self.spec)

    def __getstate__(self) -> dict[str, object]:
        return {"spec": self.spec, "kernels": self.kernels}

    def using(self, kernels: str) -> "Accelerator":
        """The same accelerator on the `vector`, `portable` or `reference` path. All give the same bits."""
        return replace(self, kernels=kernels)

    def matmul(
        self,
        a: ArrayLike,
        b: ArrayLike,
        c: ArrayLike | None = None,
        *,
        bias: ArrayLike | None = None,
        first_sample: int = 0,
    ) -> Result:
        """a @ b + c, broadcast as in numpy. c is where the accumulators start.

        `bias`, in the same units as c, goes into the bias register and joins where `bias.position` says.
        """
        checked_first_sample(first_sample)
        if self._plain_matmul is None or bias is not None or (found := self._plain_matmul(a, b, c)) is None:
            return self._product(*self._operands(a, b), c, bias, first_sample)
        sums, (left, right, start) = found
        return Result(
            self.datapath,
            sums,
            _NO_SCALES,
            matmul_gemm(left.shape, right.shape),
            False,
            lambda: self._product(*self._operands(left, right), start).proven_bits,
            lambda: sums._replace(overflow_map=self._product(*self._operands(left, right), start).overflow_map()),
        )

    @cached_property
    def _plain_matmul(self) -> PlainMatmul | None:
        plans = (kernel.for_plain_matrices(self.spec) for kernel in self.datapath.kernels if self.backend.isa)
        return next(filter(None, plans), None)

    def _product(
        self,
        datapath: Datapath,
        a: QTensor,
        b: QTensor,
        c: ArrayLike | None,
        bias: ArrayLike | None = None,
        first_sample: int = 0,
        window: Window | None = None,
        groups: int = 1,
    ) -> Result:
        spec, plan = datapath.spec, datapath.plan_for_one_call(b, self.backend.isa, window, groups)
        is_convolution = window is not None
        start = NOTHING if c is None else _by_filter(datapath.start(c), is_convolution)
        loaded = NOTHING if bias is None else _checked_bias(datapath, bias, is_convolution, b.ndim > 1)
        a = datapath.read(a, "inputs", "", checked_first_sample(first_sample), plan.isa is not None)
        result = plan(a, start, loaded, datapath.noise(first_sample))
        if spec.sparsity.is_on:
            result.savings = SparseWeights(spec, b, window, groups).savings(result.gemm, a)
            if result.savings.misfit:
                warn(f"this product runs without the {spec.sparsity.pattern} pattern: {result.savings.misfit}")
        return result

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
        bias: ArrayLike | None = None,
        first_sample: int = 0,
    ) -> Result:
        """Convolve NCHW images with OIHW filters, as torch does. A c or bias with one axis is for each filter."""
        datapath, images, filters = self._operands(a, b, (1, 2, 3), (1, 2, 3))
        if filters.ndim != 4 or 0 in filters.shape:
            raise OperandError(f"filters have the shape (O, C / groups, h, w), all above 0, not {filters.shape}")
        window = Window.of(filters.shape[2:], stride, padding, dilation)
        return self._product(datapath, images, filters, c, bias, first_sample, window, groups)

    def requantize(
        self,
        result: Result,
        scale: ArrayLike,
        zero_point: int = 0,
        format: str | Format | None = None,
        *,
        relu: bool = False,
        offset: float | None = None,
        first_sample: int = 0,
    ) -> Requantized:
        """Run the output stage: result.values · scale, rounded, plus the zero point, and saturated.

        The format is `inputs.format` unless given. `scale` broadcasts against the result; after a
        convolution, one with a single axis has a scale for each filter. The outcome's own scale makes it
        stand for the same real numbers as the result.

        Ahead of the scale, `relu` clears negative numbers, and then one `offset` is subtracted from all of them.
        """
        if not isinstance(result, Result):
            raise OperandError("requantize takes the Result of matmul or conv2d")
        fmt = get_format(format or self.spec.inputs.format)
        if isinstance(fmt, BlockFormat):
            raise OperandError(f"{fmt} chooses its own scales; use hwsim.quantize(result.dequantize(), '{fmt}')")
        zero = checked_zero_point(zero_point, fmt)
        if zero.size != 1 or (zero.any() and self.spec.zero_points is ZeroPoints.UNSUPPORTED):
            raise OperandError("the output stage takes one zero point, and none with zero_points: unsupported")
        scales = as_numbers(scale, "scale").astype(np.float64)
        if (bad := ~np.isfinite(scales)).any():
            raise FormatError(f"{locate(bad, scales, 'scale')}, but a scale must be finite")
        scales = broadcastable(_by_filter(scales, result.is_convolution), result.shape, "scale")
        noise = Noise(stream_key(self.spec.seed, "requantize"), checked_first_sample(first_sample))
        spec, mode = result.spec, self.spec.requantize.rounding
        if spec.requantize != self.spec.requantize:  # The registers are the result's; the stage is this chip's.
            spec = spec.model_copy(update={"requantize": self.spec.requantize})
        if spec.fraction_bits.bias != result.spec.fraction_bits.bias and result.output_bias.any():
            raise OperandError("this result's bias waits for the output stage in the units of another readout_shift")
        if isinstance(fmt, IntegerFormat) and can_requantize(spec, fmt):
            draws = noise.of_shape(result.shape) if mode is Rounding.STOCHASTIC else NOTHING
            target = QuantParams.whole(fmt, 1, zero.item())
            stage = OutputStage(
                spec, (after_readout(spec, scales / fmt.step),), target, result.output_bias, draws=draws
            )
        else:
            stage = OutputStage(spec, (scales,), Encode(fmt, zero.item(), mode, noise), result.output_bias)
        stage.channel_axis, stage.relu = _channel_axis(result.is_convolution, result.gemm.n > 1), relu
        if offset is not None:
            stage.converter_offset = _checked_offset(spec, offset, scales)
        stage.check_scales()
        if spec.requantize.shared_shift and (step := stage.requantizer) and step.scale[step.settings[0] == 0].any():
            warn("a scale is too small beside the largest for requantize.shared_shift: its multiplier is 0")
        out = stage.run(result.for_output_stage, self.backend.isa)
        own_scale = result.scale / np.where(scales == 0, 1, scales)  # A scale of 0 leaves only zeros.
        own_scale = own_scale.reshape(()) if own_scale.size == 1 else own_scale
        tensor = Requantized.from_storage(out.array, fmt, own_scale, zero.item())
        tensor.overflows, tensor.clipped = Overflows({"readout": out.readout_overflows}), out.clipped
        return tensor

    def placement(self, depth: int, outputs: int, layer: str = "") -> Site:
        """The tile, macro, row and column of each weight of a (depth, outputs) matrix, and of each of its slices."""
        return AnalogDatapath.of(self.spec, _NOT_ANALOG).sites(depth, outputs, layer)

    def conductances(self, b: ArrayLike, layer: str = "") -> Array:
        """A matrix's cells in µS, as they are read: by its axes, slice, and cell of a pair, the positive first."""
        weights = on_port(b, "b", self.spec.weights, "weights", -2)
        if weights.ndim != 2:
            raise OperandError(f"b must be a matrix, and has the shape {weights.shape}")
        return AnalogDatapath.of(self.spec, _NOT_ANALOG).conductances(weights, layer)

    def save(self, path: StrPath) -> None:
        """Write every setting as a YAML file that `hwsim.accelerator` reads."""
        for multiplier in self.spec.multipliers:
            if not is_findable(multiplier):
                raise SpecError(
                    f"a file can only name a multiplier, so register {multiplier} or save its table as .npy"
                )
        save_spec(self.spec, path)

    def operands(self, a: ArrayLike, b: ArrayLike) -> tuple[Spec, QTensor, QTensor]:
        """The matrices as its ports take them, with the spec that they run on."""
        datapath, left, right = self._operands(a, b)
        return datapath.spec, left, right

    def _operands(
        self, a: ArrayLike, b: ArrayLike, a_axes: tuple[int, ...] = (-1,), b_axes: tuple[int, ...] = (-2,)
    ) -> tuple[Datapath, QTensor, QTensor]:
        left = on_port(a, "a", self.spec.inputs, "inputs", a_axes[0])
        right = on_port(b, "b", self.spec.weights, "weights", b_axes[0])
        return self.datapath.adapted(left, "inputs", a_axes).adapted(right, "weights", b_axes), left, right

    @property
    def summary(self) -> str:
        return f"{self.spec.name} ({', '.join(self.datapath.summary)})"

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
    if chip.kernels != "reference" and (warning := chip.datapath.slow_path_warning):
        warn(warning, SlowPathWarning)
    return chip
