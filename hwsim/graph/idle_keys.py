"""Moved to hwsim.graph.checks."""

from hwsim.graph.checks import check_keys_act as check_keys_act
from hwsim.graph.checks import check_sweep as check_sweep
