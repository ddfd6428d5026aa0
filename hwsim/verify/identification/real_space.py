"""For each part of a datapath on real numbers, the other ways to build it."""

from collections.abc import Iterable, Iterator
from typing import Any

from hwsim.spec import Spec
from hwsim.spec.keys import Settings
from hwsim.spec.sections import EXACT
from hwsim.verify.identification.evidence import Clues
from hwsim.verify.identification.moves import (
    FIXED,
    NO_PARTIAL,
    ROUNDINGS,
    Moves,
    any_tree,
    each,
    measured_bits,
    tree,
    usual_sizes,
)

_USUAL_ROUNDINGS = ("nearest_even", "toward_zero")
_FLOATS = ("fp32", "tf32", "fp16", "bf16")
_MOST_ALIGNMENT = 42
_UNROUNDED = {"tree.format": None, "product.format": None, "tree.flush_subnormals": False}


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
    return (move | {key: mode} for move in tree(spec, clues) for mode in _USUAL_ROUNDINGS)


def _tree_and_alignment(spec: Spec, clues: Clues) -> Iterator[Settings]:
    return (size | unit for size in tree(spec, clues) for unit in _alignment(spec, clues))


def _fused_details(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if (bits := spec.fused.alignment_bits) is not None:
        yield from each(
            fused__alignment_bits=(bits, bits - 1, bits + 1),
            fused__rounding=ROUNDINGS,
            fused__normalize=(False, True),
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
    moves = (
        *each(
            tree__format=_float_names(spec), tree__size=usual_sizes(clues.depth)[1:], tree__rounding=_USUAL_ROUNDINGS
        ),
        *each(tree__rounding=ROUNDINGS if spec.tree.format else ()),
    )
    yield from (move | {"fused.alignment_bits": None} for move in moves)


def _promotion(spec: Spec, clues: Clues) -> Iterator[Settings]:
    """The rounding that was found so far moves to the partial sum, and back."""
    inner = getattr(spec, _fused_level(spec)).rounding
    yield NO_PARTIAL | {"accumulator.rounding": inner}
    yield from each(
        partial__format=_float_names(spec),
        partial__terms=usual_sizes(clues.depth)[1:],
        partial__rounding=[inner],
        accumulator__rounding=_USUAL_ROUNDINGS,
    )
    yield from each(accumulator__rounding=ROUNDINGS)
    if spec.partial.format and spec.fused.alignment_bits is not None:
        yield from each(fused__result_bits=range(4, 24), partial__rounding=_USUAL_ROUNDINGS)


def _edges(spec: Spec, clues: Clues) -> Iterator[Settings]:
    flags = (False, True)
    yield from each(inputs__flush_subnormals=flags, weights__flush_subnormals=flags)
    for stage in ("product", "tree", "partial", "accumulator"):
        if getattr(spec, stage).format not in (None, EXACT):
            yield from each(**{f"{stage}__flush_subnormals": flags, f"{stage}__overflow": ("ieee", "saturate")})
    yield from each(accumulator__nan=("quiet", "all_ones") if spec.accumulator.format and not clues.in_values else ())


def _fixed_point(spec: Spec, clues: Clues) -> Iterator[Settings]:
    if spec.accumulator.format is None:
        point, least = spec.fraction_bits.accumulator, measured_bits(spec, clues)
        widths = sorted({*range(least, least + 3), spec.accumulator.bits})
        yield from each(accumulator__bits=widths, accumulator__fraction_bits=[point], accumulator__overflow=FIXED)
        yield from each(
            accumulator__fraction_bits=range(point - 12, point + 13), accumulator__rounding=_USUAL_ROUNDINGS
        )


_REAL = (_result, _tree_and_result, _rounded_product, _alignment, _edges, _tree_and_alignment, _fused_details)
_RARE_REAL = (_fixed_point, _rounded_tree, _promotion, any_tree)
PARTS: tuple[Moves, ...] = (*_REAL, *_RARE_REAL)


def single_settings(spec: Spec, clues: Clues) -> dict[str, Iterable[Any]]:
    options: dict[str, Iterable[Any]] = {}
    flags = (False, True)
    options |= {"inputs.flush_subnormals": flags, "weights.flush_subnormals": flags}
    for stage, register in zip(("product", "tree", "partial", "accumulator"), spec.registers, strict=True):
        if register is not None and getattr(spec, stage).format != EXACT:
            options[f"{stage}.rounding"] = ROUNDINGS
        if register is not None and register.mantissa_bits is not None:
            options |= {f"{stage}.flush_subnormals": flags, f"{stage}.overflow": ("ieee", "saturate")}
    options |= {"accumulator.nan": ("quiet", "all_ones")} if spec.accumulator.format and not clues.in_values else {}
    options["fused.alignment_bits"] = [*range(_MOST_ALIGNMENT + 1), None]
    if spec.fused.alignment_bits is not None:
        options |= {"fused.rounding": ROUNDINGS, "fused.normalize": flags, "fused.addend": ("early", "late")}
        options["fused.result_bits"] = range(1, getattr(spec.registers.accumulator.format, "mantissa_bits", 0) + 1)
    return options
