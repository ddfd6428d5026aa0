"""Each PE's operands, product and sum, cycle by cycle, as a table or a waveform; and an analog output's conversions."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal, localcontext
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from hwsim import __version__
from hwsim.datapaths.analog.placement import Placement
from hwsim.datapaths.interface import Mac, Number, Walk
from hwsim.datapaths.timing import PeCycle, Sizes, Tiling
from hwsim.errors import OperandError, needing_extra, warn
from hwsim.formats import QTensor
from hwsim.formats.qtensor import block_counts
from hwsim.io import StrPath
from hwsim.io.writing import replacing
from hwsim.spec.sections import BiasPosition
from hwsim.verify.vectors.signals import AXES, RESULTS
from hwsim.verify.vectors.workload import Workload

PERIOD_NS = 10
_NUMBERS = ("a", "b", "product", "aligned", "aligned_register", "scale", "tree", "partial", "accumulator")


class PeEvent(NamedTuple):
    place: PeCycle
    at: Sizes
    step: Mac

    def to_dict(self) -> dict[str, Any]:
        step = {key: plain(x) for key, x in vars(self.step).items() if key != "overflows"}
        results = {"sum": plain(self.step.sum), "overflows": self.step.overflows}
        return self.place._asdict() | self.at._asdict() | step | results


@dataclass(frozen=True, eq=False)
class Activity:
    workload: Workload
    events: list[PeEvent]
    """The events lie in the order of their cycles."""
    around: dict[str, Number] = field(default_factory=dict)
    """A single output's first and last accumulator value, and its output stage's settings and result."""

    def to_dict(self) -> dict[str, Any]:
        around = {key: plain(x) for key, x in self.around.items()}
        unseen = {} if self.workload.datapath.sees_overflows else {"overflows": None}
        return {"layer": self.workload.name, **around, "steps": [event.to_dict() | unseen for event in self.events]}

    def save_vcd(self, path: StrPath) -> None:
        """Cycle c lasts from the clock's rising edge at c·10 ns. Without a timing model, each product takes a cycle.

        A PE that takes several products at a time has a scope for each. One that hides its overflows has no such wire.
        """
        with needing_extra("rtl", "writing a VCD file"):
            from vcd import VCDWriter

        events = self.events
        by_cycle: dict[int, list[PeEvent]] = defaultdict(list)
        for number, event in enumerate(events):
            by_cycle[number if event.place.cycle is None else event.place.cycle].append(event)
        names = [name for name in _NUMBERS if any(getattr(event.step, name) is not None for event in events)]
        widths = self.workload.datapath.wire_widths([event.step for event in events])
        flags, lanes = ("valid", *["overflow"] * self.workload.datapath.sees_overflows), self.workload.tiling.lanes
        with (
            replacing(path) as scratch,
            open(scratch, "w", encoding="ascii") as file,
            VCDWriter(file, "1 ns", date="", version=f"hwsim {__version__}") as writer,
        ):
            clock, wires = writer.register_var("array", "clk", "wire", 1, 0), {}
            for row, col, lane in sorted({(place.row, place.col, at.k % lanes) for place, at, _ in events}):
                scope = ("array", f"pe_{row}_{col}", *[f"lane_{lane}"] * (lanes > 1))
                pe = {name: writer.register_var(scope, name, "wire", 1, 0) for name in flags}
                pe |= {name: writer.register_var(scope, name, "integer", 32) for name in "mkn"}
                for name in names:
                    pe[name] = writer.register_var(
                        scope, name, *(("wire", widths[name]) if name in widths else ("real",))
                    )
                wires[row, col, lane] = pe
            busy: list[Any] = []
            for cycle in sorted({c + later for c in by_cycle for later in (0, 1)}):
                now, changes = cycle * PERIOD_NS, dict[Any, float]((wire, 0) for wire in busy)
                busy = []
                for place, at, step in by_cycle.get(cycle, ()):
                    pe = wires[place.row, place.col, at.k % lanes]
                    busy += [pe[name] for name in flags]
                    changes |= {pe[name]: int(name == "valid" or bool(step.overflows)) for name in flags}
                    changes |= {pe[axis]: getattr(at, axis) for axis in "mkn"}
                    for name in names:
                        if (x := getattr(step, name)) is not None:
                            changes[pe[name]] = x % (1 << widths[name]) if name in widths else float(x)
                for wire, value in {clock: 1, **changes}.items():
                    writer.change(wire, now, value)
                writer.change(clock, now + PERIOD_NS // 2, 0)


def plain(x: Number | None) -> int | float | str | None:
    """Return a number in a form that JSON holds exactly."""
    if isinstance(x, Fraction) and not (abs(x) < 1 << 1023 and float(x) == x):
        with localcontext(prec=x.numerator.bit_length() + x.denominator.bit_length()):
            return str(Decimal(x.numerator) / x.denominator)
    if isinstance(x, Fraction | float):
        return float(x) if math.isfinite(x) else str(x)
    return x


def _check_output(workload: Workload, g: int, m: int, n: int) -> None:
    sizes = workload.sizes
    if not all(0 <= i < size for i, size in zip((g, m, n), sizes.along("gmn"), strict=True)):
        raise OperandError(f"{workload.name} has no output {g},{m},{n}: its g, m and n are {sizes.along('gmn')}")


def trace_output(workload: Workload, g: int, m: int, n: int) -> Activity:
    _check_output(workload, g, m, n)
    [walk] = _walks(workload, [(g, m, n)], workload.sizes.k)
    at = [np.array([i]) for i in (g, m, n)]
    one = workload.solved().dots(*at) if workload.spec.has_array_faults else workload.dots(*at).solved()
    around: dict[str, Number] = {"start": walk.start, "accumulator": walk.end}
    starts_with_bias = one.datapath.bias_fraction_bits is None or one.spec.bias.position is BiasPosition.FIRST
    for name, signal in one.tensors.items():
        is_used_up = name.startswith("bias") and starts_with_bias
        if AXES[name] == "gmn" and name not in ("start", "keys", RESULTS[0]) and not is_used_up:
            is_float64 = name in ("float64_scales", "offsets") and not signal.word.format
            x = signal.as_float64_bits if is_float64 else signal.stored
            around[name if name == "bias" else name[:-1]] = (signal.values if signal.word.format else x).item()
    tiling = workload.tiling
    return Activity(workload, [_event(workload, tiling, Sizes(g, m, step.k, n), step) for step in walk.steps], around)


def trace_tile(workload: Workload, tile: int, streamed: slice = slice(None)) -> Activity:
    """`streamed` takes some of the rows, or whatever else streams through the array. Padding is left out."""
    tiling, spec = workload.tiling, workload.spec
    if not 0 <= tile < tiling.count:
        raise OperandError(f"{workload.name} has {tiling.count:,} tiles, numbered from 0, so there is no tile {tile}")
    g, shares = tiling.extent(tile)
    whole = shares[tiling.axes[2]]
    shares[tiling.axes[2]] = whole[streamed]
    if not all(shares.values()):
        raise OperandError(f"{len(whole):,} vectors stream through this tile, and --stream takes none of them")
    # A sum must not seem to end with the tile, and a fused unit looks at all of its products.
    reach = max(spec.tree.size, len(spec.tree.sequence), *(block or 1 for block in workload.blocks))
    depth = min(shares["k"].stop + reach, workload.sizes.k)
    outputs, events = [(g, m, n) for m in shares["m"] for n in shares["n"]], []
    for (_, m, n), walk in zip(outputs, _walks(workload, outputs, depth), strict=True):
        for step in walk.steps[shares["k"].start : shares["k"].stop]:
            events.append(_event(workload, tiling, Sizes(g, m, step.k, n), step))
    return Activity(workload, sorted(events, key=lambda event: (event.place.cycle or 0, event.at)))


def _event(workload: Workload, tiling: Tiling, at: Sizes, step: Mac) -> PeEvent:
    """A tiling knows the cycles of the dense schedule only, so an array that saves cycles gets none."""
    return PeEvent(tiling.place(at)._replace(cycle=None) if workload.savings.cycles else tiling.place(at), at, step)


def _walks(workload: Workload, outputs: list[tuple[int, int, int]], depth: int) -> Iterator[Walk]:
    count, most = len(outputs), workload.datapath.most_traced_products
    if count * depth > most:
        raise OperandError(
            f"this trace needs {count * depth:,} products, past the limit of {most:,}; take fewer with --stream A:B"
        )
    if workload.savings.cycles or workload.savings.macs:
        warn(f"{workload.name} is traced on the PEs of the dense schedule, with the products that its array skips")
    if workload.spec.has_array_faults:
        return workload.faulty_walks(np.ravel_multi_index(tuple(np.array(outputs).T), workload.sizes.along("gmn")))
    dots = workload.dots(*np.array(outputs).T)
    keys = dots.tensors["keys"].stored if "keys" in dots.tensors else np.zeros(count, np.int64)
    a, b = _first(dots.operand("inputs"), 2, depth), _first(dots.operand("weights"), 1, depth)
    return dots.datapath.walks(a, b, *dots.preloads(), keys)


def _first(x: QTensor, axis: int, count: int) -> QTensor:
    stored = x.stored.take(range(count), axis)
    blocks = block_counts(stored.shape, x.block)[axis] if x.block else 1
    scale, zero = (y.take(range(min(blocks, y.shape[axis])), axis) if y.ndim else y for y in (x.scale, x.zero_point))
    return QTensor.from_storage(stored, x.format, scale, zero, x.block)


def trace_conversions(workload: Workload, g: int, m: int, n: int) -> dict[str, Any]:
    """List an analog output's conversions, each with its place, ideal sum, ADC code and weight in the total."""
    _check_output(workload, g, m, n)
    spec, sizes, row = workload.spec, workload.sizes, workload.numbered().part(rows=slice(m, m + 1))
    result, slicing, placement = row.sums(), spec.slicing, Placement(spec, workload.name, sizes.k, sizes.n)
    assert result.conversions is not None
    codes, sums, steps = result.conversions.codes()[g, 0, n], result.conversions.sums()[g, 0, n], []
    for group, step, digit in np.ndindex(codes.shape):
        site = placement.site(g * workload.is_grouped, group * slicing.active_rows, n, digit)
        weight = slicing.inputs.digits[step].weight * slicing.weights.digits[digit].weight
        place = {"k": group * slicing.active_rows} | {key: int(x) for key, x in site._asdict().items()}
        conversion = {"ideal": int(sums[group, step, digit]), "code": int(codes[group, step, digit]), "weight": weight}
        steps.append(place | {"pass": step, "slice": digit} | conversion)
    return {"layer": workload.name, "accumulator": int(result.stored[g, 0, n]), "conversions": steps}
