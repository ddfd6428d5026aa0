"""What each sample adds to the usual scores, and how those add up. The field's own libraries do the scoring."""

import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError, needing_extra
from hwsim.models.outputs import Outputs, chosen_classes

Summary = Callable[[Sequence[Any]], Callable[[Array], float]]
"""Takes every sample's row, and gives the score of the samples that a mask keeps."""

CONFIDENT = 0.5
"""A reference's detections from this score up stand in for annotations."""
_MOST_DETECTIONS = 100
# Logarithms are taken in float64, of so many positions at once.
_POSITIONS = 32


def _library(name: str) -> Any:
    with needing_extra("metrics", "this metric"):
        return import_module(name)


def of_sums(score: Callable[[Array], float]) -> Summary:
    """The summary of a score that depends only on the sum of the rows."""

    def summary(rows: Sequence[Array]) -> Callable[[Array], float]:
        table = np.array(rows, np.float64)
        return lambda kept: float(score(table[kept].sum(axis=0)))

    return summary


def _described(targets: Any) -> str:
    first = targets[0]
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind not in "SU":
        return f"{first.dtype} of shape {first.shape}" if first.ndim else f"a number, such as {first:g}"
    return "a text" if isinstance(first, str) else f"a {type(first).__name__}"


def _wrong_targets(targets: Any, wanted: str, hint: str = "") -> DataError:
    return DataError(f"the metric needs {wanted} for each sample, but a sample's label is {_described(targets)}{hint}")


def _are_whole(x: Any) -> bool:
    is_numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf"
    return is_numeric and bool(np.isfinite(x).all() and (x == np.floor(x, dtype=np.float64)).all())


def are_classes(targets: Any) -> bool:
    return _are_whole(targets) and targets.size == len(targets)


def _class_labels(outputs: Outputs, targets: Any) -> tuple[Array, Array]:
    """The labels, and the classes that the model chose."""
    if not are_classes(targets):
        is_one_hot = _are_whole(targets) and targets.ndim == 2
        raise _wrong_targets(targets, "one class index", "; for one-hot labels, save y.argmax(1)" * is_one_hot)
    labels = targets.astype(np.int64).ravel()
    if labels.min() < 0:
        raise DataError(f"the class index {labels.min()} is negative")
    chosen = outputs.classes(labels)
    assert chosen is not None
    return labels, chosen


def is_right(outputs: Outputs, targets: Any) -> Array:
    labels, chosen = _class_labels(outputs, targets)
    return np.asarray(chosen == labels)


def own_classes(outputs: Outputs) -> Array:
    if (chosen := outputs.classes()) is None:
        raise ModelError(f"the model's output of shape {outputs.logits.shape} has no classes; choose another --metric")
    return chosen


def agrees(outputs: Outputs, classes: Array) -> Array:
    return np.asarray((own_classes(outputs) == classes) & (classes >= 0))


def is_in_top(k: int, outputs: Outputs, targets: Any) -> list[float]:
    (labels, chosen), scores = _class_labels(outputs, targets), outputs.logits.reshape(outputs.count, -1)
    if k >= (classes := scores.shape[1]):
        raise DataError(f"top-{k} needs more than {k} classes, and the model has {max(classes, 2)}")
    score = _library("sklearn.metrics").top_k_accuracy_score
    # The library gives a tie to the later class, and top-1 to the earlier.
    rows = zip(classes - 1 - labels, np.nan_to_num(scores[:, ::-1]), chosen >= 0, strict=True)
    return [is_number and score([label], [row], k=k, labels=range(classes)) for label, row, is_number in rows]


def ranked(outputs: Outputs, targets: Any) -> Array:
    """For each sample and class, its score and whether it has that class."""
    if (scores := outputs.scores) is not None and scores.shape[1] > 1 and are_classes(targets):
        labels = _class_labels(outputs, targets)[0]
        scores, truth = softmax(scores.astype(np.float64), axis=1), labels[:, None] == np.arange(scores.shape[1])
    else:
        scores = outputs.logits.reshape(outputs.count, -1)
        if not _are_whole(targets) or targets.size != scores.size or not np.isin(targets, (0, 1)).all():
            raise _wrong_targets(targets, f"a class index, or a 0 or 1 for each of the {scores.shape[1]} outputs,")
        truth = targets.reshape(scores.shape)
    return np.stack([np.nan_to_num(scores), truth], axis=1)


def auc(rows: Sequence[Array]) -> Callable[[Array], float]:
    """The mean over the classes that some samples have and others do not, each against the rest."""
    table, area = np.array(rows), _library("sklearn.metrics").roc_auc_score

    def score(kept: Array) -> float:
        scores, truth = table[kept].transpose(1, 2, 0)
        areas = [area(y, x) for x, y in zip(scores, truth, strict=True) if np.ptp(y)]
        return float(np.mean(areas)) if areas else math.nan

    return score


def _position_scores(outputs: Outputs, sample: int, shape: tuple[int, ...] | None) -> Array | None:
    """A sample's scores with the classes last, for positions of this shape. None if they do not fit it."""
    if (rows := outputs.scores) is not None and shape in (None, (), (1,)):
        return np.asarray(rows[sample]).reshape(*(shape or ()), -1)
    logits, kind = outputs.logits[sample], outputs.facts.get("kind")
    if kind == "segmentation" and shape is not None and len(shape) == 2 and logits.shape[1:] != shape:
        import torch

        resized = torch.nn.functional.interpolate(torch.tensor(logits[None]), shape, mode="bilinear")
        logits = resized[0].numpy()
    # Sequences have their classes last and images first, unless only the other way fits.
    first, last = np.moveaxis(logits, 0, -1), logits
    layouts = [last, first, logits[..., None]] if logits.ndim < 3 else [first, last, logits[..., None]]
    return next((x for x in layouts if shape in (None, x.shape[:-1], (1, *x.shape[:-1]))), None)


def own_maps(outputs: Outputs) -> list[Array]:
    each = (_position_scores(outputs, sample, None) for sample in range(outputs.count))
    return [chosen_classes(scores, outputs.threshold) for scores in each if scores is not None]


def confusions(outputs: Outputs, targets: Any) -> Iterator[Array]:
    """For each class: the positions rightly given to it, all that were given to it, and all that have it."""
    matrices = _library("sklearn.metrics").multilabel_confusion_matrix
    for sample, target in enumerate(targets):
        if not _are_whole(target) or (scores := _position_scores(outputs, sample, target.shape)) is None:
            raise _wrong_targets(
                [target], f"a class at each position of its output of shape {outputs.logits.shape[1:]}"
            )
        truth, classes = target.astype(np.int64).ravel(), max(scores.shape[-1], 2)
        chosen, counts = chosen_classes(scores, outputs.threshold, truth).ravel(), truth >= 0
        if not counts.any():
            yield np.zeros((3, classes))
            continue
        found = matrices(truth[counts], chosen[counts], labels=range(classes))
        yield np.array([found[:, 1, 1], found[:, :, 1].sum(axis=1), found[:, 1].sum(axis=1)])


def _mean_ratio(parts: Array, wholes: Array) -> float:
    return float(np.mean(parts[wholes > 0] / wholes[wholes > 0])) if wholes.any() else math.nan


def accuracy(sums: Array) -> float:
    return _mean_ratio(sums[0].sum(keepdims=True), sums[2].sum(keepdims=True))


def mean_iou(sums: Array) -> float:
    return _mean_ratio(sums[0], sums[1] + sums[2] - sums[0])


def mean_f1(sums: Array) -> float:
    return _mean_ratio(2 * sums[0], sums[1] + sums[2])


def detections(outputs: Outputs) -> list[dict[str, Array]]:
    """Each image's best boxes, as corners, with their classes and scores."""
    tree = outputs.tree
    if "scores" in outputs.facts and isinstance(tree, Mapping) and "pred_boxes" in tree:
        centres, sizes = np.split(tree["pred_boxes"], 2, axis=-1)
        corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)
    else:
        raise ModelError("mAP needs a transformers detector; score another model by --metric FILE.py:FUNCTION")
    found = []
    for logits, boxes in zip(outputs.logits.astype(np.float64), corners, strict=True):
        if outputs.facts["scores"] == "softmax":
            shares = softmax(logits, axis=-1)[:, :-1]
            shares = np.where(np.arange(shares.shape[1]) == shares.argmax(axis=1)[:, None], shares, 0)
        else:
            shares = expit(logits)
        shares = np.where(np.isfinite(boxes).all(axis=1, keepdims=True), np.nan_to_num(shares), 0)
        best = np.argsort(-shares, axis=None, kind="stable")[: min(_MOST_DETECTIONS, np.count_nonzero(shares))]
        queries, labels = np.unravel_index(best, shares.shape)
        found.append({"boxes": boxes[queries], "labels": labels, "scores": shares[queries, labels]})
    return found


def own_boxes(outputs: Outputs) -> list[dict[str, Array]]:
    return [{key: x[found["scores"] >= CONFIDENT] for key, x in found.items()} for found in detections(outputs)]


def boxes_beside(outputs: Outputs, targets: Any) -> list[tuple[Any, Any]]:
    if not all(isinstance(x, Mapping) and {"boxes", "labels"} <= x.keys() for x in targets):
        raise _wrong_targets(targets, "'boxes' with their 'labels'")
    return list(zip(targets, detections(outputs), strict=True))


def mean_ap(rows: Sequence[tuple[Any, Any]]) -> Callable[[Array], float]:
    """COCO's average precision, over overlaps from 0.5 to 0.95."""
    with redirect_stdout(io.StringIO()):
        judge = _library("pycocotools.cocoeval").COCOeval(*map(_as_coco, zip(*rows, strict=True)), "bbox")
        judge.params.areaRng, judge.params.maxDets = [[-math.inf, math.inf]], [_MOST_DETECTIONS]
        judge.evaluate()
    matches = judge.evalImgs

    def score(kept: Array) -> float:
        judge.evalImgs = [match if match and kept[match["image_id"]] else None for match in matches]
        with redirect_stdout(io.StringIO()):
            judge.accumulate()
        precisions = judge.eval["precision"]
        return float(precisions[precisions >= 0].mean()) if (precisions >= 0).any() else math.nan

    return score


def _as_coco(images: Sequence[Mapping[str, Array]]) -> Any:
    marks: list[dict[str, Any]] = []
    for image, found in enumerate(images):
        for number, (left, top, right, bottom) in enumerate(np.reshape(found["boxes"], (-1, 4)).tolist()):
            place = {"bbox": [left, top, right - left, bottom - top], "area": (right - left) * (bottom - top)}
            known = {"score": "scores", "iscrowd": "iscrowd", "category_id": "labels"}
            mark = {key: np.asarray(found[name][number]).item() for key, name in known.items() if name in found}
            marks.append({"id": len(marks) + 1, "image_id": image, "iscrowd": 0} | place | mark)
    coco, classes = _library("pycocotools.coco").COCO(), {mark["category_id"] for mark in marks}
    coco.dataset = {"images": [{"id": x} for x in range(len(images))], "categories": [{"id": x} for x in classes]}
    coco.dataset["annotations"] = marks
    coco.createIndex()
    return coco


def own_texts(outputs: Outputs) -> Sequence[str]:
    if outputs.texts is None:
        raise ModelError("the metric compares texts, and the model writes none; choose another --metric")
    return outputs.texts


def _texts_beside(outputs: Outputs, targets: Any) -> Iterator[tuple[str, str]]:
    if not all(isinstance(target, str) for target in targets):
        raise _wrong_targets(targets, "a text")
    return zip(map(str, targets), own_texts(outputs), strict=True)


def word_errors(outputs: Outputs, targets: Any) -> Iterator[tuple[int, int]]:
    """The edits and the words of each transcript, without case and punctuation."""
    jiwer = _library("jiwer")
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.SubstituteRegexes({r"[-–—\s]": " "}), jiwer.RemovePunctuation()])
    for truth, found in _texts_beside(outputs, targets):
        words = jiwer.process_words(plain(truth), plain(found))
        yield (
            words.substitutions + words.deletions + words.insertions,
            words.hits + words.substitutions + words.deletions,
        )


def ratio(sums: Array) -> float:
    return _mean_ratio(sums[:1], sums[1:])


def rouge(outputs: Outputs, targets: Any) -> list[float]:
    # The library's own words are only those in ASCII, which would give 0 to most languages.
    words = SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))
    scorer = _library("rouge_score.rouge_scorer").RougeScorer(["rougeL"], tokenizer=words)
    return [float(x == y or scorer.score(x, y)["rougeL"].fmeasure) for x, y in _texts_beside(outputs, targets)]


def ngrams(outputs: Outputs, targets: Any) -> list[list[int]]:
    scorer = _library("sacrebleu").BLEU(effective_order=True)
    each = (scorer.sentence_score(found, [truth]) for truth, found in _texts_beside(outputs, targets))
    return [[*x.counts, *x.totals, x.sys_len, x.ref_len] for x in each]


def bleu(sums: Array) -> float:
    *counts, found, wanted = map(int, sums)
    percent = _library("sacrebleu").BLEU.compute_bleu(counts[:4], counts[4:], found, wanted, "exp").score
    return min(float(percent) / 100, 1)


def own_embeddings(outputs: Outputs) -> Array:
    given = outputs.logits if outputs.embeddings is None else outputs.embeddings
    return given.reshape(outputs.count, -1).astype(np.float64)


def cosines(outputs: Outputs, expected: Array) -> Array:
    with np.errstate(all="ignore"):
        found = own_embeddings(outputs)
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
        return np.asarray(np.nan_to_num((found * expected).sum(axis=1) / lengths, nan=0, posinf=0, neginf=0))


def log_probabilities(logits: Array) -> Iterator[Array]:
    """Yield the log-probabilities of a few positions at a time."""
    for first in range(0, len(logits), _POSITIONS):
        with np.errstate(invalid="ignore"):
            part = np.array(logits[first : first + _POSITIONS], np.float64)
            part -= part.max(axis=1, keepdims=True)
            part -= np.log(np.exp(part).sum(axis=1, keepdims=True))
        yield part


def log_likelihood(logits: Any, targets: Any) -> float:
    wanted = np.split(np.asarray(targets), range(_POSITIONS, len(targets), _POSITIONS))
    pairs = zip(log_probabilities(np.asarray(logits)), wanted, strict=False)
    return sum(float(logs[np.arange(len(ids)), ids].sum()) for logs, ids in pairs)


def surprises(outputs: Outputs, ids: Array) -> list[tuple[float, int]]:
    """Each window's loss in nats, and the number of tokens that it predicts."""
    return [(-log_likelihood(x[:-1], row[1:]), len(row) - 1) for x, row in zip(outputs.logits, ids, strict=True)]


def perplexity(sums: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(sums[0] / sums[1]))


def divergence(exact: Array, found: Array) -> float:
    """KL(exact ‖ found), summed over positions."""
    with np.errstate(invalid="ignore"):
        pairs = zip(log_probabilities(exact), log_probabilities(found), strict=True)
        return sum(float(np.sum(np.exp(p) * (p - q), where=p > -math.inf)) for p, q in pairs)
