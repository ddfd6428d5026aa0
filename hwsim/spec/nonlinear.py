"""Moved to hwsim.spec.sections."""

from hwsim.spec.sections import Approximation as Approximation
from hwsim.spec.sections import Nonlinear as Nonlinear
