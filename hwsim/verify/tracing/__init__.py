"""Each PE's operands, product and sum, cycle by cycle."""

from hwsim.verify.tracing.activity import Activity, trace_output, trace_tile

__all__ = ["Activity", "trace_output", "trace_tile"]
