"""Finding out how a transformers model generates, and whether a cache can be made for it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hwsim.errors import DataError
from hwsim.frontend.calls import ModelCall
from hwsim.frontend.decoder import Decoder, Way
from hwsim.frontend.isolation import muted
from hwsim.graph.cache import DECODER_IDS

_PROBE_TOKENS = 5
_TOLERANCE = 1e-4
_TAKEN = ("input_ids", "attention_mask", "use_cache")


def can_generate(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def is_causal(model: Any) -> bool:
    """Whether it is a transformers model that continues a text."""
    return can_generate(model) and model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def facts_of(model: Any) -> dict[str, Any]:
    """What generation needs to know, as plain data."""
    config, settings = model.config.get_text_config(decoder=True), getattr(model, "generation_config", None)
    stated = getattr(settings, "eos_token_id", None)
    ends = getattr(config, "eos_token_id", None) if stated is None else stated
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return {
        "generation": {} if settings is None else json.loads(settings.to_json_string()),
        "context": next((limit for limit in limits if limit and limit > 0), None),
        "eos": [] if ends is None else [ends] if isinstance(ends, int) else list(ends),
    }


def wants_cache(model: Any, call: ModelCall) -> bool:
    return call.kwargs.get("use_cache", getattr(getattr(model, "config", None), "use_cache", None)) is not False


@dataclass
class Probe:
    """The model's own logits for a few tokens, to which other ways of running it are held."""

    model: Any
    source: dict[str, Any]
    """The encoder's inputs for one sample, if there is an encoder."""
    ids: Tensor
    output: Any

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, source: dict[str, Any], **options: Any) -> "Probe | None":
        """None if the model does not turn token ids into logits for each token. The export then says why."""
        try:
            vocabulary = model.config.get_text_config(decoder=True).vocab_size
            probe = cls(model, source, (torch.arange(_PROBE_TOKENS)[None] * 7 + 3) % vocabulary, None)
            with muted():
                probe.output = model(**probe.inputs(), **options, return_dict=True)
            return probe if probe.output.logits.shape[:-1] == probe.ids.shape else None
        except Exception:  # The model's code may raise anything.
            return None

    def inputs(self, tokens: slice = slice(None)) -> dict[str, Any]:
        return self.source | {DECODER_IDS if self.source else "input_ids": self.ids[:, tokens]}

    @property
    def returns_cache(self) -> bool:
        from transformers import Cache

        return any(isinstance(x, Cache) for x in pytree.tree_leaves(dict(self.output), lambda x: isinstance(x, Cache)))

    def _agrees(self, logits: Tensor) -> bool:
        expected = self.output.logits[:, : logits.shape[1]]
        return bool((logits - expected).norm() <= _TOLERANCE * expected.norm())

    @torch.no_grad()
    def only_looks_back(self) -> bool:
        """Whether later tokens leave a token's logits as they are, so that a text can be padded on the right."""
        try:
            with muted():
                return self._agrees(self.model(**self.inputs(slice(-2)), use_cache=False, return_dict=True).logits)
        except Exception:
            return False

    def decoders(self, with_cache: bool) -> Iterator[tuple[Decoder, int | None]]:
        """The ways of running the model that give its logits, best first, each with any limit on the context."""
        ways = [Way.POSITION_IDS] * (not self.source) + [Way.CACHE_LENGTH] if with_cache else []
        for way in (*ways, Way.UNCACHED):
            decoder = Decoder(self.model, way)
            try:
                with muted(), torch.no_grad():
                    limit = self._tried(decoder)
            except Exception:
                continue
            yield decoder, limit

    def _tried(self, decoder: Decoder) -> int | None:
        """Run a prompt, two more tokens and then one. Raise if the logits are not the model's."""
        inputs, name = decoder.encoded(self.inputs()), DECODER_IDS if self.source else "input_ids"
        is_cached, start, past, parts = decoder.way is not Way.UNCACHED, 0, list[Tensor](), list[Tensor]()
        for ids in self.ids.split(2 if is_cached else _PROBE_TOKENS, 1):
            logits, this = decoder.run(inputs | {name: ids}, start, past)
            start, past, parts = start + ids.shape[1], this.kept, [*parts, logits]
        if (is_cached and not past) or not self._agrees(torch.cat(parts, 1)):
            raise ValueError("it gives other logits")
        # Some models narrow attention only in a mask of their own, which the probe is too short to show.
        config = self.model.config.get_text_config(decoder=True)
        hidden = [getattr(config, "attention_chunk_size", None)]
        may_slide = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if may_slide and all(window is None for _, window in this.masks):
            hidden.append(getattr(config, "sliding_window", None))
        return min(filter(None, hidden), default=None) if this.masks else None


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
                yield ModelCall((), {"input_ids": piece[None]})
