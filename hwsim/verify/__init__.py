"""Checking things against exact mathematics. `hwsim.verify.strategies` needs hypothesis."""

from hwsim.verify.conformance import assert_conforms, check_format
from hwsim.verify.trial import Check, Conformance

__all__ = ["Check", "Conformance", "assert_conforms", "check_format"]
