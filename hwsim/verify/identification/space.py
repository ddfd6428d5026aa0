"""The settings that the search tries: for each part of an integer or a float datapath, the other ways to build it.

A move is a group of settings that change together.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, product
from typing import Any

from hwsim.arith.modes import Rounding
from hwsim.datapaths import datapath_of
from hwsim.datapaths.floating import FloatDatapath
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.datapaths.operands import SIDES
from hwsim.errors import HwsimError
from hwsim.formats import IntegerFormat
from hwsim.formats.spans import span_of
from hwsim.spec import Spec, load_spec, preset_names
from hwsim.spec.keys import Settings
from hwsim.spec.sections import EXACT, MAX_ORDER, FlushC, Tininess, ZeroPoints
from hwsim.spec.stages import has_blocks, product_span
from hwsim.verify.identification.evidence import Clues

Moves = Callable[[Spec, Clues], Iterable[Settings]]
_Options = dict[str, Iterable[Any]]
ROUNDINGS = tuple(mode.value for mode in Rounding if mode is not Rounding.STOCHASTIC)
_FIXED = ("saturate", "wrap")
_NO_PARTIAL = dict.fromkeys(("partial.bits", "partial.format", "partial.terms", "partial.fraction_bits"))
_FLAGS = (False, True)
_USUAL_ROUNDINGS = ("nearest_even", "toward_zero")
_FLOATS = ("fp32", "tf32", "fp16", "bf16")
_MOST_ALIGNMENT = 42
ALL_OF_K = 1 << 24
"""A partial sum of this length never ends early."""
_UNIT_KEY = re.compile(r"(product|tree|fused|partial|accumulator)\.(?!bits)|.*flush")
_UNROUNDED = {"tree.format": None, "product.format": None, "tree.flush_subnormals": False}


def each(**choices: Iterable[Any]) -> Iterator[Settings]:
    """Every combination. Two underscores stand for a key's dot."""
    keys = [key.replace("__", ".") for key in choices]
    return (dict(zip(keys, values, strict=True)) for values in product(*choices.values()))


def _usual_sizes(depth: int) -> list[int]:
    return sorted({n for n in (1, 2, 3, 4, 6, 8, 9, 12, 16, 24, *(32 << i for i in range(20))) if n < depth} | {depth})


def _all_sizes(depth: int) -> list[int]:
    return sorted({*range(1, min(depth, 72)), *_usual_sizes(depth)})


def _measured_bits(spec: Spec, clues: Clues) -> int:
    moved = spec.fraction_bits.accumulator - clues.point if clues.in_values else 0
    return max(clues.sum_bits + moved, 2)


def _tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(tree__size=_usual_sizes(clues.depth))


def _any_tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(tree__size=_all_sizes(clues.depth))


def _other_points(stage: str, fraction_bits: range, roundings: Iterable[str]) -> Iterator[Settings]:
    return each(**{f"{stage}.fraction_bits": fraction_bits, f"{stage}.rounding": roundings})


def _product_bits(spec: Spec) -> int:
    most = product_span(spec).most
    if spec.zero_points is not ZeroPoints.SUBTRACT and spec.product.multiplier is None:
        most = span_of(spec.inputs.number_format).most * span_of(spec.weights.number_format).most
    return most.bit_length() + 1 - spec.product.drop_bits


def _sum_bits(spec: Spec, terms: int) -> int:
    return min(spec.product.bits or _product_bits(spec), _product_bits(spec)) + (terms - 1).bit_length()


def _accumulator(spec: Spec, clues: Clues) -> Iterator[Settings]:
    least, most = _measured_bits(spec, clues), max(_sum_bits(spec, clues.depth), clues.bias_bits) + 2
    widths = {*range(least, least + 3), max(most, least)} if clues.has_sums else set(range(4, most + 1))
    if spec.accumulator.format != EXACT:
        yield from each(accumulator__bits=sorted(widths | {spec.accumulator.bits}), accumulator__overflow=_FIXED)


def _drops(spec: Spec, clues: Clues) -> range:
    most = _product_bits(spec) + spec.product.drop_bits - 2
    if clues.in_values and clues.has_sums:  # The zeros at the end of the values give it away.
        seen = clues.zero_bits - clues.point + spec.fraction_bits.exact_product
        return range(max(seen - 1, 1), min(seen, most) + 1)
    return range(1, min(most, 24) + 1)


def _product_rounding(spec: Spec, clues: Clues) -> Iterator[Settings]:
    for move in ({"product.drop_bits": 0}, *each(product__drop_bits=_drops(spec, clues), product__rounding=ROUNDINGS)):
        yield move
        if not clues.in_values and spec.accumulator.fraction_bits is not None:  # The point may follow the product's.
            yield move | {"accumulator.fraction_bits": None}
        # Widths that were found so far were counted from the old last place.
        if clues.in_values and (fewer := move["product.drop_bits"] - spec.product.drop_bits):
            widths = {"product.bits": spec.product.bits, "partial.bits": spec.partial.bits}
            narrower = {key: bits - fewer for key, bits in widths.items() if bits}
            yield move | narrower
            yield move | narrower | {"accumulator.bits": spec.accumulator.bits - fewer}


def _logarithmic(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(product__multiplier=["mitchell"])


def _product_register(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield {"product.bits": None}
    yield from each(product__bits=range(2, _product_bits(spec))[-20:], product__overflow=_FIXED)


def _partial(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield _NO_PARTIAL
    if spec.partial.bits is not None:
        yield _NO_PARTIAL | {"tree.size": spec.partial_terms or clues.depth}
    for terms in [*_usual_sizes(clues.depth)[1:-1], ALL_OF_K]:
        widths = range(max(_sum_bits(spec, 1) - 4, 2), _sum_bits(spec, min(terms, clues.depth)) + 1)
        # Under a saturating accumulator, a partial sum passes for a tree of its length.
        trees = {spec.tree.size if spec.tree.size < terms else 1}
        yield from each(partial__terms=[terms], partial__bits=widths, partial__overflow=_FIXED, tree__size=trees)


def _partial_and_tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    terms = spec.partial_terms or (spec.tree.size if spec.partial.bits is None else ALL_OF_K)
    widths, trees = range(2, _sum_bits(spec, min(terms, clues.depth)) + 1)[-18:], _usual_sizes(min(terms, clues.depth))
    return each(partial__terms=[terms], partial__bits=widths, partial__overflow=_FIXED, tree__size=trees)


def _partial_length(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return each(partial__terms=_all_sizes(clues.depth) if spec.partial.bits else ())


def _sum_rounding(spec: Spec, clues: Clues) -> Iterator[Settings]:
    points = spec.fraction_bits
    yield from _other_points("accumulator", range(points.partial - 12, points.partial + 1), ROUNDINGS)
    if spec.partial.bits is not None:
        yield from _other_points("partial", range(points.product - 12, points.product + 1), ROUNDINGS)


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
    yield from each(
        requantize__method=["multiplier"], requantize__double_rounding=_FLAGS, requantize__rounding=ROUNDINGS
    )
    in_float = {"requantize.method": "float32", "requantize.double_rounding": False, "requantize.shift": None}
    yield from (in_float | move for move in each(requantize__rounding=ROUNDINGS))


def _multiplier(spec: Spec, clues: Clues) -> Iterator[Settings]:
    moves = each(requantize__multiplier_bits=range(32, 1, -1), requantize__double_rounding=_FLAGS)
    return (move | {"requantize.method": "multiplier"} for move in moves)


def _readout(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield {"requantize.readout_shift": 0}
    yield from each(requantize__readout_shift=range(1, 13), requantize__readout_rounding=ROUNDINGS)
    yield from each(requantize__readout_bits=[64, *range(4, spec.accumulator.bits)])


OUTPUT_STAGE: tuple[Moves, ...] = (_requantizer, _multiplier, _readout)
"""These parts are searched only where outputs were measured."""


def _integer_settings(spec: Spec, clues: Clues) -> _Options:
    terms = min(spec.partial_terms or (spec.array.rows if spec.partial.bits is None else 1 << 12), 1 << 12)
    options: _Options = {"product.bits": [None, *range(2, _product_bits(spec))]}
    options["product.drop_bits"] = range(min(_product_bits(spec) + spec.product.drop_bits - 1, 25))
    options["partial.bits"] = range(2, min(_sum_bits(spec, terms), 65))
    options |= {f"{stage}.overflow": _FIXED for stage in ("product", "partial") if getattr(spec, stage).bits}
    options |= {"product.rounding": ROUNDINGS} if spec.product.drop_bits else {}
    options |= {"bias.position": ("first", "last"), "bias.bits": range(clues.bias_bits, 65)} if clues.bias_bits else {}
    for key in ("inputs.format", "weights.format"):
        options[key] = list(dict.fromkeys(move[key] for move in _signedness(spec, clues)))
    if clues.has_outputs:
        options["requantize.readout_bits"] = range(2, min(spec.accumulator.bits, spec.requantize.readout_bits + 1))
        options |= {"requantize.rounding": ROUNDINGS, "requantize.method": ("multiplier", "float32")}
        if spec.requantize.method == "multiplier":
            options |= {"requantize.double_rounding": _FLAGS, "requantize.multiplier_bits": range(2, 33)}
        options |= {"requantize.readout_rounding": ROUNDINGS} if spec.requantize.readout_shift > 0 else {}
    return options


def _fused_level(spec: Spec) -> str:
    return "accumulator" if spec.partial.bits is None else "partial"


def _result(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """The zeros at the end of the results tell how many bits a fused unit keeps."""
    key, full = f"{_fused_level(spec)}.rounding", spec.registers.accumulator.format
    yield from ({key: mode, "fused.result_bits": None} for mode in ROUNDINGS)
    kept = getattr(full, "mantissa_bits", 0) - clues.zero_bits
    if clues.has_sums and clues.zero_bits and kept > 0:
        alignment = _MOST_ALIGNMENT if spec.fused.alignment_bits is None else spec.fused.alignment_bits
        unit = _UNROUNDED | {"fused.alignment_bits": alignment}
        yield from (unit | {key: mode, "fused.result_bits": bits} for mode in ROUNDINGS for bits in (kept, kept + 1))


def _alignment(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield {"fused.alignment_bits": None}
    yield from (_UNROUNDED | move for move in each(fused__alignment_bits=range(_MOST_ALIGNMENT, 3, -1)))


def _tree_and_result(spec: Spec, clues: Clues) -> Iterator[Settings]:
    key = f"{_fused_level(spec)}.rounding"
    return (move | {key: mode} for move in _tree(spec, clues) for mode in _USUAL_ROUNDINGS)


def _tree_and_alignment(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return (size | unit for size in _tree(spec, clues) for unit in _alignment(spec, clues))


def _fused_details(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if (bits := spec.fused.alignment_bits) is not None:
        yield from each(
            fused__alignment_bits=(bits, bits - 1, bits + 1),
            fused__rounding=ROUNDINGS,
            fused__normalize=_FLAGS,
            fused__addend=("early", "late"),
        )


def _float_names(spec: Spec) -> list[str]:
    own = [str(x) for x in (spec.accumulator.format, spec.inputs.format) if x not in (None, EXACT)]
    return list(dict.fromkeys([*own, *_FLOATS]))


def _rounded_product(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield {"product.format": None}
    moves = each(product__format=_float_names(spec), product__rounding=ROUNDINGS)
    yield from (move | {"fused.alignment_bits": None} for move in moves)


def _rounded_tree(spec: Spec, clues: Clues) -> Iterator[Settings]:
    yield {"tree.format": None, "tree.flush_subnormals": False}
    sizes = _usual_sizes(clues.depth)[1:]
    moves = [*each(tree__format=_float_names(spec), tree__size=sizes, tree__rounding=_USUAL_ROUNDINGS)]
    moves += each(tree__rounding=ROUNDINGS if spec.tree.format else ())
    yield from (move | {"fused.alignment_bits": None} for move in moves)


def _promotion(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """The rounding that was found so far moves to the partial sum, and back."""
    inner = getattr(spec, _fused_level(spec)).rounding
    yield _NO_PARTIAL | {"accumulator.rounding": inner}
    yield from each(
        partial__format=_float_names(spec),
        partial__terms=_usual_sizes(clues.depth)[1:],
        partial__rounding=[inner],
        accumulator__rounding=_USUAL_ROUNDINGS,
    )
    yield from each(accumulator__rounding=ROUNDINGS)
    if spec.partial.format and spec.fused.alignment_bits is not None:
        yield from each(fused__result_bits=range(4, 24), partial__rounding=_USUAL_ROUNDINGS)


def _orders(block: int) -> Iterator[str]:
    """A block backwards, or in two halves: first the even runs of 1, 2, 4, ... products, and then the odd ones."""
    runs = (1 << i for i in range((block // 4).bit_length()))
    halves = (sorted(range(block), key=lambda k: k // run % 2) for run in runs)
    return (" ".join(map(str, order)) for order in (range(block)[::-1], *halves))


def _order(spec: Spec, clues: Clues) -> Iterator[Settings]:
    blocks = [n * spec.tree.size for n in (2, 4, 8) if n * spec.tree.size <= min(clues.depth, MAX_ORDER)]
    return each(tree__order=[None, *chain.from_iterable(map(_orders, blocks))])


def _two_passes(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """A unit that takes each block in two passes, and adds c last, passes for one twice as wide."""
    if spec.fused.alignment_bits is None or spec.partial.bits is not None:
        return
    for block in sorted({spec.tree.size, 2 * spec.tree.size} & {*range(4, min(clues.depth, MAX_ORDER) + 1, 2)}):
        unit = {"tree.size": block // 2, "fused.addend": "early", "partial.format": spec.accumulator.format}
        unit |= {"partial.terms": block, "accumulator.rounding": "nearest_even"}
        yield from (unit | x for x in each(tree__order=[None, *_orders(block)], partial__rounding=_USUAL_ROUNDINGS))


def _edges(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """Subnormal numbers, overflow, and the codes of zero and NaN."""
    yield from each(inputs__flush_subnormals=_FLAGS, weights__flush_subnormals=_FLAGS)
    for stage in ("product", "tree", "partial", "accumulator"):
        if getattr(spec, stage).format not in (None, EXACT):
            yield from each(**{f"{stage}__flush_subnormals": _FLAGS, f"{stage}__overflow": ("ieee", "saturate")})
    for key, values in _edge_settings(spec, clues).items():
        yield from each(**{key: values})


def _edge_settings(spec: Spec, clues: Clues) -> _Options:
    options: _Options = {f"{x}.flush_to_positive": _FLAGS for x in SIDES if getattr(spec, x).flush_subnormals}
    if spec.accumulator.format in (None, EXACT):
        return options
    options |= {} if clues.in_values else {"accumulator.nan": ("quiet", "all_ones")}
    if spec.accumulator.flush_subnormals:
        options |= {"accumulator.flush_c": [*map(str, FlushC)], "accumulator.tininess": [*map(str, Tininess)]}
    if spec.fused.alignment_bits is not None:
        return options | {"fused.negative_zero": _FLAGS, "fused.exponent_floor": [*range(-8, 1), None]}
    return options | ({"tree.signed_zero": _FLAGS} if spec.tree.size > 1 and not spec.tree.format else {})


def _fixed_point(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if spec.accumulator.format is None:
        point, least = spec.fraction_bits.accumulator, _measured_bits(spec, clues)
        widths = sorted({*range(least, least + 3), spec.accumulator.bits})
        yield from each(accumulator__bits=widths, accumulator__fraction_bits=[point], accumulator__overflow=_FIXED)
        yield from _other_points("accumulator", range(point - 12, point + 13), _USUAL_ROUNDINGS)


def _float_settings(spec: Spec, clues: Clues) -> _Options:
    options: _Options = {"inputs.flush_subnormals": _FLAGS, "weights.flush_subnormals": _FLAGS}
    for stage, register in zip(("product", "tree", "partial", "accumulator"), spec.registers, strict=True):
        if register is not None and getattr(spec, stage).format != EXACT:
            options[f"{stage}.rounding"] = ROUNDINGS
        if register is not None and register.mantissa_bits is not None:
            options |= {f"{stage}.flush_subnormals": _FLAGS, f"{stage}.overflow": ("ieee", "saturate")}
    options |= _edge_settings(spec, clues)
    options["fused.alignment_bits"] = [*range(_MOST_ALIGNMENT + 1), None]
    if spec.fused.alignment_bits is not None:
        options |= {"fused.rounding": ROUNDINGS, "fused.normalize": _FLAGS, "fused.addend": ("early", "late")}
        options["fused.result_bits"] = range(1, getattr(spec.registers.accumulator.format, "mantissa_bits", 0) + 1)
    return options


def presets_like(spec: Spec) -> list[tuple[str, Spec]]:
    """The digital presets that can take this spec's formats, with those formats."""
    return _presets_with(spec.inputs.format, spec.weights.format, spec.accumulator.format, has_blocks(spec))


@lru_cache(maxsize=4)
def _presets_with(inputs: str, weights: str, accumulator: str | None, blocks: bool) -> list[tuple[str, Spec]]:
    found, formats = [], {"inputs.format": inputs, "weights.format": weights, "accumulator.format": accumulator}
    for name in preset_names():
        preset = load_spec(name)
        is_alike = (preset.accumulator.format is None, has_blocks(preset)) == (accumulator is None, blocks)
        if is_alike and (preset.pe.name or is_searchable(preset)):
            with suppress(HwsimError):
                found.append((name, preset.updated(formats)))
    return found


def _known_units(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """A chip may be a few keys away from a vendor's unit. Another alignment hides the rest, so that is kept too."""
    key, found, moves = "fused.alignment_bits", spec.fused.alignment_bits, []
    for _, preset in presets_like(spec):
        unit = {name: x for name, x in preset.flat().items() if _UNIT_KEY.match(name)}
        if unit[rounding := f"{_fused_level(preset)}.rounding"] is None:  # The search names each mode.
            unit[rounding] = getattr(preset.registers, _fused_level(preset)).rounding
        unit["tree.size"] = min(preset.tree.size, clues.depth)
        widths = () if found is None or unit[key] is None else (found - 1, found, found + 1)
        moves += [] if preset.pe.name else [unit, *(unit | {key: bits} for bits in widths)]
    return map(dict, dict.fromkeys(tuple(move.items()) for move in moves))


def is_searchable(spec: Spec) -> bool:
    return type(datapath_of(spec)) in (IntegerDatapath, FloatDatapath)


def parts_of(spec: Spec, clues: Clues) -> tuple[Moves, ...]:
    """The parts to search, the likeliest first."""
    if not spec.is_integer:
        plain = _edges, _order, _result, _tree_and_result, _rounded_product, _rounded_tree
        fused = _known_units, _alignment, _fused_details, _two_passes, _tree_and_alignment
        return *plain, *fused, _fixed_point, _promotion, _any_tree
    stage = OUTPUT_STAGE if clues.has_outputs else ()
    usual = _accumulator, _signedness, _tree, _bias, _product_register, _product_rounding, _logarithmic, _partial
    return *stage[:1], *usual, *stage[1:], _partial_and_tree, _any_tree, _partial_length, _sum_rounding


def single_settings(spec: Spec, clues: Clues) -> _Options:
    """For each key that matters to this spec, the values that it might have as well."""
    lengths = sorted({*_usual_sizes(clues.depth), 2 << (clues.depth - 1).bit_length()})
    options: _Options = {"tree.size": lengths}
    if spec.partial.bits is not None:
        options["partial.terms"] = lengths
    if spec.accumulator.format is None:
        options["accumulator.bits"] = range(_measured_bits(spec, clues) if clues.has_sums else 2, 65)
        options["accumulator.overflow"] = _FIXED
    own = _integer_settings if spec.is_integer else _float_settings
    return options | own(spec, clues)
