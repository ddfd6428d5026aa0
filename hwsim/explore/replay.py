"""Running one layer of a program again, on other operands or other hardware."""

from collections.abc import Iterator

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats import QTensor
from hwsim.frontend.calls import Call, as_keywords, flatten_call
from hwsim.graph.batches import checked_inputs, split
from hwsim.graph.executor import Event
from hwsim.graph.layer import Layer, run_layer
from hwsim.graph.program import Program
from hwsim.graph.step import Step
from hwsim.models.dataset import Inputs
from hwsim.spec import Spec

PROBE_SAMPLES = 4


def program_inputs(program: Program, inputs: Inputs) -> list[Array]:
    return flatten_call(program, Call((), as_keywords(program, inputs)))


def passes(program: Program, inputs: Inputs) -> Iterator[tuple[int, list[Array]]]:
    """Batches that the program takes, each with its number of real samples."""
    return split(program.inputs, checked_inputs(program.inputs, program_inputs(program, inputs)), None)


def rerun(event: Event, spec: Spec, a: QTensor, b: QTensor, layer: Layer) -> tuple[Step, QTensor | Array]:
    """With the event's random draws."""
    step = Step(event.node.name, spec, event.step.backend, event.step.first_sample, {}, event.size)
    return step, run_layer(step, a, b, layer)


def real_values(x: QTensor | Array) -> Array:
    return x.dequantize() if isinstance(x, QTensor) else np.asarray(x, np.float64)
