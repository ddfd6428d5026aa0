"""Bench logs with named columns, and plain matrices."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import DataError, first_line
from hwsim.io import StrPath, text
from hwsim.io.text import worded
from hwsim.verify.measurements import array_files
from hwsim.verify.measurements.contents import (
    MAX_TABLE_ARRAYS,
    MAX_TABLE_BYTES,
    NO_FLAGS,
    RADIXES,
    Patterns,
    Reading,
    Scalars,
)
from hwsim.verify.measurements.layout import column_of, find_layout
from hwsim.verify.measurements.meaning import Meaning
from hwsim.verify.measurements.parsing import parse


class BenchTable(ABC):
    """Columns go by their heading in any case, or by their position from 0."""

    path: str
    headings: tuple[str, ...]
    """The header's cells, or none if there is no header."""
    width: int
    unit_rows: tuple[tuple[str, ...], ...] = ()
    remarks: tuple[str, ...] = ()
    """Titles, comments, and the settings in a file of arrays."""

    @property
    def names(self) -> tuple[str, ...]:
        """The headings in lower case."""
        return tuple(heading.lower() for heading in self.headings)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def numbers(self, column: str | int, signed: bool | None = None) -> Array:
        """Return float64. A bad or empty cell is an error. `signed` says whether bit patterns are two's complement."""

    @abstractmethod
    def texts(self, column: str | int) -> Array: ...

    @abstractmethod
    def where(self, row: int) -> str: ...

    def has(self, name: str) -> bool:
        return name.strip().lower() in self.names

    def _position(self, column: str | int) -> int:
        return column_of(self.path, self.names, self.width, column)


class _TextTable(BenchTable):
    def __init__(self, path: str, reading: Reading) -> None:
        self._layout, self._reading = find_layout(path, reading), reading
        self.path, self.headings, self.width = path, self._layout.headings, self._layout.width
        self.unit_rows, self.remarks = self._layout.unit_rows, self._layout.remarks

    @cached_property
    def _length(self) -> int:
        return sum(len(batch) for batch in self._layout.source(0).batches())

    def __len__(self) -> int:
        return self._length

    def numbers(self, column: str | int, signed: bool | None = None) -> Array:
        position, radixes = self._position(column), self._layout.radixes
        signed = self._reading.signed if signed is None else signed
        if signed is None and radixes.get(position, "").lower() == "unsigned":
            signed = False
        return _floats(self.contents(position), replace(self._reading, signed=signed), allows_nan=False)

    def contents(self, position: int | None) -> Patterns | Scalars:
        return parse(self._layout.source(position), RADIXES[self._reading.radix or "dec"], ())

    def texts(self, column: str | int) -> Array:
        batches = self._layout.source(self._position(column)).batches()
        cells = (b"\n".join(batch.words()).decode().split("\n") for batch in batches)
        return np.concatenate([np.array(piece, np.dtypes.StringDType()) for piece in cells])

    def where(self, row: int) -> str:
        return self._layout.source(0).where(row)


class _ArrayTable(BenchTable):
    def __init__(self, path: str) -> None:
        found = dict(_vectors(path))
        # Single numbers beside the vectors are settings, and no columns.
        longest = max(array.size for array in found.values())
        self._columns = [(key, array) for key, array in found.items() if array.size > 1 or longest == 1]
        if not longest or any(array.shape != (longest,) for _, array in self._columns):
            shapes = ", ".join(f"{key} {array.shape}" for key, array in self._columns[:12])
            raise DataError(f"{path} is no table, which is named vectors of one length; it has {shapes.strip()}")
        self.path, self.width = path, len(self._columns)
        self.headings = tuple(key.strip() for key, _ in self._columns)
        self.remarks = tuple(
            f"{key}: {array.astype(str)[0]}"
            for key, array in found.items()
            if array.size == 1 and array.dtype.kind == "U"
        )

    def __len__(self) -> int:
        return len(self._columns[0][1])

    def numbers(self, column: str | int, signed: bool | None = None) -> Array:
        key, array = self._columns[self._position(column)]
        return _floats(array_files.load(self.path, key, lambda: array), NO_FLAGS, allows_nan=False)

    def texts(self, column: str | int) -> Array:
        key, array = self._columns[self._position(column)]
        if array.dtype == object:  # A MATLAB cell array.
            array = np.array(["".join(map(str, np.ravel(cell))) for cell in array])
        try:
            return np.strings.strip(array.astype(np.dtypes.StringDType()))
        except (TypeError, ValueError) as error:
            raise DataError(f"{self.path}[{key!r}] holds no text: {first_line(error)}") from error

    def where(self, row: int) -> str:
        return f"{self.path}, index {row}"


def read_table(path: StrPath, reading: Reading = NO_FLAGS) -> BenchTable:
    """Delimited text, or a file of arrays that are vectors of one length."""
    name = os.fspath(path)
    return _ArrayTable(name) if text.suffix_of(name) in array_files.ARRAY_SUFFIXES else _TextTable(name, reading)


def read_array(path: StrPath, reading: Reading = NO_FLAGS) -> Array:
    """An array in its own shape, or a table's cells as a matrix, in float64."""
    name = os.fspath(path)
    if text.suffix_of(name) in array_files.ARRAY_SUFFIXES:
        contents: Patterns | Scalars = array_files.read_numbers(name, reading.name)
    else:
        table = _TextTable(name, reading)
        contents = table.contents(None if reading.name is None else table._position(reading.name))
    return _floats(contents, reading, allows_nan=True).reshape(contents.shape)


def _vectors(path: str) -> Iterator[tuple[str, Array]]:
    """All of a file's arrays, without their axes of length 1 if that leaves a vector."""
    if len(loaders := array_files.arrays_in(path)) > MAX_TABLE_ARRAYS:
        raise DataError(f"{path} holds {len(loaders):,} arrays, past a table's limit of {MAX_TABLE_ARRAYS:,}")
    size = 0
    for key, loader in loaders.items():
        found = array_files.loaded(path, loader)
        array = found if isinstance(found, np.ndarray) else as_numbers(found, f"{path}[{key!r}]")
        if (size := size + array.nbytes) > MAX_TABLE_BYTES:
            raise DataError(f"{path}: its arrays together are over {worded(MAX_TABLE_BYTES)}")
        yield key, array.reshape(-1) if array.size in array.shape or not array.ndim else array


def _floats(contents: Patterns | Scalars, reading: Reading, allows_nan: bool) -> Array:
    if isinstance(contents, Patterns):
        _, contents = Meaning(None, reading, rounds=False).of(contents)
    if contents.unknown is not None and contents.unknown.any():
        contents.refuse(contents.unknown, lambda _: "a cell is empty or unknown, where a number is needed")
    try:
        values = contents.items.astype(np.float64, copy=not contents.is_text)
    except OverflowError as error:
        raise DataError(f"{contents.path} holds a number too large for float64") from error
    if not allows_nan and not np.isfinite(values).all():
        contents.refuse(~np.isfinite(values), lambda i: f"{values[i]} is not a finite number")
    return values
