"""A language model's KV cache. It enters and leaves the program as plain tensors, so no call keeps state.

The program's inputs are the token ids, the number of last positions whose logits are wanted, and the cache.
Its outputs are the logits and the longer cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats import QTensor
from hwsim.graph.program import Axis, Program
from hwsim.graph.step import Step

PARTS = ("stored", "scale", "zero_point")
"""What a cache can hold of codes. It leaves out the last ones where all tokens share them."""


def has_cache(program: Program) -> bool:
    return "cache_bits" in program.metadata


def is_language_model(program: Program) -> bool:
    """Tell whether the program generates text, with a cache or without one."""
    return has_cache(program) or ("eos" in program.metadata and bool(program.metadata.get("tokenizer")))


def with_empty_cache(program: Program, arrays: Sequence[Array]) -> list[Array]:
    """All of the program's inputs, for a call that starts a text and wants every position's logits."""
    if not has_cache(program):
        return list(arrays)
    (ids,) = arrays
    samples, length = (*ids.shape, 0, 0)[:2]  # The executor refuses other shapes.
    empty = (
        np.zeros((samples, *(0 if isinstance(n, Axis) else n for n in spec.shape[1:])), spec.dtype)
        for spec in program.inputs[2:]
    )
    return [ids, np.array(length), *empty]


def extend_cache(step: Step, new: QTensor | Array, past: Sequence[Array], axis: int) -> QTensor | Array:
    """The cached tokens and then the new ones, which run along `axis`."""

    def joined(before: Array, after: Array) -> Array:
        shape = list(before.shape)
        shape[axis] = new.shape[axis]
        after = after if after.shape == tuple(shape) else np.broadcast_to(after, shape)
        return np.concatenate([before, after], axis, dtype=before.dtype, casting="unsafe")

    if not isinstance(new, QTensor):
        return joined(past[0], new)
    parts = [getattr(new, name) for name in PARTS]
    parts[: len(past)] = map(joined, past, parts)
    stored, scale, zero = parts
    if len(past) == 2 and zero.ndim:
        zero = zero.flat[0]
    return QTensor.from_storage(stored, new.format, scale, zero, new.block, new.tensor_scale)


def cache_part(step: Step, x: QTensor, name: str) -> Array:
    part: Array = getattr(x, name)
    return part


OPS: dict[str, Callable[..., Any]] = {"extend_cache": extend_cache, "cache_part": cache_part}
