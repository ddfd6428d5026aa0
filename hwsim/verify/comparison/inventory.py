"""Sorting the files of a dump folder: which result each one holds, or why it is not read."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hwsim.errors import FileError
from hwsim.verify.exports import Case, Export, UnitCase, is_export, open_export
from hwsim.verify.exports.folders import checksum
from hwsim.verify.exports.manifest import NAME
from hwsim.verify.measurements import SUFFIXES, text
from hwsim.verify.vectors.signals import ADC_CODES, RESULTS

DUMPED = (ADC_CODES, *RESULTS)
"""The tensors that a bench can dump, in the order in which they are computed."""
MAX_FILES = 100_000

_NAME_HINTS = {
    ADC_CODES: r"adc",
    "accumulators": r"accum|(?<![a-z])(accs?|p?sums?)(?![a-z])|result",
    "outputs": r"output|(?<![a-z])d?outs?(?![a-z])|result",
}
# Files with these suffixes hold other things as often as dumps.
_GENERAL_SUFFIXES = (".txt", ".dat", ".csv", ".tsv", ".h", ".vcd")
_NEVER_DUMPS = (".v", ".sv", ".vhd", ".vhdl", ".py", ".c", ".cpp", ".o", ".md", ".html", ".pdf", ".png", ".svg")
_WORD = re.compile(r"(?i)(?:(?:0x|\d*'s?[hbd])?[\da-fxz_]+h?)")

_Result = tuple[Case | UnitCase, str]


@dataclass(frozen=True)
class Unread:
    """A file in the dump folder that was not compared."""

    path: str
    reason: str
    is_likely_dump: bool = False


class Inventory:
    """`found` has the file of each of the chosen cases' `tensors` that has one, and `unread` every other file."""

    def __init__(self, export: Export, cases: Sequence[Case | UnitCase], tensors: Sequence[str], folder: Path) -> None:
        self._folder, self._cases, self._tensors = folder, cases, tensors
        self._by_folder = {_key(case.entry.folder): case for case in export.in_order}
        self._implied_case = cases[0] if len(cases) == 1 else self._by_folder.get(_key(folder.resolve().name))
        # Another export can stand in for a chip. In a copy of this one, a dump is a file that has changed.
        other = open_export(folder).manifest if is_export(folder) else None
        self._exported = {folder / file.path: file.sha256 for file in other.files} if other else {}
        is_copy = other == export.manifest
        own = {identity(export.root / path) for path in (NAME, *(file.path for file in export.manifest.files))}

        self.unread: list[Unread] = []
        candidates, strays = defaultdict[_Result, list[Path]](list), list[Path]()
        for count, path in enumerate(_files(folder)):
            if count == MAX_FILES:
                raise FileError(f"{folder} has more than the limit of {MAX_FILES:,} files; give dumps their own folder")
            case, tensor = self._named(path)
            if identity(path) in own - {None} or (is_copy and self._is_as_exported(path)):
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
        """Two of three signs: its name suggests a result, a result has no dump, and it holds numbers."""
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


def identity(path: Path) -> tuple[int, int] | None:
    """It is equal for all names and links of one file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _key(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.lower()))


def _files(folder: Path, above: tuple[object, ...] = ()) -> Iterator[Path]:
    """Every file below the folder. A hidden folder, such as .git, and a link that leads back up count as one file."""
    above = (*above, identity(folder))
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}") from error
    for path in paths:
        is_entered = path.is_dir() and not path.name.startswith(".") and identity(path) not in above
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
