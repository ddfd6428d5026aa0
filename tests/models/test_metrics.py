"""Each metric equals its library's own figure on the whole data, whatever the batches, and its interval covers."""

import json
import math
import tracemalloc
from functools import partial

import jiwer
import numpy as np
import pytest
import sacrebleu
import torch
import torchmetrics
from scipy import stats
from sklearn import metrics as sklearn
from torch import nn

import hwsim
from hwsim.errors import DataError, HwsimWarning, OperandError
from hwsim.explore.sizing import size
from hwsim.explore.sweep import sweep
from hwsim.io import spool
from hwsim.models.dataset import Dataset, Lazy, SampleDataset
from hwsim.models.evaluate import evaluate
from hwsim.models.intervals import Estimate
from hwsim.models.metrics import metric_of
from hwsim.models.outputs import Outputs

RANDOM = np.random.default_rng(0)
SCORES, CLASSES = RANDOM.normal(size=(50, 7)).astype(np.float32), RANDOM.integers(0, 7, 50)
IMAGES = RANDOM.normal(size=(24, 3, 6, 6)).astype(np.float32)
TRUTHS = ["the cat sat on the mat today", "a dog ran far away from home", "one two three four five"]
TEXTS = ["the cat sat on a mat today", "a dog ran far away", "one two three four five six"]


def scored(name, outputs, targets, batch=4):
    """The metric over batches that come last first. `outputs` makes those of a slice of the samples."""
    sheet = metric_of(name).sheet()
    for first in reversed(range(0, len(targets), batch)):
        rows = slice(first, first + batch)
        sheet.add(range(len(targets))[rows], outputs(rows), targets[rows])
    return sheet.estimate().value


def logits(x, **facts):
    return lambda rows: Outputs(len(x[rows]), x[rows], [], facts=facts)


def written(texts):
    return lambda rows: Outputs(len(texts[rows]), None, [], texts=texts[rows])


def test_scores_of_classes():
    shares = torch.tensor(SCORES).double().softmax(1).numpy()
    assert scored("top-3", logits(SCORES), CLASSES) == sklearn.top_k_accuracy_score(CLASSES, SCORES, k=3)
    assert scored("auc", logits(SCORES), CLASSES) == pytest.approx(
        sklearn.roc_auc_score(CLASSES, shares, multi_class="ovr")
    )
    assert scored("AUC", logits(SCORES[:, 0]), CLASSES % 2) == sklearn.roc_auc_score(CLASSES % 2, SCORES[:, 0])
    assert scored("f1", logits(SCORES), CLASSES) == pytest.approx(
        sklearn.f1_score(CLASSES, SCORES.argmax(1), average="macro")
    )


def test_a_tie_goes_to_the_first_class_and_a_nan_to_none():
    assert scored("top2", logits(np.zeros((3, 5), np.float32)), np.arange(3)) == 2 / 3
    assert scored("top2", logits(np.full((3, 5), np.nan, np.float32)), np.arange(3)) == 0


@pytest.mark.parametrize("axis", [1, -1])
def test_scores_of_positions_leave_out_negative_labels(axis):
    masks = RANDOM.integers(-1, 3, (24, 6, 6))
    pair, x = (masks[masks >= 0], IMAGES.argmax(1)[masks >= 0]), np.moveaxis(IMAGES, 1, axis)
    assert scored("miou", logits(x), masks) == pytest.approx(sklearn.jaccard_score(*pair, average="macro"))
    assert scored("accuracy", logits(x), masks) == sklearn.accuracy_score(*pair)


def test_a_segmenter_s_logits_are_resized_to_the_mask():
    masks = nn.functional.interpolate(torch.tensor(IMAGES), (9, 12), mode="bilinear").argmax(1).numpy()
    assert scored("miou", logits(IMAGES, kind="segmentation"), masks) == 1
    with pytest.raises(DataError, match=r"output of shape \(3, 6, 6\).*shape \(9, 12\)"):
        scored("miou", logits(IMAGES), masks)


def test_scores_of_texts():
    assert scored("wer", written(TEXTS), TRUTHS, 2) == jiwer.wer(TRUTHS, TEXTS) == 4 / 19
    assert scored("wer", written([" Well-known,  isn't it?"]), ["WELL KNOWN ISN'T\nIT"]) == 0
    assert 100 * scored("bleu", written(TEXTS), TRUTHS, 2) == pytest.approx(
        sacrebleu.corpus_bleu(TEXTS, [TRUTHS]).score
    )
    assert scored("rouge", written(TEXTS), TRUTHS) == pytest.approx(np.mean([6 / 7, 10 / 12, 10 / 11]))
    assert scored("rouge", written(["кот спит тут"]), ["кот спит там"]) == pytest.approx(2 / 3)


@pytest.mark.parametrize("scores", ["softmax", "sigmoid"])
def test_mean_average_precision(scores):
    # Both images have one box. The second's is found with an overlap of 0.72, which passes 5 of the 10 thresholds.
    truth = [{"boxes": np.array([[0.25, 0.25, 0.75, 0.75]]), "labels": np.array([1])}] * 2
    tree = {
        "logits": np.array([[[-9, 5, -1]], [[-9, 4, -1]]], np.float32),
        "pred_boxes": np.array([[[0.5, 0.5, 0.5, 0.5]], [[0.5, 0.5, 0.5, 0.36]]], np.float32),
    }

    def outputs(rows):
        return Outputs(1, {key: x[rows] for key, x in tree.items()}, [], facts={"scores": scores})

    assert scored("mAP", outputs, truth, 1) == pytest.approx((1 + 51 / 101) / 2)
    tree["pred_boxes"] *= np.nan
    assert scored("mAP", outputs, truth, 1) == 0


def test_the_intervals_of_means_and_shares_are_the_textbooks():
    x, y = SCORES[:, 0].astype(float), SCORES[:, :2].sum(1).astype(float)
    assert Estimate.of_mean(x).interval() == pytest.approx(stats.ttest_1samp(x, 0).confidence_interval())
    paired = Estimate.of_mean(x).interval_of_difference(Estimate.of_mean(y))
    assert paired == pytest.approx(stats.ttest_rel(x, y).confidence_interval())
    rights = Estimate.of_mean(np.array([1.0] * 9 + [0]))
    assert rights.interval() == pytest.approx(stats.binomtest(9, 10).proportion_ci(method="wilson"))
    low, high = rights.interval_of_difference(rights)
    assert low == -high < -0.1
    assert Estimate.of_mean(np.full(5, 0.3)).interval() is None


def test_the_interval_of_a_ratio_covers_as_often_as_it_says():
    def covers(words):
        errors = RANDOM.binomial(words, RANDOM.beta(2, 8, len(words)))
        low, high = metric_of("wer").estimate(dict(enumerate(zip(errors, words, strict=True)))).interval()
        return low < 0.2 < high

    assert 0.92 < np.mean([covers(RANDOM.integers(5, 30, 100)) for _ in range(400)]) < 0.98


@pytest.fixture(scope="module")
def segmenter():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3, padding=1)
    targets = model(torch.tensor(IMAGES)).detach().numpy() + RANDOM.normal(size=(24, 4, 6, 6)).astype(np.float32)
    return model, hwsim.compile(model, "int8", [IMAGES]), targets


def squared_error(outputs, targets):
    return (outputs - targets).square().mean((1, 2, 3))


def test_a_function_and_a_torchmetrics_metric_give_one_score(segmenter):
    model, sim, targets = segmenter
    data, exact = Dataset.from_arrays(IMAGES, targets), partial(squared_error, targets=torch.tensor(targets))
    own, running = (evaluate(sim, data, model, 5, metric=x) for x in (squared_error, torchmetrics.MeanSquaredError()))
    for found in (own, running):
        assert found.float_model.score == pytest.approx(exact(model(torch.tensor(IMAGES))).mean().item())
        assert found.simulated.score == pytest.approx(exact(sim(torch.tensor(IMAGES))).mean().item())
        assert np.ptp(found.difference[1]) < np.ptp(found.simulated.interval) / 10
    assert running.simulated.interval == pytest.approx(own.simulated.interval, rel=0.03)


def test_a_score_of_unknown_direction_is_neither_ranked_nor_sized_as_if_higher_were_better(segmenter):
    model, sim, targets = segmenter
    data = Dataset.from_arrays(IMAGES, targets)
    result = sweep(
        model, "int8", {"accumulator.bits": [10, 20]}, data, [IMAGES], metric=squared_error, minimize=["macs"]
    )
    assert [point["pareto"] for point in result.points] == [False, True]
    assert "squared_error" in repr(result)
    found = size(sim, data, metric=squared_error)
    assert found.held_out.sized == pytest.approx(found.held_out.baseline, rel=0.01)
    assert 12 < found.layers[0].chosen < 20


def test_masks_without_a_metric_are_not_passed_over_in_silence(segmenter):
    model, sim, targets = segmenter
    with pytest.warns(HwsimWarning, match="labels .* go unused"):
        found = evaluate(sim, Dataset.from_arrays(IMAGES, targets.argmax(1)), model)
    assert found.simulated.score == found.sqnr_db > 30


@pytest.mark.parametrize(
    ("metric", "error", "message"),
    [
        (lambda y, t: 1 / 0, DataError, r"<lambda> failed: .*test_metrics.py, line \d+: ZeroDivisionError"),
        (lambda y, t: y.sum((1, 2, 3)) * math.nan, DataError, "gave NaN"),
        (lambda y, t: y.mean(), DataError, r"a number for each of a batch's 16 samples, but gave the shape \(\)"),
        (lambda y, t: None, DataError, "not NoneType"),
        (torchmetrics.MeanSquaredError(), DataError, "MeanSquaredError failed: .*same shape"),
        (torchmetrics.MeanSquaredError, OperandError, "an instance"),
        ("top1", DataError, r"one class index for each sample, but a sample's label is int64 of shape \(6, 6\)"),
        ("wer", DataError, "needs a text"),
        ("map", DataError, "needs 'boxes'"),
        ("perplexity", OperandError, "causal language model"),
        ("mious", OperandError, "did you mean 'miou'"),
        ("own.py", OperandError, "as in own.py:score"),
    ],
)
def test_a_metric_that_cannot_score_gets_one_line(segmenter, metric, error, message):
    model, sim, targets = segmenter
    with pytest.raises(error, match=message):
        evaluate(sim, Dataset.from_arrays(IMAGES, targets.argmax(1)), model, metric=metric)


def test_the_commands_take_a_function_from_a_file(segmenter, hwsim_cli, tmp_path, monkeypatch):
    _, sim, targets = segmenter
    monkeypatch.chdir(tmp_path)
    sim.save("net.hwsim")
    np.savez("data.npz", x=IMAGES, labels=targets.argmax(1))
    (tmp_path / "own.py").write_text("def hits(y, t):\n    return (y.argmax(1) == t).float().mean((1, 2))\n")
    line = "net.hwsim --data data.npz --metric own.py:hits --json"
    expected = np.mean(sim(torch.tensor(IMAGES)).argmax(1).numpy() == targets.argmax(1))
    assert json.loads(hwsim_cli(f"run {line}").out)["simulated"]["score"] == pytest.approx(expected)
    [point] = json.loads(hwsim_cli(f"sweep {line}").out)["points"]
    assert point["simulated"]["score"] == pytest.approx(expected)
    sized = json.loads(hwsim_cli(f"size {line}").out)
    assert (sized["search"]["baseline"] + sized["held_out"]["baseline"]) / 2 == pytest.approx(expected)


def test_memory_stays_flat_as_the_data_grows(monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1)
    model, image = nn.Conv2d(1, 16, 1), RANDOM.normal(size=(1, 64, 64)).astype(np.float32)

    def peak(count):
        tracemalloc.start()
        size(sim, SampleDataset.of(Lazy(lambda number: image * (number % 7), range(count))), batch_size=2)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    sim = hwsim.compile(model, "int8", [6 * image[None]])
    _, few, many = map(peak, (4, 8, 128))
    assert many - few < 120 * 16 * image.nbytes / 4  # A quarter of the further outputs.
