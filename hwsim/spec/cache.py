"""How a language model's keys and values are stored."""

from typing import Annotated, Literal

from pydantic import PlainSerializer, PlainValidator

from hwsim.errors import suggest
from hwsim.spec.base import Section, group_size
from hwsim.spec.formats import FormatName

_SPANS = ("token", "tensor")


def _span(given: object) -> str | int:
    size, name = group_size(given), str(given).strip().lower()
    if size is None and name not in _SPANS:
        raise ValueError(f"'{given}' is neither a group size nor a granularity; {suggest(name, _SPANS)}")
    return size or name


class Cache(Section):
    """Without a `format`, the cache holds keys and values as the array takes them, and loses nothing."""

    format: FormatName | None = None
    granularity: Annotated[Literal["token", "tensor"] | int, PlainValidator(_span), PlainSerializer(lambda x: x)] = (
        "token"
    )
    symmetric: bool = True
    static_values: bool = False
    """Whether the array takes values with a calibrated scale, in spite of `inputs.dynamic`."""
