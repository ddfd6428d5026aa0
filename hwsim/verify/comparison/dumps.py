"""Finding the measured files that belong to an export, and reading each beside its simulated twin."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Generic

from hwsim.errors import DataError, FileError, OperandError
from hwsim.verify.comparison.pair import Pair
from hwsim.verify.exports import Case, Export, UnitCase, is_export, open_export
from hwsim.verify.exports.folders import checksum
from hwsim.verify.exports.reading import AnyCase
from hwsim.verify.measurements import SUFFIXES, Reading, read_measurement
from hwsim.verify.vectors.signals import ADC_CODES, RESULTS
from hwsim.verify.words import Packing, Word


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


def find_dumps(
    export: Export, measured: Path, patterns: Iterable[str] | None, tensor: str | None
) -> tuple[list[Dump[Case]], list[str]]:
    """Of the layers on the array."""
    return dumps_of(export.matching(patterns), measured, tensor)


def dumps_of(cases: list[AnyCase], measured: Path, tensor: str | None) -> tuple[list[Dump[AnyCase]], list[str]]:
    """In the order in which they were computed; and the names of the layers that have none."""
    if tensor not in (None, *RESULTS, ADC_CODES):
        raise OperandError(f"--tensor is {', '.join(RESULTS)} or {ADC_CODES}, not '{tensor}'")
    if not measured.exists():
        raise FileError(f"there is no {measured}")
    tensors = RESULTS if tensor is None else (tensor,)
    if not measured.is_dir():
        return [_the_only(cases, tensors, measured)], []
    dumps = [dump for case in cases for dump in _in_folder(case, tensors, measured, len(cases) == 1)]
    if not dumps:
        first = next((tensor for tensor in tensors if tensor in cases[0].entry.tensors), tensors[0])
        example = measured / cases[0].entry.folder / f"{first}.hex"
        raise FileError(f"{measured} has no dump of {' or '.join(tensors)}, such as {example}")
    return dumps, [case.name for case in cases if all(dump.case is not case for dump in dumps)]


def _the_only(cases: list[AnyCase], tensors: tuple[str, ...], path: Path) -> Dump[AnyCase]:
    """A single file's name and folder may say what the flags do not."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    stems = [
        stem,
        *(stem.removesuffix(tensor).rstrip("_.-") for tensor in RESULTS),
        path.absolute().parent.name.lower(),
    ]
    cases = next(filter(None, ([case for case in cases if case.entry.folder.lower() == x] for x in stems)), cases)
    if len(cases) > 1:
        raise OperandError(f"which layer is {path}? Give --layer, such as {cases[0].name}")
    there = [tensor for tensor in tensors if tensor in cases[0].entry.tensors] or list(tensors)
    there = [tensor for tensor in there if stem.endswith(tensor)] or there
    if len(there) > 1:
        raise OperandError(f"what does {path} hold? Give --tensor {' or --tensor '.join(there)}")
    return Dump(cases[0], there[0], path)


def _in_folder(case: AnyCase, tensors: tuple[str, ...], folder: Path, is_alone: bool) -> Iterator[Dump[AnyCase]]:
    name = case.entry.folder
    for tensor in (tensor for tensor in tensors if tensor in case.entry.tensors):
        stems = [f"{name}{joint}{tensor}" for joint in "/_."] + [tensor] * is_alone
        names = map("".join, product(stems, SUFFIXES, ("", ".gz")))
        found = [folder / name for name in names if (folder / name).is_file()]
        golden = [case.root / file.path for file in case.entry.tensors[tensor].files.values()]
        found = [path for path in found if not any(own.exists() and path.samefile(own) for own in golden)]
        if len(found) > 1:  # In a copy of an export, the dump is the file that is no longer as it was written.
            own = open_export(folder).manifest.files if is_export(folder) else []
            sums = {file.sha256 for file in own}
            found = [path for path in found if checksum(path) not in sums] or found[:1]
        if len(found) > 1:
            raise FileError(f"both {found[0]} and {found[1]} could be the {tensor} of {case.name}; name one")
        yield from (Dump(case, tensor, path) for path in found)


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
    attempts = (meaning, replace(meaning, radix=reading.radix), replace(reading, skip=0))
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
