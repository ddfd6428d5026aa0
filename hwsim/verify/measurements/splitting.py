"""Kernels that find the words of a dump and the cells of a table, in text that ends with a line feed.

Each fills its arrays as far as they go, returns how many it found, and leaves in `state` where to go on.
"""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import kernel
from hwsim.verify.measurements.limits import MAX_WORDS

# The fields of `state`. COMMENT is the line on which an open /* began, or 0.
POSITION, LINE, ADDRESS, COMMENT, PROBLEM, CELLS = range(6)
BAD_ADDRESS, HUGE_ADDRESS, OPEN_QUOTE, WRONG_WIDTH = range(1, 5)

_TAB, _FEED, _RETURN, _SPACE, _QUOTE, _HASH, _STAR, _SLASH, _AT, _UNDERSCORE = b'\t\n\r "#*/@_'
_LOWER_X, _ZERO, _UPPER_A, _UPPER_Z = b"x0AZ"
_HEX_DIGITS = np.array([int(chr(c), 16) if chr(c) in "0123456789abcdefABCDEF" else -1 for c in range(256)], np.int8)


@kernel
def split_words(
    text: Array, state: Array, separator: int, starts: Array, ends: Array, lines: Array, addresses: Array
) -> int:
    """`separator` parts words as white space does."""
    at, line, address, comment, count = state[POSITION], state[LINE], state[ADDRESS], state[COMMENT], 0
    while at < len(text) and count < len(starts):
        c = text[at]
        at += 1
        if c <= _SPACE and (c == _SPACE or _TAB <= c <= _RETURN):
            if c == _FEED or (c == _RETURN and text[at] != _FEED):
                line += 1
        elif comment:
            if c == _STAR and text[at] == _SLASH:
                at, comment = at + 1, 0
        elif c == _HASH or (c == _SLASH and text[at] == _SLASH):
            while text[at] != _FEED and text[at] != _RETURN:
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
            if at - start > 3 and text[start + 1] == _ZERO and text[start + 2] | 32 == _LOWER_X:
                start += 2
            address, problem = 0, BAD_ADDRESS if at == start + 1 else 0
            for k in range(start + 1, at):
                digit = int(_HEX_DIGITS[text[k]])
                if digit >= 0:
                    address = min(16 * address + digit, MAX_WORDS)
                elif text[k] != _UNDERSCORE:
                    problem = BAD_ADDRESS
            if problem or address == MAX_WORDS:
                state[PROBLEM] = problem if problem else HUGE_ADDRESS
                break
    state[POSITION], state[LINE], state[ADDRESS], state[COMMENT] = at, line, address, comment
    return count


@kernel
def split_cells(
    text: Array, state: Array, layout: Array, starts: Array, ends: Array, lines: Array, addresses: Array
) -> int:
    """The cells of the columns from `low` up to `high`, without quotes or padding. A space stands for any blanks."""
    delimiter, first_line, width, low, high = layout[0], layout[1], layout[2], layout[3], layout[4]
    at, line, address, count = state[POSITION], state[LINE], state[ADDRESS], 0
    other = _TAB if delimiter == _SPACE else delimiter
    while at < len(text) and count + high - low <= len(starts):
        c, cells, filled, is_quoted = text[at], 0, 0, False
        # A spreadsheet's #N/A or #DIV/0! is a bad cell, and no comment.
        is_comment = c == _HASH and not _UPPER_A <= text[at + 1] <= _UPPER_Z
        if line < first_line or is_comment or (c == _SLASH and text[at + 1] == _SLASH):
            while text[at] != _FEED and text[at] != _RETURN:
                at += 1
        else:
            while True:
                while text[at] == _SPACE or (text[at] == _TAB and delimiter != _TAB):
                    at += 1
                start, c = at, text[at]
                while c != _FEED and c != _RETURN and (is_quoted or (c != delimiter and c != other)):
                    if c == _QUOTE and text[start] == _QUOTE:
                        is_quoted = not is_quoted
                    at += 1
                    c = text[at]
                end = at
                while end > start and (text[end - 1] == _SPACE or text[end - 1] == _TAB):
                    end -= 1
                if end - start > 1 and text[start] == _QUOTE and text[end - 1] == _QUOTE:
                    start, end = start + 1, end - 1
                    while start < end and text[start] == _SPACE:
                        start += 1
                    while start < end and text[end - 1] == _SPACE:
                        end -= 1
                    if width == 1 and cells == 0:  # The only way to write an empty cell in a single column.
                        filled = 1
                if low <= cells < high:
                    k = count + cells - low
                    starts[k], ends[k], lines[k], addresses[k] = start, end, line, address + cells - low
                cells += 1
                if end > start:
                    filled = cells
                if c in (_FEED, _RETURN):
                    break
                at += 1
        if filled:
            cells = filled if delimiter == _SPACE else cells
            if is_quoted or cells < width or filled > width:
                state[PROBLEM], state[CELLS] = OPEN_QUOTE if is_quoted else WRONG_WIDTH, max(filled, min(cells, width))
                break
            count, address = count + high - low, address + high - low
        at += 2 if text[at] == _RETURN and text[at + 1] == _FEED else 1
        line += 1
    state[POSITION], state[LINE], state[ADDRESS] = at, line, address
    return count
