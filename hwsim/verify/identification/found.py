"""What a search found, what the data leaves open, and the vectors that would settle it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Rounding
from hwsim.engine.accelerator import Accelerator
from hwsim.engine.output import has_readout
from hwsim.errors import DataError, HwsimError, SpecError
from hwsim.spec import Spec
from hwsim.spec.keys import Settings
from hwsim.verify.identification import space
from hwsim.verify.identification.evidence import Clues, Evidence
from hwsim.verify.identification.integer_space import OUTPUT_STAGE
from hwsim.verify.identification.search import Search, changes, moved
from hwsim.verify.vectors import Workload, directed
from hwsim.verify.vectors.bench import saturating
from hwsim.verify.vectors.signals import RESULTS

EFFORT = 6000
_LEAST_BITS = 32
"""Results with less information may fit one of the thousands of specs that a search tries by chance."""


@dataclass(frozen=True, eq=False)
class Identification:
    accelerator: Accelerator
    """It explains every output if `matched` is `total`, and is otherwise the nearest that was found."""
    matched: int
    total: int
    changes: Settings
    """From the start."""
    tried: int
    notes: tuple[str, ...] = ()
    _evidence: Sequence[Evidence] = field(default=(), repr=False)

    @property
    def fits(self) -> bool:
        return self.matched == self.total

    @cached_property
    def ambiguous(self) -> dict[str, tuple[Any, ...]]:
        """Each key that can move on its own without losing a match, with all of its values that were seen to fit."""
        if not self.fits:
            return {}
        spec, search, found = self.accelerator.spec, Search(self.accelerator.spec, self._evidence, 0), {}
        own = spec.flat()
        for key, values in space.single_settings(spec, search.clues).items():
            rivals = ((value, moved(spec, {key: value})) for value in values if value != own[key])
            fitting = [x for x, rival in rivals if rival and _is_another(spec, rival, key) and search.explains(rival)]
            if fitting:
                found[key] = tuple(
                    sorted([own[key], *fitting], key=lambda x: (x is None, x if isinstance(x, int) else 0))
                )
        return found

    @property
    def vectors(self) -> list[Workload]:
        """Directed vectors whose results tell the values of `ambiguous` apart."""
        return self._separation[0]

    @property
    def inseparable(self) -> dict[str, tuple[Any, ...]]:
        """The part of `ambiguous` that those leave open too. Mostly, no operands can tell these values apart."""
        return self._separation[1]

    @cached_property
    def _separation(self) -> tuple[list[Workload], dict[str, tuple[Any, ...]]]:
        spec, own = self.accelerator.spec, self.accelerator.spec.flat()
        rivals = {
            (key, x): spec.updated({key: x}) for key, values in self.ambiguous.items() for x in values if x != own[key]
        }
        # Values of one key that have given the same results so far.
        classes = [(key, list(values)) for key, values in self.ambiguous.items()]
        names, chosen = RESULTS[:1] if not Clues.of(self._evidence).has_outputs else RESULTS, list[Workload]()
        for case in self._candidates(rivals):
            finer = []
            for key, values in classes:
                by_results: dict[object, list[Any]] = {}
                for value in values:
                    by_results.setdefault(_results(case, rivals.get((key, value), spec), names), []).append(value)
                finer += [(key, alike) for alike in by_results.values()]
            if len(finer) > len(classes):
                split = dict.fromkeys(key for key, values in classes if (key, values) not in finer)
                purpose = f"tells apart values of {', '.join(split)}"
                chosen.append(replace(case.on(spec), name=f"{case.name}_{len(chosen)}", purpose=purpose).solved())
            if not (classes := [(key, values) for key, values in finer if len(values) > 1]):
                break
        return chosen, {key: tuple(values) for key, values in classes if own[key] in values}

    def _candidates(self, rivals: dict[tuple[str, Any], Spec]) -> Iterator[Workload]:
        """A spec's own vectors stop at its limits, so those of the longest and widest rivals are needed too."""
        yield from directed(self.accelerator.spec)
        for key, values in self.ambiguous.items():
            if (
                key.endswith(("bits", "size", "terms"))
                and (last := (key, [x for x in values if x is not None][-1])) in rivals
            ):
                yield from directed(rivals[last])

    def to_dict(self) -> dict[str, Any]:
        counts = {"fits": self.fits, "matched": self.matched, "total": self.total, "tried": self.tried}
        rest = {"changes": self.changes, "ambiguous": self.ambiguous, "notes": self.notes}
        return counts | rest | {"spec": self.accelerator.spec.to_dict()}


def _is_another(spec: Spec, rival: Spec, key: str) -> bool:
    """Not the same register under another spelling, as where a rounding of null stands for a mode."""
    return rival.registers != spec.registers or not (
        key == "fused.result_bits" or key.endswith(("accumulator.rounding", "partial.rounding"))
    )


def _results(case: Workload, spec: Spec, names: Sequence[str]) -> object:
    try:
        tensors = case.on(spec).solved().tensors
    except HwsimError:
        return None
    return tuple(tuple(np.ravel(tensors[name].stored).tolist()) for name in names if name in tensors)


def explain(
    start: Spec, evidence: Sequence[Evidence], effort: int | None = None, notes: Sequence[str] = ()
) -> Identification:
    """The spec that explains the evidence with the fewest changes from `start` that the search comes upon."""
    require_digital(start)
    evidence = [one for one in evidence if one.count]
    if not evidence:
        raise DataError("no measured output is known, so there is nothing to explain")
    results = {name: x for name in RESULTS if (x := _known_results(evidence, name)).size}
    for name, x in results.items():
        if (x == x[0]).all():
            what = f"every measured number of the {name} is the same" if x.size > 1 else "one output is known"
            raise DataError(f"{what}, and constant data identifies no datapath; check the reset, and vary the operands")
    spec = start = saturating(start.model_copy(update={"layers": ()}))  # A chip that gave an output did not raise.
    spec, tried = spec.updated(_undrawn(spec, evidence)), 0
    for stage in ("array", "output"):
        parts = [
            part for one in evidence if (part := one.of_the_array() if stage == "array" else one.of_the_output_stage())
        ]
        if parts and (stage == "array" or has_readout(spec)):
            search = Search(start if stage == "array" else spec, parts, EFFORT if effort is None else effort)
            spec = search.run(spec, space.parts_of(spec, search.clues) if stage == "array" else OUTPUT_STAGE)
            tried += search.tried
    total = sum(one.count for one in evidence)
    matched = total - sum(map(len, Search(start, evidence, 0).missed(spec)))
    found = changes(start, spec)
    if matched == total and all(one.ignores_inputs(spec) for one in evidence):
        # Vectors for the bias and the requantizer leave the multipliers idle on purpose.
        is_on_purpose = (found or "outputs" in results) and all(one.ignores_inputs(start) for one in evidence)
        if not is_on_purpose:
            raise DataError("these outputs are what inputs of zero give, so they show nothing of the datapath")
    if matched == total and found and sum(map(_information_bits, results.values())) < _LEAST_BITS:
        raise DataError(
            "too few outputs differ from each other to tell a datapath from one that fits by chance; "
            "measure more, such as those of hwsim export --directed"
        )
    if found:
        evidence_text = f"Matches {matched:,} of {total:,} measured outputs"
        spec = spec.updated({"name": "identified", "description": "", "evidence": evidence_text})
    return Identification(Accelerator(spec), matched, total, found, tried, tuple(notes), evidence)


def require_digital(spec: Spec) -> None:
    if not space.is_searchable(spec):
        raise SpecError("identify matches bits, which an analog array does not repeat; use hwsim fit")


def _known_results(evidence: Sequence[Evidence], name: str) -> Array:
    parts = [one.workload.tensors[name].stored.flat[one.positions] for one in evidence if name in one.workload.tensors]
    return np.concatenate(parts) if parts else np.empty(0)


def _information_bits(results: Array) -> int:
    """A rough count: each result but those of the commonest value has the bits that their range needs."""
    values, counts = np.unique(results, return_counts=True)
    return int(results.size - counts.max()) * (int(values[-1]) - int(values[0])).bit_length()


def _undrawn(spec: Spec, evidence: Sequence[Evidence]) -> Settings:
    """Draws that are not given cannot be matched."""
    given = {name for one in evidence for name in one.workload.tensors}
    keys = [key for key, value in spec.flat().items() if value == Rounding.STOCHASTIC]
    return {key: "nearest_even" for key in keys if ("draws" if key.startswith("requantize") else "keys") not in given}
