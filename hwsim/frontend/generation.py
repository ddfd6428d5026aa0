"""Generating text: the choice of each token, and the loop over the steps of a request."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hwsim.arith.arrays import Array, as_numbers
from hwsim.arith.random import hashed, stream_key
from hwsim.engine.backend import Backend
from hwsim.errors import DataError, ModelError, OperandError
from hwsim.frontend.calls import is_tensor, to_torch
from hwsim.frontend.decoding import KVCache, Stepper, check_fits, checked_ids, encoder_rows, token_mask
from hwsim.frontend.generation_config import LogitsProcessors
from hwsim.graph.cache import DECODER_IDS, DECODER_MASK
from hwsim.graph.report import Tally
from hwsim.graph.request import Meter

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Generation", "KVCache", "Sampler", "checked_ids", "float_generate", "teacher_forcing_ids"]

_UNIFORM_BITS = 53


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
    processors: LogitsProcessors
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
    settings: Mapping[str, Any]
    """The model's generation config, with the call's overrides."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, int | np.integer) or self.max_new_tokens < 0:
            raise OperandError(f"max_new_tokens must be a whole number from 0, not {self.max_new_tokens!r}")

    def continued(self, ids: Array, mask: Any, until: Callable[[Array], object] | None) -> Array:
        """A decoder-only model's ids and their continuation. A row that has ended is filled with padding."""
        pad = self.settings.get("pad_token_id")
        if mask is None and pad is not None and pad not in (*self.ends, *self.stepper.program.metadata.get("eos", ())):
            mask = (ids != pad) | (ids == pad).all(1, keepdims=True)  # transformers infers the mask too.
        is_token = token_mask(ids, mask)
        rows = [row[kept] for row, kept in zip(ids, is_token, strict=True)]
        texts = [self._text(number, row.tolist(), row[None]) for number, row in enumerate(rows, self.first_sample)]

        def result() -> Array:
            return np.column_stack([ids, _rectangle([text.new for text in texts], pad)])

        batches = [texts] if is_token.all() else [[text] for text in texts]
        return self._run([self._steps(batch, KVCache(), []) for batch in batches], result, until)

    def decoded(self, inputs: dict[str, Any], until: Callable[[Array], object] | None) -> Array:
        """An encoder-decoder's tokens, laid out as its `generate` in transformers does."""
        decoder, texts, steps = self.stepper.program.metadata["decoder"], [], []
        pad = self.settings.get("pad_token_id", decoder["pad"])
        for number, source in enumerate(encoder_rows(inputs), self.first_sample):
            given = source.pop(DECODER_IDS, None)
            source.pop(DECODER_MASK, None)
            texts.append(text := self._text(number, _decoder_prompt(decoder, given), source.get("input_ids")))
            steps.append(self._steps([text], KVCache(source=source), decoder["languages"] if given is None else []))

        def result() -> Array:
            if decoder.get("returns_text_only"):
                return _rectangle([x.new[:-1] if x.has_ended else x.new for x in texts], pad)
            return _rectangle([text.tokens for text in texts], pad)

        return self._run(steps, result, until)

    def _text(self, number: int, prompt: list[int], source: Array | None) -> _Text:
        check_fits(len(prompt), self.max_new_tokens, self.stepper.context)
        processors = LogitsProcessors(self.settings, len(prompt), self.max_new_tokens, self.ends, source)
        return _Text(number, prompt, len(prompt), processors)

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
                scores = text.processors(text.tokens, scores)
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


def teacher_forcing_ids(decoder: Mapping[str, Any], generated: Any) -> Array:
    """The decoder_input_ids under which each position's logits are those from which the next token was chosen."""
    tokens = np.atleast_2d(as_numbers(generated, "the generated ids")).astype(np.int64)
    if decoder.get("returns_text_only"):
        return np.column_stack([np.tile(decoder["prompt"], (len(tokens), 1)), tokens])
    return tokens[:, : max(tokens.shape[1] - 1, 1)]


def float_generate(model: Any, inputs: Any, max_new_tokens: int = 20) -> "Tensor":
    """A transformers model's greedy tokens. As in `Simulation.generate`, each row runs alone and without padding."""
    from hwsim.frontend.encoder_decoder import greedy

    def moved(x: Any) -> Any:
        tensor = to_torch(x)
        return tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)

    named = dict(inputs) if isinstance(inputs, Mapping) else {model.main_input_name: inputs}
    rows = ({name: moved(x) if is_tensor(x) else x for name, x in row.items()} for row in encoder_rows(named))
    texts = [greedy(model, row, max_new_tokens)[0].tolist() for row in rows]
    settings = model.generation_config
    pad = settings.eos_token_id if settings.pad_token_id is None else settings.pad_token_id
    return to_torch(_rectangle(texts, None if pad is None else int(np.ravel(pad)[0])))
