"""Formats inside a spec: a name that stays bound to its format, whatever is registered later."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwsim.errors import SpecError
from hwsim.formats import BlockFormat, Format, IntegerFormat, get_format
from hwsim.formats.completeness import check_complete
from hwsim.formats.multipliers import Multiplier, get_multiplier
from hwsim.formats.registry import check_name_is_free, is_built_in, key_of


class BoundName(str):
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
    """A default, which validation binds."""
    return name


def with_used(scope: dict[str, Format], settings: Iterable[Any]) -> dict[str, Format]:
    """The scope, and every format among the settings that a name alone would not find."""
    used: dict[str, Format] = {}
    for name in (name for name in settings if isinstance(name, BoundName) and not is_built_in(name.meaning)):
        if BoundName(used.setdefault(key_of(name), name.meaning)) != name:
            raise SpecError(f"two different formats are called '{name}'")
    return scope | used
