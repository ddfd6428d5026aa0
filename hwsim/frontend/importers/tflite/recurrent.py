"""Operators with state: LSTM, RNN, SVDF and resource variables. Each step's products run on the array."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.importers.tflite.files import TensorInfo
from hwsim.frontend.importers.tflite.nodes import Grid, Node, clamp, complete, torch_type
from hwsim.graph.fixed_point import GATE_INTEGER_BITS

MAX_STEPS = 1 << 10
_GATES = ("input", "forget", "cell", "output")
# The places of an LSTM's inputs. Weights and biases come as one for each gate.
_INPUT_WEIGHTS, _STATE_WEIGHTS, _BIASES, _OUTPUT_STATE, _CELL_STATE = 1, 5, 12, 18, 19
_LSTM_VARIANTS = {10: "peepholes", 16: "a projection", 21: "layer normalization"}
_GATE = Grid.whole(2.0**-15, torch.int16)
_MOST_CELL_BITS = 6
_LSTM_PARTS = tuple(f"{source}_to_{gate}" for source in ("input", "recurrent") for gate in _GATES)
PARTS = {
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM"], _LSTM_PARTS),
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_RNN", "RNN"], ("input", "recurrent")),
    "SVDF": ("feature", "time"),
}
"""The names of the layers within an operator."""


def _state(node: Node, key: Any, info: TensorInfo, initial: Tensor | None = None) -> Tensor:
    """A state's present value. A first one is tied to the model's input, or what reads it would be folded away."""
    if key in node.run.states:
        return node.run.states[key]
    anchor, shape = node.run.values[node.run.first_input], info.shape
    if node.run.batch is None:
        like = anchor.reshape(-1)[0].expand(shape)
    else:
        like = anchor.reshape(anchor.shape[0], -1)[:, 0].reshape(-1, *[1] * (len(shape) - 1)).expand(-1, *shape[1:])
    if not info.is_quantized:
        zeros = (like != like).to(torch_type(info))
        return zeros if initial is None else zeros + initial
    grid = Grid.of(info)
    steps = torch.zeros((), dtype=torch.int64) if initial is None else initial.long() - grid.zero_point
    first = node.run.tensors[node.run.first_input]
    return grid.kernel("initial_state", [(like, Grid.of(first).scale if first.is_quantized else 0), (steps, 0)])


def _variable(node: Node, index: int) -> Tensor:
    if not node.info(index).is_variable:
        raise ModelError(f"its input {index} is no variable")
    return _state(node, node.number(index), node.info(index))


def _layer(node: Node, name: str, weights: int, bias: int | None, scale: float | None) -> Callable[[Tensor], Tensor]:
    """A product with stored weights. On codes with this `scale`, it gives its 32-bit sums as they are."""
    operands = node.weights(weights), None if bias is None else node.bias(bias, scale, weights)

    def run(x: Tensor) -> Tensor:
        y = functional.linear(x, *operands)
        return y if scale is None else _sums(node, weights, scale).nearest(y)

    return lambda x: node.run.within(f"{node.path}.{name}", partial(run, x))


def _sums(node: Node, weights: int, input_scale: float) -> Grid:
    return Grid.whole(input_scale * Grid.of(node.info(weights)).scale, torch.int32)


def _factor(node: Node, weights: int, input_scale: float, output_scale: float) -> float:
    """LiteRT works these factors out in float32."""
    with np.errstate(over="ignore"):
        factor = np.float32(Grid.of(node.info(weights)).scale) * np.float32(input_scale) / np.float32(output_scale)
    if not np.isfinite(factor):
        raise ModelError("its scales are too far apart")
    return float(factor)


def _function(node: Node) -> Callable[[Tensor], Tensor]:
    return torch.tanh if node.activation == "TANH" else lambda x: clamp(x, *node.bounds)


def _time_axis(node: Node) -> int | None:
    """None for an operator that takes one step."""
    if not node.operator.op.startswith("UNIDIRECTIONAL"):
        return None
    if node["TimeMajor"]:
        node.keep_batch_size()
    axis = 0 if node["TimeMajor"] else 1
    if len(node.shape()) != 3 or not 1 <= node.shape()[axis] <= MAX_STEPS:
        raise ModelError(f"it takes sequences of 1 to {MAX_STEPS:,} steps, not the shape {node.shape()}")
    return axis


def _over_time(node: Node, inputs: list[Tensor], step: Callable[..., Tensor], grid: Grid | None = None) -> Tensor:
    if (axis := _time_axis(node)) is None:
        return step(*inputs)
    steps = [step(*(x.select(axis, time) for x in inputs)).unsqueeze(axis) for time in range(node.shape()[axis])]
    joined = torch.cat(steps, axis) if len(steps) > 1 else steps[0]
    return joined if grid is None else grid.nearest(joined)


class _FloatLstm:
    def __init__(self, node: Node) -> None:
        self.node, self.function, self.state_grid = node, _function(node), None

    def gate(self, gate: int, from_input: Tensor, from_state: Tensor) -> Tensor:
        return (self.function if _GATES[gate] == "cell" else torch.sigmoid)(from_input + from_state)

    def coupled_gate(self, forget: Tensor) -> Tensor:
        return 1 - forget

    def cell(self, cell: Tensor, forget: Tensor, admit: Tensor, candidate: Tensor) -> Tensor:
        cell, limit = cell * forget + admit * candidate, self.node["CellClip"]
        return cell.clamp(-limit, limit) if limit > 0 else cell

    def output(self, cell: Tensor, gate: Tensor) -> Tensor:
        return gate * self.function(cell)


class _IntegerLstm:
    """LiteRT's LSTM with 8-bit weights and activations and a 16-bit cell."""

    def __init__(self, node: Node) -> None:
        types = [node.info(index).type for index in (0, _OUTPUT_STATE, _CELL_STATE)]
        if types != ["int8", "int8", "int16"] or len(node.operator.intermediates) != 5:
            raise ModelError("only the integer LSTM with int8 activations and an int16 cell is supported")
        self.node, self.input_grid, self.state_grid = node, Grid.of(node.info()), Grid.of(node.info(_OUTPUT_STATE))
        self.hidden_grid, grid = (
            Grid.of(node.run.tensors[node.operator.intermediates[4]]),
            Grid.of(node.info(_CELL_STATE)),
        )
        self.cell_bits = 15 + round(math.log2(grid.scale))
        if not 0 <= self.cell_bits <= _MOST_CELL_BITS or abs(math.log2(grid.scale) + 15 - self.cell_bits) > 1e-3:
            raise ModelError(f"its cell's scale must be a power of two from 2**-15 to 2**-9, not {grid.scale:g}")
        limit = int(min(node["CellClip"] / grid.scale, grid.high)) if node["CellClip"] > 0 else 0
        self.cell_grid = grid._replace(low=-limit, high=limit) if limit else grid

    def gate(self, gate: int, from_input: Tensor, from_state: Tensor) -> Tensor:
        sides = (_INPUT_WEIGHTS + gate, self.input_grid.scale), (_STATE_WEIGHTS + gate, self.state_grid.scale)
        sums = [(x, _sums(self.node, *side).scale) for x, side in zip((from_input, from_state), sides, strict=True)]
        factors = (_factor(self.node, *side, 2.0 ** (GATE_INTEGER_BITS - 15)) for side in sides)
        return _GATE.kernel("lstm_gate", sums, *factors, _GATES[gate] == "cell")

    def coupled_gate(self, forget: Tensor) -> Tensor:
        return _GATE.kernel("lstm_coupled_gate", [(forget, _GATE.scale)])

    def cell(self, cell: Tensor, *gates: Tensor) -> Tensor:
        inputs = [(cell, self.cell_grid.scale), *((x, _GATE.scale) for x in gates)]
        return self.cell_grid.kernel("lstm_cell", inputs, self.cell_bits)

    def output(self, cell: Tensor, gate: Tensor) -> Tensor:
        inputs, hidden = [(cell, self.cell_grid.scale), (gate, _GATE.scale)], self.hidden_grid
        factor, offset = float(np.float32(2.0**-30 / hidden.scale)), hidden.zero_point - self.state_grid.zero_point
        return self.state_grid.kernel("lstm_output", inputs, self.cell_bits, factor, offset)


@complete("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def _lstm(node: Node) -> Tensor:
    variants = [name for index, name in _LSTM_VARIANTS.items() if node.has(index)]
    if variants := variants + ["the BASIC kernel"] * bool(node["KernelType"]):
        raise ModelError(f"an LSTM with {variants[0]} is not supported")
    unit = _IntegerLstm(node) if node.info().is_quantized else _FloatLstm(node)
    gates, states = range(0 if node.has(_INPUT_WEIGHTS) else 1, 4), node.run.states
    x, scale, state_scale = node.tensor(), node.scale(), node.scale(_OUTPUT_STATE)
    from_input = [_layer(node, f"input_to_{_GATES[g]}", _INPUT_WEIGHTS + g, _BIASES + g, scale)(x) for g in gates]
    recurrent = [_layer(node, f"recurrent_to_{_GATES[g]}", _STATE_WEIGHTS + g, None, state_scale) for g in gates]

    def step(*sums: Tensor) -> Tensor:
        hidden, cell = _variable(node, _OUTPUT_STATE), _variable(node, _CELL_STATE)
        parts = zip(gates, sums, recurrent, strict=True)
        *admit, forget, candidate, output = (unit.gate(gate, own, layer(hidden)) for gate, own, layer in parts)
        cell = unit.cell(cell, forget, admit[0] if admit else unit.coupled_gate(forget), candidate)
        states[node.number(_CELL_STATE)], states[node.number(_OUTPUT_STATE)] = cell, unit.output(cell, output)
        return states[node.number(_OUTPUT_STATE)]

    y = _over_time(node, from_input, step, unit.state_grid)
    return y if unit.state_grid is None else Grid.of(node.output).relabelled(y, unit.state_grid)


@complete("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN")
def _rnn(node: Node) -> Tensor:
    if node.info().is_quantized:
        raise ModelError("LiteRT defines it only for float activations")
    recurrent, function = _layer(node, "recurrent", 2, None, None), _function(node)

    def step(from_input: Tensor) -> Tensor:
        node.run.states[node.number(4)] = function(from_input + recurrent(_variable(node, 4)))
        return node.run.states[node.number(4)]

    return _over_time(node, [_layer(node, "input", 1, 3, None)(node.tensor())], step)


@complete("SVDF")
def _svdf(node: Node) -> Tensor:
    """Each filter's feature joins its memory of earlier ones, and a grouped convolution weighs them over time."""
    (filters, memory), rank, scale, state_scale = node.shape(2), node["Rank"], node.scale(), node.scale(4)
    if rank < 1 or filters % rank:
        raise ModelError(f"its rank of {rank} does not divide its {filters} filters")
    features = _layer(node, "feature", 1, None, scale)(node.tensor())
    if scale is not None and state_scale is not None:
        sums = [(features, _sums(node, 1, scale).scale)]
        features = Grid.of(node.info(4)).kernel("rescale", sums, _factor(node, 1, scale, state_scale))
    history = torch.cat([_variable(node, 4).reshape(-1, filters, memory)[:, :, 1:], features.unsqueeze(2)], 2)
    history = history if state_scale is None else Grid.of(node.info(4)).nearest(history)
    node.run.states[node.number(4)] = history.reshape(-1, filters * memory)
    weights, bias = node.tensor(2).reshape(-1, rank, memory), node.bias(3, state_scale, 2)
    y = node.run.within(f"{node.path}.time", partial(torch.conv1d, history, weights, bias, groups=filters // rank))
    if state_scale is None:
        return _function(node)(y.squeeze(2))
    # LiteRT's integer kernel applies no activation.
    sums_grid, grid = _sums(node, 2, state_scale), Grid.of(node.output)
    sums = [(sums_grid.nearest(y.squeeze(2)), sums_grid.scale)]
    return grid.kernel("rescale", sums, _factor(node, 2, state_scale, grid.scale))


@complete("READ_VARIABLE")
def _read_variable(node: Node) -> Tensor:
    """`Graph.of` has replaced the handle with the variable's initial value."""
    return _state(node, node.number(0), node.output, node.stored(0))


@complete("ASSIGN_VARIABLE")
def _assign_variable(node: Node) -> list[Tensor]:
    own, variable = node.info(1), node.info(0)
    if own.type != variable.type or node.shape(1) != variable.shape:
        raise ModelError(
            f"it writes {node.shape(1)} of {own.type} to a variable of {variable.shape} of {variable.type}"
        )
    x = node.tensor(1)
    node.run.states[node.number(0)] = Grid.of(variable).relabelled(x, Grid.of(own)) if own.is_quantized else x
    return []
