"""Each PE's operands, product and sum, cycle by cycle."""

from hwsim.verify.tracing.activity import Activity, trace_output, trace_tile
from hwsim.verify.tracing.conversions import trace_conversions

__all__ = ["Activity", "trace_conversions", "trace_output", "trace_tile"]
