"""What a check found, as an object, as text and as JSON."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from hwsim.engine.accelerator import Accelerator
from hwsim.errors import DataError
from hwsim.spec.keys import Settings, as_typed
from hwsim.verify.equivalence.comparing import Coverage, MiterRun, size_of
from hwsim.verify.equivalence.counterexample import Coded, Counterexample, shrunk
from hwsim.verify.equivalence.error_statistics import ErrorStatistics, error_statistics
from hwsim.verify.equivalence.miter import arithmetic_changes
from hwsim.verify.equivalence.nearest import NearestDatapath, nearest_datapath
from hwsim.verify.equivalence.stimuli import Stimuli

_MOST_LINES = 16


@dataclass(frozen=True, eq=False, repr=False)
class PeCheck:
    """The counterexample, the errors and the nearest datapath are worked out when they are first asked for."""

    _stimuli: Stimuli
    _run: MiterRun
    notes: tuple[str, ...]

    @property
    def coverage(self) -> list[Coverage]:
        return self._run.coverage

    @property
    def sums(self) -> int:
        return self._run.sums

    @property
    def differing(self) -> int:
        return self._run.differing

    @property
    def is_equal(self) -> bool:
        """Whether the sides agree on every sum that was tried."""
        return not self.differing

    def __bool__(self) -> bool:
        return self.is_equal

    @property
    def is_proof(self) -> bool:
        """Whether it follows that they agree on every sum of any length."""
        return self.is_equal and self._run.obstacle_to_proof is None

    @cached_property
    def counterexample(self) -> Counterexample | None:
        miter, failures = self._run.miter, self._run.failures
        return Counterexample.of(miter, shrunk(miter, min(failures, key=size_of))) if failures else None

    @cached_property
    def errors(self) -> list[ErrorStatistics]:
        return [] if self.is_equal else error_statistics(self._stimuli)

    @cached_property
    def nearest(self) -> NearestDatapath | None:
        """It describes the first side that is a user's PE. None if the sides are equal, or if no search can tell."""
        if self.is_equal or self._pe_name is None:
            return None
        try:
            return nearest_datapath(self._stimuli, self._run)
        except DataError:
            return None

    @property
    def _pe_name(self) -> str | None:
        first, second = self._run.miter.specs
        return first.pe.name or second.pe.name

    @property
    def _other_settings(self) -> Settings:
        """The second side's arithmetic, where it differs from the first's."""
        differing = arithmetic_changes(*self._run.miter.specs)
        are_modules = all(spec.pe.verilog for spec in self._run.miter.specs)
        return {key: x for key, x in differing.items() if are_modules or not key.startswith("pe.")}

    def to_dict(self) -> dict[str, Any]:
        miter, example, nearest = self._run.miter, self.counterexample, self.nearest
        return {
            "checked": _described(miter.chips[0]),
            "against": _described(miter.chips[1]),
            **{name: getattr(self, name) for name in ("is_equal", "is_proof", "sums", "differing")},
            "seed": self._stimuli.seed,
            "coverage": list(map(asdict, self.coverage)),
            "exact_nans": miter.exact_nans,
            "other_nans": self._run.other_nans,
            "counterexample": example and {name: _as_json(x) for name, x in vars(example).items()},
            "errors": list(map(asdict, self.errors)),
            "nearest": nearest and {x: getattr(nearest, x) for x in ("is_exact", "changes", "sums", "differing")},
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        return f"<PeCheck: {self._verdict()}>"

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> Iterator[str]:
        first, second = self._run.miter.chips
        yield from (f"Checked  {_described(first)}", f"against  {_described(second)}")
        if keys := [f"{key}: {as_typed(x)}" for key, x in self._other_settings.items()]:
            yield f"   with  {', '.join(keys)}"
        yield from ("", self._verdict(), "")
        rows = [(x.name, x.description, f"{x.sums:,}", f"{x.differing:,}") for x in self.coverage]
        yield from _columns([("group", "covers", "sums", "differ"), *rows], 2)
        yield from self._on_nans()
        yield from self.notes
        if self.counterexample is not None:
            yield from ("", *self._on_the_counterexample(self.counterexample), "", *self._on_errors())
            yield from self._on_the_nearest()

    def _verdict(self) -> str:
        if not self.is_equal:
            return f"DIFFERENT on {self.differing:,} of {self.sums:,} sums."
        if self.is_proof:
            return "EQUAL, and proven: they agree on every step, and so on every sum of any length."
        return f"EQUAL on all {self.sums:,} sums that were tried. This is no proof: {self._run.obstacle_to_proof}."

    def _on_nans(self) -> Iterator[str]:
        if self._run.miter.has_nan and self._run.miter.exact_nans:
            yield "All codes were compared bit for bit, also those of NaNs. NaN starts had one code."
        elif self._run.miter.has_nan:
            yield "+0 and -0 differ, and any NaN equals any other. NaN starts had one code."
            if self._run.other_nans:
                yield f"{self._run.other_nans:,} sums gave NaNs of different codes; --exact-nans counts those too."

    def _on_the_counterexample(self, example: Counterexample) -> Iterator[str]:
        depth = len(example.a)
        yield f"The smallest counterexample found has {depth:,} product{'s' * (depth > 1)}:"
        named = {"a": example.a, "b": example.b, "a_scale": example.a_scales, "b_scale": example.b_scales}
        given = {name: codes for name, codes in named.items() if codes}
        rows = []
        for _, run in groupby(range(depth), lambda k: [codes[k].code for codes in given.values()]):
            ks = list(run)
            operands = ", ".join(f"{name} = {codes[ks[0]]}" for name, codes in given.items())
            rows.append((f"k = {ks[0]}" + f" to {ks[-1]}" * (len(ks) > 1), operands))
        if len(rows) > _MOST_LINES:
            rows[_MOST_LINES - 2 : -1] = [("...", "--json has them all")]
        results = ("checked", str(example.result)), ("against", str(example.expected))
        yield from _columns([("start", str(example.start)), *rows, *results], 2)

    def _on_errors(self) -> Iterator[str]:
        is_fixed = self._run.miter.starts.format is None
        yield "Errors of one step (checked - against), with operands uniform over their finite codes:"
        rows: list[Sequence[str]] = [
            ("start", "sums", "error rate", "mean", "mean absolute", "worst case", "mean relative")
        ]
        for x in self.errors:
            start = x.start if x.start == "zero" else "uniform, middle half" if is_fixed else "uniform, finite codes"
            sums = f"all {x.sums:,}" if x.is_exhaustive else f"{x.sums:,} random"
            sizes = (f"{size:.6g}" for size in (x.mean_error, x.mean_absolute, x.worst_case))
            rows.append((start, sums, f"{100 * x.error_rate:.4g}%", *sizes, f"{100 * x.mean_relative:.4g}%"))
        yield from _columns(rows, 1)
        if not_finite := sum(x.not_finite for x in self.errors):
            yield f"{not_finite:,} sums gave an infinity or a NaN, and count towards the error rate alone."

    def _on_the_nearest(self) -> Iterator[str]:
        name, nearest = self._pe_name, self.nearest
        if name is None:
            return
        yield ""
        if nearest is None:
            yield f"The results of {name} vary too little to name a built-in datapath. Check its ports and its reset."
            return
        are_pes = all(spec.pe.name for spec in self._run.miter.specs)
        which = "its own spec on the built-in PE" if are_pes else "the built-in side"
        which += " with:" if nearest.changes else ", unchanged."
        if nearest.is_exact:
            yield f"On all {nearest.sums:,} sums that were tried, {name} equals {which}"
        else:
            yield f"No built-in datapath that was searched is exact for {name}."
            yield f"The nearest differs on {nearest.differing:,} of {nearest.sums:,} sums. It is {which}"
        yield from (f"  {key}: {as_typed(value)}" for key, value in nearest.changes.items())
        point = nearest.accelerator.spec.fraction_bits.accumulator
        if point != self._run.miter.starts.word.fraction_bits and self._run.miter.starts.format is None:
            yield f"That compares codes. For the same values, give the PE's spec accumulator.fraction_bits: {point}."
        if "accumulator.bits" in nearest.changes:
            yield f"Those sums had starts that fit in {nearest.changes['accumulator.bits']} bits."


def _described(chip: Accelerator) -> str:
    pe = chip.spec.pe
    return chip.summary + (" in Verilog" if pe.verilog else " in Python" if pe.model else "")


def _columns(rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """Align the first `left` columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (x.ljust(widths[i]) if i < left else x.rjust(widths[i]) for i, x in enumerate(row))
        yield f"  {'  '.join(cells)}".rstrip()


def _as_json(x: Coded | list[Coded]) -> Any:
    """JSON has no infinity or NaN, so those values are text."""
    if isinstance(x, list):
        return list(map(_as_json, x))
    return {"code": x.code, "value": x.value if math.isfinite(x.value) else str(x.value)}
