"""The steps from a decoded image to a model's input: our own, or a Hugging Face image processor's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hwsim.errors import DataError, ModelError, first_line, ignoring_warnings, suggest
from hwsim.models.images import as_displayed, upright_8_bits

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_CROP_SHARE = 224 / 256
MAX_EDGE = 8192
_FILTERS = {method.name.lower(): method for method in Image.Resampling}
_ALPHA = ("white", "drop")
_DTYPES = ("float32", "uint8", "int8", "int16", "int32", "int64")
# ConvNeXt's processor stops cropping at this size, and squeezes the whole image to a square.
_CONVNEXT_WARP_EDGE = 384
_RARE = ("longest", "scale", "zero_point")
# Programs of version 1 may lack these, and then mean their defaults.
_OPTIONAL = ("bgr", "channels_last", "alpha", "dtype", *_RARE)


def to_codes(values: NDArray[Any], scale: float, zero_point: int, dtype: str) -> NDArray[Any]:
    """Quantize as TFLite does: divide in float32, and round ties away from zero."""
    with np.errstate(over="ignore"):
        steps = (values / np.float32(scale)).astype(np.float64)
    codes = np.trunc(steps + np.copysign(0.5, steps)) + zero_point
    return np.asarray(np.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@dataclass(frozen=True)
class Preprocess:
    """Resize, crop the centre, then compute (pixel·rescale − mean) / std.

    `resize` is the length of the shortest edge, an exact (height, width), or None to keep the size. An image whose
    longest edge would exceed `longest` is made smaller.
    `crop` is (height, width) or None. `mean` and `std` hold one number, or one for each channel, in the order
    of the result: blue first under `bgr`. `alpha` lays transparent pixels over "white", or is "drop" to ignore it.
    With `scale`, the values become codes of `dtype`, for a model whose input is quantized.
    """

    resize: int | tuple[int, int] | None = None
    crop: tuple[int, int] | None = None
    resample: str = "bilinear"
    rescale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: int = 3
    bgr: bool = False
    channels_last: bool = False
    alpha: str = "white"
    dtype: str = "float32"
    longest: int | None = None
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        if not _is_integer(self.channels) or self.channels not in (1, 3):
            raise _invalid("channels", "1 or 3", self.channels)
        for name, choices in (("resample", tuple(_FILTERS)), ("alpha", _ALPHA), ("dtype", _DTYPES)):
            if not isinstance(getattr(self, name), str) or getattr(self, name) not in choices:
                raise _invalid(name, f"one of {', '.join(choices)}", getattr(self, name))
        for name in ("bgr", "channels_last"):
            if not isinstance(getattr(self, name), bool):
                raise _invalid(name, "true or false", getattr(self, name))
        if not _is_float32(self.rescale) or self.rescale <= 0:
            raise _invalid("rescale", "a positive number", self.rescale)
        # Plain tuples, ints and floats, so that a copy read back from JSON compares equal.
        canonical = {
            "resize": _edges("resize", self.resize, 1)[0] if _is_integer(self.resize) else _size("resize", self.resize),
            "crop": _size("crop", self.crop),
            "rescale": float(self.rescale),
            "mean": _per_channel("mean", self.mean, self.channels),
            "std": _per_channel("std", self.std, self.channels),
            "channels": int(self.channels),
            "longest": None if self.longest is None else _edges("longest", self.longest, 1)[0],
        }
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        if self.longest is not None and not isinstance(self.resize, int):
            raise _invalid("resize", "the shortest edge's length where longest is given", self.resize)
        if np.float32(min(self.std)) <= 0:
            raise _invalid("std", "positive", self.std)
        if self.scale is not None or self.zero_point:
            if self.dtype == "float32" or not (_is_float32(self.scale) and self.scale and self.scale > 0):
                raise _invalid("scale", "a positive number, beside an integer dtype", self.scale)
            if not (_is_integer(self.zero_point) and abs(self.zero_point) <= np.iinfo(self.dtype).max + 1):
                raise _invalid("zero_point", f"a code of {self.dtype}", self.zero_point)
        elif self.dtype != "float32":
            limits = np.iinfo(self.dtype)
            if not self.keeps_integers or -max(self.mean) < limits.min or 255 - min(self.mean) > limits.max:
                offset = 128 if self.dtype == "int8" else 0
                raise ModelError(f"preprocessing: {self.dtype} pixels need the settings rescale: 1 and mean: {offset}")

    @property
    def keeps_integers(self) -> bool:
        return self.rescale == 1 and set(self.std) == {1} and all(mean.is_integer() for mean in self.mean)

    @property
    def shape(self) -> tuple[int, int, int] | None:
        """The (C, H, W) or (H, W, C) of every result, or None where that depends on the image."""
        size = self.crop or self.resize
        if not isinstance(size, tuple):
            return None
        return (*size, self.channels) if self.channels_last else (self.channels, *size)

    def __call__(self, image: Image.Image) -> NDArray[Any]:
        image = as_displayed(image, self.channels, over_white=self.alpha == "white")
        image = image.resize(self._resized(*image.size), _FILTERS[self.resample])
        if self.crop:
            height, width = self.crop
            top, left = (image.height - height) // 2, (image.width - width) // 2
            image = image.crop((left, top, left + width, top + height))
        # The order and the precision of these steps are those of transformers' image processors.
        pixels = (np.atleast_3d(np.asarray(image, dtype=np.float64)) * self.rescale).astype(np.float32)
        pixels = pixels[..., ::-1] if self.bgr else pixels
        pixels -= np.array(self.mean, np.float32)
        pixels /= np.array(self.std, np.float32)
        pixels = pixels if self.scale is None else to_codes(pixels, self.scale, self.zero_point, self.dtype)
        return np.ascontiguousarray(pixels if self.channels_last else pixels.transpose(2, 0, 1), self.dtype)

    def window(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of what the model sees, as shares of an image of this size."""
        width, height = self._resized(width, height)
        rows, columns = self.crop or (height, width)
        top, left = (height - rows) // 2, (width - columns) // 2
        return left / width, top / height, (left + columns) / width, (top + rows) / height

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """The size to resize to, width first as Pillow has it."""
        if self.resize is None:
            return width, height
        if isinstance(self.resize, tuple):
            return self.resize[1], self.resize[0]
        short, long = sorted((width, height))
        edge: float = self.resize
        if self.longest is not None and long / short * edge > self.longest:
            edge = self.longest * short / long
        # As in transformers, an image whose shortest edge is right already keeps its size.
        size = (short, long) if round(edge) == short else (round(edge), int(edge * long / short))
        if not 0 < size[0] * size[1] <= MAX_EDGE**2:
            raise DataError(f"at {width}×{height} pixels it is too narrow to resize by its shortest edge")
        return size if width <= height else size[::-1]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values that `from_dict` reads back."""
        settings = {key: item for key, item in asdict(self).items() if key not in _RARE or item}
        return {key: list(item) if isinstance(item, tuple) else item for key, item in settings.items()}

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        if not isinstance(settings, Mapping):
            raise ModelError(f"preprocessing must be a table of settings, not {type(settings).__name__}")
        known = [field.name for field in fields(cls)]
        for key in settings:
            if key not in known:
                raise ModelError(f"preprocessing has no setting {key!r}; {suggest(str(key), known)}")
        # A default in place of a lost setting would give other pixels without a sign.
        if missing := [key for key in known if key not in settings and key not in _OPTIONAL]:
            raise ModelError(f"preprocessing lacks {', '.join(missing)}")
        return cls(**settings)

    @classmethod
    def for_shape(cls, shape: Sequence[int]) -> Self:
        """The usual ImageNet recipe scaled to (C, H, W); for one channel, the whole image from 0 to 1."""
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise ModelError(f"{tuple(shape)} is not an image's (C, H, W) with 1 or 3 channels")
        channels, height, width = shape
        if channels == 1:
            return cls(resize=(height, width), channels=1)
        edge = round(max(height, width) / IMAGENET_CROP_SHARE)
        return cls(resize=edge, crop=(height, width), mean=IMAGENET_MEAN, std=IMAGENET_STD)

    @classmethod
    def from_processor(cls, processor: Any, channels: int = 3) -> Self:
        """The twin of a Hugging Face image processor, checked against it on probe images."""
        own = ImageProcessor(processor, channels)
        for alpha in _ALPHA:
            with suppress(Exception):  # Processors differ in which settings they have, and in their types.
                twin = cls(**_settings_of(processor), channels=channels, alpha=alpha)
                if all(np.array_equal(twin(image), own(image)) for image in _probes()):
                    return twin
        raise ModelError(f"cannot reproduce {own.name} by resizing, cropping and normalizing; use ImageProcessor")


@dataclass(frozen=True)
class ImageProcessor:
    """Calls a Hugging Face image processor. It is code, so a saved program cannot hold it."""

    source: Any = field(repr=False)
    channels: int = 3

    @property
    def name(self) -> str:
        return type(self.source).__name__.removesuffix("Pil")

    def window(self, width: int, height: int) -> tuple[float, float, float, float]:
        setting = vars(self.source).get
        if setting("do_pad") and (setting("pad_size") or setting("size_divisor")):
            raise DataError(f"{self.name} pads, so targets cannot be placed; give --preprocess a file of settings")
        if setting("do_center_crop"):
            return Preprocess(**_settings_of(self.source), channels=self.channels).window(width, height)
        return 0, 0, 1, 1

    def __call__(self, image: Image.Image) -> NDArray[np.float32]:
        # The processor converts to RGB itself, so that transparent pixels become what it makes of them.
        image = as_displayed(image, 1) if self.channels == 1 else upright_8_bits(image)
        try:
            with ignoring_warnings():
                outputs = self.source(image, do_convert_rgb=self.channels != 1)
        except Exception as error:
            raise DataError(f"{self.name} fails: {first_line(error)}") from error
        if "pixel_mask" in outputs and np.all(outputs["pixel_mask"]):  # It marks padding, and there is none.
            del outputs["pixel_mask"]
        if list(outputs) != ["pixel_values"]:
            raise DataError(f"{self.name} gives {', '.join(outputs)}, and only pixel_values can be passed to a model")
        return np.ascontiguousarray(outputs["pixel_values"][0], np.float32)


Preprocessor = Preprocess | ImageProcessor
NEEDS_PREPROCESS = (
    "the model does not say how to preprocess images; give --preprocess imagenet, unit (0 to 1), raw (0 to 255) "
    "or a file of settings (in Python, load_model's preprocess=)"
)


def _invalid(name: str, wanted: str, value: object) -> ModelError:
    return ModelError(f"preprocessing: {name} must be {wanted}, not {' '.join(repr(value).split())[:60]}")


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_float32(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and bool(abs(value) < 1e38)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _edges(name: str, value: object, count: int) -> tuple[int, ...]:
    edges = _as_tuple(value)
    if len(edges) != count or not all(_is_integer(edge) and 1 <= edge <= MAX_EDGE for edge in edges):
        wanted = "(height, width), each" if count == 2 else "a length"
        raise _invalid(name, f"{wanted} from 1 to {MAX_EDGE}", value)
    return tuple(map(int, edges))


def _size(name: str, value: object) -> tuple[int, ...] | None:
    return None if value is None else _edges(name, value, 2)


def _per_channel(name: str, value: object, channels: int) -> tuple[float, ...]:
    numbers = _as_tuple(value)
    if len(numbers) not in (1, channels) or not all(map(_is_float32, numbers)):
        raise _invalid(name, "one finite number, or one for each channel", value)
    return tuple(map(float, numbers)) * (channels // len(numbers))


def _settings_of(processor: Any) -> dict[str, Any]:
    """A Hugging Face processor's settings, as arguments of `Preprocess`."""
    settings: dict[str, Any] = {}
    if getattr(processor, "do_center_crop", False):
        settings["crop"] = (processor.crop_size["height"], processor.crop_size["width"])
    if getattr(processor, "do_resize", False):
        size = processor.size
        edge, crop_share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
        if not edge:
            settings["resize"] = (size["height"], size["width"])
        elif not crop_share:
            settings["resize"], settings["longest"] = edge, size.get("longest_edge")
        elif edge >= _CONVNEXT_WARP_EDGE:
            settings["resize"] = (edge, edge)
        else:
            settings["resize"] = int(edge / crop_share)
            settings.setdefault("crop", (edge, edge))
        if processor.resample is not None:
            settings["resample"] = Image.Resampling(processor.resample).name.lower()
    settings["rescale"] = processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    if getattr(processor, "do_normalize", False):
        settings["mean"], settings["std"] = processor.image_mean, processor.image_std
    return settings


def _probes() -> list[Image.Image]:
    """Images of noise, which shows any shift or change of filter: large, small, narrow and transparent."""
    generator = np.random.default_rng(0)
    shapes = [(431, 602, 3), (157, 94, 3), (21, 130, 3), (67, 80, 4)]
    return [Image.fromarray(generator.integers(0, 256, shape, dtype=np.uint8)) for shape in shapes]
