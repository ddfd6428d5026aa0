"""What a chip's layer outputs cost in accuracy, when the rest of the network is simulated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.datapaths.result import decibels, summed_squares
from hwsim.errors import DataError
from hwsim.frontend.calls import as_keywords
from hwsim.frontend.simulation import Simulation
from hwsim.models.dataset import Dataset
from hwsim.models.measures import are_classes
from hwsim.models.outputs import Outputs, logits_of, threshold_of
from hwsim.verify.comparison.pair import TensorPair
from hwsim.verify.vectors import Signal, Workload
from hwsim.verify.vectors.signals import RESULTS


@dataclass
class Feedback:
    """The network with one layer's measured outputs. Shares are None without labels, or without class scores."""

    layer: str
    samples: int
    simulated_top1: float | None
    measured_top1: float | None
    agreement: float | None
    sqnr_db: float | None
    """The SQNR of the network's outputs, or None if they are unchanged."""


def feed_back(sim: Simulation, data: Dataset, pairs: Iterable[TensorPair]) -> list[Feedback]:
    """Each layer that differs, on its own: a bench gives every layer golden inputs, so a later dump hides the earlier.

    A layer's `outputs` win over its `accumulators`. What is unknown, or was not exported, stays simulated.
    """
    by_layer = {pair.case.name: (pair.case, pair) for pair in pairs if pair.case is not None}
    numbers = next((case.entry.samples for case, _ in by_layer.values()), ())
    if not numbers or any(pair.tensor not in RESULTS for _, pair in by_layer.values()):
        raise DataError("only the accumulators or outputs of a model's export can be fed back into it")
    if numbers[-1] >= len(data):
        raise DataError(f"the export has sample {numbers[-1]}, and the data only {len(data):,}")
    samples, targets = list(data.chosen(numbers)), data.labels_of(numbers)
    labels = np.asarray(targets, np.int64).ravel() if are_classes(targets) else None

    def run(one: Simulation) -> Array:
        outputs = (one(**as_keywords(sim.program, batch), first_sample=number) for number, batch in samples)
        return np.concatenate([logits_of(output) for output in outputs])

    before, found = run(sim), []
    data.check_classes(before.size // len(numbers))
    for name, (case, pair) in by_layer.items():
        if not pair.wrong.any():
            continue
        outputs = _in_its_layer(Workload.from_trace(sim.trace_samples(samples, [name])[name]), case.workload(), pair)
        after = run(sim.substituting({name: dict(zip(numbers, np.split(outputs, len(numbers)), strict=True))}))
        chosen = [Outputs.of(x, len(numbers), threshold_of(sim.program)).classes(labels) for x in (before, after)]
        top1 = [None if labels is None else float(np.mean(classes == labels)) for classes in chosen]
        agreement = None if chosen[0] is None else float(np.mean((chosen[0] == chosen[1]) & (chosen[0] >= 0)))
        powers = summed_squares(before), summed_squares(after - before)
        found.append(
            Feedback(
                name,
                len(numbers),
                top1[0],
                top1[1],
                agreement,
                decibels(*powers) if math.isfinite(sum(powers)) else None,
            )
        )
    return found


def _in_its_layer(own: Workload, exported: Workload, pair: TensorPair) -> Array:
    """The measured outputs in the layer's own tensor, masked where nothing was measured."""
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
