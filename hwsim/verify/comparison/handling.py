"""Right numbers that were handled wrongly: reordered, shifted, or read with another sign or byte order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.comparison.pair import Finding, Pair, spaced
from hwsim.verify.words import Packing, Word

_SAMPLE, _PROBES, _LEAST_MISMATCHES = 4096, 12, 3
_MOST_AXES = 5


class Guess(NamedTuple):
    kind: str
    text: str
    predict: Callable[[Array], Array]
    """What the file would hold at these flat positions."""
    details: dict[str, Any] = {}  # noqa: RUF012


def mishandling(pair: Pair) -> Finding | None:
    """The guess that accounts for most mismatches."""
    wrong = pair.positions[pair.wrong]
    if len(wrong) < _LEAST_MISMATCHES:
        return None
    everywhere = pair.positions.reshape(-1) if pair.known is None else pair.positions[pair.known]
    mismatches, known = len(wrong), len(everywhere)
    wrong, everywhere = spaced(wrong, _SAMPLE).astype(np.int64), spaced(everywhere, _SAMPLE).astype(np.int64)
    expected, measured = pair.expected.reshape(-1), pair.measured.reshape(-1)
    is_same, best = np.asarray(expected[everywhere] == measured[everywhere], bool), None
    for guess in (*_other_numbers(pair, wrong, everywhere), *_other_places(pair, wrong)):
        is_right = np.asarray(guess.predict(everywhere) == measured[everywhere], bool)
        # Each right number that the guess would spoil counts against it.
        spoilt = np.mean(is_same & ~is_right) * known / mismatches
        explains = float(np.mean(guess.predict(wrong) == measured[wrong]) - spoilt)
        if explains >= 0.6 and (best is None or explains > best.explains):
            best = Finding(guess.kind, guess.text, explains, guess.details)
    return best


def _other_numbers(pair: Pair, wrong: Array, everywhere: Array) -> Iterator[Guess]:
    word, expected, measured = pair.word, pair.expected.reshape(-1), pair.measured.reshape(-1)
    bits, top = word.bits, 1 << (word.bits - 1)

    def of_each(function: Callable[[int], int]) -> Callable[[Array], Array]:
        return lambda at: np.array([function(x) for x in expected[at].tolist()], object)

    def in_word(function: Callable[[int], int], width: int = bits) -> Callable[[Array], Array]:
        low = -(1 << (width - 1)) * word.signed
        return of_each(lambda x: (function(x % (1 << width)) - low) % (1 << width) + low)

    for width in sorted({-(-bits // 8) * 8, pair.packing.lane_bits}):
        if width > 8 and width % 8 == 0:
            swapped = in_word(lambda x, n=width // 8: int.from_bytes(x.to_bytes(n, "big"), "little"), width)  # type: ignore[misc]
            yield Guess("byte_order", f"the bytes of each {width}-bit number are in the other order", swapped)
    yield Guess("bit_order", "the bits of each number are in reverse", in_word(lambda x: int(f"{x:0{bits}b}"[::-1], 2)))
    if word.format is not None:
        yield Guess("signedness", "the sign bit is inverted", of_each(lambda x: x ^ top))
        yield Guess("signedness", "the sign bit is lost", of_each(lambda x: x & ~top))
        return

    yield Guess(
        "signedness", "the top bit is inverted: offset binary against two's complement", in_word(lambda x: x ^ top)
    )
    yield Guess("signedness", "each number is negated", of_each(lambda x: -x))
    if word.signed:
        yield Guess(
            "signedness", "negative numbers are in sign and magnitude", of_each(lambda x: -top - x if x < 0 else x)
        )
        yield Guess("signedness", "negative numbers have lost their sign", of_each(abs))
    else:
        yield Guess("signedness", "unsigned numbers were read as signed", of_each(lambda x: x - 2 * top * (x >= top)))
    differences = [y - x for x, y in zip(expected[wrong].tolist(), measured[wrong].tolist(), strict=True)]
    usual = max(set(differences[:256]), key=differences[:256].count)
    (low, high) = (int(f(measured[everywhere])) for f in (np.min, np.max))
    low, high = min(low, int(measured[wrong].min())), max(high, int(measured[wrong].max()))
    if word.signed and usual > 1 and usual.bit_count() == 1:
        text = f"negative numbers are {usual.bit_length() - 1}-bit patterns, read as unsigned or not sign-extended"
        yield Guess("signedness", text, of_each(lambda x: x + usual * (x < 0)), {"bits": usual.bit_length() - 1})
    yield Guess("offset", f"each number is off by {usual:+}", of_each(lambda x: x + usual), {"offset": usual})
    if low < high:
        clamped = of_each(lambda x: max(low, min(x, high)))
        yield Guess("clamped", f"numbers are clamped to {low} and {high}", clamped, {"low": low, "high": high})
    if (width := max(~low, high).bit_length() + word.signed) in range(1, bits):
        yield Guess(
            "wrapped",
            f"only the low {width} bits of each number are there",
            in_word(lambda x: x, width),
            {"bits": width},
        )
    x, y = (np.abs(side[wrong].astype(np.float64)).sum() for side in (expected, measured))
    if x and y and (shift := round(np.log2(y / x))):
        text = f"each number is shifted {'left' if shift > 0 else 'right'} by {abs(shift)} bits"
        moved = in_word(lambda x: x << shift) if shift > 0 else of_each(lambda x: x >> -shift)
        yield Guess("bit_shift", text, moved, {"bits": shift})


def _other_places(pair: Pair, wrong: Array) -> Iterator[Guess]:
    expected = pair.expected.reshape(-1)
    yield from _other_lanes(pair)
    for shift in _likely_shifts(expected, pair.measured.reshape(-1), wrong):
        row, late = pair.expected.shape[-1], "late" if shift > 0 else "early"
        rows = f" ({abs(shift) // row} × a row of {row})" if shift % row == 0 and row > 1 else ""
        text = f"the data comes {abs(shift):,} number{'s' * (abs(shift) > 1)} {late}{rows}"
        yield Guess("shifted", text, lambda at, d=shift: expected[(at - d) % len(expected)], {"shift": shift})  # type: ignore[misc]
    for tensor, axes in _other_tensors(pair):
        lengths = [i for i, n in enumerate(tensor.shape) if n > 1]
        for order in permutations(lengths) if len(lengths) <= _MOST_AXES else ():
            view = tensor.squeeze().transpose([lengths.index(i) for i in order])
            names = [axes[i] for i in order]
            text = f"the data is transposed: it lies as [{']['.join(names)}]"
            yield Guess("transposed", text, lambda at, x=view: x[np.unravel_index(at, x.shape)], {"axes": names})  # type: ignore[misc]


def _other_lanes(pair: Pair) -> Iterator[Guess]:
    packing, word, expected = pair.packing, pair.word, pair.expected.reshape(-1)
    widths = {packing.lanes} if packing.lanes > 1 else {2, 4, 8, 16, pair.expected.shape[-1]}
    for lanes in sorted(n for n in widths if 1 < n < len(expected) and len(expected) % n == 0):
        kind = "lane_order"
        text = f"each {lanes} numbers are in reverse: the lanes or bytes of a word are in the other order"
        if word.bits == 8 and packing.lanes == 1 and lanes <= 8:
            kind = "byte_order"
        yield Guess(kind, text, lambda at, n=lanes: expected[at + n - 1 - 2 * (at % n)], {"lanes": lanes})  # type: ignore[misc]
    if packing.lanes > 1 and packing.lane_bits % 8 == 0 < packing.lane_bits - 8 and len(expected) % packing.lanes == 0:

        def swapped(at: Array) -> Array:
            one, lanes = Packing(packing.lane_bits), packing.lanes
            words = one.words(expected[at + lanes - 1 - 2 * (at % lanes)])[:, ::-1]
            return replace(Word(packing.lane_bits), signed=word.signed).stored(one.patterns(words))

        yield Guess("byte_order", f"the bytes of each {packing.word_bits}-bit word are in the other order", swapped)


def _likely_shifts(expected: Array, measured: Array, wrong: Array) -> list[int]:
    """The distances at which most of a few wrong numbers are found in the expected data."""
    reach, found = min(len(expected), 1 << 16), []
    for at in spaced(wrong, _PROBES * 4).tolist():
        first = max(at - reach, 0)
        found.append(at - first - np.flatnonzero(np.asarray(expected[first : at + reach] == measured[at], bool)))
    shifts, votes = np.unique(np.concatenate(found), return_counts=True)
    return [int(shifts[i]) for i in np.lexsort((np.abs(shifts), -votes))[:3]]


def _other_tensors(pair: Pair) -> Iterator[tuple[Array, tuple[str, ...]]]:
    """The expected data in each shape whose axes a bench might have swapped."""
    case, expected = pair.case, pair.expected
    if pair.unit is not None:
        yield expected, pair.unit.entry.tensors[pair.tensor].axes
        return
    if case is None:
        if expected.ndim > 1:
            yield (
                expected,
                ("row", "column") if expected.ndim == 2 else tuple(f"axis {i}" for i in range(expected.ndim)),
            )
        elif len(pair.source.shape) == 2 and np.prod(pair.source.shape) == expected.size:
            yield expected.reshape(pair.source.shape[::-1]), ("row", "column")
        elif (side := round(expected.size**0.5)) ** 2 == expected.size:
            yield expected.reshape(side, side), ("row", "column")
        return
    yield expected, case.entry.tensors[pair.tensor].axes
    matrices, geometry = pair.matrices[0], case.geometry
    if matrices.size == expected.size:
        yield matrices, tuple("gmn")
        if geometry and geometry.window and matrices.shape == geometry.matrix_shape:
            yield geometry.as_outputs(matrices), tuple("nchw")
