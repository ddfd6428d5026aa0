"""Measured against simulated: where they first differ, by how much, and why."""

from hwsim.verify.comparison.difference import Difference, Tolerance
from hwsim.verify.comparison.dumps import Unread
from hwsim.verify.comparison.pair import Finding
from hwsim.verify.comparison.report import Comparison, compare, compare_bench
from hwsim.verify.identification import BenchFiles

__all__ = ["BenchFiles", "Comparison", "Difference", "Finding", "Tolerance", "Unread", "compare", "compare_bench"]
