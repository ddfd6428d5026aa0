"""State-space layers for any number of tokens, with a state that a cache can carry.

transformers' Mamba layers and their hybrids call three functions, whose signatures are those of the causal-conv1d and
mamba-ssm kernels. Its own versions loop over tokens or chunks in Python, so an export of them has one length.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwsim.frontend.roles import Role, current_pass


@torch.library.custom_op("hwsim::linear_scan", mutates_args=())
def _linear_scan(decay: Tensor, added: Tensor) -> Tensor:
    """Every state of h = decay·h + added, from h = 0. Axis 1 counts the tokens."""
    states = added.clone(memory_format=torch.contiguous_format)
    for token in range(1, states.shape[1]):
        states[:, token] += decay[:, token] * states[:, token - 1]
    return states


def _gradients(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient flows through the same recurrence, backwards."""
    decay, states = context.saved_tensors
    of_added = _linear_scan(decay.roll(-1, 1).flip(1), gradient.flip(1)).flip(1)
    before = torch.cat([torch.zeros_like(states[:, :1]), states[:, :-1]], 1)
    return (of_added * before).sum_to_size(decay.shape), of_added


_linear_scan.register_fake(lambda decay, added: added.new_empty(added.shape))
_linear_scan.register_autograd(
    _gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output)
)


def _states(decay: Tensor, added: Tensor) -> Tensor:
    this = current_pass.get()
    if (state := this.earlier()) is not None:
        added = torch.cat([decay[:, :1] * state + added[:, :1], added[:, 1:]], 1)
    states = this.marked(_linear_scan(decay, added), Role.STATE)
    this.kept.append(states[:, -1:])
    return states


def _causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1, **_: Any
) -> Tensor:
    """Each token's window is an image of its own, so that a dynamic scale never covers later tokens."""
    from transformers.activations import ACT2FN

    this, (samples, channels, length) = current_pass.get(), x.shape
    reach, history = (weight.shape[-1] - 1) * dilation, this.earlier()
    x = this.marked(functional.pad(x, (reach, 0)), Role.HISTORY) if history is None else torch.cat([history, x], -1)
    this.kept.append(x[..., length:])
    windows = x.unfold(-1, reach + 1, 1).transpose(1, 2).contiguous().reshape(-1, channels, reach + 1)
    out = functional.conv1d(windows, weight.unsqueeze(1), bias, dilation=dilation, groups=channels)
    out = out.reshape(samples, length, channels)
    return (out if activation is None else ACT2FN[activation](out)).transpose(1, 2)


def _time_steps(raw: Tensor, bias: Tensor | None, with_softplus: bool) -> Tensor:
    steps = raw if bias is None else raw + bias
    return functional.softplus(steps) if with_softplus else steps


def _mamba_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """The selective scan of Gu and Dao (2023), in their letters. Tokens are the last axis of x, dt, B, C and z."""
    x, dt, B, C = (part.transpose(1, 2) for part in (x, dt, B, C))
    dt = _time_steps(dt, delta_bias, delta_softplus)
    states = _states((dt[..., None] * A).exp(), (dt * x)[..., None] * B[:, :, None])
    y = (states @ C[..., None]).squeeze(-1)
    y = y if D is None else y + x * D
    return (y if z is None else y * functional.silu(z.transpose(1, 2))).transpose(1, 2)


def _mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **_: Any,
) -> Tensor:
    """The recurrent form of Dao and Gu (2024). x is (samples, tokens, heads, width), and heads share B and C."""
    samples, length, heads, width = x.shape
    groups = B.shape[2]
    dt = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    decay = (dt * A).exp().reshape(samples, length, groups, heads // groups, 1, 1)
    inputs = (x * dt[..., None]).contiguous().reshape(samples, length, groups, heads // groups, width, 1)
    states = _states(decay, inputs * B[:, :, :, None, None])
    y = (states.flatten(3, 4) @ C[..., None]).reshape(x.shape)
    return y if D is None else y + x * D[:, None]


_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    "causal_conv1d_fn": _causal_convolution,
    "mamba_selective_scan": _mamba_scan,
    "mamba2_chunk_scan": _mamba2_scan,
}


@contextmanager
def own_scans(model: torch.nn.Module) -> Iterator[None]:
    """Replace the functions in the modules that define the model. Other threads still get transformers' own."""

    def dispatch(ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: (ours if current_pass.get(None) else theirs)(*args, **kwargs)

    names = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__}
    with ExitStack() as undo:
        for module in (sys.modules[name] for name in names if name.startswith("transformers.")):
            for name in _REPLACEMENTS.keys() & vars(module).keys():
                undo.callback(setattr, module, name, theirs := getattr(module, name))
                setattr(module, name, dispatch(_REPLACEMENTS[name], theirs))
        yield
