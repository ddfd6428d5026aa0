"""NVDLA v1's fp16 MAC cell and accumulator (github.com/nvdla/hw, branch nvdlav1), as a PE in Python.

The cell shifts each product's two carry-save words separately, so its result depends on the Booth coding and on the
compressor tree. This is the repository's own tree, NV_DW02_tree.
"""

from collections.abc import Sequence

Float48 = tuple[int, int]
"""An exponent E and a 40-bit two's complement significand, worth significand · 2^(E − 101)."""
_NAN_EXPONENT, _FP32_INFINITY, _FP16_INFINITY = 255, 0x7F800000, 0x7C00
_ZERO_EXPONENT = -128
"""The chip has 0, which is below all of its sums. This is below any c as well."""
_BOOTH_DIGITS = (0, 1, 1, 2, -2, -1, -1, 0)
_ROW_BIASES = 0x55550000
"""What the eight Booth rows carry in place of sign extension."""


def _full_adders(x: int, y: int, z: int, bits: int) -> tuple[int, int]:
    return x ^ y ^ z, ((x & y | x & z | y & z) << 1) % (1 << bits)


def _nearest_away(x: int, shift: int) -> int:
    magnitude = (abs(x) + (1 << (shift - 1))) >> shift
    return -magnitude if x < 0 else magnitude


def _normalized(x: int, bits: int) -> tuple[int, int]:
    """Shift x up until it fills so many bits of two's complement. Return it with the length of the shift."""
    places = bits - 1 - max(x, ~x).bit_length()
    return x << places, places


def _booth_half(data: int, weight: int) -> tuple[int, int]:
    """Compress four Booth rows to two words. A negative row is a ones' complement, and the next row adds its 1."""
    sums = carries = missing = 0
    for place in range(0, 8, 2):
        digit = _BOOTH_DIGITS[weight >> place & 7]
        row = (digit * data - (digit < 0) + (1 << 16)) << place | missing
        missing = (digit < 0) << place
        sums, carries = _full_adders(sums, carries, row, 24) if place > 2 else (carries, row)
    return _full_adders(sums, carries, missing, 24)


def _exponent(code: int) -> int:
    """The cell's exponents have radix 16. The field's two low bits shift the significand instead."""
    return code >> 12 & 7


def _significand(code: int) -> int:
    field, fraction = code >> 10 & 31, code & 1023
    return (1024 + fraction if field else fraction << 1) << (field & 3)


def _aligned_product(a: int, b: int, shift: int) -> int:
    """Each of the two carry-save words is floored. A negative product has its Booth digits inverted."""
    data, weight = _significand(a), _significand(b) << 1
    weight = ~weight if (a ^ b) >> 15 else weight
    low, high = _booth_half(data, weight), _booth_half(data, weight >> 8)
    sums, carries = _full_adders(low[0], low[1], high[0] << 8, 32)
    sums, carries = _full_adders(sums, carries, high[1] << 8, 32)
    return (sums >> shift) + (carries >> shift) - (_ROW_BIASES >> shift)


def _added(x: Float48, y: Float48) -> Float48:
    """The accumulator adds with two guard bits and a sticky one, and rounds ties away from zero."""
    top, total = max(x[0], y[0]), 0
    for exponent, significand in (x, y):
        shift = top - exponent
        lost = (significand >> max(shift - 40, 0)) % (1 << min(max(shift - 2, 0), 38))
        total += (significand << 2 >> shift) << 1 | (lost != 0)
    if total == 0:
        return _ZERO_EXPONENT, 0
    total, places = _normalized(total, 44)
    significand, more = _normalized(_nearest_away(total, 4), 41)
    return top + 2 - places - more, significand >> 1


class NvdlaFp16:
    """Takes 64 products a step. The state is the accumulator; a NaN has its fp32 code in the significand's place."""

    @staticmethod
    def start(code: int) -> Float48:
        """The chip always starts at 0. Any other c is loaded exactly."""
        field, fraction = code >> 23 & 255, code & 0x7FFFFF
        if field == 255:
            return _NAN_EXPONENT, code
        magnitude = (fraction + (1 << 23) if field else fraction << 1) << 15
        return field - 64 if magnitude else _ZERO_EXPONENT, -magnitude if code >> 31 else magnitude

    @staticmethod
    def step(state: Float48, a: Sequence[int], b: Sequence[int]) -> Float48:
        """Pairs with a zero take no part, and an infinite operand counts as 65536."""
        if state[0] == _NAN_EXPONENT:
            return state
        top = total = a_nan = b_nan = 0
        for k in range(len(a)):
            x, w = a[k], b[k]
            a_nan = a_nan or (x if x & 0x7FFF > _FP16_INFINITY else 0)
            b_nan = b_nan or (w if w & 0x7FFF > _FP16_INFINITY else 0)
            if x & 0x7FFF and w & 0x7FFF:
                top = max(top, _exponent(x) + _exponent(w))
        if nan := b_nan or a_nan:
            return _NAN_EXPONENT, (nan >> 15) << 31 | _FP32_INFINITY | nan & 1023
        for k in range(len(a)):
            x, w = a[k], b[k]
            shift = 4 * (top - _exponent(x) - _exponent(w))
            if x & 0x7FFF and w & 0x7FFF and shift < 32:
                total += _aligned_product(x, w, shift)
        # The accumulator reads 36 of the cell's 38 bits.
        significand, places = _normalized((total + (1 << 35)) % (1 << 36) - (1 << 35), 40)
        return _added(state, (4 * top + 51 - places if total % (1 << 38) else _ZERO_EXPONENT, significand))

    @staticmethod
    def finish(state: Float48) -> int:
        """Round to fp32, with ties away from zero."""
        exponent, significand = state
        if exponent == _NAN_EXPONENT or significand == 0:
            return significand
        field = max(exponent + 63, 0)  # The significand's leading bit adds 1 to it.
        return (significand < 0) << 31 | (field << 23) + _nearest_away(abs(significand), field - exponent - 48)
