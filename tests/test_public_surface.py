"""The names, parameters and flags that the manual shows must stay. samples/public-*.txt list them."""

import dataclasses
import inspect
import pkgutil

import pytest
import typer

from hwsim.cli import app
from tests.support import SAMPLES


def lines_of(sample):
    return (SAMPLES / sample).read_text(encoding="utf-8").splitlines()


def parameters_of(function):
    """As they are written, without annotations. A default that is no plain value is `...`."""

    def written(parameter):
        if parameter.default is parameter.empty:
            return str(parameter.replace(annotation=parameter.empty))
        default = str(parameter.default) if isinstance(parameter.default, str) else parameter.default
        is_plain = default is None or isinstance(default, int | float | str)
        return f"{parameter.name}={repr(default) if is_plain else '...'}"

    given = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    named = [written(x) for x in given if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD)]
    return [written(x) for x in given[: len(given) - len(named)]], named


def takes_the_same_calls(function, released):
    positional, named = parameters_of(function)
    old_positional, old_named = ([x for x in part.split(", ") if x] for part in released.partition(" | ")[::2])

    def spellings(parameter):  # It may have gained a default.
        return {parameter, parameter.partition("=")[0]}

    present = [x for parameter in (*positional, *named) for x in spellings(parameter)]
    required = {x for x in (*positional, *named) if "=" not in x and "*" not in x}
    return (
        len(positional) >= len(old_positional)
        and all(old in spellings(new) for old, new in zip(old_positional, positional, strict=False))
        and set(old_named) <= set(present)
        and required <= {*old_positional, *old_named}
    )


def still_holds(line):
    """`path`, or `path(positional parameters | keyword-only ones)`."""
    path, is_called, released = line.removesuffix(")").partition("(")
    owner, _, name = path.rpartition(".")
    try:
        parent = pkgutil.resolve_name(owner)
        if dataclasses.is_dataclass(parent) and name in {field.name for field in dataclasses.fields(parent)}:
            return True
        found = getattr(parent, name)
    except (AttributeError, ImportError):
        return False
    return not is_called or takes_the_same_calls(found, released)


def flags_of(command, name="hwsim"):
    yield name
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    yield from (f"{name} argument {number}" for number, _ in enumerate(arguments, 1))
    for option in (x for x in command.params if x not in arguments):
        value = "" if option.is_flag else " VALUE" + "..." * option.multiple
        yield from (f"{name} {flag}{value}" for flag in (*option.opts, *option.secondary_opts))
    for own, inner in getattr(command, "commands", {}).items():
        yield from flags_of(inner, f"{name} {own}")


def test_released_names_take_the_same_calls():
    assert [line for line in lines_of("public-names.txt") if not still_holds(line)] == []


def test_released_commands_take_the_same_flags():
    present = set(flags_of(typer.main.get_command(app)))
    assert [line for line in lines_of("public-flags.txt") if line not in present] == []


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a=0, b=1, new=2, *, c=None, newer=3: 0, True),
        (lambda a, b=1, c=None: 0, True),
        (lambda a, renamed=1, *, c=None: 0, False),
        (lambda a, new=2, b=1, *, c=None: 0, False),
        (lambda a, b=2, *, c=None: 0, False),
        (lambda a, *, b=1, c=None: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=None, new: 0, False),
    ],
)
def test_only_additions_pass(function, is_compatible):
    assert takes_the_same_calls(function, "a, b=1 | c=None") == is_compatible
