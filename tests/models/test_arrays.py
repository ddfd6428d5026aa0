import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from hwsim.errors import DataError
from hwsim.models.data import open_dataset
from hwsim.models.preprocess import Preprocess

X = np.arange(30, dtype=np.float32).reshape(5, 2, 3)
Y = np.array([2, 0, 1, 1, 0])
RAW = Preprocess(rescale=1)


@pytest.fixture(params=["npy", "npz", "compressed"])
def save(request, tmp_path):
    def write(array):
        path = tmp_path / ("data.npy" if request.param == "npy" else "data.npz")
        {"npy": np.save, "npz": np.savez, "compressed": np.savez_compressed}[request.param](path, array)
        return path

    return write


def archive(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def inputs_of(dataset):
    return np.concatenate([inputs for inputs, _ in dataset.batches(2)])


@pytest.mark.parametrize(
    ("stored", "given"),
    [("<f4", "f4"), (">f8", "f4"), ("f2", "f4"), (">i4", "i4"), ("i8", "i8"), ("u2", "i8")],
)
@pytest.mark.parametrize("order", "CF")
def test_values_reach_the_model_unprocessed(save, stored, given, order):
    dataset = open_dataset(save(X.astype(stored, order=order)), Preprocess.for_shape((3, 8, 8)))
    assert (len(dataset), dataset.sample_shape, dataset.labelled) == (5, (2, 3), False)
    first, _ = next(dataset.batches(2))
    assert first.dtype == np.dtype(given)
    assert first.flags.writeable
    assert first.flags.c_contiguous
    np.testing.assert_array_equal(inputs_of(dataset), X)
    np.testing.assert_array_equal(inputs_of(dataset.take(3)), X[:3])


def test_memory_does_not_follow_the_number_of_samples(save):
    path = save(np.zeros((2000, 2000), np.float32))
    tracemalloc.start()
    try:
        count = sum(len(inputs) for inputs, _ in open_dataset(path, None).batches(8))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < 2_000_000


def test_uint8_stacks_are_images_only_with_a_preprocess(tmp_path):
    planes = np.arange(180, dtype=np.uint8).reshape(2, 3, 5, 6)
    for stack, expected in [
        (planes, planes),
        (planes.transpose(0, 2, 3, 1), planes),
        (planes[:, 0], planes[:, [0, 0, 0]]),
        (planes[:, :1], planes[:, [0, 0, 0]]),
    ]:
        path = archive(tmp_path, images=stack)
        np.testing.assert_array_equal(inputs_of(open_dataset(path, RAW)), expected.astype("f4"), strict=True)
        np.testing.assert_array_equal(inputs_of(open_dataset(path, None)), stack, strict=True)


@pytest.mark.parametrize(
    "arrays",
    [
        {"inputs": X, "labels": Y},
        {"Y": Y.astype("u1"), "X": X},
        {"x_test": X, "y_test": Y.astype(">i2")},
        {"arr_0": X, "arr_1": Y},
        {"spectra": X, "target": np.array(["a", "b", "c"])[Y]},
        {"x": X, "y": np.array([b"a", b"b", b"c"])[Y]},
    ],
)
def test_usual_keys(tmp_path, arrays):
    batches = list(open_dataset(archive(tmp_path, **arrays), None, ["a", "b", "c"]).take(4).batches(3))
    assert [labels.tolist() for _, labels in batches] == [[2, 0, 1], [1]]
    assert batches[0][1].dtype == np.int64
    np.testing.assert_array_equal(batches[1][0], X[3:4])


def test_no_array_that_may_matter_is_left_out(tmp_path):
    with pytest.raises(DataError, match=r"truth.*call it 'labels'"):
        open_dataset(archive(tmp_path, x=X, truth=Y), None)
    with pytest.raises(DataError, match=r"attention_mask.*unused"):
        open_dataset(archive(tmp_path, input_ids=X, attention_mask=X, labels=Y), None)
    assert open_dataset(archive(tmp_path, x=X, y=Y, index=Y, names=Y.astype(str), scale=2), None).labelled


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no arrays"),
        ({"x_train": X, "x_test": X}, "among 'x_train', 'x_test'"),
        ({"x": X, "y": Y, "labels": Y}, "among 'x', 'y', 'labels'"),
        ({"a": X, "b": Y}, "among 'a', 'b'"),
        ({"x": X, "y": Y[:4]}, "each of 5 samples"),
        ({"x": X, "y": np.array([*"abcdc"])}, "sample 3: 'd' is neither"),
        ({"x": np.array([{}], dtype=object)}, "pickled"),
        ({"x": X[:0]}, "no samples"),
        ({"x": np.float32(1)}, "no samples"),
        ({"x": X * 1j}, "complex64"),
    ],
)
def test_bad_archives(tmp_path, arrays, message):
    with pytest.raises(DataError, match=rf"data\.npz.*{message}"):
        open_dataset(archive(tmp_path, **arrays), None, ["a", "b", "c"])


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e300, "infinite")])
def test_the_sample_that_is_not_finite_is_named(save, value, word):
    inputs = X.astype(np.float64)
    inputs[3, 1, 2] = value
    with pytest.raises(DataError, match=f"sample 3: .*{word}"):
        inputs_of(open_dataset(save(inputs), None))


@pytest.mark.parametrize("shape", [(10**12, 3), (1, 10**15), (10**15, 0), (-1, 3)])
def test_a_lying_header_is_caught_on_opening(tmp_path, shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    content = file.getvalue() + bytes(64)
    (tmp_path / "data.npy").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as zipped:
        zipped.writestr("x.npy", content)
    for name in ("data.npy", "data.npz"):
        with pytest.raises(DataError, match=f"{name}.*shape"):
            open_dataset(tmp_path / name, None)


@pytest.mark.parametrize("length", [0, 20, -8])
def test_a_file_cut_short(save, length):
    path = save(X)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DataError, match=f"{path.name}.*damaged"):
        open_dataset(path, None)


def test_wrong_paths_and_counts(tmp_path):
    (tmp_path / "data.pt").touch()
    with pytest.raises(DataError, match="pass a folder"):
        open_dataset(tmp_path / "data.pt", None)
    with pytest.raises(DataError, match="no file or folder"):
        open_dataset(tmp_path / "gone", None)
    dataset = open_dataset(archive(tmp_path, x=X), None)
    for call in (dataset.take, dataset.batches):
        with pytest.raises(DataError, match="at least 1"):
            call(0)
