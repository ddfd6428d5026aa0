"""Hypothesis strategies that damage a file's bytes, or the document that was parsed from them."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from hypothesis import strategies as st

# Bytes that mean something to a text format or to a decoder, which a random byte seldom hits.
_TELLING = (b"\0", b"\xff", b"\n", b"\r", b" ", b"\t", *(bytes([mark]) for mark in b"\"',;:-.#[]{}&*!e09"))
_HUGE = (b"65536", b"2147483648", b"99999999999", b"18446744073709551616", b"1e999", b"9" * 5000)
_STRANGERS = (None, True, 0, -1, 2**31, 10**30, 0.5, float("inf"), float("nan"), "", "text", [], [[]], [1, "a"], {})


@st.composite
def _once(draw: st.DrawFn, data: bytes) -> bytes:
    kind = draw(st.sampled_from(("cut", "flip", "insert", "delete", "repeat", "lines", "huge")))
    if kind == "insert" or not data:
        place = draw(st.integers(0, len(data)))
        return data[:place] + draw(st.sampled_from(_TELLING) | st.binary(min_size=1, max_size=8)) + data[place:]
    if kind == "lines":
        lines = data.splitlines(keepends=True)
        line = draw(st.integers(0, len(lines) - 1))
        lines[line] *= draw(st.sampled_from((0, 2, 50)))
        return b"".join(lines)
    if kind == "huge" and (numbers := list(re.finditer(rb"[0-9]+", data))):
        number = numbers[draw(st.integers(0, len(numbers) - 1))]
        return data[: number.start()] + draw(st.sampled_from(_HUGE)) + data[number.end() :]
    # Hypothesis prefers small integers, and so the head of a file. An archive's directory is at its tail.
    start = draw(st.integers(0, len(data) - 1))
    start = draw(st.sampled_from((start, len(data) - 1 - start, start * 7919 % len(data))))
    if kind == "cut":
        return data[:start]
    if kind in ("delete", "repeat"):
        stop = start + draw(st.integers(1, 16))
        return data[:start] + data[start:stop] * (0 if kind == "delete" else 2) + data[stop:]
    return data[:start] + bytes([data[start] ^ 1 << draw(st.integers(0, 7))]) + data[start + 1 :]


@st.composite
def damaged(draw: st.DrawFn, data: bytes, most: int = 3) -> bytes:
    """`data` after one to `most` accidents: cut short, a bit flipped, bytes or a line added, lost or repeated, or a
    number made huge."""
    for _ in range(draw(st.integers(1, most))):
        data = draw(_once(data))
    return data


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Every (container, key) in a document."""
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def damaged_document(draw: st.DrawFn, document: Any) -> Any:
    """A copy of a parsed JSON or YAML document with one value, or the whole, removed or swapped for a stranger."""
    holder = [copy.deepcopy(document)]
    places = list(_places(holder))
    container, key = places[draw(st.sampled_from(range(len(places))))]
    if container is not holder and draw(st.integers(0, 3)) == 3:
        del container[key]
    else:
        others = [other for other in _STRANGERS if repr(other) != repr(container[key])]
        container[key] = copy.deepcopy(draw(st.sampled_from(others)))
    return holder[0]
