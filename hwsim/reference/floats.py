"""The functions that run off the array, as stated sequences of rounded float64 steps.

They use only + − × ÷ and the square root, which IEEE 754 defines to the bit, so no CPU or math library
can change a result. Callers round the result to float32 once.
"""

import math
from collections.abc import Callable, Sequence

from hwsim.arith import series


def _polynomial(coefficients: Sequence[float], x: float) -> float:
    """Evaluate a polynomial by Horner's rule, from the highest power down."""
    result = 0.0
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


def exp(x: float) -> float:
    if math.isnan(x):
        return x
    x = max(-series.EXP_LIMIT, min(x, series.EXP_LIMIT))
    octaves = round(x * series.LOG2_E)
    return math.ldexp(_polynomial(series.EXP, x - octaves * series.LN_2), octaves)


def log(x: float) -> float:
    if not 0 < x < math.inf:
        return -math.inf if x == 0 else x if x > 0 else math.nan
    fraction, octaves = math.frexp(x)
    if fraction < series.SQRT_HALF:
        fraction, octaves = 2 * fraction, octaves - 1
    ratio = (fraction - 1) / (fraction + 1)
    return ratio * _polynomial(series.LOG, ratio * ratio) + octaves * series.LN_2


def sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


def tanh(x: float) -> float:
    return x if abs(x) < series.TINY else 2 * sigmoid(2 * x) - 1


def erfc(x: float) -> float:
    t = 1 / (1 + abs(x) / 2)
    tail = t * exp(_polynomial(series.ERFC, t - 0.5) - x * x)
    return 2 - tail if x < 0 else tail


def erf(x: float) -> float:
    return x * _polynomial(series.ERF, x * x) if abs(x) < 0.5 else 1 - erfc(x)


def _sine(x: float, quarter_turns: int) -> float:
    if not abs(x) <= series.ANGLE_LIMIT:
        return math.nan
    quarters = round(x / series.HALF_PI[0])
    for part in series.HALF_PI:
        x -= quarters * part
    quadrant = (quarters + quarter_turns) % 4
    value = _polynomial(series.COS, x * x) if quadrant % 2 else x * _polynomial(series.SIN, x * x)
    return -value if quadrant >= 2 else value


FUNCTIONS: dict[str, Callable[[float], float]] = {
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x / 2 * erfc(-x * series.SQRT_HALF),
    "gelu_tanh": lambda x: x * sigmoid(x * _polynomial(series.GELU_TANH, x * x)),
}


def total(row: Sequence[float]) -> float:
    """Sum a row: element i joins running sum i mod 4, and then the four are added in pairs."""
    sums = [0.0] * 4
    for i, x in enumerate(row):
        sums[i % 4] += x
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


def softmax(row: Sequence[float]) -> list[float]:
    """A row that is masked throughout gives zeros."""
    if all(x == -math.inf for x in row):
        return [0.0] * len(row)
    largest = max(x for x in [-math.inf, *row] if not math.isnan(x))
    powers = [exp(x - largest) for x in row]
    reciprocal = 1 / total(powers)
    return [power * reciprocal for power in powers]


def normalize(row: Sequence[float], epsilon: float) -> list[float]:
    """Normalize a row to zero mean and unit variance."""
    mean = total(row) / len(row)
    deviations = [x - mean for x in row]
    spread = math.sqrt(total([d * d for d in deviations]) / len(row) + epsilon)
    reciprocal = 1 / spread if spread else math.inf
    return [d * reciprocal for d in deviations]
