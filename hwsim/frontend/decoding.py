"""Running a language model's program a few tokens at a time, and on rows without their padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.engine.accelerator import checked_first_sample
from hwsim.errors import DataError, ModelError, OperandError
from hwsim.frontend.calls import ModelCall, flatten_call
from hwsim.graph.cache import (
    DECODER_IDS,
    DECODER_MASK,
    SAMPLES_A_POSITION,
    cache_bits,
    encoder_part,
    has_cache,
    is_encoder_decoder,
    own_inputs,
    with_empty_cache,
)
from hwsim.graph.executor import Event, Executor
from hwsim.graph.program import Axis, Program, refs

_IDS_OF_MASK = {"attention_mask": "input_ids", DECODER_MASK: DECODER_IDS}
Watcher = Callable[[Event], None]


@dataclass(frozen=True, eq=False)
class KVCache:
    """What a model keeps of `tokens` tokens. No call changes it, so a text can be continued in several ways."""

    tokens: int = 0
    tensors: tuple[Array, ...] = field(default=(), repr=False)
    bits: int = 0
    """The size of self-attention's keys and values and of any states, for all samples, with scales and zero points."""
    rows: tuple["KVCache", ...] = field(default=(), repr=False)
    """In place of `tensors`, where the rows of a batch run alone. `tokens` is then the longest row's."""
    source: Mapping[str, Any] = field(default_factory=dict, repr=False)
    encoded: Mapping[int, Any] = field(default_factory=dict, repr=False)
    """An encoder's inputs, and the values that the decoder reads of its part of the program."""


def checked_ids(ids: Any, name: str = "input_ids") -> Array:
    """Token ids as an array of shape (samples, tokens)."""
    array = np.atleast_2d(as_numbers(ids, name))
    if not array.size:
        raise DataError(f"{name} is empty; a text starts with at least one token")
    if array.dtype.kind not in "iu" or array.ndim != 2:
        raise OperandError(f"{name} must be integers of shape (samples, tokens), not {array.dtype} {array.shape}")
    return array.astype(np.int64)


def check_fits(before: int, added: int, context: int | None) -> None:
    if context is not None and before + added > context:
        tokens = f"{before:,} tokens and {added:,} more" if before else f"{added:,} tokens"
        raise OperandError(f"{tokens} do not fit the model's context of {context:,}")


def token_mask(ids: Any, mask: Any, name: str = "attention_mask") -> Array:
    """True for each id that is not padding."""
    shape = np.atleast_2d(as_numbers(ids, _IDS_OF_MASK[name])).shape
    is_token = np.ones(shape, bool) if mask is None else np.atleast_2d(as_numbers(mask, name)) != 0
    if is_token.shape != shape:
        raise OperandError(f"{name} has shape {is_token.shape}, and {_IDS_OF_MASK[name]} {shape}")
    if is_token.size and not is_token.any(1).all():
        raise DataError(f"{name} hides every token of row {is_token.any(1).argmin()}")
    return is_token


def padding_of(named: Mapping[str, Any]) -> dict[str, Array]:
    """The masks of token ids that hide something, by name."""
    given = {name: ids for name, ids in _IDS_OF_MASK.items() if named.get(name) is not None and ids in named}
    masks = {name: token_mask(named[ids], named[name], name) for name, ids in given.items()}
    return {name: mask for name, mask in masks.items() if not mask.all()}


def unpadded_rows(named: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A call's inputs for each sample alone, in which token ids and their masks have lost their padding."""
    arrays = {name: as_numbers(x, name) for name, x in named.items() if np.ndim(x)}
    arrays |= {name: np.atleast_2d(arrays[name]) for pair in _IDS_OF_MASK.items() for name in pair if name in arrays}
    if len(counts := {len(x) for x in arrays.values()}) != 1:
        sizes = ", ".join(f"{name} has {len(x)}" for name, x in arrays.items())
        raise OperandError(f"the inputs differ in their number of samples: {sizes}" if sizes else "there is no input")
    if counts == {0}:
        raise DataError("the batch is empty")
    rows = [{**named, **{name: x[row : row + 1] for name, x in arrays.items()}} for row in range(counts.pop())]
    for mask, is_token in padding_of(named).items():
        for row, kept in zip(rows, is_token, strict=True):
            row |= {name: row[name][:, kept] for name in (mask, _IDS_OF_MASK[mask])}
    return rows


def encoder_rows(named: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`unpadded_rows`, for an encoder-decoder. Removing a token between others would move those after it."""
    for name, is_token in padding_of(named).items():
        if ((np.diff(is_token, prepend=False) & is_token).sum(1) > 1).any():
            raise OperandError(f"{name} hides tokens between others; an encoder-decoder takes padding only at the ends")
    return unpadded_rows(named)


def needs_rows_alone(program: Program, named: Mapping[str, Any]) -> list[str]:
    """The masks that hide something that matters. No token attends to a decoder's padding on the right."""
    return [
        name
        for name, is_token in padding_of(named).items()
        if (name != DECODER_MASK and is_encoder_decoder(program)) or (is_token[:, 1:] > is_token[:, :-1]).any()
    ]


def fitted_inputs(program: Program, named: Mapping[str, Any]) -> dict[str, Any]:
    """A call's inputs with the masks and options that the program takes, and without those that it does not need."""
    fitted = {name: x for name, x in named.items() if name != "use_cache"}
    for name in needs_rows_alone(program, named):
        if name not in program.parameters:
            raise OperandError(
                f"the rows that this {name} pads run one at a time, and share no tensor; pass one row without padding"
            )
    for name, ids in _IDS_OF_MASK.items():
        if name not in program.parameters:
            if ids in named or np.all(as_numbers(1 if named.get(name) is None else named[name], name)):
                fitted.pop(name, None)
        elif fitted.get(name) is None and ids in named:
            fitted[name] = np.ones(np.shape(named[ids]), np.int64)
    return {name: x for name, x in program.parameters.items() if not any(refs(x))} | fitted


class Stepper:
    """Runs a program on the next tokens. One without a cache runs on all tokens again, which its `KVCache` holds."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.program = executor, executor.program
        names = [x.name for x in self.program.inputs]
        self.ids_name = next((name for name in (DECODER_IDS, "input_ids") if name in names), names[0])
        self._length = self.program.inputs[names.index(self.ids_name)].shape[-1]

    @property
    def context(self) -> int | None:
        limit = self._length.most if isinstance(self._length, Axis) else self._length
        return min(filter(None, [self.program.metadata.get("context"), limit]), default=None)

    @cached_property
    def _encoder(self) -> tuple[set[int], list[int]]:
        return encoder_part(self.program)

    def step(
        self, ids: Array, cache: KVCache, keep: int, first_sample: int, watch: Watcher, use_cache: bool = True
    ) -> tuple[Array, KVCache]:
        """The logits of the last `keep` tokens, and the longer cache."""
        program, (samples, length), past = self.program, ids.shape, cache.tokens
        check_fits(past, length, self.context)
        if not (use_cache and has_cache(program)):
            ids = np.column_stack([*cache.tensors, ids])
            logits, _, encoded = self._run(ids, (), cache, keep, first_sample, watch)
            return logits, KVCache(past + length, (ids,), 0, (), cache.source, encoded)
        is_own = len(cache.tensors) == len(program.inputs) - own_inputs(program) - 1
        if past and not (is_own and cache.bits == samples * cache_bits(program, past)):
            raise OperandError("the cache comes from another program, or a batch of another size")
        # Or every step would repeat the random draws of the first.
        number = (checked_first_sample(first_sample) + past * SAMPLES_A_POSITION) % SAMPLES_A_POSITION**2
        logits, tensors, encoded = self._run(ids, cache.tensors, cache, keep, number, watch)
        bits = samples * cache_bits(program, past + length)
        return logits, KVCache(past + length, tensors, bits, (), cache.source, encoded)

    def _run(
        self, ids: Array, held: tuple[Array, ...], cache: KVCache, keep: int, first_sample: int, watch: Watcher
    ) -> tuple[Array, tuple[Array, ...], Mapping[int, Any]]:
        program, executor, length = self.program, self.executor, ids.shape[1]
        least = self._length.least if isinstance(self._length, Axis) else self._length
        padding = max(least - length, 0) if program.metadata.get("only_looks_back") else 0
        named = {**cache.source, self.ids_name: np.pad(ids, ((0, 0), (0, padding)), "edge") if padding else ids}
        inputs = flatten_call(program, ModelCall((), fitted_inputs(program, named)))
        if has_cache(program):
            inputs += [np.array(keep), *(held or with_empty_cache(program, inputs)[len(inputs) + 1 :])]
        encoded, count = cache.encoded, len(program.outputs)
        if encoded:
            executor = executor.skipping(self._encoder[0], encoded)
        elif cache.source:
            executor = executor.also_returning(self._encoder[1])
        outputs = executor.run(inputs, first_sample, watch)
        if cache.source and not encoded:
            encoded = dict(zip(self._encoder[1], outputs[count:], strict=True))
        logits = outputs[0]
        if not has_cache(program) and np.shape(logits)[:-1] != (len(ids), length + padding):
            raise ModelError(f"the model is no language model: it gives {np.shape(logits)}, not logits for each token")
        return logits[:, : logits.shape[1] - padding][:, -keep:], tuple(outputs[1:count]), encoded

    def step_rows(
        self, ids: Array, is_token: Array, cache: KVCache, keep: int, first_sample: int, watch: Watcher
    ) -> tuple[Array, KVCache]:
        """As `step`, but each row runs alone and without its padding. A row that is too short gets zeros first."""
        rows = cache.rows or tuple(
            KVCache(cache.tokens, tuple(x[row : row + 1] for x in cache.tensors), cache.bits // len(ids))
            for row in range(len(cache.tensors[0]) if cache.tensors else len(ids))
        )
        if len(rows) != len(ids):
            raise OperandError("the cache comes from another program, or a batch of another size")
        parts, longer = [], []
        for number, (row, kept, own) in enumerate(zip(ids, is_token, rows, strict=True)):
            count = min(keep, int(kept.sum()))
            logits, own = self.step(row[kept][None], own, count, first_sample + number, watch)
            parts.append(np.pad(logits, ((0, 0), (keep - count, 0), (0, 0))))
            longer.append(own)
        tokens, bits = max(own.tokens for own in longer), sum(own.bits for own in longer)
        return np.concatenate(parts), KVCache(tokens, (), bits, tuple(longer))
