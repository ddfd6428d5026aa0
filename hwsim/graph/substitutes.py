"""Moved to hwsim.graph.batches."""

from hwsim.graph.batches import Substitutes as Substitutes
