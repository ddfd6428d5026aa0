"""Finding the dump of each result of an export, and reading it beside the expected numbers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic

from hwsim.errors import DataError, FileError, OperandError
from hwsim.io import text
from hwsim.verify.comparison.pair import TensorPair
from hwsim.verify.exports import Case, Export, UnitCase, is_export, open_export
from hwsim.verify.exports.manifest import NAME, checksum
from hwsim.verify.exports.reading import AnyCase
from hwsim.verify.measurements import SUFFIXES, Reading, read_measurement
from hwsim.verify.vectors.signals import ADC_CODES, RESULTS
from hwsim.verify.words import Packing, Word

DUMPED = (ADC_CODES, *RESULTS)
"""The tensors that a bench can dump, in the order in which they are computed."""
MAX_FILES = 100_000
_LISTED_FILES = 12

_NAME_HINTS = {
    ADC_CODES: r"adc",
    "accumulators": r"accum|(?<![a-z])(accs?|p?sums?)(?![a-z])|result",
    "outputs": r"output|(?<![a-z])d?outs?(?![a-z])|result",
}
# Files with these suffixes hold other things as often as dumps.
_GENERAL_SUFFIXES = (".txt", ".dat", ".csv", ".tsv", ".xlsx", ".h", ".vcd")
_NEVER_DUMPS = (".v", ".sv", ".vhd", ".vhdl", ".py", ".c", ".cpp", ".o", ".md", ".html", ".pdf", ".png", ".svg")
_WORD = re.compile(r"(?i)(?:(?:0x|\d*'s?[hbd])?[\da-fxz_]+h?)")

_Result = tuple[Case | UnitCase, str]


@dataclass(frozen=True)
class Unread:
    """A file in the dump folder that was not compared."""

    path: str
    reason: str
    is_likely_dump: bool = False


class _Inventory:
    """`found` has the file of each of the chosen cases' `tensors` that has one, and `unread` every other file."""

    def __init__(self, export: Export, cases: Sequence[Case | UnitCase], tensors: Sequence[str], folder: Path) -> None:
        self._folder, self._cases, self._tensors = folder, cases, tensors
        self._by_folder = {_key(case.entry.folder): case for case in export.in_order}
        self._implied_case = cases[0] if len(cases) == 1 else self._by_folder.get(_key(folder.resolve().name))
        # Another export can stand in for a chip. In a copy of this one, a dump is a file that has changed.
        other = open_export(folder).manifest if is_export(folder) else None
        self._exported = {folder / file.path: file.sha256 for file in other.files} if other else {}
        is_copy = other == export.manifest
        own = {_identity(export.root / path) for path in (NAME, *(file.path for file in export.manifest.files))}

        self.unread: list[Unread] = []
        candidates, strays = defaultdict[_Result, list[Path]](list), list[Path]()
        for count, path in enumerate(_files(folder)):
            if count == MAX_FILES:
                raise FileError(f"{folder} has more than the limit of {MAX_FILES:,} files; give dumps their own folder")
            case, tensor = self._named(path)
            if _identity(path) in own - {None} or (is_copy and self._is_as_exported(path)):
                self._leave(path, "they are the export's own files")
            elif case in cases and case is not None and tensor in tensors:
                candidates[case, tensor].append(path)
            elif case is not None and tensor in DUMPED:
                self._leave(path, "their layer or tensor was not chosen")
            elif case is not None or path in self._exported or path == folder / NAME or path.is_dir():
                self._leave(path, "they hold no result of this export")
            else:
                strays.append(path)
        self.found = {result: self._choose(result, paths, strays) for result, paths in candidates.items()}
        for path in strays:
            if self._is_likely_dump(path):
                self._leave(path, "they look like dumps, under other names than CASE/TENSOR", is_likely_dump=True)
            else:
                self._leave(path, "they do not look like dumps of these results")
        self.unread.sort(key=lambda one: (not one.is_likely_dump, one.path))

    def _leave(self, path: Path, reason: str, is_likely_dump: bool = False) -> None:
        self.unread.append(Unread(str(path), reason, is_likely_dump))

    def _is_as_exported(self, path: Path) -> bool:
        return path == self._folder / NAME or (path in self._exported and checksum(path) == self._exported[path])

    def _named(self, path: Path) -> tuple[Case | UnitCase | None, str]:
        """The case and tensor whose name the file has, in any letter case and with any separator and suffix."""
        name = Path(path.relative_to(self._folder).as_posix().lower().removesuffix(".gz"))
        if name.suffix not in _NEVER_DUMPS and not path.is_dir():
            for words in (_key(str(name.with_suffix(""))).split("_"), _key(str(name)).split("_")):
                for split in range(len(words)):
                    case = self._by_folder.get("_".join(words[:split])) if split else self._implied_case
                    if case is not None and (tensor := "_".join(words[split:])) in case.entry.tensors:
                        return case, tensor
        return None, ""

    def _choose(self, result: _Result, paths: list[Path], strays: list[Path]) -> Path:
        """A known suffix comes first, and in an export's folder a file that hwsim did not write."""
        known = [path for path in paths if text.suffix_of(path.name) in SUFFIXES] or paths
        strays += (path for path in paths if path not in known)
        best = ([path for path in known if not self._is_as_exported(path)] if known[1:] else []) or known[:1]
        if best[1:]:
            raise FileError(f"both {best[0]} and {best[1]} could be the {result[1]} of {result[0].name}; name one")
        for path in set(known) - set(best):
            self._leave(path, "they were exported beside a file that was read")
        return best[0]

    def _is_likely_dump(self, path: Path) -> bool:
        """A likely dump has two of three signs: its name suggests a result, a result has no dump, it holds numbers."""
        if text.suffix_of(path.name) in _NEVER_DUMPS:
            return False
        relative = path.relative_to(self._folder)
        words = f"_{_key(str(relative))}_"
        owner = max((key for key in self._by_folder if f"_{key}_" in words), key=len, default=None)
        cases = [case for case in self._cases if owner is None or case is self._by_folder[owner]]
        wanted = [(case, tensor) for case in cases for tensor in self._tensors if tensor in case.entry.tensors]
        name = f"_{_key(path.name.removesuffix('.out'))}_"
        hinted = {tensor for tensor, hint in _NAME_HINTS.items() if re.search(hint, name.replace(f"_{owner}_", "_"))}
        if hinted and not hinted.intersection(self._tensors):
            return False
        is_named = any(tensor in hinted for _, tensor in wanted)
        is_needed = any(result not in self.found for result in wanted)
        return (is_named and is_needed) or ((is_named or is_needed) and _holds_numbers(path))


def _identity(path: Path) -> tuple[int, int] | None:
    """The device and inode, which are equal for all names and links of one file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _key(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def _files(folder: Path, above: tuple[object, ...] = ()) -> Iterator[Path]:
    """Every file below the folder. A hidden folder, such as .git, and a link that leads back up count as one file."""
    above = (*above, _identity(folder))
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}") from error
    for path in paths:
        is_entered = path.is_dir() and not path.name.startswith(".") and _identity(path) not in above
        yield from _files(path, above) if is_entered else [path]


def _holds_numbers(path: Path) -> bool:
    if (suffix := text.suffix_of(path.name)) in SUFFIXES and suffix not in _GENERAL_SUFFIXES:
        return True
    try:
        lines = [re.sub(r"(//|#).*", "", line[:1000]) for line in text.head(str(path), 200)]
    except FileError:
        return False
    words = re.findall(r"[\w']+", "\n".join(lines))
    return 4 * sum(bool(_WORD.fullmatch(word)) for word in words) > 3 * len(words)


@dataclass(frozen=True)
class Dump(Generic[AnyCase]):
    case: AnyCase
    tensor: str
    path: Path

    def read(self, reading: Reading) -> TensorPair:
        memory = self.case.memory(self.tensor)
        packing, read = memory.packing, partial(read_measurement, self.path, memory.word, reading)
        try:
            found = read(packing=packing, count=memory.depth * packing.lanes)
        except DataError as error:
            try:  # One number a word needs nothing to fill a row's last word.
                found = read(packing=replace(packing, lanes=1), count=math.prod(memory.shape))
            except DataError:
                raise error from None
        expected, measured = self.case.in_file_order(self.tensor), memory.shaped(found.stored)
        unknown = None if found.unknown is None else memory.shaped(found.unknown)
        case: Case | UnitCase = self.case
        owners = (None, case) if isinstance(case, UnitCase) else (case, None)
        return TensorPair(self.tensor, memory.word, expected, measured, unknown, found, packing, *owners)


@dataclass
class Dumps(Generic[AnyCase]):
    """What a folder or a file holds of the chosen cases' results."""

    dumps: list[Dump[AnyCase]] = field(default_factory=list, repr=False)
    """The dumps lie in the order in which they were computed."""
    missing_tensors: dict[str, list[str]] = field(default_factory=dict)
    """The results that have no dump, by the name of their case."""
    unread: list[Unread] = field(default_factory=list)
    """Every other file in the dump folder."""

    @property
    def missing(self) -> list[str]:
        """The cases that have no dump at all."""
        dumped = {dump.case.name for dump in self.dumps}
        return [name for name in self.missing_tensors if name not in dumped]

    @property
    def omissions(self) -> list[str]:
        """Sentences on what was not compared."""
        missing = self.missing
        results = [x if x in missing else f"{x} {' and '.join(own)}" for x, own in self.missing_tensors.items()]
        found = [f"Not compared, since they have no dump: {', '.join(results)}"] if results else []
        for reason in dict.fromkeys(one.reason for one in self.unread if not one.is_likely_dump):
            paths = [one.path for one in self.unread if one.reason == reason]
            rest = len(paths) - _LISTED_FILES
            more = f" and {rest:,} more, which compare --json lists" if rest > 0 else ""
            found.append(f"Not read, since {reason}: {', '.join(paths[:_LISTED_FILES])}{more}")
        return found + self._complaints

    @property
    def _complaints(self) -> list[str]:
        advice = "name it CASE/TENSOR, or move it out of the folder"
        return [f"{x.path} looks like a dump, and was not read; {advice}" for x in self.unread if x.is_likely_dump]

    def refuse_unread(self) -> None:
        if self._complaints:
            raise FileError(self._complaints[0])


def find_dumps(
    export: Export, measured: Path, patterns: Iterable[str] | None, tensor: str | None
) -> tuple[list[Dump[Case]], list[str]]:
    """The dumps of the layers on the array, and the names of those that have none."""
    dumps = dumps_of(export, export.matching(patterns), measured, tensor)
    dumps.refuse_unread()
    return dumps.dumps, dumps.missing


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
        inventory = _Inventory(export, cases, tensors, measured)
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


def refuse_own_file(measured: Path, *expected: Path) -> None:
    if (own := _identity(measured)) and own in map(_identity, expected):
        raise FileError(f"{measured} holds the expected numbers themselves; name the file that the chip or bench wrote")


def _the_only(cases: list[AnyCase], tensors: tuple[str, ...], path: Path) -> Dump[AnyCase]:
    """A single file's name and folder may say what the flags do not."""
    stem = Path(path.name.lower().removesuffix(".gz")).stem
    folder = path.absolute().parent.name.lower()
    stems = [stem, *(stem.removesuffix(tensor).rstrip("_.-") for tensor in DUMPED), folder]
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
        tensor = case.entry.tensors.get(path.stem)
        if tensor and any(file.path == relative for file in tensor.files.values()):
            return case, path.stem
    return None


def plain_pair(
    expected: Path, measured: Path, word: Word | None, reading: Reading, shape: tuple[int, ...] | None
) -> TensorPair:
    """Read two files that have no manifest. The flags describe the dump, and the other file if it needs them."""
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
    return TensorPair(
        "data", golden.word, golden.stored.reshape(shape), found.stored.reshape(shape), unknown, found, packing
    )
