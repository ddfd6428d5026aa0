"""Measured against simulated: where they first differ, by how much, and why."""

from hwsim.verify.comparison.difference import Difference, Tolerance
from hwsim.verify.comparison.dumps import Unread
from hwsim.verify.comparison.pair import Finding
from hwsim.verify.comparison.report import Comparison, compare

__all__ = ["Comparison", "Difference", "Finding", "Tolerance", "Unread", "compare"]
