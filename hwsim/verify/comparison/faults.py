"""Faults inside an integer array, found by what each would add to the sums of these operands."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.integer.operands import integers
from hwsim.datapaths.operands import SIDES, Side
from hwsim.formats import IntegerFormat
from hwsim.formats.spans import span_of
from hwsim.spec import Spec
from hwsim.verify.comparison.pair import Finding, TensorPair
from hwsim.verify.comparison.registers import stuck_register
from hwsim.verify.identification.evidence import spaced
from hwsim.verify.vectors import Signal, Workload
from hwsim.verify.vectors.recipes import saturating
from hwsim.verify.words import Word

_MOST_OUTPUTS, _MOST_PRODUCTS = 256, 50_000
_LEAST_SHARE, _FOLLOWED = 0.7, 3


class Fault(NamedTuple):
    kind: str
    text: str
    change: Array
    """What the fault adds to each product of each output."""
    details: dict[str, Any]


class _Suspect(NamedTuple):
    fault: Fault
    where: str
    place: dict[str, int]
    outputs: Array | bool
    """The outputs that the fault touches."""
    slots: slice


def array_fault(pair: TensorPair, workload: Workload) -> Finding | None:
    """Suspects are ranked as if nothing overflowed. The likeliest are then run through the registers."""
    if (found := stuck_register(pair, workload)) is not None:
        return found
    spec, sizes = workload.spec, workload.sizes
    bits = sum(span_of(port.number_format).most.bit_length() + 1 for port in (spec.inputs, spec.weights))
    if not workload.datapath.adds_exact_products or bits + sizes.k.bit_length() > 60:
        return None
    most = max(min(_MOST_OUTPUTS, _MOST_PRODUCTS // sizes.k), 16)
    right = ~pair.wrong if pair.known is None else ~pair.wrong & pair.known
    at = np.unravel_index(np.concatenate([spaced(np.flatnonzero(x), most) for x in (pair.wrong, right)]), right.shape)
    expected, measured = (x[at].astype(np.int64) for x in pair.matrices)
    dots, is_wrong = workload.dots(*at), measured != expected
    tensors = {side: dots.operand(side) for side in SIDES}
    codes = {side: integers(spec, x, side).reshape(dots.sizes.g, -1).astype(np.int64) for side, x in tensors.items()}
    a, b = (codes[side] - x.zero_point.reshape(-1, 1) for side, x in tensors.items())
    products = a * b
    suspects = [suspect for fault in _faults(dots, codes, a, b) for suspect in _placed(pair, fault, at, is_wrong)]
    predictions = (expected + one.fault.change[:, one.slots].sum(1) * one.outputs for one in suspects)
    hits = [np.count_nonzero(predicted == measured) for predicted in predictions]
    likeliest = {*np.argsort(np.negative(hits), kind="stable")[:_FOLLOWED].tolist()}
    best, fewest = None, (1 - _LEAST_SHARE) * int(is_wrong.sum())
    for number, one in enumerate(suspects):
        if number in likeliest or not (one.place or one.fault.kind == "stuck_bit"):
            change = np.zeros_like(products)
            change[:, one.slots] = one.fault.change[:, one.slots] * np.reshape(one.outputs, (-1, 1))
            is_missed = _through_the_registers(dots, products, change, expected) != measured
            if is_missed.sum() < fewest and len(set(measured[is_wrong & ~is_missed].tolist())) > 1:
                best, fewest = _finding(*one[:3], float(np.mean(~is_missed[is_wrong]))), int(is_missed.sum())
    return best


def _through_the_registers(dots: Workload, products: Array, change: Array, expected: Array) -> Array:
    """Each product becomes an operand that meets a 1. Those too wide for that are taken not to overflow."""
    if np.abs(faulty := products + change).max() >= 1 << 31:
        return np.asarray(expected + change.sum(axis=1))
    tensors = {name: dots.tensors[name] for name in ("start", "bias") if name in dots.tensors}
    tensors["inputs"] = Signal(faulty[:, None], Word(32))
    tensors["weights"] = Signal(np.ones((*faulty.shape, 1), np.int8), Word(2))
    return Workload(dots.name, _adding(dots.spec), tensors).sums().registers.ravel()


@lru_cache(maxsize=16)
def _adding(spec: Spec) -> Spec:
    formats = {"inputs.format": "int32", "weights.format": "int2"}
    return saturating(spec).updated(formats | {"accumulator.fraction_bits": None, "partial.fraction_bits": None})


def _finding(fault: Fault, where: str, place: dict[str, int], share: float) -> Finding:
    if fault.kind != "dead":
        return Finding(fault.kind, f"{fault.text}{where and ' in ' + where}", share, fault.details | place)
    kind = {("row",): "dead_row", ("col",): "dead_column", ("row", "col"): "dead_pe", (): "no_products"}[tuple(place)]
    return Finding(kind, f"{where or 'the whole array'} is dead: it adds none of its products", share, place)


def _placed(pair: TensorPair, fault: Fault, at: tuple[Array, ...], is_wrong: Array) -> Iterator[_Suspect]:
    """A fault may be everywhere, in one row or column of the array, or in one PE."""
    assert pair.tiling is not None
    rows, all_of_k = pair.tiling.array.rows, slice(None)
    yield _Suspect(fault, "", {}, True, all_of_k)

    def suspect(edge: str) -> tuple[int, Array]:
        axis, period = pair.array_index(edge)  # type: ignore[misc]
        line = int(np.bincount(at[axis][is_wrong] % period).argmax())
        return line, at[axis] % period == line

    col, in_col = suspect("col")
    yield _Suspect(fault, f"array column {col}", {"col": col}, in_col, all_of_k)
    by_row: dict[int, tuple[Array | bool, slice]]
    if pair.array_index("row") is None:
        by_row = {row: (True, slice(row, None, rows)) for row in range(min(rows, fault.change.shape[1]))}
    else:
        row, in_row = suspect("row")
        by_row = {row: (in_row, all_of_k)}
    for row, (outputs, slots) in by_row.items():
        yield _Suspect(fault, f"array row {row}", {"row": row}, outputs, slots)
        yield _Suspect(fault, f"PE ({row}, {col})", {"row": row, "col": col}, outputs & in_col, slots)


def _faults(dots: Workload, codes: dict[Side, Array], a: Array, b: Array) -> Iterator[Fault]:
    spec, products, k = dots.spec, a * b, np.arange(a.shape[1])
    yield Fault("dead", "", -products, {})
    for which, at in (("last", int(k[-1])), ("first", 0)):
        yield Fault("missing_product", f"the {which} product of each sum is missing", -products * (k == at), {"k": at})
    if "bias" in dots.tensors and spec.bias.position != "output":
        bias, rows = dots.tensors["bias"].stored.reshape(-1, 1).astype(np.int64), spec.array.rows
        yield Fault("bias", "the bias is missing", -bias * (k == 0), {})
        yield Fault("bias", "the bias is added again with each tile along k", bias * (k % rows == 0) * (k > 0), {})
    width = sum(dots.tensors[side].word.bits for side in codes)
    for bits in (width, width + 1, width - 1):
        text = f"negative products are not sign-extended from {bits} bits"
        yield Fault("sign_extension", text, (products < 0).astype(np.int64) << bits, {"bits": bits})
    yield from _stuck("product", products, Word(width), 1)
    for side, other in zip(SIDES, (b, a), strict=True):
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
