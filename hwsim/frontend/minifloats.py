"""Activations that a model rounds to a small float format with a static scale, as QONNX's FloatQuant does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.errors import ModelError
from hwsim.formats import BlockFormat, IntegerFormat, get_format
from hwsim.frontend.operators import MOVE_NAMES, arguments, kind
from hwsim.graph import plain
from hwsim.spec.sections import Inputs

_KEEP_VALUES = {*MOVE_NAMES, "max_pool2d", "relu"}


@torch.library.custom_op("hwsim::round_to_format", mutates_args=())
def round_to_format(input: Tensor, scale: float, name: str, largest: float, rounding: str) -> Tensor:
    """The result is a value of the named format, up to ±`largest`, times the scale."""
    values = plain.round_to_format(input.detach().numpy(), np.float32(scale), name, np.float32(largest), rounding)
    return torch.empty_like(input).copy_(torch.from_numpy(values))


round_to_format.register_fake(lambda x, *_: torch.empty_like(x))


def own_scale(node: Any, port: Inputs, where: str) -> float | None:
    """The scale at which a port takes such an activation without rounding it again. None for any other tensor."""
    while kind(node) in _KEEP_VALUES or (kind(node) == "constant_pad_nd" and arguments(node)["value"] == 0):
        node = node.args[0]
    if kind(node) != "round_to_format":
        return None
    scale, name, largest = node.args[1:4]
    values, fmt = get_format(name).value_table, port.number_format
    values = values[np.abs(values) <= largest]
    if (
        isinstance(fmt, IntegerFormat | BlockFormat)
        or port.block_size
        or (fmt.decode(fmt.encode(values)) != values).any()
    ):
        raise ModelError(
            f"{where} takes {name} codes with one scale, but inputs.format is {fmt}"
            f"{' in groups' * bool(port.block_size)}; choose a float accelerator that holds them, such as a100-fp16"
        )
    return float(scale)
