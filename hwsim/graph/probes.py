"""What a program's analog layers learn from calibration data: some of their own inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import padded_channels_last
from hwsim.arith.random import hashed, stream_key
from hwsim.engine.backend import Backend
from hwsim.formats import QTensor
from hwsim.graph.batches import sample_count, split
from hwsim.graph.executor import Event, Executor, spec_of
from hwsim.graph.layer import Layer
from hwsim.graph.program import Node, Program

MOST_BATCHES = 4
_LEAST_VECTORS, _MOST_VECTORS, _NUMBERS = 128, 2048, 1 << 19
_DIGITAL = {"array.compute": "digital", "accumulator.bits": 64, "accumulator.overflow": "wrap"}


def with_probes(program: Program, calibration: Iterable[list[Array]], backend: Backend) -> Program:
    """The inputs are those of an exact digital run, so that no chip's errors enter the program."""
    names = {node.name for node in program.layers if spec_of(program, node).is_analog}
    if not names:
        return program
    batches = list(calibration)
    rules = {f"layers.{_exactly(name)}": _DIGITAL for name in names}
    executor = Executor(replace(program, spec=program.spec.updated(rules)), backend)
    pieces = {name: list[QTensor]() for name in names}

    def watch(event: Event) -> None:
        if event.node.name in names and event.node.kind != "matmul":
            found = pieces[event.node.name]
            found.append(_vectors(event.args[0], event.args[2], len(batches), len(found)))

    for batch in batches:
        executor.run(batch, 0, watch)
    ordered = _sample_major(executor, batches[0], names)

    def informed(node: Node) -> Node:
        if node.name not in names:
            return node
        layer = replace(node.args[2], probe=_joined(pieces[node.name]), is_sample_major=node.name in ordered)
        return replace(node, args=(*node.args[:2], layer))

    return replace(program, nodes=tuple(map(informed, program.nodes)))


def _exactly(name: str) -> str:
    """A glob that no user's rule has, so that it comes last."""
    return "".join(f"[{c}]" if i == 0 or c in "*?[" else c for i, c in enumerate(name))


def _vectors(x: QTensor, layer: Layer, shares: int, number: int) -> QTensor:
    """Rows of a linear layer's input; of a convolution's, images that are one window large."""
    count = -(-min(max(_NUMBERS // (layer.gemm.k * layer.groups), _LEAST_VECTORS), _MOST_VECTORS) // shares)
    zeros, window = x.spread(x.zero_point), layer.window

    def some(total: int) -> Array:
        return (
            np.arange(total)
            if total <= count
            else (hashed(stream_key("probe", number), (count,)) % np.uint64(total)).astype(np.int64)
        )

    if window is None:
        rows = x.stored.reshape(-1, x.shape[-1])
        chosen = some(len(rows))
        return QTensor.from_storage(
            rows[chosen], x.format, 1.0, np.broadcast_to(zeros, (*x.shape[:-1], 1)).reshape(-1, 1)[chosen]
        )
    zeros = np.broadcast_to(zeros.reshape(-1), len(x.stored))
    padding = zeros if hasattr(x.format, "signed") else x.format.encode(0.0)
    padded = padded_channels_last(x.stored, window.padding, padding, x.stored.dtype)
    places = (len(zeros), *window.output_size(*x.shape[2:]))
    image, y, z = (at[:, None, None] for at in np.unravel_index(some(int(np.prod(places))), places))
    down, across = np.ogrid[: window.span(0), : window.span(1)]
    patches = padded[image, y * window.stride[0] + down, z * window.stride[1] + across]
    return QTensor.from_storage(patches.transpose(0, 3, 1, 2), x.format, 1.0, zeros[image][..., None])


def _joined(pieces: Sequence[QTensor]) -> QTensor | None:
    if not pieces:
        return None
    stored, zeros = (np.concatenate([getattr(x, part) for x in pieces]) for part in ("stored", "zero_point"))
    return QTensor.from_storage(stored, pieces[0].format, 1.0, zeros)


def _sample_major(executor: Executor, batch: list[Array], names: set[str]) -> set[str]:
    """The layers whose input has one sample after the other. Only those can key their noise in a batch."""
    specs, seen = executor.program.inputs, list[dict[str, Array]]()
    if sample_count(specs, batch) < 2:
        return set()
    _, pair = next(split(specs, batch, 2))
    for inputs in (pair, *(single for _, single in split(specs, pair, 1))):
        seen.append(found := dict[str, Array]())
        size = sample_count(specs, inputs)

        def keep(event: Event, found: dict[str, Array] = found, size: int = size) -> None:
            if event.node.name in names and len(x := event.args[0].stored) % size == 0:
                found[event.node.name] = x.reshape(size, -1)

        executor.run_batch(inputs, 0, size, keep)
    together, first, second = seen[:3]
    return {
        name
        for name in together.keys() & first.keys() & second.keys()
        if np.array_equal(together[name][:2], [first[name][0], second[name][0]])
        and (first[name][0] != second[name][0]).any()
    }
