"""A format against its author's own functions."""

import inspect
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.arith.modes import Rounding
from hwsim.errors import FormatError
from hwsim.formats.guards import on_each
from hwsim.verify.findings import Check, merged
from hwsim.verify.probes import Probes, Survey
from hwsim.verify.trial import Trial, same


def against_encoder(trial: Trial, survey: Survey, probes: Probes, reference: Callable[..., Any]) -> Check:
    x = np.concatenate([survey.ladder[0], probes.x, survey.beyond(False), survey.beyond(True)])
    x = x[np.abs(x) < 1e300]  # An ordinary reference overflows there.
    if not _takes_rounding(reference):
        return merged("your reference", [_in_one_mode(trial, x, Rounding.NEAREST_EVEN, reference)])
    checks = []
    for mode in trial.modes:
        try:
            checks.append(_in_one_mode(trial, x, mode, partial(reference, rounding=str(mode))))
        except (FormatError, NotImplementedError) as error:
            if not isinstance(error.__cause__ or error, NotImplementedError):
                raise
    if not checks:
        raise FormatError("the reference raised NotImplementedError in every rounding mode")
    return merged("your reference", checks)


def _in_one_mode(trial: Trial, x: Array, mode: Rounding, reference: Callable[[Any], Any]) -> Check:
    theirs, codes = _results(reference, x), trial.encoded(x, mode)
    # Most references that give values lose the sign of zero.
    is_wrong = ~same(trial.values(codes) + 0.0, theirs + 0.0) if theirs.dtype.kind == "f" else codes != theirs
    kind = "" if theirs.dtype.kind == "f" else "the code "
    return trial.worded(x, is_wrong, codes, mode, True, lambda i: f"your reference gives {kind}{theirs.item(i)!r}")


def against_decoder(trial: Trial, survey: Survey, reference: Callable[[Any], Any]) -> Check:
    codes = np.sort(survey.codes)
    theirs = _results(reference, codes).astype(np.float64)
    wrong = np.flatnonzero(~same(trial.values(codes) + 0.0, theirs + 0.0))
    found = (f"{trial.outcome(codes[i])}, but your reference gives {theirs.item(i)!r}" for i in wrong)
    return Check("your decoder", len(codes), len(wrong), next(found, None))


def _takes_rounding(function: Callable[..., Any]) -> bool:
    try:
        return "rounding" in inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


def _results(reference: Callable[[Any], Any], given: Array) -> Array:
    results: Any = on_each(reference, given, "the reference")
    if results.dtype == object:
        results = [float(x) if isinstance(x, Fraction) else x for x in results.tolist()]
    return as_numbers(results, "what the reference returns")
