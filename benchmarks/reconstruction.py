"""ResNet-18 at 4 bits: plain rounding beside AdaRound and QDrop, through the simulator."""

import time

import hwsim
from benchmarks.classifiers import on_photos, top1_and_agreement
from benchmarks.common import photos_folder
from benchmarks.names import RESNET
from benchmarks.tables import print_table

W4A8 = {"weights.format": "int4"}
EIGHT_BITS = {"weights.format": "int8", "inputs.format": "int8"}
W4A4 = W4A8 | {"inputs.format": "int4", "layers": {"resnet.embedder": EIGHT_BITS, "classifier": EIGHT_BITS}}
ROWS = [
    ("int4, int8", "the same", W4A8, []),
    ("int4, int8", "the same", W4A8, ["adaround"]),
    ("int4, int4", "int8, int8", W4A4, []),
    ("int4, int4", "int8, int8", W4A4, ["qdrop"]),
]


def main() -> None:
    resnet, rows = on_photos(RESNET, photos_folder(__doc__)), []
    for *formats, changes, methods in ROWS:
        chip, began = hwsim.accelerator("int8", changes), time.process_time()
        sim = hwsim.compile(resnet.model.module, chip, resnet.calibration.batches(8), methods=methods)
        seconds, method = time.process_time() - began, f"`{methods[0]}`" if methods else "none"
        rows.append([*formats, method, *top1_and_agreement(resnet.score(sim)), f"{seconds:.0f}"])
    print_table(["Weights, inputs", "First and last layer", "Method", "Top-1", "Agreement", "CPU seconds"], rows)


if __name__ == "__main__":
    main()
