"""The arrays of .npy, .npz, .mat and .pt files. No pickle is loaded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from hwsim import npy
from hwsim.arith.arrays import Array, as_numbers
from hwsim.errors import DataError, FileError, HwsimError, OperandError, first_line, ignoring_warnings, suggest
from hwsim.formats import get_format
from hwsim.verify.measurements import matlab_files, text, torch_files
from hwsim.verify.measurements.contents import Numbers
from hwsim.verify.measurements.limits import MAX_ARRAY_BYTES, check_size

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


def read_numbers(path: str, name: str | None) -> Numbers:
    loaders = arrays_in(path)
    return load(path, key := _chosen(path, loaders, name), loaders[key])


def arrays_in(path: str) -> Loaders:
    suffix = text.suffix_of(path)
    with _reading(path):
        if suffix == ".npy":
            return {"": partial(_npy, path)}
        if text.is_gzipped(path):
            raise FileError(f"{path} is an archive within an archive; unzip it first")
        loaders = {".npz": _npz, ".mat": matlab_files.variables_in}.get(suffix, torch_files.tensors_in)(path)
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
    stored = npy.StoredArray(text.all_bytes(path, MAX_ARRAY_BYTES) if is_gzipped else path, key)
    check_size(path if is_gzipped else stored.name, stored.size, stored.dtype.itemsize)
    return stored.whole(MAX_ARRAY_BYTES)


def _npz(path: str) -> Loaders:
    return {key: partial(_npy, path, key) for key in npy.archive_keys(path)}
