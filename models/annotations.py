"""Images whose targets are masks or COCO's boxes, which are brought to the part of the image that the model sees."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hwsim.errors import DataError, FileError, first_line, warn
from hwsim.io.text import read_text
from hwsim.models.classes import ClassLookup
from hwsim.models.dataset import Dataset, Lazy
from hwsim.models.folders import FileFinder, files_under, images_among, of_images
from hwsim.models.images import read_image, upright_size
from hwsim.models.labels_csv import MAX_BYTES
from hwsim.models.preprocess import Preprocessor

IGNORED = -1
_VOID = 255
# A word in a folder's name, as in train_masks, ann_dir or gtFine.
_MASK_FOLDER = re.compile(
    r"(?i)(?<![a-z])(masks?|ann|annotations?|labels?|segmentations?|segmentationclass|gt|gtfine|ground.?truth)(?![a-z])"
)
_MASK_AFFIX = re.compile(r"(?i)[_.-](mask|seg|gt|label)$")
# Darknet's list of COCO's classes, which RT-DETR and its kin use, has PASCAL VOC's names for six of them.
_VOC_NAMES = {
    **{"motorcycle": "motorbike", "airplane": "aeroplane", "couch": "sofa"},
    **{"potted plant": "pottedplant", "dining table": "diningtable", "tv": "tvmonitor"},
}


def masks_and_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """Masks lie in a folder such as masks/, or beside their images with names such as cat_mask.png."""
    found = images_among(files_under(folder))
    places = {file: {part.lower() for part in file.relative_to(folder).parts[:-1]} for file in found}
    masks = {file for file in found if _MASK_AFFIX.search(file.stem) or any(map(_MASK_FOLDER.search, places[file]))}
    if masks and len(masks) == len(found):
        raise DataError(f"{folder} holds only masks, such as {found[0]}; pass a folder with images/ and masks/ in it")
    # PASCAL VOC keeps masks of instances too.
    return sorted(masks), [file for file in found if file not in masks and "segmentationobject" not in places[file]]


def open_masks(
    masks: Sequence[Path], images: Sequence[Path], preprocess: Preprocessor, classes: int | None, reduce_labels: bool
) -> Dataset:
    """Only the images that have a mask are used, since PASCAL VOC has masks for a few of its images."""
    finder = FileFinder(images, "image")
    paired = [finder.find(_MASK_AFFIX.sub("", mask.stem), mask.parent, str(mask)) for mask in masks]
    if bare := sorted(set(images) - set(paired)):
        warn(f"left out {len(bare):,} images that have no mask, such as {bare[0]}")
    # White is class 1 in black-and-white masks. If any mask has a 1, then 255 marks the void in all of them.
    white_is_one = classes is not None and classes <= 2 and not any((_pixels(mask) == 1).any() for mask in masks)

    def load(number: int) -> NDArray[np.int64]:
        values = _class_indices(masks[number], classes, reduce_labels and not white_is_one, white_is_one)
        (rows, columns), (width, height) = values.shape, upright_size(paired[number])
        _check_proportions(f"the mask {masks[number]}", (columns, rows), paired[number], (width, height))
        left, top, right, bottom = np.rint(np.array(preprocess.window(width, height)) * ([columns, rows] * 2))
        # A crop may reach past the image's edge, and Pillow fills that part with zeros.
        shifted = Image.fromarray((values - IGNORED).astype(np.int32)).crop((left, top, right, bottom))
        return np.asarray(shifted, np.int64) + IGNORED

    return replace(of_images(paired, preprocess), labels=Lazy(load, range(len(masks))))


def _pixels(path: Path) -> NDArray[np.int64]:
    image = read_image(path)
    if image.format in ("JPEG", "MPO"):
        raise DataError(f"the mask {path} is a JPEG, whose compression changes class indices; save masks as PNG")
    values = np.asarray(ImageOps.exif_transpose(image)).astype(np.int64)
    if values.ndim == 3:
        if image.mode != "LA" and (values[..., 1:3] != values[..., :1]).any():
            raise DataError(
                f"the mask {path} has colours; save it in grey or with a palette, with a class in each pixel"
            )
        values = values[..., 0]
    return values


def _class_indices(path: Path, classes: int | None, reduce_labels: bool, white_is_one: bool) -> NDArray[np.int64]:
    values = _pixels(path)
    if white_is_one:
        values[values == _VOID] = 1
    is_void = (values == _VOID) & ((classes or 0) <= _VOID)
    values = np.where(is_void, IGNORED, values - reduce_labels)
    if classes is not None and values.max() >= max(classes, 2):
        raise DataError(f"the mask {path} holds {values.max() + reduce_labels}, but the model has {classes} classes")
    return values


def _check_proportions(what: str, stated: Sequence[float], image: Path, size: tuple[int, int]) -> None:
    """Either may have been resized, and its edges rounded."""
    if abs(stated[0] * size[1] - stated[1] * size[0]) > max(*stated, *size):
        raise DataError(f"{what} is for {stated[0]:g}×{stated[1]:g} pixels, but {image} has {size[0]}×{size[1]}")


def check_has_no_annotations(folder: Path) -> None:
    """Targets in another form, such as YOLO's text files or PASCAL VOC's XML, must not be passed over in silence."""
    files = files_under(folder)
    stems = {file.stem for file in images_among(files)}
    for file in files:
        if file.stem in stems and file.suffix.lower() in (".txt", ".xml", ".json", ".npy", ".mat"):
            warn(f"{file} is ignored, so the score is against float; boxes are read in COCO's format, masks as PNG")
            return


def coco_file(folder: Path) -> Path | None:
    """The file of annotations in a folder or in its annotations/, if there is one."""
    files = [file for pattern in ("*.json", "[aA]nnotations/*.json") for file in sorted(folder.glob(pattern))]
    files = [file for file in files if not file.name.startswith(".")]
    found = [file for file in files if file.name.startswith("instances")]
    found = found or [file for file in files if '"annotations"' in _text(file)]
    if len(found) > 1:
        raise DataError(f"{folder} has several files of annotations; pass one of them, such as {found[-1]}")
    return found[0] if found else None


def _text(path: Path) -> str:
    try:
        return read_text(path, MAX_BYTES)
    except FileError as error:
        raise DataError(str(error)) from error


def open_coco(path: Path, preprocess: Preprocessor, class_names: Sequence[str] | None) -> Dataset:
    """The images lie anywhere under the file's folder, or under the one above annotations/."""
    root = path.parent / ".." if path.resolve().parent.name.lower() == "annotations" else path.parent
    try:
        # Outlines take most of the file, and are dropped as they are parsed.
        document = json.loads(_text(path), object_hook=lambda entry: entry | {"segmentation": None})
        entries = {entry["id"]: entry for entry in document["images"]}
        if not entries or len(entries) < len(document["images"]):
            raise DataError(f"{path}: two images have the same id" if entries else f"{path} lists no images")
        index_of = _categories({each["id"]: str(each["name"]) for each in document["categories"]}, class_names)
        objects = defaultdict(list)
        for place, each in enumerate(document["annotations"]):
            where, box = f"{path}, annotation {place}", [float(number) for number in each["bbox"]]
            if each["image_id"] not in entries:
                raise DataError(f"{where}: no image has the id {each['image_id']!r}")
            if len(box) != 4 or not np.isfinite(box).all() or min(box[2:]) < 0:
                raise DataError(f"{where}: its bbox is not [x, y, width, height]")
            objects[each["image_id"]].append(
                [*box, index_of(each["category_id"], where), int(each.get("iscrowd") or 0)]
            )
        names = [str(entry["file_name"]) for entry in entries.values()]
        sizes = [(float(entry.get("width") or 0), float(entry.get("height") or 0)) for entry in entries.values()]
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = f"it lacks the key {error}" if isinstance(error, KeyError) else first_line(error)
        raise DataError(f"{path} is not in COCO's format: {problem}") from error
    finder = FileFinder(files_under(root), "image")
    images = [finder.find(name, root, str(path)) for name in names]
    tables = [np.array(objects[key], np.float64).reshape(-1, 6) for key in entries]

    def load(number: int) -> dict[str, NDArray[Any]]:
        size, table = upright_size(images[number]), tables[number]
        stated = sizes[number] if all(sizes[number]) else size
        _check_proportions(f"the entry in {path}", stated, images[number], size)
        corners = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]) / np.tile(stated, 2)
        start, end = np.reshape(preprocess.window(*size), (2, 2))
        boxes = np.clip((corners - np.tile(start, 2)) / np.tile(end - start, 2), 0, 1)
        is_seen = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        labels, crowds = table[is_seen, 4:].astype(np.int64).T
        return {"boxes": boxes[is_seen].astype(np.float32), "labels": labels, "iscrowd": crowds}

    return replace(of_images(images, preprocess), labels=Lazy(load, range(len(images))))


def _categories(names: dict[Any, str], class_names: Sequence[str] | None) -> Callable[[Any, str], int]:
    """Models number COCO's classes in two ways, so categories are matched by name if the model has names."""
    are_named = class_names is not None and not all(re.fullmatch(r"LABEL_\d+", name) for name in class_names)
    lookup = ClassLookup(class_names, names.values() if are_named else ())
    known: dict[Any, int] = {}

    def index_of(category: Any, where: str) -> int:
        if category not in known:
            if category not in names:
                raise DataError(f"{where}: no category has the id {category!r}")
            name = names[category] if are_named else str(category)
            known[category] = lookup.index(name if lookup.knows(name) else _VOC_NAMES.get(name, name), where)
        return known[category]

    return index_of
