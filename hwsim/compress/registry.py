"""Methods and quantizers by name, with options as in `gptq:damp=0.05`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import yaml

from hwsim.compress.bias_correction import BiasCorrection
from hwsim.compress.gptq import Gptq
from hwsim.compress.job import Method, RoundWeights
from hwsim.compress.pruning import Prune
from hwsim.compress.quantizer import AccumulatorAware, LearnedClip, LearnedStep, Quantizer
from hwsim.compress.reconstruction import AdaRound, QDrop
from hwsim.compress.slots import Slot
from hwsim.compress.smoothquant import SmoothQuant
from hwsim.errors import SpecError, suggest

Kind = TypeVar("Kind", bound=type[Method] | type[Quantizer])
Maker = Callable[[Slot], Quantizer]

_BUILT_IN: dict[str, type[Method] | type[Quantizer]] = {
    **{kind.name: kind for kind in (SmoothQuant, Gptq, AdaRound, QDrop, BiasCorrection, Prune)},
    **{kind.name: kind for kind in (Quantizer, LearnedStep, LearnedClip, AccumulatorAware)},
}
_registered: dict[str, type[Method] | type[Quantizer]] = {}


def _key(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def register(kind: Kind) -> Kind:
    """Make a subclass of `Quantizer` or `Method` known by its `name`. It also serves as a decorator."""
    is_subclass = isinstance(kind, type) and issubclass(kind, Method | Quantizer)
    if not (is_subclass and isinstance(vars(kind).get("name"), str)):
        raise SpecError(f"register takes a subclass of Quantizer or Method that has a name of its own, not {kind!r}")
    key = _key(kind.name)
    if key in _BUILT_IN or _registered.get(key, kind).__qualname__ != kind.__qualname__:
        raise SpecError(f"the name '{kind.name}' already belongs to another method; choose another")
    _registered[key] = kind
    return kind


def _parsed(text: str) -> tuple[Any, dict[str, Any]]:
    name, _, listed = text.partition(":")
    key, kinds = _key(name), _BUILT_IN | _registered
    if (kind := kinds.get(key)) is None:
        raise SpecError(f"unknown method '{name}'; {suggest(key, kinds)}")
    known = {key: x.default for key, x in inspect.signature(kind).parameters.items() if key != "slot"}
    options = {}
    for option, _, value in (part.partition("=") for part in listed.split(",") if part.strip()):
        if _key(option) not in known:
            raise SpecError(f"{key} has no option '{option}'; {suggest(option, known) if known else 'it has none'}")
        options[_key(option)] = _value(f"{key}: {option}", value.strip(), known[_key(option)])
    return kind, options


def _value(what: str, text: str, default: Any) -> Any:
    """Parse an option's value as the type of its default."""
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[text.lower()]
        return type(default)(text) if isinstance(default, int | float | str) else yaml.safe_load(text)
    except (KeyError, ValueError, RecursionError, yaml.YAMLError):
        raise SpecError(f"{what} takes a value like {str(default).lower()}, not '{text}'") from None


def method_of(given: Any) -> Method:
    """The method for a name, a method or a quantizer's class."""
    kind, options = _parsed(given) if isinstance(given, str) else (given, {})
    if isinstance(kind, type) and issubclass(kind, Method):
        return kind(**options)
    if isinstance(kind, Method):
        return kind
    if isinstance(kind, type) and issubclass(kind, Quantizer) and kind.needs_training:
        raise SpecError(f"{kind.name} is learned in training; see hwsim.compress.prepare")
    return RoundWeights(maker_of(given))


def maker_of(given: Any) -> Maker:
    """The function that makes a slot's quantizer, given by name or as a callable."""
    kind, options = _parsed(given) if isinstance(given, str) else (given, {})
    if not callable(kind) or isinstance(kind, Method) or (isinstance(kind, type) and not issubclass(kind, Quantizer)):
        raise SpecError(f"{given!r} is no quantizer; a post-training method belongs in methods=")
    return partial(kind, **options)


def methods_of(given: Any) -> list[Method]:
    return [method_of(one) for one in (given if isinstance(given, list | tuple) else [given])]
