"""Faults that show in where the mismatches lie, and in which bits."""

from collections.abc import Iterator

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.verify.comparison.pair import Finding, Pair, distance
from hwsim.verify.words import Word

_LISTED, _LEAST_MISMATCHES = 8, 3
_EDGES = {"row": "row", "col": "column"}


def named(name: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LISTED} more" * (len(numbers) > _LISTED)
    return f"{name}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}"


def lines_of(pair: Pair) -> Iterator[tuple[str, str, int, int]]:
    """Ways to cut the outputs into lines: `row` or `column`, their name, the axis, and the period along it."""
    for edge, kind in _EDGES.items():
        if (found := pair.array_index(edge)) is not None:
            yield kind, f"array {kind}", *found
    for kind, axis in (("column", 2), ("row", 1)):
        yield kind, kind if pair.case is None else f"output {kind}", axis, pair.wrong.shape[axis]


def folded(x: Array, axis: int, period: int, combine: np.ufunc = np.add) -> Array:
    """Reduced to one number for each position along an axis, modulo a period."""
    along = combine.reduce(x, tuple(i for i in range(3) if i != axis))
    if period >= len(along):
        return np.asarray(along)
    return np.array([combine.reduce(along[first::period]) for first in range(period)])


def dead_lines(pair: Pair) -> Finding | None:
    """Rows or columns that give one number whatever they should give."""
    (expected, measured), wrong = pair.matrices, pair.wrong
    first = np.unravel_index(np.argmax(wrong), wrong.shape)
    differs = np.asarray(measured != measured[first], bool)
    differs, total = differs if pair.known is None else differs & pair.known, np.count_nonzero(wrong)
    value = pair.word.values(measured[first][None]).item() if pair.word.format else measured[first]
    if not differs.any() and total >= _LEAST_MISMATCHES:
        return Finding("constant", f"every number is {value}", 1.0)
    for kind, name, axis, period in lines_of(pair):
        counts = folded(wrong, axis, period)
        dead = np.flatnonzero(
            (folded(differs, axis, period) == 0) & (counts >= min(_LEAST_MISMATCHES, max(expected.size // period, 2)))
        )
        if (share := counts[dead].sum() / total) >= 0.5:
            text = f"{named(name, dead.tolist())} {'are' if len(dead) > 1 else 'is'} dead, at {value} throughout"
            return Finding(f"dead_{kind}", text, float(share), {f"{kind}s": dead.tolist(), "of": name.split()[0]})
    return None


def stuck_bits(pair: Pair) -> Finding | None:
    """Bits that never move, in all outputs or in the lines that have mismatches, and that make up each mismatch."""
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
    for kind, name, axis, period in lines_of(pair):
        lines = np.flatnonzero(counts := folded(wrong, axis, period))
        if len(lines) == len(counts):
            continue
        within = np.isin(np.arange(wrong.shape[axis]) % period, lines).reshape(
            [-1 if i == axis else 1 for i in range(3)]
        )
        scopes.append((f", in {named(name, lines.tolist())}", {f"{kind}s": lines.tolist()}, within))
    for where, details, within in scopes:
        held = measured[known & within] & flipped
        if (held == held[0]).all() and len(held) > 2 * _LEAST_MISMATCHES:
            levels = [int(held[0]) >> bit & 1 for bit in bits]
            at = ", ".join(f"bit {bit} is stuck at {level}" for bit, level in zip(bits[:_LISTED], levels, strict=False))
            return Finding(
                "stuck_bit",
                f"of the {pair.tensor}, {at}{where}",
                1.0,
                {"of": pair.tensor, "bits": bits, "levels": levels, **details},
            )
    return None


def confinement(pair: Pair) -> Iterator[Finding]:
    """Lines that hold all mismatches, where chance would have spread them further."""
    total, seen = np.count_nonzero(pair.wrong), set()
    for kind, name, axis, period in lines_of(pair):
        counts = folded(pair.wrong, axis, period)
        lines = np.flatnonzero(counts).tolist()
        if kind not in seen and 2 * len(lines) <= len(counts) and len(lines) <= _LISTED and total >= 4 * len(lines):
            seen.add(kind)
            yield Finding(
                f"confined_to_{kind}s",
                f"all mismatches lie in {named(name, lines)}",
                0,
                {f"{kind}s": lines, "of": name.split()[0]},
            )


def sizes(pair: Pair) -> Iterator[Finding]:
    expected, measured = (x[pair.wrong] for x in pair.matrices)
    errors, unit = distance(pair.word, expected, measured), pair.word.unit
    if pair.word.format is not None and (errors == 0).all():
        yield Finding(
            "zero_sign", "the values are the same, and only their codes differ, as those of +0 and −0 do", 1.0
        )
    elif pair.word.format is not None and all(np.isnan(pair.word.values(x)).all() for x in (expected, measured)):
        yield Finding("nan_code", "only the code of NaN differs", 1.0)
    elif (np.abs(errors) == 1).all():
        side = "too high" if (errors > 0).all() else "too low" if (errors < 0).all() else "too high or too low"
        yield Finding("rounding", f"every mismatch is one {unit} {side}, as with another rounding")
    elif pair.word.format is None and len(errors) >= _LEAST_MISMATCHES:
        word = Word(pair.word.bits)
        flipped = int(np.bitwise_or.reduce(word.patterns(expected) ^ word.patterns(measured)))
        if (low := (flipped & -flipped).bit_length() - 1) > 1:
            yield Finding(
                "high_bits", f"the low {low} bits are right: every error is a multiple of 2^{low}", 0, {"bits": low}
            )
        case = pair.case or pair.unit
        stage = case and pair.tensor == "outputs" and case.entry.output_stage
        if stage and np.isin(expected, (stage.low, stage.high)).all():
            yield Finding("clamp", f"only outputs that should be clamped to {stage.low} or {stage.high} are wrong")
