"""Reading back what was just written, and working its results out again from the files alone."""

from collections.abc import Mapping

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.errors import FileError, OperandError
from hwsim.verify.exports.reading import Case
from hwsim.verify.exports.unit_cases import UnitCase
from hwsim.verify.vectors.packed import with_plain_zeros
from hwsim.verify.vectors.signals import ADC_CODES, Signal
from hwsim.verify.vectors.workload import Workload


def prove_layer(case: Case, written: Mapping[str, Array], original: Workload) -> dict[str, int]:
    """Gives the overflows by stage."""
    _read_back(case, written)
    read = case.workload()
    if (packed := case.packed_weights()) is not None:
        _require_same(case.name, "weights", packed.rebuilt(read), with_plain_zeros(read))
    result = read.sums()
    again = {"accumulators": Signal.of_result(result)}
    if read.has_output_stage:
        again["outputs"] = read.outputs_of(again["accumulators"])
    if (
        result.conversions
        and ADC_CODES in written
        and not np.array_equal(result.conversions.codes(), written[ADC_CODES])
    ):
        raise OperandError(f"{case.name} was not exported: its files give other ADC codes")
    for name, signal in again.items():
        for expected in (read.tensors[name].stored, original.tensors[name].stored):
            _require_same(case.name, name, signal.stored, expected)
    return result.overflows.by_stage


def prove_operation(case: UnitCase, written: Mapping[str, Array], outputs: Array) -> int:
    """Gives how many outputs are clipped."""
    _read_back(case, written)
    again, clipped = case.operation().computed()
    _require_same(case.name, "outputs", again, outputs)
    return clipped


def _read_back(case: Case | UnitCase, written: Mapping[str, Array]) -> None:
    for name, tensor in case.entry.tensors.items():
        for kind, file in tensor.files.items():
            if not np.array_equal(case.in_file_order(name, kind), written[name]):
                raise FileError(f"{file.path} does not read back as it was written")


def _require_same(case: str, tensor: str, again: Array, expected: Array) -> None:
    if (bad := np.asarray(again != expected)).any():
        raise OperandError(
            f"{case} was not exported: from its files, {locate(bad, again, tensor)}, and not {expected[bad][0]}"
        )
