"""Every kind of output gets a score that falls on broken hardware."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import hwsim
from hwsim.errors import DataError, ModelError
from hwsim.explore.reports import run as run_page
from hwsim.explore.sizing import size
from hwsim.explore.sweep import sweep
from hwsim.models.chips import evaluate_chips
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import Evaluator, evaluate
from hwsim.models.fidelity import LIMIT_DB, Fidelity, sqnr_db
from hwsim.models.outputs import Outputs
from hwsim.models.scoring import Scorer
from hwsim.models.task import task_for

pytestmark = pytest.mark.filterwarnings("ignore:.*biases do not fit")

INPUTS = np.random.default_rng(0).normal(size=(64, 24)).astype(np.float32)
UNLABELLED = Dataset.from_arrays(INPUTS)
SIGNS = np.tile([[1.0], [-1.0]], (4, 1)) * np.arange(1, 9)[:, None]


class Head(nn.Module):
    def __init__(self, outputs, finish=lambda y: y):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.finish = nn.Linear(24, outputs, bias=False), finish

    def forward(self, x):
        return self.finish(self.fc(x))


def compiled(model, chip="int8"):
    return hwsim.compile(model, chip, [INPUTS])


def in_float(model):
    return model(torch.from_numpy(INPUTS)).detach().numpy()


@pytest.fixture(scope="module")
def logit():
    return compiled(Head(1))


@pytest.mark.parametrize(
    ("finish", "threshold"), [(lambda y: y, 0), (lambda y: y[:, 0], 0), (lambda y: y.sigmoid().flatten(), 0.5)]
)
def test_one_output_is_classed_by_its_sign_or_as_a_probability(finish, threshold):
    model = Head(1, finish)
    labels = (in_float(model).ravel() > threshold).astype(np.int64)
    sim, data = compiled(model), Dataset.from_arrays(INPUTS, labels)
    good, broken = (evaluate(x, data, model) for x in (sim, sim.on({"accumulator.bits": 6})))
    assert good.float_model.top1 == 1
    assert good.simulated.top1 == good.agreement > 0.95
    assert broken.agreement < 0.7


def test_labels_that_one_output_cannot_give_are_refused(logit):
    with pytest.raises(DataError, match="one output, for the classes 0 and 1"):
        evaluate(logit, Dataset.from_arrays(INPUTS, np.arange(64) % 3))
    model = Head(1, lambda y: y.tanh() * 0.4 + 0.5)
    with pytest.raises(ModelError, match="between 0 and 1"):
        evaluate(compiled(model), Dataset.from_arrays(INPUTS, np.arange(64) % 2), model)


def test_a_regression_gets_sqnr_and_r2_and_a_large_mean_hides_nothing():
    model = Head(3, lambda y: y + torch.tensor([500.0, 0, 0]))
    sim, exact = compiled(model), in_float(model).astype(float)
    for bits, least, most in ((32, 0.999, 1), (12, 0, 0.1)):
        narrow = sim.on({"accumulator.bits": bits})
        found, noise = evaluate(narrow, UNLABELLED, model, 5), np.sum((in_float(narrow) - exact) ** 2)
        assert found.sqnr_db == pytest.approx(10 * np.log10(np.sum(exact**2) / noise), abs=0.01)
        assert found.r2 == pytest.approx(max(1 - noise / np.sum((exact - exact.mean(0)) ** 2), 0), abs=1e-5)
        assert least <= found.r2 <= most
        assert found.agreement is None
    figures = run_page.content_of(found.to_dict()).figures
    assert figures["SQNR of the outputs, dB"] == f"{found.sqnr_db:.1f}"


def test_the_worst_output_tensor_counts():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = Head(4, lambda y: 100 * y), Head(2)

        def forward(self, x):
            return {"logits": self.large(x), "boxes": self.small(x)}

    sim = compiled(model := TwoHeads())
    assert evaluate(sim, UNLABELLED, model).sqnr_db > 30
    assert evaluate(sim.on({"layers.small.accumulator.bits": 10}), UNLABELLED, model).sqnr_db < 3


@pytest.mark.parametrize(
    ("expected", "found", "agreement", "r2"),
    [
        (SIGNS, SIGNS, 1, 1),
        (SIGNS, -SIGNS, 0, 0),
        (SIGNS, np.ones_like(SIGNS), 0, 0),
        (SIGNS * np.nan, SIGNS * np.nan, None, 0),
        (np.where(SIGNS > 0, np.nan, SIGNS), np.where(SIGNS > 0, np.nan, SIGNS), 0.5, 0),
        (SIGNS, 100 * SIGNS, None, 0),
        (SIGNS + 100, SIGNS + 100, None, 1),
    ],
    ids=["equal", "negated", "constant", "all NaN", "some NaN", "right signs only", "one sign"],
)
def test_what_does_not_pass_for_agreement(logit, expected, found, agreement, r2):
    task, numbers = task_for(logit.program, UNLABELLED.take(8)), range(8)
    exact, scorer = Scorer(task), Evaluator(task)
    scorer.add(numbers, None, Outputs.of(found, 8), 0, exact.add_reference(numbers, None, Outputs.of(expected, 8), 0))
    evaluation = scorer.evaluation(logit.report(), exact.as_reference())
    assert (evaluation.agreement, evaluation.r2) == (agreement, r2)
    assert (evaluation.no_agreement is None) == (agreement is not None)
    json.dumps(evaluation.to_dict(), allow_nan=False)


def test_a_mask_of_infinities_is_no_error_but_a_new_infinity_is():
    masked = np.array([[1.0, -np.inf], [2.0, -np.inf]])
    for found, level in ((masked, LIMIT_DB), (masked[:, ::-1], -LIMIT_DB)):
        assert sqnr_db(Fidelity().powers([found.ravel()], [masked.ravel()])) == level


def test_a_sweep_without_labels_is_judged_by_sqnr(tmp_path):
    model, vary = Head(1, lambda y: y + 5), {"accumulator.bits": [10, 16, 32]}
    result = sweep(model, "int8", vary, UNLABELLED, [INPUTS])
    result.save_csv(tmp_path / "points.csv")
    levels = [float(row["sqnr_db"]) for row in csv.DictReader(Path(tmp_path / "points.csv").read_text().splitlines())]
    assert levels == sorted(set(levels))
    assert levels[-1] == evaluate(compiled(model), UNLABELLED, model).sqnr_db
    assert (result.objectives[0], len(result.front)) == ("sqnr_db", 3)
    declared = sweep(model, "int8", vary, UNLABELLED, [INPUTS], metric="agreement")
    assert (declared.objectives[0], declared.points[-1]["agreement"]) == ("agreement", 1)


def test_chips_without_labels_are_compared_by_sqnr():
    sim = compiled(model := Head(1), "pcm")
    chips = evaluate_chips(sim, UNLABELLED, 2, float_model=model)
    assert chips.scores == [evaluate(sim.on({"seed": seed}), UNLABELLED, model).sqnr_db for seed in chips.seeds]
    assert chips.spread > 0
    assert f"SQNR dB {chips.mean:.1f}" in chips.lines()[1]
    assert evaluate_chips(sim, UNLABELLED, 2, chips.mean, float_model=model).passing == 1


@pytest.mark.parametrize("what", ["accumulator", "precision"])
def test_sizing_keeps_the_values_of_a_regression(what):
    sim = compiled(Head(2, lambda y: y + torch.tensor([500.0, 0])))
    found = size(sim, UNLABELLED, what, 1.0)
    exact, sized = (in_float(x)[1::2].astype(float) for x in (sim, found.simulation))
    r2 = 1 - np.sum((sized - exact) ** 2) / np.sum((exact - exact.mean(0)) ** 2)
    assert (found.metric, found.held_out.sized) == ("r2", pytest.approx(r2))
    assert r2 >= 0.99
    assert found.layers[0].chosen < found.layers[0].given
    with pytest.raises(DataError, match="a constant output would pass"):
        size(sim, UNLABELLED, what, 1.0, metric="agreement")
