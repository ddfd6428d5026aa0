"""Why tensors differ: patterns in each, and a datapath that would give them all."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hwsim.errors import DataError
from hwsim.spec.keys import as_typed
from hwsim.verify.comparison import places
from hwsim.verify.comparison.difference import Difference
from hwsim.verify.comparison.evidence import arithmetic_of, evidence_of
from hwsim.verify.comparison.faults import array_fault
from hwsim.verify.comparison.handling import mishandling
from hwsim.verify.comparison.pair import Finding, Pair, spaced
from hwsim.verify.identification import explain
from hwsim.verify.identification.space import is_searchable

_EFFORT, _MOST_OUTPUTS, _MOST_PRODUCTS = 500, 4096, 2_000_000
_SURE, _LIKELY, _WORTH_TELLING = 0.99, 0.9, 0.2
_LIKE_A_SPEC = ("clamped", "wrapped", "offset", "bit_shift", "zero_sign", "nan_code")


def patterns(pair: Pair) -> list[Finding]:
    """The most telling first. Observations are left out where something accounts for every mismatch."""
    found = [finding for look in (places.dead_lines, mishandling, places.stuck_bits) if (finding := look(pair))]
    # In few outputs, a fault inside the array can pass for one of these.
    is_sure = any(one.explains >= _SURE and one.kind not in ("stuck_bit", "dead_row", "constant") for one in found)
    if not is_sure and pair.case is not None and pair.tensor == "accumulators":
        found = [*filter(None, [array_fault(pair, pair.case.workload(with_results=False))]), *found]
    if not any(one.explains >= _SURE for one in found):
        found += [*places.confinement(pair), *places.sizes(pair)]
    return sorted(found, key=lambda one: -round(one.explains, 2))


def overall(differences: Iterable[Difference]) -> list[Finding]:
    """What several tensors have in common, weighed by their mismatches. Observations must hold for all."""
    diagnosed = [one for one in differences if one.is_diagnosed]
    total, alike = sum(max(one.mismatches, 1) for one in diagnosed), defaultdict(list)
    for one in diagnosed:
        for finding in one.findings:
            alike[finding.text].append((finding, max(one.mismatches, 1)))
    found = [
        replace(group[0][0], explains=sum(finding.explains * count for finding, count in group) / total)
        for group in alike.values()
        if group[0][0].explains or len(group) == len(diagnosed)
    ]
    # What one tensor of many happens to show is no clue to the rest.
    found = [one for one in found if not 0 < one.explains < _WORTH_TELLING]
    return sorted(found, key=lambda one: -one.explains)


def is_settled(findings: Sequence[Finding]) -> bool:
    """Whether the cause is known to be one that no setting of a spec gives."""
    return any(one.explains >= _SURE and one.kind not in _LIKE_A_SPEC for one in findings)


def other_datapath(layers: Sequence[Sequence[Pair]]) -> Finding | None:
    """A short search, on a sample of each layer. The first layer's arithmetic is the one on trial."""
    cases = [pairs[0].case for pairs in layers]
    assert cases[0] is not None
    start, evidence = cases[0].spec, []
    if not is_searchable(start):
        return None
    for case, pairs in zip(cases, layers, strict=True):
        if case is not None and arithmetic_of(case.spec) == arithmetic_of(start):
            whole = evidence_of(pairs, case.workload(with_results=False))
            wrong = np.any([pair.wrong for pair in pairs], axis=0)
            known = True if whole.known is None else whole.known
            most = max(min(_MOST_OUTPUTS, _MOST_PRODUCTS // whole.workload.sizes.k) // 2, 16)
            flat = np.concatenate([spaced(np.flatnonzero(mask & known), most) for mask in (wrong, ~wrong)])
            evidence += [whole.at(flat)] * bool(len(flat))
    try:
        if (before := explain(start, evidence, 0)).fits:
            return None
        found = explain(start, evidence, _EFFORT)
    except DataError:  # These outputs cannot tell datapaths apart.
        return None
    share = 1 - (found.total - found.matched) / (before.total - before.matched)
    if share < _LIKELY:
        return None
    settings = " ".join(f"--set {key}={as_typed(value)}" for key, value in found.changes.items())
    counts = f"all {found.total:,}" if found.fits else f"{found.matched:,} of the {found.total:,}"
    text = f"the chip behaves as with {settings}, which matches {counts} outputs that were tried"
    return Finding("datapath", text, share, {"settings": found.changes})
