"""Moved to hwsim.spec.sections."""

from hwsim.spec.sections import Accumulator as Accumulator
