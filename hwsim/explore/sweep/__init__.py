"""One model on a grid of specs. Each finished point is stored at once, so a killed sweep resumes."""

from hwsim.explore.sweep.results import Sweep
from hwsim.explore.sweep.runner import sweep

__all__ = ["Sweep", "sweep"]
