"""Arrays inside a spec: thresholds, tables, and a number for each column or cell."""

import base64
import io
import json
import os
import re
import zipfile
import zlib
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import HwsimError, first_line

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
    try:
        return _settled(np.array(given, np.float64) if isinstance(given, list | tuple) else as_numbers(given, "it"))
    except (TypeError, ValueError) as error:
        if isinstance(error, HwsimError) or "takes" in str(error):
            raise
        raise ValueError("takes numbers, in rows of one length") from None


@lru_cache(maxsize=64)
def _parsed(text: str) -> "float | Numbers":
    if isinstance(text, Numbers):
        return text
    try:
        if is_packed(text):
            raw = zlib.decompressobj().decompress(base64.b64decode(text[len(_PACKED) :]), 8 * MAX_NUMBERS + 1024)
            array = np.load(io.BytesIO(raw), allow_pickle=False)
        else:
            parts = json.loads(text) if text.strip().startswith("[") else text.split(",") if "," in text else text
            array = np.array(parts, np.float64)
    except (ValueError, TypeError, EOFError, RecursionError, zlib.error):
        advice = "; save it with np.save(name, hwsim.verify.measurements.read_array(file))" * os.path.isfile(text)
        raise ValueError(f"takes a number, a list or a .npy or .npz file, not '{text[:60]}'{advice}") from None
    return _settled(array)


def _settled(array: Array) -> "float | Numbers":
    if not 0 < array.size <= MAX_NUMBERS or np.isinf(array := array.astype(np.float64)).any():
        raise ValueError(f"takes from 1 to {MAX_NUMBERS:,} finite numbers")
    return Numbers(array) if array.ndim else float(array)


def _read(path: str, name: str | None) -> Array:
    try:
        found = np.load(os.path.expanduser(path), mmap_mode="r", allow_pickle=False)
        if not isinstance(found, np.ndarray):
            with found as archive:
                if name not in archive.files and (name is not None or len(archive.files) != 1):
                    raise ValueError(f"it holds {', '.join(archive.files)}; name one, as in {path}:NAME")
                if archive.zip.getinfo(f"{name or archive.files[0]}.npy").file_size > 8 * MAX_NUMBERS + 1024:
                    raise ValueError(f"it is past the limit of {MAX_NUMBERS:,} numbers")
                found = archive[name or archive.files[0]]
        return as_numbers(found, "it")
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}") from None


NumberOrArray = Annotated[
    float | Numbers, PlainValidator(_numbers), PlainSerializer(lambda x: x if isinstance(x, float) else str(x))
]
