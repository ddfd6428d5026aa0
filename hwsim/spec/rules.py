"""Settings for single layers, by name pattern."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from hwsim.errors import SpecError, UnknownNameError, suggest
from hwsim.io.spelling import plain_key
from hwsim.spec.keys import Settings, datapath_keys, flatten, overlaid, set_once
from hwsim.spec.pe_keys import MAP_KEYS, split_entry

MAX_RULES = 4096
_KINDS = tuple(
    f"kind:{kind}{types}"
    for types in ("", "/*", "/int8", "/uint8", "/int16", "/int16/int32", "/*/wide")
    for kind in ("conv", "linear", "matmul")
) + tuple(f"kind:linear/{codes}/batched" for codes in ("*", "int8", "uint8", "int16"))
_PE_MAPS = tuple(f".{key}" for key in MAP_KEYS)


class LayerRule(NamedTuple):
    """Settings for the layers that a glob matches, or all the layers of a kind (`kind:linear`)."""

    pattern: str
    settings: tuple[tuple[str, Any], ...]

    def matches(self, name: str, kind: str) -> bool:
        """A pattern that matches a module also matches everything inside it.

        In a quantized model, a kind goes on with the types of the layer's input and bias, as in `conv/int16/int32`.
        """
        if self.pattern.startswith("kind:"):
            return any(fnmatchcase(f"kind:{kind}", self.pattern + tail) for tail in ("", "/*"))
        return any(fnmatchcase(name, self.pattern + tail) for tail in ("", ".*", ":*"))


class UserChoice(NamedTuple):
    """A key that the user set, in the rule for `pattern` or else for the whole spec. With no key, it is the rule."""

    pattern: str | None
    key: str = ""
    value: Any = None
    must_act: bool = False
    """Whether the key must have an effect. If not, it is enough that no rule overrides it."""

    def __str__(self) -> str:
        return self.key if self.pattern is None else f"layers.{self.pattern}.{self.key}"


def matching(patterns: Iterable[str] | None, kinds: Mapping[str, str]) -> list[str]:
    """List the layers that any pattern matches, or all for None. `kinds` maps each layer's name to its kind."""
    wanted: set[str] = set()
    for pattern in ["*"] if patterns is None else patterns:
        matched = {
            name for name, kind in kinds.items() if pattern == name or LayerRule(pattern, ()).matches(name, kind)
        }
        if not matched:
            raise UnknownNameError(f"no layer matches '{pattern}'; {suggest(pattern, kinds)}")
        wanted |= matched
    return [name for name in kinds if name in wanted]


def apply_layer_changes(rules: Iterable[LayerRule], changes: Mapping[Any, Any]) -> tuple[Settings, dict[str, Settings]]:
    """Return the changes that are not about layers, and the rules with the other changes applied.

    A pattern that already has a rule keeps its place. `layers: null` drops all the rules so far.
    """
    own: Settings = {}
    old = {rule.pattern: dict(rule.settings) for rule in rules}
    new: dict[str, Settings] = {}
    for key, value in changes.items():
        section, dot, rest = str(key).strip().partition(".")
        if section.lower() != "layers":
            own[key] = value
        elif dot and isinstance(value, Mapping) and not rest.lower().endswith((*_PE_MAPS, ".faults")):
            _add(new, {rest: value})
        elif dot:
            pattern, setting = _split_layer_key(rest)
            _add(new, {pattern: {setting: value}})
        elif value is None:
            old = {}
        else:
            _add(new, value)
    if len(old | new) > MAX_RULES:
        raise SpecError(f"layers has {len(old | new):,} rules, past the limit of {MAX_RULES:,}; use * in patterns")
    return own, {pattern: overlaid(old.get(pattern, {}), new.get(pattern, {})) for pattern in old | new}


def _add(rules: dict[str, Settings], given: object) -> None:
    if not isinstance(given, Mapping) or not all(isinstance(settings, Mapping) for settings in given.values()):
        raise SpecError("layers maps each name pattern to its settings, as in fc: {weights.format: int4}")
    for name, settings in given.items():
        pattern = str(name)
        if pattern.lower().startswith("kind:") and (pattern := pattern.lower()) not in _KINDS:
            raise SpecError(f"layers: unknown '{name}'; {suggest(pattern, _KINDS)}")
        rule = rules.setdefault(pattern, {})
        try:
            for key, value in flatten(settings).items():
                if pattern.startswith("kind:matmul") and key.startswith("weights."):
                    raise SpecError(f"{key} does nothing: both operands of a matmul follow inputs")
                if key.startswith(("memory.", "array.batch", "array.clock_mhz")):
                    raise SpecError(f"{key} is one for all layers, so set it outside the rules")
                set_once(rule, key, value)
        except SpecError as error:
            raise SpecError(f"layers.{pattern}: {error}") from error


def _split_layer_key(key: str) -> tuple[str, str]:
    """'*.fc.weights.format' gives the pattern '*.fc' and the key 'weights.format'."""
    stem, entry = split_entry(key)
    for known in (*datapath_keys(), "pe"):
        if plain_key(stem).endswith("." + known):
            return stem[: -len(known) - 1], f"{known}.{entry}".rstrip(".")
    tail = ".".join(key.split(".")[-2:])
    raise SpecError(f"layers.{key} is not layers.PATTERN.KEY with a known KEY; {suggest(tail, datapath_keys())}")
