"""RNN, GRU and LSTM."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.nodes import OnnxNode, operator
from hwsim.frontend.recurrence import Tensors, scan

Activation = Callable[[Tensor], Tensor]
_ATTRIBUTES = "activation_alpha activation_beta activations clip direction hidden_size layout"
_USUAL_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "sigmoid": (torch.sigmoid, ()),
    "tanh": (torch.tanh, ()),
    "relu": (torch.relu, ()),
    "softsign": (functional.softsign, ()),
    "softplus": (functional.softplus, ()),
    "elu": (lambda alpha, x: functional.elu(x, alpha), (1.0,)),
    "leakyrelu": (lambda alpha, x: functional.leaky_relu(x, alpha), (0.01,)),
    "hardsigmoid": (lambda alpha, beta, x: (x * alpha + beta).clamp(0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Cell:
    """One direction's parameters. A method takes the input's share of the gates and the state, and gives the next."""

    node: OnnxNode
    weights: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    activations: list[Activation]

    def _gate(self, number: int, x: Tensor) -> Tensor:
        clip = self.node.get("clip")
        return self.activations[number](x if clip is None else x.clamp(-clip, clip))

    def _product(self, hidden: Tensor, rows: slice = slice(None)) -> Tensor:
        return functional.linear(hidden, self.weights[rows], None if self.bias is None else self.bias[rows])

    def rnn(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self._gate(0, x + self._product(hidden))]

    def gru(self, x: Tensor, hidden: Tensor) -> list[Tensor]:
        gates, resets_last = 2 * hidden.shape[-1], self.node.get("linear_before_reset")
        products = self._product(hidden, slice(None if resets_last else gates))
        update, reset = self._gate(0, x[:, :gates] + products[:, :gates]).chunk(2, -1)
        recalled = reset * products[:, gates:] if resets_last else self._product(reset * hidden, slice(gates, None))
        return [(1 - update) * self._gate(1, x[:, gates:] + recalled) + update * hidden]

    def lstm(self, x: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        sums = (x + self._product(hidden)).chunk(4, -1)

        def gate(number: int, seen: Tensor) -> Tensor:
            """The gates come in the order input, output, forget."""
            if self.peepholes is None:
                return self._gate(0, sums[number])
            return self._gate(0, sums[number] + seen * self.peepholes.chunk(3)[number])

        admitted = gate(0, cell)
        kept = 1 - admitted if self.node.get("input_forget") else gate(2, cell)
        cell = kept * cell + admitted * self._gate(1, sums[3])
        return [gate(1, cell) * self.activations[2](cell), cell]


def _activation_names(node: OnnxNode, directions: int) -> list[str]:
    usual = _USUAL_ACTIVATIONS[node.step.op] * directions
    names = [name.decode().lower() for name in node.get("activations", [])] or usual
    if len(names) < len(usual) or set(names) - _ACTIVATIONS.keys():
        raise ModelError(f"it needs {len(usual)} activations out of {', '.join(_ACTIVATIONS)}, not {names}")
    return names[: len(usual)]


def _activations(node: OnnxNode, names: list[str]) -> list[Activation]:
    """Only the functions that take an alpha or a beta use one up."""
    given = [iter(node.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
    return [
        partial(function, *map(next, given, defaults)) for function, defaults in map(_ACTIVATIONS.__getitem__, names)
    ]


def _one_direction(node: OnnxNode, way: int, x: Tensor, start: Tensors, activations: list[Activation]) -> list[Tensor]:
    """The inputs are multiplied for all steps at once, and only the state in the loop."""
    input_bias, own_bias = node.tensor(3)[way].chunk(2) if node.has(3) else (None, None)
    peepholes = node.tensor(7)[way] if node.has(7) else None
    advance = getattr(_Cell(node, node.tensor(2)[way], own_bias, peepholes, activations), node.step.op.lower())
    sequences = [functional.linear(x, node.tensor(1)[way], input_bias)]
    if node.has(4):
        sequences.append(torch.arange(x.shape[0])[:, None, None] < node.tensor(4)[:, None])

    def step(state: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        new = advance(items[0], *state)
        if not node.has(4):
            return new, new[:1]
        kept = [torch.where(items[1], *pair) for pair in zip(new, state, strict=True)]
        return kept, [torch.where(items[1], new[0], 0)]

    if x.is_meta:  # One step shows all shapes.
        last, [y] = step(start, [part[0] for part in sequences])
        return [y.expand(x.shape[0], *y.shape), *last]
    last, [y] = scan(step, start, sequences, 0, bool(way) or node.get("direction") == "reverse")
    return [y, *last]


@operator("RNN", _ATTRIBUTES, has_many_outputs=True)
@operator("GRU", f"{_ATTRIBUTES} linear_before_reset", has_many_outputs=True)
@operator("LSTM", f"{_ATTRIBUTES} input_forget", has_many_outputs=True)
def _recurrent(node: OnnxNode) -> list[Tensor]:
    """The outputs of all steps, and the last state."""

    def turned(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if node.choice("layout", 0, 1) else x

    directions = 1 + (node.choice("direction", "forward", "reverse", "bidirectional") == "bidirectional")
    x, size = turned(node.tensor()), node.tensor(2).shape[-1]
    starts = [
        turned(node.tensor(index)) if node.has(index) else torch.zeros(directions, x.shape[1], size)
        for index in ((5, 6) if node.step.op == "LSTM" else (5,))
    ]
    activations, each = _activations(node, _activation_names(node, directions)), len(_USUAL_ACTIVATIONS[node.step.op])
    results = [
        _one_direction(node, way, x, [start[way] for start in starts], activations[way * each :])
        for way in range(directions)
    ]
    y, *ends = (torch.stack(parts, -3) for parts in zip(*results, strict=True))
    return [y.movedim(2, 0) if node.get("layout") else y, *map(turned, ends)]
