"""Points as designs: those that give the same bits share a simulation, and each is then costed and held to limits."""

import math
import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hwsim.datapaths import datapath_of
from hwsim.errors import OperandError, suggest
from hwsim.explore.costs import costs_of
from hwsim.explore.costs.profile import Profile
from hwsim.explore.energy import EnergyTable
from hwsim.explore.pareto import COSTS, Point, design_of, figure
from hwsim.explore.store import Record
from hwsim.graph.report import cycles_and_utilization
from hwsim.io import StrPath
from hwsim.spec import Spec
from hwsim.spec.sections import Memory, PeArray

NEAR_THE_FASTEST, USUAL_LOSS = 0.05, 1.0
_TIED_TO_THE_SHAPE = ("array.", "partial.", "sparsity.", "faults", "protection.")
_COMPARISONS: dict[str, Callable[[float, float], bool]] = {"<=": operator.le, "≤": operator.le, "<": operator.lt}
_LIMIT = re.compile(r"\s*([\w.]+)\s*(<=|≤|<)\s*(\d+\.?\d*(?:e[-+]?\d{1,2})?|\.\d+)\s*(\S*)\s*", re.IGNORECASE)
_FRACTIONS = {"": 1.0, "m": 1e-3, "u": 1e-6, "μ": 1e-6, "n": 1e-9, "p": 1e-12}
_UNITS = {
    "seconds": {f"{prefix}s": size for prefix, size in _FRACTIONS.items()},
    "energy": {f"{prefix}j": size for prefix, size in _FRACTIONS.items()},
    "area": {"mm2": 1.0, "mm²": 1.0, "um2": 1e-6, "μm2": 1e-6, "μm²": 1e-6},
    "loss": dict.fromkeys(("", "point", "points", "%"), 1.0),
}


def simulated_as(spec: Spec, counts_by_shape: bool) -> Spec:
    """The spec without what cannot change a bit. With `counts_by_shape`, the run also counts for its own array."""
    array, keys = spec.array, [key for rule in spec.layers for key, _ in rule.settings]
    has_tiled_sums = spec.partial.bits and spec.partial.terms is None
    has_places = datapath_of(spec).holds_weights_in_cells or spec.has_array_faults
    is_tied = counts_by_shape or has_places or spec.sparsity.is_on or has_tiled_sums
    if is_tied or any(key.startswith(_TIED_TO_THE_SHAPE) for key in keys):
        array = array.model_copy(update={"clock_mhz": None, "batch": 1, "vector_lanes": None})
    else:
        array = PeArray()
    return spec.model_copy(update={"array": array, "memory": Memory(), "description": "", "evidence": ""})


@dataclass(frozen=True)
class Prices:
    table: EnergyTable | None
    liberty: StrPath | None

    def costed(self, record: Record, profile: Profile, spec: Spec, has_tensors: bool) -> Record:
        """A simulation's record, for this design."""
        counted, layers = costs_of(profile, spec, self.table, self.liberty), []
        for layer, stage in zip(record["layers"], profile.stages, strict=True):
            cycles, utilization = cycles_and_utilization(
                datapath_of(spec.for_layer(stage.name, stage.kind)), stage.work
            )
            layers.append(layer | {"cycles": cycles, "utilization": utilization})
        total, request, tokens = counted.total, record["request"], counted.tokens
        figures = {
            "weight_bits": total.bits_stored,
            "cycles": request["total"]["cycles"] if request else total.cycles,
            "seconds": total.seconds,
            "energy": total.energy if self.table and self.table.costs else None,
            "area": counted.area_mm2,
            "pes": counted.pes,
            "sram_kib": spec.memory.total_kib,
            "dram_bits": total.dram_bits if has_tensors else None,
        }
        if request and profile.first_token and profile.next_token:  # A sample is then a whole request.
            first, later = (costs_of(x, spec, self.table).total for x in (profile.first_token, profile.next_token))
            for key in (key for key in ("cycles", "seconds", "energy", "dram_bits") if figures[key] is not None):
                figures[key] = getattr(first, key) + max(request["new_tokens"] - 1, 0) * getattr(later, key)
        each = [layer["cycles"] for layer in layers]
        own = {"layers": layers, "cycles": None if None in each else sum(each), "spec": spec.to_dict()}
        own |= {"costs": counted.to_dict()} if has_tensors else {}
        figures |= {key: tokens[key] for key in ("first_token_seconds", "tokens_per_second")} if tokens else {}
        return (
            {key: x for key, x in record.items() if key != "profile"}
            | own
            | {"cost_figures": record["cost_figures"] | figures}
        )


def check_figures(
    names: Collection[str], specs: Sequence[Spec], table: EnergyTable | None, liberty: StrPath | None
) -> None:
    """Refuse, before the run, to rank or limit by a figure that no point will have."""
    needs = {
        "seconds": (any(spec.array.clock_mhz for spec in specs), "array.clock_mhz"),
        "energy": (table and table.costs and table.unit, "a table of energies, with their unit"),
        "area": (liberty or (table and table.areas), "a table with areas, or a Liberty file"),
        "sram_kib": (any(spec.memory.total_kib for spec in specs), "memory.sram_kib"),
    }
    for name in names:
        is_there, what = needs.get(name.removeprefix("first_token_"), (True, ""))
        if not is_there:
            raise OperandError(f"the points have no {name}, which needs {what}")


class Limit(NamedTuple):
    """An upper bound on a cost, or on the `loss` of score in points."""

    name: str
    holds: Callable[[float, float], bool]
    bound: float
    text: str

    @classmethod
    def parse(cls, text: str) -> "Limit":
        if not (found := _LIMIT.fullmatch(text)):
            raise OperandError(f"a limit reads like seconds<2ms or loss<=1, not '{text}'; quote it for the shell")
        name, unit = found[1].lower(), found[4].casefold()
        if name not in (*COSTS, "loss"):
            raise OperandError(f"cannot limit '{name}'; {suggest(name, [*COSTS, 'loss'])}")
        units = _UNITS["seconds"] if name.endswith("seconds") else _UNITS.get(name, {"": 1.0})
        if unit not in units:
            wanted = f"needs a unit, such as {[*units][1]}" if "" not in units else f"takes no unit '{found[4]}'"
            raise OperandError(f"the limit {text.strip()} {wanted}".replace("mj", "mJ"))
        return cls(name, _COMPARISONS[found[2]], float(found[3]) * units[unit], text.strip())

    def is_met(self, point: Point) -> bool:
        value = figure(point, self.name)
        return value is not None and self.holds(value, self.bound)


def chosen(points: Sequence[Point], limits: Sequence[Limit], first_costs: Sequence[str]) -> tuple[int, str] | None:
    """The design to take, and why. There is one only if the points have a time, or the user has set limits."""
    found = [point for point in points if point["pareto"] and point["loss"] is not None]
    if not found or not (limits or all(figure(point, "seconds") for point in found)):
        return None
    reasons = [f"with {limit.text}" for limit in limits]
    if not any(limit.name == "loss" for limit in limits):
        best_loss = min(point["loss"] for point in found)
        found = [point for point in found if point["loss"] <= best_loss + USUAL_LOSS]
        reasons += [f"within {USUAL_LOSS:g} point of the best score"] * (len(found) < sum(x["pareto"] for x in points))
    if not limits or (
        not first_costs and all(limit.name == "loss" for limit in limits) and figure(found[0], "seconds")
    ):
        fastest = min(figure(point, "seconds") for point in found)
        found = [point for point in found if figure(point, "seconds") <= fastest * (1 + NEAR_THE_FASTEST)]
        reasons.append(f"within {NEAR_THE_FASTEST:.0%} of the fastest")
    order = [*first_costs, "area", "pes", "sram_kib", "energy", "seconds", "cycles", "weight_bits", "accumulator_bits"]
    order = [name for name in order if len({figure(point, name) for point in points if not point["error"]}) > 1]
    best = min(found, key=lambda x: [*(math.inf if figure(x, y) is None else figure(x, y) for y in order), x["loss"]])
    first = next(number for number, point in enumerate(points) if design_of(point) == design_of(best))
    least = "fewest PEs" if order[:1] == ["pes"] else f"least {(order or ['loss'])[0].replace('_', ' ')}"
    return first, f"the {least} {' and '.join(reasons)}"
