"""Checking that a PE is the datapath that it is meant to be."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from hwsim.datapaths.operands import SIDES
from hwsim.engine.accelerator import Accelerator, accelerator
from hwsim.errors import OperandError, SlowPathWarning
from hwsim.formats.base import whole
from hwsim.io import StrPath
from hwsim.io.spelling import plain_key
from hwsim.progress import Progress, silently
from hwsim.spec import Spec
from hwsim.verify.equivalence.comparing import MiterRun
from hwsim.verify.equivalence.miter import Miter, require_comparable
from hwsim.verify.equivalence.report import PeCheck
from hwsim.verify.equivalence.stimuli import MOST_DEPTH, USUAL_DEPTH, Stimuli, depth_to_overflow
from hwsim.verify.identification.search import built_in_twin

__all__ = ["PeCheck", "check_pe"]

_Source = Accelerator | Spec | StrPath | Mapping[str, Any]
_USUAL_SUMS, _SUMS_ON_THE_REFERENCE = 1 << 24, 1 << 12
_MOST_SUMS, _TRIAL_DEPTH = 1 << 32, 9


def check_pe(
    chip: _Source,
    against: _Source | None = None,
    against_overrides: Mapping[str, Any] | None = None,
    *,
    depth: int | None = None,
    sums: int | None = None,
    exhaustive: bool = False,
    exact_nans: bool = False,
    seed: int = 0,
    progress: Progress = silently,
) -> PeCheck:
    """Compare the accumulators of two datapaths. Unless given, `against` is the chip's spec on the built-in PE.

    `depth` is the most products in a sum, and `sums` about the most sums in a group. With `exhaustive`, groups that
    list every case may have 2**32. With `exact_nans`, NaNs of different codes differ.
    """
    first = accelerator(chip)
    if against is None:
        changes_the_pe = any(plain_key(key).partition(".")[0] == "pe" for key in against_overrides or ())
        against = first if changes_the_pe else built_in_twin(first.spec)
    second = accelerator(against, against_overrides)
    require_comparable(first.spec, second.spec)
    miter = Miter(first, second, exact_nans)

    if depth is None:  # Without a load port, only a long sum reaches the accumulator's limits.
        depth = USUAL_DEPTH if miter.takes_start else min(max(depth_to_overflow(miter), USUAL_DEPTH), MOST_DEPTH)
    notes = list(_notes(miter, depth := whole(depth, "depth", 1, MOST_DEPTH)))
    if sums is None:
        sums = _USUAL_SUMS if _runs_on_kernels(miter) else _SUMS_ON_THE_REFERENCE
        notes += ["A side runs on the slow reference, so the groups are small."] * (sums < _USUAL_SUMS)
    sums = whole(sums, "sums", 1, _MOST_SUMS)
    stimuli = Stimuli(miter, sums, _MOST_SUMS if exhaustive else sums, depth, whole(seed, "seed", 0, 1 << 64))
    if exhaustive and not stimuli.can_list(1):
        raise OperandError(f"these operands have 2^{miter.a.bits + miter.b.bits} pairs, too many to try them all")
    return PeCheck(stimuli, MiterRun.of(miter, stimuli.groups(), progress), tuple(notes))


def _runs_on_kernels(miter: Miter) -> bool:
    """A kernel may leave some operands to the reference, which only a trial shows."""
    if any(chip.kernels == "reference" or not chip.datapath.kernels for chip in miter.chips):
        return False
    with warnings.catch_warnings(action="error", category=SlowPathWarning):
        try:
            miter.results(Stimuli(miter, 1, 1, _TRIAL_DEPTH, 0).random(_TRIAL_DEPTH, 256))
        except SlowPathWarning:
            return False
    return True


def _notes(miter: Miter, depth: int) -> Iterator[str]:
    """Yield what the check leaves out."""
    spec = miter.specs[1]
    if not miter.takes_start:
        is_short = depth < depth_to_overflow(miter)
        yield "A PE has no acc port, so every sum starts from zero" + (
            f", and {depth:,} products do not reach both limits of the accumulator." if is_short else "."
        )
    elif miter.starts.zero_bits:
        yield f"The low {miter.starts.zero_bits} bits of every start were zero."
    if miter.least_depth > 1:
        yield f"An operand has no zero, so sums were filled up to multiples of {miter.least_depth} products."
    formats = (getattr(spec, side).number_format for side in SIDES)
    if not miter.has_nan and any(fmt.nan_codes or fmt.infinity_codes[0] for fmt in formats):
        yield "The accumulator has no NaN, so no operand was an infinity or a NaN."
    if any(miter.blocks):
        yield "Block scales were positive and finite. Outside the directed and random groups they were 1."
    if any(one.layers for one in miter.specs):
        yield "Layer rules were not checked."
