"""From a bench log to a chip's accuracy: python examples/bench_loop.py [FOLDER].

A simulated xnor-sram chip with hidden column errors stands in for the bench. Only its log reaches the fit.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import t as student

import hwsim
from hwsim.models.zoo import load_builtin, load_digits
from hwsim.spec import Spec, load_spec
from hwsim.verify.comparison import Tolerance, compare
from hwsim.verify.exports import Layout, write_export
from hwsim.verify.fitting import fit
from hwsim.verify.vectors import Workload
from hwsim.verify.vectors.characterization import characterization

PRESET, RUNS, CONFIDENCE = "xnor-sram", 12, 0.99
LAYER, DUMPED_SAMPLES = "hidden.1", 200
MOST_BIAS = 3.0
"""Over these samples, read noise alone leaves the worst of the 256 channels a mean error of about 2."""


class Accuracy(NamedTuple):
    """Over read seeds. One more run falls within `margin` of the mean, at the `CONFIDENCE`."""

    mean: float
    margin: float

    def holds(self, top1: float) -> bool:
        return abs(top1 - self.mean) <= self.margin

    def __str__(self) -> str:
        return f"{self.mean:.1%} ± {100 * self.margin:.1f}"


class Outcome(NamedTuple):
    on_the_chip: float
    unfitted: Accuracy
    fitted: Accuracy
    accepts_the_chip: bool
    accepts_another: bool


def fabricated(seed: int) -> Spec:
    errors = {"columns.gain_spread": 0.15, "columns.offset_spread": 14, "columns.inl_spread": 0.25, "reads.noise": 6}
    return load_spec(PRESET, errors | {"seed": seed, "read_seed": 1000 + seed})


def write_log(chip: Spec, path: Path) -> None:
    """What the bench does: load each pattern, and note each column's code."""
    rows, sample = [], 0
    for case in characterization(load_spec(PRESET)):
        a, b = (case.operand(side).values[0] for side in ("inputs", "weights"))
        codes = hwsim.accelerator(chip).matmul(a, b, first_sample=sample).conversions.codes()[..., 0, 0, 0]
        rows.append(np.stack(np.broadcast_arrays(a @ b, codes, np.arange(b.shape[1])), -1).reshape(-1, 3))
        sample += len(a)
    np.savetxt(path, np.concatenate(rows), "%d", ",", header="ideal,code,column", comments="")


def run(folder: Path, seed: int = 1) -> Outcome:
    chip, another = fabricated(seed), fabricated(seed + 1)
    write_log(chip, folder / "log.csv")
    hwsim.accelerator(fit(folder / "log.csv", PRESET).spec).save(folder / "fitted.yaml")
    fitted = load_spec(folder / "fitted.yaml")

    images, labels = map(torch.from_numpy, load_digits("test"))
    calibration = [torch.from_numpy(load_digits("calibration")[0])]
    sim = hwsim.compile(load_builtin("digits-bnn"), hwsim.accelerator(fitted), calibration=calibration)

    def top1(spec: Spec) -> float:
        return float((sim.on(hwsim.accelerator(spec))(images).argmax(1) == labels).float().mean())

    def predicted(spec: Spec) -> Accuracy:
        runs = [top1(spec.updated({"read_seed": read_seed})) for read_seed in range(RUNS)]
        width = student.ppf((1 + CONFIDENCE) / 2, RUNS - 1) * np.sqrt(1 + 1 / RUNS)
        return Accuracy(float(np.mean(runs)), float(width * np.std(runs, ddof=1)))

    layer = Workload.from_trace(sim.trace(images[:DUMPED_SAMPLES], layers=[LAYER])[LAYER])
    write_export(folder / "vectors", [layer], Layout(file_types=("npy",)))

    def is_accepted(spec: Spec) -> bool:
        dump = folder / f"chip-{spec.seed}.npy"
        np.save(dump, layer.on(spec).solved().tensors["accumulators"].stored)
        return compare(folder / "vectors", dump, tensor="accumulators", tolerance=Tolerance(bias=MOST_BIAS)).passes

    return Outcome(top1(chip), predicted(load_spec(PRESET)), predicted(fitted), is_accepted(chip), is_accepted(another))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (place := Path(sys.argv[1] if len(sys.argv) > 1 else scratch)).mkdir(parents=True, exist_ok=True)
        found = run(place)
    print(f"The chip gets {found.on_the_chip:.1%} of the digits right.")
    print(f"The preset predicts {found.unfitted}, and the fitted spec {found.fitted} ({CONFIDENCE:.0%} intervals).")
    for which, passes in (("this chip's", found.accepts_the_chip), ("another chip's", found.accepts_another)):
        print(f"compare --max-bias {MOST_BIAS:g} {'accepts' if passes else 'rejects'} {which} dump of {LAYER}.")
