"""What a program's analog layers learn from calibration data: some of their own inputs."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import padded_channels_last
from hwsim.arith.random import hashed, stream_key
from hwsim.datapaths import datapath_of
from hwsim.engine.backend import Backend
from hwsim.formats import QTensor
from hwsim.graph.batches import sample_count, split
from hwsim.graph.control import routed_names, with_stand_ins
from hwsim.graph.executor import Event, Executor
from hwsim.graph.layer import Layer
from hwsim.graph.program import Node, Program, spec_of

MOST_BATCHES = 4
_LEAST_VECTORS, _MOST_VECTORS, _NUMBERS = 128, 2048, 1 << 19
_LEAST_MATRICES, _ORDER_SAMPLES = 4, 3
_DIGITAL = {"array.compute": "digital", "accumulator.bits": 64, "accumulator.overflow": "wrap"}


def with_probes(program: Program, calibration: Iterable[list[Array]], backend: Backend) -> Program:
    """Give each analog layer a sample of its inputs, from an exact digital run so that no chip's errors enter."""
    names = {node.name for node in program.layers if datapath_of(spec_of(program, node)).holds_weights_in_cells}
    if not names:
        return program
    batches = list(calibration)
    rules = {f"layers.{_exactly(name)}": _DIGITAL for name in names}
    executor = Executor(with_stand_ins(replace(program, spec=program.spec.without_faults.updated(rules))), backend)
    # Layers that share their cells also share their ADCs, which are ranged on the inputs of all of them.
    macros = {
        node.name: (node.args[2].weights_of or node.name, node.args[2].window, spec_of(program, node).inputs)
        for node in program.layers
        if node.name in names
    }
    uses = Counter(macros.values())
    pieces = {key: list[list[QTensor]]() for key in uses}

    def watch(event: Event) -> None:
        if (key := macros.get(event.node.name)) is not None:
            (a, b, layer), shares, number = event.args, len(batches) * uses[key], len(pieces[key])
            pieces[key].append(
                _matrices(a, b, shares, number) if layer.kind == "matmul" else [_vectors(a, layer, shares, number)]
            )

    for batch in batches:
        executor.run(batch, 0, watch)
    ordered = _sample_major(executor, batches[0], names - routed_names(program))
    probes = {
        key: dict(zip(("probe", "right_probe"), map(_joined, zip(*found, strict=True)), strict=False))
        for key, found in pieces.items()
    }

    def informed(node: Node) -> Node:
        if node.name not in names:
            return node
        layer = replace(node.args[2], **probes[macros[node.name]], is_sample_major=node.name in ordered)
        return replace(node, args=(*node.args[:2], layer))

    return replace(program, nodes=tuple(map(informed, program.nodes)))


def _exactly(name: str) -> str:
    """A glob that no user's rule has, so that it comes last."""
    return "".join(f"[{c}]" if i == 0 or c in "*?[" else c for i, c in enumerate(name))


def _vectors(x: QTensor, layer: Layer, shares: int, number: int) -> QTensor:
    """Sample rows of a linear layer's input, or single windows of a convolution's."""
    count = -(-min(max(_NUMBERS // (layer.gemm.k * layer.groups), _LEAST_VECTORS), _MOST_VECTORS) // shares)
    zeros, window = x.spread(x.zero_point), layer.window
    if window is None:
        rows = x.stored.reshape(-1, x.shape[-1])
        chosen = _some(len(rows), count, number)
        zeros = np.broadcast_to(zeros, (*x.shape[:-1], 1)).reshape(-1, 1)
        return QTensor.from_storage(rows[chosen], x.format, 1.0, zeros[chosen])
    zeros = np.broadcast_to(zeros.reshape(-1), len(x.stored))
    padding = zeros if hasattr(x.format, "signed") else x.format.encode(0.0)
    padded = padded_channels_last(x.stored, window.padding, padding, x.stored.dtype)
    places = (len(zeros), *window.output_size(*x.shape[2:]))
    image, y, z = (at[:, None, None] for at in np.unravel_index(_some(math.prod(places), count, number), places))
    down, across = np.ogrid[: window.span(0), : window.span(1)]
    patches = padded[image, y * window.stride[0] + down, z * window.stride[1] + across]
    return QTensor.from_storage(patches.transpose(0, 3, 1, 2), x.format, 1.0, zeros[image][..., None])


def _some(total: int, count: int, number: int) -> Array:
    if total <= count:
        return np.arange(total)
    return (hashed(stream_key("probe", number), (count,)) % np.uint64(total)).astype(np.int64)


def _matrices(a: QTensor, b: QTensor, shares: int, number: int) -> list[QTensor]:
    """Sample a few pairs of matrices from a product of two activations."""
    batch, pair = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], (1,)), []
    count = max(_NUMBERS // (shares * sum(math.prod(x.shape[-2:]) for x in (a, b))), _LEAST_MATRICES)
    chosen = np.unravel_index(_some(math.prod(batch), count, number), batch)
    for x in (a, b):
        parts = (np.atleast_2d(part) for part in (x.stored, x.spread(x.zero_point)))
        stored, zeros = (np.broadcast_to(part, (*batch, *part.shape[-2:]))[chosen] for part in parts)
        pair.append(QTensor.from_storage(stored, x.format, 1.0, zeros))
    return pair


def _joined(pieces: Sequence[QTensor]) -> QTensor:
    """Join the pieces that have the first one's size, since sequences may differ in length."""
    alike = [x for x in pieces if x.shape[1:] == pieces[0].shape[1:]]
    stored, zeros = (np.concatenate([getattr(x, part) for x in alike]) for part in ("stored", "zero_point"))
    return QTensor.from_storage(stored, pieces[0].format, 1.0, zeros)


def _sample_major(executor: Executor, batch: list[Array], names: set[str]) -> set[str]:
    """The layers whose input has one sample after the other. Only those can key their noise in a batch."""
    specs = executor.program.inputs

    def inputs_of(samples: Sequence[int]) -> dict[str, Array]:
        found: dict[str, Array] = {}

        def keep(event: Event) -> None:
            if event.node.name in names:
                found[event.node.name] = event.args[0].stored

        chosen = [x[list(samples)] if spec.is_batched else x for spec, x in zip(specs, batch, strict=True)]
        executor.run_batch(chosen, 0, len(samples), keep)
        return found

    samples = range(min(sample_count(specs, batch), _ORDER_SAMPLES))
    if len(samples) < 2 or sample_count(specs, next(split(specs, batch, 1))[1]) > 1:
        return set()
    alone = [inputs_of([sample]) for sample in samples]
    ordered = {name for name in names if not np.array_equal(alone[0][name], alone[1][name])}
    for order in (samples, samples[::-1]):
        together = inputs_of(order)
        ordered &= {
            name for name in names if np.array_equal(together[name], np.concatenate([alone[i][name] for i in order]))
        }
    return ordered
