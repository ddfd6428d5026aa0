"""The arrays of .npy, .npz, .mat and .pt files, and raw binary words. No pickle is loaded."""

import math
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import DataError, FileError, HwsimError, OperandError, first_line, suggest
from hwsim.formats import get_format
from hwsim.verify.measurements.contents import Numbers, Patterns
from hwsim.verify.measurements.reading import MAX_ARRAY_BYTES, check_size
from hwsim.verify.measurements.text import opened, suffix_of
from hwsim.verify.words import ByteOrder, Packing

ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".pt", ".pth")
_FORMATS = {
    "float16": "fp16",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}
_MAX_NESTING = 8
# Loaders by name; the only array of a file that has no names goes by "".
Loaders = dict[str, Callable[[], Any]]


def read_numbers(path: str, name: str | None) -> Numbers:
    loaders = arrays_in(path)
    return load(path, key := _chosen(path, loaders, name), loaders[key])


def arrays_in(path: str) -> Loaders:
    suffix = suffix_of(path)
    with _reading(path):
        if suffix == ".npy":
            return {"": partial(_npy, path)}
        loaders = _npz(path) if suffix == ".npz" else _mat(path) if suffix == ".mat" else _pt(path)
    if not loaders:
        raise DataError(f"{path} holds no arrays")
    return loaders


def loaded(path: str, loader: Callable[[], Any]) -> Any:
    with _reading(path):
        return loader()


def load(path: str, key: str, loader: Callable[[], Any]) -> Numbers:
    name, found = f"{path}[{key!r}]" if key else path, loaded(path, loader)
    try:
        array = as_numbers(found, name)
    except OperandError as error:
        raise DataError(str(error)) from error
    if not array.size:
        raise DataError(f"{name} holds no numbers: its shape is {array.shape}")
    own = _FORMATS.get(getattr(found.dtype, "name", str(found.dtype)).removeprefix("torch."))
    shape = array.shape or (1,)
    return Numbers(
        path=path,
        items=array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1),
        shape=shape,
        where=lambda index: f"{name}[{', '.join(str(i) for i in np.unravel_index(index, shape))}]",
        format=get_format(own) if own else None,
    )


def read_raw(path: str, packing: Packing | None) -> Patterns:
    if packing is None:
        raise DataError(f"{path} is raw binary, which does not say how wide its numbers are; give --bits")
    with opened(path) as file:
        size = packing.word_bytes
        check_size(path, file.seek(0, 2) // size, size)
        file.seek(0)
        data = file.read()
    if not data:
        raise DataError(f"{path} holds no numbers")
    if len(data) % size:
        raise DataError(f"{path} ends inside a word: it has {len(data):,} bytes, and a word has {size}")
    rows = np.frombuffer(data, np.uint8).reshape(-1, size)
    return Patterns(
        path=path,
        items=rows[:, ::-1] if packing.byte_order is ByteOrder.LITTLE else rows,
        shape=(len(rows),),
        where=lambda index: f"{path}, byte {index * size}",
        notes=(f"read as raw {packing.byte_order}-endian words of {size} bytes",) if size > 1 else (),
        bits=8 * size,
        spare_bits=8 * size - packing.word_bits,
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
    with opened(path):  # For its checks and its messages.
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except HwsimError:
        raise
    except Exception as error:  # On a damaged file, these libraries raise nearly anything.
        raise FileError(f"cannot read {path}: it is damaged, or of another kind ({first_line(error)})") from error


def _npy(path: str) -> Array:
    with opened(path) as file:
        return _npy_member(path, file)  # type: ignore[arg-type]


def _npy_member(name: str, file: IO[bytes]) -> Array:
    try:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{name} is damaged, or was not written by np.save") from error
    if dtype.hasobject:
        raise DataError(f"{name} holds pickled objects, which are never loaded; save plain numbers")
    check_size(name, count := math.prod(shape), dtype.itemsize)
    data = file.read(count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise DataError(f"{name} is cut short: its header claims the shape {shape}, but {len(data):,} bytes follow")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def _npz(path: str) -> Loaders:
    def member(key: str) -> Array:
        with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            return _npy_member(f"{path}[{key!r}]", file)

    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return {key: partial(member, key) for key in keys}


def _mat(path: str) -> Loaders:
    from scipy.io import loadmat, matlab, whosmat

    def variable(key: str, shape: tuple[int, ...], kind: str) -> Array:
        if kind in ("struct", "object", "sparse", "function", "opaque"):
            raise DataError(f"{path}[{key!r}] is a MATLAB {kind}; save it as a plain matrix")
        check_size(f"{path}[{key!r}]", math.prod(shape), 1)
        array = np.asarray(loadmat(path, variable_names=[key])[key])
        # MATLAB stores small whole doubles as bytes. loadmat's own way to undo that drops imaginary parts.
        return array.astype(kind) if kind in ("double", "single") and array.dtype.kind in "iu" else array

    if matlab.matfile_version(path)[0] == 2:
        raise DataError(f"{path} is a MATLAB v7.3 file, which is HDF5; save it again with save(..., '-v7')")
    return {key: partial(variable, key, shape, kind) for key, shape, kind in whosmat(path)}


def _pt(path: str) -> Loaders:
    import pickle

    import torch

    def tensors(item: object, key: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(item, torch.Tensor):
            yield key, item
        elif isinstance(item, Mapping | list | tuple) and depth < _MAX_NESTING:
            for part, inner in item.items() if isinstance(item, Mapping) else enumerate(item):
                yield from tensors(inner, f"{key}.{part}" if key else str(part), depth + 1)

    def checked(tensor: torch.Tensor) -> torch.Tensor:
        check_size(path, tensor.numel(), tensor.element_size())
        return tensor

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise DataError(f"{path} is over the limit of 1 GiB")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(f"{path} is damaged, or holds pickled objects, which are never loaded; save tensors") from error
    return {key: partial(checked, tensor) for key, tensor in tensors(saved, "", 0)}
