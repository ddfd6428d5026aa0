"""The simulator's side of a training step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.engine.backend import Backend
from hwsim.formats import QTensor
from hwsim.frontend.builder import Builder
from hwsim.graph.cache import with_empty_cache
from hwsim.graph.executor import Event, Executor
from hwsim.graph.layer import Layer
from hwsim.graph.program import Program


class Simulated(NamedTuple):
    outputs: list[Any]
    sums: dict[Node, list[Array]]
    """Each layer's, before any clamp, in each batch that the call was cut into."""
    batch_size: int | None


def with_probes_of(first: Mapping[str, Layer], program: Program) -> Program:
    """Calibrated ADCs keep the inputs that they were ranged on, so that training does not move them unseen."""

    def ranged(node: Any) -> Any:
        kept = {key: getattr(first[node.name], key) for key in ("probe", "right_probe", "is_sample_major")}
        return replace(node, args=(*node.args[:2], replace(node.args[2], **kept)))

    return replace(program, nodes=tuple(ranged(node) if node.op == "layer" else node for node in program.nodes))


def on_another_chip(program: Program, number: int) -> Program:
    return replace(program, spec=program.spec.updated({"seed": (program.spec.seed + 1 + number) % 2**64}))


def simulated(
    program: Program, builder: Builder, backend: Backend, inputs: list[Array], first_sample: int
) -> Simulated:
    sums, sizes, network = defaultdict[Node, list[Array]](list), [], builder.network

    def watch(event: Event) -> None:
        if (result := event.step.result) is None:
            return
        found, origin, bias = event.output, builder.origins[event.node.name], event.args[2].float_bias
        if isinstance(found, QTensor):
            found = result.dequantize() + (0 if bias is None else bias)
        is_turned = origin.args[0] in network.constants and found.ndim > 1
        sums[origin].append(found.swapaxes(-1, -2) if is_turned else found)
        sizes.append(event.size)

    outputs = Executor(program, backend).run(with_empty_cache(program, inputs), first_sample, watch)
    return Simulated(outputs[: len(network.outputs)], sums, max(sizes, default=None))
