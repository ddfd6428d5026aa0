"""What a chip's layer outputs cost in accuracy, when the rest of the network is simulated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import DataError
from hwsim.frontend.simulation import Simulation
from hwsim.models.dataset import Dataset
from hwsim.models.evaluate import classes_of, logits_of
from hwsim.verify.comparison.pair import Pair
from hwsim.verify.vectors import Signal, Workload


@dataclass
class Feedback:
    """Shares are None without labels, or where the outputs are no class scores."""

    layers: list[str]
    samples: int
    simulated_top1: float | None
    measured_top1: float | None
    agreement: float | None
    sqnr_db: float | None
    """Of the network's outputs; None if they are unchanged."""


def feed_back(sim: Simulation, data: Dataset, pairs: Iterable[Pair]) -> Feedback:
    """A layer's `outputs` win over its `accumulators`. What is unknown, or was not exported, stays simulated."""
    by_layer = {pair.case.name: (pair.case, pair) for pair in pairs if pair.case is not None}
    numbers = next((case.entry.samples for case, _ in by_layer.values()), ())
    if not numbers:
        raise DataError("only the layers of a model's export can be fed back into it")
    if numbers[-1] >= len(data):
        raise DataError(f"the export has sample {numbers[-1]}, and the data only {len(data):,}")
    samples, substitutes = list(data.chosen(numbers)), {}
    for name, (case, pair) in by_layer.items():
        own = Workload.from_trace(sim.trace_samples(samples, [name])[name])
        outputs = _in_its_layer(own, case.workload(), pair)
        substitutes[name] = dict(zip(numbers, np.split(outputs, len(numbers)), strict=True))

    def run(one: Simulation) -> Array:
        name = sim.program.inputs[0].name
        return np.concatenate([logits_of(one(**{name: batch}, first_sample=number)) for number, batch in samples])

    labels = None if data.labels is None else data.labels[list(numbers)]
    before, after = run(sim), run(sim.substituting(substitutes))
    chosen = [classes_of(logits, len(numbers), labels) for logits in (before, after)]
    top1 = [None if labels is None else float(np.mean(classes == labels)) for classes in chosen]
    signal, noise = (float(np.square(x, dtype=np.float64).sum()) for x in (before, after - before))
    sqnr = 10 * math.log10(signal / noise) if 0 < signal < math.inf and 0 < noise < math.inf else None
    agreement = None if chosen[0] is None else float(np.mean(chosen[0] == chosen[1]))
    return Feedback(list(by_layer), len(numbers), top1[0], top1[1], agreement, sqnr)


def _in_its_layer(own: Workload, exported: Workload, pair: Pair) -> Array:
    """Masked where nothing was measured."""
    geometry, shape = exported.geometry, pair.wrong.shape
    assert geometry is not None
    part = tuple(slice(first, first + n) for first, n in zip(geometry.corner, shape, strict=True))
    if not _is_the_same(own, exported, part):
        raise DataError(
            f"this model and data give other numbers in {own.name} than the export has; "
            "export with --save FILE, and name that file as --model"
        )
    measured = Signal(pair.matrices[1], pair.word)
    outputs = measured if pair.tensor == "outputs" else exported.outputs_of(measured)
    numbers = outputs.stored if outputs.word.format is None else outputs.values
    whole, mask = np.zeros(geometry.matrix_shape, numbers.dtype), np.ones(geometry.matrix_shape, bool)
    whole[part], mask[part] = numbers, False if pair.known is None else ~pair.known
    return np.ma.masked_array(geometry.as_outputs(whole), geometry.as_outputs(mask))


def _is_the_same(own: Workload, exported: Workload, part: Sequence[slice]) -> bool:
    assert own.geometry is not None
    assert exported.geometry is not None
    return own.geometry.output_shape == exported.geometry.output_shape and all(
        np.array_equal(own.tensors[name].stored[tuple(part)], exported.tensors[name].stored)
        for name in ("accumulators", "outputs")
    )
