"""A language model's cache. It enters and leaves the program as plain tensors, so no call keeps state.

The program's inputs are the model's own, the number of last positions whose logits are wanted, and the cache: keys and
values, and the states of state-space layers. Its outputs are the logits and the next cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.random import Noise, stream_key
from hwsim.datapaths.faults import memory
from hwsim.formats import QTensor, get_format
from hwsim.graph.program import Axis, Program, Ref, refs
from hwsim.graph.step import Step
from hwsim.spec.faults import Site

PARTS = ("stored", "scale", "zero_point")
"""What a cache can hold of codes. It leaves out the last ones where all tokens share them."""
SAMPLES_A_POSITION = 1 << 20
"""A step of decoding numbers its samples from so many times the cached tokens, and so has draws of its own."""
DECODER_IDS, DECODER_MASK = "decoder_input_ids", "decoder_attention_mask"


def has_cache(program: Program) -> bool:
    return "cache_bits" in program.metadata


def is_encoder_decoder(program: Program) -> bool:
    return "decoder" in program.metadata


def is_language_model(program: Program) -> bool:
    """Tell whether the program continues a text and has no encoder, with a cache or without one."""
    continues = has_cache(program) or ("eos" in program.metadata and bool(program.metadata.get("tokenizer")))
    return continues and not is_encoder_decoder(program)


def runs_rows_alone(program: Program) -> bool:
    """Whether a padded batch is run one row at a time. Other programs take their masks as the model does."""
    return has_cache(program) or bool(program.metadata.get("rows_alone"))


def own_inputs(program: Program) -> int:
    """How many of the program's inputs are the model's."""
    return len([*refs(program.parameters)])


def cache_bits(program: Program, tokens: int) -> int:
    """The size of one sample's cache."""
    return int(tokens * program.metadata["cache_bits"] + program.metadata.get("state_bits", 0))


def with_empty_cache(program: Program, arrays: Sequence[Array]) -> list[Array]:
    """All of the program's inputs, for a call that starts a text and wants every position's logits."""
    if not has_cache(program):
        return list(arrays)
    samples, length = (*arrays[-1].shape, 0, 0)[:2]  # The executor refuses other shapes.
    empty = (
        np.zeros((samples, *(0 if isinstance(n, Axis) else n for n in spec.shape[1:])), spec.dtype)
        for spec in program.inputs[len(arrays) + 1 :]
    )
    return [*arrays, np.array(length), *empty]


def encoder_part(program: Program) -> tuple[set[int], list[int]]:
    """The values that no decoder's token changes, and those of them that the rest of the program reads.

    These are the encoder, and cross-attention's keys and values, in the codes that the array takes.
    """
    own = own_inputs(program)
    changing = {i for i, x in enumerate(program.inputs) if i >= own or x.name in (DECODER_IDS, DECODER_MASK)}
    fixed, read = set[int](), {ref.index for ref in refs(program.outputs)}
    for index, node in enumerate(program.nodes, len(program.inputs)):
        sources = {ref.index for ref in refs(node.args)}
        is_batch_size = node.op == "size" and node.args[1] == 0 and node.args[0] in map(Ref, range(own))
        if is_batch_size or changing.isdisjoint(sources):
            fixed.add(index)
        else:
            changing.add(index)
            read |= sources
    return fixed, sorted(fixed & read)


def extend_cache(step: Step, new: QTensor | Array, past: Sequence[Array], axis: int) -> QTensor | Array:
    """The cached tokens and then the new ones, which run along `axis`."""

    def joined(before: Array, after: Array) -> Array:
        shape = list(before.shape)
        shape[axis] = new.shape[axis]
        after = after if after.shape == tuple(shape) else np.broadcast_to(after, shape)
        return np.concatenate([before, after], axis, dtype=before.dtype, casting="unsafe")

    if any(fault.site is Site.KV_MEMORY for fault in step.spec.fault_list):
        new = _as_read(step, new, past[0].shape[axis], axis)
    if not isinstance(new, QTensor):
        return joined(past[0], new)
    parts = [getattr(new, name) for name in PARTS]
    parts[: len(past)] = map(joined, past, parts)
    stored, scale, zero = parts
    if len(past) == 2 and zero.ndim:
        zero = zero.flat[0]
    return QTensor.from_storage(stored, new.format, scale, zero, new.block, new.tensor_scale)


def _as_read(step: Step, new: QTensor | Array, cached: int, axis: int) -> QTensor | Array:
    """New entries after the memory's faults, which then stay with them. Addresses count one token after the other."""
    spec, fp32 = step.spec, get_format("fp32")
    x = (
        new
        if isinstance(new, QTensor)
        else QTensor.from_storage(np.asarray(new, np.float32).view(np.uint32), fp32, 1.0, 0)
    )
    zero_points = np.moveaxis(np.broadcast_to(x.spread(x.zero_point), x.shape), axis, 1)
    samples = []
    for number, (stored, zero) in enumerate(zip(np.moveaxis(x.stored, axis, 1), zero_points, strict=True)):
        sample = (step.first_sample + number) % SAMPLES_A_POSITION
        keys = Noise(stream_key(spec.seed, spec.read_seed, step.name, sample), cached).keys(stored.shape[:1])
        one, is_fast = QTensor.from_storage(stored, x.format, 1.0, zero), step.backend.isa is not None
        samples.append(memory.read(spec, Site.KV_MEMORY, one, x.format, keys, is_fast, cached * stored[0].size).stored)
    read = np.moveaxis(np.array(samples, x.stored.dtype), 1, axis)
    return memory.holding(x, read, x.format) if isinstance(new, QTensor) else read.view(np.float32)


def cache_part(step: Step, x: QTensor, name: str) -> Array:
    part: Array = getattr(x, name)
    return part


def with_history(step: Step, x: QTensor | Array, history: Array) -> QTensor | Array:
    """A causal convolution's earlier inputs, and then x. Codes are cached without their zero point."""
    if not isinstance(x, QTensor):
        return np.concatenate([history, x], -1)
    earlier = (history + x.zero_point.item()).astype(x.stored.dtype)
    return x.rearranged(lambda stored: np.concatenate([earlier, stored], -1))


def last_inputs(step: Step, x: QTensor | Array, count: int) -> Array:
    last = (x.stored if isinstance(x, QTensor) else x)[..., x.shape[-1] - count :]
    return last.astype(np.int64) - x.zero_point.item() if isinstance(x, QTensor) else last.copy()


def linear_scan(step: Step, decay: Array, added: Array, state: Array | None) -> Array:
    """Every state of h = decay·h + added, in float32. Axis 1 counts the tokens, and has length 1 in `state`."""
    states = np.array(added, np.float32, order="C")
    before = np.zeros_like(states[:, 0]) if state is None else state[:, 0]
    for token in range(states.shape[1]):
        states[:, token] += decay[:, token] * before
        before = states[:, token]
    return states


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (extend_cache, cache_part, with_history, last_inputs, linear_scan)
}
