"""Work for the array as its registers see it: bits in, bits out, and no real-valued scale in between."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, as_float64
from hwsim.arith.random import hashed_at
from hwsim.arith.rounding import signed_range
from hwsim.engine import schedule
from hwsim.engine.accelerator import backend_named
from hwsim.engine.analog.ranging import needs_ranges
from hwsim.engine.grid import Grid
from hwsim.engine.matmul import MatrixProduct, UnrolledConvolution
from hwsim.engine.output import scaled_in_turn
from hwsim.engine.products import NOTHING, read_noise
from hwsim.engine.result import Result
from hwsim.engine.sparse import SparseWeights
from hwsim.engine.tiling import Sizes, Tiling
from hwsim.errors import DataError, OperandError
from hwsim.formats import QTensor
from hwsim.formats.spans import element_of
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition, Method
from hwsim.verify.vectors.geometry import Geometry
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, PATTERN64, RESULTS, Signal

if TYPE_CHECKING:
    from hwsim.graph.trace import LayerTrace

_ALL = slice(None)


class _GivenKeys(NamedTuple):
    """Stands in for `Noise`, whose keys follow an output's place in its layer."""

    patterns: Array

    def keys(self, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(self.patterns.astype(np.uint64).view(np.int64), shape)


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """g products of (m, k) by (k, n), each followed by the output stage if it has the tensors for one."""

    name: str
    spec: Spec
    tensors: Mapping[str, Signal]
    """Each has the three axes that `signals.AXES` gives it."""
    grid: Grid | None = None
    """Of integer outputs."""
    blocks: tuple[int | None, int | None] = (None, None)
    """The extent along k of the inputs' scales, and of the weights'."""
    geometry: Geometry | None = None
    images: Mapping[str, Signal] = field(default_factory=dict)
    """A whole convolution's own `inputs`, `weights` and `padding`."""
    samples: tuple[int, ...] = ()
    purpose: str = ""
    weights_of: str = ""
    """The earlier layer whose analog cells it uses, if it shares that layer's weights."""

    @classmethod
    def from_trace(cls, layer: "LayerTrace") -> "Workload":
        """One layer of `sim.trace(...)`."""
        from hwsim.verify.vectors.layers import lowered

        return lowered(layer)

    @property
    def sizes(self) -> Sizes:
        g, m, k = self.tensors["inputs"].stored.shape
        return Sizes(g, m, k, self.tensors["weights"].stored.shape[2])

    @property
    def tiling(self) -> Tiling:
        return Tiling.of(self.spec, self.sizes)

    @property
    def has_output_stage(self) -> bool:
        return any(name in self.tensors for name in ("multipliers", "scales", "float64_scales"))

    def on(self, spec: Spec) -> "Workload":
        """The same bits for other hardware, without results. ADCs that it would calibrate keep their ranges."""
        own = self.spec
        if (
            needs_ranges(spec)
            and own.adc.low is not None
            and (spec.slicing, spec.adc.level_count) == (own.slicing, own.adc.level_count)
        ):
            spec = spec.updated({"adc.low": own.adc.low, "adc.high": own.adc.high})
        return replace(self, spec=spec, tensors={k: x for k, x in self.tensors.items() if k not in RESULTS})

    @property
    def is_grouped(self) -> bool:
        return self.geometry is not None and self.geometry.window is not None

    def numbered(self) -> "Workload":
        """With the number of each read of an analog array, which keys its noise."""
        if "read_numbers" in self.tensors:
            return self
        g, m, _, _ = self.sizes
        return self.with_tensors(read_numbers=Signal(np.arange(g * m, dtype=np.uint64).reshape(g, m, 1), PATTERN64))

    def with_tensors(self, **tensors: Signal) -> "Workload":
        return replace(self, tensors={**self.tensors, **tensors})

    def operand(self, side: str) -> QTensor:
        """`inputs` or `weights`, with the scales and zero points that act inside the array."""
        fmt, block = getattr(self.spec, side).number_format, self.blocks[side == "weights"]
        scales, zeros = (self.tensors.get(f"{side[:-1]}_{part}") for part in ("scales", "zero_points"))
        return QTensor.from_storage(
            self.tensors[side].storage(fmt),
            fmt,
            1.0 if scales is None else scales.values,
            0 if zeros is None else zeros.stored,
            None if block is None else tuple(block if axis == "k" else 1 for axis in AXES[side]),
        )

    def sums(self, kernels: str = "vector") -> Result:
        kind = UnrolledConvolution if self.is_grouped else MatrixProduct
        product = kind(backend_named(kernels), self.spec, self.operand("weights"), self.weights_of or self.name)
        start, bias, keys = (self.tensors.get(name) for name in ("start", "bias", "keys"))
        if self.spec.is_integer:
            first, loaded = (NOTHING if x is None else x.stored.astype(np.int64, copy=False) for x in (start, bias))
            reads = None
            if self.spec.is_analog:
                numbers = self.numbered().tensors["read_numbers"].stored[..., 0]
                reads = _GivenKeys(hashed_at(read_noise(self.spec, self.name, 0).key, numbers))
            return product(self.operand("inputs"), first, loaded, reads)
        preloaded = start or bias
        noise = None if keys is None else _GivenKeys(keys.stored)
        return product(self.operand("inputs"), NOTHING if preloaded is None else preloaded.values, noise=noise)

    @property
    def _gemm(self) -> schedule.Gemm:
        g, m, k, n = self.sizes
        return schedule.Gemm(g, m, n, k, k)

    @cached_property
    def sparse_weights(self) -> SparseWeights | None:
        return SparseWeights(self.spec, self.operand("weights")) if self.spec.sparsity.is_on else None

    @cached_property
    def savings(self) -> schedule.Savings:
        held = self.sparse_weights
        return schedule.NO_SAVINGS if held is None else held.savings(self._gemm, self.operand("inputs"))

    @property
    def cycles(self) -> int | None:
        return schedule.cycles(self.spec, self._gemm, self.savings)

    def outputs_of(self, accumulators: Signal, kernels: str = "vector") -> Signal:
        """What the output stage makes of these accumulators."""
        backend, stage, tensors, grid = backend_named(kernels), self.spec.requantize, self.tensors, self.grid
        if self.spec.is_integer:
            waits = self.spec.bias.position is BiasPosition.OUTPUT and "bias" in tensors
            bias = tensors["bias"].stored.astype(np.int64) if waits else np.zeros((1, 1, 1), np.int64)
            bias = np.clip(bias, *signed_range(self.spec.bias.bits))
            x = backend.read_out(stage, accumulators.stored.astype(np.int64), bias)[0]
            if grid is not None and "prescales" not in tensors:
                if "offsets" in tensors:
                    x = backend.add_offsets(x, self._offsets(stage.method))
                draws = tensors["draws"].stored.astype(np.int64) if "draws" in tensors else None
                return Signal.of(backend.requantize(stage, x, self._scales(), grid, draws)[0], grid.format)
            if "prescales" in tensors:
                floats = scaled_in_turn(x, tensors["prescales"].values, self._scales())
            else:
                floats = np.asarray(x * self._scales(), np.float32)
        else:
            with np.errstate(all="ignore"):
                floats = _as_float32(accumulators) * self._scales().astype(np.float32)
        if "offsets" in tensors:
            with np.errstate(all="ignore"):
                floats += tensors["offsets"].values.astype(np.float32)
        if grid is None:
            return Signal.of_floats(floats)
        if np.isnan(floats).any():
            raise DataError(f"{self.name}: an accumulator is NaN, which {grid.format} cannot hold")
        return Signal.of(backend.quantize(floats, grid, self.spec.elementwise.quantize)[0], grid.format)

    def _offsets(self, method: Method) -> Array:
        """A float bias that joins the readout: float32, or the bits of a float64 where its product is fused."""
        if method is not Method.FLOAT32:
            raise OperandError(
                f"{self.name} has a float bias in its output stage, so requantize.method must be float32"
            )
        offsets = self.tensors["offsets"]
        return offsets.values if offsets.word.format else offsets.stored.astype(np.uint64).view(np.float64)

    def _scales(self) -> Array:
        tensors = self.tensors
        if "multipliers" in tensors:
            return np.asarray(np.ldexp(tensors["multipliers"].values, -tensors["shifts"].stored.astype(np.int64)))
        if "scales" in tensors:
            return tensors["scales"].values
        return tensors["float64_scales"].stored.astype(np.uint64).view(np.float64)

    def solved(self, kernels: str = "vector") -> "Workload":
        """With its `accumulators` and `outputs` worked out."""
        if self.spec.is_analog and "read_numbers" not in self.tensors:
            return self.numbered().solved(kernels)
        accumulators = Signal.of_result(self.sums(kernels))
        outputs = {"outputs": self.outputs_of(accumulators, kernels)} if self.has_output_stage else {}
        return self.with_tensors(accumulators=accumulators, **outputs)

    def part(self, groups: slice = _ALL, rows: slice = _ALL, cols: slice = _ALL) -> "Workload":
        """Some of the products, rows of the left operand and columns of the right one."""
        sizes, spans = self.sizes, {}
        for axis, asked, what in (("g", groups, "groups"), ("m", rows, "rows"), ("n", cols, "columns")):
            spans[axis] = run_of(self.name, sizes.along(axis)[0], what, asked)
        if tuple(map(len, spans.values())) == sizes.along("gmn"):
            return self
        if self.spec.is_analog and (len(spans["g"]), len(spans["n"])) != sizes.along("gn"):
            raise OperandError(f"{self.name} is analog, and its weights must keep their columns; take only some rows")
        geometry = self.geometry and replace(
            self.geometry, corner=tuple(np.add(self.geometry.corner, [s.start for s in spans.values()]).tolist())
        )
        cut = self.taken({axis: slice(span.start, span.stop) for axis, span in spans.items()})
        return replace(cut, geometry=geometry)

    def taken(self, along: Mapping[str, slice | Array]) -> "Workload":
        """Chosen positions along g, m or n. It no longer knows where in its layer they lie."""

        def cut(name: str, signal: Signal) -> Signal:
            x = signal.stored
            for position, axis in enumerate(AXES[name]):
                if axis in along and (x.shape[position] > 1 or name in ("inputs", "weights", *RESULTS)):
                    x = x[(_ALL,) * position + (along[axis],)]
            return signal.holding(x)

        return replace(self, tensors={k: cut(k, x) for k, x in self.tensors.items()}, geometry=None, images={})

    def dots(self, g: Array, m: Array, n: Array) -> "Workload":
        """Single outputs, each as a product of its own."""
        at = {"g": g, "m": m, "n": n}

        def picked(name: str, signal: Signal) -> Signal:
            axes, x = AXES[name], signal.stored
            if "k" in axes:
                x, axes = np.moveaxis(x, axes.index("k"), 2), axes.replace("k", "")
            found = x[tuple(at[axis] % length for axis, length in zip(axes, x.shape, strict=False))]
            return signal.holding(found.reshape((len(g), -1, 1) if axes == "gn" else (len(g), 1, -1)))

        return replace(self, tensors={k: picked(k, x) for k, x in self.tensors.items()}, geometry=None, images={})

    def padded(self, sizes: Sizes) -> "Workload":
        """Without results. New operands are zeros, new rows and columns have no bias, and the rest repeats its edge."""
        tensors, grown = {}, dict(zip("gmkn", np.subtract(sizes, self.sizes).tolist(), strict=True))
        for name, signal in self.on(self.spec).tensors.items():
            widths = [(0, grown[axis] * (n > 1)) for axis, n in zip(AXES[name], signal.stored.shape, strict=True)]
            if name in BY_BLOCK:
                k, block = AXES[name].index("k"), self.blocks[name.startswith("weight")]
                widths[k] = (0, -(-sizes.k // block) - signal.stored.shape[k] if block and widths[k][1] else 0)
            if name not in ("inputs", "weights"):
                mode = "constant" if name in ("start", "bias") and signal.word.format is None else "edge"
                tensors[name] = signal.holding(np.pad(signal.stored, widths, mode))  # type: ignore[call-overload]
        for side in ("inputs", "weights"):
            signal, zeros = self.tensors[side], tensors.get(f"{side[:-1]}_zero_points")
            filled = np.empty(sizes.along(AXES[side]), signal.stored.dtype)
            last_block = tuple(slice(-1, None) if axis == "k" else _ALL for axis in AXES[side])
            filled[...] = self.zero(side) if zeros is None else zeros.stored[last_block]
            filled[tuple(map(slice, signal.stored.shape))] = signal.stored
            tensors[side] = signal.holding(filled)
        return replace(self, tensors=tensors, images={})

    def zero(self, side: str) -> int:
        """An operand's zero in stored form; in a format without one, the value nearest to it."""
        fmt = element_of(getattr(self.spec, side).number_format)
        return int(self.tensors[side].word.stored(fmt.encode(np.zeros(1)))[0])

    def __repr__(self) -> str:
        return f"<Workload {self.name}: {'×'.join(map(str, self.sizes))}, {', '.join(self.tensors)}>"


def _as_float32(accumulators: Signal) -> Array:
    """Rounded once."""
    word = accumulators.word
    wide = accumulators.values if word.format else np.ldexp(as_float64(accumulators.stored), -word.fraction_bits)
    return np.asarray(wide, np.float32)


def run_of(name: str, count: int, what: str, asked: slice) -> range:
    span = range(count)[asked]
    if not span or span.step != 1:
        raise OperandError(f"{name} has {count} {what}, so {_text(asked)} takes no run of them")
    return span


def _text(span: slice) -> str:
    return ":".join("" if end is None else str(end) for end in (span.start, span.stop))
