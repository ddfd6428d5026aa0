"""The unit beside the array that computes softmax, norms and activation functions."""

from typing import Annotated

from pydantic import BeforeValidator

from hwsim.arith.modes import Choice
from hwsim.spec.base import Section, between


class Approximation(Choice):
    FLOAT = "float"
    TABLE = "table"
    IBERT = "ibert"
    IVIT = "ivit"


class Nonlinear(Section):
    method: Annotated[Approximation, BeforeValidator(Approximation.parse)] = Approximation.FLOAT
    allow_float: bool = True
    entries: Annotated[int, between(2, 1 << 16)] = 513
    interpolate: bool = True
    value_bits: Annotated[int, between(4, 20)] = 16
    reciprocal_bits: Annotated[int, between(24, 38)] = 32
    multiplier_bits: Annotated[int, between(2, 23)] = 23

    @property
    def is_integer(self) -> bool:
        return self.method is not Approximation.FLOAT
