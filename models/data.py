"""Opening the samples that a model is calibrated or evaluated on."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwsim.errors import DataError
from hwsim.frontend.calls import is_tensor
from hwsim.io import StrPath
from hwsim.models.annotations import check_has_no_annotations, coco_file, masks_and_images, open_coco, open_masks
from hwsim.models.arguments import Arguments
from hwsim.models.arrays import open_npy, open_npz
from hwsim.models.audio import AudioFeatures, open_audio
from hwsim.models.dataset import Dataset, check_limit
from hwsim.models.folders import open_images
from hwsim.models.preprocess import NEEDS_PREPROCESS, Preprocessor
from hwsim.models.raw_inputs import holds_raw_inputs, open_raw_inputs
from hwsim.models.tagged_words import CONLL_SUFFIXES, open_tagged
from hwsim.models.text_files import TEXT_SUFFIXES, holds_text
from hwsim.models.texts import open_plain_texts, open_text_pairs, open_texts
from hwsim.models.tokenizer import Tokenizer
from hwsim.models.transcripts import open_captioned
from hwsim.usercode import function_in, import_file, running

if TYPE_CHECKING:
    from hwsim.models.loaded import InputType

__all__ = ["DataReader", "Dataset", "as_dataset", "open_dataset"]


@dataclass(frozen=True)
class DataReader:
    """What is known of a model that decides how files become its inputs and targets."""

    preprocess: Preprocessor | None = None
    class_names: Sequence[str] | None = field(default=None, repr=False)
    tokenizer: Tokenizer | None = None
    audio: AudioFeatures | None = None
    task: Mapping[str, Any] | None = None
    arguments: Arguments = field(default_factory=Arguments)
    prefix: str = ""
    """Goes before each text."""
    takes: "InputType | None" = None

    @property
    def kind(self) -> str | None:
        return (self.task and self.task.get("kind")) or None

    @property
    def _reads_text(self) -> bool:
        """A model of audio or images may have a tokenizer too, for what it writes."""
        return self.tokenizer is not None and self.audio is None and self.kind != "image2text"

    def open(self, path: StrPath, *, for_calibration: bool = False, limit: int | None = None) -> Dataset:
        """A folder, a file, or `file.py:function`, which runs code.

        Missing files are found here; inputs are read as they are used. Data `for_calibration` needs no labels, and
        its NaNs are left for `hwsim.compile`, which can name the layer that they reach. `limit` does what `take` does,
        and spares tokenizing the rest.
        """
        check_limit(limit)
        if self.prefix and (not self._reads_text or self.kind == "tokens" or holds_tensors(path)):
            raise DataError("--prefix goes before each text of a text file, for a model that reads whole texts")
        if function := _function_named(path):
            return self._from_function(*function, limit).take(limit)
        source = existing(path)
        suffix = source.suffix.lower() if source.is_file() else ""
        if suffix == ".npy":
            data = open_npy(source, self.preprocess, self.arguments, for_calibration)
        elif suffix == ".npz":
            data = open_npz(source, self.preprocess, self.class_names, self.arguments, for_calibration)
        elif self.audio is not None:
            data = open_audio(source, self.audio, self.class_names, not for_calibration, limit)
        elif self.kind == "image2text":
            if self.preprocess is None:
                raise DataError(f"{source}: {NEEDS_PREPROCESS}")
            data = open_captioned(source, self.preprocess, not for_calibration)
        elif self.tokenizer is not None:
            data = self._texts(source, self.tokenizer, not for_calibration, limit)
        elif holds_raw_inputs(source):
            data = open_raw_inputs(source, self.takes, self.preprocess, not for_calibration)
        else:
            data = self._images(source, not for_calibration)
        return data.take(limit)

    def _from_function(self, file: Path, name: str, limit: int | None) -> Dataset:
        label = f"{file}:{name}"
        module = import_file(file, DataError, label)
        if not _is_data(found := getattr(module, name, None)):
            function = function_in(module, file, name, DataError)
            with running(file, DataError, label):
                found = function()
        if not _is_data(found):
            raise DataError(f"{label} returned {type(found).__name__}; return {_ACCEPTED}")
        return _converted(found, self.arguments, self.preprocess, limit, label)

    def _texts(self, source: Path, tokenizer: Tokenizer, with_labels: bool, limit: int | None) -> Dataset:
        if not (self.kind == "tokens" and source.is_file() and source.suffix.lower() in CONLL_SUFFIXES):
            check_is_text(source)
        if self.kind == "text2text":
            return open_text_pairs(source, tokenizer, with_labels, limit, self.prefix)
        if self.kind == "tokens" and (tagged := open_tagged(source, tokenizer, self.class_names, with_labels, limit)):
            return tagged
        if self.kind in ("tokens", "embedding"):
            return open_plain_texts(source, tokenizer, limit, self.prefix)
        with_labels &= self.kind != "features"
        return open_texts(source, tokenizer, self.class_names, with_labels, limit, self.prefix)

    def _images(self, source: Path, with_labels: bool) -> Dataset:
        preprocess, names, kind = self.preprocess, self.class_names, self.kind
        if holds_text(source):
            takes = "takes images" if preprocess else "has no tokenizer"
            raise DataError(f"{source} holds text, but the model {takes}; pass {_FORMS}")
        is_coco = source.suffix.lower() == ".json" and kind in (None, "detection")
        if not source.is_dir() and not (source.is_file() and (is_coco or source.suffix.lower() in (".csv", ".xlsx"))):
            raise DataError(f"cannot read samples from {source}; pass {_FORMS}")
        if preprocess is None:
            raise DataError(f"{source}: {NEEDS_PREPROCESS}")
        data = None
        # For a model of unknown kind, the folder's layout tells what the targets are.
        is_unknown = kind is None and names is None and not any(source.glob("labels.*"))
        if coco := (source if is_coco else (kind == "detection" or is_unknown) and coco_file(source)):
            data = open_coco(coco, preprocess, names if with_labels else None)
        elif source.is_dir() and (kind == "segmentation" or (is_unknown and (source / "images").is_dir())):
            masks, images = masks_and_images(source)
            reduces = bool(self.task and self.task.get("reduce_labels"))
            if masks and images:
                data = open_masks(masks, images, preprocess, (names and len(names)) or None, reduces)
        if data is not None:
            return data if with_labels else replace(data, labels=None)
        if with_labels and kind in ("detection", "segmentation") and source.is_dir():
            check_has_no_annotations(source)
        # A photo's class is no target for a model that does not classify.
        return open_images(source, preprocess, names, with_labels and kind in (None, "classification"))


_FORMS = "a folder of images, a .npy or .npz file, or file.py:function"
_ACCEPTED = "a torch Dataset or DataLoader, or a Dataset as from Dataset.from_arrays"


def open_dataset(
    path: StrPath,
    preprocess: Preprocessor | None,
    class_names: Sequence[str] | None = None,
    *,
    for_calibration: bool = False,
    tokenizer: Tokenizer | None = None,
    limit: int | None = None,
) -> Dataset:
    """A classifier's images, texts or arrays. `load_model(name).reader.open(path)` opens data for any model."""
    return DataReader(preprocess, class_names, tokenizer).open(path, for_calibration=for_calibration, limit=limit)


def as_dataset(data: Any, model: Any = None) -> Dataset:
    """A torch Dataset or DataLoader as one of hwsim's. A module or a program as `model` gives the inputs' names."""
    if not _is_data(data):
        raise DataError(f"the data must be {_ACCEPTED}, not a {type(data).__name__}")
    return data if isinstance(data, Dataset) else _converted(data, Arguments.of(model), None, None, "the data")


def _is_data(found: object) -> bool:
    """A list could hold samples or batches, and a tuple inputs or labels, so neither is taken."""
    if isinstance(found, type | list | tuple | str | bytes | Mapping | Iterator) or is_tensor(found):
        return False
    return isinstance(found, Dataset) or hasattr(found, "__getitem__") or hasattr(found, "collate_fn")


def _converted(
    data: Any, arguments: Arguments, preprocess: Preprocessor | None, limit: int | None, label: str
) -> Dataset:
    if isinstance(data, Dataset):
        return data
    from hwsim.models.torch_data import from_torch

    return from_torch(data, arguments, preprocess, limit, label)


def _function_named(path: StrPath) -> tuple[Path, str] | None:
    file, _, name = (text := os.path.expanduser(path)).rpartition(":")
    if text.removesuffix(":").endswith(".py") and not os.path.isdir(text):
        raise DataError(f"name the function that returns the data, as in {text.removesuffix(':')}:samples")
    return (Path(file), name) if file.endswith(".py") else None


def holds_tensors(path: StrPath) -> bool:
    """Whether the samples there are a model's inputs already."""
    return Path(path).suffix.lower() in (".npy", ".npz") or _function_named(path) is not None


def existing(path: StrPath) -> Path:
    source = Path(os.path.expanduser(path))
    if not os.fspath(path) or not os.path.exists(source):
        raise DataError(f"there is no file or folder '{path}'")
    return source


def check_is_text(source: Path) -> None:
    if not source.is_file() or source.suffix.lower() not in TEXT_SUFFIXES:
        raise DataError(f"the model takes text, and {source} is not a .tsv, .csv, .xlsx, .jsonl or .txt file")
