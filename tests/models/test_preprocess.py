import json

import numpy as np
import pytest
from PIL import Image

from hwsim.errors import DataError, ModelError
from hwsim.models.images import read_image
from hwsim.models.preprocess import Preprocess

RAW = Preprocess(rescale=1)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (height, width, 3), dtype=np.uint8))


def test_crops_the_centre_and_normalizes_each_channel():
    image = noise(4, 9)
    result = Preprocess(crop=(2, 4), rescale=0.5, mean=(1, 2, 3), std=(1, 2, 4))(image)
    expected = (np.asarray(image)[1:3, 2:6] / 2 - [1, 2, 3]) / [1, 2, 4]
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, expected.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("resize", "size", "shape"),
    [(10, (20, 35), (10, 17)), (10, (35, 20), (17, 10)), ((4, 6), (9, 9), (4, 6))],
)
def test_resizes(resize, size, shape):
    assert Preprocess(resize=resize)(noise(*size)).shape == (3, *shape)


def test_a_sliver_is_refused_before_it_fills_memory():
    with pytest.raises(DataError, match="too narrow"):
        Preprocess.for_shape((3, 224, 224))(noise(1, 50_000))


def test_recipes_for_a_shape():
    imagenet = Preprocess(resize=256, crop=(224, 224), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    assert Preprocess.for_shape((3, 224, 224)) == imagenet
    grey = Preprocess.for_shape((1, 8, 6))
    np.testing.assert_array_equal(grey(Image.new("RGB", (20, 20), "white")), np.ones((1, 8, 6)))
    with pytest.raises(ModelError, match="1 or 3 channels"):
        Preprocess.for_shape((224, 224, 3))


@pytest.mark.parametrize("shape", [(3, 32, 48), (1, 8, 8)])
def test_survives_json(shape):
    original = Preprocess.for_shape(shape)
    assert Preprocess.from_dict(json.loads(json.dumps(original.to_dict()))) == original


@pytest.mark.parametrize(
    "change",
    [
        {"resize": 0},
        {"resize": True},
        {"resize": "224"},
        {"crop": [10**9, 4]},
        {"crop": 4},
        {"resample": ["box"]},
        {"rescale": float("nan")},
        {"mean": [0, 0]},
        {"mean": [10**400]},
        {"std": [1, 0, 1]},
        {"channels": 2},
        {"resise": 4},
    ],
)
def test_bad_settings_are_named(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        Preprocess.from_dict(RAW.to_dict() | change)


def test_the_first_programs_lack_some_settings():
    first = {key: RAW.to_dict()[key] for key in ("resize", "crop", "resample", "rescale", "mean", "std", "channels")}
    assert Preprocess.from_dict(first) == RAW


def test_int8_pixels_need_their_offset():
    with pytest.raises(ModelError, match="mean: 128"):
        Preprocess(rescale=1, dtype="int8")
    assert Preprocess(rescale=1, mean=128, dtype="int8")(Image.new("L", (1, 1), 255)).tolist() == [[[127]]] * 3


def test_lost_settings_are_not_made_up():
    with pytest.raises(ModelError, match="lacks crop"):
        Preprocess.from_dict({"resize": 4})
    with pytest.raises(ModelError, match="not list"):
        Preprocess.from_dict([])


def palette_image(**info):
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.info.update(info)
    return image


@pytest.mark.parametrize(
    ("suffix", "image", "colour"),
    [
        ("png", Image.new("L", (2, 2), 77), [77, 77, 77]),
        ("png", Image.new("1", (2, 2), 1), [255, 255, 255]),
        ("png", palette_image(), [10, 20, 30]),
        ("png", palette_image(transparency=1), [255, 255, 255]),
        ("png", Image.new("RGBA", (2, 2), (0, 0, 255, 51)), [204, 204, 255]),
        ("png", Image.new("LA", (2, 2), (0, 0)), [255, 255, 255]),
        ("tif", Image.new("CMYK", (2, 2), (255, 0, 0, 0)), [0, 255, 255]),
        ("png", Image.new("I;16", (2, 2), 100 * 257), [100, 100, 100]),
        ("pgm", Image.new("I", (2, 2), 100 * 257), [100, 100, 100]),
        ("tif", Image.new("F", (2, 2), 0.2), [51, 51, 51]),
    ],
)
def test_pixel_layouts_look_as_in_a_viewer(tmp_path, suffix, image, colour):
    image.save(path := tmp_path / f"image.{suffix}")
    assert RAW(read_image(path))[:, 0, 0].tolist() == colour


def test_float_pixels_of_unknown_range_are_refused():
    with pytest.raises(DataError, match="outside 0 to 1"):
        RAW(Image.new("F", (2, 2), 900.0))
    with pytest.raises(DataError, match="would turn black"):
        RAW(Image.new("I;16", (2, 2), 200))


def test_no_frame_is_lost(tmp_path):
    noise(2, 2).save(tmp_path / "stack.tif", save_all=True, append_images=[noise(2, 2)])
    with pytest.raises(DataError, match="several frames"):
        read_image(tmp_path / "stack.tif")


def test_alpha_can_be_dropped():
    assert Preprocess(rescale=1, alpha="drop")(Image.new("RGBA", (1, 1), (1, 2, 3, 0))).ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    image, exif = noise(2, 3), Image.Exif()
    exif[0x0112] = 6  # Stored on its side: turn it clockwise.
    image.save(path := tmp_path / f"turned.{suffix}", exif=exif)
    np.testing.assert_array_equal(RAW(read_image(path)), np.rot90(RAW(image), -1, axes=(1, 2)))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": {"height": 64, "width": 48}}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("DeiT", {}),
        ("Bit", {}),
        ("Bit", {"size": {"shortest_edge": 21}, "crop_size": {"height": 32, "width": 32}}),
    ],
)
def test_equals_the_hugging_face_processor(kind, settings):
    processor = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")(**settings)
    twin = Preprocess.from_processor(processor)
    for image in (noise(333, 250), noise(40, 71)):
        np.testing.assert_array_equal(twin(image), processor(image)["pixel_values"][0])


def test_a_processor_with_other_steps_is_refused():
    flips_channels = pytest.importorskip("transformers").MobileViTImageProcessorPil()
    with pytest.raises(ModelError, match=r"cannot reproduce MobileViT"):
        Preprocess.from_processor(flips_channels)
