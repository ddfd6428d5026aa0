"""Capturing a model with torch.export."""

import contextlib
import importlib
import re
import traceback
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import Graph
from torch.utils import _pytree as pytree

from hwsim.errors import ModelError, first_line
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.decompositions import decompose
from hwsim.frontend.experts import LOOP_OVER_EXPERTS, exportable_experts
from hwsim.frontend.image_sizes import (
    IMAGE_AXES,
    FixedSizeError,
    WholeImages,
    example_lengths,
    lowers_as_if_fixed,
    size_conditions,
)
from hwsim.frontend.isolation import muted
from hwsim.frontend.recurrence import exportable_loops
from hwsim.graph.program import map_leaves

_TRIAL_LENGTHS = 67


class ImageSizes(Enum):
    FIXED = auto()
    FREE_IF_CHEAP = auto()
    """Free if that leaves the export quick and the arithmetic the same."""
    FREE = auto()


class Exported(NamedTuple):
    program: ExportedProgram
    odd_lengths: Collection[int] = ()
    """Any lengths that forbade a free batch size or sequence length."""
    other_sizes: tuple[Any, ...] | None = None


def export(model: torch.nn.Module, call: ModelCall, images: ImageSizes) -> Exported:
    """Export with a free batch size, sequence length and image size, as far as the model allows."""
    odd_lengths: set[int] = set()
    # torch takes an axis of length 1 to be fixed.
    doubled = ModelCall(*map_leaves(lambda x: torch.cat([x, x]) if _has_axes(x) and len(x) == 1 else x, tuple(call)))
    free_call, tensors = doubled if _batch_size(call) == 1 else call, [*filter(_has_axes, pytree.tree_leaves(call))]
    with muted():  # A failed export logs and prints whole graphs.
        importlib.import_module("torch._dynamo")  # Its failure is not the model's, and a second try hides the cause.
        if images is not ImageSizes.FIXED and [x.ndim for x in tensors] == [4]:
            with contextlib.suppress(Exception):  # The last attempt reports what is wrong.
                return _with_free_image(model, free_call, images is ImageSizes.FREE)
        for free_axes in ((0, 1), (0,)) if any(map(_is_sequence, tensors)) else ((0,),):
            with contextlib.suppress(Exception):
                program = _export(model, free_call, free_axes)
                lengths, limits = _lengths_left_out(program)
                if lengths is None:
                    program = decompose(program)
                    program.range_constraints.update(limits)
                    return Exported(program, odd_lengths)
                odd_lengths = lengths
        try:
            return Exported(decompose(_export(model, call, ())), odd_lengths)
        except ModelError:  # An importer's own refusal.
            raise
        except Exception as error:
            raise ModelError(_explain(model, call, error)) from error


def _with_free_image(model: torch.nn.Module, call: ModelCall, at_any_cost: bool) -> Exported:
    with contextlib.nullcontext() if at_any_cost else WholeImages():
        program = _export(model, call, (0, *IMAGE_AXES))
    size_conditions(program)  # It may raise, which spares decomposing.
    if _lengths_left_out(program)[0] is None:
        program = decompose(program)
        if at_any_cost or lowers_as_if_fixed(program):
            return Exported(program, (), size_conditions(program))
    raise FixedSizeError


def in_exported_batch(model: torch.nn.Module, call: ModelCall) -> ModelCall:
    """Resize the call for a model that was exported for one batch size, as PT2E and ONNX models may be."""
    graph = getattr(model, "graph", None)
    examples = [x.meta.get("val") for x in graph.find_nodes(op="placeholder")] if isinstance(graph, Graph) else []
    wanted = next((x.shape[0] for x in examples if _has_axes(x)), getattr(model, "onnx_batch_size", None))
    given = _batch_size(call)
    if not isinstance(wanted, int) or not given:
        return call
    rows = torch.arange(wanted) % given
    return ModelCall(*map_leaves(lambda x: x[rows] if _has_axes(x) and len(x) == given else x, tuple(call)))


def _batch_size(call: ModelCall) -> int:
    return next((len(leaf) for leaf in pytree.tree_leaves(call) if _has_axes(leaf)), 0)


def _has_axes(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


def _is_sequence(x: torch.Tensor) -> bool:
    return x.ndim == 3 or (x.ndim == 2 and not x.is_floating_point())


def _export(model: torch.nn.Module, call: ModelCall, free_axes: tuple[int, ...]) -> ExportedProgram:
    shapes: Any = ShapesCollection()
    for leaf in filter(_has_axes, pytree.tree_leaves(call)):
        shapes[leaf] = {axis: Dim.AUTO for axis in free_axes if axis != 1 or _is_sequence(leaf)}
    with exportable_experts(model), exportable_loops():
        return torch.export.export(model, call.args, call.kwargs, dynamic_shapes=shapes, strict=False)


def _lengths_left_out(program: ExportedProgram) -> tuple[set[int] | None, dict[Any, Any]]:
    """Some lengths that the graph fails for and no range can leave out, such as even ones; None if it has none.

    Also the ranges of the free lengths. That of a sequence ends below any long one that the model treats apart.
    """
    import sympy  # It takes a third of a second, which a kept capture saves.
    from torch.utils._sympy.value_ranges import ValueRanges

    sizes = {symbol: sympy.Integer(length) for symbol, length in example_lengths(program).items()}
    ranges = {symbol: limits for symbol, limits in program.range_constraints.items() if symbol not in sizes}
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    free = [n.node for x in examples for n in getattr(x, "shape", ()) if isinstance(n, torch.SymInt)]
    if not all(length.expr.is_Symbol or length.expr.is_Integer for length in free):
        return set(), ranges
    conditions = [free[0].shape_env.replace(x.expr).xreplace(sizes) for x in free[0].shape_env.guards] if free else []
    # Most conditions that torch records always hold, but it cannot prove so; try them on many lengths.
    trials = [[trial * (2 * i + 1) % _TRIAL_LENGTHS + 2 for i in range(len(ranges))] for trial in range(_TRIAL_LENGTHS)]
    named = {abs(int(number)) for condition in conditions for number in condition.atoms(sympy.Integer)}
    batch_sizes = {x.shape[0].node.expr for x in examples if _has_axes(x) and isinstance(x.shape[0], torch.SymInt)}
    longest_tried = max([_TRIAL_LENGTHS + 1, *(length.hint for length in free)])
    for trial in trials + [[number] * len(ranges) for number in sorted(named | {n + 1 for n in named})]:
        lengths = {
            symbol: sympy.Integer(min(max(length, limits.lower), limits.upper))
            for length, (symbol, limits) in zip(trial, ranges.items(), strict=True)
        }
        for condition in (x for x in conditions if x.xreplace(lengths) == sympy.false):
            symbol, *others = condition.free_symbols
            last = lengths[symbol] - 1
            is_limit = not others and last >= longest_tried and condition.xreplace({symbol: last}) == sympy.true
            if symbol in batch_sizes or not is_limit:
                return set(map(int, lengths.values())), ranges
            ranges[symbol] = ValueRanges(ranges[symbol].lower, last)
    return None, ranges


def _explain(model: torch.nn.Module, call: ModelCall, error: Exception) -> str:
    try:
        with torch.no_grad():
            model(*call.args, **call.kwargs)
    except Exception as eager_error:
        shapes = ", ".join(str(tuple(x.shape)) for x in pytree.tree_leaves(call) if isinstance(x, torch.Tensor))
        return f"the model itself fails on inputs of shape {shapes}{_where(eager_error)}: {first_line(eager_error)}"
    text = f"{type(error).__name__} {error}"
    if re.search("data.?dependent", text, re.IGNORECASE):
        advice = (
            "Python code there depends on a tensor's values; replace `if`, .item() and boolean indexing "
            f"with torch.where or a fixed choice, and {LOOP_OVER_EXPERTS}"
        )
    elif "numpy" in text:
        advice = "it leaves torch for numpy; use torch operations there"
    elif "Cache" in text:
        advice = "it returns a cache object; set use_cache=False in its config or inputs"
    else:
        advice = f"{first_line(error)}; change it until torch.export.export(model, inputs) succeeds"
    return f"the model does not export{_where(error)}: {advice}"


def _where(error: BaseException) -> str:
    """The innermost line of the model's own code."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if frame.line and "lib" not in path.parts[-3:-2] and not any(path.is_relative_to(p) for p in libraries):
            return f" ({path.name}, line {frame.lineno}: `{frame.line[:80]}`)"
    return ""
