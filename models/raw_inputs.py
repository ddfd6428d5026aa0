"""Raw input files without a header, and the y_labels.csv that lists them, as MLPerf Tiny has both."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hwsim.errors import DataError
from hwsim.models.arrays import as_input
from hwsim.models.classes import whole_number
from hwsim.models.dataset import Dataset, spans
from hwsim.models.labels_csv import read_sheet
from hwsim.models.preprocess import NEEDS_PREPROCESS, Preprocessor, to_codes

if TYPE_CHECKING:
    from hwsim.models.loaded import InputType

MAX_SAMPLES = 1 << 24
_TABLES = ("y_labels.csv", "labels.csv", "y_labels.xlsx", "labels.xlsx")
_ROW = "file,classes,class or file,classes,class,window,stride"


class _Entry(NamedTuple):
    path: Path
    label: int | None = None
    window: int | None = None
    """The bytes of each sample, and below those from one to the next, where a file holds several."""
    stride: int = 1


def _is_raw(name: str) -> bool:
    return name.lower().endswith(".bin") and not name.startswith("._")


def holds_raw_inputs(source: Path) -> bool:
    """Whether it is a .bin file, or a folder or a table whose samples are such files."""
    if source.is_file() and source.suffix.lower() not in (".csv", ".xlsx"):
        return _is_raw(source.name)
    table = source if source.is_file() else _table_in(source)
    if table is None:
        return any(map(_is_raw, os.listdir(source)))
    return table.stem.lower() == "y_labels" or ".bin" in read_sheet(table).text[:4096].lower()


def _table_in(folder: Path) -> Path | None:
    names = {name.lower(): name for name in os.listdir(folder)}
    return next((folder / names[name] for name in _TABLES if name in names), None)


def _listed(table: Path) -> Iterator[_Entry]:
    """Rows before the first file's are titles and headings."""
    sheet, has_begun = read_sheet(table), False
    tops = sheet.tops(",;\t| ")
    delimiter = next(
        (key for key, rows in tops.items() if any(len(x) > 1 and _is_raw(x[0].strip()) for _, x in rows)), ""
    )
    if not delimiter:
        raise DataError(f"{table} lists no .bin files; each row must be {_ROW}")
    for line, (name, *cells) in (row.trimmed() for row in sheet.rows(delimiter)):
        numbers = [number for number in map(whole_number, cells) if number is not None]
        if not _is_raw(name) and (name.startswith("#") or not (has_begun or numbers)):
            continue
        where, has_begun = f"{table}, line {line}", True
        if len(cells) not in (2, 4) or len(numbers) < len(cells) or min(numbers[2:], default=1) < 1:
            raise DataError(f"{where}: a row must be {_ROW}, with whole numbers")
        if not 0 <= numbers[1] < min(numbers[0], 1 << 31):
            raise DataError(f"{where}: there is no class {numbers[1]} among {numbers[0]}")
        if not os.path.isfile(path := table.parent / name.replace("\\", "/")):
            raise DataError(f"{where}: the file {name[:200]!r} is missing from {table.parent}")
        yield _Entry(path, *numbers[1:])


def _stored_type(entry: _Entry, takes: "InputType", count: int) -> np.dtype[Any]:
    """A sample's size tells float32 values from the model's own type, and from the bytes of an image."""
    size, own = entry.window or entry.path.stat().st_size, np.dtype(takes.dtype)
    for dtype in (own, np.dtype(np.uint8), *[np.dtype(np.float32)] * (takes.scale is not None)):
        if size == count * dtype.itemsize and (dtype != np.uint8 or own == dtype or takes.channels_last):
            return dtype.newbyteorder("<")
    raise DataError(
        f"{entry.path} has {size:,} bytes for a sample, but the model takes {count:,} values of {own}, "
        f"in the shape {takes.shape}"
    )


def _check_are_pixels(path: Path, image: NDArray[np.uint8]) -> None:
    """Signed codes that are read as pixels jump by 255 wherever they cross zero."""
    as_pixels, as_codes = (np.square(np.diff(x.astype(float), axis=1)).sum() for x in (image, image.view(np.int8)))
    if as_pixels > 16 * as_codes > 0:
        raise DataError(
            f"{path} looks like int8 codes, but a raw RGB image is uint8 pixels; save codes as .npy or .npz"
        )


def open_raw_inputs(
    source: Path, takes: "InputType | None", preprocess: Preprocessor | None, with_labels: bool
) -> Dataset:
    """A file holds the model's own type, float32 values for a quantized input, or an image's uint8 pixels."""
    if takes is None or None in takes.shape:
        raise DataError(f"{source}: raw files state no shape, and neither does this model; save them as .npy or .npz")
    shape = tuple(length or 0 for length in takes.shape)
    count, table = math.prod(shape), _table_in(source) if source.is_dir() else None if _is_raw(source.name) else source
    if table is not None:
        entries = list(_listed(table))
    else:
        paths = sorted(x for x in source.iterdir() if _is_raw(x.name) and x.is_file()) if source.is_dir() else [source]
        entries = [*map(_Entry, paths)]
    if not entries:
        raise DataError(f"{source} holds no .bin files")
    stored, samples = _stored_type(entries[0], takes, count), list[tuple[Path, int]]()
    for entry in entries:
        starts = range(0, entry.path.stat().st_size - count * stored.itemsize + 1, entry.stride)
        if _stored_type(entry, takes, count) != stored or not starts:
            raise DataError(f"{entry.path} is shorter than a sample, or holds another type than {entries[0].path.name}")
        if len(samples) + len(starts) > MAX_SAMPLES:
            raise DataError(f"{source} has more samples than the limit of {MAX_SAMPLES:,}")
        samples += ((entry.path, start) for start in starts)
    is_rgb = takes.channels_last and shape[2] == 3
    are_pixels = stored.itemsize == 1 and takes.channels_last and (preprocess is not None or is_rgb or takes.is_float)
    if are_pixels and preprocess is None and np.dtype(takes.dtype).itemsize > 1:
        raise DataError(f"{source}: {NEEDS_PREPROCESS}")

    def sample(number: int) -> NDArray[Any]:
        path, start = samples[number]
        try:
            x = np.fromfile(path, np.uint8 if are_pixels else stored, count, offset=start).reshape(shape)
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read {path}: {getattr(error, 'strerror', 'it has become shorter')}") from error
        if are_pixels and preprocess is not None:
            return preprocess(Image.fromarray(x if is_rgb else x[..., 0]))
        if are_pixels and takes.dtype == "int8":  # MLPerf Tiny's reference firmware subtracts 128.
            if number == 0:
                _check_are_pixels(path, x)
            return (x ^ 128).view(np.int8)
        x = as_input(x[None], str(path), number)[0]
        return to_codes(x, takes.scale, takes.zero_point, takes.dtype) if stored.kind == "f" and takes.scale else x

    def read(total: int, batch_size: int) -> Iterator[NDArray[Any]]:
        return (np.stack([*map(sample, range(span.start, span.stop))]) for span in spans(total, batch_size))

    data = Dataset(read, len(samples), sample(0).shape, holds_images=are_pixels)
    # A recording's class is no target for one of its windows.
    if with_labels and table is not None and not any(entry.window for entry in entries):
        return replace(data, labels=np.array([entry.label for entry in entries], np.int64))
    return data
