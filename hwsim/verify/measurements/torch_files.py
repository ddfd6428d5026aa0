"""The tensors of a file from torch.save. No other pickled object is loaded."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from hwsim.errors import DataError
from hwsim.verify.measurements.limits import MAX_ARRAY_BYTES, MAX_ITEMS, MAX_NESTING, check_size, worded

_PIECE_BYTES = 1 << 20


def tensors_in(path: str) -> dict[str, Callable[[], Any]]:
    """By their keys and positions, with dots between them."""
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
