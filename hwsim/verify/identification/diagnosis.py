"""All that `identify` tries: the search over keys, and then multipliers and PEs that no key describes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from hwsim.errors import HwsimError
from hwsim.spec import Spec
from hwsim.verify.identification.evidence import Evidence
from hwsim.verify.identification.multipliers import approximate_multiplier, linear_error
from hwsim.verify.identification.other_formats import flags_for_other_formats
from hwsim.verify.identification.search import Identification, changes, explain
from hwsim.verify.identification.space import presets_like

_BRIEF_EFFORT = 400
"""The specs to try first, and all that are tried where another explanation is at hand."""


def diagnose(start: Spec, evidence: Sequence[Evidence], notes: Sequence[str] = ()) -> Identification:
    """The spec that explains the evidence, or else the nearest one, with what is known of the rest."""
    multiplier, linear = approximate_multiplier(start, evidence), linear_error(start, evidence)
    flags = next(map(flags_for_other_formats, evidence), None)
    to_the_bit, (evidence, remarks) = evidence, _without_payloads(evidence)
    has_a_lead = bool(flags or linear or (multiplier and multiplier.rule))
    with_pes = [] if has_a_lead else [(name, preset) for name, preset in presets_like(start) if preset.pe.name]
    found = explain(start, evidence, _BRIEF_EFFORT if has_a_lead or with_pes else None, [*notes, *remarks])
    if with_pes and not found.fits:
        for name, preset in with_pes:
            if (match := explain(preset, to_the_bit, 0, notes, as_given=True)).fits:
                return replace(match, changes=changes(start, preset), tried=found.tried, preset=name)
        found = explain(start, evidence, None, [*notes, *remarks])
    if found.fits:
        return found
    if flags or multiplier is None:
        return replace(found, flags=flags, linear_error=None if flags else linear)
    if (table := multiplier.whole_table) is not None:
        with suppress(HwsimError):
            with_table = explain(start, evidence, _BRIEF_EFFORT, notes, {"product.multiplier": table})
            found = max(found, with_table, key=lambda one: one.matched)
    return replace(found, multiplier=multiplier)


def _without_payloads(evidence: Sequence[Evidence]) -> tuple[Sequence[Evidence], list[str]]:
    """A built-in datapath has one NaN. If the chip has several, any NaN counts as a match, and a note says so."""
    sums = [x for one in evidence if (x := one.workload.tensors.get("accumulators")) and x.word.format]
    nans = np.concatenate([np.empty(0), *(x.stored[np.isnan(x.values)] for x in sums)])
    if len(np.unique(nans)) < 2:
        return evidence, []
    note = f"{len(nans):,} results are NaNs of several codes, which no key describes; any NaN was taken to match them"
    return [replace(one, ignores_nan_codes=True) for one in evidence], [note]
