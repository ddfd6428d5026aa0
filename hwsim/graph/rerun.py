"""One sample's run, kept whole, so that a change to one value costs only the work that it reaches."""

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

_WORTH_CROPPING = 0.6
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
    if isinstance(x, QTensor):
        return all(is_same(getattr(x, part), getattr(y, part)) for part in ("scale", "zero_point", "stored"))
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":  # The sign of a zero counts, and a NaN equals itself.
        x, y = (one.view(f"i{one.itemsize}") for one in (x, y))
    return x is y or np.array_equal(x, y)


def rerun_layer(step: Step, before: Event, a: QTensor, b: QTensor, layer: Layer) -> QTensor | Array:
    """A convolution works out only the pixels whose windows hold a changed input."""
    old, spec, window = before.args[0], step.spec, layer.window
    is_alike_everywhere = not (
        spec.rounds_at_random or spec.has_array_faults or datapath_of(spec).holds_weights_in_cells
    )
    has_one_scale = a.block is None and is_same(a.scale, old.scale) and is_same(a.zero_point, old.zero_point)
    if window is None or not is_alike_everywhere or not has_one_scale or a.scale.size > 1 or layer.grid is None:
        return run_layer(step, a, b, layer)
    differs, out = (a.stored != old.stored).any((0, 1)), before.output
    if not differs.any():
        return before.output  # type: ignore[no-any-return]
    read, kept, written = [], [], []
    for axis, lines in enumerate((differs.any(1), differs.any(0))):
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
    stored = whole.stored.copy("K")
    stored[:, :, *at] = part.stored[:, :, *of]
    return whole.rearranged(lambda _: stored)
