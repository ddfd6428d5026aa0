"""What the inputs' axes mean, found by trying the float network: which counts samples, and how short each may be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.frontend.agreement import agree, is_close
from hwsim.frontend.network import Evaluator, Network, evaluate
from hwsim.frontend.operators import DEQUANTIZERS, QUANTIZERS, kind, shape_of
from hwsim.graph.program import Axis, Input

NO_BATCH_NOTE = (
    "the first axis of the inputs does not count independent samples, so each call counts as one sample, "
    "a dynamic scale for a tensor covers the whole call, and results depend on the batch size, as the model's do"
)


def _lengths(value: Any) -> list[str]:
    """A number, or a symbol's name, for each axis."""
    return [str(n) for n in getattr(value.meta.get("val"), "shape", ())] if isinstance(value, Node) else []


def batch_axes(network: Network, arrays: Sequence[Array]) -> tuple[list[bool], tuple[int | None, ...]] | None:
    """Which inputs have the batch as their first axis, and each output's batch axis. None if there is no batch."""
    first = next((node for node in network.inputs if shape_of(node)), None)
    if first is None:
        return None
    batch = _lengths(first)[0]
    # A mask's first axis has a symbol of its own if the model never compares it with the ids'.
    batched = [
        shape_of(x)[:1] == shape_of(first)[:1] and _lengths(x)[0].isdigit() == batch.isdigit() for x in network.inputs
    ]
    names = {_lengths(node)[0] for node, is_batched in zip(network.inputs, batched, strict=True) if is_batched}
    output_axes = tuple(next((i for i, n in enumerate(_lengths(x)) if n in names), None) for x in network.outputs)
    is_computed = [isinstance(x, Node) and x not in network.constants for x in network.outputs]
    if any(computed and axis is None for computed, axis in zip(is_computed, output_axes, strict=True)):
        return None
    return (batched, output_axes) if _are_independent(network, arrays, batched, output_axes) else None


def _are_independent(
    network: Network, arrays: Sequence[Array], batched: Sequence[bool], output_axes: Sequence[int | None]
) -> bool:
    """Whether a sample gives the same alone as beside another, in the first place and in the last."""
    axis = next(x.shape[0] for x in network.input_specs([""] * len(batched), batched) if x.is_batched)
    least, size = (axis.least, max(axis.least, 2)) if isinstance(axis, Axis) else (axis, axis)
    if size == 1:
        return True
    samples = [_two_samples(x) if is_batched else x for x, is_batched in zip(arrays, batched, strict=True)]

    def run(rows: list[int], evaluator: Evaluator = evaluate) -> list[Any]:
        inputs = [x[rows] if is_batched else x for x, is_batched in zip(samples, batched, strict=True)]
        return network.run(inputs, evaluator=partial(_without_dynamic_scales, evaluator))

    def row(outputs: list[Any], index: int) -> list[Any]:
        return [x.select(axis, index) for x, axis in zip(outputs, output_axes, strict=True) if axis is not None]

    def alone(sample: int, evaluator: Evaluator = evaluate) -> list[Any]:
        return row(run([sample] * least, evaluator), 0)

    try:
        mixed = run([0] + [1] * (size - 1))
        for sample, end in enumerate((0, -1)):
            expected, found = row(mixed, end), alone(sample)
            if all(map(is_close, expected, found)):
                continue
            # Another batch size may flip ties, but copies of the sample in a batch of this size cannot.
            beside_copies = row(run([sample] * size), end)
            if not (all(map(is_close, expected, beside_copies)) and agree(expected, partial(alone, sample), found)):
                return False
    except (RuntimeError, IndexError):
        return False
    return True


def _without_dynamic_scales(evaluator: Evaluator, node: Node, values: Mapping[Node, Any]) -> Any:
    """Such a scale spans torch's batch, but a program gives each sample its own."""
    scale = node.args[1] if kind(node) in QUANTIZERS | DEQUANTIZERS else None
    is_dynamic = isinstance(scale, Node) and any("choose_qparams" in kind(x) for x in scale.all_input_nodes)
    return values[node.all_input_nodes[0]] if is_dynamic else evaluator(node, values)


def _two_samples(x: Array) -> Array:
    """The example's first sample and a different one, even if the example is all zeros."""
    if x.dtype.kind != "f":
        return np.stack([x[0], x[-1] if len(x) > 1 else np.flip(x[0])])
    noise = np.random.default_rng(0).normal(size=x.shape[1:])
    return np.stack([x[0], x[-1] + noise.astype(x.dtype)])


def with_least_lengths(
    inputs: Sequence[Input], network: Network, arrays: Sequence[Array], run_model: Callable[[list[Array]], list[Any]]
) -> tuple[Input, ...]:
    """torch exports as if no length were 1, and a model may well branch on that. Allow it if the two agree."""
    free = [[isinstance(n, Axis) and not (i == 0 and x.is_batched) for i, n in enumerate(x.shape)] for x in inputs]
    if not any(map(any, free)):
        return tuple(inputs)
    shortest = [x[tuple(slice(1 if f else None) for f in axes)] for x, axes in zip(arrays, free, strict=True)]
    try:
        run = partial(network.run, shortest, None)
        agrees = agree(run_model(shortest), run, run(evaluate), network.epsilon)
    except Exception:  # The model is the user's code, which may raise anything.
        agrees = False

    if agrees:
        return tuple(inputs)

    def limited(length: int | Axis, is_free: bool) -> int | Axis:
        return replace(length, least=max(length.least, 2)) if is_free and isinstance(length, Axis) else length

    return tuple(replace(x, shape=tuple(map(limited, x.shape, axes))) for x, axes in zip(inputs, free, strict=True))
