"""Moved to hwsim.reference.rounding."""

from hwsim.reference.rounding import Situation as Situation
from hwsim.reference.rounding import Value as Value
from hwsim.reference.rounding import rounds_up as rounds_up
from hwsim.reference.rounding import rounds_up_at_random as rounds_up_at_random
from hwsim.reference.rounding import situation as situation
