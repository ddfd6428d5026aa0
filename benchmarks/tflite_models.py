"""The MLPerf Tiny models beside LiteRT's reference kernels, at every operator."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import hwsim
from benchmarks.common import open_photos
from benchmarks.tables import print_table
from hwsim.arith.arrays import Array
from hwsim.models.sources import LoadedModel, load_model
from tests.support.tflite_files import mismatches

INPUTS, BATCH = 1000, 25
# Each file, with the preprocessing of its images.
MODELS = {"pretrainedResnet_quant": "raw", "vww_96_int8": "unit", "ad01_int8": None}


def photos(folder: Path, model: LoadedModel) -> Iterator[Array]:
    """Each photo, and its mirror image."""
    for data in open_photos(folder, model):
        for x, _ in data.batches(BATCH):
            yield from (x, x[:, :, ::-1].copy())


def random_codes(shape: tuple[int, ...]) -> Iterator[Array]:
    """Each batch has its own range, and the last one the whole of int8."""
    random = np.random.default_rng(0)
    for reach in np.linspace(4, 128, INPUTS // BATCH).astype(int):
        yield random.integers(-reach, reach, (BATCH, *shape), np.int8)


def main(photo_folder: Path, model_folder: Path) -> None:
    rows = []
    for name, preprocess in MODELS.items():
        model = load_model(str(model_folder / "mlperf-tiny" / f"{name}.tflite"), preprocess)
        sim, inputs, codes, differing = hwsim.compile(model.module, "tflite"), 0, Counter[str](), Counter[str]()
        for x in photos(photo_folder, model) if preprocess else random_codes(sim.program.inputs[0].shape[1:]):
            compared, different = mismatches(model.module, sim, [x])
            inputs, codes, differing = inputs + len(x), codes + compared, differing + different
        del codes["outputs"]  # They are the last operator's.
        figures = inputs, len(codes), codes.total(), differing.total()
        rows.append([f"`{name}`", *(f"{n:,}" for n in figures)])
    print_table(["MLPerf Tiny", "Inputs", "Operators", "Codes compared", "Differing on `tflite`"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    parser.add_argument("models", type=Path, help="a folder that holds mlperf-tiny/")
    main(*vars(parser.parse_args()).values())
