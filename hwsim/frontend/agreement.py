"""Whether two float runs of a network agree, when another order of additions may have flipped ties."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hwsim.frontend.network import Evaluator, evaluate
from hwsim.frontend.operators import PRODUCTS, QUANTIZERS, RESHAPES, SOFTMAXES, kind

_LEAST_TOLERANCE = 1e-3
_ZERO = 1e-7
_SUM_NOISE = 1e-5
"""A bound on how far float32 sums move with their order, against their root mean square."""
_TIE_WIDTH = 0.03
"""In steps. Integer kernels round their biases and multipliers, so values this near a tie can go either way."""
_NOISE_MARGIN = 3


def agree(
    expected: Sequence[Any], run: Callable[[Evaluator], Sequence[Any]], found: Sequence[Any], epsilon: float = 0.0
) -> bool:
    """Whether `found`, which is `run(evaluate)`, is `expected` but for rounding. `epsilon` is the coarsest float's.

    One flipped tie can grow into a large difference. So where results differ, the network runs twice more with small
    errors of opposite signs, which flip every such tie once, and that shows how far rounding can move each result.
    """
    if len(expected) != len(found):
        return False
    excess = [_excess(x, y, epsilon) for x, y in zip(expected, found, strict=True)]
    if max(excess, default=0) <= 0:
        return True
    try:
        shaken = [run(partial(_shaken, sign, max(epsilon, _SUM_NOISE))) for sign in (1, -1)]
    except (RuntimeError, IndexError):
        return False
    for over, y, *others in zip(excess, found, *shaken, strict=True):
        if over > 0 and not over <= _NOISE_MARGIN * max(_distance(y, other) for other in others) < torch.inf:
            return False
    return True


def is_close(expected: Any, found: Any, epsilon: float = 0.0) -> bool:
    return _excess(expected, found, epsilon) <= 0


def _numbers(x: Any) -> Tensor:
    """Without axes of length 1, since a model that ends in squeeze() drops the axis of a batch of one."""
    return torch.as_tensor(x).detach().double().squeeze()


def _distance(expected: Any, found: Any) -> float:
    """Without NaNs and the infinities of `expected`: a perturbed input may lie outside the model's domain."""
    x, y = _numbers(expected), _numbers(found)
    return float((x - y)[x.isfinite() & ~y.isnan()].norm()) if x.shape == y.shape else torch.inf


def _excess(expected: Any, found: Any, epsilon: float) -> float:
    """How far the two lie apart, beyond what is always tolerated."""
    if expected is None or isinstance(expected, str) or found is None:
        return 0 if type(expected) is type(found) else torch.inf
    x = _numbers(expected)
    tolerance = max(_LEAST_TOLERANCE, 4 * epsilon) * float(x[x.isfinite()].norm()) + _ZERO * x.numel() ** 0.5
    return _distance(x, found) - float(tolerance)


def _tie_width(node: Node) -> float:
    """The runtimes' integer softmax is only right to a whole step."""
    while kind(node) in RESHAPES and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return 1.0 if kind(node) in SOFTMAXES else _TIE_WIDTH


def _shaken(sign: int, noise: float, node: Node, values: Mapping[Node, Any]) -> Any:
    """Evaluate a node with an error in each sum of products, and in each quantizer's input."""

    def moved(x: Tensor, amount: Any) -> Tensor:
        signs = torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8) * 2 - 1
        return x + signs * (sign * float(amount)) if x.is_floating_point() else x

    if kind(node) in QUANTIZERS:
        x, scale = node.all_input_nodes[0], node.args[1]
        step: Any = values[scale] if isinstance(scale, Node) else scale
        return evaluate(node, {**values, x: moved(values[x], _tie_width(x) * float(step))})
    result = evaluate(node, values)
    return moved(result, noise * result.float().square().nanmean().sqrt()) if kind(node) in PRODUCTS else result
