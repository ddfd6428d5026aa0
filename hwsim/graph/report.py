"""What the hardware did: costs, widths and overflows, layer by layer."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.arith.arrays import Array
from hwsim.datapaths import Datapath, datapath_of
from hwsim.datapaths.result import decibels
from hwsim.datapaths.timing import NO_SAVINGS, Gemm, Savings
from hwsim.engine.output import can_requantize
from hwsim.engine.sparse import SparseWeights
from hwsim.formats import QTensor
from hwsim.graph.batches import sample_count, split
from hwsim.graph.cache import own_inputs
from hwsim.graph.checks import bias_warnings, float32_notes, sparsity_notes
from hwsim.graph.control import OPENERS, opener_of, regions
from hwsim.graph.executor import Counting, Event
from hwsim.graph.layer import layer_proven_bits
from hwsim.graph.program import Node, Place, Program, spec_of
from hwsim.graph.request import Request
from hwsim.graph.tables import as_html, as_text, gemm_text, plain_table, share, short
from hwsim.spec.sections import Timing

SNR_SAMPLES = 16
UNSEEN_OVERFLOWS = (
    "Overflows inside your PE cannot be seen. Inexact is the share of its sums that differ from exact arithmetic."
)
_PLACES = {"float": "In float", "integer": "In integers, beside the array", "conversion": "Conversions"}
_per_sample = lru_cache(maxsize=256)(Gemm.per_sample)
_cycles = lru_cache(maxsize=256)(lambda spec, gemm: datapath_of(spec).cycles(gemm))


@dataclass(frozen=True)
class LayerReport:
    """`shape`, `macs` and `cycles` are for one sample run alone. Counts are totals over all samples.

    An expert has the mean of the samples, with m rounded up. In a loop, `shape["count"]` includes the turns.
    """

    name: str
    kind: str
    inputs_format: str
    weights_format: str
    shape: dict[str, int]
    macs: int
    cycles: int | None
    utilization: float | None
    accumulator: str
    accumulator_bits: int
    proven_bits: int | None
    observed_bits: int | None
    overflows: int | None
    """None on a user's own PE, whose overflows cannot be seen."""
    overflows_by_stage: dict[str, int]
    underflows: int | None = field(default=None, kw_only=True)
    """None on a user's own PE too."""
    nans: int | None = field(default=None, kw_only=True)
    """Accumulators that ended as NaN. Like underflows, None on an integer datapath."""
    clipped: int
    """Outputs that fell outside their format. Unlike overflow, a little of it is what calibration intends."""
    sqnr_db: float | None
    conversions: int | None = None
    """This field and the next three are for an analog layer."""
    adc_clipped: int | None = None
    unmeasured: int | None = None
    """Conversions of sums outside those that the chip was measured on."""
    snr_db: float | None = None
    """The SNR of its accumulators against a digital array's on the same inputs, in the first batches."""
    macs_saved: int | None = None
    """This and the rest are for a sparse array. `macs` includes what is saved, and `cycles` does not."""
    cycles_saved: int | None = None
    pattern: str | None = None
    """The N:M pattern that it runs with. None if its weights do not meet the array's."""
    inexact: int | None = None
    outputs: int | None = None
    """On a user's own PE: the sums that differ from exact arithmetic on the same operands, and all the sums."""

    @property
    def inexact_share(self) -> float | None:
        return (self.inexact or 0) / self.outputs if self.outputs else None

    @classmethod
    def from_dict(cls, layer: Mapping[str, Any]) -> "LayerReport":
        """Read a layer from a JSON document, which may have more keys or lack optional ones."""
        return cls(**{key.name: layer[key.name] for key in fields(cls) if key.name in layer})


@dataclass(frozen=True)
class OpReport:
    name: str
    op: str
    place: str
    clipped: int


@dataclass(frozen=True)
class Report:
    accelerator: str
    samples: int
    layers: list[LayerReport]
    off_array: list[OpReport]
    notes: list[str]
    request: Request | None = None
    """The work of a whole call of `generate`, if there was one."""

    @property
    def float_ops(self) -> list[OpReport]:
        """The steps that computed in floating point, apart from conversions to and from codes."""
        return [op for op in self.off_array if op.place == Place.FLOAT]

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def cycles(self) -> int | None:
        counts = [layer.cycles for layer in self.layers if layer.cycles is not None]
        return sum(counts) if len(counts) == len(self.layers) else None

    @property
    def macs_saved(self) -> int:
        return sum(layer.macs_saved or 0 for layer in self.layers)

    @property
    def cycles_saved(self) -> int | None:
        return None if self.cycles is None else sum(layer.cycles_saved or 0 for layer in self.layers)

    @property
    def overflows(self) -> int | None:
        counts = [layer.overflows for layer in self.layers if layer.overflows is not None]
        return sum(counts) if len(counts) == len(self.layers) else None

    @property
    def underflows(self) -> int | None:
        is_hidden = any(layer.overflows is None and layer.nans is not None for layer in self.layers)
        return None if is_hidden else sum(layer.underflows or 0 for layer in self.layers)

    @property
    def inexact_share(self) -> float | None:
        """Among the sums of the layers on a user's own PE."""
        outputs = sum(layer.outputs or 0 for layer in self.layers)
        return sum(layer.inexact or 0 for layer in self.layers) / outputs if outputs else None

    @property
    def nans(self) -> int:
        return sum(layer.nans or 0 for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        keys = ("macs", "cycles", "macs_saved", "cycles_saved", "overflows", "underflows", "nans", "inexact_share")
        totals = {key: getattr(self, key) for key in keys}
        layers = [asdict(layer) | {"inexact_share": layer.inexact_share} for layer in self.layers]
        return asdict(self) | totals | {"layers": layers, "float_ops": [op.name for op in self.float_ops]}

    def __str__(self) -> str:
        return as_text(report_view(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(report_view(self))


def count_text(events: int | None) -> str:
    return "unknown" if events is None else short(events)


def inexact_text(part: float | None) -> str:
    """One wrong sum among many must not read as none."""
    return "<0.01%" if part and part < 1e-4 else "-" if part is None else f"{part:.2%}"


def layer_cells(layer: LayerReport) -> dict[str, str]:
    clipped = layer.adc_clipped / layer.conversions if layer.conversions and layer.adc_clipped is not None else None
    return {
        "layer": layer.name,
        "M×K×N": gemm_text(**layer.shape),
        "MACs": short(layer.macs),
        "cycles": short(layer.cycles),
        "N:M": layer.pattern or "-",
        "MACs\nsaved": short(layer.macs_saved),
        "cycles\nsaved": short(layer.cycles_saved),
        "util.": "-" if layer.utilization is None else f"{layer.utilization:.0%}",
        "bits\nneeded": short(layer.observed_bits),
        "bits\nproven": short(layer.proven_bits),
        "overflows": count_text(layer.overflows),
        "inexact": inexact_text(layer.inexact_share),
        "underflows": short(layer.underflows),
        "NaNs": short(layer.nans),
        "conversions": short(layer.conversions),
        "ADC\nclipped": share(clipped),
        "never\nmeasured": short(layer.unmeasured or None),
        "SNR\ndB": "-" if layer.snr_db is None else f"{layer.snr_db:.1f}",
        "SQNR\ndB": "-" if layer.sqnr_db is None else f"{layer.sqnr_db:.1f}",
    }


def report_view(report: Report) -> RenderableType:
    """Lay a report out as a table, without the columns that mean nothing on this datapath."""
    rows, proven = [layer_cells(layer) for layer in report.layers], [layer.proven_bits for layer in report.layers]
    needed = [] if report.overflows is None else [layer.observed_bits for layer in report.layers]
    totals = {
        "layer": "all layers",
        "MACs": short(report.macs),
        "cycles": short(report.cycles),
        "MACs\nsaved": short(report.macs_saved if rows else None),
        "cycles\nsaved": short(report.cycles_saved if rows else None),
        "conversions": short(sum(layer.conversions or 0 for layer in report.layers)),
        "bits\nneeded": short(max(filter(None, needed), default=None)),
        "bits\nproven": short(max(filter(None, proven), default=None) if all(proven) else None),
        "overflows": count_text(report.overflows),
        "inexact": inexact_text(report.inexact_share),
        "underflows": count_text(report.underflows),
        "NaNs": short(report.nans),
    }
    headings = [heading for heading in (rows or [totals])[0] if any(row[heading] != "-" for row in rows or [totals])]
    table = plain_table(*headings)
    for layer, row in zip(report.layers, rows, strict=True):
        style = "red" if any(layer.overflows_by_stage.values()) or layer.nans else ""
        table.add_row(*(Text(row[heading], style=style) for heading in headings))
    table.add_row(*(totals.get(heading, "") for heading in headings), style="bold")

    lines = [f"MACs and cycles are for one sample; the other counts are over {report.samples:,}."]
    stages = sum((Counter(layer.overflows_by_stage) for layer in report.layers), Counter())
    if report.overflows is None:
        lines.append(UNSEEN_OVERFLOWS)
    if stages:
        heading = "Overflows by stage" + ", outside your PE" * (report.overflows is None)
        lines.append(f"{heading}: " + ", ".join(f"{stage} {n:,}" for stage, n in stages.items()))
    for place, heading in _PLACES.items():
        ops = Counter(op.op for op in report.off_array if op.place == place)
        if ops or place == "float":
            lines.append(f"{heading}: " + (", ".join(f"{op} ×{n}" for op, n in ops.items()) or "nothing"))
    if clipped := sum(op.clipped for op in report.off_array if op.place == "conversion"):
        lines.append(f"Floats that saturated as they were quantized: {clipped:,}")
    lines += report.request.lines() if report.request else []
    lines += [f"Note: {note}" for note in report.notes]
    return Group(table, Text("\n" + "\n".join(lines)))


@dataclass
class _Counts:
    totals: Counter[str] = field(default_factory=Counter)
    """The sum of `Step.counts` over all batches."""
    observed_bits: int | None = None
    gemm: Gemm | None = None
    signal: float = 0.0
    noise: float = 0.0
    weights: SparseWeights | None = None
    saved: dict[Gemm, Counter[str]] = field(default_factory=dict)
    """Totals for each size of sample."""
    runs: Counter[tuple[int, Gemm | None]] = field(default_factory=Counter)
    """By a region's length: the samples that entered it, at its opener, and the runs of each product, at its layers."""

    def widen(self, observed_bits: int | None, gemm: Gemm | None) -> None:
        self.observed_bits = max(self.observed_bits or 0, observed_bits or 0) or None
        if gemm != self.gemm and gemm is not None and (self.gemm is None or gemm.macs > self.gemm.macs):
            self.gemm = gemm

    def add(self, more: "_Counts") -> None:
        self.totals.update(more.totals)
        self.runs.update(more.runs)
        self.signal, self.noise = self.signal + more.signal, self.noise + more.noise
        self.widen(more.observed_bits, more.gemm)
        for gemm, saved in more.saved.items():
            self.saved.setdefault(gemm, Counter()).update(saved)


class Counted(NamedTuple):
    """What a tally has counted. A report's means are rounded, so the parts of a run are added up from these."""

    nodes: dict[str, _Counts]
    requests: Counter[str]
    longest: list[Array] | None


class Product(NamedTuple):
    """A product, how often one sample runs it, and what a sparse array saves on each run."""

    gemm: Gemm
    runs: Fraction
    saved: Savings


def total_of(work: Sequence[Product], count: Callable[[Product], int | None]) -> int:
    return round(sum(one.runs * (count(one) or 0) for one in work))


def cycles_and_utilization(datapath: Datapath, work: Sequence[Product]) -> tuple[int | None, float | None]:
    """Without stalls."""
    if datapath.spec.array.timing is Timing.UNMODELLED:
        return None, None
    taken = [(x.runs * (datapath.cycles(x.gemm, x.saved) or 0), datapath.utilization(x.gemm, x.saved)) for x in work]
    cycles, busy = sum(n for n, _ in taken), sum(n * Fraction(part or 0) for n, part in taken)
    return round(cycles), float(busy / cycles) if round(cycles) else None


class Tally(Counting):
    """Watches runs and adds up what they did. It has no effect on their results."""

    def __init__(self, program: Program, samples_before: int = 0) -> None:
        self.program, self.samples = program, samples_before
        self.sqnr_db: dict[str, float | None] = {}
        self._counts = {node.name: _Counts() for node in program.nodes}
        self._openers = {node: opener_of(program, region) for node, region in regions(program).items()}
        self.longest: list[Array] | None = None
        """The model's inputs in the call with the largest samples, which costs are worked out for."""
        self._own, self._largest = program.inputs[: own_inputs(program)], -1.0
        self._lock, self._requests = threading.Lock(), Counter[str]()

    def __call__(self, event: Event, ends_samples: bool = True) -> None:
        node, step, result = event.node, event.step, event.step.result
        counts, found = self._counts[node.name], step.counts()
        if event.repeated:
            repeats = event.size - event.samples
            found = {key: count - event.repeated[key] * repeats // event.size for key, count in found.items()}
        adc = result and result.conversions
        # SNR takes a digital run beside the analog one.
        signal, noise = adc.powers if adc and self.samples < SNR_SAMPLES else (0, 0)
        saved = self._savings_by_sample(event) if result and step.spec.sparsity.is_on else ()
        with self._lock:
            if ends_samples and node is self.program.nodes[-1]:
                self.samples += event.samples
            if node.op in OPENERS:
                counts.runs[event.output.length, None] += event.samples
            if any(found.values()):
                counts.totals.update(found)
            if result:
                counts.signal, counts.noise = counts.signal + signal, counts.noise + noise
                gemm = _per_sample(result.gemm, event.size, result.is_convolution)
                counts.widen(result.observed_bits, gemm)
                if step.region is not None:
                    counts.runs[step.region.length, gemm] += event.samples
                for one in saved:
                    counts.saved.setdefault(gemm, Counter()).update(samples=1, macs=one.macs, cycles=one.cycles)

    def saw(self, inputs: Sequence[Array]) -> None:
        own = list(inputs[: len(self._own)])
        if own and (size := sum(x.size for x in own) / max(sample_count(self._own, own), 1)) > self._largest and size:
            kept = [x.copy() for x in next(split(self._own, own, 1))[1]]
            with self._lock:
                self.longest, self._largest = (kept, size) if size > self._largest else (self.longest, self._largest)

    def known_bits(self, layer: str) -> int:
        return self._counts[layer].observed_bits or 0

    def work_of(self, event: Event) -> tuple[int, int | None]:
        """The MACs and cycles of a layer's event, over its samples, each counted as if it ran alone."""
        result, spec = event.step.result, event.step.spec
        assert result is not None
        gemm = _per_sample(result.gemm, event.size, result.is_convolution)
        cycles = _cycles(spec, gemm)
        saved = sum(x.cycles for x in self._savings_by_sample(event)) if spec.sparsity.is_on else 0
        return gemm.macs * event.samples, None if cycles is None else cycles * event.samples - saved

    def add_to_requests(self, sums: Mapping[str, int]) -> None:
        """A request is one sample, however many steps it takes."""
        with self._lock:
            self._requests.update(sums)
            self.samples += sums.get("requests", 0)

    def counted(self) -> Counted:
        return Counted(
            {name: replace(x, weights=None) for name, x in self._counts.items()}, self._requests, self.longest
        )

    def add(self, more: Counted, samples: int) -> None:
        self.samples += samples
        self._requests.update(more.requests)
        self.saw(more.longest or ())
        for name, counts in more.nodes.items():
            self._counts[name].add(counts)

    def _fixed_weights(self, node: Node) -> SparseWeights | None:
        counts, (_, b, layer) = self._counts[node.name], node.args
        if counts.weights is None and isinstance(b, QTensor):
            counts.weights = SparseWeights(spec_of(self.program, node), b, layer.window, layer.groups)
        return counts.weights

    def _savings_by_sample(self, event: Event) -> Sequence[Savings]:
        (a, b, layer), spec, result = event.args, event.step.spec, event.step.result
        assert result is not None
        weights = self._fixed_weights(event.node) or SparseWeights(spec, b, is_fixed=False)
        one_sample = result.gemm.per_sample(event.size, layer.kind == "conv")
        return weights.savings_by_sample(result.gemm, one_sample, a)[: event.samples]

    def _savings(self, node: Node, gemm: Gemm) -> Savings:
        """The mean of the samples. Before any has run, what the weights alone save."""
        weights = self._fixed_weights(node)
        if totals := self._counts[node.name].saved.get(gemm):
            macs, cycles = (round(Fraction(totals[key], totals["samples"])) for key in ("macs", "cycles"))
            return Savings(macs, cycles)
        return NO_SAVINGS if weights is None else weights.savings(gemm)

    def work(self, node: Node) -> list[Product]:
        """A layer's products for the longest sample that has run, or else for the example."""
        counts, layer, opener = self._counts[node.name], node.args[2], self._openers.get(node)
        runs = {counts.gemm or layer.gemm: Fraction(layer.runs)}
        if opener is not None and (entered := self._counts[opener.name].runs):
            longest, _ = key = max(entered)
            runs = {x: Fraction(n, entered[key]) for (length, x), n in counts.runs.items() if length == longest}
        is_sparse = spec_of(self.program, node).sparsity.is_on
        return [Product(x, n, self._savings(node, x) if is_sparse else NO_SAVINGS) for x, n in runs.items() if n]

    def report(self) -> Report:
        program = self.program
        off_array = [op for node in program.nodes for op in self._off_array(node)]
        layers = [self._layer(node) for node in program.layers]
        misfits = {name: x.weights.misfit for name, x in self._counts.items() if x.weights and x.weights.misfit}
        notes = [*program.notes, *bias_warnings(program), *float32_notes(program), *sparsity_notes(program, misfits)]
        if any(opener.op == "choose_rows" for node, opener in self._openers.items() if node.place is Place.ARRAY):
            notes.append("an expert's MACs and cycles count the tokens that went to it, as a mean over the samples")
        return Report(program.spec.name, self.samples, layers, off_array, notes, Request.of(self._requests))

    def _off_array(self, node: Node) -> Iterator[OpReport]:
        if node.place not in (Place.ARRAY, Place.LAYOUT):
            yield OpReport(node.name, node.label, node.place.value, self._counts[node.name].totals["clipped"])
        elif node.place is Place.ARRAY and (
            (layer := node.args[2]).grid is None or not can_requantize(spec_of(self.program, node), layer.grid.format)
        ):
            # Its output stage is in float.
            yield OpReport(f"{node.name}.dequantize", "dequantize", Place.CONVERSION.value, 0)
            if layer.float_bias is not None:
                yield OpReport(f"{node.name}.bias", "bias", Place.FLOAT.value, 0)
            if layer.grid is not None:
                yield OpReport(f"{node.name}.requantize", "quantize", Place.CONVERSION.value, 0)

    def _layer(self, node: Node) -> LayerReport:
        spec, (_, b, layer), counts = spec_of(self.program, node), node.args, self._counts[node.name]
        gemm, is_sparse = counts.gemm or layer.gemm, spec.sparsity.is_on
        datapath, work = datapath_of(spec), self.work(node)
        cycles, utilization = cycles_and_utilization(datapath, work)
        if node in self._openers:
            is_loop = self._openers[node].op == "begin_loop"
            rows = math.ceil(sum(x.runs * x.gemm.count * x.gemm.m for x in work) / (gemm.m if is_loop else gemm.count))
            gemm = gemm._replace(count=rows) if is_loop else gemm._replace(m=rows)
        overflows = {stage: counts.totals[stage] for stage in (*datapath.stages, "readout")}
        return LayerReport(
            name=node.name,
            kind=layer.kind,
            inputs_format=str(spec.inputs.format),
            weights_format=str(spec.weights.format),
            shape={"count": gemm.count, "m": gemm.m, "k": gemm.k, "n": gemm.n},
            macs=total_of(work, lambda x: x.gemm.macs),
            cycles=cycles,
            utilization=utilization,
            accumulator=spec.accumulator_name,
            accumulator_bits=spec.accumulator.bits,
            proven_bits=layer_proven_bits(spec, b, layer, gemm.k),
            observed_bits=counts.observed_bits,
            overflows=sum(overflows.values()) if datapath.sees_overflows else None,
            overflows_by_stage=overflows,
            clipped=counts.totals["clipped"],
            sqnr_db=self.sqnr_db.get(node.name),
            snr_db=decibels(counts.signal, counts.noise),
            macs_saved=total_of(work, lambda x: x.saved.macs) if is_sparse else None,
            cycles_saved=total_of(work, lambda x: x.saved.cycles) if is_sparse and cycles is not None else None,
            pattern=spec.sparsity.pattern if counts.weights and counts.weights.pattern else None,
            **{key: counts.totals[key] for key in datapath.counters},
        )
