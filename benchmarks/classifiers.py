"""Scoring a real classifier on many accelerators. It is exported, calibrated and run in float only once."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import hwsim
from benchmarks.common import open_photos
from hwsim.compiler import compressed
from hwsim.explore.sweep.points import held
from hwsim.frontend.capture import CALIBRATION_BATCH, Capture
from hwsim.graph.tables import share
from hwsim.models.data import Dataset, open_dataset
from hwsim.models.evaluate import Evaluation, evaluate, float_results
from hwsim.models.scoring import Reference
from hwsim.models.sources import LoadedModel, load_model

CALIBRATION_TEXTS = 128


@dataclass
class Classifier:
    model: LoadedModel
    calibration: Dataset
    data: Dataset
    exact: Reference | None = None
    """The float model's results, which the first `score` computes."""

    @cached_property
    def capture(self) -> Capture:
        tokenizer = self.model.tokenizer
        example = tokenizer and tokenizer.padded(["Two texts", "of different lengths need a mask."])
        batches = (group.inputs for group in self.calibration.groups(CALIBRATION_BATCH))
        capture = Capture(self.model.module, batches, example)
        capture.keep_batches()
        return capture

    def compiled(self, preset: str, changes: dict[str, Any] | None = None, *methods: str) -> hwsim.Simulation:
        return compressed(self.capture.copy() if methods else self.capture, hwsim.accelerator(preset, changes), methods)

    def score(self, sim: hwsim.Simulation, count: int | None = None) -> Evaluation:
        """On the first `count` samples, or on all."""
        self.exact = self.exact or float_results(self.model.module, sim, self.data)
        return evaluate(sim, self.data.take(count), replace(self.exact, classes=self.exact.classes[:count]))

    def float_top1(self, count: int | None = None) -> str:
        return share(np.mean(self.data.labels[:count] == self.exact.classes[:count]))


def on_photos(name: str, folder: Path) -> Classifier:
    model = load_model(name)
    calibration, data = open_photos(folder, model)
    return Classifier(model, calibration, held(data))


def on_sst2(name: str, folder: Path) -> Classifier:
    model = load_model(name)
    calibration = open_dataset(
        folder / "wikitext2-valid.txt", None, tokenizer=model.tokenizer, for_calibration=True, limit=CALIBRATION_TEXTS
    )
    data = open_dataset(folder / "sst2-dev.tsv", None, model.class_names, tokenizer=model.tokenizer)
    return Classifier(model, calibration, data)


def top1_and_agreement(outcome: Evaluation) -> list[str]:
    return [share(outcome.simulated.top1), share(outcome.agreement)]
