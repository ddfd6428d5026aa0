"""Data sets held in .npy and .npz files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hwsim.errors import DataError
from hwsim.io.arrays import StoredArray, archive_keys
from hwsim.models.arguments import Arguments, check_unused, roles_of
from hwsim.models.classes import ClassLookup, label_text, whole_number
from hwsim.models.dataset import Cursor, Dataset, Inputs, Labels, Lazy
from hwsim.models.preprocess import Preprocess, Preprocessor

_MOST_LABEL_BYTES = 1 << 20
"""Targets that are arrays are read as they are used, if there are more than this."""


def open_npy(path: Path, preprocess: Preprocessor | None, arguments: Arguments, for_calibration: bool) -> Dataset:
    if len(arguments.required) > 1:
        raise DataError(f"{path} is one array, but the model takes {', '.join(arguments.required)}; save them as .npz")
    return _dataset(_samples(path), preprocess, for_calibration)


def open_npz(
    path: Path,
    preprocess: Preprocessor | None,
    class_names: Sequence[str] | None,
    arguments: Arguments,
    for_calibration: bool,
) -> Dataset:
    keys = archive_keys(path)
    roles = roles_of(keys, arguments, path)
    parts = {key: _dataset(_samples(path, key), preprocess, for_calibration) for key in roles.keys}
    if len(set(map(len, parts.values()))) > 1:
        found = ", ".join(f"{key!r} has {len(part)}" for key, part in parts.items())
        raise DataError(f"{path}: the inputs must have the same number of samples, but {found}")
    if isinstance(roles.inputs, str):
        data = parts[roles.inputs]
    else:
        data = _side_by_side({name: parts[key] for name, key in roles.inputs.items()})
    for other in (StoredArray(path, key) for key in keys if key not in (*parts, roles.labels)):
        if other.shape[:1] == (len(data),) and other.dtype.kind in "biuf":
            check_unused(other.name, other.size // len(data), arguments, not roles.labels and not for_calibration)
    if roles.labels is None or for_calibration:
        return data
    return replace(data, labels=_labels(StoredArray(path, roles.labels), len(data), class_names))


def _side_by_side(parts: dict[str, Dataset]) -> Dataset:
    def read(count: int, batch_size: int) -> Iterator[Inputs]:
        streams: list[Iterator[Any]] = [part.read(count, batch_size) for part in parts.values()]
        return (dict(zip(parts, arrays, strict=True)) for arrays in zip(*streams, strict=True))

    holds_images = any(part.holds_images for part in parts.values())
    return replace(next(iter(parts.values())), read=read, holds_images=holds_images)


def _samples(path: Path, key: str | None = None) -> StoredArray:
    stored = StoredArray(path, key)
    if not stored.shape or not stored.nbytes:
        raise DataError(f"{stored.name} holds no samples: its shape is {stored.shape}")
    return stored


def _labels(stored: StoredArray, count: int, class_names: Sequence[str] | None) -> Labels:
    """The targets as they are stored, but with class names turned into indices. The metric checks the rest."""
    if stored.shape[:1] != (count,):
        raise DataError(f"{stored.name} has shape {stored.shape}, not a target for each of {count} samples")
    native = stored.dtype.newbyteorder("=")
    if stored.size > count and stored.nbytes > _MOST_LABEL_BYTES:
        rows = Cursor(lambda: (row[0].astype(native) for row in stored.rows(count, 1)), stored.name)
        return Lazy(rows, range(count))
    if stored.dtype.kind not in "SU" or stored.size != count:
        return stored.whole().astype(np.int64 if stored.dtype.kind in "iu" and len(stored.shape) == 1 else native)
    values, first_samples, inverse = np.unique(stored.whole().ravel(), return_index=True, return_inverse=True)
    texts = [label_text(value) for value in values.tolist()]
    if class_names is None and None in map(whole_number, texts):
        return [texts[place] for place in inverse]
    lookup = ClassLookup(class_names, texts)
    indices = [
        lookup.index(text, f"{stored.name}, sample {sample}") for text, sample in zip(texts, first_samples, strict=True)
    ]
    return np.array(indices, dtype=np.int64)[inverse]


def _dataset(stored: StoredArray, preprocess: Preprocessor | None, passes_nan: bool) -> Dataset:
    if stored.dtype.kind not in "biuf":
        raise DataError(f"{stored.name} holds {stored.dtype}; a model's inputs are floats or integers")
    if not are_pixels(stored.dtype, stored.shape[1:]):
        preprocess = None

    def read(count: int, batch_size: int) -> Iterator[NDArray[Any]]:
        for number, batch in enumerate(stored.rows(count, batch_size)):
            if preprocess:
                yield _preprocessed(batch, preprocess, stored.name)
            elif batch.dtype.kind == "f" and passes_nan and np.isnan(batch).any():
                yield batch.astype(np.float32, order="C")
            else:
                yield as_input(batch, stored.name, first_sample=number * batch_size)

    return Dataset(read, stored.shape[0], next(read(1, 1)).shape[1:], holds_images=preprocess is not None)


def as_input(batch: NDArray[Any], name: str, first_sample: int) -> NDArray[Any]:
    """A copy of the batch, in a type that a model can take."""
    return _finite_float32(batch, name, first_sample) if batch.dtype.kind == "f" else _integers(batch)


def are_pixels(dtype: np.dtype[Any], sample_shape: Sequence[int]) -> bool:
    return dtype == np.uint8 and _channel_axis(sample_shape) is not None


def _channel_axis(shape: Sequence[int]) -> int | None:
    """Where the channels of an image of this shape are, or None if it is no image's."""
    if len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4)):
        return -1
    return 0 if len(shape) == 3 and shape[0] in (1, 3, 4) else None


def _preprocessed(batch: NDArray[np.uint8], preprocess: Preprocessor, name: str) -> NDArray[Any]:
    planes = preprocess.shape if isinstance(preprocess, Preprocess) and not preprocess.channels_last else None
    if batch.shape[1:] == planes or _channel_axis(batch.shape[1:]) == 0:
        batch = np.moveaxis(batch, 1, -1)
    if batch.shape[3:] == (1,):
        batch = batch[..., 0]
    try:
        return np.stack([preprocess(Image.fromarray(pixels)) for pixels in batch])
    except DataError as error:
        raise DataError(f"cannot use the images in {name}: {error}") from error


def _finite_float32(batch: NDArray[Any], name: str, first_sample: int) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        values = batch.astype(np.float32, order="C")
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.all():
        sample = int(finite.argmin())
        what = "NaN" if np.isnan(values[sample]).any() else "a value that is infinite in float32"
        raise DataError(f"{name}, sample {first_sample + sample}: the input holds {what}")
    return values


def _integers(batch: NDArray[Any]) -> NDArray[Any]:
    # Token ids are often stored as uint16, but torch can do little with unsigned types wider than a byte.
    is_wide_unsigned = batch.dtype.kind == "u" and batch.dtype.itemsize > 1
    return batch.astype(np.int64 if is_wide_unsigned else batch.dtype.newbyteorder("="), order="C")
