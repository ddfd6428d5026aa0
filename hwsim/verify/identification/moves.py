"""What the searches of all datapaths share. A move is some settings that change together."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

from hwsim.arith.modes import Rounding
from hwsim.spec import Spec
from hwsim.spec.keys import Settings
from hwsim.verify.identification.evidence import Clues

Moves = Callable[[Spec, Clues], Iterable[Settings]]
ROUNDINGS = tuple(mode.value for mode in Rounding if mode is not Rounding.STOCHASTIC)
FIXED = ("saturate", "wrap")
NO_PARTIAL = dict.fromkeys(("partial.bits", "partial.format", "partial.terms", "partial.fraction_bits"))


def each(**choices: Iterable[Any]) -> Iterator[Settings]:
    """Every combination. Two underscores stand for a key's dot."""
    keys = [key.replace("__", ".") for key in choices]
    return (dict(zip(keys, values, strict=True)) for values in product(*choices.values()))


def usual_sizes(depth: int) -> list[int]:
    return sorted({n for n in (1, 2, 3, 4, 6, 8, 9, 12, 16, 24, *(32 << i for i in range(20))) if n < depth} | {depth})


def all_sizes(depth: int) -> list[int]:
    return sorted({*range(1, min(depth, 72)), *usual_sizes(depth)})


def measured_bits(spec: Spec, clues: Clues) -> int:
    moved = spec.fraction_bits.accumulator - clues.point if clues.in_values else 0
    return max(clues.sum_bits + moved, 2)


def tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(tree__size=usual_sizes(clues.depth))


def any_tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(tree__size=all_sizes(clues.depth))
