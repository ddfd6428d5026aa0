"""The settings that are searched."""

from collections.abc import Iterable
from typing import Any

from hwsim.datapaths import datapath_of
from hwsim.datapaths.floating import FloatDatapath
from hwsim.datapaths.integer import IntegerDatapath
from hwsim.spec import Spec
from hwsim.verify.identification import integer_space, real_space
from hwsim.verify.identification.evidence import Clues
from hwsim.verify.identification.moves import FIXED, Moves, measured_bits, usual_sizes


def is_searchable(spec: Spec) -> bool:
    return type(datapath_of(spec)) in (IntegerDatapath, FloatDatapath)


def parts_of(spec: Spec, clues: Clues) -> tuple[Moves, ...]:
    return integer_space.parts_of(clues) if spec.is_integer else real_space.PARTS


def single_settings(spec: Spec, clues: Clues) -> dict[str, Iterable[Any]]:
    """For each key that matters to this spec, the values that it might have as well."""
    lengths = sorted({*usual_sizes(clues.depth), 2 << (clues.depth - 1).bit_length()})
    options: dict[str, Iterable[Any]] = {"tree.size": lengths}
    if spec.partial.bits is not None:
        options["partial.terms"] = lengths
    if spec.accumulator.format is None:
        options |= {
            "accumulator.bits": range(measured_bits(spec, clues) if clues.has_sums else 2, 65),
            "accumulator.overflow": FIXED,
        }
    own = integer_space.single_settings if spec.is_integer else real_space.single_settings
    return options | own(spec, clues)
