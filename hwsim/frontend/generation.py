"""The KV cache, token sampling and input checks of text generation."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.arith.random import hashed, stream_key
from hwsim.engine.backend import Backend
from hwsim.errors import DataError, OperandError

_UNIFORM_BITS = 53


@dataclass(frozen=True, eq=False)
class KVCache:
    """The keys and values of `tokens` tokens. No call changes it, so a text can be continued in several ways."""

    tokens: int
    tensors: tuple[Array, ...]
    bits: int
    """The cache's size for all of its samples, with scales and zero points."""


@dataclass(frozen=True)
class Sampler:
    """Picks the next token, greedily at temperature 0. A draw depends only on the seed, sample and position."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise OperandError(f"temperature must be 0 or a positive number, not {self.temperature}")
        is_count = self.top_k is None or (hasattr(self.top_k, "__index__") and self.top_k >= 1)
        if not (is_count and 0 < self.top_p <= 1):
            raise OperandError("top_k must be a whole number from 1, and top_p above 0 and at most 1")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise OperandError("top_k and top_p do nothing at temperature 0; set a temperature to sample")

    def choose(self, backend: Backend, logits: Array, sample: int, position: int) -> int:
        if not np.isfinite(best := logits.max()):
            raise DataError(f"the logits for position {position} hold {best}; the report counts overflows by layer")
        if not self.temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            scaled = ((logits[order].astype(np.float64) - best) / self.temperature).astype(np.float32)
        # The backend's softmax, and a running sum, give the same bits on any CPU.
        shares = np.cumsum(backend.softmax(scaled[None])[0], dtype=np.float64)
        kept = shares[np.searchsorted(shares, self.top_p * shares[-1])]
        drawn = int(hashed(stream_key("token", self.seed, sample), (1,), position)[0]) >> (64 - _UNIFORM_BITS)
        return int(order[np.searchsorted(shares, math.ldexp(drawn, -_UNIFORM_BITS) * kept)])


def checked_ids(ids: Any) -> Array:
    """Token ids as an array of shape (samples, tokens)."""
    array = np.atleast_2d(as_numbers(ids, "input_ids"))
    if not array.size:
        raise DataError("input_ids is empty; a text starts with at least one token")
    if array.dtype.kind not in "iu" or array.ndim != 2:
        raise OperandError(f"input_ids must be integers of shape (samples, tokens), not {array.dtype} {array.shape}")
    return array.astype(np.int64)


def check_fits(before: int, added: int, context: int | None) -> None:
    if context is not None and before + added > context:
        tokens = f"{before:,} tokens and {added:,} more" if before else f"{added:,} tokens"
        raise OperandError(f"{tokens} do not fit the model's context of {context:,}")


def without_padding_mask(kwargs: dict[str, Any]) -> dict[str, Any]:
    """No token attends to what follows it, so padding on the right needs no mask."""
    if (mask := kwargs.get("attention_mask")) is not None:
        is_token = np.atleast_2d(as_numbers(mask, "attention_mask")) != 0
        if is_token.ndim != 2 or (is_token[:, 1:] > is_token[:, :-1]).any():
            raise OperandError("attention_mask may only hide padding on the right; pad there, or run one text a call")
    return {name: value for name, value in kwargs.items() if name not in ("attention_mask", "use_cache")}
