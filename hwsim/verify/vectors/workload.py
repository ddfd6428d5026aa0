"""Work for the array as its registers see it, bits in and bits out, and its weights as a sparse array stores them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import GivenKeys, hashed_at
from hwsim.arith.rounding import signed_range
from hwsim.datapaths import Datapath, datapath_of
from hwsim.datapaths.analog import read_noise
from hwsim.datapaths.faults import FaultyPlan
from hwsim.datapaths.interface import Walk
from hwsim.datapaths.plan import NOTHING, Plan
from hwsim.datapaths.result import Result
from hwsim.datapaths.timing import NO_SAVINGS, Gemm, Savings, Sizes, Tiling
from hwsim.engine.backend import backend_named
from hwsim.engine.output import OutputStage
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.sparse import SlotOrder, SparseWeights, kept_slots
from hwsim.errors import DataError, OperandError
from hwsim.formats import QTensor
from hwsim.formats.spans import element_of
from hwsim.graph.trace import LayerTrace
from hwsim.spec import Spec
from hwsim.spec.sections import BiasPosition, RequantizeMethod
from hwsim.spec.sparsity import Pattern
from hwsim.verify.vectors import layers
from hwsim.verify.vectors.geometry import Geometry
from hwsim.verify.vectors.signals import AXES, BY_BLOCK, PATTERN64, RESULTS, Signal
from hwsim.verify.words import Word

_ALL = slice(None)


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A batch of g products of (m, k) by (k, n), each followed by the output stage if it has the tensors for one."""

    name: str
    spec: Spec
    tensors: Mapping[str, Signal]
    """Each has the three axes that `signals.AXES` gives it."""
    grid: QuantParams | None = None
    """The format, zero point and clamp of integer outputs."""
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
    def from_trace(cls, layer: LayerTrace) -> "Workload":
        """Make the workload of one layer of `sim.trace(...)`."""
        if not isinstance(layer, LayerTrace):
            raise OperandError(f"{getattr(layer, 'name', layer)} does not run on the array, so it has no vectors")
        spec = layer.ranged_spec
        if layer.layer.kind == "matmul" and spec.sparsity.pattern:  # A pattern is for fixed weights.
            spec = spec.updated({"sparsity.pattern": None})
        if layer.layer.window is None:
            tensors, blocks, images = layers.of_matrices(spec, layer.inputs, layer.weights)
        else:
            tensors, blocks, images = layers.of_convolution(layer)
        geometry = Geometry(layer.accumulators.shape, len(tensors["inputs"].stored), layer.layer.window)
        tensors |= layers.after_the_operands(spec, layer, geometry)
        if spec.faults:  # Those in the memories have acted.
            spec = spec.with_faults(fault for fault in spec.fault_list if not fault.site.is_memory)
        if spec.has_faults_by_sample and len(layer.samples) > 1:
            raise OperandError(f"{layer.name} has faults that meet each sample alone, so take one sample at a time")
        grid, weights_of = layer.layer.grid, layer.layer.weights_of
        return cls(layer.name, spec, tensors, grid, blocks, geometry, images, layer.samples, weights_of=weights_of)

    @classmethod
    def of_matrices(cls, name: str, spec: Spec, a: QTensor, b: QTensor) -> "Workload":
        """The operands of a @ b alone. Zero points that the spec folds into the bias are left out."""
        tensors, blocks, _ = layers.of_matrices(spec, a, b)
        return cls(name, spec, tensors, blocks=blocks)

    @property
    def datapath(self) -> Datapath:
        return datapath_of(self.spec)

    @property
    def sizes(self) -> Sizes:
        g, m, k = self.tensors["inputs"].stored.shape
        return Sizes(g, m, k, self.tensors["weights"].stored.shape[2])

    @property
    def tiling(self) -> Tiling:
        return self.datapath.tiling(self.sizes)

    @property
    def has_output_stage(self) -> bool:
        return any(name in self.tensors for name in ("multipliers", "scales", "float64_scales"))

    def on(self, spec: Spec) -> "Workload":
        """Put the same bits on other hardware, without results. ADCs that it would calibrate keep their ranges."""
        own = self.spec
        lacks_ranges = own.adc.low is not None and datapath_of(spec).needs_calibration
        if lacks_ranges and (spec.slicing, spec.adc.level_count) == (own.slicing, own.adc.level_count):
            spec = spec.updated({"adc.low": own.adc.low, "adc.high": own.adc.high})
        return replace(self, spec=spec, tensors={k: x for k, x in self.tensors.items() if k not in RESULTS})

    @property
    def is_grouped(self) -> bool:
        return self.geometry is not None and self.geometry.window is not None

    def numbered(self) -> "Workload":
        """Add the number of each read of an analog array, which keys its noise."""
        if "read_numbers" in self.tensors or not self.datapath.holds_weights_in_cells:
            return self
        g, m, _, _ = self.sizes
        return self.with_tensors(read_numbers=Signal(np.arange(g * m, dtype=np.uint64).reshape(g, m, 1), PATTERN64))

    def with_tensors(self, **tensors: Signal) -> "Workload":
        return replace(self, tensors={**self.tensors, **tensors})

    def operand(self, side: str) -> QTensor:
        """Return `inputs` or `weights`, with the scales and zero points that act inside the array."""
        fmt, block = getattr(self.spec, side).number_format, self.blocks[side == "weights"]
        scales, zeros = (self.tensors.get(f"{side[:-1]}_{part}") for part in ("scales", "zero_points"))
        return QTensor.from_storage(
            self.tensors[side].storage(fmt),
            fmt,
            1.0 if scales is None else scales.values,
            0 if zeros is None else zeros.stored,
            None if block is None else tuple(block if axis == "k" else 1 for axis in AXES[side]),
        )

    def preloads(self) -> tuple[Array, Array]:
        """Return c and the bias, as the datapath takes them."""
        start, bias = (self.tensors.get(name) for name in ("start", "bias"))
        if bias is not None and (shifts := self.tensors.get("bias_shifts")) is not None:
            bias = Signal(bias.stored.astype(np.int64) << shifts.stored, Word(64))
        dtype = self.datapath.dtype
        return NOTHING if start is None else start.numbers(dtype), NOTHING if bias is None else bias.numbers(dtype)

    def sums(self, kernels: str = "vector") -> Result:
        plan, noise = self.planned(kernels)
        return plan(self.operand("inputs"), *self.preloads(), noise)

    def faulty_walks(self, outputs: Array) -> Iterator[Walk]:
        """Trace outputs, counted in C order, where they lie: a fault does not reach all of them alike."""
        plan, noise = self.planned("reference")
        assert isinstance(plan, FaultyPlan)
        return plan.walks(plan.call(self.operand("inputs"), *self.preloads(), noise), outputs)

    def planned(self, kernels: str = "vector") -> tuple[Plan, GivenKeys | None]:
        """The plan of its weights, and the keys of its draws."""
        isa, groups = backend_named(kernels).isa, self.sizes.g if self.is_grouped else 1
        plan = self.datapath.plan(self.operand("weights"), isa, self.weights_of or self.name, groups=groups)
        noise = GivenKeys(self.tensors["keys"].stored) if "keys" in self.tensors else None
        if self.datapath.holds_weights_in_cells:
            numbers = self.numbered().tensors["read_numbers"].stored[..., 0]
            noise = GivenKeys(hashed_at(read_noise(self.spec, self.name, 0).key, numbers))
        return plan, noise

    @property
    def _gemm(self) -> Gemm:
        g, m, k, n = self.sizes
        return Gemm(g, m, n, k, k)

    @cached_property
    def sparse_weights(self) -> SparseWeights | None:
        return SparseWeights(self.spec, self.operand("weights")) if self.spec.sparsity.is_on else None

    @cached_property
    def savings(self) -> Savings:
        held = self.sparse_weights
        return NO_SAVINGS if held is None else held.savings(self._gemm, self.operand("inputs"))

    @property
    def cycles(self) -> int | None:
        return self.datapath.cycles(self._gemm, self.savings)

    def outputs_of(self, accumulators: Signal, kernels: str = "vector") -> Signal:
        """What the output stage makes of these accumulators."""
        x = accumulators.numbers(self.datapath.dtype, is_rounded=True)
        if self.grid is not None and np.isnan(x).any():
            raise DataError(f"{self.name}: an accumulator is NaN, which {self.grid.format} cannot hold")
        out = self._output_stage().run(x, backend_named(kernels).isa).array
        return Signal.of_floats(out) if self.grid is None else Signal.of(out, self.grid.format)

    def programmed(self) -> "Workload":
        """A copy with the nearest settings that its spec's output stage can take."""
        return self.with_tensors(**layers.output_stage_tensors(self._output_stage()))

    def _output_stage(self) -> OutputStage:
        spec, tensors = self.spec, self.tensors
        stage = OutputStage(spec, (self._scales(),), self.grid)
        if spec.bias.position is BiasPosition.OUTPUT and "bias" in tensors:
            stage.bias = np.clip(self.preloads()[1].astype(np.int64), *signed_range(spec.bias.bits))
        if "prescales" in tensors:
            stage.prescale = tensors["prescales"].values
        if "draws" in tensors:
            stage.draws = tensors["draws"].stored.astype(np.int64)
        if (offsets := tensors.get("offsets")) is not None:
            stage.offsets = offsets.values.astype(np.float32) if offsets.word.format else offsets.as_float64_bits
            if stage.requantizer and spec.requantize.method is not RequantizeMethod.FLOAT32:
                raise OperandError(
                    f"{self.name} has a float bias in its output stage, so requantize.method must be float32"
                )
        return stage

    def _scales(self) -> Array:
        tensors = self.tensors
        if "multipliers" in tensors:
            return np.asarray(np.ldexp(tensors["multipliers"].values, -tensors["shifts"].stored.astype(np.int64)))
        if "scales" in tensors:
            return tensors["scales"].values
        return tensors["float64_scales"].as_float64_bits

    def results(self, sums: Result, kernels: str = "vector") -> dict[str, Signal]:
        """The `accumulators` that hold these sums, and the `outputs` if there is an output stage."""
        accumulators = Signal.of_result(sums)
        outputs = {"outputs": self.outputs_of(accumulators, kernels)} if self.has_output_stage else {}
        return {"accumulators": accumulators} | outputs

    def solved(self, kernels: str = "vector") -> "Workload":
        """A copy with its `accumulators` and `outputs` worked out."""
        return self.numbered().with_tensors(**self.results(self.sums(kernels), kernels))

    def part(self, groups: slice = _ALL, rows: slice = _ALL, cols: slice = _ALL) -> "Workload":
        """Take some of the products, rows of the left operand and columns of the right one."""
        sizes, spans = self.sizes, {}
        for axis, asked, what in (("g", groups, "groups"), ("m", rows, "rows"), ("n", cols, "columns")):
            spans[axis] = run_of(self.name, sizes.along(axis)[0], what, asked)
        if tuple(map(len, spans.values())) == sizes.along("gmn"):
            return self
        if self.datapath.holds_weights_in_cells and (len(spans["g"]), len(spans["n"])) != sizes.along("gn"):
            raise OperandError(f"{self.name} is analog, and its weights must keep their columns; take only some rows")
        keeps_its_pes = not (self.spec.has_faults_by_sample or spans["n"].start % self.tiling.array.cols)
        if self.spec.has_array_faults and not keeps_its_pes:
            raise OperandError(f"a part of {self.name} would meet other PEs or cycles than its faults; take all of it")
        firsts = [span.start for span in spans.values()]
        geometry = self.geometry and replace(self.geometry, corner=tuple(np.add(self.geometry.corner, firsts).tolist()))
        cut = self.taken({axis: slice(span.start, span.stop) for axis, span in spans.items()})
        return replace(cut, geometry=geometry)

    def taken(self, along: Mapping[str, slice | Array]) -> "Workload":
        """Take chosen positions along g, m or n. The result does not know where in the layer they lie."""

        def cut(name: str, signal: Signal) -> Signal:
            x = signal.stored
            for position, axis in enumerate(AXES[name]):
                if axis in along and (x.shape[position] > 1 or name in ("inputs", "weights", *RESULTS)):
                    x = x[(_ALL,) * position + (along[axis],)]
            return signal.holding(x)

        return replace(self, tensors={k: cut(k, x) for k, x in self.tensors.items()}, geometry=None, images={})

    def dots(self, g: Array, m: Array, n: Array) -> "Workload":
        """Take single outputs, each as a product of its own."""
        at = {"g": g, "m": m, "n": n}

        def picked(name: str, signal: Signal) -> Signal:
            axes, x = AXES[name], signal.stored
            if "k" in axes:
                x, axes = np.moveaxis(x, axes.index("k"), 2), axes.replace("k", "")
            found = x[tuple(at[axis] % length for axis, length in zip(axes, x.shape, strict=False))]
            return signal.holding(found.reshape((len(g), -1, 1) if axes == "gn" else (len(g), 1, -1)))

        return replace(self, tensors={k: picked(k, x) for k, x in self.tensors.items()}, geometry=None, images={})

    def padded(self, sizes: Sizes) -> "Workload":
        """Grow to these sizes, without results. New operands and biases are zeros, and settings repeat their edge."""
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


def run_of(name: str, count: int, what: str, asked: slice) -> range:
    span = range(count)[asked]
    if not span or span.step != 1:
        text = ":".join("" if end is None else str(end) for end in (asked.start, asked.stop))
        raise OperandError(f"{name} has {count} {what}, so {text} takes no run of them")
    return span


class PackedWeights(NamedTuple):
    """The kept weights and their indices, both (g, entries, n). Entry e lies at k = e // kept · group + its index."""

    values: Signal
    indices: Signal
    pattern: Pattern

    @classmethod
    def of(cls, workload: Workload) -> Self | None:
        """Return None for dense weights. Zero skipping has one group, and keeps what the fullest column needs."""
        spec, (g, _, k, n) = workload.spec, workload.sizes
        held = workload.sparse_weights
        if held is None or not (held.pattern or spec.sparsity.skips_weights):
            return None
        columns = workload.datapath.nonzero(workload.operand("weights"), "weights").swapaxes(1, 2).reshape(g * n, k)
        pattern = held.pattern or Pattern(max(int(columns.sum(1).max()), 1), k)
        groups = SlotOrder.of(spec.convolution, columns.shape).in_groups(columns, pattern.group, False)
        slots = np.nonzero(kept_slots(groups, pattern.kept).reshape(g * n, -1))[1]
        slots = slots.reshape(g, n, -1)[..., : pattern.depth(k)].swapaxes(1, 2)
        values = workload.tensors["weights"].holding(np.take_along_axis(with_plain_zeros(workload), slots, 1))
        index = Word(max((pattern.group - 1).bit_length(), 1), signed=False)
        return cls(values, Signal(slots % pattern.group, index), pattern)

    def rebuilt(self, workload: Workload) -> Array:
        """Return the dense (g, k, n) weights. The workload gives the shape, and the code of a zero."""
        firsts = np.arange(self.values.stored.shape[1]) // self.pattern.kept * self.pattern.group
        dense = _zeros(workload).copy()
        np.put_along_axis(dense, firsts[:, None] + self.indices.stored.astype(np.int64), self.values.stored, 1)
        return dense


def with_plain_zeros(workload: Workload) -> Array:
    """Return the weights with +0 for −0 and for flushed subnormals: a weight that is not stored has no sign."""
    is_nonzero = workload.datapath.nonzero(workload.operand("weights"), "weights")
    return np.where(is_nonzero, workload.tensors["weights"].stored, _zeros(workload))


def _zeros(workload: Workload) -> Array:
    stored, weights = workload.tensors["weights"].stored, workload.operand("weights")
    zero = weights.spread(weights.zero_point) if "weight_zero_points" in workload.tensors else workload.zero("weights")
    return np.broadcast_to(np.asarray(zero).astype(stored.dtype), stored.shape)
