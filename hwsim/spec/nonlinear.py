"""The unit beside the array that computes softmax, norms and activation functions."""

from typing import Annotated

from hwsim.arith.modes import Choice
from hwsim.spec.base import Named, Section, Whole, between


class Approximation(Choice):
    FLOAT = "float"
    TABLE = "table"
    IBERT = "ibert"
    IVIT = "ivit"


class Nonlinear(Section):
    method: Named[Approximation] = Approximation.FLOAT
    allow_float: bool = True
    entries: Annotated[Whole, between(2, 1 << 16)] = 513
    interpolate: bool = True
    value_bits: Annotated[Whole, between(4, 20)] = 16
    reciprocal_bits: Annotated[Whole, between(24, 38)] = 32
    multiplier_bits: Annotated[Whole, between(2, 23)] = 23

    @property
    def works_on_codes(self) -> bool:
        return self.method is not Approximation.FLOAT
