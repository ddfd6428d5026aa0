"""What a call hands to a program: its inputs, checked and cut into batches, and outputs to put in a layer's place."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_integers, as_numbers, locate
from hwsim.datapaths import datapath_of
from hwsim.errors import DataError, OperandError, UnknownNameError, suggest
from hwsim.formats import IntegerFormat, QTensor
from hwsim.graph.program import Axis, Input, Place, Program, Ref, refs, spec_of

Substitutes = Mapping[str, Any]
"""Outputs from elsewhere, such as a chip, by layer name. Each is an array or a mapping, indexed by sample."""
_ANY_BATCH = Axis("batch", 0, None)
_LEAST_OUTPUTS, _MOST_OUTPUTS = 1 << 19, 1 << 25
"""The outputs of a piece's largest layer."""
# The names are sympy's and torch's. ["length", axis] is one of the input's lengths.
CONDITIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Max": max,
    "Min": min,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
}


def describe_shape(spec: Input) -> str:
    sizes = [
        "N" if i == 0 and spec.is_batched else "any" if isinstance(n, Axis) else n for i, n in enumerate(spec.shape)
    ]
    return f"({', '.join(map(str, sizes))})"


def _takes_other_size(spec: Input, shape: tuple[int, ...]) -> bool:
    def value(x: Any) -> Any:
        if not isinstance(x, list | tuple):
            return x
        return shape[x[1]] if x[0] == "length" else CONDITIONS[x[0]](*map(value, x[1:]))

    if spec.other_sizes is None or len(shape) != len(spec.shape) or shape[2:] == spec.shape[2:]:
        return False
    try:
        return min(shape[2:]) > 1 and all(map(value, spec.other_sizes))
    except ZeroDivisionError:
        return False


def _wrong_shape(spec: Input, shape: tuple[int, ...]) -> OperandError:
    message = f"{spec.name} has shape {shape}, but the model takes {describe_shape(spec)}"
    if len(shape) == len(spec.shape) == 4 and shape[1] == spec.shape[1] and shape[2:] != spec.shape[2:]:
        message += "; if the model allows that size, compile it with calibration batches of both sizes, or of that one"
    return OperandError(message)


def checked_inputs(specs: Sequence[Input], arrays: Sequence[Array]) -> list[Array]:
    """Check the arrays' shapes, and convert them to the types that the program takes."""
    lengths: dict[str, int] = {}
    checked = []
    for spec, array in zip(specs, arrays, strict=True):
        fits = array.ndim == len(spec.shape)
        shape = spec.shape[:2] if _takes_other_size(spec, array.shape) else spec.shape
        for position, (wanted, length) in enumerate(zip(shape, array.shape, strict=False)):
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
            raise _wrong_shape(spec, array.shape)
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


def piece_sizes(program: Program) -> tuple[int, int] | None:
    """The fewest samples that are worth a thread's while, and the most whose activations fit the reused buffers.

    None if a sample has no fixed size, or if an output or a count might depend on the pieces.
    """
    axes = [x.shape[0] for x in program.inputs if x.is_batched and not any(isinstance(n, Axis) for n in x.shape[1:])]
    if len(axes) < len(program.inputs) or not all(isinstance(x, Axis) and x.least <= 1 for x in axes):
        return None
    lengths = {Ref(i) for i, node in enumerate(program.nodes, len(program.inputs)) if node.op in ("size", "scalar")}
    numbers = {ref for node in program.nodes if node.place is not Place.LAYOUT for ref in refs(node.args)}
    if any(node.op == "choose_rows" for node in program.nodes):
        return None
    if not program.layers or lengths & numbers:  # The model may compute with its batch size.
        return None
    # An analog array's SNR is taken on the first batches.
    if any(datapath_of(spec_of(program, node)).holds_weights_in_cells for node in program.layers):
        return None
    outputs = max(1, *(math.prod(node.args[2].gemm[:3]) for node in program.layers))
    return -(-_LEAST_OUTPUTS // outputs), 1 << (_MOST_OUTPUTS // outputs // 2).bit_length()


def split(specs: Sequence[Input], arrays: Sequence[Array], most: int | None) -> Iterator[tuple[int, list[Array]]]:
    """Yield (count, inputs) for batches of at most `most` samples.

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
    """Join one output of `split`'s batches, without the repeats that filled them up."""
    if axis is None or (len(pieces) == 1 and pieces[0].shape[axis] == counts[0]):
        return pieces[0]
    return np.concatenate([x.take(range(count), axis) for x, count in zip(pieces, counts, strict=True)], axis)


def checked_substitutes(program: Program, substitutes: Substitutes | None) -> Substitutes:
    names = [node.name for node in program.layers]
    for name in substitutes or ():
        if name not in names and re.sub(r"@\d+$", "", str(name)) not in names:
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
