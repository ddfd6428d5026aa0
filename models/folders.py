"""Folders of images: listed in labels.csv, sorted into a subfolder for each class, or unlabelled."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwsim.errors import DataError, first_line, warn
from hwsim.models.classes import ClassLookup
from hwsim.models.dataset import Dataset, Inputs, batched
from hwsim.models.images import IMAGE_SUFFIXES, UNREAD_IMAGE_SUFFIXES, read_image
from hwsim.models.labels_csv import read_labels
from hwsim.models.preprocess import Preprocessor

LABELS_FILE = "labels.csv"
MAX_DEPTH = 64
# What archivers, Python, Windows and network drives leave behind, besides names that start with a dot.
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "eval", "calibration"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")


class Listing(NamedTuple):
    images: list[Path]
    labels: list[int] | None = None
    class_folders: int | None = None


class FileFinder:
    """Finds the files that a table or an annotation names, which may leave out their folders and suffixes."""

    def __init__(self, files: Iterable[Path], what: str) -> None:
        self._what = what
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            for name in {file.name, file.stem}:
                self._by_name[unicodedata.normalize("NFC", name)].append(file)

    def find(self, name: str, folder: Path, where: str) -> Path:
        """`name` is relative to `folder`, or else the end of one file's path."""
        written = Path(name.replace("\\", "/"))
        if os.path.isfile(folder / written):
            return folder / written
        found = self._by_name.get(unicodedata.normalize("NFC", written.name), [])
        for parent in (written.parent.name, folder.name):
            found = [file for file in found if file.parent.name == parent] or found
        if len(found) > 1:
            raise DataError(f"{where}: {name[:200]!r} could be {found[0]} or {found[1]}")
        if not found:
            raise DataError(f"{where}: the {self._what} {name[:200]!r} is missing")
        return found[0]


def open_images(path: Path, preprocess: Preprocessor, class_names: Sequence[str] | None, with_labels: bool) -> Dataset:
    """The samples of a folder, or of a table that lists images."""
    list_images = _list_folder if path.is_dir() else read_labels
    images, labels, class_folders = Listing(*list_images(path, class_names, with_labels))
    indices = None if labels is None else np.array(labels, dtype=np.int64)
    return replace(of_images(images, preprocess), labels=indices, class_folders=class_folders)


def of_images(images: Sequence[Path], preprocess: Preprocessor) -> Dataset:
    def read(count: int, batch_size: int) -> Iterator[Inputs]:
        return batched((_load(image, preprocess) for image in images[:count]), batch_size)

    return Dataset(read, len(images), _load(images[0], preprocess).shape, holds_images=True)


def _load(path: Path, preprocess: Preprocessor) -> NDArray[Any]:
    image = read_image(path)
    try:
        return preprocess(image)
    except (ValueError, OSError) as error:
        raise DataError(f"cannot use the image {path}: {first_line(error)}") from error


def _list_folder(folder: Path, class_names: Sequence[str] | None, with_labels: bool) -> Listing:
    files, subfolders = _entries(folder)
    for name in (LABELS_FILE, "labels.xlsx"):
        if table := next((file for file in files if file.name.lower() == name), None):
            return Listing(*read_labels(table, class_names, with_labels))

    loose = images_among(files)
    nested = {
        subfolder: images_among(files_under(subfolder, frozenset([folder.resolve()]))) for subfolder in subfolders
    }
    filled = [subfolder for subfolder in subfolders if nested[subfolder]]
    if not loose and not filled:
        raise DataError(f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)})")
    if not with_labels:
        return Listing(in_turn([loose, *nested.values()]))
    for file in files:
        if "label" in file.stem.lower() and file.suffix.lower() in _TABLE_SUFFIXES and not filled:
            raise DataError(f"{file} seems to hold the labels; save it as {LABELS_FILE}, or move it out of the folder")
    if unread := [file for file in files if file.suffix.lower() == ".csv" or file.stem.lower() == "labels"]:
        warn(f"{unread[0]} is ignored: only {LABELS_FILE} is read")
    if not filled:
        return Listing(loose)
    if loose:
        raise DataError(
            f"{folder} has images both in it ({loose[0].name}) and in subfolders ({filled[0].name}); "
            f"move them all into class subfolders, or list them in {LABELS_FILE}"
        )
    lookup = ClassLookup(class_names, (subfolder.name for subfolder in filled))
    named = {each: lookup.index(each.name, str(each)) for each in filled if lookup.knows(each.name)}
    are_named = len(named) == len(filled)
    indices = named if are_named else _sorted_order(folder, subfolders, filled, named, class_names)
    label_of = {image: indices[subfolder] for subfolder in filled for image in nested[subfolder]}
    images = in_turn([nested[subfolder] for subfolder in sorted(filled, key=indices.__getitem__)])
    return Listing(images, [label_of[image] for image in images], None if are_named else len(subfolders))


def _sorted_order(
    folder: Path,
    subfolders: Sequence[Path],
    filled: Sequence[Path],
    named: dict[Path, int],
    class_names: Sequence[str] | None,
) -> dict[Path, int]:
    unknown = [subfolder for subfolder in filled if subfolder not in named]
    are_splits = all(each.name.lower() in _SPLITS or (each / LABELS_FILE).exists() for each in filled)
    if are_splits or (len(subfolders) == 1 and class_names is None):
        raise DataError(f"the subfolders of {folder} are not classes; pass one of them, such as {filled[0]}")
    in_order = {subfolder: index for index, subfolder in enumerate(subfolders)}
    if class_names is not None and len(subfolders) != len(class_names):
        obstacle = f"there are {len(subfolders)} subfolders for the model's {len(class_names)} classes"
    elif moved := [subfolder for subfolder, index in named.items() if index != in_order[subfolder]]:
        obstacle = f"that would make {moved[0].name!r} class {in_order[moved[0]]}"
    elif class_names is None and len(filled) < len(subfolders):
        obstacle = f"{next(each.name for each in subfolders if each not in filled)!r} holds no images"
    elif class_names is not None and (place := _first_mismatch([each.name for each in subfolders], class_names)) >= 0:
        obstacle = f"that would make {subfolders[place].name!r} the class {class_names[place]!r}"
    else:
        return in_order
    raise DataError(
        f"{unknown[0]} is not named by a class index or a class of the model, and sorted order cannot be "
        f"used, since {obstacle}; rename it, or write a {LABELS_FILE}"
    )


def _first_mismatch(folders: Sequence[str], class_names: Sequence[str]) -> int:
    """The first folder whose name does not begin like its class's, or −1. Serial names, such as n01, say nothing."""
    for names in (folders, class_names):
        if len({re.sub(r"\d+$", "#", name) for name in names}) == 1 and not names[0].isdigit():
            return -1
    pairs = zip(map(str.casefold, folders), map(str.casefold, class_names), strict=True)
    return next((place for place, (a, b) in enumerate(pairs) if not a.startswith(b) and not b.startswith(a)), -1)


def in_turn(groups: Sequence[Sequence[Path]]) -> list[Path]:
    """One image of each group, then a second of each, so that the first few cover as many as they can."""
    return [image for turn in zip_longest(*groups) for image in turn if image is not None]


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's files and subfolders, sorted by code point as torchvision's ImageFolder sorts classes."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}") from error
    files: list[Path] = []
    subfolders: list[Path] = []
    for name in names:
        if not name.startswith((".", "~$")) and name.lower() not in _LITTER:
            (subfolders if os.path.isdir(folder / name) else files).append(folder / name)
    return files, subfolders


def images_among(files: Sequence[Path]) -> list[Path]:
    if unread := [file for file in files if file.suffix.lower() in UNREAD_IMAGE_SUFFIXES]:
        raise DataError(f"{unread[0]} is in a format that is not read; convert it to PNG, or move it away")
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    for image in images:
        if not os.path.isfile(image):
            raise DataError(f"the image {image} is missing: it is a broken link, or not a plain file")
    return images


def files_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """A folder's own files, and then those of each subfolder."""
    if folder.resolve() in ancestors:  # A link that leads back up would never end.
        return []
    if len(ancestors) > MAX_DEPTH:
        raise DataError(f"{folder} lies past the limit of {MAX_DEPTH} folders inside one another")
    files, subfolders = _entries(folder)
    return files + [file for each in subfolders for file in files_under(each, ancestors | {folder.resolve()})]
