"""What a Hugging Face image processor does to an image."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# ConvNeXt's processor stops cropping at this size, and squeezes the whole image to a square.
_CONVNEXT_WARP_EDGE = 384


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


def _probes(channels: int) -> list[Image.Image]:
    """Noise, which shows any shift or change of filter: one image to shrink and one to enlarge."""
    generator = np.random.default_rng(0)
    return [
        Image.fromarray(generator.integers(0, 256, (*size, channels), dtype=np.uint8).squeeze())
        for size in [(431, 602), (157, 94)]
    ]


def gives_same_pixels(twin: Callable[[Image.Image], NDArray[np.float32]], processor: Any, channels: int) -> bool:
    return all(np.array_equal(twin(x), np.asarray(processor(x)["pixel_values"][0])) for x in _probes(channels))
