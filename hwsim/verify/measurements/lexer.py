"""Kernels that find the words of a dump, tell how each is spelt, and turn digits into bits or integers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import kernel
from hwsim.verify.measurements.contents import MAX_WORDS
from hwsim.verify.words import MAX_WORD_BITS

# A word's kind. Without the rest of the file, 0b10 may be four hex digits, and 0x10 may have an unknown one.
PLAIN, BLANK, LIKE_HEX, LIKE_BINARY, BASED_BINARY, BASED_OCTAL, BASED_DECIMAL, BASED_HEX = range(8)
KINDS = 8
# Its traits. GROUPED is a point or comma that could also mark thousands; BARE_EXPONENT is 1e5, which could be hex;
# SUFFIXED is 0Ah, as SignalTap writes hex.
BIT, DIGIT, LETTER, UNKNOWN, MALFORMED, NEGATIVE, PADDED, SIGNED = (1 << n for n in range(8))
POINT, COMMA, REAL, BARE_EXPONENT, GROUPED, UNGROUPED, WHOLE, SUFFIXED = (1 << n for n in range(8, 16))
MAX_INT64_DIGITS = 18

_FULL = 10 ** (MAX_INT64_DIGITS - 1)
_PLUS, _COMMA, _MINUS, _POINT, _ZERO, _NINE, _TICK, _UNDERSCORE = b"+,-.09'_"
_A, _B, _D, _E, _F, _H, _I, _N, _O, _S, _X = b"abdefhinosx"
_UNKNOWN_DIGIT, _NO_DIGIT = 16, 17
_VALUES = np.full(256, _NO_DIGIT, np.uint8)
_VALUES[list(b"0123456789abcdefABCDEFxXzZ?")] = [*range(16), *range(10, 16), *[_UNKNOWN_DIGIT] * 5]
_TRAITS = np.array([BIT] * 2 + [DIGIT] * 8 + [LETTER] * 6 + [UNKNOWN, MALFORMED], np.uint8)[_VALUES]


@kernel
def describe(
    text: Array, starts: Array, ends: Array, firsts: Array, kinds: Array, traits: Array, digits: Array, extents: Array
) -> int:
    """Find each word's kind and traits. `firsts` is where its digits begin, after any sign or prefix.

    An extent is a Verilog literal's size (0 without one), or the power of ten of a decimal's last digit.
    """
    for i in range(len(starts)):
        at, end, kind, marks, extent = starts[i], ends[i], PLAIN, 0, 0
        if end - at > 1 and text[end - 1] | 32 == _H:
            for k in range(at, end - 1):
                marks |= int(_TRAITS[text[k]])
            if not marks & MALFORMED:
                firsts[i], kinds[i], traits[i], digits[i], extents[i] = at, BASED_HEX, marks | SUFFIXED, end - at - 1, 0
                continue
            marks = 0
        if end - at > 1 and (text[at] == _MINUS or text[at] == _PLUS):
            marks = NEGATIVE if text[at] == _MINUS else 0
            at += 1
        if end - at > 1 and text[at] == _ZERO:
            marks |= PADDED
            if end - at > 2 and (text[at + 1] | 32 == _X or text[at + 1] | 32 == _B):
                kind, at = LIKE_HEX if text[at + 1] | 32 == _X else LIKE_BINARY, at + 2
        seen, count = 0, end - at
        for k in range(at, end):
            seen |= int(_TRAITS[text[k]])
        if seen & MALFORMED:
            k = at
            while kind == PLAIN and k < end and _ZERO <= text[k] <= _NINE:
                extent, k = min(10 * extent + text[k] - _ZERO, MAX_WORD_BITS + 1), k + 1
            if kind == PLAIN and k + 2 < end and text[k] == _TICK and (extent or k == at):
                if text[k + 1] | 32 == _S:
                    marks, k = marks | SIGNED, k + 1
                base = text[k + 1] | 32
                if base in (_H, _B, _D, _O):
                    kind = BASED_HEX if base == _H else BASED_BINARY if base == _B else BASED_OCTAL
                    kind, at = BASED_DECIMAL if base == _D else kind, k + 2
            else:
                extent = 0
            seen, count = 0, 0
            for k in range(at, end):
                if text[k] != _UNDERSCORE:
                    seen, count = seen | int(_TRAITS[text[k]]), count + 1
            if count == 0:
                seen = MALFORMED
        if kind == LIKE_BINARY and seen & (DIGIT | LETTER):
            kind, at, count, seen = PLAIN, at - 2, count + 2, seen | BIT | LETTER
        elif kind == PLAIN and seen & ~UNKNOWN == 0:
            kind = BLANK
        elif kind == PLAIN and seen & (LETTER | MALFORMED):
            k, before, after, mark = at, 0, 0, 0
            while k < end:
                if _ZERO <= text[k] <= _NINE:
                    before, after = (before, after + 1) if mark else (before + 1, 0)
                elif mark == 0 and (text[k] == _POINT or text[k] == _COMMA):
                    mark = POINT if text[k] == _POINT else COMMA
                else:
                    break
                k += 1
            exponent, sign, has_exponent = 0, 0, k + 1 < end and text[k] | 32 == _E
            if has_exponent:
                k += 1
                if k + 1 < end and (text[k] == _MINUS or text[k] == _PLUS):
                    sign, k = -1 if text[k] == _MINUS else 1, k + 1
                while k < end and _ZERO <= text[k] <= _NINE:
                    exponent, k = min(10 * exponent + text[k] - _ZERO, 9999), k + 1
            if k == end and before + after:
                extent = max((-exponent if sign < 0 else exponent) - after, -9999)
                seen = DIGIT | mark | (REAL if mark or sign else BARE_EXPONENT)
                if mark:
                    is_grouped = after == 3 and 0 < before <= 3 and text[at] != _ZERO and not has_exponent
                    seen |= GROUPED if is_grouped else UNGROUPED
            elif end - at == 3:
                first, second, third = text[at] | 32, text[at + 1] | 32, text[at + 2] | 32
                if (first == _N and second == _A and third == _N) or (first == _I and second == _N and third == _F):
                    seen = REAL
        elif kind == PLAIN:
            # Only a float prints as -0, and an integer would lose the sign.
            seen |= REAL if marks == NEGATIVE and count == 1 and text[at] == _ZERO else WHOLE
        firsts[i], kinds[i], traits[i], digits[i], extents[i] = at, kind, marks | seen, count, extent
    return 0


@kernel
def fill_patterns(
    text: Array, firsts: Array, ends: Array, steps: Array, widths: Array, addresses: Array, rows: Array, unknown: Array
) -> int:
    """Digits of `steps` bits, 1 or 4, into rows of bytes; 0 passes over a word. Returns the first too wide, or -1.

    `unknown` may have no rows if no digit is unknown. As in Verilog, a leading x stands for all the bits above.
    """
    for i in range(len(firsts)):
        step, width, row, k, first = int(steps[i]), widths[i], addresses[i], ends[i], firsts[i]
        if step == 0:
            continue
        value = 0
        for column in range(rows.shape[1] - 1, -1, -1):
            byte, mask, shift = 0, 0, 0
            while shift < 8 and k > first:
                k -= 1
                if _VALUES[text[k]] != _NO_DIGIT:
                    value = int(_VALUES[text[k]])
                    byte |= (value & 15) << shift
                    mask |= (value >> 4) * ((1 << step) - 1) << shift
                    shift += step
            if byte >> max(min(width, 8), 0):
                return i
            rows[row, column], width = byte, width - 8
            if len(unknown):
                unknown[row, column] = (mask | 255 << shift) & 255 if value == _UNKNOWN_DIGIT else mask
        while k > first:
            k -= 1
            if _VALUES[text[k]] & 15 and text[k] != _UNDERSCORE:
                return i
    return -1


@kernel
def fill_integers(text: Array, firsts: Array, ends: Array, traits: Array, integers: Array) -> int:
    """The first MAX_INT64_DIGITS digits of each decimal, whatever its point and exponent."""
    for i in range(len(firsts)):
        number = 0
        for k in range(firsts[i], ends[i]):
            if _ZERO <= text[k] <= _NINE and number < _FULL:
                number = 10 * number + text[k] - _ZERO
            elif text[k] | 32 == _E:
                break
        integers[i] = -number if traits[i] & NEGATIVE else number
    return 0


# The fields of the splitter's `state`. COMMENT is the line on which an open /* began, or 0.
POSITION, LINE, ADDRESS, COMMENT, PROBLEM = range(5)
BAD_ADDRESS, HUGE_ADDRESS = 1, 2
_TAB, _FEED, _RETURN, _SPACE, _HASH, _STAR, _SLASH, _AT = b"\t\n\r #*/@"


@kernel
def split_words(
    text: Array, state: Array, separator: int, starts: Array, ends: Array, lines: Array, addresses: Array
) -> int:
    """Find as many words as the arrays hold, return their count, and leave in `state` where to go on.

    The text ends with a line feed. `separator` parts words as white space does.
    """
    at, line, address, comment, count = state[POSITION], state[LINE], state[ADDRESS], state[COMMENT], 0
    while at < len(text) and count < len(starts):
        c = text[at]
        at += 1
        if c <= _SPACE and (c == _SPACE or _TAB <= c <= _RETURN):
            if c == _FEED:
                line += 1
        elif comment:
            if c == _STAR and text[at] == _SLASH:
                at, comment = at + 1, 0
        elif c == _HASH or (c == _SLASH and text[at] == _SLASH):
            while text[at] != _FEED:
                at += 1
        elif c == _SLASH and text[at] == _STAR:
            at, comment = at + 1, line
        elif c != separator:
            start, following = at - 1, text[at]
            while following > _SLASH or (following > _HASH and following != _SLASH and following != separator):
                at += 1
                following = text[at]
            if c != _AT:
                starts[count], ends[count], lines[count], addresses[count] = start, at, line, address
                count, address = count + 1, address + 1
                continue
            if at - start > 3 and text[start + 1] == _ZERO and text[start + 2] | 32 == _X:
                start += 2
            address, problem = 0, BAD_ADDRESS if at == start + 1 else 0
            for k in range(start + 1, at):
                digit = int(_VALUES[text[k]])
                if digit < _UNKNOWN_DIGIT:
                    address = min(16 * address + digit, MAX_WORDS)
                elif text[k] != _UNDERSCORE:
                    problem = BAD_ADDRESS
            if problem or address == MAX_WORDS:
                state[PROBLEM] = problem if problem else HUGE_ADDRESS
                break
    state[POSITION], state[LINE], state[ADDRESS], state[COMMENT] = at, line, address, comment
    return count


SHORT_BYTES = 1 << 15


def is_worth_compiling(compiled: Any, text: bytes) -> bool:
    return len(text) > SHORT_BYTES or bool(compiled.signatures)


def run(compiled: Callable[..., int], text: bytes, *arguments: object) -> int:
    """Run a kernel, or its Python source if the text is too short to be worth waiting for the compiler.

    The kernel must call no other, and keep its integers within int64, so that both ways give the same.
    """
    if is_worth_compiling(compiled, text):
        return compiled(np.frombuffer(text, np.uint8), *arguments)
    # Memory views give Python's integers, which are quicker than numpy's and do not wrap at 8 bits.
    views = (argument.data if isinstance(argument, np.ndarray) else argument for argument in arguments)
    return int(compiled.py_func(text, *views))  # type: ignore[attr-defined]
