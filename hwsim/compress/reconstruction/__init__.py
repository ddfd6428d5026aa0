"""Learned rounding: each part of a network learns to give its float result again."""

from hwsim.compress.reconstruction.methods import AdaRound, QDrop

__all__ = ["AdaRound", "QDrop"]
