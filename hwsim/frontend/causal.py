"""Causal language models from transformers, as a function from token ids to logits.

The float network has no cache. Some of its nodes have a `Role`, from which lowering gives the program one.
"""

import inspect
import json
import math
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from hwsim.errors import DataError, ModelError, first_line
from hwsim.frontend.calls import ModelCall

_ATTENTION = "hwsim"
_PROBE_TOKENS = 4
_WITHOUT_CACHE = "set use_cache=False in its config to compile it without one"
_TAKEN = ("input_ids", "attention_mask", "use_cache")


class Role(StrEnum):
    POSITIONS = "positions"
    """The positions of the call's tokens."""
    KEY_POSITIONS = "key_positions"
    """The positions of the cached tokens too."""
    WANTED = "wanted"
    """The tokens whose logits are computed."""
    SCORES = "scores"
    CONTEXT = "context"
    """Attention's products, whose right operands are cached."""


@torch.library.custom_op("hwsim::mark", mutates_args=())
def _mark(x: Tensor, role: str) -> Tensor:
    return x.clone()


_mark.register_fake(lambda x, role: torch.empty_like(x))


def role_of(node: Node) -> Role | None:
    role: Role | None = node.meta.get("role")
    return role


def absorb_marks(graph: Graph) -> None:
    """A mark carries a role through torch.export, and then hands it to the node before it."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.hwsim.mark.default):
        source, role = node.args
        source.meta["role"] = Role(role)
        node.replace_all_uses_with(source)
        graph.erase_node(node)


@dataclass
class _Pass:
    """What the attention layers of one call share."""

    positions: Tensor
    key_positions: Tensor
    past: list[tuple[Tensor, Tensor]]
    seen: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    masks: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)

    def mask(self, share: int, window: int | None) -> Tensor:
        if (share, window) not in self.masks:
            rows = self.positions.repeat(share)[:, None]
            mask = rows >= self.key_positions
            self.masks[share, window] = mask if window is None else mask & (rows - window < self.key_positions)
        return self.masks[share, window]


_current: ContextVar[_Pass] = ContextVar("pass")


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
    **_: Any,
) -> tuple[Tensor, None]:
    """Heads that share keys stream through the array one after the other, so that the keys are not repeated."""
    this = _current.get()
    if this.past:
        key, value = (torch.cat(pair, -2) for pair in zip(this.past[len(this.seen)], (key, value), strict=True))
    this.seen.append((key, value))
    (samples, heads, length, width), groups = query.shape, key.shape[1]
    rows = query.contiguous().reshape(samples, groups, -1, width) if groups < heads else query
    scores = _mark(rows @ key.transpose(-2, -1), Role.SCORES.value) * (width**-0.5 if scaling is None else scaling)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    weights = torch.where(this.mask(heads // groups, sliding_window), scores, -math.inf).softmax(-1)
    # Layers may share values, and lowering needs a node for each product that reads them.
    context = _mark(weights @ value.transpose(-1, -1), Role.CONTEXT.value)
    if groups < heads:
        context = context.reshape(samples, heads, length, value.shape[-1])
    return context.transpose(1, 2).contiguous(), None


class Decoder(torch.nn.Module):
    """A causal model as a function of token ids. It adopts the model's children, so that layers keep their names."""

    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface

        super().__init__()
        AttentionInterface.register(_ATTENTION, _attend)
        for members in ("_modules", "_parameters", "_buffers"):
            vars(self)[members] = vars(model)[members]
        self.training, self._whole = False, (model,)

    def forward(self, input_ids: Tensor) -> Any:
        from transformers.modeling_outputs import CausalLMOutput

        return CausalLMOutput(logits=self.after([], input_ids)[0])

    def after(self, past: list[tuple[Tensor, Tensor]], ids: Tensor) -> tuple[Any, _Pass]:
        (model,), length = self._whole, ids.shape[1]
        start = past[0][0].shape[-2] if past else 0
        positions = _mark(torch.arange(start, start + length), Role.POSITIONS.value)
        this = _Pass(positions, _mark(torch.arange(start + length), Role.KEY_POSITIONS.value), past)
        options = {"position_ids": positions[None], "use_cache": False, "return_dict": True}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            options["logits_to_keep"] = _mark(torch.arange(length), Role.WANTED.value)
        own, token = model.config._attn_implementation, _current.set(this)
        model.config._attn_implementation = _ATTENTION
        try:
            return model.forward(input_ids=ids, **options).logits, this
        finally:
            model.config._attn_implementation = own
            _current.reset(token)


def is_causal(model: Any) -> bool:
    """Whether it is a transformers model that continues a text."""
    takes_ids = hasattr(model, "can_generate") and getattr(model, "main_input_name", None) == "input_ids"
    return takes_ids and model.can_generate() and not model.config.is_encoder_decoder


def facts_of(model: Any) -> dict[str, Any]:
    """What generation needs to know, as plain data."""
    config, settings = model.config.get_text_config(), getattr(model, "generation_config", None)
    stated = getattr(settings, "eos_token_id", None)
    ends = getattr(config, "eos_token_id", None) if stated is None else stated
    return {
        "generation": {} if settings is None else json.loads(settings.to_json_string()),
        "context": getattr(config, "max_position_embeddings", None),
        "eos": [] if ends is None else [ends] if isinstance(ends, int) else list(ends),
    }


def as_decoder(model: Any, call: ModelCall) -> tuple[Decoder, dict[str, Any]] | None:
    """The model as a `Decoder`, with its generation settings. None unless the call would return a cache."""
    if not is_causal(model) or call.kwargs.get("use_cache", getattr(model.config, "use_cache", None)) is False:
        return None
    from transformers import Cache

    vocabulary = len(model.get_input_embeddings().weight)
    ids = (torch.arange(_PROBE_TOKENS)[None] * 7 + 3) % vocabulary
    with torch.no_grad():
        expected = model(ids, **{key: x for key, x in call.kwargs.items() if key == "use_cache"}, return_dict=True)
    if not any(isinstance(x, Cache) for x in pytree.tree_leaves(dict(expected), lambda x: isinstance(x, Cache))):
        return None
    decoder, name = Decoder(model), type(model).__name__
    try:
        with torch.no_grad():
            head, first = decoder.after([], ids[:, :-1])
            found = torch.cat([head, decoder.after(first.seen, ids[:, -1:])[0]], 1)
    except Exception as error:  # The model's code may raise anything.
        raise ModelError(f"{name} does not run with a KV cache here ({first_line(error)}); {_WITHOUT_CACHE}") from error
    if not first.seen or (found - expected.logits).norm() > 1e-4 * expected.logits.norm():
        raise ModelError(f"{name} needs more than plain attention over cached keys and values; {_WITHOUT_CACHE}")
    facts, config = facts_of(model), model.config.get_text_config()
    # Some models narrow attention only in a mask of their own, which the probe is too short to show.
    hidden = [getattr(config, "attention_chunk_size", None)]
    if all(window is None for _, window in first.masks):
        hidden.append(getattr(config, "sliding_window", None))
    return decoder, facts | {"context": min(filter(None, [facts["context"], *hidden]), default=None)}


def windows(calls: Iterable[ModelCall], context: int | None) -> Iterator[ModelCall]:
    """A call for each row of token ids, without its padding. One that is longer than the context is cut into pieces."""
    for call in calls:
        named = dict(zip(_TAKEN[:1], call.args, strict=False)) | call.kwargs
        ids, mask = named.get("input_ids"), named.get("attention_mask")
        others = [name for name, value in named.items() if name not in _TAKEN and value is not None]
        if others or len(call.args) > 1:
            what = others[0] if others else "several positional inputs"
            raise DataError(f"a language model with a KV cache takes input_ids and attention_mask, not {what}")
        if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.ndim not in (1, 2):
            raise DataError("a language model takes token ids: integers of shape (samples, tokens)")
        if mask is not None and mask.shape != ids.shape:
            raise DataError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}")
        for number, row in enumerate(torch.atleast_2d(ids.long())):
            tokens = row if mask is None else row[torch.atleast_2d(mask)[number] != 0]
            for piece in tokens.split(context or len(row)) if len(tokens) else ():
                yield ModelCall((piece[None],), {})
