"""A user's module in the state in which it is run and exported: in eval mode, in float32, on the CPU."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from hwsim.errors import ModelError, first_line
from hwsim.frontend.isolation import alone

_CPU = torch.device("cpu")


@contextmanager
def prepared(model: nn.Module) -> Iterator[nn.Module]:
    """The model in eval mode, or a copy if it is not in float32 on the CPU, or was made in inference mode."""
    _refuse_unconverted(model)
    with in_eval_mode(on_cpu_in_float32(model)) as module:
        yield module


def on_cpu_in_float32(model: nn.Module) -> nn.Module:
    return in_float32(model) if any(map(_must_move, _tensors(model))) else model


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[nn.Module]:
    with alone():
        # The flags are set directly, since exported modules refuse eval().
        training = [module for module in model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield model
        finally:
            for module in training:
                module.training = True


def in_float32(model: nn.Module) -> nn.Module:
    """A copy on the CPU. Each tensor goes straight there, since a GPU may have no room for a second model."""
    try:
        twin = copy.deepcopy(model, {id(x): _moved(x) for x in _tensors(model) if _must_move(x)})
    except Exception as error:
        raise ModelError(f"cannot copy the model to float32 on the CPU: {first_line(error)}") from error
    for module in twin.modules():
        if isinstance(module, GraphModule):
            _name_the_cpu(module)
    return twin


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    """With the plain attributes that lie on another device or have half precision, which `to` would leave."""
    plain = (x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor))
    return chain(model.parameters(), model.buffers(), (x for x in plain if x.device != _CPU or x.itemsize == 2))


def _must_move(x: Tensor) -> bool:
    return x.device != _CPU or x.is_inference() or (x.is_floating_point() and x.dtype != torch.float32)


def _moved(x: Tensor) -> Tensor:
    moved = x.detach().to(_CPU, torch.float32 if x.is_floating_point() else x.dtype, copy=True)
    return nn.Parameter(moved, x.requires_grad) if isinstance(x, nn.Parameter) else moved


def _name_the_cpu(module: GraphModule) -> None:
    """An exported graph spells out the device that it was exported on."""

    def on_cpu(argument: Any) -> Any:
        return _CPU if isinstance(argument, torch.device) else argument

    for node in module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), on_cpu)
    module.recompile()


def _refuse_unconverted(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(base.__name__ == "ObserverBase" for base in type(module).__mro__):
            raise ModelError(
                f"{name} is an observer, so the model is not quantized yet; "
                "finish its flow with convert, convert_fx or convert_pt2e first"
            )
