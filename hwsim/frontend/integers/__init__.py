"""Giving the non-linear unit what would otherwise run in float."""
