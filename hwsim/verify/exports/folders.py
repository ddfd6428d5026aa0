"""The tensors in one folder of an export."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from hwsim.arith.arrays import Array
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import FileError, HwsimError, UnknownNameError, first_line, suggest
from hwsim.formats import Format, IntegerFormat, get_format
from hwsim.verify.exports.filetypes import Memory, read_file
from hwsim.verify.exports.layout import FileType
from hwsim.verify.exports.manifest import NAME, CaseEntry, FileEntry, Manifest, OutputStageEntry, UnitEntry
from hwsim.verify.measurements import text
from hwsim.verify.words import Packing, Word

_QUICKEST_FIRST = (FileType.NPY, FileType.RAW, FileType.HEX, FileType.BIN, FileType.COE, FileType.MIF, FileType.C)
Entry = TypeVar("Entry", CaseEntry, UnitEntry)


def checksum(path: Path) -> str:
    with text.opened(str(path)) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def grid_entry(grid: QuantParams) -> OutputStageEntry:
    return OutputStageEntry.model_validate(vars(grid) | {"format": replace(grid.format, name="").name})


def grid_of(stage: OutputStageEntry) -> QuantParams:
    fmt = IntegerFormat.from_name(stage.format)
    assert fmt is not None
    return QuantParams(fmt, stage.scale, stage.zero_point, stage.low, stage.high)


@dataclass(frozen=True, eq=False)
class Folder(Generic[Entry]):
    """Its files are read when they are asked for."""

    root: Path
    manifest: Manifest
    entry: Entry

    @property
    def name(self) -> str:
        return self.entry.name

    def memory(self, tensor: str) -> Memory:
        if tensor not in self.entry.tensors:
            raise UnknownNameError(f"{self.name} has no tensor '{tensor}'; {suggest(tensor, self.entry.tensors)}")
        entry, layout = self.entry.tensors[tensor], self.manifest.layout
        word = Word(entry.bits, entry.signed, entry.fraction_bits)
        if str(word) != entry.format:
            word = Word.of(self._format(entry.format))
        packing = Packing(entry.lane_bits, entry.lanes, layout.lane_order, layout.byte_order)
        return Memory(f"{self.entry.folder}_{tensor}", word, entry.axes, entry.shape, packing)

    def in_file_order(self, tensor: str, kind: FileType | None = None) -> Array:
        """A file of a given `kind` is read as a bench would read it."""
        memory, files = self.memory(tensor), self.entry.tensors[tensor].files
        chosen = kind or next(one for one in _QUICKEST_FIRST if one in files)
        with self._trusting_the_manifest():
            return read_file(self._checked(files[chosen]), chosen, memory, as_a_dump=kind is not None)

    def _format(self, name: str) -> Format:
        return get_format(name)

    def _checked(self, file: FileEntry) -> Path:
        if checksum(path := self.root / file.path) != file.sha256:
            raise FileError(f"{path} has changed since it was exported: its SHA-256 is not the manifest's")
        return path

    @contextmanager
    def _trusting_the_manifest(self) -> Iterator[None]:
        try:
            yield
        except (HwsimError, MemoryError):
            raise
        except Exception as error:  # A wrong number can fail anywhere in numpy or a kernel.
            raise FileError(f"{self.root / NAME} does not fit the files of {self.name}: {first_line(error)}") from error
