"""An activity as a VCD file."""

import math
from collections import defaultdict
from typing import Any

from hwsim import __version__
from hwsim.engine.steps import Step
from hwsim.errors import needing_extra
from hwsim.files import StrPath, replacing
from hwsim.formats.spans import span_of
from hwsim.spec import Spec
from hwsim.verify.tracing.activity import Activity, Event

PERIOD_NS = 10
_NUMBERS = ("a", "b", "product", "aligned", "aligned_register", "scale", "tree", "partial", "accumulator")


def write_vcd(path: StrPath, activity: Activity) -> None:
    """Cycle c lasts from the clock's rising edge at c·10 ns. Without a timing model, each product takes a cycle."""
    with needing_extra("rtl", "writing a VCD file"):
        from vcd import VCDWriter

    spec, events = activity.workload.spec, activity.events
    by_cycle: dict[int, list[Event]] = defaultdict(list)
    for number, event in enumerate(events):
        by_cycle[number if event.place.cycle is None else event.place.cycle].append(event)
    names = [name for name in _NUMBERS if any(getattr(event.step, name) is not None for event in events)]
    widths = _widths(spec, [event.step for event in events])
    with (
        replacing(path) as scratch,
        open(scratch, "w", encoding="ascii") as file,
        VCDWriter(file, "1 ns", date="", version=f"hwsim {__version__}") as writer,
    ):
        clock, wires = writer.register_var("array", "clk", "wire", 1, 0), {}
        for row, col in sorted({event.place[1:3] for event in events}):
            scope = ("array", f"pe_{row}_{col}")
            pe = {name: writer.register_var(scope, name, "wire", 1, 0) for name in ("valid", "overflow")}
            pe |= {name: writer.register_var(scope, name, "integer", 32) for name in "mkn"}
            for name in names:
                pe[name] = writer.register_var(scope, name, *(("wire", widths[name]) if spec.is_integer else ("real",)))
            wires[row, col] = pe
        busy: list[Any] = []
        for cycle in sorted({c + later for c in by_cycle for later in (0, 1)}):
            now, changes = cycle * PERIOD_NS, dict[Any, float]((wire, 0) for wire in busy)
            busy = []
            for place, at, step in by_cycle.get(cycle, ()):
                pe = wires[place.row, place.col]
                busy += [pe["valid"], pe["overflow"]]
                changes |= {pe["valid"]: 1, pe["overflow"]: int(bool(step.overflows))}
                changes |= {pe[axis]: getattr(at, axis) for axis in "mkn"}
                for name in names:
                    if (x := getattr(step, name)) is not None:
                        changes[pe[name]] = x % (1 << widths[name]) if spec.is_integer else float(x)
            for wire, value in {clock: 1, **changes}.items():
                writer.change(wire, now, value)
            writer.change(clock, now + PERIOD_NS // 2, 0)


def _widths(spec: Spec, steps: list[Step]) -> dict[str, int]:
    """Of an integer datapath's wires. An operand grows where its zero point is subtracted."""
    if not spec.is_integer:
        return {}
    widths = {}
    for name, port in (("a", spec.inputs), ("b", spec.weights)):
        span, seen = span_of(port.number_format), [getattr(step, name) for step in steps]
        low, high = min(span.low, *seen), max(span.high, *seen)
        widths[name] = max((~low).bit_length(), high.bit_length()) + 1 if low < 0 else high.bit_length()
    most = max(abs(int(step.product)) for step in steps)
    product = spec.product.bits or max(widths["a"] + widths["b"] - spec.product.drop_bits, most.bit_length() + 1)
    tree = product + math.ceil(math.log2(spec.tree.size))
    return widths | {
        "product": product,
        "tree": tree,
        "partial": spec.partial.bits or 0,
        "accumulator": spec.accumulator.bits,
    }
