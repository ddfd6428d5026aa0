"""A campaign's faults, counted by outcome."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from hwsim.errors import OperandError, printable
from hwsim.explore.faults.injection import TOLERANCE, FaultSpace, Outcome
from hwsim.explore.store import Record
from hwsim.frontend.simulation import Simulation
from hwsim.graph.tables import as_html, as_text, plain_table
from hwsim.models.metrics import Metric, about
from hwsim.spec.faults import Site

HEADINGS: dict[str, str] = {
    Outcome.MASKED: "masked",
    Outcome.OUTPUT: "changes an output",
    Outcome.ANSWER: "changes the answer",
}


def shares_of(faults: Sequence[Record], confidence: float) -> Record:
    """Each outcome's count and share, with Wilson's interval."""
    counts, total = Counter(one["outcome"] for one in faults), len(faults)
    z_squared = NormalDist().inv_cdf((1 + confidence) / 2) ** 2

    def share(count: int) -> Record:
        middle = (count + z_squared / 2) / (total + z_squared)
        half = math.sqrt(z_squared * (count * (total - count) / total + z_squared / 4)) / (total + z_squared)
        return {"count": count, "share": count / total, "interval": [max(middle - half, 0), min(middle + half, 1)]}

    return {"faults": total} | {str(outcome): share(counts[outcome]) for outcome in Outcome}


def share_cells(shares: Record) -> dict[str, str]:
    def text(one: Record) -> str:
        return "{:.1%} ({:.1%} to {:.1%})".format(one["share"], *one["interval"])

    return {"faults": f"{shares['faults']:,}"} | {heading: text(shares[key]) for key, heading in HEADINGS.items()}


def site_of(fault: Record) -> str:
    return f"net:{fault['net']}" if "net" in fault else str(fault["site"])


@dataclass(repr=False)
class Campaign:
    model: str
    sim: Simulation
    space: FaultSpace
    metric: Metric
    samples: int
    confidence: float
    margin: float
    memory: Site
    """The one whose error rate `curve` varies."""
    faults: list[Record] = field(default_factory=list)
    """Each has its `sample`, the `fault` as a spec takes it, and its `outcome`."""
    curve: list[Record] = field(default_factory=list)
    sound_score: float | None = None
    """None if the scores are against the sound hardware's outputs."""
    reused: int = 0
    """The jobs that were in the store already."""

    @property
    def shares(self) -> Record:
        return shares_of(self.faults, self.confidence)

    @property
    def is_precise(self) -> bool:
        shares = self.shares
        return all(shares[key]["interval"][1] - shares[key]["interval"][0] <= 2 * self.margin for key in Outcome)

    def by(self, *names: str) -> list[Record]:
        """The shares for each `layer`, `site`, `bit` or `pe` that has had a fault, or for combinations of those."""
        layers = {node.name: number for number, node in enumerate(self.sim.program.layers)}
        readers: dict[str, Callable[[Record], Any]] = {"site": site_of, "pe": lambda x: tuple(x.get("pe", ())) or None}
        groups = defaultdict(list)
        for one in self.faults:
            key = tuple(readers[name](one["fault"]) if name in readers else one["fault"].get(name) for name in names)
            if None not in key:
                groups[key].append(one)
        order = sorted(
            groups, key=lambda key: [layers[x] if name == "layer" else x for name, x in zip(names, key, strict=True)]
        )
        return [dict(zip(names, key, strict=True)) | shares_of(groups[key], self.confidence) for key in order]

    def settings(self, number: int) -> dict[str, Any]:
        """The overrides that give the hardware this fault. It acts on the sample `faults[number]["sample"]`."""
        if not 0 <= number < len(self.faults):
            raise OperandError(f"the campaign has {len(self.faults):,} faults, numbered from 0, so none is {number}")
        return {
            "faults": [*(fault.to_dict() for fault in self.sim.program.spec.fault_list), self.faults[number]["fault"]]
        }

    def replay(self, number: int) -> Simulation:
        """The simulation with this fault, to call, trace or export."""
        return self.sim.on(self.settings(number))

    def notes(self) -> list[str]:
        what = "stuck bits" if self.space.is_permanent else "single flips"
        answer = (
            "its likeliest class or token"
            if self.space.chooses
            else f"an output by more than {TOLERANCE:.0%} of its norm"
        )
        notes = [
            f"{len(self.faults):,} {what} on {self.samples:,} samples, with {100 * self.confidence:g}% intervals.",
            f"A fault changes the answer if it changes {answer}, or stops the run.",
        ]
        if not self.is_precise:
            notes.append(f"The limit on faults came before a margin of {100 * self.margin:g}%.")
        return notes + [f"{self.reused:,} jobs were in the store already."] * bool(self.reused)

    def to_dict(self) -> dict[str, Any]:
        groups = {"layer": ["layer"], "site": ["site"], "bit": ["site", "bit"], "pe": ["pe"]}
        curve = {"site": str(self.memory), "sound": self.sound_score, "points": self.curve} | about(self.metric)
        return {
            "model": self.model,
            **{
                key: getattr(self, key) for key in ("samples", "confidence", "margin", "is_precise", "reused", "shares")
            },
            **{f"by_{key}": json.loads(json.dumps(self.by(*names))) for key, names in groups.items()},
            "curve": curve if self.curve else None,
            "notes": self.notes(),
            "faults": self.faults,
            "spec": self.sim.program.spec.to_dict(),
        }

    def view(self) -> RenderableType:
        parts: list[RenderableType] = []
        for name in ("site", "layer"):
            rows = [{name: one[name]} | share_cells(one) for one in self.by(name)]
            rows += [{name: "all"} | share_cells(self.shares)] * (name == "site")
            parts += _table(rows)
        scores = defaultdict(list)
        for point in self.curve:
            scores[point["rate"]].append("stopped" if point["error"] else self.metric.shown(point["score"]))
        rates = {0.0: [self.metric.shown(self.sound_score)]} if self.sound_score is not None and scores else {}
        heading = f"{self.metric.title}, for each seed"
        parts += _table(
            [{f"{self.memory} error rate": f"{x:g}", heading: "  ".join(y)} for x, y in (rates | scores).items()]
        )
        return Group(*parts, Text("\n".join(self.notes())))

    def __repr__(self) -> str:
        return as_text(self.view())

    def _repr_html_(self) -> str:
        return as_html(self.view())


def _table(rows: Sequence[dict[str, str]]) -> list[RenderableType]:
    if not rows:
        return []
    table = plain_table(*map(printable, rows[0]))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    return [table, Text()]
