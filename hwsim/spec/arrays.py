"""Arrays inside a spec: thresholds, tables, and a number for each column or cell."""

import base64
import io
import json
import os
import re
import zlib
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from hwsim.arith.arrays import Array, as_numbers
from hwsim.io.arrays import MAX_HEADER_BYTES, StoredArray, archive_keys

MAX_NUMBERS = 1 << 24
MOST_SPELLED_OUT = 3000
FILE_NAME = re.compile(r"(.*\.np[yz])(?::(.+))?", re.IGNORECASE | re.DOTALL)
_PACKED = "npy+zlib:"


class Numbers(str):
    """Text that holds an array whole, so that a spec stays frozen, hashable and free of the file that it came from."""

    array: Array

    def __new__(cls, array: Array) -> Self:
        array = np.array(array, np.float64, order="C")
        if array.size <= MOST_SPELLED_OUT and not np.isnan(array).any():
            text = json.dumps(_tidy(array))
        else:
            np.save(stream := io.BytesIO(), array)
            text = _PACKED + base64.b64encode(zlib.compress(stream.getvalue())).decode()
        numbers = super().__new__(cls, text)
        numbers.array, array.flags.writeable = array, False
        return numbers

    def __getnewargs__(self) -> tuple[Array]:  # type: ignore[override]
        return (self.array,)


def _tidy(array: Array) -> Any:
    return (array.astype(np.int64) if (np.abs(array) < 1e15).all() and (array % 1 == 0).all() else array).tolist()


def is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_PACKED)


def spelled_out(value: Any) -> Any:
    """A setting as a file shows it: a short array as lists."""
    return json.loads(value) if isinstance(value, str) and value.startswith("[") else value


def array_of(setting: "float | str") -> Array:
    return _parsed(setting).array if isinstance(setting, str) else np.asarray(setting, np.float64)  # type: ignore[union-attr]


def _numbers(given: Any) -> "float | Numbers":
    if isinstance(given, os.PathLike):
        given = os.fspath(given)
    if isinstance(given, str) and (file := FILE_NAME.fullmatch(given.strip())):
        return _settled(_read(file[1], file[2]))
    if isinstance(given, str):
        return _parsed(given)
    if not isinstance(given, list | tuple):
        return _settled(as_numbers(given, "it"))
    try:
        array = np.array(given, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("takes numbers, in rows of one length") from None
    return _settled(array)


@lru_cache(maxsize=64)
def _parsed(text: str) -> "float | Numbers":
    if isinstance(text, Numbers):
        return text
    try:
        if is_packed(text):
            array = _unpacked(text)
        else:
            parts = json.loads(text) if text.strip().startswith("[") else text.split(",") if "," in text else text
            array = np.array(parts, np.float64)
    except (ValueError, TypeError, OverflowError, RecursionError, zlib.error):
        advice = "; save it with np.save(name, hwsim.verify.measurements.read_array(file))" * os.path.isfile(text)
        raise ValueError(f"takes a number, a list or a .npy or .npz file, not '{text[:60]}'{advice}") from None
    return _settled(array)


def _unpacked(text: str) -> Array:
    stream = zlib.decompressobj()
    raw = stream.decompress(base64.b64decode(text[len(_PACKED) :]), 8 * MAX_NUMBERS + MAX_HEADER_BYTES)
    if not stream.eof:
        raise ValueError("it is too long, or ends before its checksum")
    return as_numbers(StoredArray(raw).whole(), "it")


def _as_floats(array: Array) -> Array:
    try:
        return array.astype(np.float64)
    except OverflowError:
        return np.array(np.inf)


def _settled(array: Array) -> "float | Numbers":
    if not 0 < array.size <= MAX_NUMBERS or np.isinf(array := _as_floats(array)).any():
        raise ValueError(f"takes from 1 to {MAX_NUMBERS:,} finite numbers")
    return Numbers(array) if array.ndim else float(array)


def _read(path: str, name: str | None) -> Array:
    path, key = os.path.expanduser(path), None
    if path.lower().endswith(".npz"):
        keys = archive_keys(path)
        if name not in keys and (name is not None or len(keys) != 1):
            raise ValueError(f"{path} holds {', '.join(keys[:12]) or 'no arrays'}; name one, as in {path}:NAME")
        key = name or keys[0]
    stored = StoredArray(path, key)
    if stored.size > MAX_NUMBERS:
        raise ValueError(f"{stored.name} is past the limit of {MAX_NUMBERS:,} numbers")
    return as_numbers(stored.whole(), stored.name)


NumberOrArray = Annotated[
    float | Numbers, PlainValidator(_numbers), PlainSerializer(lambda x: x if isinstance(x, float) else str(x))
]
