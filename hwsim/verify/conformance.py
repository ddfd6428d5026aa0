"""The conformance kit: a format against exact fractions, and against its author's own reference."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.errors import FormatError
from hwsim.formats import BlockFormat, Format, IntegerFormat, get_format, pack, quantize, unpack
from hwsim.formats.blocks import BlockRule, checked_rule, has_own_scale_rule
from hwsim.formats.guards import on_each
from hwsim.formats.lookup import LEAST_SIZE
from hwsim.formats.packing import pack_slowly
from hwsim.formats.registry import check_complete
from hwsim.reference.rounding import exponent, power_of_two, rounds_up, situation
from hwsim.verify.probes import CodeSample, Probes
from hwsim.verify.trial import ERROR, FIXED_MODES, Check, Conformance, Trial, merged, same

_DRAWS, _GAPS, _SHARE = 1000, 256, 0.3
_MOST_COLUMNS = 1 << 12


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
        return Conformance(fmt.name, elements.exhaustive, [*elements.checks, *scales, _check_blocks(fmt)])
    checker = _FormatChecks(fmt)
    checks = [checker.distinct_values(), checker.order(), checker.ends(), checker.round_trip()]
    checks += [*map(checker.midpoints, FIXED_MODES), checker.stochastic(), checker.saturation(), checker.overflow()]
    checks += [checker.special_values(), checker.packing()]
    if has_own_scale_rule(fmt):
        checks.append(checker.scale_rule())
    if reference is None:
        checks = list(map(_required, checks))
    else:
        checks.append(checker.against_encoder(reference))
    if reference_decode is not None:
        checks.append(checker.against_decoder(reference_decode))
    return Conformance(fmt.name, checker.survey.is_exhaustive, checks)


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


class _FormatChecks:
    def __init__(self, fmt: Format) -> None:
        self.format, self.survey = fmt, CodeSample(fmt)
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
        """The result is a neighbour, follows the seed, and is right on average to within its random bits."""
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
        """Without saturation, rounding past the end gives infinity, or else NaN, or else an error."""
        if "saturate" not in self.trial.options:
            return Check("overflow", 0, skipped="its own encode takes no `saturate`")
        checks = []
        for is_negative in (False, True):
            infinity = -math.inf if is_negative else math.inf
            overflowed = next((code for code in map(self._special, (infinity, math.nan)) if code != ERROR), ERROR)
            x = np.append(self.survey.beyond(is_negative), infinity)
            for mode in self.trial.modes:
                stays = [math.isfinite(one) and not self._overflows(one, is_negative, mode) for one in x.tolist()]
                expected = np.where(stays, self._end_code(is_negative), overflowed)
                checks.append(self.trial.compare(x, expected, mode, saturate=False))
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
        checks = [self.trial.compare(np.array(x), np.array(codes), mode) for mode in self.trial.modes]
        return merged("special values", checks)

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

    def against_encoder(self, reference: Callable[..., Any]) -> Check:
        survey = self.survey
        x = np.concatenate([survey.ladder[0], self.probes.x, survey.beyond(False), survey.beyond(True)])
        x = x[np.abs(x) < 1e300]  # An ordinary reference overflows there.
        if not _takes_rounding(reference):
            return merged("your reference", [self._in_one_mode(x, Rounding.NEAREST_EVEN, reference)])
        checks = []
        for mode in self.trial.modes:
            try:
                checks.append(self._in_one_mode(x, mode, partial(reference, rounding=str(mode))))
            except (FormatError, NotImplementedError) as error:
                if not isinstance(error.__cause__ or error, NotImplementedError):
                    raise
        if not checks:
            raise FormatError("the reference raised NotImplementedError in every rounding mode")
        return merged("your reference", checks)

    def _in_one_mode(self, x: Array, mode: Rounding, reference: Callable[[Any], Any]) -> Check:
        trial = self.trial
        theirs, codes = _results(reference, x), trial.encoded(x, mode)
        # Most references that give values lose the sign of zero.
        is_wrong = ~same(trial.values(codes) + 0.0, theirs + 0.0) if theirs.dtype.kind == "f" else codes != theirs
        kind = "" if theirs.dtype.kind == "f" else "the code "
        return trial.worded(x, is_wrong, codes, mode, True, lambda i: f"your reference gives {kind}{theirs.item(i)!r}")

    def against_decoder(self, reference: Callable[[Any], Any]) -> Check:
        trial, codes = self.trial, np.sort(self.survey.codes)
        theirs = _results(reference, codes).astype(np.float64)
        wrong = np.flatnonzero(~same(trial.values(codes) + 0.0, theirs + 0.0))
        found = (f"{trial.outcome(codes[i])}, but your reference gives {theirs.item(i)!r}" for i in wrong)
        return Check("your decoder", len(codes), len(wrong), next(found, None))


def _takes_rounding(function: Callable[..., Any]) -> bool:
    try:
        return "rounding" in inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


def _results(reference: Callable[[Any], Any], given: Array) -> Array:
    results: Any = on_each(reference, given, "the reference")
    if results.dtype == object:
        results = [float(x) if isinstance(x, Fraction) else x for x in results.tolist()]
    return as_numbers(results, "what the reference returns")


def _sticky(x: Fraction) -> float:
    """A float that lies on the same side as x of every number of up to 52 bits."""
    nearest = float(x)
    if nearest == x or Fraction(nearest) / Fraction(math.ulp(nearest)) % 2:
        return nearest
    return math.nextafter(nearest, math.inf if x > nearest else -math.inf)


def _scale(fmt: Format, wanted: Fraction, mode: str) -> Fraction:
    return Fraction(float(fmt.decode(fmt.encode(max(_sticky(wanted), fmt.least_positive), mode))))


def _samples(fmt: BlockFormat) -> Array:
    """Return rows with a ragged last block, of many sizes. Some have a largest number just where a rule changes."""
    rng, columns = np.random.default_rng(0), min(2 * fmt.block_size + 1, _MOST_COLUMNS)
    rows, top = max(LEAST_SIZE // columns + 1, 16), min(max(fmt.max_value, -fmt.min_value), 1e20)
    x = rng.uniform(-0.45, 0.45, (rows, columns))
    for row, edge in enumerate(np.array([1, math.frexp(top)[0]], np.float32)):
        x[3 * row : 3 * row + 3, 0] = np.nextafter(edge, np.array([0, edge, 2], np.float32))
    x[6], x[7] = 0, x[7] * 1e-38
    return np.ldexp(x, rng.integers(-12, 8, (rows, 1))).astype(np.float32)


def _check_blocks(fmt: BlockFormat) -> Check:
    """Hold a block format's scaling to exact fractions."""
    name = "block scaling"
    if type(fmt) is not BlockFormat:
        return Check(name, 0, skipped="it rounds in steps of its own, so exact fractions do not define it")
    x = _samples(fmt)
    q, size = quantize(x, fmt), fmt.block_size
    outer, largest, wrong = Fraction(q.tensor_scale.item()), Fraction(fmt.full_scale), []
    is_usual = not has_own_scale_rule(fmt)
    for row, column in np.ndindex(q.scale.shape):
        span = slice(column * size, (column + 1) * size)
        numbers, scale = [Fraction(v) for v in x[row, span].tolist()], Fraction(q.scale.item(row, column))
        amax = max(map(abs, numbers))
        if amax and fmt.rule is BlockRule.FLOOR:
            right = outer * _scale(fmt.scale, power_of_two(exponent(amax / outer) - exponent(largest)), "floor")
        elif amax and is_usual:
            mode = "ceil" if fmt.rule is BlockRule.CEIL else "nearest_even"
            right = outer * _scale(fmt.scale, amax / outer / largest, mode)
        else:
            right = scale
        values = fmt.decode(fmt.encode([_sticky(number / (scale or 1)) for number in numbers]))
        if scale != right:
            wrong.append((amax, f"has the scale {float(scale)!r}, not {float(right)!r}"))
        elif not np.array_equal(q.format.decode(q.codes[row, span]), values):
            wrong.append((amax, "has elements that are not its numbers over its scale, rounded once"))
    first = f"a block whose largest magnitude is {float(min(wrong)[0])!r} {min(wrong)[1]}" if wrong else None
    return Check(name, q.scale.size, len(wrong), first)
