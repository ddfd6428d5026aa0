"""What the conformance kit found."""

from dataclasses import asdict, dataclass
from typing import Any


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
