"""Comparing the captured graph with the model itself.

A capture records one call. It misses state, and the branches that other values or batch sizes would take, and an
importer can misread a quantizer. So both run on other inputs, and a model that they differ on is refused.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError, OperandError, first_line
from hwsim.frontend.imported import IMPLIED
from hwsim.frontend.importers.sources import NoSourceError, Source, TorchSource
from hwsim.frontend.network import Evaluator, Network, evaluate, module_path
from hwsim.frontend.operators import PRODUCTS, QUANTIZERS, RESHAPES, SOFTMAXES, kind, shape_of
from hwsim.graph.batches import checked_inputs, join, split
from hwsim.graph.program import Axis, Program

_PIXEL_RANGE = 255
_LARGE_BATCH = 65
_LARGE_BATCH_VALUES = 1 << 20
"""A large batch is tried only as far as the graph then computes this many values."""
_LIMIT_VALUES = 1 << 28
"""The same for a batch just past a limit that the graph states, where a branch is likely."""
_FOLDED_STEPS = 3
"""Fewer tensors than this in a row may be missing from the graph because they were folded away."""
_STEP_EPSILON = 0.005
_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d
_LEAST_TOLERANCE = 1e-3
_ZERO = 1e-7
_SUM_NOISE = 1e-5
"""A bound on how far float32 sums move with their order, against their root mean square."""
_TIE_WIDTH = 0.03
"""Values within this many steps of a tie can go either way: integer kernels round their biases and multipliers."""
_NOISE_MARGIN = 3


@dataclass
class SourceCheck:
    source: Source
    network: Network
    interface: Program
    example: list[Array]

    def run(self) -> None:
        """Raise a ModelError if the two differ, and a NoSourceError if the source takes none of the inputs."""
        first, expected = self._first_call()
        self._compare(first, expected, f"on a batch of {_size(first)}", first)
        for when, arrays in self._trials(first):
            if (result := self._tried(arrays)) is not None:
                self._compare(arrays, result, when, first, expected)
        state, repeat = self.source.state, partial(self._refuse_state, first, expected)
        if state is not None and state.advance_counters(repeat):
            repeat()

    def _first_call(self) -> tuple[list[Array], list[Any]]:
        """The smallest batch that both take, since every other trial is as large."""
        for size in (1, 2, self._fixed_size()):
            if (result := self._tried(arrays := self._batch(size))) is not None:
                return arrays, result
        try:
            return self.example, self.source(self.example)
        except Exception as error:  # The model is the user's code, which may raise anything.
            raise NoSourceError(f"{self.source.name} fails on the example ({first_line(error)})") from error

    def _tried(self, arrays: list[Array]) -> list[Any] | None:
        """The source's result. None if it or the program refuses the inputs, so that nothing wrong can come back."""
        try:
            checked_inputs(self.interface.inputs, arrays)
            result = self.source(arrays)
        except Exception:
            return None
        return result if self._has_a_row_for_each_sample(result, _size(arrays)) else None

    def _has_a_row_for_each_sample(self, result: list[Any], size: int) -> bool:
        """A model that is written for one batch size may broadcast or reshape another without an error."""
        fixed = self._first_axis
        if not isinstance(fixed, int) or size == fixed:
            return True
        return all(
            axis is None or not isinstance(x, Tensor) or x.numel() * fixed == math.prod(shape_of(node)) * size
            for x, node, axis in zip(result, self.network.outputs, self.interface.output_axes, strict=False)
        )

    @property
    def _first_axis(self) -> int | Axis | None:
        inputs = self.interface.inputs
        return next((x.shape[0] for x in (*(x for x in inputs if x.is_batched), *inputs) if x.shape), None)

    def _fixed_size(self) -> int:
        axis = self._first_axis
        return axis.least if isinstance(axis, Axis) else axis or 1

    def _batch(self, size: int) -> list[Array]:
        """The example's samples, from the last one backwards and repeated as needed."""
        return [
            x[-1 - np.arange(size) % len(x)] if spec.is_batched or spec.shape[:1] == (self._first_axis,) else x
            for spec, x in zip(self.interface.inputs, self.example, strict=True)
        ]

    def _trials(self, first: list[Array]) -> Iterator[tuple[str, list[Array]]]:
        """The inputs to compare on. To be cheap for a large model, one trial changes both values and batch size."""
        pair = self._batch(max(_size(first), 2)) if isinstance(self._first_axis, Axis) else first
        # The source's half-precision steps would overflow or vanish where the graph's float32 does not.
        if not self._epsilon and any(x.dtype.kind == "f" for x in first):
            # Models tell 0..255 from 0..1, and signed inputs from unsigned ones, by looking at them.
            yield "on the example scaled up", _perturbed(first, lambda x: (abs(x) + 1) * _PIXEL_RANGE)
            yield f"on a batch of {_size(pair)}, scaled down", _perturbed(pair, lambda x: -abs(x) / _PIXEL_RANGE)
        elif pair is not first:
            yield f"on a batch of {_size(pair)}", _perturbed(pair)
        if (axis := self._first_axis) is None:
            return
        computed = [x for x in self.network.graph.nodes if x not in self.network.constants]
        values = sum(math.prod(shape_of(x)) for x in computed if isinstance(x.meta.get("val"), Tensor))
        per_sample = max(values // next(shape_of(x)[0] for x in self.network.inputs if shape_of(x)), 1)
        largest = min(_LARGE_BATCH, _LARGE_BATCH_VALUES // per_sample)
        sizes = {min(2, largest), largest}
        limits = (axis.least - 1, axis.least, (axis.most or 0) + 1) if isinstance(axis, Axis) else (2, axis, axis + 1)
        sizes |= {size for size in (*limits, *self.network.odd_lengths) if size * per_sample <= _LIMIT_VALUES}
        for size in sorted(sizes - {0, _size(first)}):
            yield f"on a batch of {size}", _perturbed(self._batch(size))

    @property
    def _epsilon(self) -> float:
        return max(self.network.epsilon, self.source.epsilon)

    def _graph(self, arrays: list[Array], evaluator: Evaluator = evaluate) -> list[Any]:
        """Run the graph on the batches that the program would make of the inputs."""
        counts, batches = zip(*split(self.interface.inputs, arrays, None), strict=True)
        parts = [self.network.run(batch, evaluator=partial(_as_captured, evaluator)) for batch in batches]
        return [
            pieces[0] if axis is None else join([x.numpy() for x in pieces], counts, axis)
            for pieces, axis in zip(zip(*parts, strict=True), self.interface.output_axes, strict=True)
        ]

    def _compare(
        self, arrays: list[Array], result: list[Any], when: str, first: list[Array], expected: list[Any] | None = None
    ) -> None:
        # A graph that fails where the model does not was captured for other sizes.
        with suppress(RuntimeError, IndexError, OperandError):
            if agree(result, lambda evaluator: self._graph(arrays, evaluator), self._graph(arrays), self._epsilon):
                return
        self._refuse_state(first, expected or result)
        raise ModelError(
            f"{self._first_to_differ(arrays)} is not captured right: {when}, the graph differs from "
            f"{self.source.name}; remove any branch on values or on the batch size there, or use other operations"
        )

    def _refuse_state(self, first: list[Array], expected: list[Any]) -> None:
        """The same inputs must give the same result as before."""
        again = self._tried(first)
        if again is None or (len(again) == len(expected) and all(map(is_close, expected, again))):
            return
        changed = self.source.state.changed() if self.source.state is not None else []
        path = changed[0][0] if changed else ""
        names = ", ".join(name for owner, name in changed if owner == path)
        cause = f"changes its attribute {names} as it runs" if changed else "keeps state or draws random numbers"
        raise ModelError(
            f"{_named(path)} {cause}, so a later call gives another result; "
            "a program keeps no state, so pass the state in and out"
        )

    def _first_to_differ(self, arrays: list[Array]) -> str:
        """The module that makes the first of the source's tensors which the graph does not compute."""
        held: dict[torch.Size, list[Tensor]] = {}
        steps: list[tuple[str, bool]] = []
        modules = (module_path(node).split(".") for node in self.network.graph.nodes)
        paths = {".".join(parts[:n]) for parts in modules for n in range(len(parts) + 1)}

        def keep(_: Node | None, x: Any) -> None:
            if isinstance(x, Tensor) and x.ndim:
                held.setdefault(x.shape[1:], []).append(x)

        def look_up(path: str, x: Tensor) -> None:
            if path in paths and x.is_floating_point() and x.ndim:
                # The program may have filled the batch up, or cut it.
                pairs = ((x[: len(y)], y[: len(x)]) for y in held.get(x.shape[1:], ()))
                steps.append((path, any(is_close(*pair, _STEP_EPSILON) for pair in pairs)))

        with suppress(Exception):  # The refusal stands without a name.
            for constant in self.network.constants.values():
                keep(None, constant)
            self.network.run(next(split(self.interface.inputs, arrays, None))[1], keep)
            self.source.watched(arrays, look_up)
        missing = (i for i in range(len(steps)) if not any(is_found for _, is_found in steps[i : i + _FOLDED_STEPS]))
        path = next((steps[i][0] for i in missing), "")
        # A factor or an offset after a layer is folded into it, so its caller is to blame.
        is_stock_layer = isinstance(self.source, TorchSource) and type(self.source.model.get_submodule(path)) in _LAYERS
        return _named(path.rpartition(".")[0] if is_stock_layer else path)


def _as_captured(evaluator: Evaluator, node: Node, values: Mapping[Node, Any]) -> Any:
    return values[node.all_input_nodes[0]] if node.meta.get(IMPLIED) else evaluator(node, values)


def _size(arrays: Sequence[Array]) -> int:
    return next((len(x) for x in arrays if x.ndim), 1)


def _named(path: str) -> str:
    return f"the module {path}" if path else "the model"


def _perturbed(arrays: Sequence[Array], change: Callable[[Array], Array] = np.asarray) -> list[Array]:
    """Floats get noise too, since an example may be all zeros. Token ids and masks of integers stay valid."""
    random = np.random.default_rng(0)

    def changed(x: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray(change(x + random.random(x.shape, np.float32) / 4), x.dtype)

    return [changed(x) if x.dtype.kind == "f" else x for x in arrays]


def agree(
    expected: Sequence[Any], run: Callable[[Evaluator], Sequence[Any]], found: Sequence[Any], epsilon: float = 0.0
) -> bool:
    """Whether `found`, which is `run(evaluate)`, is `expected` but for rounding. `epsilon` is the coarsest float's.

    One flipped tie can grow into a large difference. So where results differ, the network runs twice more with small
    errors of opposite signs, which flip every such tie once, and that shows how far rounding can move each result.
    """
    if len(expected) != len(found):
        return False
    excess = [_excess(x, y, epsilon) for x, y in zip(expected, found, strict=True)]
    if max(excess, default=0) <= 0:
        return True
    try:
        shaken = [run(partial(_shaken, sign, max(epsilon, _SUM_NOISE))) for sign in (1, -1)]
    except (RuntimeError, IndexError):
        return False
    for over, y, *others in zip(excess, found, *shaken, strict=True):
        if over > 0 and not over <= _NOISE_MARGIN * max(_distance(y, other) for other in others) < torch.inf:
            return False
    return True


def is_close(expected: Any, found: Any, epsilon: float = 0.0) -> bool:
    return _excess(expected, found, epsilon) <= 0


def _numbers(x: Any) -> Tensor:
    """x as float64 without axes of length 1, since a final squeeze() drops the axis of a batch of one."""
    return torch.as_tensor(x).detach().double().squeeze()


def _distance(expected: Any, found: Any) -> float:
    """The L2 distance, without NaNs and expected infinities: a perturbed input may lie outside the model's domain."""
    x, y = _numbers(expected), _numbers(found)
    return float((x - y)[x.isfinite() & ~y.isnan()].norm()) if x.shape == y.shape else torch.inf


def _excess(expected: Any, found: Any, epsilon: float) -> float:
    """How far the two lie apart, beyond what is always tolerated."""
    if expected is None or isinstance(expected, str) or found is None:
        return 0 if type(expected) is type(found) else torch.inf
    x = _numbers(expected)
    tolerance = max(_LEAST_TOLERANCE, 4 * epsilon) * float(x[x.isfinite()].norm()) + _ZERO * x.numel() ** 0.5
    return _distance(x, found) - float(tolerance)


def _tie_width(node: Node) -> float:
    """The runtimes' integer softmax is only right to a whole step."""
    while kind(node) in RESHAPES and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return 1.0 if kind(node) in SOFTMAXES else _TIE_WIDTH


def _shaken(sign: int, noise: float, node: Node, values: Mapping[Node, Any]) -> Any:
    """Evaluate a node with an error in each sum of products, and in each quantizer's input."""

    def moved(x: Tensor, amount: Any) -> Tensor:
        signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8) * 2 - 1
        return x + signs * (sign * float(amount)) if x.is_floating_point() else x

    if kind(node) in QUANTIZERS:
        x, scale = node.all_input_nodes[0], node.args[1]
        step: Any = values[scale] if isinstance(scale, Node) else scale
        return evaluate(node, {**values, x: moved(values[x], _tie_width(x) * float(step))})
    result = evaluate(node, values)
    return moved(result, noise * result.float().square().nanmean().sqrt()) if kind(node) in PRODUCTS else result
