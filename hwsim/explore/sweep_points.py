"""The released path of `held`, which scripts that time a sweep import."""

from hwsim.explore.sweep.points import held

__all__ = ["held"]
