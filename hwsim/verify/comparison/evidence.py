"""An export's dumps as evidence for the search for a datapath."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from hwsim.errors import DataError, OperandError
from hwsim.spec import Spec
from hwsim.spec.keys import datapath_keys
from hwsim.verify.comparison.dumps import describe_omissions, dumps_of
from hwsim.verify.comparison.pair import Pair
from hwsim.verify.exports import Export
from hwsim.verify.identification import Evidence
from hwsim.verify.identification.found import require_digital
from hwsim.verify.measurements import Reading
from hwsim.verify.vectors import Signal, Workload


def arithmetic_of(spec: Spec) -> dict[str, object]:
    """Its settings, but for those that only say how scales are chosen."""
    settings, kept = spec.flat(), ("format", "flush_subnormals")
    return {
        key: settings[key]
        for key in datapath_keys()
        if not key.startswith(("inputs", "weights", "outputs")) or key.endswith(kept)
    }


def evidence_of(pairs: Sequence[Pair], workload: Workload) -> Evidence:
    masks = [pair.known for pair in pairs if pair.known is not None]
    measured = {pair.tensor: Signal(pair.matrices[1], pair.word) for pair in pairs}
    return Evidence(workload.on(workload.spec).with_tensors(**measured), np.all(masks, axis=0) if masks else None)


def read_dumps(
    export: Export, dumps: Path, layers: Iterable[str] | None, tensor: str | None, reading: Reading
) -> tuple[Spec, list[Evidence], list[str]]:
    """The spec of the first layer that differs, the evidence of all layers with its arithmetic, and notes."""
    inventory = dumps_of(export, export.matching(layers), dumps, tensor)
    inventory.refuse_unread()
    found = inventory.found
    pairs_of = {case: [dump.read(reading) for dump in own] for case, own in groupby(found, lambda dump: dump.case)}
    for pair in chain.from_iterable(pairs_of.values()):
        if pair.known is not None and not pair.known.any():
            raise DataError(f"every number of {pair.source.path} is x or z, which no datapath gives")
    differing = [case for case, pairs in pairs_of.items() if any(pair.wrong.any() for pair in pairs)]
    first, evidence, others = (differing or [found[0].case])[0], [], []
    for case, pairs in pairs_of.items():
        if arithmetic_of(case.spec) == arithmetic_of(first.spec):
            require_digital(case.spec)
            evidence.append(evidence_of(pairs, case.workload(with_results=False)))
        elif case in differing:
            raise OperandError(f"{first.name} and {case.name} both differ, and have two specs; choose with --layer")
        else:
            others.append(case.name)
    unknown = sum(int((~one.known).sum()) for one in evidence if one.known is not None)
    notes = list(describe_omissions(inventory.missing, inventory.missing_tensors, inventory.unread))
    notes += [f"left out, since they match on another spec than {first.name}'s: {', '.join(others)}"] * bool(others)
    return first.spec, evidence, notes + [f"{unknown:,} unknown results were left out"] * bool(unknown)
