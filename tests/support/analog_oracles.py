"""Published device equations and a circuit solver, which share no code with the simulator."""

import numpy as np
from scipy.linalg import solve_banded
from scipy.stats import norm

HOUR, DAY, YEAR = 3600, 86_400, 365 * 86_400
# Wan et al. (2022), as AIHWKit 1.1 has them: σ in µS against target/g_max, constant term first.
RRAM_QUARTICS = {1: (0.348, 16.030, -43.853, 45.393, -16.815), DAY: (0.701, 22.086, -50.773, 47.095, -16.458)}


def clipped_moments(mean, sigma):
    """The mean and deviation of max(mean + sigma·𝒩, 0)."""
    z = mean / sigma
    first = mean * norm.cdf(z) + sigma * norm.pdf(z)
    second = (mean**2 + sigma**2) * norm.cdf(z) + mean * sigma * norm.pdf(z)
    return first, np.sqrt(second - first**2)


def approximate_column(x, w, cell_over_wire, largest_factor=np.inf):
    """AIHWKit's approximation of x @ w under IR drop, for x and w of at most 1."""
    n = len(w)
    a = n * cell_over_wire * (np.abs(x) @ np.abs(w))
    exposure = 1 - (1 - np.arange(n) / n) ** 2
    return x @ w - np.minimum(0.5 * a - 0.2 * a**2 + 0.05 * a**3, largest_factor) * ((x * exposure) @ w)


def line_current(injected, load):
    """What bit lines deliver to a virtual ground, by nodal analysis. The last axis runs away from the ADC.

    A wire segment has conductance 1, and one lies between the ADC and row 0. At a node of voltage v, the cells give the
    line `injected` − `load`·v.
    """
    injected, load = np.broadcast_arrays(injected, load)
    onward = np.ones(load.shape)
    onward[..., -1] = 0  # This also keeps the lines apart in one tridiagonal system.
    bands = np.stack([np.roll(-onward.ravel(), 1), (1 + onward + load).ravel(), -onward.ravel()])
    return solve_banded((1, 1), bands, injected.ravel()).reshape(load.shape)[..., 0]


def solved_column(x, w, cell_over_wire, shared_line=False, gated=True):
    """x @ w on resistive bit lines, with linear cells, g_min = 0, and ideal row wires and drivers.

    The cells of a pair have a line each, whose currents are subtracted, or share one and are driven in antiphase.
    An input is a voltage. Where it is 0, `gated` cells are switched off, and others go on loading the line.
    """
    x, g = x[:, None, :], cell_over_wire * w.T
    is_on = x != 0 if gated else True
    if shared_line:
        return line_current(x * g, is_on * np.abs(g)) / cell_over_wire
    plus, minus = (line_current(x * half, is_on * half) for half in (np.maximum(g, 0), np.maximum(-g, 0)))
    return (plus - minus) / cell_over_wire


def rms(x):
    return float(np.sqrt(np.mean(np.square(x))))
