"""Timings and full-size accuracy runs. `python -m benchmarks` runs them all, and wants the machine to itself."""
