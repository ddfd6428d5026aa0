"""For each part of an integer datapath, the other ways to build it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from hwsim.formats import IntegerFormat
from hwsim.formats.spans import span_of
from hwsim.spec import Spec
from hwsim.spec.keys import Settings
from hwsim.spec.sections import EXACT, ZeroPoints
from hwsim.spec.stages import product_span
from hwsim.verify.identification.evidence import Clues
from hwsim.verify.identification.moves import (
    FIXED,
    NO_PARTIAL,
    ROUNDINGS,
    Moves,
    all_sizes,
    any_tree,
    each,
    measured_bits,
    tree,
    usual_sizes,
)


def _product_bits(spec: Spec) -> int:
    most = product_span(spec).most
    if spec.zero_points is not ZeroPoints.SUBTRACT and spec.product.multiplier is None:
        most = span_of(spec.inputs.number_format).most * span_of(spec.weights.number_format).most
    return most.bit_length() + 1 - spec.product.drop_bits


def _sum_bits(spec: Spec, terms: int) -> int:
    return min(spec.product.bits or _product_bits(spec), _product_bits(spec)) + (terms - 1).bit_length()


def _accumulator(spec: Spec, clues: Clues) -> Iterator[Settings]:
    least, most = measured_bits(spec, clues), max(_sum_bits(spec, clues.depth), clues.bias_bits) + 2
    widths = {*range(least, least + 3), max(most, least)} if clues.has_sums else set(range(4, most + 1))
    if spec.accumulator.format != EXACT:
        yield from each(accumulator__bits=sorted(widths | {spec.accumulator.bits}), accumulator__overflow=FIXED)


def _drops(spec: Spec, clues: Clues) -> range:
    most = _product_bits(spec) + spec.product.drop_bits - 2
    if clues.in_values and clues.has_sums:  # The zeros at the end of the values give it away.
        seen = clues.zero_bits - clues.point + spec.fraction_bits.exact_product
        return range(max(seen - 1, 1), min(seen, most) + 1)
    return range(1, min(most, 24) + 1)


def _product_rounding(spec: Spec, clues: Clues) -> Iterator[Settings]:
    for move in ({"product.drop_bits": 0}, *each(product__drop_bits=_drops(spec, clues), product__rounding=ROUNDINGS)):
        yield move
        # Widths that were found so far were counted from the old last place.
        if clues.in_values and (fewer := move["product.drop_bits"] - spec.product.drop_bits):
            widths = {"product.bits": spec.product.bits, "partial.bits": spec.partial.bits}
            narrower = {key: bits - fewer for key, bits in widths.items() if bits}
            yield move | narrower
            yield move | narrower | {"accumulator.bits": spec.accumulator.bits - fewer}


def _product_register(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield {"product.bits": None}
    yield from each(product__bits=range(2, _product_bits(spec))[-20:], product__overflow=FIXED)


def _partial(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield NO_PARTIAL
    if spec.partial.bits is not None:
        yield NO_PARTIAL | {"tree.size": spec.partial_terms or clues.depth}
    for terms in [*usual_sizes(clues.depth)[1:-1], 1 << 24]:
        widths = range(max(_sum_bits(spec, 1) - 4, 2), _sum_bits(spec, min(terms, clues.depth)) + 1)
        # Under a saturating accumulator, a partial sum passes for a tree of its length.
        trees = {spec.tree.size if spec.tree.size < terms else 1}
        yield from each(partial__terms=[terms], partial__bits=widths, partial__overflow=FIXED, tree__size=trees)


def _partial_and_tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    terms = spec.partial_terms or (spec.tree.size if spec.partial.bits is None else 1 << 24)
    widths, trees = range(2, _sum_bits(spec, min(terms, clues.depth)) + 1)[-18:], usual_sizes(min(terms, clues.depth))
    return each(partial__terms=[terms], partial__bits=widths, partial__overflow=FIXED, tree__size=trees)


def _partial_length(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(partial__terms=all_sizes(clues.depth) if spec.partial.bits else ())


def _sum_rounding(spec: Spec, clues: Clues) -> Iterator[Settings]:
    points = spec.fraction_bits
    yield from each(
        accumulator__fraction_bits=range(points.partial - 12, points.partial + 1), accumulator__rounding=ROUNDINGS
    )
    if spec.partial.bits is not None:
        yield from each(
            partial__fraction_bits=range(points.product - 12, points.product + 1), partial__rounding=ROUNDINGS
        )


def _bias(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if clues.bias_bits:
        yield from each(bias__position=("first", "last", "output"))
        yield from each(bias__bits=[*range(4, clues.bias_bits), 64])


def _signedness(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """Bits from a file can be read the other way. Values cannot."""
    formats = [port.number_format for port in (spec.inputs, spec.weights)]
    if not clues.in_values and all(isinstance(fmt, IntegerFormat) for fmt in formats):
        a, b = ([replace(fmt, signed=x, narrow=False, name="").name for x in (True, False)] for fmt in formats)  # type: ignore[type-var]
        yield from each(inputs__format=a, weights__format=b)


def _requantizer(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if clues.has_outputs:
        yield from each(
            requantize__method=["multiplier"], requantize__double_rounding=(False, True), requantize__rounding=ROUNDINGS
        )
        in_float = each(requantize__method=["float32"], requantize__rounding=ROUNDINGS)
        yield from (move | {"requantize.double_rounding": False, "requantize.shift": None} for move in in_float)


def _multiplier(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if clues.has_outputs:
        yield from each(
            requantize__multiplier_bits=range(32, 1, -1),
            requantize__double_rounding=(False, True),
            requantize__method=["multiplier"],
        )


def _readout(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if clues.has_outputs:
        yield {"requantize.readout_shift": 0}
        yield from each(requantize__readout_shift=range(1, 13), requantize__readout_rounding=ROUNDINGS)
        yield from each(requantize__readout_bits=[64, *range(4, spec.accumulator.bits)])


OUTPUT_STAGE: tuple[Moves, ...] = (_requantizer, _multiplier, _readout)
_INTEGER = (_accumulator, _signedness, tree, _bias, _product_register, _product_rounding, _partial)
_RARE_INTEGER = (_partial_and_tree, any_tree, _partial_length, _sum_rounding)


def parts_of(clues: Clues) -> tuple[Moves, ...]:
    """The likeliest first."""
    stage = OUTPUT_STAGE if clues.has_outputs else ()
    return *stage[:1], *_INTEGER, *stage[1:], *_RARE_INTEGER


def single_settings(spec: Spec, clues: Clues) -> dict[str, Iterable[Any]]:
    options: dict[str, Iterable[Any]] = {}
    terms = min(spec.partial_terms or (spec.array.rows if spec.partial.bits is None else 1 << 12), 1 << 12)
    options["product.bits"] = [None, *range(2, _product_bits(spec))]
    options["product.drop_bits"] = range(min(_product_bits(spec) + spec.product.drop_bits - 1, 25))
    options["partial.bits"] = range(2, min(_sum_bits(spec, terms), 65))
    options |= {f"{stage}.overflow": FIXED for stage in ("product", "partial") if getattr(spec, stage).bits}
    options |= {"product.rounding": ROUNDINGS} if spec.product.drop_bits else {}
    options |= {"bias.position": ("first", "last"), "bias.bits": range(clues.bias_bits, 65)} if clues.bias_bits else {}
    for key in ("inputs.format", "weights.format"):
        options[key] = list(dict.fromkeys(move[key] for move in _signedness(spec, clues)))
    if clues.has_outputs:
        options["requantize.readout_bits"] = range(2, min(spec.accumulator.bits, spec.requantize.readout_bits + 1))
        options |= {"requantize.rounding": ROUNDINGS, "requantize.method": ("multiplier", "float32")}
        if spec.requantize.method == "multiplier":
            options |= {"requantize.double_rounding": (False, True), "requantize.multiplier_bits": range(2, 33)}
        options |= {"requantize.readout_rounding": ROUNDINGS} if spec.requantize.readout_shift > 0 else {}
    return options
