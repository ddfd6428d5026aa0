"""Calling a format that may be broken, and putting what the conformance checks find into words."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.errors import HwsimError
from hwsim.formats import Format
from hwsim.formats.guards import options_taken
from hwsim.formats.lookup import LEAST_SIZE

FIXED_MODES = [mode for mode in Rounding if mode is not Rounding.STOCHASTIC]
ERROR = -1
"""It stands for a code where the call must raise, or did."""
_MOST_CALLS = 500


@dataclass(frozen=True)
class Check:
    name: str
    cases: int
    failures: int = 0
    counterexample: str | None = None
    """The failing case of least magnitude, or of the lowest code."""
    skipped: str | None = None
    """Why it could not be run."""

    @property
    def outcome(self) -> str:
        if self.failures:
            return f"FAILED {self.failures:,} of {self.cases:,}: {self.counterexample}"
        return f"skipped: {self.skipped}" if self.skipped else f"ok, {self.cases:,} case{'s' * (self.cases != 1)}"


@dataclass(frozen=True)
class Conformance:
    format: str
    exhaustive: bool
    """Every code and every gap was tried. Above 16 bits they are sampled."""
    checks: list[Check]

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.failures]

    @property
    def passed(self) -> bool:
        return not self.failed

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        width, extent = max(len(check.name) for check in self.checks), "every" if self.exhaustive else "a sample of"
        verdict = "conforms" if self.passed else f"fails {len(self.failed)} of {len(self.checks)} checks"
        lines = [f"  {check.name:<{width}}  {check.outcome}" for check in self.checks]
        return "\n".join([f"{self.format} {verdict}, on {extent} code{'' if self.exhaustive else 's'}", *lines])

    __repr__ = __str__


def merged(name: str, checks: list[Check]) -> Check:
    first = next((check.counterexample for check in checks if check.failures), None)
    return Check(name, sum(check.cases for check in checks), sum(check.failures for check in checks), first)


def same(x: Array, y: Array) -> Array:
    """NaN equals NaN, and −0 differs from 0."""
    return np.asarray(((x == y) & (np.signbit(x) == np.signbit(y))) | (np.isnan(x) & np.isnan(y)))


class Trial:
    def __init__(self, fmt: Format) -> None:
        self.format, self.options = fmt, options_taken(inspect.unwrap(type(fmt).encode))
        self.modes = FIXED_MODES if "rounding" in self.options else [Rounding.NEAREST_EVEN]
        self.all_modes = list(Rounding) if "rounding" in self.options else self.modes

    def compare(self, x: Array, expected: Array, mode: Rounding, saturate: bool = True) -> Check:
        """Compare by value, on every path that the numbers can take, and report the first with a wrong result."""
        try:
            for taken, codes in self._paths(x, expected != ERROR, mode, saturate):
                right = expected[taken]
                is_wrong = ((codes == ERROR) != (right == ERROR)) | ~same(self.values(codes), self.values(right))
                if is_wrong.any():
                    break
        except NotImplementedError:
            return Check("", 0, skipped="its own encode does not have this mode")
        if not is_wrong.any():
            return Check("", len(x))
        x = x[taken]
        return self.worded(x, is_wrong, codes, mode, saturate, lambda i: f"it should give {self.outcome(right[i])}")

    def _paths(self, x: Array, has_code: Array, mode: Rounding, saturate: bool) -> Iterator[tuple[Array, Array]]:
        """Which numbers were tried, and their codes: from float64 and float32, in short arrays and in long ones."""
        with np.errstate(over="ignore"):
            is_float32 = same(x.astype(np.float32).astype(np.float64), x)
        for taken, dtype in ((np.arange(len(x)), np.float64), (np.flatnonzero(is_float32), np.float32)):
            pieces = np.array_split(x[taken].astype(dtype), len(taken) // (LEAST_SIZE - 1) + 1)
            yield taken, np.concatenate([self.encoded(piece, mode, saturate) for piece in pieces])
            if (taken := taken[has_code[taken]]).size:
                long = np.resize(x[taken].astype(dtype), max(len(taken), LEAST_SIZE))
                yield taken, self.encoded(long, mode, saturate)[: len(taken)]

    def encoded(
        self, x: Array, mode: Rounding, saturate: bool = True, seed: int = 0, random_bits: int = NOISE_BITS
    ) -> Array:
        """Return the codes, with ERROR for each number that raises. Bisection finds those, up to a limit."""
        codes, waiting, calls = np.full(len(x), ERROR), [(0, len(x))] * bool(len(x)), 0
        seed = seed if "seed" in self.options else 0
        while waiting and (calls := calls + 1) < _MOST_CALLS:
            first, end = waiting.pop()
            try:
                codes[first:end] = self.format.encode(x[first:end], mode, saturate, seed, random_bits)
            except HwsimError as error:
                if isinstance(error.__cause__, NotImplementedError) and mode is not Rounding.NEAREST_EVEN:
                    raise error.__cause__ from None
                middle = (first + end) // 2
                waiting += [(middle, end), (first, middle)] if middle > first else []
        return codes

    def values(self, codes: Array) -> Array:
        values = np.full(len(codes), np.nan)
        values[codes != ERROR] = self.format.decode(codes[codes != ERROR])
        return values

    def worded(
        self, x: Array, is_wrong: Array, codes: Array, mode: Rounding, saturate: bool, right: Callable[[int], str]
    ) -> Check:
        """Return a check whose counterexample is the wrong case of least magnitude."""
        if not is_wrong.any():
            return Check("", len(x))
        wrong = np.flatnonzero(is_wrong)
        at = wrong[np.lexsort((np.signbit(x[wrong]), np.abs(x[wrong])))[0]]
        call = f"encode({x[at].item()!r}, '{mode}'{'' if saturate else ', saturate=False'})"
        outcome = self.outcome(codes[at])
        if codes[at] == ERROR:
            try:
                self.format.encode(x[at], mode, saturate)
            except HwsimError as error:
                outcome += f" ({error})"
        return Check("", len(x), len(wrong), f"{call} gives {outcome}; {right(int(at))}")

    def code(self, code: int) -> str:
        bits = self.format.bits
        return f"0b{code:0{bits}b}" if bits <= 8 else f"0x{code:0{-(-bits // 4)}x}"

    def outcome(self, code: int) -> str:
        return "an error" if code == ERROR else f"{self.code(code)} = {float(self.format.decode(code))!r}"
