"""The variables of a .mat file. scipy's reader crashes the process on a damaged one, so each is looked over first."""

import io
import math
import struct
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.verify.measurements.limits import MAX_ARRAY_BYTES, MAX_NESTING, check_size, worded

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
    """Goes from element to element as scipy does: by the matrix's class, whatever length it states."""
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
    """Its contents, and its end."""
    kind, length = struct.unpack_from(f"{order}II", data, at)
    start, end = at + _TAG_BYTES, at + _TAG_BYTES + length + -length % 8
    if kind >> 16:  # Up to four bytes lie within their tag.
        kind, length, start, end = kind & 0xFFFF, kind >> 16, at + 4, at + _TAG_BYTES
    if kind not in _PLAIN_TYPES or start + length > min(end, len(data)):
        raise ValueError("a matrix's numbers are cut short, or of no known type")
    return memoryview(data)[start : start + length], end
