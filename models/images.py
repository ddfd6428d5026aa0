"""Decoding image files, and bringing every pixel layout to upright 8-bit grey or RGB."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from hwsim.errors import DataError, first_line, ignoring_warnings

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 178_956_970
"""Pillow's own limit, which any code in the process can lift."""
# Pillow goes by content, not by suffix, and hands some formats (EPS) to other programs.
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP")
UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".pbm", ".pnm", ".tga", ".exr", ".dcm")
# Twice what Huffman coding reaches, at one bit for a block of 8×8.
_JPEG_PIXELS_A_BYTE = 1024


def read_image(path: Path) -> Image.Image:
    """An image file, fully decoded."""
    try:
        with ignoring_warnings():
            with Image.open(path, formats=_DECODERS) as image:
                _check_size(image, path.stat().st_size)
                image.verify()  # Decoding alone skips the checksums of a PNG's pixels.
            with Image.open(path, formats=_DECODERS) as image:
                # A phone's JPEG, which Pillow calls MPO, keeps previews and depth maps as further frames.
                if image.format != "MPO" and getattr(image, "is_animated", False):
                    raise ValueError("it holds several frames; save the one that is meant on its own")
                image.load()
                return image
    except UnidentifiedImageError as error:
        raise DataError(f"{path} is not an image, or is damaged") from error
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        reason = getattr(error, "strerror", None) or first_line(error)
        raise DataError(f"cannot read the image {path}: {reason}") from error


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height of an image as a viewer shows it."""
    return _upright(read_image(path)).size


def _check_size(image: ImageFile.ImageFile, file_bytes: int) -> None:
    """The decoders of JPEG and TIFF would fill in the pixels that a header claims and the file lacks."""
    pixels = held = image.width * image.height
    if pixels > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    if image.format == "JPEG":
        held = file_bytes * _JPEG_PIXELS_A_BYTE
    elif image.format == "TIFF":
        held = sum((box[2] - box[0]) * (box[3] - box[1]) for _, box, *_ in image.tile if box)
    if pixels > held:
        raise ValueError(f"its header claims {image.width}×{image.height} pixels, but it holds fewer")


def as_displayed(image: Image.Image, channels: int, over_white: bool = True) -> Image.Image:
    """The image as a viewer shows it: turned by its EXIF tag, over white, in 8-bit grey or RGB."""
    image = upright_8_bits(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if over_white:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB").convert("L") if channels == 1 else image.convert("RGB")


def upright_8_bits(image: Image.Image) -> Image.Image:
    image = _upright(image)
    return _to_8_bits(image) if image.mode == "F" or image.mode.startswith("I") else image


def _upright(image: Image.Image) -> Image.Image:
    try:
        with ignoring_warnings():
            return ImageOps.exif_transpose(image) or image
    except Exception:  # Viewers, too, show an image with damaged metadata as it is stored.
        return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns most 16-bit images white.
    white = 1 if image.mode == "F" else 65535
    pixels = np.asarray(image, dtype=np.float64)
    if not np.all((pixels >= 0) & (pixels <= white)):
        raise DataError(f"its pixels lie outside 0 to {white}; pass such data as a float .npy array")
    if image.mode != "F" and 0 < pixels.max() <= 255:
        raise DataError("it has 16 bits but no pixel above 255, and would turn black; save it with 8 bits")
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))
