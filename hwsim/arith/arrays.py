"""Taking in users' arrays without changing a value, and pointing at a bad element."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import OperandError, first_line

Array = NDArray[Any]


def as_numbers(x: object, what: str) -> Array:
    """A numpy array of the real numbers in an array, a torch tensor or nested lists."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if x.is_quantized or x.layout != torch.strided:
            raise OperandError(f"{what} is a quantized or sparse torch tensor; pass its plain values")
        if x.is_meta:
            raise OperandError(f"{what} is on torch's meta device, and so has no values")
        tensor = x.detach().cpu()
        x = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy(force=True)
    elif hasattr(x, "dequantize"):
        raise OperandError(f"{what} takes plain numbers; pass the {type(x).__name__}'s .dequantize() or its .values")
    try:
        array = np.asarray(x)
    except (ValueError, TypeError) as error:
        raise OperandError(f"{what} is not an array of numbers: {first_line(error)}") from error
    if array.dtype.type.__module__ == "ml_dtypes" and "complex" not in array.dtype.name:
        return array.astype(np.int16 if "int" in array.dtype.name else np.float32)
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    is_big_integers = array.dtype.kind == "O" and all(isinstance(v, int | np.integer) for v in array.flat)
    if array.dtype.kind not in "iuf" and not is_big_integers:
        raise OperandError(f"{what} must hold real numbers, not {array.dtype}")
    return array


def as_float64(x: Array) -> Array:
    """Where float64 cannot hold a number, its odd neighbour: rounding that again is like rounding once."""
    if x.dtype == np.float64:
        return x
    if x.dtype.kind == "O":
        limit = int(np.finfo(np.float64).max)
        x = np.array([max(-limit, min(int(n), limit)) for n in x.flat], object).reshape(x.shape)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        if x.dtype.kind != "O" and (x.itemsize < 8 or (x.dtype.kind != "f" and not (np.abs(wide) >= 2**53).any())):
            return wide
        exact, rounded = (x, wide) if x.dtype.kind == "f" else (x.astype(object), wide.astype(object))
        neighbour = np.nextafter(wide, np.where(exact > rounded, np.inf, -np.inf))
    return np.where(((exact > rounded) | (exact < rounded)) & (wide.view(np.int64) & 1 == 0), neighbour, wide)


def with_axes(x: Array, ndim: int) -> Array:
    """x with axes of length 1 in front, as broadcasting would add them."""
    return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def locate(bad: Array, array: Array, what: str) -> str:
    """Words such as 'a[2, 5] = 200' for the first element that `bad` marks."""
    index = np.unravel_index(np.argmax(bad), np.shape(bad))
    subscript = f"[{', '.join(str(i) for i in index)}]" if index else ""
    return f"{what}{subscript} = {array[index]}"


def as_integers(x: Array, low: int, high: int, fraction_bits: int = 0) -> tuple[Array, Array | None]:
    """x in units of 2**-fraction_bits, and a mask of the elements that are no integer in [low, high]."""
    if x.dtype.kind == "f":
        with np.errstate(over="ignore", under="ignore"):
            wide = x.astype(np.promote_types(x.dtype, np.float64))
            scaled = np.rint(np.ldexp(wide, fraction_bits))
            # high + 1 is exact in float64 even for a 64-bit register; high is not.
            fits = (np.ldexp(scaled, -fraction_bits) == wide) & (scaled >= low) & (scaled < high + 1)
        return (scaled.astype(np.int64), None) if fits.all() else (x, ~fits)
    if fraction_bits:
        exact = np.atleast_1d(x).astype(object)
        scaled = exact << fraction_bits if fraction_bits > 0 else exact >> -fraction_bits
        fits = (scaled >= low) & (scaled <= high) & (exact % (1 << max(-fraction_bits, 0)) == 0)
        return (scaled.astype(np.int64).reshape(x.shape), None) if fits.all() else (x, ~fits.reshape(x.shape))
    if x.size and (int(x.min()) < low or int(x.max()) > high):
        return x, np.asarray((x < low) | (x > high), bool)
    return (x if x.dtype.kind == "i" else x.astype(np.int64)), None


def integer_dtype(low: int, high: int, least_bytes: int = 1) -> np.dtype[Any]:
    """The narrowest signed type that holds the range."""
    size = next(n for n in (1, 2, 4, 8) if n >= least_bytes and max(~low, high) < 1 << (8 * n - 1))
    return np.dtype(f"i{size}")


def pattern_dtype(bits: int) -> np.dtype[Any]:
    """The narrowest unsigned type that holds the bits."""
    return np.dtype(f"u{next(n for n in (1, 2, 4, 8) if bits <= 8 * n)}")


def bit_patterns(integers: Array, bits: int) -> Array:
    """Two's-complement patterns, in the narrowest unsigned type."""
    patterns = np.asarray(integers).astype(pattern_dtype(bits))
    patterns &= (1 << bits) - 1
    return patterns
