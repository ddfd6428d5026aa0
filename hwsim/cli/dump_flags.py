"""The flags that say how a dump is to be read, for compare, identify and fit."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Tensor = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="accumulators, outputs or adc_codes; all that have a dump unless given."),
]


def _flag(name: str, kind: Any, metavar: str | None, text: str, *spelt: str, **limits: Any) -> inspect.Parameter:
    option = typer.Option(*spelt or [f"--{name.replace('_', '-')}"], metavar=metavar, help=text, **limits)
    default = 0 if kind is int else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


# One for each field of a Reading.
_FLAGS = (
    _flag("radix", str | None, "hex|bin|dec", "Where a dump's digits leave it open."),
    _flag("signed", bool | None, None, "Whether a dump's integers have a sign.", "--signed/--unsigned"),
    _flag("bits", int | None, "N", "The width of one number in a dump.", min=1),
    _flag("decimals", str | None, "values|codes", "What whole decimals stand for."),
    _flag("name", str | None, "NAME", "A CSV's column, an archive's array or a VCD's signal."),
    _flag("clock", str | None, "SIGNAL", "Sample a VCD at this clock's rising edges."),
    _flag("valid", str | None, "SIGNAL", "Only while this signal of a VCD is 1."),
    _flag("skip", int, "N", "Drop a dump's first N words.", min=0),
    _flag("lanes", int | None, "N", "The numbers in one word of a dump.", min=1),
    _flag("lane_order", str | None, "lsb|msb", "Where a word's first number lies."),
    _flag("byte_order", str | None, "little|big", "Of a raw dump."),
)


def with_dump_flags(command: Callable[..., None]) -> Callable[..., None]:
    """typer sees the flags in place of the command's keyword `reading`, which gets the Reading that they make."""

    @functools.wraps(command)
    def with_reading(**given: Any) -> None:
        from hwsim.verify.measurements import Reading

        reading = Reading(**{flag.name: given.pop(flag.name) for flag in _FLAGS})
        command(**given, reading=reading)

    own = inspect.signature(command).parameters.values()
    parameters = [shown for one in own for shown in (_FLAGS if one.name == "reading" else [one])]
    with_reading.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_reading.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_reading
