"""A digital array's faults, and its protection against them. docs/faults.md says what each does."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from hwsim.arith.modes import Choice
from hwsim.errors import SpecError, suggest
from hwsim.io.spelling import plain_key
from hwsim.spec.base import MAX_COUNT, Named, Section, Whole, between, worded
from hwsim.spec.yaml_text import Loader, parsing

MAX_FAULTS = 4096
LIST_KEYS = ("faults", "protection.bypass", "protection.dead_columns")
"""The keys that take a list. A spec holds each as JSON text, so that it stays hashable."""
Index = Annotated[Whole, between(0, MAX_COUNT)]
Position = Annotated[Whole, between(0, 1 << 62)]


class Site(Choice):
    WEIGHT_MEMORY = "weight_memory"
    ACTIVATION_MEMORY = "activation_memory"
    KV_MEMORY = "kv_memory"
    INPUT = "input"
    WEIGHT = "weight"
    PRODUCT = "product"
    SUM = "sum"
    ACCUMULATOR = "accumulator"
    NET = "net"

    @property
    def is_memory(self) -> bool:
        return self.endswith("_memory")


class Kind(Choice):
    STUCK_0 = "stuck_0"
    STUCK_1 = "stuck_1"
    FLIP = "flip"


def _parsed(given: Any) -> Any:
    """A list, which a command line gives as YAML."""
    if isinstance(given, str):
        with parsing(SpecError):
            given = Loader(given).get_single_data()
    return given.tolist() if hasattr(given, "tolist") else given


def _pair(given: Any) -> Any:
    if not isinstance(pair := _parsed(given), list | tuple) or len(pair) != 2:
        raise ValueError(f"a PE is [row, column], not {given!r}")
    return pair


class Fault(Section):
    site: Named[Site]
    kind: Named[Kind]
    bit: Index | None = None
    """None is every bit."""
    pe: Annotated[tuple[Index | None, Index | None], BeforeValidator(_pair)] | None = None
    """Its row and column. None in either place is all of them."""
    cycle: Position | None = None
    address: Position | None = None
    rate: tuple[Annotated[float, between(0, 1)], ...] | None = None
    """One chance for all bits, or one for each from the lowest up."""
    net: str | None = None
    layer: str | None = None

    @field_validator("rate", mode="before")
    @classmethod
    def _as_several(cls, given: Any) -> Any:
        return given if given is None or isinstance(given := _parsed(given), list | tuple) else [given]

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for reason in self._contradictions():
            raise ValueError(reason)
        return self

    def _contradictions(self) -> Iterator[str]:
        site, when = self.site, "address" if self.site.is_memory else "cycle"
        for name in ("pe", "cycle") if site.is_memory else ("address",):
            if getattr(self, name) is not None:
                yield f"a fault in {site} has no {name}"
        if (site is Site.NET) != (self.net is not None):
            yield "the site net goes with the key net, which names a net of the Verilog PE"
        if site is Site.KV_MEMORY and self.layer is not None:
            yield "a fault in kv_memory is for the caches of all layers, and so takes no layer"
        if self.rate is not None and getattr(self, when) is not None:
            yield f"a fault has either a rate or one {when}"
        if self.kind is Kind.FLIP and self.rate is None and getattr(self, when) is None:
            yield f"a flip needs a rate, or else its {when}"
        if self.kind is not Kind.FLIP and not site.is_memory and (self.rate is not None or self.cycle is not None):
            yield "a stuck bit in a PE is there in every cycle, so it takes no rate or cycle"
        if not site.is_memory and self.rate is None and self.pe is None:
            yield "it needs pe: [row, column]; null in either place stands for all"
        if self.cycle is not None and None in (self.pe or ()):
            yield "a flip in one cycle needs both the row and the column of its PE"
        if self.rate is not None and len(self.rate) != 1 and self.bit is not None:
            yield "a list of rates has one for each bit, so it takes no bit"

    def bits(self, width: int) -> range:
        return range(width) if self.bit is None else range(self.bit, self.bit + 1)

    def rate_of(self, bit: int) -> float:
        assert self.rate is not None
        return self.rate[min(bit, len(self.rate) - 1)]

    def misfit(self, width: int, holder: str) -> str | None:
        """Why it cannot be in a word of so many bits."""
        if self.bit is not None and self.bit >= width:
            return f"{holder} has bits 0 to {width - 1}, so there is no bit {self.bit}"
        if self.rate is not None and len(self.rate) not in (1, width):
            return f"{holder} has {width} bits, so it takes one rate or {width}, not {len(self.rate)}"
        return None

    def to_dict(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", exclude_none=True)
        return fields | {"rate": self.rate[0]} if self.rate and len(self.rate) == 1 else fields


class FaultList(str):
    each: tuple[Fault, ...]

    def __new__(cls, faults: Iterable[Fault]) -> Self:
        each = tuple(faults)
        text = super().__new__(cls, json.dumps([fault.to_dict() for fault in each]))
        text.each = each
        return text

    def __getnewargs__(self) -> tuple[tuple[Fault, ...]]:  # type: ignore[override]
        return (self.each,)


def _fault(number: int, given: Any) -> Fault:
    try:
        if isinstance(given, Fault):
            return given
        if not isinstance(given, Mapping):
            raise SpecError(f"a fault reads like {{site: weight_memory, kind: flip, rate: 1e-4}}, not {given!r}")
        fields = {plain_key(key): value for key, value in given.items()}
        if unknown := min(fields.keys() - Fault.model_fields.keys(), default=None):
            raise SpecError(f"unknown key '{unknown}'; {suggest(unknown, Fault.model_fields)}")
        for key, choices in (("site", Site), ("kind", Kind)):
            if key not in fields:
                raise SpecError(f"it needs a {key}: {', '.join(choices)}")
        return Fault.model_validate(fields)
    except ValidationError as error:
        key, reason = worded(error)
        raise ValueError(f"fault {number}: {key.partition('.')[0]}{': ' * bool(key)}{reason}") from None
    except SpecError as error:
        raise ValueError(f"fault {number}: {error}") from None


def _faults(given: Any) -> FaultList | None:
    if given is None or isinstance(given, FaultList):
        return given
    listed = given if isinstance(given := _parsed(given), list | tuple) else [given]
    if len(listed) > MAX_FAULTS:
        raise ValueError(f"has {len(listed):,} entries, past the limit of {MAX_FAULTS:,}; a rate stands for many")
    return FaultList(_fault(number, fault) for number, fault in enumerate(listed, 1)) if listed else None


def _set_of(item: Any, example: str) -> PlainValidator:
    items = TypeAdapter(list[item])

    def text(given: Any) -> str | None:
        listed = given if given is None or isinstance(given := _parsed(given), list | tuple) else [given]
        try:
            return json.dumps(sorted(set(items.validate_python(listed)))) if listed else None
        except ValidationError:
            raise ValueError(f"takes a list such as {example}, not {given!r}") from None

    return PlainValidator(text)


_AS_TEXT = PlainSerializer(lambda x: x and str(x))
Faults = Annotated[FaultList | None, PlainValidator(_faults), _AS_TEXT]


class Code(Choice):
    PARITY = "parity"
    SECDED = "secded"


class Protection(Section):
    weight_memory: Named[Code] | None = None
    activation_memory: Named[Code] | None = None
    kv_memory: Named[Code] | None = None
    word: Annotated[Whole, between(1, 64)] = 1
    """The neighbouring values that share one set of check bits."""
    top_bits: Annotated[Whole, between(1, 64)] | None = None
    bypass: Annotated[str | None, _set_of(tuple[Index, Index], "[[3, 2]]"), _AS_TEXT] = None
    dead_columns: Annotated[str | None, _set_of(Index, "[2, 5]"), _AS_TEXT] = None

    @property
    def has_codes(self) -> bool:
        return bool(self.weight_memory or self.activation_memory or self.kv_memory)

    @property
    def bypassed(self) -> list[list[int]]:
        return list(json.loads(self.bypass or "[]"))

    @property
    def dead(self) -> list[int]:
        return list(json.loads(self.dead_columns or "[]"))

    def live_column(self, col: int) -> int | None:
        """A column's number among those that work. None for a dead one."""
        dead = self.dead
        return None if col in dead else col - sum(other < col for other in dead)

    def covered_bits(self, width: int) -> int:
        """Of each value, from its top."""
        return min(self.top_bits or width, width)

    def check_bits(self, memory: Site, width: int) -> int:
        """For one word of values of this width."""
        if (code := getattr(self, memory)) is not Code.SECDED:
            return int(code is Code.PARITY)
        return next(r for r in range(3, 16) if 2 ** (r - 1) - r >= self.word * self.covered_bits(width))

    def overhead_bits(self, memory: Site, width: int, values: int) -> int:
        return -(-values // self.word) * self.check_bits(memory, width)
