"""The base class of a spec's sections, and the types of their keys: numbers, choices, formats and multipliers."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from hwsim.arith.modes import Choice, Rounding
from hwsim.errors import SpecError
from hwsim.formats import BlockFormat, Format, IntegerFormat, get_format
from hwsim.formats.multipliers import Multiplier, get_multiplier
from hwsim.formats.registry import check_complete, check_name_is_free, is_built_in, key_of
from hwsim.io.spelling import as_whole
from hwsim.pe.netlist import Netlist

MAX_COUNT = 1 << 24
C = TypeVar("C", bound=Choice)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: Any) -> Any:
        for key, value in given.items() if isinstance(given, dict) else ():
            if isinstance(value, bool) and key in cls.model_fields and cls.model_fields[key].annotation is not bool:
                raise ValueError(f"{key} cannot be {str(value).lower()}")
        return given


def between(low: float, high: float) -> AfterValidator:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"must be from {low} to {high}, not {value}")
        return value

    return AfterValidator(check)


def worded(error: ValidationError) -> tuple[str, str]:
    """The key of the first problem, and what is wrong with its value."""
    problem = error.errors()[0]
    key, reason = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    if problem["type"] != "value_error":
        expected = reason.replace("Input should", "must").partition(",")[0]
        reason = f"{expected}, not {'empty' if problem['input'] is None else repr(problem['input'])}"
    return key, reason


def group_size(given: object) -> int | None:
    """Read a group size. Return None for anything but a whole number, since it may name a granularity."""
    size = as_whole(str(given))
    if isinstance(size, int) and not 2 <= size <= MAX_COUNT:
        raise ValueError(f"a group has from 2 to {MAX_COUNT} values, not {given}")
    return size if isinstance(size, int) else None


def _not_stochastic(mode: Rounding) -> Rounding:
    if mode is Rounding.STOCHASTIC:
        raise ValueError(
            "only requantize.rounding can be stochastic, and that of a partial sum or an accumulator in a float"
        )
    return mode


# A choice, by its name in any letter case.
Named = Annotated[
    C, GetPydanticSchema(lambda kind, handler: handler.generate_schema(Annotated[kind, BeforeValidator(kind.parse)]))
]
FixedRounding = Annotated[Named[Rounding], AfterValidator(_not_stochastic)]
Whole = Annotated[int, BeforeValidator(as_whole)]
Count = Annotated[Whole, between(1, MAX_COUNT)]
Width = Annotated[Whole, between(2, 64)]
Shift = Annotated[Whole, between(0, 62)]


class BoundName(str):
    """A format's name that stays bound to that format, whatever is registered later."""

    meaning: Format

    def __new__(cls, fmt: Format) -> Self:
        name = super().__new__(cls, fmt.name)
        name.meaning = fmt
        return name

    def __getnewargs__(self) -> tuple[Format]:  # type: ignore[override]
        return (self.meaning,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BoundName):
            return str(self) == other
        return str(self) == str(other) and (self.meaning is other.meaning or self.meaning == other.meaning)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Scope(NamedTuple):
    """What a spec's names may mean, beside what is registered."""

    formats: dict[str, Format] = {}  # noqa: RUF012
    multipliers: dict[str, Multiplier] = {}  # noqa: RUF012
    netlists: tuple[Netlist, ...] = ()


def _bound(given: Any, info: ValidationInfo) -> BoundName:
    fmt = given.meaning if isinstance(given, BoundName) else get_format(given, (info.context or Scope()).formats)
    if type(fmt) is IntegerFormat:  # The name that spells out its parameters needs no plug-in to be read back.
        fmt = IntegerFormat(fmt.bits, fmt.signed, fmt.narrow, fmt.fraction_bits)
    elif isinstance(given, Format) and not is_built_in(fmt):
        check_complete(fmt)
        if not isinstance(fmt, BlockFormat) or "_block" not in fmt.name:
            check_name_is_free(fmt.name)
    return BoundName(fmt)


FormatName = Annotated[BoundName, PlainValidator(_bound), PlainSerializer(str, return_type=str)]
EXACT: Literal["exact"] = "exact"
EXACT_NAMES = (EXACT, "kulisch", "quire")


def _bound_or_exact(given: Any, info: ValidationInfo) -> Any:
    return EXACT if key_of(given) in EXACT_NAMES else _bound(given, info)


def _multiplier(given: Any, info: ValidationInfo) -> Multiplier:
    return get_multiplier(given, (info.context or Scope()).multipliers)


FormatOrExact = Annotated[
    BoundName | Literal["exact"], PlainValidator(_bound_or_exact), PlainSerializer(str, return_type=str)
]
MultiplierName = Annotated[Multiplier, PlainValidator(_multiplier), PlainSerializer(str, return_type=str)]


def named(name: str) -> Any:
    """Give a key a format's name as its default. Validation turns it into a `BoundName`."""
    return name


def with_used(scope: dict[str, Format], settings: Iterable[Any]) -> dict[str, Format]:
    """Add to the scope every format among the settings that its name alone would not find."""
    used: dict[str, Format] = {}
    for name in (name for name in settings if isinstance(name, BoundName) and not is_built_in(name.meaning)):
        if BoundName(used.setdefault(key_of(name), name.meaning)) != name:
            raise SpecError(f"two different formats are called '{name}'")
    return scope | used
