"""Test vectors: a traced layer's, or directed ones made from a spec."""

from hwsim.verify.vectors.directed import directed, directed_operations
from hwsim.verify.vectors.operations import Operation
from hwsim.verify.vectors.signals import Signal
from hwsim.verify.vectors.workload import Workload

__all__ = ["Operation", "Signal", "Workload", "directed", "directed_operations"]
