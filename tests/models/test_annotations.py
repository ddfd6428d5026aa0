"""Masks and COCO's boxes, as the targets of images."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from hwsim.errors import DataError, HwsimWarning
from hwsim.models.data import DataReader
from hwsim.models.preprocess import Preprocess

WHOLE, CENTRE = Preprocess(resize=(4, 4)), Preprocess(resize=4, crop=(4, 4))
SEGMENTER = DataReader(WHOLE, ("sky", "road", "car"), task={"kind": "segmentation"})
DETECTOR = DataReader(WHOLE, ("N/A", "cat", "sofa"), task={"kind": "detection"})
MASK = np.tile([0, 0, 1, 1, 2, 2, 255, 255], (4, 1))
CLASSES = np.where(MASK == 255, -1, MASK)


def save(path, pixels=MASK, mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.uint8(pixels))
    if mode == "P":  # Its colours say nothing of the classes.
        image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    image.convert(mode).save(path)


@pytest.mark.parametrize(
    ("image", "mask", "mode"),
    [
        ("images/a.jpg", "masks/a.png", "L"),
        ("a.jpg", "a_mask.png", "RGB"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png", "P"),
        ("img_dir/val/a.jpg", "ann_dir/val/a.png", "L"),
        ("train/a.jpg", "train_masks/a.png", "L"),
        ("Images/a.jpg", "Ground Truth/a.png", "L"),
    ],
)
def test_each_layout_gives_the_same_mask(tmp_path, image, mask, mode):
    save(tmp_path / image)
    save(tmp_path / mask, mode=mode)
    ((inputs, masks),) = SEGMENTER.open(tmp_path).batches(4)
    assert inputs.shape == (1, 3, 4, 4)
    np.testing.assert_array_equal(masks, [CLASSES])
    assert len(SEGMENTER.open(tmp_path, for_calibration=True)) == 1


def test_a_mask_follows_the_crop_and_the_models_numbering(tmp_path):
    save(tmp_path / "images/a.png")
    save(tmp_path / "masks/a.png")
    np.testing.assert_array_equal(replace(SEGMENTER, preprocess=CENTRE).open(tmp_path).labels[0], MASK[:, 2:6])
    reducing = replace(SEGMENTER, task={"kind": "segmentation", "reduce_labels": True})
    assert reducing.open(tmp_path).labels[0][0].tolist() == [-1, -1, 0, 0, 1, 1, -1, -1]


def test_white_means_the_same_in_every_mask(tmp_path):
    binary = replace(SEGMENTER, class_names=("background", "lesion"))
    for name in "ab":
        save(tmp_path / f"images/{name}.png", [[0, 0]])
        save(tmp_path / f"masks/{name}.png", [[0, 255]])
    assert binary.open(tmp_path).labels[0].tolist() == [[0, 1]]
    save(tmp_path / "masks/b.png", [[1, 255]])
    assert [x.tolist() for x in binary.open(tmp_path).labels] == [[[0, -1]], [[1, -1]]]


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.jpg", MASK, "is a JPEG"),
        ("a.png", MASK.T, "is for 4×8 pixels, but .* has 8×4"),
        ("a.png", MASK * 0 + 3, "holds 3, but the model has 3 classes"),
        ("a.png", np.dstack([MASK, 0 * MASK, MASK]), "has colours"),
    ],
)
def test_bad_masks(tmp_path, name, pixels, message):
    save(tmp_path / "images/a.png")
    save(tmp_path / "masks" / name, pixels, "RGB")
    with pytest.raises(DataError, match=message):
        list(SEGMENTER.open(tmp_path).batches(1))


def test_images_and_masks_that_lack_each_other(tmp_path):
    save(tmp_path / "masks/a.png")
    with pytest.raises(DataError, match="holds only masks"):
        SEGMENTER.open(tmp_path)
    save(tmp_path / "images/b.png")
    with pytest.raises(DataError, match="the image 'a' is missing"):
        SEGMENTER.open(tmp_path)
    save(tmp_path / "images/a.png")
    with pytest.warns(HwsimWarning, match="left out 1 images that have no mask"):
        assert len(SEGMENTER.open(tmp_path)) == 1


def write_coco(folder, box=(), **changes):
    for name in "ab":
        save(folder / f"val/{name}.png")
    document = {
        "images": [{"id": 9, "file_name": "b.png", "width": 16, "height": 8}, {"id": 3, "file_name": "a.png"}],
        "categories": [{"id": 17, "name": "Cat"}, {"id": 63, "name": "couch"}],
        "annotations": [
            {"image_id": 9, "category_id": 63, "bbox": [4, 2, 4, 4], **dict(box)},
            {"image_id": 9, "category_id": 17, "bbox": [0, 0, 2, 8], "iscrowd": 1},
        ],
    }
    (folder / "annotations").mkdir(exist_ok=True)
    (path := folder / "annotations/instances_val.json").write_text(json.dumps(document | changes))
    return path


def test_boxes_are_shares_of_what_the_model_sees_and_classes_go_by_name(tmp_path):
    path = write_coco(tmp_path)
    for source in (tmp_path, path):
        first, second = ({key: x.tolist() for key, x in each.items()} for each in DETECTOR.open(source).labels)
        assert first == {"boxes": [[0.25, 0.25, 0.5, 0.75], [0, 0, 0.125, 1]], "labels": [2, 1], "iscrowd": [0, 1]}
        assert second == {"boxes": [], "labels": [], "iscrowd": []}
    assert replace(DETECTOR, preprocess=CENTRE).open(path).labels[0]["boxes"].tolist() == [[0, 0.25, 0.5, 0.75]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"box": {"bbox": [1, 2, 3]}}, r"annotation 0: its bbox is not \[x, y, width, height\]"),
        ({"box": {"bbox": [1, 2, -3, 1]}}, "its bbox is not"),
        ({"box": {"bbox": None}}, "not in COCO's format"),
        ({"box": {"image_id": 1}}, "no image has the id 1"),
        ({"box": {"category_id": 1}}, "no category has the id 1"),
        ({"categories": [{"id": 63, "name": "dog"}]}, "'dog' is neither a class index nor"),
        ({"images": []}, "lists no images"),
        ({"images": [{"id": 9}]}, "lacks the key 'file_name'"),
        ({"images": [{"id": 9, "file_name": "c.png"}]}, r"the image 'c\.png' is missing"),
        ({"images": [{"id": 9, "file_name": "a.png", "width": 4, "height": 8}]}, "is for 4×8 pixels"),
    ],
)
def test_bad_annotations(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        list(DETECTOR.open(write_coco(tmp_path, **changes)).batches(1))


def test_one_of_several_files_of_annotations_must_be_chosen(tmp_path):
    path = write_coco(tmp_path)
    path.with_name("instances_train.json").write_text(path.read_text())
    with pytest.raises(DataError, match="several files of annotations"):
        DETECTOR.open(tmp_path)


def test_boxes_in_another_format_are_pointed_out(tmp_path):
    save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.1 0.1")
    with pytest.warns(HwsimWarning, match=r"a\.txt is ignored"):
        assert not DETECTOR.open(tmp_path).labelled
