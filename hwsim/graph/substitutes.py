"""Outputs from elsewhere, such as a chip, in place of a layer's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_integers, as_numbers, locate
from hwsim.errors import DataError, UnknownNameError, suggest
from hwsim.formats import IntegerFormat, QTensor
from hwsim.graph.program import Program

Substitutes = Mapping[str, Any]
"""For a layer's name, an array or a mapping that gives each sample's outputs for its index."""


def checked_substitutes(program: Program, substitutes: Substitutes | None) -> Substitutes:
    names = [node.name for node in program.layers]
    for name in substitutes or ():
        if name not in names:
            raise UnknownNameError(f"no layer on the array is called '{name}'; {suggest(str(name), names)}")
    return dict(substitutes or {})


def substituted(own: QTensor | Array, given: Any, samples: range, batch_size: int) -> QTensor | Array:
    held = np.array(own.stored if isinstance(own, QTensor) else own, order="C")
    given = given.stored if isinstance(given, QTensor) else given
    for row, sample in zip(held.reshape(batch_size, -1), samples, strict=False):
        try:
            piece = given[sample]
        except LookupError:
            raise DataError(f"no outputs were given for sample {sample}") from None
        is_masked = np.ma.isMaskedArray(piece)
        numbers = as_numbers(piece.filled(0) if is_masked else piece, "its outputs")
        if numbers.size != row.size:
            raise DataError(f"sample {sample} has {row.size:,} outputs, but {numbers.size:,} were given")
        if isinstance(own, QTensor):
            assert isinstance(own.format, IntegerFormat)
            if (bad := as_integers(numbers, own.format.low, own.format.high)[1]) is not None:
                raise DataError(f"{locate(bad, numbers, f'outputs[{sample}]')} does not fit {own.format}")
        is_given = ~np.ma.getmaskarray(piece).reshape(-1) if is_masked else True
        np.copyto(row, numbers.reshape(-1), casting="unsafe", where=is_given)
    return own.rearranged(lambda _: held) if isinstance(own, QTensor) else held
