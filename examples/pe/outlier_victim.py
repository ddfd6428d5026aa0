"""An outlier-victim pair PE, after OliVe (Guo et al., ISCA 2023): int8 inputs, and two weights in one byte.

A weight is an int4 from -7 to 7, or an outlier: a 4-bit float from 12 to 96. An outlier's neighbour along k is its
victim. The victim counts as zero, and its four bits hold the marker that tells the PE how to read the other four.

A percentile chooses how many weights are outliers. The inputs are symmetric, since a zero point would be folded with
the victims still in it.

hwsim run digits-resnet --plugin examples/pe/outlier_victim.py --set pe.model=outlier_victim --set tree.size=2 \
    --set weights.format=olive4 --set weights.calibration=percentile --set weights.percentile=99 \
    --set inputs.symmetric=true
"""

import numpy as np

import hwsim

VICTIM = 0b1000  # As an int4 it would be -8, which no weight uses.
OUTLIER = 0b10000


def signed(code, bits):
    """The number that a two's complement code stands for."""
    return code - (code >> (bits - 1) << bits)


def outlier_value(nibble):
    """A sign, two bits of exponent and one of mantissa. The pattern that the marker takes has no value."""
    magnitude = (2 + (nibble & 1)) << ((nibble >> 1 & 3) + 2)
    return -magnitude if nibble & 8 else magnitude


@hwsim.register_format
class Olive4(hwsim.Format):
    """A weight before it is paired: its four bits, under a fifth that says whether it is an outlier."""

    name, bits, redundant = "olive4", 5, True

    def decode(self, codes):
        normals = [signed(nibble, 4) if nibble != VICTIM else 0 for nibble in range(16)]
        outliers = [outlier_value(nibble) if nibble & 7 else 0 for nibble in range(16)]
        return np.array(normals + outliers, float)[codes]

    def scale_for(self, amax):
        """The calibrated range goes to the int4 values, so the weights far past it become outliers."""
        return amax / 7


def packed(first, second):
    """The encoder, which gives the byte that memory holds. Of two outliers, the larger survives."""
    first, second = first if first & 7 else 0, second if second & 7 else 0
    if first & OUTLIER and (not second & OUTLIER or first & 7 >= second & 7):
        return (first & 15) << 4 | VICTIM
    if second & OUTLIER:
        return VICTIM << 4 | second & 15
    return first << 4 | second


@hwsim.register_pe
def outlier_victim(acc, a, b):
    """With tree.size 2, a and b are pairs of codes."""
    byte = packed(b[0], b[1])
    first, second = byte >> 4, byte & 15
    if second == VICTIM:
        return acc + signed(a[0], 8) * outlier_value(first)
    if first == VICTIM:
        return acc + signed(a[1], 8) * outlier_value(second)
    return acc + signed(a[0], 8) * signed(first, 4) + signed(a[1], 8) * signed(second, 4)
