"""Leaving an image's height and width free in the export, and finding the sizes for which the graph then holds."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from hwsim.frontend.operators import SIZES, is_float, kind
from hwsim.graph.batches import CONDITIONS

IMAGE_AXES = (2, 3)
_CUTS = {"view", "reshape", "flatten", "unflatten", "unfold"}


class FixedSizeError(Exception):
    """The image's size had better stay fixed."""


class WholeImages(TorchFunctionMode):
    """Stops an export where the model cuts an image into tokens or windows. With free sizes, that can take minutes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _CUTS and args and len(_symbols(args[0])) > 1:
            raise FixedSizeError
        return func(*args, **kwargs or {})


def _symbols(x: Any) -> set[Any]:
    lengths: Any = x.shape if isinstance(x, Tensor) else ()
    return {symbol for n in lengths if isinstance(n, torch.SymInt) for symbol in n.node.expr.free_symbols}


def _image(program: ExportedProgram) -> Any:
    examples = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    return next((x for x in examples if _symbols(x) and x.ndim == len(IMAGE_AXES) + 2), None)


def example_lengths(program: ExportedProgram) -> dict[Any, int]:
    """The example's height and width, by their symbols."""
    lengths = () if (image := _image(program)) is None else (image.shape[axis] for axis in IMAGE_AXES)
    return {n.node.expr: n.node.hint for n in lengths if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol}


def size_conditions(program: ExportedProgram) -> tuple[Any, ...] | None:
    """What torch assumed of the image's size as it traced, in the form of `Input.other_sizes`."""
    if not (free := example_lengths(program).keys()):
        return None
    shape, environment = _image(program).shape, _image(program).fake_mode.shape_env
    lengths = [n.node.expr if isinstance(n, torch.SymInt) else n for n in shape]
    axes = {n: axis for axis, n in enumerate(lengths) if getattr(n, "is_Symbol", False)}

    def plain(x: Any) -> Any:
        if x in axes:
            return ["length", axes[x]]
        if isinstance(x, int) or x.is_Number:
            return int(x) if x == int(x) else float(x)
        if type(x).__name__ not in CONDITIONS:
            raise FixedSizeError
        return [type(x).__name__, *map(plain, x.args)]

    # One axis may have become fixed, or equal to the other.
    found = [["Equality", ["length", i], plain(lengths[i])] for i in IMAGE_AXES if axes.get(lengths[i]) != i]
    for guard in environment.guards:
        condition = environment.replace(guard.expr)
        if condition.free_symbols.isdisjoint(free):
            continue
        # torch asks whether lengths are 1 for the sake of strides and broadcasting, which a program does as it runs.
        is_about_1 = condition.is_Relational and condition.rhs == 1 and _is_torch_s_own(guard)
        if is_about_1 and condition.rel_op == "==":
            raise FixedSizeError
        if not (is_about_1 and condition.rel_op == "!="):
            found.append(plain(condition))
    return tuple(found)


def _is_torch_s_own(guard: Any) -> bool:
    return str(getattr(guard.sloc.framework_loc, "filename", "")).startswith(torch.__path__[0])


def lowers_as_if_fixed(program: ExportedProgram) -> bool:
    """Whether the program will compute as it would for one size. Of floats, only factors can follow the size."""
    data = set(program.graph.find_nodes(op="placeholder")[-1:])
    sizes = set[Node]()
    for node in program.graph.nodes:
        if kind(node) in SIZES or (
            data.isdisjoint(node.all_input_nodes) and not sizes.isdisjoint(node.all_input_nodes)
        ):
            sizes.add(node)
        elif not data.isdisjoint(node.all_input_nodes):
            data.add(node)
            if kind(node) != "mul" and any(x in sizes and is_float(x) for x in node.all_input_nodes):
                return False
            if kind(node) == "sum" and _symbols(node.meta["val"]) != _symbols(node.all_input_nodes[0].meta["val"]):
                return False
    return True
