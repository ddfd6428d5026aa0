"""A transformers model that generates, as a function from its inputs to logits whose nodes have roles."""

import inspect
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, cast

import torch
from torch import Tensor

from hwsim.frontend.roles import CACHED, Pass, Role, current_pass
from hwsim.frontend.state_space import own_scans
from hwsim.graph.cache import DECODER_IDS

_ATTENTION, _ATTENTION_WITH_MASKS = "hwsim", "hwsim_masked"


class Way(Enum):
    """How a model learns where its new tokens begin."""

    POSITION_IDS = auto()
    CACHE_LENGTH = auto()
    UNCACHED = auto()


@dataclass
class AttentionPass(Pass):
    positions: Any = None
    key_positions: Any = None
    masks: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)
    updates: dict[int, tuple[Tensor, Tensor, Tensor]] | None = None
    """Where the model has a cache object: the keys that it was handed, with the new keys and values that it gave."""

    def mask(self, share: int, window: int | None) -> Tensor:
        if (share, window) not in self.masks:
            rows = self.positions.repeat(share)[:, None]
            mask = rows >= self.key_positions
            self.masks[share, window] = mask if window is None else mask & (rows - window < self.key_positions)
        return self.masks[share, window]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Heads that share keys stream through the array one after the other, so that the keys are not repeated."""
    this = cast(AttentionPass, current_pass.get())
    (samples, heads, length, width), groups = query.shape, key.shape[1]
    if this.updates is None or id(key) in this.updates:
        key, value = map(this.extended, (key, value) if this.updates is None else this.updates[id(key)][1:])
        roles, visible = (Role.SCORES, Role.CONTEXT), this.mask(heads // groups, sliding_window)
    else:
        roles, visible = (Role.CROSS_SCORES, Role.CROSS_CONTEXT), attention_mask
    rows = query.contiguous().reshape(samples, groups, -1, width) if groups < heads else query
    scores = this.marked(rows @ key.transpose(-2, -1), roles[0]) * (width**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if position_bias is not None:
        scores = scores + (position_bias.unflatten(1, (groups, -1)).flatten(2, 3) if groups < heads else position_bias)
    weights = (scores if visible is None else torch.where(visible, scores, -math.inf)).softmax(-1)
    # Layers may share values, and lowering needs a node for each product that reads them.
    context = this.marked(weights @ value.transpose(-1, -1), roles[1])
    if groups < heads:
        context = context.reshape(samples, heads, length, value.shape[-1])
    return context.transpose(1, 2).contiguous(), None


def _padding_mask(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    """The encoder's padding, for cross-attention. `_attend` makes self-attention's mask itself."""
    return None if attention_mask is None else attention_mask[:, None, None, :]


def _empty_cache(this: AttentionPass, has_encoder: bool) -> Any:
    """A cache object that holds nothing, but has the lengths of one with `this.start` tokens."""
    from transformers import DynamicCache, EncoderDecoderCache

    updates = this.updates = {}

    class Lengths(DynamicCache):  # type: ignore[misc]
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
            longer = [x.new_zeros(*x.shape[:-2], this.start + x.shape[-2], x.shape[-1]) for x in (keys, values)]
            updates[id(longer[0])] = longer[0], keys, values
            return longer

        def get_seq_length(self, layer_idx: int = 0) -> Any:
            return this.start

        def get_mask_sizes(self, query_length: int, layer_idx: int) -> Any:
            return this.start + query_length, 0

    class Unchanged(DynamicCache):  # type: ignore[misc]
        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
            return keys, values

    return EncoderDecoderCache(Lengths(), Unchanged()) if has_encoder else Lengths()


@contextmanager
def _attending(model: Any, name: str) -> Iterator[None]:
    """Parts of a model may each have a config of their own."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, _attend)
    AttentionMaskInterface.register(_ATTENTION_WITH_MASKS, _padding_mask)
    with ExitStack() as undo:
        for config in (getattr(layer, "config", None) for layer in model.modules()):
            if config is not None and getattr(config, "_attn_implementation", name) != name:
                undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
                config._attn_implementation_internal = name
        yield


class Decoder(torch.nn.Module):
    """It adopts the model's children, so that layers keep their names."""

    def __init__(self, model: Any, way: Way) -> None:
        super().__init__()
        for members in ("_modules", "_parameters", "_buffers"):
            vars(self)[members] = vars(model)[members]
        self.training, self._whole, self.way = False, (model,), way

    def name_inputs(self, names: Iterable[str]) -> None:
        """torch.export cannot free the axes of tensors that `forward` takes as **kwargs."""
        named = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
        self.forward = forward = lambda **inputs: Decoder.forward(self, **inputs)  # type: ignore[method-assign]
        vars(forward)["__signature__"] = inspect.Signature(named)

    def forward(self, **inputs: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutput

        start = inputs.pop(CACHED).shape[0] if CACHED in inputs else 0
        return CausalLMOutput(logits=self.run(self.encoded(inputs), start, [])[0])

    def encoded(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs with the encoder's result, if there is an encoder. It keeps its own attention."""
        (model,) = self._whole
        if DECODER_IDS not in inputs or self.way is Way.UNCACHED:
            return inputs
        encoder = model.get_encoder()
        own = {name: x for name, x in inputs.items() if name != DECODER_IDS and _takes(encoder, name, True)}
        return inputs | {"encoder_outputs": encoder(**own, return_dict=True)}

    def run(self, inputs: dict[str, Any], start: Any, past: list[Tensor]) -> tuple[Any, AttentionPass]:
        """The logits of tokens that follow `start` others, of which an earlier pass kept `past`."""
        (model,), has_encoder = self._whole, DECODER_IDS in inputs
        this, length = AttentionPass(start, past), inputs[DECODER_IDS if has_encoder else "input_ids"].shape[1]
        this.is_cached = self.way is not Way.UNCACHED
        options: dict[str, Any] = {"use_cache": self.way is Way.CACHE_LENGTH, "return_dict": True}
        with ExitStack() as undo:
            undo.callback(current_pass.reset, current_pass.set(this))
            undo.enter_context(own_scans(model))
            if this.is_cached:
                undo.enter_context(_attending(model, _ATTENTION_WITH_MASKS if has_encoder else _ATTENTION))
                this.positions = this.marked(torch.arange(start, start + length), Role.POSITIONS)
                this.key_positions = this.marked(torch.arange(start + length), Role.KEY_POSITIONS)
                if _takes(model, "logits_to_keep"):
                    options["logits_to_keep"] = this.marked(torch.arange(length), Role.WANTED)
            if self.way is Way.POSITION_IDS:
                options["position_ids"] = this.positions[None]
            elif self.way is Way.CACHE_LENGTH:
                options["cache" if _takes(model, "cache") else "past_key_values"] = _empty_cache(this, has_encoder)
            return model.forward(**inputs, **options).logits, this


def _takes(module: Any, name: str, or_any: bool = False) -> bool:
    """Whether `forward` names this argument, or with `or_any` takes any keyword."""
    parameters = inspect.signature(module.forward).parameters
    return name in parameters or (or_any and any(p.kind is p.VAR_KEYWORD for p in parameters.values()))
