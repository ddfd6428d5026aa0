"""A new kind of datapath in one file: an accumulator whose low four bits are ORed, and carry nothing."""

from collections import Counter

from hwsim.arith.modes import Overflow
from hwsim.datapaths import register_datapath
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.reference.dot import Dot
from hwsim.reference.rounding import bits_needed, fit


class LowerOr(IntegerDatapath):
    def dot(self, pairs, zero_points, start, bias, watch=None):
        watch, pairs, (a_zero, b_zero) = watch or (lambda *write: None), list(filter(None, pairs)), zero_points
        register = start + bias + sum((a - a_zero) * (b - b_zero) - a * b for a, b in pairs)
        watch("accumulator", register, register)
        overflows, widest = Counter(), bits_needed(register)
        for a, b in pairs:
            watch("product", a * b, a * b)
            wanted = ((register >> 4) + (a * b >> 4) << 4) | (register | a * b) & 15
            register = fit(wanted, self.spec.accumulator.bits, Overflow.WRAP)
            watch("accumulator", wanted, register)
            overflows["accumulator"] += register != wanted
            widest = max(widest, bits_needed(wanted))
        return Dot(register, 0, overflows, widest)

    @property
    def summary(self):
        return [*super().summary, "lower-OR adders"]


register_datapath(LowerOr, lambda spec: spec.name == "toy")
