import json

import numpy as np
import pytest

from hwsim.errors import DataError
from hwsim.models.data import DataReader
from hwsim.models.loaded import InputType, chosen_preprocess
from hwsim.models.preprocess import Preprocess

IMAGES = InputType("int8", (4, 6, 3), 1 / 255, -128)
FEATURES = InputType("int8", (5, 2, 1), 0.5, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 6, 3), np.uint8)
CODES = (PIXELS.astype(int) - 128).astype(np.int8)
ROWS = "0.bin,10,7\n1.bin,10,0\n2.bin,10,9\n"


def opened(folder, samples, rows=ROWS, takes=IMAGES, preprocess=None):
    for number, sample in enumerate(samples):
        sample.tofile(folder / f"{number}.bin")
    if rows is not None:
        (folder / "y_labels.csv").write_bytes(rows.encode())
    data = DataReader(chosen_preprocess(preprocess, None, None, takes), takes=takes).open(folder)
    return next(data.batches(99))


@pytest.mark.parametrize("preprocess", [None, "raw", "unit"])
def test_rgb_files_hold_unsigned_pixels(tmp_path, preprocess):
    inputs, labels = opened(tmp_path, PIXELS, preprocess=preprocess)
    assert inputs.dtype == np.int8
    assert (inputs == CODES).all()
    assert labels.tolist() == [7, 0, 9]


def test_a_quantizing_recipe_survives_being_stored():
    recipe = chosen_preprocess("imagenet", None, None, IMAGES)
    assert Preprocess.from_dict(json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert recipe.zero_point == -128


def test_other_files_hold_the_type_of_the_model(tmp_path):
    codes = CODES.reshape(3, -1)[:, :10].reshape(3, 5, 2, 1)
    inputs, labels = opened(tmp_path, codes, None, FEATURES)
    assert (inputs == codes).all()
    assert labels is None


def test_float_recordings_are_cut_into_windows_and_quantized(tmp_path):
    recording = np.array([0.25, -0.25, 0.2, 99, -99, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10], "<f4")
    inputs, labels = opened(tmp_path, [recording], "0.bin,2,1,40,8\n", FEATURES)
    assert inputs[:, :3].reshape(3, 6).tolist() == [
        [4, 2, 3, 127, -128, 5],
        [3, 127, -128, 5, 7, 9],
        [-128, 5, 7, 9, 11, 13],
    ]
    assert labels is None


@pytest.mark.parametrize(
    "rows",
    [
        ROWS.replace(",", ", "),
        "\ufefffile;classes;class\r\n" + ROWS.replace(",", ";").replace("\n", ";\r\n"),
        "# the test set\n\n" + ROWS.replace(",", "\t"),
    ],
)
def test_a_table_reads_as_people_save_it(tmp_path, rows):
    assert opened(tmp_path, PIXELS, rows)[1].tolist() == [7, 0, 9]


@pytest.mark.parametrize(
    ("samples", "rows", "cause"),
    [
        (PIXELS[:2], ROWS, "line 3: the file '2.bin' is missing"),
        (PIXELS, "0.bim,10,7\n" + ROWS, "line 1: the file '0.bim' is missing"),
        (PIXELS, ROWS + "1.bin,10,10\n", "line 4: there is no class 10 among 10"),
        (PIXELS, ROWS + "1.bin,10,cat\n", "line 4: a row must be file,classes,class"),
        ([*PIXELS[:2], PIXELS[2, 1:]], ROWS, "2.bin has 54 bytes for a sample, but the model takes 72 values"),
        (CODES // 32, ROWS, "looks like int8 codes"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, samples, rows, cause):
    with pytest.raises(DataError, match=cause):
        opened(tmp_path, samples, rows)


def test_a_sweep_runs_from_a_tflite_file_and_raw_inputs(tmp_path, hwsim_cli):
    pytest.importorskip("ai_edge_litert")
    from tests.frontend.test_tflite import classifier

    opened(tmp_path, PIXELS, "0.bin,3,2\n1.bin,3,0\n2.bin,3,1\n")
    model = classifier((4, 6)).save(tmp_path / "model.tflite")
    done = hwsim_cli(f"sweep {model} --data {tmp_path} --vary accumulator.bits=12,32 --vary array.rows=4,8 --json")
    assert done.status == 0, done.err
    assert len(json.loads(done.out)["points"]) == 4
