"""Moved to hwsim.graph.plain."""

from hwsim.graph.plain import MOVES as MOVES
