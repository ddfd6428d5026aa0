"""Measured against simulated, for a file or a whole export, with the likeliest causes."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from hwsim.errors import OperandError
from hwsim.io import StrPath
from hwsim.spec import Spec
from hwsim.verify.comparison.difference import Difference, Tolerance, measure, summed_maps
from hwsim.verify.comparison.dumps import (
    Dump,
    Dumps,
    dumps_of,
    exported_as,
    plain_pair,
    refuse_own_file,
)
from hwsim.verify.comparison.evidence import other_datapath
from hwsim.verify.comparison.faults import array_fault
from hwsim.verify.comparison.pair import Finding, TensorPair
from hwsim.verify.comparison.patterns import confinement, dead_lines, error_sizes, mishandling, stuck_bits
from hwsim.verify.exports import Case, UnitCase, is_export, open_export
from hwsim.verify.exports.reading import chosen
from hwsim.verify.identification import BenchFiles, Evidence, read_bench
from hwsim.verify.identification.other_formats import flags_for_other_formats
from hwsim.verify.measurements import Reading
from hwsim.verify.words import Packing, Word

_EXPLAINED_LAYERS, _KEPT_NUMBERS = 16, 1 << 22
_SURE, _WORTH_TELLING = 0.99, 0.2
_LIKE_A_SPEC = ("clamped", "wrapped", "offset", "bit_shift", "zero_sign", "nan_code")
"""The kinds of finding that a setting of a spec could cause too."""
_Layers = list[list[TensorPair]]


@dataclass
class Comparison(Dumps[Case | UnitCase]):
    differences: list[Difference] = field(default_factory=list)
    """They lie in the order in which the tensors were computed."""
    findings: list[Finding] = field(default_factory=list)
    """What all tensors show together, the most telling first."""
    bench: Evidence | None = field(default=None, repr=False)
    """A bench's own operands and results, where those were compared in place of an export."""

    @property
    def passes(self) -> bool:
        """Whether something was compared, all of it passed, and no likely dump was left unread."""
        return bool(self.differences) and self.first is None and not any(one.is_likely_dump for one in self.unread)

    @property
    def first(self) -> Difference | None:
        return next((difference for difference in self.differences if not difference.passes), None)

    def to_dict(self) -> dict[str, Any]:
        spec = next((dump.case.entry.spec for dump in self.dumps if isinstance(dump.case, Case)), None)
        spec = self.bench.workload.spec.to_dict(without_code=True) if self.bench else spec
        return {
            "passes": self.passes,
            **{key: sum(getattr(one, key) for one in self.differences) for key in ("total", "mismatches", "unknown")},
            "first_layer": self.first and self.first.name,
            "findings": [finding.to_dict() for finding in self.findings],
            "missing": self.missing,
            "missing_tensors": self.missing_tensors,
            "unread": [asdict(one) for one in self.unread],
            "omissions": self.omissions,
            "cases": [difference.to_dict() for difference in self.differences],
            "pe_maps": [pes.to_dict() for pes in summed_maps(one.pes for one in self.differences if one.pes)],
            "spec": spec and {key: value for key, value in spec.items() if key != "netlists"},
        }


def compare(
    expected: StrPath,
    measured: StrPath,
    *,
    layers: Iterable[str] | None = None,
    tensor: str | None = None,
    reading: Reading | None = None,
    tolerance: Tolerance | None = None,
    word: Word | None = None,
    shape: tuple[int, ...] | None = None,
    explain: bool = True,
) -> Comparison:
    """`expected` is an export, one of its files, or any file; `word` and `shape` are for the last."""
    reading, tolerance, found = reading or Reading(), tolerance or Tolerance(), Comparison()
    is_folder = is_export(expected) or Path(expected).is_dir()
    own = None if is_folder else exported_as(Path(expected))
    if (is_folder or own) and (word or shape):
        raise OperandError(f"the manifest says what {expected} holds, so --format and --shape do not apply")
    if not is_folder and (layers or tensor):
        raise OperandError("--layer and --tensor choose from an export's folder, not from a file")
    if not is_folder:
        refuse_own_file(Path(measured), Path(expected))
    if is_folder:
        export = open_export(expected)
        found = Comparison(**vars(dumps_of(export, chosen(export.in_order, layers), Path(measured), tensor)))
    elif own:
        found.dumps = [Dump(*own, Path(measured))]
    else:
        pair = plain_pair(Path(expected), Path(measured), word, reading, shape)
        found.differences.append(measure(pair, Path(expected).name, tolerance))
        if explain and _diagnose([pair], found.differences):
            found.findings = _overall(found.differences)
        return found

    # Layers that pass rule causes out, so the search for a datapath hears of some of those too.
    failing, passing = list[list[TensorPair]](), list[list[TensorPair]]()
    for case, dumps in groupby(found.dumps, lambda dump: dump.case):
        pairs = [dump.read(reading) for dump in dumps]
        found.differences += (differences := [measure(pair, case.name, tolerance) for pair in pairs])
        held = sum(layer[0].expected.size for layer in (*failing, *passing))
        if explain and len(failing) < _EXPLAINED_LAYERS and (held < _KEPT_NUMBERS or not failing):
            if _diagnose(pairs, differences):
                failing.append(pairs)
            elif len(passing) < _EXPLAINED_LAYERS and pairs[0].expected.size < _KEPT_NUMBERS // _EXPLAINED_LAYERS:
                passing.append(pairs)
    found.findings = _concluded(found.differences, failing, passing, tolerance)
    return found


def compare_bench(
    spec: Spec,
    files: BenchFiles,
    *,
    tensor: str | None = None,
    reading: Reading | None = None,
    tolerance: Tolerance | None = None,
    explain: bool = True,
) -> Comparison:
    """Compare a bench's results with what the spec makes of the bench's own operands."""
    (bench, source, notes), tolerance = read_bench(spec, files, reading or Reading(), tensor), tolerance or Tolerance()
    [(tensor, expected)] = bench.predicted(spec).items()
    unknown = None if source.unknown is None else source.unknown.reshape(bench.shape)
    wanted, measured = (x.reshape(bench.shape) for x in (expected.stored, source.stored))
    packing = Packing((reading and reading.bits) or expected.word.bits, (reading and reading.lanes) or 1)
    pair = TensorPair(tensor, expected.word, wanted, measured, unknown, source, packing, bench=bench)
    difference = replace(measure(pair, Path(source.path).name, tolerance), notes=tuple(notes))
    found = Comparison(differences=[difference], bench=bench)
    if explain and _diagnose([pair], [difference]):
        if flags := flags_for_other_formats(bench):
            found.findings = [Finding("format", f"these numbers make sense in other formats; give {flags}", 1.0)]
        else:
            found.findings = _concluded([difference], [[pair]], [], tolerance)
    return found


def _concluded(
    differences: list[Difference], failing: _Layers, passing: _Layers, tolerance: Tolerance
) -> list[Finding]:
    """Return what the tensors have in common, and another datapath that gives them if no fault does."""
    findings = _overall(differences)
    failing, passing = ([pairs for pairs in some if pairs[0].tiling is not None] for some in (failing, passing))
    is_settled = any(one.explains >= _SURE and one.kind not in _LIKE_A_SPEC for one in findings)
    if not failing or not tolerance.is_exact or is_settled or not (other := other_datapath([*failing, *passing])):
        return findings
    # It explains nearly all mismatches, so it and the other causes are rivals. Only a key of the spec wins a tie.
    lead = round(other.explains, 2) - max((round(one.explains, 2) for one in findings), default=0)
    is_better = lead > 0 or (lead == 0 and other.kind == "datapath")
    return [other, *(one for one in findings if not one.explains)] if is_better else findings


def _diagnose(pairs: Sequence[TensorPair], differences: Sequence[Difference]) -> bool:
    """Diagnose a layer's first tensor that has wrong numbers, and return whether there is one."""
    for pair, difference in zip(pairs, differences, strict=True):
        if not difference.passes and pair.wrong.any():
            difference.findings, difference.is_diagnosed = _causes(pair), True
            return True
    return False


def _causes(pair: TensorPair) -> list[Finding]:
    """Return one tensor's findings, the most telling first. A cause of every mismatch displaces observations."""
    found = [finding for look in (dead_lines, mishandling, stuck_bits) if (finding := look(pair))]
    # In few outputs, a fault inside the array can pass for one of these.
    is_sure = any(one.explains >= _SURE and one.kind not in ("stuck_bit", "dead_row", "constant") for one in found)
    if not is_sure and pair.tensor == "accumulators" and (workload := pair.workload()):
        found = [*filter(None, [array_fault(pair, workload)]), *found]
    if not any(one.explains >= _SURE for one in found):
        found += [*confinement(pair), *error_sizes(pair)]
    return sorted(found, key=lambda one: -round(one.explains, 2))


def _overall(differences: Iterable[Difference]) -> list[Finding]:
    """What several tensors have in common, weighed by their mismatches. Observations must hold for all.

    Each cause of a tensor explains most of its mismatches, so a tensor counts for only one of them.
    """
    left = [one for one in differences if one.is_diagnosed]
    total, causes = sum(max(one.mismatches, 1) for one in left), []
    clues = [x for one in left[:1] for x in one.findings if not x.explains and all(_shows(y, x) for y in left)]

    def share(cause: Finding) -> float:
        return sum(x.explains * max(one.mismatches, 1) for one in left for x in _shows(one, cause)) / total

    while rivals := [replace(x, explains=share(x)) for one in left for x in one.findings]:
        # What one tensor of many happens to show is no clue to the rest.
        if (best := max(rivals, key=lambda x: x.explains)).explains < _WORTH_TELLING:
            break
        causes.append(best)
        left = [one for one in left if not _shows(one, best)]
    return [*causes, *clues]


def _shows(difference: Difference, finding: Finding) -> list[Finding]:
    return [x for x in difference.findings if x.text == finding.text]
