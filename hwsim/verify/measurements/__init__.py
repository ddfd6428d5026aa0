"""The one reader for what a test bench, a simulator or an instrument recorded. See docs/measurements.md."""

from hwsim.verify.measurements.contents import Reading
from hwsim.verify.measurements.reader import SUFFIXES, Measurement, read_measurement
from hwsim.verify.measurements.tables import BenchTable, read_array, read_table

__all__ = ["SUFFIXES", "BenchTable", "Measurement", "Reading", "read_array", "read_measurement", "read_table"]
