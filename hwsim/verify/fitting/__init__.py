"""Analog specs from bench measurements. See docs/fit.md."""

from hwsim.verify.fitting.adc_fit import AdcFit
from hwsim.verify.fitting.cell_fit import CellFit
from hwsim.verify.fitting.sources import fit, fit_dumps

__all__ = ["AdcFit", "CellFit", "fit", "fit_dumps"]
