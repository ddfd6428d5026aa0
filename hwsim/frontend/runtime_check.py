"""Running a quantized model's own runtime beside the simulation, to find the first layer that differs, and why."""

import json
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from hwsim.arith.arrays import Array
from hwsim.engine.accelerator import Accelerator
from hwsim.errors import DataError, HwsimError, ModelError, ignoring_warnings
from hwsim.frontend.capture import Capture
from hwsim.frontend.imported import is_quantized
from hwsim.frontend.importers import as_module
from hwsim.frontend.importers.runtime import Runtime, RuntimeResult
from hwsim.frontend.importers.sources import NoSourceError
from hwsim.frontend.importers.torch_runtime import torch_runtime
from hwsim.frontend.isolation import isolated
from hwsim.frontend.network import weights_of
from hwsim.frontend.operators import arguments
from hwsim.frontend.pipeline import lowered, simulation
from hwsim.frontend.runtime_codes import Comparison, compare_batch, float_tolerance
from hwsim.frontend.simulation import Simulation
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.cache import has_cache, own_inputs, with_empty_cache
from hwsim.graph.executor import Event
from hwsim.graph.program import Node, Place, spec_of
from hwsim.spec import Spec, load_spec

_TRIAL_BATCHES = 8
"""Other settings are tried on this many of the samples that differ."""
_MOST_TIES = 0.01
"""The share of codes that the last bits of float steps can plausibly move."""
_OPERAND_KEYS = ("inputs.", "weights.", "outputs.")
_IDLE_KEYS = ("name", "description", "evidence", "seed", "array.", "memory.", "cache.")
_NOT_CHECKED = "the runtime check did not happen"


@dataclass(frozen=True)
class RuntimeCheck:
    runtime: str
    samples: int
    comparisons: tuple[Comparison, ...]
    """In the order of the program."""
    unpaired: tuple[str, ...]
    """The layers whose results the runtime does not hand out. Later tensors cover them."""
    tolerance: float
    """Floats agree if they differ by at most this share of their tensor's largest magnitude."""
    reason: str | None = None
    preset: str | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    """The preset, or else these changes to the present spec, removed the first difference when they were tried."""
    suspects: tuple[str, ...] = ()
    """The unpaired layers between the last equal codes and the first difference."""

    @property
    def first(self) -> Comparison | None:
        """The first tensor that differs. Those after it have other inputs than the runtime's."""
        return _first(self.comparisons)

    @property
    def matches(self) -> bool:
        return self.first is None

    def to_dict(self) -> dict[str, Any]:
        return {"matches": self.matches, "first": self.first and asdict(self.first), **asdict(self)}

    def lines(self) -> list[str]:
        samples = f"{self.samples:,} sample{'s' * (self.samples != 1)}"
        if (first := self.first) is None:
            codes, floats = (
                sum(x.compared for x in self.comparisons if (x.tensor == "floats") == side) for side in (False, True)
            )
            parts = [f"{codes:,} codes are equal"] * bool(codes)
            parts += [f"{floats:,} floats agree within {self.tolerance:.2g} of the largest"] * bool(floats)
            lines = [f"The simulation matches {self.runtime} on {samples}: {' and '.join(parts)}."]
            if self.unpaired:
                lines.append(f"The results of {_listed(self.unpaired)} were compared only through later tensors.")
            return lines
        amount = f"{first.largest:.2g} of the largest" if first.tensor == "floats" else f"{first.largest:,.0f}"
        later = sum(bool(x.different) for x in self.comparisons) - 1
        lines = [
            f"The simulation differs from {self.runtime} on {samples}, first at {first.name}: "
            f"{first.different:,} of its {first.compared:,} {first.tensor}, by up to {amount}."
            + f" {later:,} later tensor{'s differ' if later > 1 else ' differs'} too."
            * bool(later),
            f"Likely reason: {self.reason}." if self.reason else "The reason is not known.",
        ]
        if self.suspects:
            lines.insert(1, f"It may start at {_listed(self.suspects)}, which could not be compared.")
        if self.preset:
            lines.append(f"It matches there with --hw {self.preset}")
        if self.keys:
            pairs = (f"{key}={x if isinstance(x, str) else json.dumps(x)}" for key, x in self.keys.items())
            flags = (f"--set {shlex.quote(pair)}" for pair in pairs)
            lines.append(f"{'or' if self.preset else 'It matches there'} with {' '.join(flags)}")
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines())


def _listed(layers: Sequence[str]) -> str:
    return layers[0] + f" and {len(layers) - 1:,} more layer{'s' * (len(layers) > 2)}" * (len(layers) > 1)


def _first(comparisons: Iterable[Comparison]) -> Comparison | None:
    return next((x for x in comparisons if x.different), None)


def check_runtime(sim: Simulation, model: Any, /, *args: Any, **kwargs: Any) -> RuntimeCheck:
    """Run both the simulation and the runtime of `model`, which it was compiled from, on the inputs of one call.

    A check that cannot happen raises a ModelError, as for a float model or a runtime that is not installed.
    """
    return check_batches(sim, model, [sim.program_inputs(args, kwargs)])


class _Batch(NamedTuple):
    number: int
    samples: int
    inputs: list[Array]
    result: RuntimeResult


@isolated()
def check_batches(
    sim: Simulation, model: Any, calls: Iterable[list[Array]], advance: Callable[[int], object] = bool
) -> RuntimeCheck:
    """Each call has the program's inputs. Samples run one at a time, since all of their tensors are held at once."""
    if (capture := sim.capture) is None:
        raise ModelError(f"{_NOT_CHECKED}, since a saved program holds no source; give the model that it came from")
    if not is_quantized(capture.network):
        raise ModelError(f"{_NOT_CHECKED}, since the model is in float and has no codes of its own to compare")
    specs, samples = sim.program.inputs, 0
    totals: dict[tuple[str, str], Comparison] = {}
    differing: dict[int, list[_Batch]] = {}
    try:
        module, _ = as_module(model)
        is_imported = type(module).__module__.startswith("hwsim.") and hasattr(type(module), "runtime")
        runtime = module.runtime() if is_imported else torch_runtime(module, sim.program)  # type: ignore[operator]
        for count, inputs in (batch for call in calls for batch in split(specs, checked_inputs(specs, call), 1)):
            own = inputs[: own_inputs(sim.program)]
            batch = _Batch(samples, count, own, runtime.run(own))
            found = _compared(sim, runtime, batch)
            for one in found:
                key = one.name, one.tensor
                totals[key] = totals[key] + one if key in totals else one
            if first := _first(found):
                kept = differing.setdefault(first.position, [])
                differing = {min(differing): differing[min(differing)]}
                kept += [batch] * (len(kept) < _TRIAL_BATCHES)
            samples += count
            advance(count)
    except NoSourceError as error:
        raise ModelError(f"{_NOT_CHECKED}, since {error}") from error
    if not totals:
        raise DataError(f"{_NOT_CHECKED}, since there is nothing to compare")
    comparisons = tuple(sorted(totals.values(), key=lambda x: x.position))
    paired = {x.name for x in comparisons}
    unpaired = tuple(x.name for x in sim.program.layers if x.name not in paired)
    check = RuntimeCheck(runtime.name, samples, comparisons, unpaired, float_tolerance(runtime.epsilon))
    if (first := check.first) is None:
        return check
    equal = (x.position for x in comparisons if x.position < first.position and x.tensor != "floats")
    start = max(equal, default=-1) + 1
    with ignoring_warnings():
        return _Diagnosis(sim, capture.copy(), runtime, first, start, differing[first.position]).added_to(check)


def _events(sim: Simulation, batch: _Batch) -> tuple[list[Event], list[Any]]:
    events: list[Event] = []
    inputs = with_empty_cache(sim.program, batch.inputs)  # The cache's form depends on the spec.
    outputs = sim.executor.run_batch(inputs, batch.number, batch.samples, events.append)
    return events, outputs[:1] if has_cache(sim.program) else outputs


def _compared(sim: Simulation, runtime: Runtime, batch: _Batch) -> list[Comparison]:
    assert sim.twin is not None
    events, outputs = _events(sim, batch)
    theirs = batch.result.outputs[:1] if has_cache(sim.program) else batch.result.outputs
    if [getattr(x, "size", None) for x in outputs] != [getattr(x, "size", None) for x in theirs]:
        raise ModelError(
            f"{_NOT_CHECKED}, since the model's outputs have other shapes; is it the one that was compiled?"
        )
    # An offset after a layer is folded into its bias, and is then no part of what the runtime's layer gives.
    folded = {name for name, node in sim.twin.origins.items() if "_folded" in str(arguments(node).get("bias"))}
    found = compare_batch(events, outputs, batch.result._replace(outputs=theirs), runtime.epsilon)
    return sorted((x for x in found if x.tensor != "floats" or x.name not in folded), key=lambda x: x.position)


@dataclass
class _Diagnosis:
    """Finds why the first tensor differs. Each remedy that it names has been compiled and run."""

    sim: Simulation
    capture: Capture
    runtime: Runtime
    first: Comparison
    start: int
    """The position after the last codes that were equal."""
    batches: list[_Batch]

    @property
    def spec(self) -> Spec:
        return self.sim.program.spec

    @property
    def earlier(self) -> Sequence[Node]:
        """The nodes up to the one that differs."""
        return self.sim.program.nodes[: self.first.position + 1]

    def added_to(self, check: RuntimeCheck) -> RuntimeCheck:
        check = replace(check, suspects=tuple(x.name for x in self.earlier[self.start :] if x.name in check.unpaired))
        in_float, rules = self._left_in_float()
        if in_float:
            cause = f"this accelerator quantizes an operand of {in_float}, which stays in float in {self.runtime.name}"
            return replace(check, reason=cause, keys=self._fewest(rules))
        preset, keys = None, dict[str, Any]()
        for name in (self.runtime.preset, *self.runtime.other_presets):
            target = load_spec(name)
            keys = next(filter(None, map(self._fewest, self._changes_toward(target))), {})
            if (preset := name if self._matches_on(target, {}) else None) or keys:
                break
        reason = self._overflows() or self._other_arithmetic(preset, keys) or self._float_steps()
        return replace(check, reason=reason or self.runtime.caveat or None, preset=preset, keys=keys)

    def _matches_on(self, base: Spec, changes: Mapping[str, Any]) -> bool:
        """Whether all is equal on that spec, up to and with the tensor that differed."""
        try:
            trial = simulation(self.capture, Accelerator(base.updated(changes)))
            for batch in self.batches:
                found = _compared(trial, self.runtime, batch)
                names = [(x.name, x.tensor) for x in found]
                own = self.first.name, self.first.tensor
                if _first(found[: names.index(own) + 1] if own in names else found):
                    return False
        except HwsimError:
            return False
        return True

    def _fewest(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Those of the changes that are needed to match. Empty if they do not match."""
        if not changes or not self._matches_on(self.spec, changes):
            return {}
        before = None
        while changes != before:  # A key may be needed only to make another one valid.
            before = changes
            for key in before:
                fewer = {name: value for name, value in changes.items() if name != key}
                changes = fewer if fewer and self._matches_on(self.spec, fewer) else changes
        return changes

    def _changes_toward(self, target: Spec) -> Iterator[dict[str, Any]]:
        """The target's settings for the last computing node: first with the present operand formats, then with its.

        A layer rule that the user has set for the node would override the spec's own keys, so they go in the rule.
        """
        node = next((x for x in reversed(self.earlier) if x.place is not Place.LAYOUT), self.earlier[-1])
        own, wanted = spec_of(self.sim.program, node).flat(), target.for_layer(node.name, node.kind).flat()
        rules = (rule for rule in self.spec.layers if rule.matches(node.name, node.kind))
        places = {key: f"layers.{rule.pattern}.{key}" for rule in rules for key, _ in rule.settings}
        keys = [key for key, x in wanted.items() if x != own[key] and not key.startswith(_IDLE_KEYS)]
        yield {places.get(key, key): wanted[key] for key in keys if not key.startswith(_OPERAND_KEYS)}
        yield {places.get(key, key): wanted[key] for key in keys}

    def _left_in_float(self) -> tuple[str | None, dict[str, Any]]:
        """The last suspect layer that quantizes what the model does not, and the rules that keep all such in float."""
        program, builder = lowered(self.capture, self.spec)
        network, changes = builder.network, dict[str, dict[str, Any]]()
        for node in program.layers:
            layer, spec = builder.origins[node.name], spec_of(program, node)
            weights = weights_of(network, layer)
            is_float = {
                "inputs": any(user is layer for user, _ in builder.read),
                "weights": weights is not None and weights not in network.codes,
            }
            ports = [port for port, found in is_float.items() if found and getattr(spec, port).format != "fp32"]
            if ports:
                changes[node.name] = {f"{part}.format": "fp32" for part in (*ports, "accumulator")}
            if "inputs" in ports and spec.inputs.dynamic:
                changes[node.name] |= {"inputs.dynamic": False, "inputs.granularity": "tensor"}
        rules: dict[str, Any] = {}
        for node in self.earlier:
            if own := changes.get(node.name):
                is_whole_kind = all(changes.get(x.name) == own for x in program.layers if x.kind == node.kind)
                pattern = f"kind:{node.kind}" if is_whole_kind else node.name
                rules |= {f"layers.{pattern}.{key}": value for key, value in own.items()}
        return next((x.name for x in reversed(self.earlier[self.start :]) if x.name in changes), None), rules

    def _overflows(self) -> str | None:
        for event in reversed(_events(self.sim, self.batches[0])[0][self.start : self.first.position + 1]):
            if stages := [stage for stage, count in event.step.overflows.by_stage.items() if count]:
                return f"the {stages[0]} of {event.node.name} overflows"
        return None

    def _other_arithmetic(self, preset: str | None, keys: Mapping[str, Any]) -> str | None:
        if keys:
            sections = dict.fromkeys(key.split(".")[-2:][0] for key in keys)
            return f"the accelerator's {' and '.join(sections)} settings are not those of {self.runtime.name}"
        return preset and f"the accelerator's arithmetic is not that of {self.runtime.name}"

    def _float_steps(self) -> str | None:
        """hwsim's float functions give the same bits on any CPU, and so not always a runtime's."""
        name, first, since = self.runtime.name, self.first, self.earlier[self.start :]
        steps = [x for x in since if x.place is Place.FLOAT and x.label != "quantize"]
        if first.tensor == "floats" or self.runtime.epsilon:
            return None
        if not steps:
            is_chain = first.largest == 1 and sum(x.place is Place.INTEGER for x in since) > 1
            return f"{name} takes the steps up to it in float, which decides the values at a tie" if is_chain else None
        if first.largest > 1 or first.different > _MOST_TIES * first.compared + 1:
            return f"{steps[-1].name} runs in float here, and {name} computes it in another way"
        return f"the float steps up to {steps[-1].name} differ in their last bits, which decide the values near a tie"
