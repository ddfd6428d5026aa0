"""The arrays of .npy, .npz, .mat and .pt files. No pickle is loaded."""

import io
import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import DataError, FileError, HwsimError, OperandError, first_line, ignoring_warnings, suggest
from hwsim.formats import get_format
from hwsim.io import text
from hwsim.io.arrays import StoredArray, archive_keys
from hwsim.io.text import worded
from hwsim.verify.measurements.contents import MAX_ARRAY_BYTES, MAX_ITEMS, MAX_NESTING, Scalars, check_size

ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".pt", ".pth")
_FORMATS = {
    "float16": "fp16",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
# Loaders by name; the only array of a file that has no names goes by "".
Loaders = Mapping[str, Callable[[], Any]]


def read_numbers(path: str, name: str | None) -> Scalars:
    loaders = arrays_in(path)
    return load(path, key := _chosen(path, loaders, name), loaders[key])


def arrays_in(path: str) -> Loaders:
    suffix = text.suffix_of(path)
    with _reading(path):
        if suffix == ".npy":
            return {"": partial(_npy, path)}
        if text.is_gzipped(path):
            raise FileError(f"{path} is an archive within an archive; unzip it first")
        loaders = {".npz": _npz, ".mat": variables_in}.get(suffix, tensors_in)(path)
    if not loaders:
        raise DataError(f"{path} holds no arrays")
    return loaders


def loaded(path: str, loader: Callable[[], Any]) -> Any:
    with _reading(path):
        return loader()


def load(path: str, key: str, loader: Callable[[], Any]) -> Scalars:
    name, found = f"{path}[{key!r}]" if key else path, loaded(path, loader)
    try:
        array = as_numbers(found, name)
    except OperandError as error:
        raise DataError(str(error)) from error
    if not array.size:
        raise DataError(f"{name} holds no numbers: its shape is {array.shape}")
    own = _FORMATS.get(getattr(found.dtype, "name", str(found.dtype)).removeprefix("torch."))
    shape = array.shape or (1,)
    return Scalars(
        path=path,
        items=array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1),
        shape=shape,
        where=lambda index: f"{name}[{', '.join(str(i) for i in np.unravel_index(index, shape))}]",
        format=get_format(own) if own else None,
    )


def _chosen(path: str, loaders: Loaders, name: str | None) -> str:
    if "" in loaders or (name is None and len(loaders) == 1):
        return next(iter(loaders))
    if name is None:
        raise DataError(f"{path} holds {len(loaders)} arrays; give --name, and {suggest('', loaders)}")
    matches = [name] if name in loaders else [key for key in loaders if key.lower() == name.lower()]
    if len(matches) != 1:
        raise DataError(f"{path} has no array {name!r}; {suggest(name, loaders)}")
    return matches[0]


@contextmanager
def _reading(path: str) -> Iterator[None]:
    with text.opened(path):  # For its checks and its messages.
        pass
    try:
        with ignoring_warnings():
            yield
    except HwsimError:
        raise
    except Exception as error:  # On a damaged file, these libraries raise nearly anything.
        raise FileError(f"cannot read {path}: it is damaged, or of another kind ({first_line(error)})") from error


def _npy(path: str, key: str | None = None) -> Array:
    is_gzipped = text.is_gzipped(path)
    stored = StoredArray(text.all_bytes(path, MAX_ARRAY_BYTES) if is_gzipped else path, key)
    check_size(path if is_gzipped else stored.name, stored.size, stored.dtype.itemsize)
    return stored.whole(MAX_ARRAY_BYTES)


def _npz(path: str) -> Loaders:
    return {key: partial(_npy, path, key) for key in archive_keys(path)}


_PIECE_BYTES = 1 << 20


def tensors_in(path: str) -> dict[str, Callable[[], Any]]:
    """Return a loader for each tensor, named by its keys and positions with dots between them."""
    import torch

    def checked(tensor: torch.Tensor) -> torch.Tensor:
        check_size(path, tensor.numel(), tensor.element_size())
        if tensor.is_meta:
            raise DataError(f"{path} holds a tensor without numbers, from the meta device")
        return tensor.detach().resolve_neg().resolve_conj()

    if zipfile.is_zipfile(path):
        _check_archive(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(f"{path} is damaged, or holds pickled objects, which are never loaded; save tensors") from error
    loaders: dict[str, Callable[[], Any]] = {}
    # A pickle can name one list many times, so a small file may hold any number of items.
    for number, (key, item) in enumerate(_items(saved, "", 0)):
        if number == MAX_ITEMS:
            raise DataError(f"{path} holds more than the limit of {MAX_ITEMS:,} items; save tensors, and not lists")
        if isinstance(item, torch.Tensor):
            loaders[key] = partial(checked, item)
    return loaders


def _items(item: object, key: str, depth: int) -> Iterator[tuple[str, object]]:
    yield key, item
    if isinstance(item, Mapping | list | tuple) and depth < MAX_NESTING:
        for part, inner in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _items(inner, f"{key}.{part}" if key else str(part), depth + 1)


def _check_archive(path: str) -> None:
    """torch does not compare the checksums that it wrote. zipfile does, at the end of each member."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > MAX_ARRAY_BYTES:
            raise DataError(f"{path} is over {worded(MAX_ARRAY_BYTES)}")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise DataError(f"{path} is damaged, or was not written by torch.save")
        for member in members:
            if member.CRC:  # torch can be told to write none.
                with archive.open(member) as file:
                    while file.read(_PIECE_BYTES):
                        pass


_HEADER_BYTES, _TAG_BYTES = 128, 8
# The types of data elements, and the classes of matrices.
_MATRIX, _COMPRESSED, _PLAIN_TYPES = 14, 15, (*range(1, 8), 9, 12, 13, 16, 17, 18)
_CELL, _CHAR, _NUMERIC = 1, 4, range(6, 16)
_COMPLEX_FLAG = 1 << 11


def variables_in(path: str) -> dict[str, Callable[[], Array]]:
    from scipy.io import loadmat, matlab, whosmat

    def variable(position: int, key: str, shape: tuple[int, ...], kind: str) -> Array:
        name = f"{path}[{key!r}]"
        if kind in ("struct", "object", "sparse", "function", "opaque"):
            raise DataError(f"{name} is a MATLAB {kind}; save it as a plain matrix")
        check_size(name, math.prod(shape), 1)
        source = io.BytesIO(_alone(path, position, name)) if version else path  # Version 4 is read in Python.
        array = np.asarray(loadmat(source, variable_names=[key])[key])
        # MATLAB stores small whole doubles as bytes. loadmat's own way to undo that drops imaginary parts.
        return array.astype(kind) if kind in ("double", "single") and array.dtype.kind in "iu" else array

    if (version := matlab.matfile_version(path)[0]) == 2:
        raise DataError(f"{path} is a MATLAB v7.3 file, which is HDF5; save it again with save(..., '-v7')")
    return {listed[0]: partial(variable, position, *listed) for position, listed in enumerate(whosmat(path))}


def _alone(path: str, position: int, name: str) -> bytes:
    """A file of that one variable, uncompressed."""
    with open(path, "rb") as file:
        header = file.read(_HEADER_BYTES)
        order = "<" if header.endswith(b"IM") else ">"
        for _ in range(position):
            file.seek(struct.unpack(f"{order}II", file.read(_TAG_BYTES))[1], io.SEEK_CUR)
        tag = file.read(_TAG_BYTES)
        data = file.read(_checked_length(tag, order, name))
    if struct.unpack(f"{order}II", tag)[0] == _COMPRESSED:
        inflater = zlib.decompressobj()
        tag = inflater.decompress(data, _TAG_BYTES)
        length = _checked_length(tag, order, name)
        # Asking for more than there should be makes zlib compare its checksum.
        if len(data := inflater.decompress(inflater.unconsumed_tail, length + 1)) > length or not inflater.eof:
            raise ValueError("a variable does not end where it says")
    whole = b"".join((header, tag, data))
    _end_of_matrix(whole, _HEADER_BYTES, order, name, 0)
    return whole


def _checked_length(tag: bytes, order: str, name: str) -> int:
    if (length := int(struct.unpack(f"{order}II", tag)[1])) > MAX_ARRAY_BYTES:
        raise DataError(f"{name} is over {worded(MAX_ARRAY_BYTES)}")
    return length


def _end_of_matrix(data: bytes, at: int, order: str, name: str, depth: int) -> int:
    """Walk a matrix's elements as scipy does: by the matrix's class, whatever length it states."""
    kind, length = struct.unpack_from(f"{order}II", data, at)
    if kind != _MATRIX:
        raise ValueError("a matrix is missing")
    if not length:
        return at + _TAG_BYTES
    [flags] = struct.unpack_from(f"{order}I", data, at + 2 * _TAG_BYTES)
    shape, at = _plain_element(data, at + 3 * _TAG_BYTES, order)
    _, at = _plain_element(data, at, order)  # Its name.
    count, matrix_class = math.prod(struct.unpack(f"{order}{len(shape) // 4}I", shape)), flags & 255
    if count > len(data) - at or len(shape) < 2 * 4:
        raise ValueError("a matrix does not have its shape")
    if matrix_class == _CELL and depth < MAX_NESTING:
        for _ in range(count):
            at = _end_of_matrix(data, at, order, name, depth + 1)
        return at
    if matrix_class != _CHAR and matrix_class not in _NUMERIC:
        raise DataError(f"{name} holds other things than numbers and text; save it as a plain matrix")
    for _ in range(2 if flags & _COMPLEX_FLAG and matrix_class != _CHAR else 1):
        _, at = _plain_element(data, at, order)
    return at


def _plain_element(data: bytes, at: int, order: str) -> tuple[memoryview, int]:
    """Return a data element's contents, and where it ends."""
    kind, length = struct.unpack_from(f"{order}II", data, at)
    start, end = at + _TAG_BYTES, at + _TAG_BYTES + length + -length % 8
    if kind >> 16:  # Up to four bytes lie within their tag.
        kind, length, start, end = kind & 0xFFFF, kind >> 16, at + 4, at + _TAG_BYTES
    if kind not in _PLAIN_TYPES or start + length > min(end, len(data)):
        raise ValueError("a matrix's numbers are cut short, or of no known type")
    return memoryview(data)[start : start + length], end
