"""Finding the measured files that belong to an export, and reading each beside its simulated twin."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic

from hwsim.errors import DataError, FileError, OperandError
from hwsim.verify.comparison.inventory import DUMPED, Inventory, Unread, identity
from hwsim.verify.comparison.pair import Pair
from hwsim.verify.exports import Case, Export, UnitCase, is_export, open_export
from hwsim.verify.exports.reading import AnyCase
from hwsim.verify.measurements import Reading, read_measurement, text
from hwsim.verify.vectors.signals import ADC_CODES, RESULTS
from hwsim.verify.words import Packing, Word

_LISTED_FILES = 12


@dataclass(frozen=True)
class Dump(Generic[AnyCase]):
    case: AnyCase
    tensor: str
    path: Path

    def read(self, reading: Reading) -> Pair:
        memory = self.case.memory(self.tensor)
        packing, size = memory.packing, math.prod(memory.shape)
        try:
            found = read_measurement(
                self.path, memory.word, reading, packing=packing, count=memory.depth * packing.lanes
            )
        except DataError as error:
            try:  # One number a word needs nothing to fill a row's last word.
                found = read_measurement(self.path, memory.word, reading, packing=replace(packing, lanes=1), count=size)
            except DataError:
                raise error from None
        measured, unknown = (x if x is None else memory.shaped(x) for x in (found.stored, found.unknown))
        expected = self.case.in_file_order(self.tensor)
        assert measured is not None
        case: Case | UnitCase = self.case
        owners = (None, case) if isinstance(case, UnitCase) else (case, None)
        return Pair(self.tensor, memory.word, expected, measured, unknown, found, packing, *owners)


@dataclass(frozen=True)
class Dumps(Generic[AnyCase]):
    """What a folder or a file holds of the chosen cases' results."""

    found: list[Dump[AnyCase]]
    """In the order in which they were computed."""
    missing_tensors: dict[str, list[str]]
    """The results that have no dump, by the name of their case."""
    unread: list[Unread]

    @property
    def missing(self) -> list[str]:
        """The cases that have no dump at all."""
        dumped = {dump.case.name for dump in self.found}
        return [name for name in self.missing_tensors if name not in dumped]

    def refuse_unread(self) -> None:
        if likely := next((one for one in self.unread if one.is_likely_dump), None):
            raise FileError(_complaint(likely))


def find_dumps(
    export: Export, measured: Path, patterns: Iterable[str] | None, tensor: str | None
) -> tuple[list[Dump[Case]], list[str]]:
    """The dumps of the layers on the array, and the names of those that have none."""
    dumps = dumps_of(export, export.matching(patterns), measured, tensor)
    dumps.refuse_unread()
    return dumps.found, dumps.missing


def dumps_of(export: Export, cases: list[AnyCase], measured: Path, tensor: str | None) -> Dumps[AnyCase]:
    if tensor not in (None, *DUMPED):
        raise OperandError(f"--tensor is {', '.join(RESULTS)} or {ADC_CODES}, not '{tensor}'")
    if not cases:
        raise OperandError(f"no layer of {export.root} is chosen, so there is nothing to compare")
    if not measured.exists():
        raise FileError(f"there is no {measured}")
    tensors = DUMPED if tensor is None else (tensor,)
    wanted = [(case, tensor) for case in cases for tensor in tensors if tensor in case.entry.tensors]
    if measured.is_dir():
        inventory = Inventory(export, cases, tensors, measured)
        found = [Dump(*result, inventory.found[result]) for result in wanted if result in inventory.found]
        unread = inventory.unread
    else:
        refuse_own_file(measured, *(export.root / file.path for file in export.manifest.files))
        found, unread = [_the_only(cases, tensors, measured)], []
    dumped, missing = {(dump.case, dump.tensor) for dump in found}, dict[str, list[str]]()
    for case, name in wanted:
        if (case, name) not in dumped:
            missing.setdefault(case.name, []).append(name)
    dumps = Dumps(found, missing, unread)
    if not found:
        dumps.refuse_unread()
        if not wanted:
            raise OperandError(f"the chosen layers of {export.root} have no {tensor}")
        example = measured / wanted[0][0].entry.folder / f"{wanted[0][1]}.hex"
        own = "; the export's own files, and a copy of them all, are no dumps" * is_export(measured)
        raise FileError(f"{measured} has no dump of {tensor or ' or '.join(RESULTS)}, such as {example}{own}")
    return dumps


def describe_omissions(
    missing: list[str], missing_tensors: dict[str, list[str]], unread: list[Unread]
) -> Iterator[str]:
    results = [name if name in missing else f"{name} {' and '.join(own)}" for name, own in missing_tensors.items()]
    if results:
        yield f"Not compared, since they have no dump: {', '.join(results)}"
    for reason in dict.fromkeys(one.reason for one in unread if not one.is_likely_dump):
        paths = [one.path for one in unread if one.reason == reason]
        more = f" and {len(paths) - _LISTED_FILES:,} more, which compare --json lists" * (len(paths) > _LISTED_FILES)
        yield f"Not read, since {reason}: {', '.join(paths[:_LISTED_FILES])}{more}"
    yield from (_complaint(one) for one in unread if one.is_likely_dump)


def _complaint(likely: Unread) -> str:
    return f"{likely.path} looks like a dump, and was not read; name it CASE/TENSOR, or move it out of the folder"


def refuse_own_file(measured: Path, *expected: Path) -> None:
    if (own := identity(measured)) and own in map(identity, expected):
        raise FileError(f"{measured} holds the expected numbers themselves; name the file that the chip or bench wrote")


def _the_only(cases: list[AnyCase], tensors: tuple[str, ...], path: Path) -> Dump[AnyCase]:
    """A single file's name and folder may say what the flags do not."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    stems = [
        stem,
        *(stem.removesuffix(tensor).rstrip("_.-") for tensor in DUMPED),
        path.absolute().parent.name.lower(),
    ]
    cases = next(filter(None, ([case for case in cases if case.entry.folder.lower() == x] for x in stems)), cases)
    if len(cases) > 1:
        raise OperandError(f"which layer is {path}? Give --layer, such as {cases[0].name}")
    there = [tensor for tensor in tensors if tensor in cases[0].entry.tensors] or list(tensors)
    there = [tensor for tensor in there if stem.endswith(tensor)] or [x for x in there if x in RESULTS] or there
    if len(there) > 1:
        raise OperandError(f"what does {path} hold? Give --tensor {' or --tensor '.join(there)}")
    return Dump(cases[0], there[0], path)


def exported_as(path: Path) -> tuple[Case | UnitCase, str] | None:
    """The case and tensor of a file that hwsim export wrote and that is still in its place."""
    root = path.absolute().parent.parent
    if path.stem not in RESULTS or not is_export(root):
        return None
    relative = f"{path.absolute().parent.name}/{path.name}"
    for case in open_export(root).in_order:
        if path.stem in case.entry.tensors and any(
            file.path == relative for file in case.entry.tensors[path.stem].files.values()
        ):
            return case, path.stem
    return None


def plain_pair(
    expected: Path, measured: Path, word: Word | None, reading: Reading, shape: tuple[int, ...] | None
) -> Pair:
    """Two files with no manifest. What the flags say of the dump holds for the other too, where that needs it."""
    count = None if shape is None else math.prod(shape)
    meaning = Reading(signed=reading.signed, bits=reading.bits)
    sampled = reading if text.suffix_of(str(expected)) == ".vcd" else replace(reading, clock=None, valid=None)
    attempts = (meaning, replace(meaning, radix=reading.radix), replace(sampled, skip=0))
    for number, attempt in enumerate(attempts[-1:] if reading.lanes else attempts):
        try:
            golden = read_measurement(expected, word, attempt, count=count)
            break
        except DataError:
            if reading.lanes or number == len(attempts) - 1:
                raise
    if golden.unknown is not None:
        raise DataError(f"{golden.where(int(golden.unknown.argmax()))}: an expected number is unknown")
    found = read_measurement(measured, golden.word, reading, count=len(golden.stored))
    shape = shape or golden.shape
    unknown = None if found.unknown is None else found.unknown.reshape(shape)
    packing = Packing(reading.bits or golden.word.bits, reading.lanes or 1)
    return Pair("data", golden.word, golden.stored.reshape(shape), found.stored.reshape(shape), unknown, found, packing)
