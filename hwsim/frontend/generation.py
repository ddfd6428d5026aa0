"""Generating text: the choice of each token, and the loop over the steps of a request."""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.arith.random import hashed, stream_key
from hwsim.engine.backend import Backend
from hwsim.errors import DataError, ModelError, OperandError, needing_extra
from hwsim.frontend.calls import is_tensor, to_torch
from hwsim.frontend.decoding import KVCache, Stepper, check_fits, checked_ids, token_mask, unpadded_rows
from hwsim.graph.cache import DECODER_IDS
from hwsim.graph.report import Tally
from hwsim.graph.request import Meter

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Generation", "KVCache", "Sampler", "checked_ids", "float_generate", "teacher_forcing_ids"]

_UNIFORM_BITS = 53
Rule = Callable[[Any, Any], Any]
"""One of transformers' logits processors: it takes the ids so far and the logits, and returns other logits."""


@dataclass(frozen=True)
class Sampler:
    """Picks the next token, greedily at temperature 0. A draw depends only on the seed, sample and position."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise OperandError(f"temperature must be 0 or a positive number, not {self.temperature}")
        is_count = self.top_k is None or (hasattr(self.top_k, "__index__") and self.top_k >= 1)
        if not (is_count and 0 < self.top_p <= 1):
            raise OperandError("top_k must be a whole number from 1, and top_p above 0 and at most 1")
        if not self.temperature and (self.top_k is not None or self.top_p < 1):
            raise OperandError("top_k and top_p do nothing at temperature 0; set a temperature to sample")

    def choose(self, backend: Backend, logits: Array, sample: int, position: int) -> int:
        if not np.isfinite(best := logits.max()):
            raise DataError(f"the logits for position {position} hold {best}; the report counts overflows by layer")
        if not self.temperature:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k]
        with np.errstate(over="ignore"):
            scaled = ((logits[order].astype(np.float64) - best) / self.temperature).astype(np.float32)
        # The backend's softmax, and a running sum, give the same bits on any CPU.
        shares = np.cumsum(backend.softmax(scaled[None])[0], dtype=np.float64)
        kept = shares[np.searchsorted(shares, self.top_p * shares[-1])]
        drawn = int(hashed(stream_key("token", self.seed, sample), (1,), position)[0]) >> (64 - _UNIFORM_BITS)
        return int(order[np.searchsorted(shares, math.ldexp(drawn, -_UNIFORM_BITS) * kept)])


@dataclass
class _Text:
    """One row of a request."""

    number: int
    tokens: list[int]
    prompt_tokens: int
    rules: list[Rule] = field(default_factory=list)
    has_ended: bool = False

    @property
    def new(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]


@dataclass
class Generation:
    """One call of `generate`. Rows of one length share their steps, and padded rows and encoder-decoders run alone."""

    stepper: Stepper
    tally: Tally
    sampler: Sampler
    max_new_tokens: int
    ends: Sequence[int]
    use_cache: bool
    first_sample: int

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, int | np.integer) or self.max_new_tokens < 0:
            raise OperandError(f"max_new_tokens must be a whole number from 0, not {self.max_new_tokens!r}")

    def continued(self, ids: Array, mask: Any, until: Callable[[Array], object] | None) -> Array:
        """A decoder-only model's ids and their continuation. A row that has ended repeats its last token."""
        is_token = token_mask(ids, mask)
        rows = [row[kept].tolist() for row, kept in zip(ids, is_token, strict=True)]
        texts = [_Text(number, row, len(row)) for number, row in enumerate(rows, self.first_sample)]
        check_fits(max(map(len, rows)), self.max_new_tokens, self.stepper.context)

        def result() -> Array:
            return np.column_stack([ids, _rectangle([text.new for text in texts], None)])

        batches = [texts] if is_token.all() else [[text] for text in texts]
        return self._run([self._steps(batch, KVCache(), []) for batch in batches], result, until)

    def decoded(self, inputs: dict[str, Any], until: Callable[[Array], object] | None) -> Array:
        """An encoder-decoder's tokens, laid out as its `generate` in transformers does."""
        facts, texts, steps = self.stepper.program.metadata, [], []
        decoder = facts["decoder"]
        for number, source in enumerate(unpadded_rows(inputs), self.first_sample):
            given = source.pop(DECODER_IDS, None)
            source.pop("decoder_attention_mask", None)
            prompt = _decoder_prompt(decoder, given)
            check_fits(len(prompt), self.max_new_tokens, self.stepper.context)
            rules = _rules(facts["generation"], len(prompt), self.max_new_tokens, self.ends, source.get("input_ids"))
            texts.append(text := _Text(number, prompt, len(prompt), rules))
            steps.append(self._steps([text], KVCache(source=source), decoder["languages"] if given is None else []))

        def result() -> Array:
            if decoder.get("returns_text_only"):
                return _rectangle([x.new[:-1] if x.has_ended else x.new for x in texts], decoder["pad"])
            return _rectangle([text.tokens for text in texts], decoder["pad"])

        return self._run(steps, result, until)

    def _run(
        self, batches: list[Iterator[bool]], result: Callable[[], Array], until: Callable[[Array], object] | None
    ) -> Array:
        for _ in range(self.max_new_tokens):
            batches = [steps for steps in batches if next(steps)]
            if (until is not None and until(result())) or not batches:
                break
        return result()

    def _steps(self, texts: list[_Text], cache: KVCache, languages: list[int]) -> Iterator[bool]:
        """Add a token to each text at each step, and yield whether any goes on."""
        ids, number = np.array([text.tokens for text in texts]), texts[0].number
        meter, backend = Meter(self.tally), self.stepper.executor.backend
        read = cache.source.get("input_ids", ids[:, :0] if cache.source else ids).shape[1]
        if languages:
            logits, cache = self.stepper.step(ids[:, :1], cache, 1, number, meter, self.use_cache)
            texts[0].tokens[1] = ids[0, 1] = languages[logits[0, -1, languages].argmax()]
            ids = ids[:, 1:]
        while True:
            logits, cache = self.stepper.step(ids, cache, 1, number, meter, self.use_cache)
            going = [(text, row[-1]) for text, row in zip(texts, logits, strict=True) if not text.has_ended]
            meter.finish_step(len(going), len(texts), read)
            for text, scores in going:
                for rule in text.rules:
                    scores = rule(to_torch(np.array([text.tokens])), to_torch(scores[None]))[0].numpy()
                text.tokens.append(self.sampler.choose(backend, scores, text.number, len(text.tokens)))
                text.has_ended = text.tokens[-1] in self.ends
            yield not all(text.has_ended for text in texts)
            ids = np.array([text.tokens[-1:] for text in texts])


def _rectangle(rows: list[list[int]], pad: int | None) -> Array:
    """Without a pad token, a short row repeats its last."""
    length = max(map(len, rows))
    return np.array([row + (row[-1:] if pad is None else [pad]) * (length - len(row)) for row in rows], np.int64)


def _decoder_prompt(decoder: Mapping[str, Any], given: Any) -> list[int]:
    """As in transformers, a prompt that lacks the start token gets it."""
    own = decoder["prompt"]
    if given is None:
        if own is None:
            raise ModelError(f"{decoder['why']}; mend that and compile it again, or pass decoder_input_ids")
        return list(own)
    prompt: list[int] = checked_ids(given, DECODER_IDS)[0].tolist()
    return prompt if own is None or decoder["returns_text_only"] or prompt[0] == own[0] else [own[0], *prompt]


def _rules(settings: Mapping[str, Any], start: int, count: int, ends: Sequence[int], read: Array | None) -> list[Rule]:
    """The logits processors of a generation config, in transformers' order. The prompt has `start` tokens."""
    source, ends = None if read is None else to_torch(read.astype(np.int64)), list(ends)
    begin = start + (start == 1 and settings.get("forced_bos_token_id") is not None)
    makers: dict[str, tuple[Any, Callable[[Any, Any], Rule]]] = {
        "sequence_bias": (None, lambda t, x: t.SequenceBiasLogitsProcessor(x)),
        "encoder_repetition_penalty": (1, lambda t, x: t.EncoderRepetitionPenaltyLogitsProcessor(x, source)),
        "repetition_penalty": (1, lambda t, x: t.RepetitionPenaltyLogitsProcessor(x)),
        "no_repeat_ngram_size": (0, lambda t, x: t.NoRepeatNGramLogitsProcessor(x)),
        "encoder_no_repeat_ngram_size": (0, lambda t, x: t.EncoderNoRepeatNGramLogitsProcessor(x, source)),
        "bad_words_ids": (None, lambda t, x: t.NoBadWordsLogitsProcessor(x, ends)),
        "min_length": (0, lambda t, x: t.MinLengthLogitsProcessor(x, ends)),
        "min_new_tokens": (0, lambda t, x: t.MinNewTokensLengthLogitsProcessor(start, x, ends)),
        "forced_bos_token_id": (None, lambda t, x: t.ForcedBOSTokenLogitsProcessor(x)),
        "forced_eos_token_id": (None, lambda t, x: t.ForcedEOSTokenLogitsProcessor(start + count, x)),
        "remove_invalid_values": (False, lambda t, x: t.InfNanRemoveLogitsProcessor()),
        "exponential_decay_length_penalty": (None, lambda t, x: t.ExponentialDecayLengthPenalty(x, ends, start)),
        "suppress_tokens": (None, lambda t, x: t.SuppressTokensLogitsProcessor(x)),
        "begin_suppress_tokens": (None, lambda t, x: t.SuppressTokensAtBeginLogitsProcessor(x, begin)),
    }
    for key, off in (("guidance_scale", 1), ("watermarking_config", None), ("return_timestamps", False)):
        if settings.get(key) not in (None, off):
            raise ModelError(f"generate does not follow {key}; unset it in the generation config, and compile again")
    active = [key for key, (off, _) in makers.items() if settings.get(key) not in (None, off, [])]
    active = [key for key in active if (source is not None or "encoder" not in key)]
    active = [key for key in active if ends or not key.startswith(("min_", "exponential"))]
    if "min_new_tokens" in active:  # It replaces min_length.
        active = [key for key in active if key != "min_length"]
    if not active:
        return []
    with needing_extra("hf", f"a generation config with {active[0]}", ModelError):
        library = importlib.import_module("transformers.generation.logits_process")
    return [makers[key][1](library, settings[key]) for key in active]


def teacher_forcing_ids(decoder: Mapping[str, Any], generated: Any) -> Array:
    """The decoder_input_ids under which each position's logits are those from which the next token was chosen."""
    tokens = np.atleast_2d(as_numbers(generated, "the generated ids")).astype(np.int64)
    if decoder.get("returns_text_only"):
        return np.column_stack([np.tile(decoder["prompt"], (len(tokens), 1)), tokens])
    return tokens[:, : max(tokens.shape[1] - 1, 1)]


def float_generate(model: Any, inputs: Any, max_new_tokens: int = 20) -> "Tensor":
    """What `Simulation.generate` gives for an encoder-decoder, from the float model. Each row runs alone here too."""
    from hwsim.frontend.encoder_decoder import greedy, has_encoder

    if not has_encoder(model):
        raise ModelError(f"{type(model).__name__} is not an encoder-decoder from transformers")

    def moved(x: Any) -> Any:
        tensor = to_torch(x)
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)

    named = dict(inputs) if isinstance(inputs, Mapping) else {model.main_input_name: inputs}
    rows = ({name: moved(x) if is_tensor(x) else x for name, x in row.items()} for row in unpadded_rows(named))
    texts = [greedy(model, row, max_new_tokens)[0].tolist() for row in rows]
    settings = model.generation_config
    pad = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
    return to_torch(_rectangle(texts, None if pad is None else int(np.ravel(pad)[0])))
