"""The constants that define hwsim's float functions. Polynomials list their lowest power first."""

from math import factorial

LN_2 = 0.6931471805599453
LOG2_E = 1.4426950408889634
SQRT_HALF = 0.7071067811865476
# π/2 in two parts; the first is short, so that its multiples up to ANGLE_LIMIT are exact.
HALF_PI = (1.5707963109016418, 1.5893254773528196e-08)
ANGLE_LIMIT = float(1 << 24)
# Far past float32's range on both sides, and inside float64's.
EXP_LIMIT = 700.0
# Below this, tanh(x) is x to float32's precision.
TINY = 1e-4

# Taylor series, long enough for a relative error near 1e-10 on the reduced ranges.
EXP = tuple(1 / factorial(n) for n in range(10))
LOG = tuple(2 / (2 * n + 1) for n in range(7))
SIN = tuple((-1) ** n / factorial(2 * n + 1) for n in range(6))
COS = tuple((-1) ** n / factorial(2 * n) for n in range(7))
ERF = tuple(1.1283791670955126 * (-1) ** n / (factorial(n) * (2 * n + 1)) for n in range(8))
GELU_TANH = (1.5957691216057308, 1.5957691216057308 * 0.044715)
# ln(erfc(x)·exp(x²)/t) in powers of t − ½, where t = 1/(1 + x/2): its Chebyshev interpolant on 0 < t < 1.
ERFC = (
    -0.671794084056692,
    1.345286441051579,
    0.18937324160842314,
    -0.37516385200204716,
    -0.15796517261178009,
    0.28235367543483203,
    0.11266603297768352,
    -0.29942481975736734,
    -0.03929426513468571,
    0.33685327598298814,
    -0.07684395261627891,
    -0.31662660289633404,
    0.1825829617213457,
    0.16968305536235373,
    -0.14600629930694897,
)

# A normal draw, in float32: with p the tail's probability, |z| is NORMAL(√(NORMAL_SHIFT − log2 2p)). Both polynomials
# are least-squares fits, and z is within 0.001 of the true quantile out to 5σ.
LOG2 = (-2.5056798458099365, 4.049773216247559, -2.0995373725891113, 0.6355605125427246, -0.08001724630594254)
NORMAL = (-1.3984826803207397, 1.7229456901550293, -0.14278019964694977, 0.02043747901916504, -0.001202717307023704)
NORMAL_SHIFT = 0.75
# The multipliers of Wellons's lowbias32 hash.
MIXERS = (0x7FEB352D, 0x846CA68B)
# The share of a column's far current that IR drop takes, in powers of its load: AIHWKit's approximation.
IR_DROP = (0.0, 0.5, -0.2, 0.05)
