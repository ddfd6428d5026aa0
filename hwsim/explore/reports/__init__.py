"""A command's JSON document as a page, or as plots. Only writing one needs the `report` extra."""

from hwsim.explore.reports.writing import check_report, write_report

__all__ = ["check_report", "write_report"]
