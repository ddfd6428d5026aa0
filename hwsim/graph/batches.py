"""Checking a call's inputs, and cutting them into the batches that a program takes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.errors import DataError, OperandError
from hwsim.graph.program import Axis, Input

_ANY_BATCH = Axis("batch", 0, None)


def describe_shape(spec: Input) -> str:
    sizes = [
        "N" if i == 0 and spec.is_batched else "any" if isinstance(n, Axis) else n for i, n in enumerate(spec.shape)
    ]
    return f"({', '.join(map(str, sizes))})"


def checked_inputs(specs: Sequence[Input], arrays: Sequence[Array]) -> list[Array]:
    """The arrays in the types that the program takes."""
    lengths: dict[str, int] = {}
    checked = []
    for spec, array in zip(specs, arrays, strict=True):
        fits = array.ndim == len(spec.shape)
        for position, (wanted, length) in enumerate(zip(spec.shape, array.shape, strict=False)):
            if position == 0 and spec.is_batched:
                wanted = _ANY_BATCH
            if not isinstance(wanted, Axis):
                fits &= length == wanted
            elif lengths.setdefault(wanted.symbol, length) != length:
                raise OperandError(
                    f"axis {position} of {spec.name} has length {length}, not {lengths[wanted.symbol]} as elsewhere"
                )
            elif not wanted.least <= length <= (wanted.most or length):
                limit = f"at least {wanted.least}" if length < wanted.least else f"at most {wanted.most}"
                raise OperandError(f"axis {position} of {spec.name} has length {length}; the model takes {limit}")
        if not fits:
            raise OperandError(f"{spec.name} has shape {array.shape}, but the model takes {describe_shape(spec)}")
        if (array.dtype.kind == "f") != (np.dtype(spec.dtype).kind == "f"):
            raise OperandError(f"{spec.name} holds {array.dtype}, but the model takes {spec.dtype}")
        if array.dtype.kind == "f" and np.isnan(array.min(initial=0)):
            raise DataError(locate(np.isnan(array), array, spec.name))
        checked.append(array if array.dtype == spec.dtype else _converted(array, spec))
    return checked


def _converted(array: Array, spec: Input) -> Array:
    with np.errstate(over="ignore"):
        converted = array.astype(spec.dtype)
    if array.dtype.kind != "f" and (changed := converted != array).any():
        raise OperandError(f"{locate(changed, array, spec.name)}, but the model takes {spec.dtype}")
    return converted


def sample_count(specs: Sequence[Input], arrays: Sequence[Array]) -> int:
    """A model without a batch axis takes one sample a call."""
    return next((len(array) for spec, array in zip(specs, arrays, strict=True) if spec.is_batched), 1)


def split(specs: Sequence[Input], arrays: Sequence[Array], most: int | None) -> Iterator[tuple[int, list[Array]]]:
    """(count, inputs) for batches of at most `most` samples.

    A model that was exported for one batch size gets that size, filled up with repeats of the last sample.
    """
    axis = next((spec.shape[0] for spec in specs if spec.is_batched), None)
    count = sample_count(specs, arrays)
    if count == 0:
        raise DataError("the batch is empty")
    if axis is None:
        yield count, list(arrays)
        return
    smallest, largest = (axis.least, axis.most or count) if isinstance(axis, Axis) else (axis, axis)
    size = max(min(most or count, largest), smallest)
    for first in range(0, count, size):
        taken = min(size, count - first)
        rows = slice(first, first + taken) if taken >= smallest else first + np.minimum(np.arange(smallest), taken - 1)
        yield taken, [array[rows] if spec.is_batched else array for spec, array in zip(specs, arrays, strict=True)]


def join(pieces: Sequence[Any], counts: Sequence[int], axis: int | None) -> Any:
    """One output from those of `split`'s batches, without the repeats that filled them up."""
    if axis is None or (len(pieces) == 1 and pieces[0].shape[axis] == counts[0]):
        return pieces[0]
    return np.concatenate([x.take(range(count), axis) for x, count in zip(pieces, counts, strict=True)], axis)
