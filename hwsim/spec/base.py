"""What all sections of a spec share."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, GetPydanticSchema, model_validator

from hwsim.arith.modes import Choice, Rounding
from hwsim.spelling import as_whole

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


def between(low: int, high: int) -> AfterValidator:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"must be from {low} to {high}, not {value}")
        return value

    return AfterValidator(check)


def group_size(given: object) -> int | None:
    """None if it is no whole number, and so may be the name of a granularity."""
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
