"""What the array does with zeros."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import BeforeValidator

from hwsim.arith.modes import Choice
from hwsim.errors import SpecError
from hwsim.formats import Format
from hwsim.formats.spans import element_of
from hwsim.spec.base import Named, Section

MAX_GROUP = 1 << 16


class Skip(Choice):
    WEIGHTS = "weights"
    INPUTS = "inputs"
    BOTH = "both"


class Pattern(NamedTuple):
    """N:M. Of each `group` slots along k, at most `kept` hold a weight that is not zero."""

    kept: int
    group: int

    @classmethod
    def parse(cls, given: object) -> Self:
        found = re.fullmatch(r"\s*([0-9]{1,9})\s*:\s*([0-9]{1,9})\s*", str(given))
        if found is None:
            hint = "; quote it, since YAML reads a bare 2:4 as 124" if isinstance(given, int) else ""
            raise SpecError(f"a pattern is N:M, such as '2:4', not {given!r}{hint}")
        if not 1 <= int(found[1]) < int(found[2]) <= MAX_GROUP:
            raise SpecError(f"an N:M pattern needs 1 ≤ N < M ≤ {MAX_GROUP}, which {given} does not meet")
        return cls(int(found[1]), int(found[2]))

    def depth(self, slots: int) -> int:
        """What is left of k. The last group may be short."""
        groups, rest = divmod(slots, self.group)
        return groups * self.kept + min(rest, self.kept)

    def __str__(self) -> str:
        return f"{self.kept}:{self.group}"


class Sparsity(Section):
    pattern: Annotated[str, BeforeValidator(lambda given: str(Pattern.parse(given)))] | None = None
    skip: Named[Skip] | None = None

    @property
    def is_on(self) -> bool:
        return self.pattern is not None or self.skip is not None

    @property
    def n_of_m(self) -> Pattern | None:
        return None if self.pattern is None else Pattern.parse(self.pattern)

    @property
    def skips_weights(self) -> bool:
        return self.skip in (Skip.WEIGHTS, Skip.BOTH)

    @property
    def skips_inputs(self) -> bool:
        return self.skip in (Skip.INPUTS, Skip.BOTH)


def has_zero(fmt: Format) -> bool:
    element = element_of(fmt)
    return element.min_value <= 0 and bool(element.decode(element.encode(0.0)) == 0)
