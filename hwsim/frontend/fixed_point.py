"""The kernels of `graph.fixed_point` as an operator that survives torch.export, and its step in a program."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hwsim.engine.quant_params import QuantParams
from hwsim.errors import ModelError
from hwsim.formats import IntegerFormat
from hwsim.frontend.builder import Builder, Value
from hwsim.frontend.imported import refitted
from hwsim.frontend.network import dtype_name
from hwsim.frontend.operators import arguments, is_float
from hwsim.graph.fixed_point import KERNELS, MOVING_KERNELS
from hwsim.graph.program import Place


@torch.library.custom_op("hwsim::integer_kernel", mutates_args=())
def integer_kernel(
    kernel: str,
    inputs: list[Tensor],
    input_scales: list[float],
    settings: list[float],
    scale: float,
    zero_point: int,
    low: int,
    high: int,
    dtype: torch.dtype,
) -> Tensor:
    """Codes come and go as the floats that they stand for. A scale of 0 marks plain integers.

    The result has the first input's shape.
    """
    steps = [(x.double() / own).round() if own else x for x, own in zip(inputs, input_scales, strict=True)]
    found = torch.from_numpy(np.array(KERNELS[kernel](*(x.long().numpy() for x in steps), *settings), order="C"))
    return found.clamp(low - zero_point, high - zero_point).float() * scale if scale else found.to(dtype)


@integer_kernel.register_fake
def _shape_only(kernel: str, inputs: list[Tensor], *rest: Any) -> Tensor:
    *_, scale, _, _, _, dtype = rest
    return inputs[0].new_empty(inputs[0].shape, dtype=torch.float32 if scale else dtype)


def lower_integer_kernel(builder: Builder, node: Node) -> Value:
    given = arguments(node)
    kernel, dtype = given["kernel"], given["dtype"]
    name = builder.names.within(node, kernel)
    tensors = [
        _operand(builder, x, scale, name) for x, scale in zip(given["inputs"], given["input_scales"], strict=True)
    ]
    grid = None
    if given["scale"]:
        own, preferred = IntegerFormat(8 * dtype.itemsize, dtype.is_signed), builder.spec.inputs.number_format
        grid = QuantParams(own, given["scale"], given["zero_point"], given["low"], given["high"])
        grid = (isinstance(preferred, IntegerFormat) and refitted(grid, preferred)) or grid
    place = Place.LAYOUT if kernel in MOVING_KERNELS else Place.INTEGER
    ref = builder.emit("integer_kernel", name, place, kernel, tensors, [*given["settings"]], grid or dtype_name(dtype))
    return Value(ref, grid, is_imported=grid is not None)


def _operand(builder: Builder, x: Node, scale: float, name: str) -> Any:
    if not (scale and is_float(x)):
        return builder.plain(x)
    if x in builder.network.constants:
        return np.rint(builder.plain(x) / np.float64(scale)).astype(np.int64)
    if builder.grid_of(x) is None:
        raise ModelError(f"{name} takes integer codes, but this accelerator gives it floats")
    return builder.values[x].ref
