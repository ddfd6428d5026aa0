"""Moved to hwsim.spec.refusals."""

from hwsim.spec import Spec


def draws_on_each_read(spec: Spec) -> bool:
    return spec.draws_on_each_read
