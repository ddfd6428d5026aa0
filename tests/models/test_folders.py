import numpy as np
import pytest
from PIL import Image

from hwsim.errors import DataError, HwsimWarning
from hwsim.models.data import open_dataset
from hwsim.models.preprocess import Preprocess

GREY = Preprocess(resize=(2, 2), rescale=1, channels=1)
NAMES = ["tench, Tinca tinca", "sea lion", "crane", "crane"]


def draw(folder, *names):
    """Images whose shade is their position in `names`."""
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 3), shade).save(folder / name, "PNG")
    return folder


def samples(dataset):
    """(shade, label) of each sample."""
    return [
        (int(pixels[0, 0, 0]), None if labels is None else int(labels[row]))
        for inputs, labels in dataset.batches(2)
        for row, pixels in enumerate(inputs)
    ]


def listed(folder, text, class_names=NAMES, encoding="utf-8"):
    draw(folder, "a.png", "sub/é b.png")
    (folder / "labels.csv").write_bytes(text.encode(encoding))
    return open_dataset(folder, GREY, class_names)


@pytest.mark.parametrize(
    "text",
    [
        "path,class_index\nsub/é b.png,1\na.png,0\n",
        "sub/é b.png,1\na.png,0",
        "1,sub/é b.png\r0,a.png\r",
        "\ufeffsep=;\r\nFile Name;Label;;\r\nsub\\é b.png;1,00;;\r\n;;;\r\na.png;0,00;;\r\n",
        'Test set, March\n\n# a comment\nlabel\tnote\timage\n1.0\t"x\ny"\tsub/é b.png\n0.0\t\ta.png\n',
        ",path,label\n0,sub/e\u0301 b.png,1\n,path,label\n1,a.png,0\n",
        "Bild;Klasse\n sub/é b.png ; Sea_Lion\na.png;tench\n",
        "file,class\nsub/é b.png,sea lion\na.png,tench, Tinca tinca\n",
        "image_id,class_name,class_id\nsub/é b,seal,1\na,fish,0\n",
        "sub/é b.png,１\na.png,0E+00\n",
        "id,label,note\nsub/é b.png,1\na.png,0,blurred\n",
        '"sub/é b.png" 1\na.png   0\n',
    ],
)
def test_table_as_people_save_it(tmp_path, text):
    assert samples(listed(tmp_path, text)) == [(1, 1), (0, 0)]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_table_as_windows_encodes_it(tmp_path, encoding):
    assert samples(listed(tmp_path, "path,label\nsub/é b.png,3\n", encoding=encoding)) == [(1, 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        ("\0\0", "not a text file"),
        ("path,label\n", "lists no images"),
        ("path\na.png\n", "cannot tell which columns"),
        ("a.png,1,2\n", "cannot tell which columns"),
        ("path,label\na.png,0\n\ngone.png,1\n", "line 4: the image 'gone.png' is missing"),
        ("b.pgn,1\na.png,0\n", "line 1: the image 'b.pgn' is missing"),
        ("path,label\n,1\n", "line 2: no image"),
        ("path,label\na.png,\n", "line 2: 'a.png' has no label"),
        ("a.png,\nsub/é b.png,1\n", "line 1: 'a.png' has no label"),
        ("a.png,8.07E+02\n", "index 807 is outside"),
        ("a.png,1.23E+03\n", "is neither"),
        ("a.png,1.25E+01\n", "is neither"),
        ("path,label\na.png,4\n", "line 2: .* outside the model's 0 to 3"),
        ("path,label\na.png,-1\n", "line 2: .* negative"),
        ("path,label\na.png,1.5\n", "line 2: '1.5' is neither"),
        ("path,label\na.png,1,5\n", "line 2: '1, 5' is neither"),
        ("path;label\na.png;1,000\n", "line 2: '1,000' is neither"),
        ("path,label\na.png,sea loin\n", "did you mean 'sea lion'"),
        ("path,label\na.png,crane\n", "give the index, 2 or 3"),
        ("path,label\na.png,0\na.png,1\n", "line 3: .* another label on line 2"),
        ("label,path\n1,2,a.png\n", "line 2: 3 cells"),
        ('path,label,note\na.png,0,"oops\na.png,0,\n', "line 2: .* quotation mark"),
    ],
)
def test_bad_table_is_refused_on_opening(tmp_path, text, message):
    with pytest.raises(DataError, match=message) as caught:
        listed(tmp_path, text)
    assert "labels.csv" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_names_need_a_model_that_has_them(tmp_path):
    with pytest.raises(DataError, match="no class names"):
        listed(tmp_path, "path,label\na.png,cat\n", class_names=None)


@pytest.mark.parametrize(("heading", "label"), [("label", 2), ("class_index", 1)])
def test_numbers_that_are_class_names(tmp_path, heading, label):
    assert samples(listed(tmp_path, f"path,{heading}\na.png,1\n", ["10", "2", "1"])) == [(0, label)]


@pytest.mark.parametrize(
    ("folders", "class_names", "labels"),
    [
        (["10", "007"], None, [10, 7]),
        (["sea_lion", "Tench", "3"], NAMES, [1, 0, 3]),
        (["dog", "cat"], None, [1, 0]),
        (["n02", "n01"], ["x", "y"], [1, 0]),
        (["dogs", "cats"], ["cat", "dog"], [1, 0]),
        (["dog", "cat"], ["LABEL_0", "LABEL_1"], [1, 0]),
        (["2", "10"], ["1", "10", "2"], [2, 1]),
    ],
)
def test_class_subfolders(tmp_path, folders, class_names, labels):
    draw(tmp_path, *(f"{folder}/a.png" for folder in folders))
    assert dict(samples(open_dataset(tmp_path, GREY, class_names))) == dict(enumerate(labels))


@pytest.mark.parametrize(
    ("files", "class_names", "message"),
    [
        (["cat/a.png", "dog/a.png"], NAMES, "2 subfolders for the model's 4 classes"),
        (["cat/a.png", "dgo/a.png"], ["dog", "cat"], "would make 'cat' class 0"),
        (["cats/a.png", "dogs/a.png"], ["dog", "cat"], "would make 'cats' the class 'dog'"),
        (["zero/a.png", "one/a.png"], ["0", "1"], "would make 'one' the class '0'"),
        (["a.png", "b.HEIC"], None, "b.HEIC is in a format"),
        (["0/a.png", "9/a.png"], NAMES, "outside the model's"),
        (["cat/a.png", "dog/a.txt"], None, "'dog' holds no images"),
        (["train/cat/a.png", "val/cat/a.png"], None, "not classes"),
        (["images/a.png"], None, "not classes"),
        (["a.png", "cat/a.png"], None, "both in it"),
        ([".hidden.png", "notes.txt"], None, "holds no images"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, files, class_names, message):
    with pytest.raises(DataError, match=message):
        open_dataset(draw(tmp_path, *files), GREY, class_names)


def test_calibration_does_not_need_to_understand_the_subfolders(tmp_path):
    dataset = open_dataset(draw(tmp_path, "cat/a.png", "dog/a.png"), GREY, NAMES, for_calibration=True)
    assert samples(dataset) == [(0, None), (1, None)]


def test_a_limit_spreads_over_the_classes(tmp_path):
    dataset = open_dataset(draw(tmp_path, "0/a.png", "0/b.png", "0/deep/c.png", "1/a.png", "2/a.png"), GREY)
    assert samples(dataset.take(3)) == [(0, 0), (3, 1), (4, 2)]
    assert len(dataset.take(99)) == len(samples(dataset)) == 5


def test_litter_and_loops_are_passed_over(tmp_path):
    draw(tmp_path, "a.png", "B.JPG", "._a.png", "__MACOSX/a.png", ".git/a.png", "Thumbs.db")
    (tmp_path / "loop").symlink_to(tmp_path)
    dataset = open_dataset(tmp_path, GREY)
    assert (dataset.labelled, dataset.sample_shape) == (False, (1, 2, 2))
    assert samples(dataset) == [(1, None), (0, None)]


def test_a_misnamed_table_is_pointed_out(tmp_path):
    (draw(tmp_path, "a.png") / "label.csv").write_text("a.png,3")
    with pytest.raises(DataError, match=r"label\.csv seems to hold the labels"):
        open_dataset(tmp_path, GREY)
    assert samples(open_dataset(tmp_path / "label.csv", GREY)) == [(0, 3)]


@pytest.mark.parametrize("length", [0, 10, 45])
def test_a_broken_image_is_named_when_it_is_reached(tmp_path, length):
    broken = draw(tmp_path, "a.png", "b.png") / "b.png"
    broken.write_bytes(broken.read_bytes()[:length])
    dataset = open_dataset(tmp_path, GREY)
    assert samples(dataset.take(1)) == [(0, None)]
    with pytest.raises(DataError, match=r"b\.png"):
        samples(dataset)


def test_a_broken_link_is_found_on_opening(tmp_path):
    (draw(tmp_path, "a.png") / "b.png").symlink_to(tmp_path / "gone.png")
    with pytest.raises(DataError, match=r"b\.png is missing"):
        open_dataset(tmp_path, GREY)


def test_images_need_a_preprocess_and_batch_by_size(tmp_path):
    Image.new("L", (9, 3)).save(draw(tmp_path, "a.png") / "wide.png")
    with pytest.raises(DataError, match="how to preprocess"):
        open_dataset(tmp_path, None)
    batches = open_dataset(tmp_path, Preprocess(resize=2)).batches(4)
    assert [inputs.shape for inputs, _ in batches] == [(1, 3, 2, 2), (1, 3, 2, 6)]


def test_real_photos(photos):
    dataset = open_dataset(photos / "eval", Preprocess.for_shape((3, 224, 224)))
    inputs, labels = next(dataset.batches(3))
    assert (len(dataset), inputs.shape, labels.dtype) == (400, (3, 3, 224, 224), np.int64)
    assert labels.tolist() == [807, 708, 967]
    with pytest.raises(DataError, match="pass one of them"), pytest.warns(HwsimWarning):
        open_dataset(photos, GREY)
