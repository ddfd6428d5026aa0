"""Workloads as files for a test bench, with a manifest."""

from hwsim.verify.exports.layout import Layout
from hwsim.verify.exports.reading import Case, Export, UnitCase, is_export, open_export
from hwsim.verify.exports.writing import write_export

__all__ = ["Case", "Export", "Layout", "UnitCase", "is_export", "open_export", "write_export"]
