"""The design space: sweeps, sizing, costs and reports."""
