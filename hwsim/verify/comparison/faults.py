"""Faults inside an integer array, found by what each would add to the sums of these operands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine import ports
from hwsim.formats import IntegerFormat
from hwsim.verify.comparison.pair import Finding, Pair, spaced
from hwsim.verify.vectors import Workload
from hwsim.verify.words import Word

_MOST_OUTPUTS, _MOST_PRODUCTS = 512, 200_000
_LEAST_SHARE, _LEAST_OUTPUTS = 0.7, 4


class Fault(NamedTuple):
    kind: str
    text: str
    change: Array
    """To each product of each output."""
    details: dict[str, Any]


def array_fault(pair: Pair, workload: Workload) -> Finding | None:
    """Outputs that overflow are left out, since a register's limit hides what a fault adds."""
    spec, sizes, point = workload.spec, workload.sizes, workload.spec.fraction_bits
    is_narrow = sum(workload.tensors[side].word.bits for side in ("inputs", "weights")) + sizes.k.bit_length() < 58
    if not spec.is_integer or spec.product.multiplier or len(set(point[:4])) > 1 or not is_narrow:
        return None
    most = max(min(_MOST_OUTPUTS, _MOST_PRODUCTS // sizes.k), 16)
    right = ~pair.wrong if pair.known is None else ~pair.wrong & pair.known
    flat = np.concatenate([spaced(np.flatnonzero(mask), most) for mask in (pair.wrong, right)])
    at = np.unravel_index(flat, pair.wrong.shape)
    expected, measured = (x[at].astype(np.int64) for x in pair.matrices)
    is_clean = (workload.dots(*at).sums().overflow_map().ravel() == 0) & ~np.isin(measured, pair.word.limits)
    at, errors = tuple(index[is_clean] for index in at), (measured - expected)[is_clean]
    if np.count_nonzero(errors) < _LEAST_OUTPUTS:
        return None
    dots, best = workload.dots(*at), None
    for fault in _faults(dots):
        for where, place, added in _placed(pair, fault.change, at, errors != 0):
            is_hit = added == errors
            share = float(is_hit[errors != 0].mean())
            if share >= _LEAST_SHARE and is_hit.mean() >= _LEAST_SHARE and (best is None or is_hit.mean() > best[0]):
                best = is_hit.mean(), _finding(fault, where, place, share)
    return best and best[1]


def _finding(fault: Fault, where: str, place: dict[str, int], share: float) -> Finding:
    if fault.kind != "dead":
        return Finding(fault.kind, f"{fault.text}{where and ' in ' + where}", share, fault.details | place)
    kind = {("row",): "dead_row", ("col",): "dead_column", ("row", "col"): "dead_pe", (): "no_products"}[tuple(place)]
    return Finding(kind, f"{where or 'the whole array'} is dead: it adds none of its products", share, place)


def _placed(
    pair: Pair, change: Array, at: tuple[Array, ...], is_wrong: Array
) -> Iterator[tuple[str, dict[str, int], Array]]:
    """What a fault adds to each output if it is everywhere, in one row or column of the array, or in one PE."""
    assert pair.case is not None
    rows, whole = pair.case.spec.array.rows, change.sum(axis=1)
    yield "", {}, whole

    def suspect(edge: str) -> tuple[int, Array]:
        axis, period = pair.array_index(edge)  # type: ignore[misc]
        line = int(np.bincount(at[axis][is_wrong] % period).argmax())
        return line, at[axis] % period == line

    col, in_col = suspect("col")
    yield f"array column {col}", {"col": col}, whole * in_col
    if pair.array_index("row") is None:
        by_row = {row: change[:, row::rows].sum(axis=1) for row in range(min(rows, change.shape[1]))}
    else:
        row, in_row = suspect("row")
        by_row = {row: whole * in_row}
    for row, added in by_row.items():
        yield f"array row {row}", {"row": row}, added
        yield f"PE ({row}, {col})", {"row": row, "col": col}, added * in_col


def _faults(dots: Workload) -> Iterator[Fault]:
    spec, count = dots.spec, dots.sizes.g
    tensors = {side: dots.operand(side) for side in ("inputs", "weights")}
    codes = {
        side: ports.integers(x, getattr(spec, side), side).reshape(count, -1).astype(np.int64)
        for side, x in tensors.items()
    }
    a, b = (codes[side] - x.zero_point.reshape(-1, 1) for side, x in tensors.items())
    products, k = a * b, np.arange(a.shape[1])
    yield Fault("dead", "", -products, {})
    yield Fault(
        "missing_product", "the last product of each sum is missing", -products * (k == k[-1]), {"k": int(k[-1])}
    )
    yield Fault("missing_product", "the first product of each sum is missing", -products * (k == 0), {"k": 0})
    if "bias" in dots.tensors and spec.bias.position != "output":
        bias, rows = dots.tensors["bias"].stored.reshape(-1, 1).astype(np.int64), spec.array.rows
        yield Fault("bias", "the bias is missing", -bias * (k == 0), {})
        yield Fault("bias", "the bias is added again with each tile along k", bias * (k % rows == 0) * (k > 0), {})
    width = sum(dots.tensors[side].word.bits for side in tensors)
    for bits in (width, width + 1, width - 1):
        text = f"negative products are not sign-extended from {bits} bits"
        yield Fault("sign_extension", text, (products < 0).astype(np.int64) << bits, {"bits": bits})
    yield from _stuck("product", products, Word(width), 1)
    for side, other in (("inputs", b), ("weights", a)):
        if isinstance(fmt := getattr(spec, side).number_format, IntegerFormat):
            word = Word.of(fmt)
            misread = Word(word.bits, not word.signed).stored(word.patterns(codes[side])).astype(np.int64)
            text = f"the {side} are read as {'unsigned' if word.signed else 'signed'}"
            yield Fault("signedness", text, (misread - codes[side]) * other, {"of": side})
            yield from _stuck(side[:-1], codes[side], word, other)


def _stuck(what: str, x: Array, word: Word, factor: Array | int) -> Iterator[Fault]:
    for bit in range(word.bits):
        weight = -(1 << bit) if word.signed and bit == word.bits - 1 else 1 << bit
        for level in (0, 1):
            change, details = (level - (x >> bit & 1)) * weight * factor, {"of": what, "bits": [bit], "levels": [level]}
            yield Fault("stuck_bit", f"{what} bit {bit} is stuck at {level}", change, details)
