"""Patterns in the mismatches: right numbers that were reordered or misread, dead rows and columns, and stuck bits."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.comparison.pair import Finding, TensorPair, distance
from hwsim.verify.identification.evidence import spaced
from hwsim.verify.words import Packing, Word

_SAMPLE, _PROBES, _LEAST_MISMATCHES = 4096, 12, 3
_MOST_AXES, _LISTED = 5, 8
_EDGES = {"row": "row", "col": "column"}


class Guess(NamedTuple):
    kind: str
    text: str
    predict: Callable[[Array], Array]
    """What the file would hold at these flat positions."""
    details: dict[str, Any] = {}  # noqa: RUF012


def mishandling(pair: TensorPair) -> Finding | None:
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


def _other_numbers(pair: TensorPair, wrong: Array, everywhere: Array) -> Iterator[Guess]:
    word, expected, measured = pair.word, pair.expected.reshape(-1), pair.measured.reshape(-1)
    bits, top, sign = word.bits, 1 << (word.bits - 1), partial(Guess, "signedness")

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
        yield sign("the sign bit is inverted", of_each(lambda x: x ^ top))
        yield sign("the sign bit is lost", of_each(lambda x: x & ~top))
        return

    yield sign("the top bit is inverted: offset binary against two's complement", in_word(lambda x: x ^ top))
    yield sign("each number is negated", of_each(lambda x: -x))
    if word.signed:
        yield sign("negative numbers are in sign and magnitude", of_each(lambda x: -top - x if x < 0 else x))
        yield sign("negative numbers have lost their sign", of_each(abs))
    else:
        yield sign("unsigned numbers were read as signed", of_each(lambda x: x - 2 * top * (x >= top)))
    differences = [y - x for x, y in zip(expected[wrong].tolist(), measured[wrong].tolist(), strict=True)]
    usual = max(set(differences[:256]), key=differences[:256].count)
    seen = measured[np.append(everywhere, wrong)]
    low, high = int(seen.min()), int(seen.max())
    if word.signed and usual > 1 and usual.bit_count() == 1:
        text = f"negative numbers are {usual.bit_length() - 1}-bit patterns, read as unsigned or not sign-extended"
        yield sign(text, of_each(lambda x: x + usual * (x < 0)), {"bits": usual.bit_length() - 1})
    yield Guess("offset", f"each number is off by {usual:+}", of_each(lambda x: x + usual), {"offset": usual})
    if low < high:
        clamped = of_each(lambda x: max(low, min(x, high)))
        yield Guess("clamped", f"numbers are clamped to {low} and {high}", clamped, {"low": low, "high": high})
    if (width := max(~low, high).bit_length() + word.signed) in range(1, bits):
        text = f"only the low {width} bits of each number are there"
        yield Guess("wrapped", text, in_word(lambda x: x, width), {"bits": width})
    x, y = (np.abs(side[wrong].astype(np.float64)).sum() for side in (expected, measured))
    if x and y and (shift := round(np.log2(y / x))):
        text = f"each number is shifted {'left' if shift > 0 else 'right'} by {abs(shift)} bit{'s' * (abs(shift) > 1)}"
        moved = in_word(lambda x: x << shift) if shift > 0 else of_each(lambda x: x >> -shift)
        yield Guess("bit_shift", text, moved, {"bits": shift})


def _other_places(pair: TensorPair, wrong: Array) -> Iterator[Guess]:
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


def _other_lanes(pair: TensorPair) -> Iterator[Guess]:
    packing, word, expected = pair.packing, pair.word, pair.expected.reshape(-1)
    widths = {packing.lanes} if packing.lanes > 1 else {2, 4, 8, 16, pair.expected.shape[-1]}
    for lanes in sorted(n for n in widths if 1 < n < len(expected) and len(expected) % n == 0):
        kind = "byte_order" if word.bits == 8 and packing.lanes == 1 and lanes <= 8 else "lane_order"
        text = f"each {lanes} numbers are in reverse: the lanes or bytes of a word are in the other order"
        yield Guess(kind, text, lambda at, n=lanes: expected[at + n - 1 - 2 * (at % n)], {"lanes": lanes})  # type: ignore[misc]
    if packing.lanes > 1 and packing.lane_bits % 8 == 0 < packing.lane_bits - 8 and len(expected) % packing.lanes == 0:

        def swapped(at: Array) -> Array:
            one, lanes = Packing(packing.lane_bits), packing.lanes
            words = one.words(expected[at + lanes - 1 - 2 * (at % lanes)])[:, ::-1]
            return Word(packing.lane_bits, word.signed).stored(one.patterns(words))

        yield Guess("byte_order", f"the bytes of each {packing.word_bits}-bit word are in the other order", swapped)


def _likely_shifts(expected: Array, measured: Array, wrong: Array) -> list[int]:
    """The distances at which most of a few wrong numbers are found in the expected data."""
    reach, found = min(len(expected), 1 << 16), []
    for at in spaced(wrong, _PROBES * 4).tolist():
        first = max(at - reach, 0)
        found.append(at - first - np.flatnonzero(np.asarray(expected[first : at + reach] == measured[at], bool)))
    shifts, votes = np.unique(np.concatenate(found), return_counts=True)
    return [int(shifts[i]) for i in np.lexsort((np.abs(shifts), -votes))[:3]]


def _other_tensors(pair: TensorPair) -> Iterator[tuple[Array, tuple[str, ...]]]:
    """The expected data in each shape whose axes a bench might have swapped."""
    case, expected = pair.case, pair.expected
    if owner := case or pair.unit:
        yield expected, owner.entry.tensors[pair.tensor].axes
    elif expected.ndim > 1:
        yield expected, ("row", "column") if expected.ndim == 2 else tuple(f"axis {i}" for i in range(expected.ndim))
    elif len(pair.source.shape) == 2 and np.prod(pair.source.shape) == expected.size:
        yield expected.reshape(pair.source.shape[::-1]), ("row", "column")
    elif (side := round(expected.size**0.5)) ** 2 == expected.size:
        yield expected.reshape(side, side), ("row", "column")
    if case is not None and (matrices := pair.matrices[0]).size == expected.size:
        yield matrices, tuple("gmn")
        if (geometry := case.geometry) and geometry.window and matrices.shape == geometry.matrix_shape:
            yield geometry.as_outputs(matrices), tuple("nchw")


def _named(name: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LISTED} more" * (len(numbers) > _LISTED)
    return f"{name}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}"


def _lines_of(pair: TensorPair) -> Iterator[tuple[str, str, int, int]]:
    """Ways to cut the outputs into lines: `row` or `column`, their name, the axis, and the period along it."""
    for edge, kind in _EDGES.items():
        if (found := pair.array_index(edge)) is not None:
            yield kind, f"array {kind}", *found
    for kind, axis in (("column", 2), ("row", 1)):
        yield kind, kind if pair.tiling is None else f"output {kind}", axis, pair.wrong.shape[axis]


def folded(x: Array, axis: int, period: int, combine: np.ufunc = np.add) -> Array:
    """Reduce x to one number for each position along an axis, modulo a period."""
    along = combine.reduce(x, tuple(i for i in range(3) if i != axis))
    if period >= len(along):
        return np.asarray(along)
    return np.array([combine.reduce(along[first::period]) for first in range(period)])


def dead_lines(pair: TensorPair) -> Finding | None:
    """Find rows or columns that give one number whatever they should give."""
    (expected, measured), wrong = pair.matrices, pair.wrong
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    differs = np.asarray(measured != measured[first], bool)
    differs, total = differs if pair.known is None else differs & pair.known, np.count_nonzero(wrong)
    value = pair.word.values(measured[first][None]).item() if pair.word.format else measured[first]
    if not differs.any() and total >= _LEAST_MISMATCHES:
        return Finding("constant", f"every number is {value}", 1.0)
    # Where errors of one step lie elsewhere too, a line that has no larger one may just be rounded another way.
    is_far = wrong.copy()
    is_far[wrong] = np.abs(distance(pair.word, expected[wrong], measured[wrong])) != 1
    for kind, name, axis, period in _lines_of(pair):
        counts = folded(wrong, axis, period)
        is_often_wrong = counts >= min(_LEAST_MISMATCHES, max(expected.size // period, 2))
        dead = np.flatnonzero((folded(differs, axis, period) == 0) & is_often_wrong)
        share = counts[dead].sum() / total
        if share == 1 or (share >= 0.5 and folded(is_far, axis, period)[dead].any()):
            text = f"{_named(name, dead.tolist())} {'are' if len(dead) > 1 else 'is'} dead, at {value} throughout"
            return Finding(f"dead_{kind}", text, float(share), {f"{kind}s": dead.tolist(), "of": name.split()[0]})
    return None


def stuck_bits(pair: TensorPair) -> Finding | None:
    """Find bits that make up each mismatch and never move, in all outputs or in the lines that have mismatches."""
    word, wrong = Word(pair.word.bits), pair.wrong
    if np.count_nonzero(wrong) < _LEAST_MISMATCHES:
        return None
    expected, measured = (word.patterns(x) for x in pair.matrices)
    flipped = int(np.bitwise_or.reduce((expected ^ measured)[wrong]))
    bits = [bit for bit in range(word.bits) if flipped >> bit & 1]
    if not 1 <= len(bits) <= max(word.bits // 2, 1):
        return None
    known = np.ones(wrong.shape, bool) if pair.known is None else pair.known
    scopes: list[tuple[str, dict[str, list[int]], Array]] = [("", {}, known)]
    for kind, name, axis, period in _lines_of(pair):
        lines = np.flatnonzero(counts := folded(wrong, axis, period))
        if len(lines) == len(counts):
            continue
        along = [-1 if i == axis else 1 for i in range(3)]
        within = np.isin(np.arange(wrong.shape[axis]) % period, lines).reshape(along)
        scopes.append((f", in {_named(name, lines.tolist())}", {f"{kind}s": lines.tolist()}, within))
    for where, details, within in scopes:
        held = measured[known & within] & flipped
        if (held == held[0]).all() and len(held) > 2 * _LEAST_MISMATCHES:
            levels = [int(held[0]) >> bit & 1 for bit in bits]
            at = ", ".join(f"bit {bit} is stuck at {level}" for bit, level in zip(bits[:_LISTED], levels, strict=False))
            stuck = {"of": pair.tensor, "bits": bits, "levels": levels}
            return Finding("stuck_bit", f"of the {pair.tensor}, {at}{where}", 1.0, stuck | details)
    return None


def confinement(pair: TensorPair) -> Iterator[Finding]:
    """Find lines that hold all mismatches, where chance would have spread them further."""
    total, seen = np.count_nonzero(pair.wrong), set()
    for kind, name, axis, period in _lines_of(pair):
        counts = folded(pair.wrong, axis, period)
        lines = np.flatnonzero(counts).tolist()
        if kind not in seen and 2 * len(lines) <= len(counts) and len(lines) <= _LISTED and total >= 4 * len(lines):
            seen.add(kind)
            details = {f"{kind}s": lines, "of": name.split()[0]}
            yield Finding(f"confined_to_{kind}s", f"all mismatches lie in {_named(name, lines)}", 0, details)


def error_sizes(pair: TensorPair) -> Iterator[Finding]:
    expected, measured = (x[pair.wrong] for x in pair.matrices)
    errors, unit = distance(pair.word, expected, measured), pair.word.unit
    if pair.word.format is not None and (errors == 0).all():
        text = "the values are the same, and only their codes differ, as those of +0 and −0 do"
        yield Finding("zero_sign", text, 1.0)
    elif pair.word.format is not None and all(np.isnan(pair.word.values(x)).all() for x in (expected, measured)):
        yield Finding("nan_code", "only the code of NaN differs", 1.0)
    elif (np.abs(errors) == 1).all():
        side = "too high" if (errors > 0).all() else "too low" if (errors < 0).all() else "too high or too low"
        yield Finding("rounding", f"every mismatch is one {unit} {side}, as with another rounding")
    elif pair.word.format is None and len(errors) >= _LEAST_MISMATCHES:
        word = Word(pair.word.bits)
        flipped = int(np.bitwise_or.reduce(word.patterns(expected) ^ word.patterns(measured)))
        if (low := (flipped & -flipped).bit_length() - 1) > 1:
            text = f"the low {low} bits are right: every error is a multiple of 2^{low}"
            yield Finding("high_bits", text, 0, {"bits": low})
        case = pair.case or pair.unit
        stage = case.entry.output_stage if case else pair.bench and pair.bench.workload.grid
        if stage and pair.tensor == "outputs" and np.isin(expected, (stage.low, stage.high)).all():
            yield Finding("clamp", f"only outputs that should be clamped to {stage.low} or {stage.high} are wrong")
