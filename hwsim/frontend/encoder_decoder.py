"""Encoder-decoders from transformers: how their decoders start, and what they are calibrated on."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hwsim.errors import DataError, ModelError, first_line
from hwsim.frontend.calls import ModelCall, by_name
from hwsim.frontend.causal import can_generate, facts_of
from hwsim.frontend.generation_config import unsupported
from hwsim.frontend.isolation import isolated, muted
from hwsim.frontend.modules import in_eval_mode
from hwsim.graph.cache import DECODER_IDS, DECODER_MASK

_CALIBRATION_TOKENS = 32
_IGNORED_LABEL = -100
_NOT_FOR_THE_ENCODER = (DECODER_IDS, DECODER_MASK, "labels", "use_cache", "return_dict")


def has_encoder(model: Any) -> bool:
    """Whether it is a transformers model whose decoder writes a text about what its encoder has read."""
    return can_generate(model) and bool(model.config.is_encoder_decoder)


def greedy(model: Any, inputs: dict[str, Any], max_new_tokens: int, **options: Any) -> Tensor:
    """transformers' own generation, without sampling, beams or anything else that the simulation's lacks."""
    settings = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False}
    settings |= unsupported(model.generation_config.to_dict())
    try:
        with isolated(), muted(), in_eval_mode(model), torch.no_grad():
            tokens: Tensor = model.generate(**inputs, max_new_tokens=max_new_tokens, **settings, **options)
    except Exception as error:  # The model's code may raise anything.
        raise ModelError(f"{type(model).__name__} does not generate in float: {first_line(error)}") from error
    return tokens


def rows_of(call: ModelCall, positional: tuple[str, ...]) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Each sample as a batch of one: the encoder's inputs, without any padding of token ids, and the other tensors."""
    named = {name: x for name, x in by_name(positional, call).items() if x is not None}
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor) and x.ndim}
    if not tensors.keys() - _NOT_FOR_THE_ENCODER:
        raise DataError(f"a batch needs the encoder's input, {positional[0]}")
    if len({len(x) for x in tensors.values()}) > 1:
        counts = ", ".join(f"{name} has {len(x)}" for name, x in tensors.items())
        raise DataError(f"the inputs differ in their number of samples: {counts}")
    for number in range(len(next(iter(tensors.values())))):
        row = named | {name: x[number : number + 1] for name, x in tensors.items()}
        for ids, mask in (("input_ids", "attention_mask"), (DECODER_IDS, DECODER_MASK)):
            if ids in row and mask in row and row[ids].shape == row[mask].shape and row[mask].any():
                row |= {name: row[name][row[mask] != 0][None] for name in (ids, mask)}
        others = {name: row.pop(name) for name in _NOT_FOR_THE_ENCODER if name in row}
        yield row, others


def generation_facts(model: Any, source: dict[str, Any]) -> dict[str, Any]:
    """The decoder's prompt and the layout of a result are found by watching the model's `generate` for one step."""
    facts, prompts = facts_of(model), list[list[int]]()
    settings = facts["generation"]
    pad = settings.get("pad_token_id", next(iter(facts["eos"]), None))
    token = min({*range(len(facts["eos"]) + 2)} - {*facts["eos"], pad})

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        prompts.append(ids[0].tolist())
        return torch.where(torch.arange(scores.shape[-1]) == token, 0.0, -torch.inf).expand_as(scores)

    try:
        result = greedy(model, source, 1, logits_processor=[force])
    except ModelError as error:
        return facts | {"decoder": {"prompt": None, "why": str(error), "pad": pad}}
    prompt, languages = prompts[0], sorted(settings.get("lang_to_id", {}).values())
    # A multilingual speech model writes its own language token, unless its settings state the language.
    forced = dict(settings.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None) or ())
    is_stated = settings.get("language") or (forced.get(1) is not None and not settings.get("task"))
    detects = not is_stated and len(prompt) > 1 and prompt[1] in languages
    decoder = {"prompt": prompt, "languages": languages if detects else [], "pad": pad}
    return facts | {"decoder": decoder | {"returns_text_only": result.shape[1] == 1}}


def teacher_forced(
    model: Any, calls: Iterable[ModelCall], positional: tuple[str, ...], facts: dict[str, Any]
) -> Iterator[ModelCall]:
    """A call for each sample. Without decoder_input_ids or labels, the decoder reads the float model's own tokens."""
    for call in calls:
        for source, others in rows_of(call, positional):
            if DECODER_IDS in others:
                ids = others[DECODER_IDS]
            elif "labels" in others:
                ids = _shifted(model, others["labels"], facts)
            else:
                ids = _own_tokens(model, source, facts)
            if ids.is_floating_point() or ids.ndim != 2:
                raise DataError("decoder_input_ids and labels are token ids: integers of shape (samples, tokens)")
            if ids.numel():
                yield ModelCall((), source | {DECODER_IDS: ids.long()[:, : facts["context"]]})


def _prompt(facts: dict[str, Any]) -> list[int]:
    if (prompt := facts["decoder"]["prompt"]) is None:
        raise ModelError(f"{facts['decoder']['why']}; mend that, or calibrate with decoder_input_ids")
    return list(prompt)


def _shifted(model: Any, labels: Tensor, facts: dict[str, Any]) -> Tensor:
    labels = labels[labels != _IGNORED_LABEL][None]
    if labels.numel() and hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return torch.as_tensor(model.prepare_decoder_input_ids_from_labels(labels))
    return torch.cat([torch.tensor([_prompt(facts)[:1]]), labels], 1)[:, :-1]


def _own_tokens(model: Any, source: dict[str, Any], facts: dict[str, Any]) -> Tensor:
    read = []

    def watch(ids: Tensor, scores: Tensor) -> Tensor:
        read.append(ids)
        return scores

    room = facts["context"] - len(_prompt(facts)) if facts["context"] else _CALIBRATION_TOKENS
    greedy(model, source, max(min(_CALIBRATION_TOKENS, room), 1), logits_processor=[watch])
    return max(read, key=Tensor.numel)
