"""What the user set, as against what a preset or a base brought along, and the refusal of what cannot act."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from hwsim.errors import SpecError
from hwsim.spec.conditions import CONDITIONS, Need, Reader
from hwsim.spec.keys import DOCUMENT_KEYS, Settings, flatten
from hwsim.spec.model import Spec
from hwsim.spec.rules import UserChoice, apply_layer_changes
from hwsim.spelling import plain_key

# A saved spec has at least so many keys. It lists them all, whether or not they act, and so none is a choice.
_FULL_LISTING = 50
_OFF = (None, 0, "digital", "ideal")


def chosen(base: Spec, changes: Mapping[Any, Any], preset: Spec | None = None) -> Spec:
    """`base` with the user's changes, which it remembers for the check against a network.

    A file passes the `preset` that it builds on or is a copy of. It describes a chip, which runs many networks, so
    one of them need not use all of its keys.
    """
    spec = base.updated(changes)
    choices = choices_in(preset or base, spec, changes)
    for choice in choices:
        if reason := idle_in_spec(spec, choice):
            raise SpecError(reason)
    if preset is not None:
        unused_by_all = (Reader.REQUANTIZER, Reader.OUTPUTS) if spec.inputs.dynamic else ()
        choices = [x for x in choices if x.pattern or (x.must_act and CONDITIONS[x.key].reader in unused_by_all)]
    vars(spec)["choices"] = tuple(choices)
    return spec


def choices_in(base: Spec, spec: Spec, changes: Mapping[Any, Any]) -> list[UserChoice]:
    """The choices that made `spec` from `base`. Of the base's own, only its rules' patterns are kept."""
    own, rules = apply_layer_changes((), changes)
    given = flatten({key: x for key, x in own.items() if plain_key(key) != "formats"}, DOCUMENT_KEYS)
    if len(given) >= _FULL_LISTING:
        return []
    choices = list(_choices(None, {key: spec.flat()[key] for key in given if key in CONDITIONS}, base, spec))
    inherited = {choice.pattern for choice in base.choices}
    for rule in spec.layers:
        is_new = rule.pattern in rules and rule not in base.layers
        if is_new or rule.pattern in inherited:
            choices.append(UserChoice(rule.pattern))
        if is_new:
            choices += _choices(rule.pattern, {k: x for k, x in rule.settings if k in rules[rule.pattern]}, spec, None)
    return choices


def _choices(pattern: str | None, settings: Settings, before: Spec, after: Spec | None) -> Iterator[UserChoice]:
    """A key need not act if it keeps its value, is cleared, or goes with a switch that is turned off."""
    old, off = before.flat(), {key for key, value in settings.items() if value in _OFF}
    for key, value in settings.items():
        needs = CONDITIONS[key].needs
        unmet = [need for need in needs if after is None or not need.holds(after)]
        is_cleared = value is None or (value == _defaults()[key] and all(need.holds(before) for need in needs))
        rests = bool(unmet) and (is_cleared or any(off.intersection(need.switches) for need in unmet))
        yield UserChoice(pattern, key, value, value != old[key] and not rests)


@cache
def _defaults() -> Settings:
    return Spec().flat()


def idle_in_spec(spec: Spec, choice: UserChoice) -> str | None:
    """Why a key cannot act whatever runs on this spec. A rule's keys are judged against the network."""
    if choice.pattern is None and choice.must_act:
        for need in CONDITIONS[choice.key].needs:
            if not any(map(need.holds, _layer_specs(spec))):
                return unmet_need(choice, need)
    return None


def unmet_need(choice: UserChoice, need: Need) -> str:
    return f"{choice} does nothing {need.reason}; change that, or leave {choice.key} out"


def _layer_specs(spec: Spec) -> Iterator[Spec]:
    """Specs that some layer may get: with no rule, as a product of two activations, and under each rule."""
    yield spec
    plain = stacked = spec.model_copy(update={"layers": ()})
    with suppress(SpecError):
        yield plain.updated({"array.compute": "digital"})
    for rule in spec.layers:
        with suppress(SpecError):
            yield plain.updated(dict(rule.settings))
        with suppress(SpecError):
            yield (stacked := stacked.updated(dict(rule.settings)))
