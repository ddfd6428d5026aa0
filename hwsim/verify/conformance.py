"""The conformance kit: a format against exact fractions, and against its author's own reference."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.errors import FormatError
from hwsim.formats import BlockFormat, Format, IntegerFormat, get_format, pack, unpack
from hwsim.formats.blocks import checked_rule, has_own_scale_rule
from hwsim.formats.completeness import check_complete
from hwsim.formats.packing import pack_slowly
from hwsim.reference.neighbours import rounds_up, situation
from hwsim.verify.blocks import check_blocks
from hwsim.verify.findings import Check, Conformance, merged
from hwsim.verify.probes import Probes, Survey
from hwsim.verify.references import against_decoder, against_encoder
from hwsim.verify.trial import ERROR, FIXED_MODES, Trial, same

_DRAWS, _GAPS, _SHARE = 1000, 256, 0.3


def check_format(
    format: Any, reference: Callable[..., Any] | None = None, reference_decode: Callable[[Any], Any] | None = None
) -> Conformance:
    """Run every check on a format, or on the parts and the scaling of a block format.

    `reference(x)` is your own saturating encoder, for one number or an array. An integer that it returns is a code,
    and a float is a value. With a `rounding` parameter it is tried in each mode, and may raise NotImplementedError
    for some. `reference_decode(code)` gives a code's value.
    """
    fmt = get_format(format)
    check_complete(fmt)
    if isinstance(fmt, BlockFormat):
        elements = check_format(fmt.element, reference, reference_decode)
        parts = [check_format(part) for part in (fmt.scale, fmt.tensor_scale) if part is not None]
        scales = [merged(f"{part.format} as a scale", part.checks) for part in parts]
        return Conformance(fmt.name, elements.exhaustive, [*elements.checks, *scales, check_blocks(fmt)])
    kit = _Kit(fmt)
    checks = [kit.distinct_values(), kit.order(), kit.ends(), kit.round_trip()]
    checks += [*map(kit.midpoints, FIXED_MODES), kit.stochastic(), kit.saturation(), kit.overflow()]
    checks += [kit.special_values(), kit.packing()]
    if has_own_scale_rule(fmt):
        checks.append(kit.scale_rule())
    if reference is None:
        checks = list(map(_required, checks))
    else:
        checks.append(against_encoder(kit.trial, kit.survey, kit.probes, reference))
    if reference_decode is not None:
        checks.append(against_decoder(kit.trial, kit.survey, reference_decode))
    return Conformance(fmt.name, kit.survey.is_exhaustive, checks)


def _required(check: Check) -> Check:
    """A format whose usual rounding could not be checked at all does not pass."""
    if not check.skipped or check.name != f"midpoints, {Rounding.NEAREST_EVEN}":
        return check
    return Check(check.name, 1, 1, f"it cannot be checked: {check.skipped}; mend that, or give a reference encoder")


def assert_conforms(
    format: Any, reference: Callable[..., Any] | None = None, reference_decode: Callable[[Any], Any] | None = None
) -> None:
    """For a test suite: `check_format`, with its findings as the assertion's message."""
    __tracebackhide__ = True
    found = check_format(format, reference, reference_decode)
    if not found.passed:
        raise AssertionError(str(found))


class _Kit:
    def __init__(self, fmt: Format) -> None:
        self.format, self.survey = fmt, Survey(fmt)
        self.probes = Probes(self.survey.gaps)
        self.trial = Trial(fmt)

    def distinct_values(self) -> Check:
        survey, name = self.survey, "distinct values"
        if self.format.redundant:
            return Check(name, 0, skipped="it says that it is redundant")
        owners: dict[tuple[float, float], int] = {}
        clashes = []
        for code, value in sorted(zip(survey.codes.tolist(), survey.values.tolist(), strict=True)):
            if not math.isnan(value) and (other := owners.setdefault((value, math.copysign(1, value)), code)) != code:
                clashes.append(f"{self.trial.code(other)} and {self.trial.code(code)} are both {value!r}")
        hint = " (set `redundant = True` if that is meant)"
        return Check(name, len(survey.codes), len(clashes), clashes[0] + hint if clashes else None)

    def order(self) -> Check:
        """Values rise with the codes if the format says so; encoding never falls as the number rises."""
        survey, order = self.survey, self.format.code_order
        codes, values = (part[~np.isnan(survey.values)] for part in (survey.codes, survey.values))
        falls = np.flatnonzero(values[1:] < values[:-1]) if order else np.zeros(0, np.int64)
        if falls.size:
            at = falls[np.argmin(np.abs(values[falls]))]
            first, second = (self.trial.outcome(code) for code in codes[at : at + 2])
            return Check("order", len(codes), len(falls), f"in {order} order, {first} comes before {second}")
        x = np.sort(np.concatenate([self.probes.x, survey.ladder[0]]))
        x = x[x != 0]
        codes = self.trial.encoded(x, Rounding.NEAREST_EVEN)
        rounded = self.trial.values(codes)
        falls = np.flatnonzero(rounded[1:] < rounded[:-1])
        if not falls.size:
            return Check("order", len(x))
        at = falls[np.argmin(np.abs(x[falls]))]
        first, second = (f"{x[i].item()!r} gives {self.trial.outcome(codes[i])}" for i in (at, at + 1))
        return Check("order", len(x), len(falls), f"{first}, but the greater {second}")

    def ends(self) -> Check:
        values = self.survey.ladder[0].tolist()
        wrong = [
            f"{end} is {getattr(self.format, end)!r}, but the codes reach {found!r}"
            for end, found in (("min_value", values[0]), ("max_value", values[-1]))
            if getattr(self.format, end) != found
        ]
        return Check("range", 2, len(wrong), next(iter(wrong), None))

    def round_trip(self) -> Check:
        finite = np.isfinite(self.survey.values)
        values, codes = self.survey.values[finite], self.survey.codes[finite]
        return merged("round trip", [self.trial.compare(values, codes, mode) for mode in self.trial.all_modes])

    def midpoints(self, mode: Rounding) -> Check:
        name = f"midpoints, {mode}"
        if mode not in self.trial.modes:
            return Check(name, 0, skipped="its own encode takes no `rounding`")
        if not self.probes.gaps:
            return Check(name, 0, skipped="above 16 bits, neighbours are found by `code_order`, which it does not set")
        return replace(self.trial.compare(self.probes.x, self.probes.codes(mode), mode), name=name)

    def stochastic(self) -> Check:
        """A neighbour; the same for one seed and not for another; right on average, to within its random bits."""
        name, gaps, trial = "stochastic", self.probes.gaps, self.trial
        if len(trial.modes) == 1 or not gaps:
            return Check(name, 0, skipped=self.midpoints(Rounding.FLOOR).skipped)
        by_size = sorted(gaps, key=lambda gap: abs(gap.midpoint))
        chosen = by_size[:_GAPS] + by_size[_GAPS :: -(-len(gaps) // _GAPS)]
        low, high = np.array([[float(gap.below.number), float(gap.above.number)] for gap in chosen]).T[:, :, None]
        x = low + (high - low) * _SHARE
        shares = ((x - low) / (high - low))[:, 0]

        def drawn(seed: int, random_bits: int = NOISE_BITS) -> Array:
            codes = trial.encoded(np.repeat(x, _DRAWS), Rounding.STOCHASTIC, True, seed, random_bits)
            return trial.values(codes).reshape(-1, _DRAWS)

        try:
            values, again, other = drawn(1), drawn(1), drawn(2)
        except NotImplementedError:
            return Check(name, 0, skipped="its own encode does not have this mode")
        ups, spread = np.mean(values == high, axis=1), 6 * np.sqrt(shares * (1 - shares) / _DRAWS)
        is_biased = abs(np.mean(ups - shares)) > spread.mean() / math.sqrt(len(ups))
        faults = {
            "gives other than its two neighbours": ((values != low) & (values != high)).any(axis=1),
            "goes up {:.1%} of the time, not {:.1%}": (np.abs(ups - shares) > spread) | is_biased,
            "does not follow its seed": (values != again).any(axis=1) | ((values == other).all(axis=1) & (spread > 0)),
        }
        if "random_bits" in trial.options:  # One bit gives odds of 0, a half or 1.
            coarse = np.mean(drawn(1, 1) == high, axis=1)
            faults["does not follow its random_bits"] = np.abs(coarse - np.rint(2 * coarse) / 2) > 0.1
        wrong = np.flatnonzero(np.any(list(faults.values()), axis=0))
        words = (
            f"encode({x.item(i)!r}, 'stochastic') {fault.format(ups[i], shares[i])}"
            for i in wrong
            for fault, at in faults.items()
            if at[i]
        )
        return Check(name, len(chosen), len(wrong), next(words, None))

    def scale_rule(self) -> Check:
        amax = np.ldexp(1.3, np.arange(-20, 21))
        try:
            checked_rule(self.format.scale_for, amax, self.format.name)
        except FormatError as error:
            return Check("scale rule", len(amax), 1, str(error))
        return Check("scale rule", len(amax))

    def saturation(self) -> Check:
        checks = []
        for is_negative in (False, True):
            x = np.append(self.survey.beyond(is_negative), -np.inf if is_negative else np.inf)
            end = self._end_code(is_negative)
            checks += [self.trial.compare(x, np.full(len(x), end), mode) for mode in self.trial.all_modes]
        return merged("saturation", checks)

    def _end_code(self, is_negative: bool) -> int:
        values, codes, _ = self.survey.ladder
        end = 0 if is_negative else -1
        return int(codes[end] if values[end] else self.survey.zero_code(is_negative) or 0)

    def _special(self, value: float) -> int:
        found = self.survey.codes[same(self.survey.values, np.array(value))]
        return int(found.min()) if found.size else ERROR

    def overflow(self) -> Check:
        """Without saturation: infinity, or else NaN, or else an error, where the mode rounds past the end."""
        if "saturate" not in self.trial.options:
            return Check("overflow", 0, skipped="its own encode takes no `saturate`")
        checks = []
        for is_negative in (False, True):
            infinity = -math.inf if is_negative else math.inf
            overflowed = next((code for code in map(self._special, (infinity, math.nan)) if code != ERROR), ERROR)
            x = np.append(self.survey.beyond(is_negative), infinity)
            for mode in self.trial.modes:
                stays = [math.isfinite(one) and not self._overflows(one, is_negative, mode) for one in x.tolist()]
                checks.append(
                    self.trial.compare(x, np.where(stays, self._end_code(is_negative), overflowed), mode, False)
                )
        return merged("overflow", checks)

    def _overflows(self, x: float, is_negative: bool, mode: Rounding) -> bool:
        end = self.survey.ladder[0][0 if is_negative else -1]
        gap = self.survey.past_the_end(is_negative)
        sign = 1 - 2 * is_negative
        if gap is None and sign * end > 0:
            return False
        if gap is None:  # No value has this sign. Numbers of the other sign only underflow.
            is_inward = mode in (Rounding.TOWARD_ZERO, Rounding.ODD, Rounding.CEIL if is_negative else Rounding.FLOOR)
            return sign * x >= 0 and (end != 0 or not is_inward)
        at = situation(Fraction(x), math.copysign(1, x) < 0, *gap)
        if isinstance(self.format, IntegerFormat):  # There the next value is as real as any other.
            parity = (gap.above if is_negative else gap.below).code % 2  # type: ignore[operator]
            at = at._replace(parities=(1 - parity, parity) if is_negative else (parity, 1 - parity))
            if not gap.below.number < x < gap.above.number:
                return True
        return rounds_up(at, mode) != is_negative

    def special_values(self) -> Check:
        """NaN stays NaN, or is an error; a zero of either sign stays a zero."""
        x, codes = [math.nan, -math.nan], [self._special(math.nan)] * 2
        for zero in (0.0, -0.0):
            if (code := self.survey.zero_code(math.copysign(1, zero) < 0)) is not None:
                x, codes = [*x, zero], [*codes, code]
        return merged(
            "special values", [self.trial.compare(np.array(x), np.array(codes), mode) for mode in self.trial.modes]
        )

    def packing(self) -> Check:
        fmt, codes = self.format, self.survey.codes[:: -(-len(self.survey.codes) // 4097)]
        codes, wrong = np.append(codes, codes[0]), []
        for order in ("msb", "lsb"):
            data = pack(codes, fmt, order)
            if data != pack_slowly(codes.tolist(), fmt.bits, order == "msb"):
                wrong.append(f"packing in {order} order differs from bitstring's")
            elif not np.array_equal(fmt.from_storage(fmt.to_storage(unpack(data, fmt, len(codes), order))), codes):
                wrong.append(f"codes change on their way through {order} packing and a QTensor")
        return Check("packing", 2 * len(codes), len(wrong), next(iter(wrong), None))
