"""How a language model's keys and values are stored."""

from typing import Annotated, Literal

from pydantic import PlainSerializer, PlainValidator

from hwsim.errors import suggest
from hwsim.spec.base import Section
from hwsim.spec.formats import FormatName

_SPANS = ("token", "tensor")
_LARGEST_GROUP = 1 << 24


def _span(given: object) -> str | int:
    text = str(given).strip().lower()
    if not text.lstrip("+-").isdecimal():
        if text not in _SPANS:
            raise ValueError(f"'{given}' is neither a group size nor a granularity; {suggest(text, _SPANS)}")
        return text
    if not 2 <= int(text) <= _LARGEST_GROUP:
        raise ValueError(f"a group has from 2 to {_LARGEST_GROUP} values, not {given}")
    return int(text)


class Cache(Section):
    """Without a `format`, the cache holds keys and values as the array takes them, and loses nothing."""

    format: FormatName | None = None
    granularity: Annotated[Literal["token", "tensor"] | int, PlainValidator(_span), PlainSerializer(lambda x: x)] = (
        "token"
    )
    symmetric: bool = True
    static_values: bool = False
    """Whether the array takes values with a calibrated scale, in spite of `inputs.dynamic`."""
