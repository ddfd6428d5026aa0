"""Counter-based random numbers: a draw depends on its key and position, never on earlier draws."""

import hashlib
import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.modes import NOISE_BITS
from hwsim.arith.series import LN_2, LOG, SQRT_HALF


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


def rare_events(keys: NDArray[Any], length: int, chance: float) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each key has a stream of so many trials. Return the stream and the trial of each success.

    It draws the gaps between successes, so the cost is theirs and not that of the trials.
    """
    streams, last = np.arange(len(keys) * bool(chance and length)), np.full(len(keys), -1.0)
    found, drawn, expected = [np.zeros((2, 0), np.int64)], 0, length * chance
    log_of_a_miss = (
        -math.inf if chance == 1 else _log(1 - chance) if chance > 0.25 else _log_ratio(-chance / (2 - chance))
    )
    while len(streams):
        count = int(expected + 2 * math.sqrt(expected)) + 1
        bits = hashed_at(0, keys[streams, None].astype(np.uint64) + np.arange(drawn, drawn + count, dtype=np.uint64))
        uniform = np.ldexp((bits >> np.uint64(11)) + 1.0, -53)
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            trials = last[streams, None] + np.cumsum(np.floor(_log(uniform) / log_of_a_miss) + 1, 1)
        inside = np.nonzero(trials < length)
        found.append(np.stack([streams[inside[0]], trials[inside].astype(np.int64)]))
        last[streams], drawn = trials[:, -1], drawn + count
        streams = streams[trials[:, -1] < length]
    stream, trial = np.concatenate(found, 1)
    return stream, trial


def _log(x: Any) -> Any:
    """Our own, since libm's last bit differs between machines."""
    fraction, exponent = np.frexp(x)
    is_low = fraction < SQRT_HALF
    fraction = np.ldexp(fraction, is_low.astype(np.int32))
    return (exponent - is_low) * LN_2 + _log_ratio((fraction - 1) / (fraction + 1))


def _log_ratio(z: Any) -> Any:
    """ln((1 + z) / (1 − z)), for a small z."""
    return z * np.polynomial.polynomial.polyval(z * z, LOG)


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
