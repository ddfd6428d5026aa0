"""Metrics by name, a user's own function, or a torchmetrics Metric."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, OperandError, ignoring_warnings, printable, suggest
from hwsim.frontend.calls import to_torch
from hwsim.graph.program import leaves, map_leaves
from hwsim.models import fidelity, measures
from hwsim.models.intervals import FOLDS, Estimate, Interval, folds_of
from hwsim.models.measures import Summary, of_sums
from hwsim.models.outputs import Outputs, as_arrays
from hwsim.usercode import function_in, import_file, running

Better = Literal["higher", "lower"] | None
OWN = "score"
"""The name of a user's own metric in documents, where the function's name might be that of another figure."""
_ANY = (-math.inf, math.inf)


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    rows: Callable[[Outputs, Any], Iterable[Any]] | None
    """What each sample of a batch adds, given its target. None for the powers that `Fidelity` measures."""
    summary: Summary | None = None
    """None if the score is the mean of the rows."""
    stand_ins: Callable[[Outputs], Iterable[Any]] | None = None
    """Targets from a reference's outputs, for data without labels."""
    takes_labels: bool = True
    style: str = ".2%"
    better: Better = "higher"
    """None if that is not known. Then the better score is the one nearer to the reference's."""
    undefined: str = ""
    """Why the score can fail to exist."""
    bounds: Interval = (0, 1)

    @property
    def is_share(self) -> bool:
        return self.style.endswith("%")

    @property
    def counts_samples(self) -> bool:
        """Whether each sample's class is either right or wrong."""
        return self.name.startswith(("top", "agreement"))

    def shown(self, score: float | None, sign: str = "") -> str:
        return "-" if score is None else format(score, sign + self.style)

    def shown_interval(self, interval: Interval | None, sign: str = "") -> str:
        return "-" if interval is None else " to ".join(self.shown(end, sign) for end in interval)

    def sheet(self) -> "Sheet":
        return Sheet(self)

    def estimate(self, rows: Mapping[int, Any]) -> Estimate:
        """The score of rows by sample number, whatever order they came in."""
        ordered = [rows[number] for number in sorted(rows)]
        if self.summary is None:
            return Estimate.of_mean(np.array(ordered, np.float64))
        return Estimate.of_folds(sorted(rows), self.summary(ordered))


class Sheet:
    """One model's marks under a metric, as its batches come in."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.rows = metric, dict[int, Any]()

    def add(self, numbers: Sequence[int], outputs: Outputs, targets: Any) -> None:
        assert self.metric.rows is not None
        self.rows.update(zip(numbers, self.metric.rows(outputs, targets), strict=True))

    def estimate(self) -> Estimate:
        return self.metric.estimate(self.rows)


def _by_position(name: str, title: str, score: Callable[[Array], float]) -> Metric:
    why = "every position's label is negative, and so ignored"
    return Metric(name, title, measures.confusions, of_sums(score), measures.own_maps, undefined=why)


_NO_SIGNAL, _NO_VARIATION = "the outputs are all zero", "the outputs do not vary from sample to sample"
_NO_BOXES = f"the images have no boxes (without annotations, those detected with a score from {measures.CONFIDENT})"
_ALL = (
    Metric("top1", "top-1", measures.is_right),
    Metric("agreement", "agreement", measures.agrees, None, measures.own_classes, takes_labels=False),
    Metric("sqnr_db", "SQNR dB", None, of_sums(fidelity.sqnr_db), None, False, ".1f", "higher", _NO_SIGNAL, _ANY),
    Metric("r2", "R²", None, of_sums(fidelity.r2), takes_labels=False, undefined=_NO_VARIATION),
    Metric("cosine", "cosine", measures.cosines, None, measures.own_embeddings, takes_labels=False, bounds=(-1, 1)),
    Metric("auc", "AUC", measures.ranked, measures.auc, undefined="all samples have the same label"),
    _by_position("accuracy", "accuracy", measures.accuracy),
    _by_position("miou", "mean IoU", measures.mean_iou),
    _by_position("f1", "mean F1", measures.mean_f1),
    Metric("map", "mAP", measures.boxes_beside, measures.mean_ap, measures.own_boxes, undefined=_NO_BOXES),
    Metric(
        "wer",
        "word error rate",
        measures.word_errors,
        of_sums(measures.ratio),
        measures.own_texts,
        better="lower",
        undefined="the transcripts have no words",
        bounds=(0, math.inf),
    ),
    Metric("rouge", "ROUGE-L", measures.rouge, None, measures.own_texts),
    Metric("bleu", "BLEU", measures.ngrams, of_sums(measures.bleu), measures.own_texts),
    Metric(
        "perplexity",
        "perplexity",
        measures.surprises,
        of_sums(measures.perplexity),
        style=",.3f",
        better="lower",
        bounds=(1, math.inf),
    ),
)
METRICS = {metric.name: metric for metric in _ALL}
_SPELLINGS = {"sqnr": "sqnr_db", "sqnrdb": "sqnr_db", "meaniou": "miou", "rougel": "rouge", "auroc": "auc"}


def builtin(name: str) -> Metric | None:
    if name not in METRICS and (top := re.fullmatch(r"top([1-9][0-9]{0,5})", name)):
        return Metric(name, f"top-{top[1]}", partial(measures.is_in_top, int(top[1])))
    return METRICS.get(name)


def metric_of(given: Any) -> Metric:
    """A name, FILE.py:FUNCTION, a function of a batch's outputs and targets, or a torchmetrics Metric."""
    if isinstance(given, Metric):
        return given
    if isinstance(given, str) and ".py" in given:
        file, _, name = given.rpartition(":")
        if not file.endswith(".py") or not name:
            raise OperandError(f"name the metric's function too, as in {given.removesuffix(':')}:score")
        path = Path(file).expanduser()
        return metric_of(function_in(import_file(path, OperandError), path, name, OperandError))
    if isinstance(given, str):
        name = re.sub(r"[-_ ]", "", given.lower())
        if (metric := builtin(_SPELLINGS.get(name, name))) is None:
            known = ["top5", *(x.removesuffix("_db") for x in METRICS), "FILE.py:FUNCTION"]
            raise OperandError(f"unknown metric '{given}'; {suggest(name, known)}")
        return metric
    if isinstance(given, type) or not callable(given):
        raise OperandError(f"a metric is a name, a function or an instance of a torchmetrics Metric, not {given!r}")
    title = printable(getattr(given, "__name__", type(given).__name__))
    is_higher = getattr(given, "higher_is_better", None)
    better: Better = None if is_higher is None else "higher" if is_higher else "lower"
    kind = _Running if hasattr(given, "update") and hasattr(given, "compute") else Metric
    return kind(OWN, title, _UserCode(given, title), stand_ins=_own_values, style=".4g", better=better, bounds=_ANY)


def documented(document: Mapping[str, Any], name: str) -> Metric:
    """Enough of a document's metric to show its scores and to rank them."""
    return builtin(name) or Metric(
        name, document.get("metric_title", name), None, style=".4g", better=document.get("better")
    )


def about(metric: Metric) -> dict[str, Any]:
    """The keys that name a metric in a document."""
    return {"metric": metric.name, "metric_title": metric.title, "better": metric.better}


def loss_of(metric: Metric, score: float, reference: float | None) -> float:
    """How much worse a score is than the reference's. Without one, it only ranks scores."""
    if metric.better is None:
        return math.nan if reference is None else abs(score - reference)
    return (score - (reference or 0)) * (1 if metric.better == "lower" else -1)


def _own_values(outputs: Outputs) -> Iterable[Any]:
    return outputs.logits if outputs.texts is None else outputs.texts


def _as_tensors(tree: Any) -> Any:
    def tensor(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        # torch can do little with unsigned types wider than a byte.
        is_wide_unsigned = x.dtype.kind == "u" and x.itemsize > 1
        return x.tolist() if x.dtype.kind in "SUO" else to_torch(x.astype(np.int64) if is_wide_unsigned else x)

    return map_leaves(tensor, tree)


@dataclass(frozen=True)
class _UserCode:
    function: Any
    title: str

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with running(Path(self.title), DataError, ""):
                return as_arrays(function(*arguments))
        except DataError as error:
            raise DataError(f"the metric {self.title} failed: {error}") from error

    @staticmethod
    def arguments(outputs: Outputs, targets: Any) -> Any:
        """A model with one output gives that tensor, even if it wraps it, and one that writes gives its texts."""
        tree = outputs.tree if len(leaves(outputs.tree)) > 1 else leaves(outputs.tree)[0]
        return _as_tensors((tree if outputs.texts is None else list(outputs.texts), targets))

    def numbers(self, returned: Any, count: int, wanted: str) -> Array:
        try:
            scores = np.array(returned if returned is not None else "none", np.float64)
        except (TypeError, ValueError):
            raise DataError(f"the metric {self.title} must return {wanted}, not {type(returned).__name__}") from None
        if scores.size != count or (count > 1 and len(scores) != count):
            raise DataError(f"the metric {self.title} must return {wanted}, but gave the shape {scores.shape}")
        return scores.ravel()

    def __call__(self, outputs: Outputs, targets: Any) -> Array:
        returned = self.call(self.function, *self.arguments(outputs, targets))
        scores = self.numbers(returned, outputs.count, f"a number for each of a batch's {outputs.count} samples")
        if not np.isfinite(scores).all():
            raise DataError(
                f"the metric {self.title} gave {'NaN' if np.isnan(scores).any() else 'infinity'} as a score"
            )
        return scores


class _Running(Metric):
    """A torchmetrics Metric, which keeps its own state."""

    def sheet(self) -> Sheet:
        return _Copies(self)


class _Copies(Sheet):
    """One copy of the metric sees every sample, and each other one all but a fold."""

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        assert isinstance(metric.rows, _UserCode)
        self._code, self._folds = metric.rows, set[int]()
        self._copies = [self._code.function.clone() for _ in range(FOLDS + 1)]
        for copy in self._copies:
            copy.reset()

    def add(self, numbers: Sequence[int], outputs: Outputs, targets: Any) -> None:
        arguments, folds = self._code.arguments(outputs, targets), folds_of(numbers)
        self._folds.update(folds.tolist())
        for fold, copy in enumerate(self._copies, -1):
            if kept := np.flatnonzero(folds != fold).tolist():
                self._code.call(copy.update, *(_some(x, kept) for x in arguments))

    def estimate(self) -> Estimate:
        def computed(fold: int) -> float:
            with ignoring_warnings(UserWarning):  # A fold may lack a class.
                return float(self._code.numbers(self._code.call(self._copies[fold + 1].compute), 1, "one number")[0])

        if not math.isfinite(value := computed(-1)):
            raise DataError(f"the metric {self.metric.title} gave {'NaN' if math.isnan(value) else 'infinity'}")
        return Estimate(value, np.array([computed(fold) for fold in sorted(self._folds) if len(self._folds) > 1]))


def _some(batch: Any, kept: list[int]) -> Any:
    return [batch[i] for i in kept] if isinstance(batch, list) else map_leaves(lambda x: x[kept], batch)
