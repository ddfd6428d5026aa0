"""What loading a model gives, and the choice of its preprocessing: a named recipe or a file of settings."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import yaml

from hwsim.errors import ModelError, needing_extra, suggest
from hwsim.io import StrPath
from hwsim.io.text import read_text
from hwsim.models.arguments import Arguments
from hwsim.models.audio import AudioFeatures
from hwsim.models.data import DataReader
from hwsim.models.dataset import Dataset
from hwsim.models.preprocess import MAX_EDGE, ImageProcessor, Preprocess, Preprocessor
from hwsim.models.tokenizer import Tokenizer
from hwsim.spec.yaml_text import Loader, parsing

if TYPE_CHECKING:
    from torch import nn

RECIPES = ("imagenet", "unit", "raw")
IMAGE_SIZE = 224
_MAX_BYTES = 1 << 20
_PROCESSOR_KEYS = ('"image_processor_type"', '"feature_extractor_type"')


@dataclass(frozen=True)
class InputType:
    """What a model takes as one sample. A length is None where the model leaves it free."""

    dtype: str
    shape: tuple[int | None, ...]
    scale: float | None = None
    """With the zero point, what the integers stand for, if they are codes."""
    zero_point: int = 0

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def channels_last(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] not in (1, 3) and self.shape[2] in (1, 3)


@dataclass(frozen=True)
class LoadedModel:
    """A model ready for inference. Only built-in models bring `data` and `calibration`."""

    module: "nn.Module" = field(repr=False)
    preprocess: Preprocessor | None = None
    class_names: Sequence[str] | None = field(default=None, repr=False)
    data: Dataset | None = None
    calibration: Dataset | None = None
    tokenizer: Tokenizer | None = None
    takes: InputType | None = None
    """The input's type, if the model has one input and states it."""
    audio: AudioFeatures | None = None
    task: Mapping[str, Any] | None = None

    @property
    def reader(self) -> DataReader:
        """Opens data for this model."""
        arguments = Arguments.of(self.module)
        return DataReader(
            self.preprocess, self.class_names, self.tokenizer, self.audio, self.task, arguments, takes=self.takes
        )


def chosen_preprocess(
    given: StrPath | None, image_size: int | None, stated: Preprocessor | None, takes: InputType | None
) -> Preprocessor | None:
    """The recipe or file that the user has `given`, or else what the model has `stated`."""
    if given in RECIPES:
        if takes is None and isinstance(stated, Preprocess) and stated.shape is not None:
            takes = InputType(stated.dtype, stated.shape)
        chosen: Preprocessor | None = _recipe(str(given), image_size, takes)
    elif image_size is not None:
        if given or not isinstance(stated, Preprocess) or not isinstance(stated.resize, int) or stated.crop:
            raise ModelError(
                "--image-size belongs to --preprocess imagenet, unit or raw, or to a model that takes any size"
            )
        longest = stated.longest and min(round(stated.longest * image_size / stated.resize), MAX_EDGE)
        chosen = replace(stated, resize=image_size, longest=longest)
    else:
        chosen = stated if given is None else _from_file(given)
    if chosen is None or takes is None or takes.is_float:
        return chosen
    if isinstance(chosen, Preprocess) and takes.scale is not None and chosen.dtype in ("float32", takes.dtype):
        if given == "raw":  # The pixels are the codes, and int8 holds them less 128.
            return replace(chosen, dtype=takes.dtype, mean=(128.0 * (takes.dtype == "int8"),))
        is_real = chosen.dtype == "float32"
        return replace(chosen, dtype=takes.dtype, scale=takes.scale, zero_point=takes.zero_point) if is_real else chosen
    if not isinstance(chosen, Preprocess) or not chosen.keeps_integers:
        raise ModelError(f"the model takes {takes.dtype} pixels, which are never normalized; use --preprocess raw")
    return replace(chosen, dtype=takes.dtype)


def _recipe(name: str, image_size: int | None, takes: InputType | None) -> Preprocess:
    takes = takes or InputType("float32", (3, None, None))
    shape = (takes.shape[2], *takes.shape[:2]) if takes.channels_last else takes.shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ModelError(f"--preprocess makes images, but the model takes samples of shape {takes.shape}")
    channels, height, width = (length or image_size or IMAGE_SIZE for length in shape)
    if image_size not in (None, height, width):
        raise ModelError(f"the model takes images of {height}×{width}, so --image-size {image_size} cannot apply")
    if name != "imagenet":
        recipe = Preprocess(resize=(height, width), rescale=1 if name == "raw" else 1 / 255, channels=channels)
    elif channels == 3:
        recipe = Preprocess.for_shape((channels, height, width))
    else:
        raise ModelError("--preprocess imagenet is for RGB, and the model takes one channel; use unit, raw or a file")
    return replace(recipe, channels_last=takes.channels_last)


def _from_file(given: StrPath) -> Preprocessor:
    path = os.path.expanduser(given)
    if not os.path.isfile(path):
        raise ModelError(f"--preprocess {given} is neither a recipe nor a file; {suggest(os.fspath(given), RECIPES)}")
    text = read_text(path, _MAX_BYTES)
    try:
        if any(key in text for key in _PROCESSOR_KEYS):
            return load_image_processor(path)
        with parsing(ModelError):
            try:
                settings = json.loads(text)  # YAML refuses the tabs that JSON allows.
            except ValueError:
                settings = yaml.load(text, Loader)
        if not isinstance(settings, dict) or not settings:
            raise ModelError("write one setting on each line, such as 'resize: [224, 224]'")
        return Preprocess.from_dict(Preprocess().to_dict() | {key: _typed(x) for key, x in settings.items()})
    except ModelError as error:
        raise ModelError(f"{given}: {error}") from error


def _typed(value: Any) -> Any:
    """The YAML loader leaves every scalar as text. A number may be a fraction, such as 1/255."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError, ZeroDivisionError):
        numerator, slash, denominator = value.partition("/")
        return float(numerator) / float(denominator if slash else 1)
    return {"true": True, "false": False}.get(value.lower(), value.lower())


def import_transformers(needed_by: str) -> Any:
    with needing_extra("hf", needed_by, ModelError):
        import transformers
    return transformers


def load_image_processor(name: str, channels: int = 3) -> Preprocessor:
    """Load a model's processor or a preprocessor_config.json, as a `Preprocess` if that gives the same pixels."""
    from hwsim.frontend.isolation import muted

    with muted():
        transformers = import_transformers(name)
        try:
            # The other backend resizes with torchvision, which gives other pixels.
            source = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False)
        except Exception as error:
            raise ModelError(
                "its image processor (preprocessor_config.json) is missing or does not load; "
                "give --preprocess, or pass the model's inputs as .npy or .npz data"
            ) from error
        with suppress(ModelError):
            return Preprocess.from_processor(source, channels)
    return ImageProcessor(source, channels)
