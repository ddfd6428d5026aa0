"""The aten operators that have a place in a program, by what becomes of them."""

import re
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from hwsim.graph.plain import ARITHMETIC, MOVES, OTHERS

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "convolution"}
MATMULS = {"matmul", "mm", "bmm", "mv", "dot"}
PRODUCTS = CONVOLUTIONS | MATMULS | {"linear"}
IDENTITIES = {"clone", "alias", "detach", "lift_fresh_copy", "contiguous"}
VIEWS = {"view", "_unsafe_view"}
MOVE_NAMES = {name: name for name in MOVES if name != "pad"} | {"_unsafe_index": "index"}
# These keep every element once, so a range that suits their output suits their input.
RESHAPES = {"reshape", "permute", "transpose", "unsqueeze", "squeeze", "expand"}
CLAMPS = {"relu", "hardtanh", "clamp", "clamp_min", "clamp_max"}
AVERAGES = {"avg_pool2d", "adaptive_avg_pool2d", "_adaptive_avg_pool2d", "mean", "sum"}
AFFINE = {"add", "sub", "mul", "div"}
FUNCTIONS = {"exp", "log", "sigmoid", "tanh", "erf", "sin", "cos", "silu", "gelu"}
SOFTMAXES = {"softmax", "_softmax", "_safe_softmax"}
PLAIN = (set(ARITHMETIC) | set(OTHERS)) - {"cast"}
LOOPS = {"begin_loop", "loop_position", "carried", "end_loop", "last_turn", "stack_turns"}
SIZES = {"sym_size", "sym_numel"}
QUANTIZERS = {"quantize_per_tensor"}
DEQUANTIZERS = {"dequantize_per_tensor", "dequantize_per_channel"}
CHECKS = {"_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size", "_assert_async"}

KNOWN = (
    PRODUCTS | IDENTITIES | set(MOVE_NAMES) | CLAMPS | AVERAGES | FUNCTIONS | SOFTMAXES | PLAIN | CHECKS
    | {"max_pool2d", "constant_pad_nd", "layer_norm", "pow", "_to_copy", "sym_size", "sym_numel", "_assert_scalar"}
    | {"scalar_tensor", "linear_scan", "resize_bilinear", "integer_kernel", "top_indices", "nonzero", *LOOPS}
)  # fmt: skip
_OTHER_PRODUCTS = re.compile(
    r"conv(?!ert)|^_?(bi|tri)linear|attention|rnn_layer|[cp]dist|_mm|addbmm|addr|fft|^_?linalg_(?!.*norm|matmul|multi_dot)"
)
EXAMPLE_ROWS = 2
"""The length that `shape_of` gives an axis which counts the rows of an expert."""


def is_unmapped_product(op: Any) -> bool:
    """Whether it is a product that the array cannot run. Decomposed, it would hide its sums in float operations."""
    return _OTHER_PRODUCTS.search(getattr(op, "__name__", "")) is not None


def kind(node: Any) -> str:
    """An operator's name without its namespace and overload; empty for anything else."""
    if isinstance(node, Node) and isinstance(node.target, torch._ops.OpOverload):
        return str(node.target.overloadpacket.__name__)
    return ""


def arguments(node: Node) -> dict[str, Any]:
    """All of an operator's arguments by name, defaults included, in the order of its schema."""
    schema = node.target._schema  # type: ignore[union-attr]
    return {
        argument.name: node.args[i] if i < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(schema.arguments)
    }


def shape_of(node: Node) -> tuple[int, ...]:
    """A node's shape for the example that the model was exported with."""
    hints = (n if isinstance(n, int) else n.node.hint for n in node.meta["val"].shape)
    return tuple(EXAMPLE_ROWS if n is None else n for n in hints)


def depends_on_values(node: Any) -> bool:
    """Whether the node is a size that depends on a tensor's values, or has one."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    sizes: Any = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(isinstance(n, torch.SymInt | torch.SymBool | torch.SymFloat) and n.node.hint is None for n in sizes)


def insert(before: Node, op: Any, *args: Any) -> Node:
    """Add an operation ahead of a node, in the same module, and work out its shape."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args)
    node.meta["nn_module_stack"] = before.meta.get("nn_module_stack")
    node.meta["val"] = op(*map_arg(args, lambda x: x.meta["val"]))
    return node


def is_float(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def consumers(node: Node) -> list[Node]:
    """The users that read a tensor's elements, and not only its shape."""
    return [user for user in node.users if kind(user) not in SIZES]


def only_consumer(node: Node) -> Node | None:
    users = consumers(node)
    return users[0] if len(users) == 1 else None


def clamp_bounds(node: Node) -> tuple[float | None, float | None] | None:
    """The bounds of a node that clamps a tensor between constant numbers. None for any other node."""
    if kind(node) not in CLAMPS:
        return None
    given = arguments(node)
    low, high = (given.get(end, given.get(f"{end}_val")) for end in ("min", "max"))
    if isinstance(low, Node) or isinstance(high, Node):
        return None
    return (0.0, None) if kind(node) == "relu" else (low, high)


def feeds_softmax(node: Node) -> bool:
    """Whether the value is attention's scores, on their way through scaling and masks."""
    on_the_way = AFFINE | RESHAPES | CLAMPS | {"where", "maximum", "slice"}
    user = only_consumer(node)
    while user is not None and kind(user) in on_the_way:
        user = only_consumer(user)
    return kind(user) in SOFTMAXES
