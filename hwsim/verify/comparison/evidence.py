"""An export's dumps as evidence for the search for a datapath."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from hwsim.errors import DataError, OperandError
from hwsim.spec import Spec
from hwsim.spec.keys import as_typed, datapath_keys
from hwsim.verify.comparison.dumps import dumps_of
from hwsim.verify.comparison.pair import Finding, TensorPair
from hwsim.verify.exports import Export
from hwsim.verify.identification import Evidence, explain
from hwsim.verify.identification.evidence import spaced
from hwsim.verify.identification.multipliers import approximate_multiplier, linear_error
from hwsim.verify.identification.search import require_digital
from hwsim.verify.identification.space import is_searchable
from hwsim.verify.measurements import Reading
from hwsim.verify.vectors import Signal, Workload

_EFFORT, _MOST_OUTPUTS, _MOST_PRODUCTS = 500, 4096, 2_000_000
_LIKELY = 0.9


def _arithmetic_of(spec: Spec) -> dict[str, object]:
    """The spec's settings, but for those that only say how scales are chosen."""
    settings, kept = spec.flat(), ("format", "flush_subnormals")
    return {
        key: settings[key]
        for key in datapath_keys()
        if not key.startswith(("inputs", "weights", "outputs")) or key.endswith(kept)
    }


def _evidence_of(pairs: Sequence[TensorPair], workload: Workload) -> Evidence:
    masks = [pair.known for pair in pairs if pair.known is not None]
    measured = {pair.tensor: Signal(pair.matrices[1], pair.word) for pair in pairs}
    return Evidence(workload.on(workload.spec).with_tensors(**measured), np.all(masks, axis=0) if masks else None)


def read_dumps(
    export: Export, dumps: Path, layers: Iterable[str] | None, tensor: str | None, reading: Reading
) -> tuple[Spec, list[Evidence], list[str]]:
    """The spec of the first layer that differs, the evidence of all layers with its arithmetic, and notes."""
    inventory = dumps_of(export, export.matching(layers), dumps, tensor)
    inventory.refuse_unread()
    found = inventory.dumps
    pairs_of = {case: [dump.read(reading) for dump in own] for case, own in groupby(found, lambda dump: dump.case)}
    for pair in chain.from_iterable(pairs_of.values()):
        if pair.known is not None and not pair.known.any():
            raise DataError(f"every number of {pair.source.path} is x or z, which no datapath gives")
    differing = [case for case, pairs in pairs_of.items() if any(pair.wrong.any() for pair in pairs)]
    first, evidence, others = (differing or [found[0].case])[0], [], []
    for case, pairs in pairs_of.items():
        if _arithmetic_of(case.spec) == _arithmetic_of(first.spec):
            require_digital(case.spec)
            evidence.append(_evidence_of(pairs, case.workload(with_results=False)))
        elif case in differing:
            raise OperandError(f"{first.name} and {case.name} both differ, and have two specs; choose with --layer")
        else:
            others.append(case.name)
    unknown = sum(int((~one.known).sum()) for one in evidence if one.known is not None)
    notes = inventory.omissions
    notes += [f"left out, since they match on another spec than {first.name}'s: {', '.join(others)}"] * bool(others)
    return first.spec, evidence, notes + [f"{unknown:,} unknown results were left out"] * bool(unknown)


def other_datapath(layers: Sequence[Sequence[TensorPair]]) -> Finding | None:
    """Search briefly, on a sample of each layer. The first layer's arithmetic is the one on trial."""
    start, evidence = None, []
    for pairs in layers:
        workload = pairs[0].workload()
        assert workload is not None
        if not is_searchable(start := start or workload.spec):
            return None
        if _arithmetic_of(workload.spec) == _arithmetic_of(start):
            whole = pairs[0].bench or _evidence_of(pairs, workload)
            wrong = np.any([pair.wrong for pair in pairs], axis=0)
            known = True if whole.known is None else whole.known
            most = max(min(_MOST_OUTPUTS, _MOST_PRODUCTS // whole.workload.sizes.k) // 2, 16)
            flat = np.concatenate([spaced(np.flatnonzero(mask & known), most) for mask in (wrong, ~wrong)])
            evidence += [whole.at(flat)] * bool(len(flat))
    assert start is not None
    try:
        if (before := explain(start, evidence, 0)).fits:
            return None
        found = explain(start, evidence, _EFFORT)
    except DataError:  # These outputs cannot tell datapaths apart.
        return None
    if not found.fits and (linear := linear_error(start, evidence)):
        return Finding("linear_error", linear, 1.0)
    if not found.fits and (multiplier := approximate_multiplier(start, evidence)):
        return Finding(
            "multiplier", f"{multiplier.cause}, which matches all {found.total:,} outputs that were tried", 1.0
        )
    share = 1 - (found.total - found.matched) / (before.total - before.matched)
    if share < _LIKELY:
        return None
    settings = " ".join(f"--set {key}={as_typed(value)}" for key, value in found.changes.items())
    counts = f"all {found.total:,}" if found.fits else f"{found.matched:,} of the {found.total:,}"
    text = f"the chip behaves as with {settings}, which matches {counts} outputs that were tried"
    return Finding("datapath", text, share, {"settings": found.changes})
