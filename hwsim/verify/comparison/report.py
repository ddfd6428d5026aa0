"""Measured against simulated, for a file or a whole export, with the likeliest causes."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from hwsim.errors import OperandError
from hwsim.files import StrPath
from hwsim.verify.comparison import causes
from hwsim.verify.comparison.difference import Difference, Tolerance, measure
from hwsim.verify.comparison.dumps import Dump, describe_omissions, dumps_of, exported_as, plain_pair, refuse_own_file
from hwsim.verify.comparison.inventory import Unread
from hwsim.verify.comparison.pair import Finding, Pair
from hwsim.verify.comparison.pe_map import merged
from hwsim.verify.exports import Case, UnitCase, is_export, open_export
from hwsim.verify.exports.reading import chosen
from hwsim.verify.measurements import Reading
from hwsim.verify.words import Word

_EXPLAINED_LAYERS, _KEPT_NUMBERS = 16, 1 << 22


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    """In the order in which the tensors were computed."""
    missing: list[str] = field(default_factory=list)
    """The layers that have no dump."""
    findings: list[Finding] = field(default_factory=list)
    """Of all tensors together, the most telling first."""
    dumps: list[Dump[Case | UnitCase]] = field(default_factory=list, repr=False)
    missing_tensors: dict[str, list[str]] = field(default_factory=dict)
    """Each result that has no dump, by the name of its layer."""
    unread: list[Unread] = field(default_factory=list)
    """Every other file in the dump folder."""

    @property
    def passes(self) -> bool:
        """Whether something was compared, all of it passed, and no likely dump was left unread."""
        return bool(self.differences) and self.first is None and not any(one.is_likely_dump for one in self.unread)

    @property
    def omissions(self) -> list[str]:
        """Sentences on what was not compared."""
        return list(describe_omissions(self.missing, self.missing_tensors, self.unread))

    @property
    def first(self) -> Difference | None:
        return next((difference for difference in self.differences if not difference.passes), None)

    def to_dict(self) -> dict[str, Any]:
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
            "pe_maps": [pes.to_dict() for pes in merged(one.pes for one in self.differences if one.pes)],
            "spec": next((dump.case.entry.spec for dump in self.dumps if isinstance(dump.case, Case)), None),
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
        inventory = dumps_of(export, chosen(export.in_order, layers), Path(measured), tensor)
        found.dumps, found.unread = inventory.found, inventory.unread
        found.missing, found.missing_tensors = inventory.missing, inventory.missing_tensors
    elif own:
        found.dumps = [Dump(*own, Path(measured))]
    else:
        pair = plain_pair(Path(expected), Path(measured), word, reading, shape)
        found.differences.append(measure(pair, Path(expected).name, tolerance))
        if explain and _diagnose([pair], found.differences):
            found.findings = causes.overall(found.differences)
        return found

    # Layers that pass rule causes out, so the search for a datapath hears of some of those too.
    failing, passing = list[list[Pair]](), list[list[Pair]]()
    for case, dumps in groupby(found.dumps, lambda dump: dump.case):
        pairs = [dump.read(reading) for dump in dumps]
        found.differences += (differences := [measure(pair, case.name, tolerance) for pair in pairs])
        held = sum(layer[0].expected.size for layer in (*failing, *passing))
        if explain and len(failing) < _EXPLAINED_LAYERS and (held < _KEPT_NUMBERS or not failing):
            if _diagnose(pairs, differences):
                failing.append(pairs)
            elif len(passing) < _EXPLAINED_LAYERS and pairs[0].expected.size < _KEPT_NUMBERS // _EXPLAINED_LAYERS:
                passing.append(pairs)
    found.findings = causes.overall(found.differences)
    failing, passing = ([pairs for pairs in some if pairs[0].case is not None] for some in (failing, passing))
    if failing and tolerance.is_exact and not causes.is_settled(found.findings):
        datapath = causes.other_datapath([*failing, *passing])
        found.findings = sorted([*filter(None, [datapath]), *found.findings], key=lambda one: -round(one.explains, 2))
    return found


def _diagnose(pairs: Sequence[Pair], differences: Sequence[Difference]) -> bool:
    """The first tensor of a layer that has wrong numbers. Gives whether there is one."""
    for pair, difference in zip(pairs, differences, strict=True):
        if not difference.passes and pair.wrong.any():
            difference.findings, difference.is_diagnosed = causes.patterns(pair), True
            return True
    return False
