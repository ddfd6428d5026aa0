"""Refusing the user's keys and layer rules where no step of a program obeys them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from hwsim.engine import output
from hwsim.errors import SpecError
from hwsim.formats import IntegerFormat
from hwsim.graph.cache import has_cache
from hwsim.graph.program import Node, Place, Program
from hwsim.spec import Spec
from hwsim.spec.choices import choices_in, idle_in_spec, unmet_need
from hwsim.spec.conditions import CONDITIONS, Reader
from hwsim.spec.keys import as_typed
from hwsim.spec.nonlinear import Approximation
from hwsim.spec.rules import LayerRule, UserChoice

_NONLINEAR = ("activate", "look_up", "integer_softmax", "integer_norm")


def check_keys_act(program: Program) -> None:
    idle = _idle_in(program)
    for choice in program.spec.choices:
        if reason := idle(choice):
            raise SpecError(reason)


def check_sweep(
    base: Spec, points: Iterable[tuple[Mapping[str, Any], Spec]], compiled: Callable[[Spec], Program]
) -> None:
    """Refuse a key that acts at no point. A point is its changes to `base`, and the spec that they give."""
    passed: set[UserChoice] = set()
    reasons: dict[UserChoice, str] = {}
    for changes, spec in points:
        idle = None
        for choice in choices_in(base, spec, changes):
            at_any_value = choice._replace(value=None)
            if passed & {at_any_value, at_any_value._replace(must_act=True)}:
                continue
            if not (reason := idle_in_spec(spec, choice)):
                try:
                    idle = idle or _idle_in(compiled(spec))
                except Exception:  # The sweep records this point's failure.
                    break
                reason = idle(choice)
            if reason:
                reasons.setdefault(at_any_value, reason)
            else:
                passed.add(at_any_value)
    for choice, reason in reasons.items():
        if not passed & {choice, choice._replace(must_act=True)}:
            raise SpecError(reason)


def _idle_in(program: Program) -> Callable[[UserChoice], str | None]:
    """A function that says why a choice does nothing in this program, or None if it may act."""
    nodes = [node for node in program.nodes if node.place is not Place.LAYOUT or node.op == "concatenate"]

    @cache
    def spec_at(node: Node) -> Spec:
        return program.spec.for_layer(node.name, node.kind)

    def idle(choice: UserChoice) -> str | None:
        matched = [x for x in nodes if LayerRule(choice.pattern or "*", ()).matches(x.name, x.kind)]
        if not choice.key:
            return None if matched else f"layers: no layer matches '{choice.pattern}'; leave that rule out"
        reader, needs = CONDITIONS[choice.key]
        readers = [node for node in matched if reader in _readers(program, node, spec_at(node))]
        if not readers:
            where = "that pattern matches none" if choice.pattern else "this network has none"
            is_idle = choice.must_act and program.layers
            return f"{choice} does nothing: it is for {reader.value}, and {where}; leave it out" if is_idle else None
        free = [node for node in readers if not (choice.must_act and _overriding_rule(program.spec, choice, node))]
        obeying = [x for x in map(spec_at, free) if x.flat()[choice.key] == choice.value]
        if not obeying:
            return _overridden(program.spec, choice, readers[0])
        for need in needs if choice.must_act else ():
            if not (obeying := [spec for spec in obeying if need.holds(spec)]):
                return unmet_need(choice, need)
        return None

    return idle


def _overriding_rule(spec: Spec, choice: UserChoice, node: Node) -> str | None:
    """The pattern of the last rule that sets the key for this node, unless that is the choice's own."""
    rules = (rule for rule in reversed(spec.layers) if choice.key in dict(rule.settings))
    last = next((rule.pattern for rule in rules if rule.matches(node.name, node.kind)), None)
    return None if last == choice.pattern else last


def _overridden(spec: Spec, choice: UserChoice, node: Node) -> str:
    found = f"layer {node.name} has {as_typed(spec.for_layer(node.name, node.kind).flat()[choice.key])}"
    if pattern := _overriding_rule(spec, choice, node):
        return (
            f"{choice} does nothing: layer rules override it everywhere ({found} by the rule '{pattern}'); "
            f"set layers.{pattern}.{choice.key}, or drop the rules with layers=null"
        )
    return f"{choice} does nothing: other settings replace it in every layer ({found}); set it in a layer rule"


def _readers(program: Program, node: Node, spec: Spec) -> set[Reader]:
    """Where in doubt, a step counts as a reader: a false refusal is worse than a missed one."""
    is_layer, is_on_codes = node.place is Place.ARRAY, node.place is Place.INTEGER
    grid = node.args[2].grid if is_layer else None
    requantizes = output.requantizes(spec, grid)
    terms = len(node.args[0]) if node.op == "weighted_sum" else 0
    fmt = spec.outputs.number_format
    writes_outputs = (grid is not None and grid.format == fmt) or is_on_codes or node.op == "concatenate"
    reads = {
        Reader.ANY: True,
        Reader.LAYER: is_layer,
        Reader.WEIGHTS: node.kind in ("conv", "linear"),
        Reader.CONVOLUTION: node.kind == "conv",
        Reader.REQUANTIZER: requantizes,
        Reader.OUTPUTS: writes_outputs or spec.nonlinear.works_on_codes or not isinstance(fmt, IntegerFormat),
        Reader.ELEMENTWISE: is_on_codes and node.op not in (*_NONLINEAR, "max_pool", "clamp_codes"),
        Reader.SUM: terms == 2,
        Reader.RESCALE: terms == 1,
        Reader.AVERAGE: is_on_codes and node.op in ("adaptive_average_pool", "reduce_sum"),
        Reader.WINDOW_AVERAGE: is_on_codes and node.op == "average_pool",
        Reader.QUANTIZER: node.op == "quantize" or terms == 1 or (grid is not None and not requantizes),
        Reader.NONLINEAR: node.op in _NONLINEAR,
        Reader.TABLE: node.op == "look_up" or (node.op in _NONLINEAR and spec.nonlinear.method is Approximation.TABLE),
        Reader.CACHE: node.kind == "matmul" and has_cache(program),
    }
    return {reader for reader, does in reads.items() if does}
