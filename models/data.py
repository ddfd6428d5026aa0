"""Opening the samples that a model is calibrated or evaluated on."""

import os
from collections.abc import Sequence
from pathlib import Path

from hwsim.errors import DataError
from hwsim.io import StrPath
from hwsim.models.arrays import open_npy, open_npz
from hwsim.models.dataset import Dataset, check_limit
from hwsim.models.folders import open_images
from hwsim.models.preprocess import Preprocessor
from hwsim.models.text_files import TEXT_SUFFIXES, holds_text
from hwsim.models.texts import open_texts
from hwsim.models.tokenizer import Tokenizer

__all__ = ["Dataset", "open_dataset"]


def open_dataset(
    path: StrPath,
    preprocess: Preprocessor | None,
    class_names: Sequence[str] | None = None,
    *,
    for_calibration: bool = False,
    tokenizer: Tokenizer | None = None,
    limit: int | None = None,
) -> Dataset:
    """A folder of images, a .csv or .xlsx table of them, a .npy or .npz file, or with a `tokenizer`, a text file.

    Labels are checked, and missing files found, here; inputs are read as they are used. Data `for_calibration`
    needs no labels, and its NaNs are left for `hwsim.compile`, which can name the layer that they reach.
    `limit` does what `take` does, and spares tokenizing the rest.
    """
    source = existing(path)
    check_limit(limit)
    if tokenizer is None:
        return _open_tensors(source, preprocess, class_names, for_calibration).take(limit)
    check_is_text(source)
    return open_texts(source, tokenizer, class_names, not for_calibration, limit)


def existing(path: StrPath) -> Path:
    source = Path(os.path.expanduser(path))
    if not os.fspath(path) or not os.path.exists(source):
        raise DataError(f"there is no file or folder '{path}'")
    return source


def check_is_text(source: Path) -> None:
    if not source.is_file() or source.suffix.lower() not in TEXT_SUFFIXES:
        raise DataError(f"the model takes text, and {source} is not a .tsv, .csv, .xlsx, .jsonl or .txt file")


def _open_tensors(
    source: Path, preprocess: Preprocessor | None, class_names: Sequence[str] | None, for_calibration: bool
) -> Dataset:
    suffix = source.suffix.lower()
    if holds_text(source):
        takes = "takes images" if preprocess else "has no tokenizer"
        raise DataError(f"{source} holds text, but the model {takes}; pass a folder of images, or a .npy or .npz file")
    if source.is_dir() or (source.is_file() and suffix in (".csv", ".xlsx")):
        return open_images(source, preprocess, class_names, not for_calibration)
    if source.is_file() and suffix == ".npy":
        return open_npy(source, preprocess, for_calibration)
    if source.is_file() and suffix == ".npz":
        return open_npz(source, preprocess, class_names, for_calibration)
    raise DataError(f"cannot read samples from {source}; pass a folder of images, or a .npy or .npz file")
