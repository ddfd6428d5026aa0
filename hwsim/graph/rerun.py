"""One sample's run, kept whole, so that a change to one value costs only the work that it reaches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths import datapath_of
from hwsim.formats import QTensor
from hwsim.graph.executor import Event, Executor
from hwsim.graph.layer import Layer, run_layer
from hwsim.graph.program import Ref, refs
from hwsim.graph.step import Step

_WORTH_CROPPING, _FEW_PIXELS = 0.7, 16
_ANY_WIDTH = 1 << 16
"""No widths are watched here, so kernels may take their short cuts."""


class KeptRun:
    """For a program without experts or loops, in which each node runs once."""

    def __init__(self, executor: Executor, inputs: list[Array], sample: int) -> None:
        self._executor, self._sample = executor, sample
        self.events: list[Event] = []
        self.outputs = executor.run_batch(inputs, sample, 1, self.events.append)
        self._values = executor.values(inputs)
        self._first = len(inputs)
        self._values[self._first : self._first + len(self.events)] = [event.output for event in self.events]
        self._reads = [{ref.index for ref in refs(task.node.args)} for task in executor.tasks]

    def step(self, event: Event) -> Step:
        """A fresh step for this node."""
        old = event.step
        return Step(old.name, old.spec, old.backend, self._sample, old.packed, old.size, _ANY_WIDTH)

    @np.errstate(all="ignore")
    def after(self, position: int, output: Any) -> list[Any]:
        """The program's outputs, if the node at this position gave `output`."""
        values, changed = list(self._values), set[int]()
        for number, task in enumerate(self._executor.tasks[position:], position):
            event = self.events[number]
            if number > position:
                if changed.isdisjoint(self._reads[number]):
                    continue
                step, arguments = self.step(event), task.arguments(values)
                is_layer = task.operation is run_layer
                output = rerun_layer(step, event, *arguments) if is_layer else task.operation(step, *arguments)
            if not is_same(output, event.output):
                values[task.index] = output
                changed.add(task.index)
            elif not changed:
                break
        return [values[x.index] if isinstance(x, Ref) else x for x in self._executor.program.outputs]


def is_same(x: Any, y: Any) -> bool:
    if x is y:
        return True
    if isinstance(x, QTensor):
        return _has_same_scales(x, y) and is_same(x.stored, y.stored)
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":  # The sign of a zero counts, and a NaN equals itself.
        x, y = (one.view(f"i{one.itemsize}") for one in (x, y))
    return np.array_equal(x, y)


def _has_same_scales(x: QTensor, y: QTensor) -> bool:
    return x.scale.tobytes() == y.scale.tobytes() and x.zero_point.tobytes() == y.zero_point.tobytes()


def rerun_layer(step: Step, before: Event, a: QTensor, b: QTensor, layer: Layer) -> QTensor | Array:
    """A convolution works out only the pixels whose windows hold a changed input."""
    old, spec, window = before.args[0], step.spec, layer.window
    has_one_scale = a.block is None and a.scale.size == 1 and _has_same_scales(a, old) and layer.grid is not None
    if window is None or not has_one_scale or math.prod(a.shape[2:]) <= _FEW_PIXELS:
        return run_layer(step, a, b, layer)
    if spec.rounds_at_random or spec.has_array_faults or datapath_of(spec).holds_weights_in_cells:
        return run_layer(step, a, b, layer)  # An output then depends on where it lies.
    height, width = a.shape[2:]
    by_line = (a.stored != old.stored).transpose(2, 3, 0, 1).reshape(height, -1)
    rows, out = by_line.any(1), before.output
    if not rows.any():
        return before.output  # type: ignore[no-any-return]
    read, kept, written = [], [], []
    for axis, lines in enumerate((rows, by_line[rows].any(0).reshape(width, -1).any(1))):
        stride, padding, span = window.stride[axis], window.padding[axis][0], window.span(axis)
        least, most = np.flatnonzero(lines)[[0, -1]].tolist()
        first = max(-(-(least + padding - span + 1) // stride), 0)
        end = min((most + padding) // stride + 1, out.shape[2 + axis])
        if end <= first:
            return before.output  # type: ignore[no-any-return]
        # The crop gets padding of its own, so the outputs that would touch that are dropped.
        start = max(first - -(-padding // stride), 0)
        read.append(slice(start * stride, (end - 1) * stride - padding + span))
        kept.append(slice(first - start, end - start))
        written.append(slice(first, end))
    crop = a.rearranged(lambda stored: stored[:, :, *read])
    if crop.stored.size > _WORTH_CROPPING * a.stored.size or out.block or out.scale.size > 1:
        return run_layer(step, a, b, layer)
    return _patched(out, written, run_layer(step, crop, b, layer), kept)


def _patched(whole: QTensor, at: Sequence[slice], part: Any, of: Sequence[slice]) -> QTensor:
    if np.array_equal(whole.stored[:, :, *at], part.stored[:, :, *of]):
        return whole
    stored = whole.stored.copy("K")
    stored[:, :, *at] = part.stored[:, :, *of]
    return whole.rearranged(lambda _: stored)
