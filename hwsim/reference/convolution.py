"""Moved to hwsim.reference.dot."""

from hwsim.reference.dot import window_pairs as window_pairs
