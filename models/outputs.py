"""What a model returns, as arrays that can be scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError
from hwsim.frontend.calls import is_tensor
from hwsim.graph.program import Place, Program, Ref, leaves, map_leaves, refs


@dataclass(frozen=True, eq=False)
class Outputs:
    """What a model gave for one batch."""

    count: int
    tree: Any
    """Arrays, in the dicts and tuples that the model returned. For a model that generates, its tokens."""
    compared: Sequence[Array]
    """The tensors whose SQNR is measured, with a row for each sample."""
    threshold: float = 0.0
    """A lone output above this means class 1."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What the program knows of its task."""
    texts: Sequence[str] | None = None
    embeddings: Array | None = None

    @classmethod
    def of(cls, returned: Any, count: int, threshold: float = 0.0) -> "Outputs":
        tree = as_arrays(returned)
        floats = [x for x in leaves(tree) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
        return cls(count, tree, [_by_sample(x, count) for x in floats or [logits_of(tree)]], threshold)

    @property
    def logits(self) -> Array:
        return logits_of(self.tree)

    @property
    def scores(self) -> Array | None:
        """A row of class scores for each sample, or None if the logits are something else."""
        logits, count = self.logits, self.count
        is_row = logits.ndim > 1 and len(logits) == count and logits.size == count * max(logits.shape[1:])
        return logits.reshape(count, -1) if is_row or logits.size == count else None

    def classes(self, labels: Array | None = None) -> Array | None:
        """Each sample's class, or −1 if it has a NaN. The model must be able to give any `labels`."""
        if (scores := self.scores) is None:
            if labels is not None:
                raise DataError(
                    f"the data has a class for each sample, but the model's output of shape {self.logits.shape} "
                    "is not class scores; choose another --metric"
                )
            return None
        return chosen_classes(scores, self.threshold, labels)


def chosen_classes(scores: Array, threshold: float, labels: Array | None = None) -> Array:
    """The class of each row of scores, which run along the last axis, or −1 if it has a NaN."""
    is_lone = scores.shape[-1] == 1
    if labels is not None and labels.max(initial=0) >= max(scores.shape[-1], 2):
        has = "one output, for the classes 0 and 1" if is_lone else f"only {scores.shape[-1]} classes"
        raise DataError(f"the data has the label {labels.max()}, but the model has {has}")
    return np.where(np.isnan(scores).any(axis=-1), -1, scores[..., 0] > threshold if is_lone else scores.argmax(-1))


def as_arrays(returned: Any) -> Any:
    """Tensors become arrays, floats float32, and a model's own classes plain dicts and tuples."""
    if isinstance(returned, Mapping):
        return {key: as_arrays(x) for key, x in returned.items() if x is not None}
    if is_dataclass(returned):
        return as_arrays({x.name: getattr(returned, x.name) for x in fields(returned)})
    if hasattr(returned, "_asdict"):
        return as_arrays(returned._asdict())
    if isinstance(returned, list | tuple):
        return tuple(map(as_arrays, returned))
    if not is_tensor(returned):
        return returned
    if not isinstance(returned, np.ndarray):
        plain = (returned.dequantize() if returned.is_quantized else returned).detach().cpu()
        returned = (plain.float() if plain.is_floating_point() else plain).numpy()
    return returned.astype(np.float32, copy=False) if returned.dtype.kind == "f" else returned


def _logits_in(tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """The output called `logits`, or else the first."""
    while not is_leaf(tree):
        if isinstance(tree, Mapping) and tree:
            tree = tree.get("logits", next(iter(tree.values())))
        elif isinstance(tree, list | tuple) and tree:
            tree = tree[0]
        else:
            raise ModelError(f"the model returns {type(tree).__name__}, with no tensor of logits in it")
    return tree


def logits_of(returned: Any) -> Array:
    return np.asarray(_logits_in(as_arrays(returned), is_tensor), np.float32)


def _by_sample(x: Array, count: int) -> Array:
    """A tensor with no axis for the samples belongs to each of them."""
    if count in x.shape:
        return np.moveaxis(x, x.shape.index(count), 0).reshape(count, -1)
    return np.broadcast_to(x.ravel(), (count, x.size))


def joined(parts: Sequence[tuple[int, int, Any]]) -> Any:
    """One tree from those of several batches. Each comes after its size, and how many of its samples count."""

    def join(*arrays: Any) -> Any:
        if not isinstance(arrays[0], np.ndarray):
            return arrays[0]
        size = parts[0][0]
        if size not in arrays[0].shape:  # A model that ends in squeeze() drops the axis of a batch of one.
            return np.stack(arrays) if size == 1 else arrays[0]
        axis = arrays[0].shape.index(size)
        return np.concatenate([x.take(range(n), axis) for x, (_, n, _) in zip(arrays, parts, strict=True)], axis)

    if len(parts) == 1 and parts[0][0] == parts[0][1] > 1:
        return parts[0][2]
    columns = map(join, *(leaves(tree) for *_, tree in parts))
    return map_leaves(lambda _: next(columns), parts[0][2])


def threshold_of(program: Program) -> float:
    """A lone output above this means class 1. It is 0 for a logit, and 0.5 where the model ends in a sigmoid."""
    value = program.outputs[_logits_in(program.structure, lambda x: isinstance(x, int))]
    while isinstance(value, Ref) and value.index >= len(program.inputs):
        node = program.nodes[value.index - len(program.inputs)]
        if node.place not in (Place.LAYOUT, Place.CONVERSION):
            return 0.5 if node.label == "sigmoid" else 0.0
        value = next(refs(node.args), None)
    return 0.0
