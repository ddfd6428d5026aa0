"""Moved to hwsim.spec.base."""

from hwsim.spec.base import BoundName as BoundName
