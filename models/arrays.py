"""Data sets held in .npy and .npz files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hwsim.errors import DataError
from hwsim.io.arrays import StoredArray, archive_keys
from hwsim.models.classes import ClassLookup, label_text
from hwsim.models.dataset import Dataset, Labels
from hwsim.models.preprocess import Preprocess, Preprocessor

_INPUT_KEYS = {"x", "input", "inputs", "image", "images", "data", "features", "pixel_values", "input_ids"}
_LABEL_KEYS = {"y", "label", "labels", "target", "targets"}
_SPLIT = "(?:train|test|val|valid|validation|eval|calib|calibration)"
_SPLIT_AFFIX = re.compile(f"^{_SPLIT}_|_{_SPLIT}$")


def open_npy(path: Path, preprocess: Preprocessor | None, for_calibration: bool) -> Dataset:
    return _dataset(_samples(path), None, preprocess, for_calibration)


def open_npz(
    path: Path, preprocess: Preprocessor | None, class_names: Sequence[str] | None, for_calibration: bool
) -> Dataset:
    keys = archive_keys(path)
    input_key, label_key = _choose_keys(path, keys)
    inputs = _samples(path, input_key)
    for key in keys:
        if key not in (input_key, label_key):
            _check_unused(StoredArray(path, key), inputs, lacks_labels=label_key is None and not for_calibration)
    if label_key is None or for_calibration:
        return _dataset(inputs, None, preprocess, for_calibration)
    return _dataset(inputs, _labels(StoredArray(path, label_key), inputs.shape[0], class_names), preprocess)


def _samples(path: Path, key: str | None = None) -> StoredArray:
    stored = StoredArray(path, key)
    if not stored.shape or not stored.nbytes:
        raise DataError(f"{stored.name} holds no samples: its shape is {stored.shape}")
    return stored


def _choose_keys(path: Path, keys: Sequence[str]) -> tuple[str, str | None]:
    if not keys:
        raise DataError(f"{path} holds no arrays")
    if sorted(keys) == ["arr_0", "arr_1"]:  # np.savez(path, x, y)
        return "arr_0", "arr_1"
    stems = {key: _SPLIT_AFFIX.sub("", key.lower()) for key in keys}
    labels = [key for key in keys if stems[key] in _LABEL_KEYS]
    inputs = [key for key in keys if stems[key] in _INPUT_KEYS] or [key for key in keys if key not in labels]
    if len(inputs) != 1 or len(labels) > 1:
        raise DataError(
            f"{path}: cannot tell the inputs and the labels among {_listed(keys)}; "
            "save one array as 'inputs' and at most one as 'labels'"
        )
    return inputs[0], labels[0] if labels else None


def _check_unused(other: StoredArray, inputs: StoredArray, lacks_labels: bool) -> None:
    """Numbers for each sample may be a second input, such as a mask, or labels under another name."""
    if other.shape[:1] != inputs.shape[:1] or other.dtype.kind not in "biuf":
        return
    if other.size > other.shape[0]:
        raise DataError(f"{other.name} would be left unused, since one array is a model's input; save it without")
    if lacks_labels:
        raise DataError(f"{other.name} has a number for each sample; call it 'labels', or save the file without it")


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(map(repr, keys[:12])) + (", ..." if len(keys) > 12 else "")


def _labels(stored: StoredArray, count: int, class_names: Sequence[str] | None) -> Labels:
    if stored.shape not in [(count,), (count, 1)]:
        hint = "; for one-hot labels, save y.argmax(1)" if stored.shape[:-1] == (count,) else ""
        raise DataError(f"{stored.name} has shape {stored.shape}, not one label for each of {count} samples{hint}")
    if stored.dtype.kind not in "biufSU":
        raise DataError(f"{stored.name} holds {stored.dtype}, not class indices or names")
    values, first_samples, inverse = np.unique(stored.whole().ravel(), return_index=True, return_inverse=True)
    texts = [label_text(value) for value in values.tolist()]
    lookup = ClassLookup(class_names, texts if stored.dtype.kind in "SU" else ())
    indices = [
        lookup.index(text, f"{stored.name}, sample {sample}") for text, sample in zip(texts, first_samples, strict=True)
    ]
    return np.array(indices, dtype=np.int64)[inverse]


def _dataset(
    stored: StoredArray, labels: Labels | None, preprocess: Preprocessor | None, passes_nan: bool = False
) -> Dataset:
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
            elif batch.dtype.kind == "f":
                yield _finite_float32(batch, stored.name, first_sample=number * batch_size)
            else:
                yield _integers(batch)

    return Dataset(read, stored.shape[0], next(read(1, 1)).shape[1:], labels, holds_images=preprocess is not None)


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
