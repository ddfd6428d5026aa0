"""A new 6-bit format: a sign, and a magnitude on a square law, so that steps are fine near zero.

hwsim formats show my6 --plugin examples/my6.py
hwsim formats check my6 --plugin examples/my6.py --reference examples/my6.py:nearest
hwsim formats compare digits-resnet my6 my6_blocks int6 fp6_e2m3 --plugin examples/my6.py
hwsim run digits-resnet --plugin examples/my6.py --set weights.format=my6
"""

import math

import numpy as np

import hwsim


class My6(hwsim.Format):
    name, bits = "my6", 6

    def decode(self, codes):
        magnitude = codes & 0b11111
        return np.where(codes >> 5, -1.0, 1.0) * magnitude * (magnitude + 7) / 8


# Optional: the same elements in blocks of 16, under an FP8 scale.
MY6_BLOCKS = hwsim.BlockFormat(My6(), "fp8_e4m3", 16, tensor_scale="fp32", name="my6_blocks")


def nearest(x):
    """Optional: the encoder as hardware might do it, with a comparator for each step, to check against."""
    past = sum(abs(x) > (m * m + 8 * m + 4) / 8 or (abs(x) == (m * m + 8 * m + 4) / 8 and m % 2) for m in range(31))
    return past | (math.copysign(1, x) < 0) << 5
