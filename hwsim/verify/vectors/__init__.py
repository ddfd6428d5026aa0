"""Test vectors: a traced layer's, or directed ones made from a spec."""

from hwsim.verify.vectors.directed import directed
from hwsim.verify.vectors.signals import Signal
from hwsim.verify.vectors.workload import Workload

__all__ = ["Signal", "Workload", "directed"]
