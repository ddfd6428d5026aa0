"""Counter-based random numbers: a draw depends on its key and position, never on earlier draws."""

import hashlib
import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.modes import NOISE_BITS


def stream_key(*parts: int | str) -> int:
    """A 64-bit key for the stream named by, say, a seed, a layer and a sample."""
    name = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def hashed(key: int, shape: tuple[int, ...], first: int = 0) -> NDArray[np.uint64]:
    """The hash of each position from `first` on."""
    return hashed_at(key, np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(first % (1 << 64))).reshape(shape)


def hashed_at(key: int, positions: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64 (Steele, Lea and Flood, 2014), evaluated at any positions."""
    state = (positions.astype(np.uint64).ravel() + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(state ^ (state >> np.uint64(31))).reshape(positions.shape)


def rounding_noise(
    key: int, shape: tuple[int, ...], random_bits: int = NOISE_BITS, first: int = 0
) -> NDArray[np.int64]:
    """Uniform NOISE_BITS-bit integers, of which only the top `random_bits` vary, from position `first` on."""
    drawn = (hashed(key, shape, first) >> np.uint64(64 - random_bits)).astype(np.int64)
    return np.asarray(drawn << (NOISE_BITS - random_bits))


class Keyed(Protocol):
    def keys(self, shape: tuple[int, ...]) -> NDArray[np.int64]:
        """The key of each element's own stream."""


class GivenKeys(NamedTuple):
    """Keys that are known already, such as those of an export."""

    patterns: NDArray[Any]

    def keys(self, shape: tuple[int, ...]) -> NDArray[np.int64]:
        return np.broadcast_to(self.patterns.astype(np.uint64).view(np.int64), shape)


class Noise(NamedTuple):
    """Draws for stochastic rounding. Index i on the first axis is sample first_sample + i."""

    key: int
    first_sample: int

    def of_shape(self, shape: tuple[int, ...]) -> NDArray[np.int64]:
        return rounding_noise(self.key, shape, first=self.first_sample * math.prod(shape[1:]))

    def keys(self, shape: tuple[int, ...]) -> NDArray[np.int64]:
        """The key of each element's own stream, as a signed pattern, for elements that need many draws."""
        return hashed(self.key, shape, self.first_sample * math.prod(shape[1:])).view(np.int64)
