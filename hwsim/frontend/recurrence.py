"""Recurrent layers of any length: the network holds one step of each, inside a loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hwsim.graph.control import Loop

Tensors = Sequence[Tensor]
_is_exporting = ContextVar("is_exporting", default=False)

# These operators only mark a loop's parts for torch.export. `network.evaluate` says what they do.
_marks = torch.library.Library("hwsim", "FRAGMENT")


def _mark(schema: str, example: Callable[..., Tensor]) -> Any:
    name = _marks.define(schema)
    torch.library.register_fake(f"hwsim::{name}", example, lib=_marks)
    _marks.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.hwsim, name)


def _stacked(end: Tensor, x: Tensor, slot: int, axis: int, length: int) -> Tensor:
    return x.new_empty((*x.shape[:axis], length, *x.shape[axis:]))


_begin_loop = _mark("begin_loop(Tensor x, int axis, bool reverse) -> Tensor", lambda x, *_: x.new_empty((), dtype=int))
_loop_position = _mark("loop_position(Tensor loop) -> Tensor", lambda loop: loop.new_empty(1))
_carried = _mark("carried(Tensor loop, Tensor start, int slot) -> Tensor", lambda _, x, slot: x.new_empty(x.shape))
_end_loop = _mark("end_loop(Tensor loop, Tensor[] states, Tensor[] outputs) -> Tensor", lambda *_: torch.empty(()))
_last_turn = _mark("last_turn(Tensor end, Tensor x) -> Tensor", lambda _, x: x.new_empty(x.shape))
_stack_turns = _mark("stack_turns(Tensor end, Tensor x, int slot, int axis, SymInt length) -> Tensor", _stacked)


def scan(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    states: Tensors,
    sequences: Tensors,
    axis: int,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `states, outputs = step(states, items)` for each position along `axis` of the sequences.

    Return the last states, and each output stacked along `axis`. A state must keep its shape, and loops do not nest.
    """
    if not _is_exporting.get():
        turn = Loop.begin(sequences[0], axis, reverse)
        while turn.goes_on:
            states, outputs = step(states, [x.select(axis, turn.position) for x in sequences])
            turn = turn.following(states, outputs)
        return list(states), [torch.stack(turn.outputs(slot), axis) for slot in range(len(outputs))]
    loop, length = _begin_loop(sequences[0], axis, reverse), sequences[0].shape[axis]
    position = _loop_position(loop)
    items = [x.index_select(axis, position).squeeze(axis) for x in sequences]
    states, outputs = step([_carried(loop, x, slot) for slot, x in enumerate(states)], items)
    end = _end_loop(loop, list(states), list(outputs))
    stacks = [_stack_turns(end, x, slot, axis % (x.ndim + 1), length) for slot, x in enumerate(outputs)]
    return [_last_turn(end, x) for x in states], stacks


def _lstm(x: Tensor, recurrent: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    enter, forget, new, leave = (recurrent + x).chunk(4, -1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return [leave.sigmoid() * cell.tanh(), cell]


def _gru(x: Tensor, recurrent: Tensor, hidden: Tensor) -> list[Tensor]:
    (x_reset, x_keep, x_new), (reset, keep, new) = x.chunk(3, -1), recurrent.chunk(3, -1)
    new = (x_new + new * (reset + x_reset).sigmoid()).tanh()
    return [(hidden - new) * (keep + x_keep).sigmoid() + new]


_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda x, recurrent, hidden: [(recurrent + x).tanh()],
    "rnn_relu": lambda x, recurrent, hidden: [(recurrent + x).relu()],
}
_LAYERS = {
    function: cell
    for name, cell in _CELLS.items()
    for function in (getattr(torch, name), getattr(torch.ops.aten, name).input)
}


def _recurrent_layers(cell: Callable[..., list[Tensor]], x: Tensor, start: Any, weights: Tensors, *flags: Any) -> Any:
    """torch.lstm and its kin. A layer's inputs are multiplied for all steps at once, and only its state in the loop."""
    has_biases, layers, _, _, is_bidirectional, is_batch_first = flags
    starts, directions = [start] if isinstance(start, Tensor) else start, 1 + is_bidirectional
    each, finals = len(weights) // (layers * directions), list[list[Tensor]]()

    def step(own: Tensors, states: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        hidden, *rest = cell(items[0], functional.linear(states[0], own[1], own[3] if has_biases else None), *states)
        hidden = functional.linear(hidden, own[-1]) if each % 2 else hidden
        return [hidden, *rest], [hidden]

    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own = weights[number * each : (number + 1) * each]
            inputs, first = functional.linear(x, own[0], own[2] if has_biases else None), [s[number] for s in starts]
            last, [output] = scan(partial(step, own), first, [inputs], int(is_batch_first), bool(number % directions))
            finals.append(last)
            outputs.append(output)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return x, *(torch.stack(states) for states in zip(*finals, strict=True))


class _AsLoops(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has its batch sizes before the state, so its fourth argument is no flag.
        if function in _LAYERS and not kwargs and isinstance(args[3], bool) and not (args[5] and args[6]):
            return _recurrent_layers(_LAYERS[function], *args)
        return function(*args, **kwargs or {})


@contextmanager
def exportable_loops() -> Iterator[None]:
    """torch.export would unroll a recurrent layer, and so fix its length."""
    token = _is_exporting.set(True)
    try:
        with _AsLoops():
            yield
    finally:
        _is_exporting.reset(token)
