"""The settings of transformers' generation config that change which token is chosen."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError, OperandError, first_line, needing_extra
from hwsim.frontend.calls import to_torch


class _Prompt(NamedTuple):
    length: int
    max_new_tokens: int
    ends: list[int]
    source: Any
    """The token ids that the model read: an encoder's, or else the prompt's. None if it read none."""
    first_free: int
    """The position of the first token that is not forced."""


_PROCESSORS: dict[str, tuple[Any, str, Callable[[Any, _Prompt], tuple[Any, ...]]]] = {
    "sequence_bias": (None, "SequenceBiasLogitsProcessor", lambda x, p: (x,)),
    "encoder_repetition_penalty": (1, "EncoderRepetitionPenaltyLogitsProcessor", lambda x, p: (float(x), p.source)),
    "repetition_penalty": (1, "RepetitionPenaltyLogitsProcessor", lambda x, p: (float(x),)),
    "no_repeat_ngram_size": (0, "NoRepeatNGramLogitsProcessor", lambda x, p: (x,)),
    "encoder_no_repeat_ngram_size": (0, "EncoderNoRepeatNGramLogitsProcessor", lambda x, p: (x, p.source)),
    "bad_words_ids": (None, "NoBadWordsLogitsProcessor", lambda x, p: (x, p.ends or None)),
    "min_length": (0, "MinLengthLogitsProcessor", lambda x, p: (x, p.ends)),
    "min_new_tokens": (0, "MinNewTokensLengthLogitsProcessor", lambda x, p: (p.length, x, p.ends)),
    "forced_bos_token_id": (None, "ForcedBOSTokenLogitsProcessor", lambda x, p: (x,)),
    "forced_eos_token_id": (None, "ForcedEOSTokenLogitsProcessor", lambda x, p: (p.length + p.max_new_tokens, x)),
    "remove_invalid_values": (False, "InfNanRemoveLogitsProcessor", lambda x, p: ()),
    "exponential_decay_length_penalty": (None, "ExponentialDecayLengthPenalty", lambda x, p: (x, p.ends, p.length)),
    "suppress_tokens": (None, "SuppressTokensLogitsProcessor", lambda x, p: (x,)),
    "begin_suppress_tokens": (None, "SuppressTokensAtBeginLogitsProcessor", lambda x, p: (x, p.first_free)),
}
"""In transformers' order: the value that switches each off, the class of its logits processor, and its arguments."""
_UNSUPPORTED: dict[str, Any] = {
    **{"num_beams": 1, "guidance_scale": 1, "penalty_alpha": 0, "return_timestamps": False, "token_healing": False},
    **dict.fromkeys(("watermarking_config", "stop_strings", "dola_layers", "force_words_ids", "no_speech_threshold")),
}
"""Each with the value that switches it off."""
SETTINGS = {*_PROCESSORS, *_UNSUPPORTED, "pad_token_id", "do_sample"}
"""What a call of `generate` may override."""


def _is_on(value: Any, off: Any) -> bool:
    return value not in (None, off, [])


def unsupported(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that switch off whatever `generate` cannot follow."""
    return {key: off for key, off in _UNSUPPORTED.items() if _is_on(settings.get(key), off)}


def overridden(of_model: Mapping[str, Any], of_call: Mapping[str, Any], temperature: float) -> dict[str, Any]:
    """The settings of one call. Those that `generate` cannot follow are refused."""
    if of_call.get("do_sample") not in (None, bool(temperature)):
        raise OperandError("do_sample contradicts the temperature: generate is greedy at 0, and samples above it")
    settings = {**of_model, **of_call}
    for key, off in unsupported(settings).items():
        origin = "" if key in of_call else ", which the model's generation config sets"
        raise OperandError(
            f"generate does not follow {key}={settings[key]}{origin}; pass {key}={off}, to the float model too"
        )
    return settings


class LogitsProcessors:
    """transformers' own processors, for one text. `source` holds the token ids that the model read, if any."""

    def __init__(
        self, settings: Mapping[str, Any], length: int, max_new_tokens: int, ends: Sequence[int], source: Array | None
    ) -> None:
        active = [key for key, (off, *_) in _PROCESSORS.items() if _is_on(settings.get(key), off)]
        idle = ("encoder_",) * (source is None) + ("min_", "exponential_") * (not ends)
        idle += ("min_length",) * (settings.get("min_new_tokens") is not None)
        self._processors: dict[str, Any] = {}
        for key in (key for key in active if not key.startswith(idle)):
            with needing_extra("hf", f"a generation config with {key}", ModelError):
                library = importlib.import_module("transformers.generation.logits_process")
            first_free = length + (length == 1 and settings.get("forced_bos_token_id") is not None)
            ids = None if source is None else to_torch(source.astype(np.int64))
            _, name, arguments = _PROCESSORS[key]
            try:
                prompt = _Prompt(length, max_new_tokens, list(ends), ids, first_free)
                self._processors[key] = getattr(library, name)(*arguments(settings[key], prompt))
            except (ValueError, TypeError, IndexError) as error:
                raise OperandError(f"{key}={settings[key]!r} is not valid: {first_line(error)}") from error

    def __call__(self, tokens: list[int], logits: Array) -> Array:
        for key, processor in self._processors.items():
            try:
                logits = processor(to_torch(np.array([tokens])), to_torch(logits[None]))[0].numpy()
            except (ValueError, IndexError) as error:
                raise OperandError(f"{key} does not fit the model: {first_line(error)}") from error
        return logits
