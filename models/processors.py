"""Running a Hugging Face image processor, and reading its settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hwsim.errors import DataError, first_line, ignoring_warnings
from hwsim.models.images import as_displayed, upright_8_bits

# ConvNeXt's processor stops cropping at this size, and squeezes the whole image to a square.
_CONVNEXT_WARP_EDGE = 384


@dataclass(frozen=True)
class ImageProcessor:
    """Calls a Hugging Face image processor. It is code, so a saved program cannot hold it."""

    source: Any = field(repr=False)
    channels: int = 3

    @property
    def name(self) -> str:
        return type(self.source).__name__.removesuffix("Pil")

    def __call__(self, image: Image.Image) -> NDArray[np.float32]:
        # The processor converts to RGB itself, so that transparent pixels become what it makes of them.
        image = as_displayed(image, 1) if self.channels == 1 else upright_8_bits(image)
        try:
            with ignoring_warnings():
                outputs = self.source(image, do_convert_rgb=self.channels != 1)
        except Exception as error:
            raise DataError(f"{self.name} fails: {first_line(error)}") from error
        if list(outputs) != ["pixel_values"]:
            raise DataError(f"{self.name} gives {', '.join(outputs)}, and only pixel_values can be passed to a model")
        return np.ascontiguousarray(outputs["pixel_values"][0], np.float32)


def settings_of(processor: Any) -> dict[str, Any]:
    """As arguments of `Preprocess`."""
    settings: dict[str, Any] = {}
    if getattr(processor, "do_center_crop", False):
        settings["crop"] = (processor.crop_size["height"], processor.crop_size["width"])
    if getattr(processor, "do_resize", False):
        size = processor.size
        edge, crop_share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
        if not edge:
            settings["resize"] = (size["height"], size["width"])
        elif not crop_share:
            settings["resize"] = edge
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
    """Noise, which shows any shift or change of filter: to shrink, to enlarge, narrow, and with transparency."""
    generator = np.random.default_rng(0)
    shapes = [(431, 602, 3), (157, 94, 3), (21, 130, 3), (67, 80, 4)]
    return [Image.fromarray(generator.integers(0, 256, shape, dtype=np.uint8)) for shape in shapes]


def gives_same_pixels(twin: Callable[[Image.Image], NDArray[Any]], processor: ImageProcessor) -> bool:
    return all(np.array_equal(twin(image), processor(image)) for image in _probes())
