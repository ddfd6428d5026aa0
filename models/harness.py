"""A simulated language model for lm-evaluation-harness, which brings the tasks and grades them."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError, needing_extra
from hwsim.frontend.simulation import Simulation
from hwsim.graph.cache import has_cache, is_encoder_decoder
from hwsim.models.measures import log_likelihood
from hwsim.models.tokenizer import Tokenizer

with needing_extra("lm-eval", "the adapter for lm-evaluation-harness"):
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
    from tqdm import tqdm

_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
"""The sampling settings that we support, with the defaults of transformers."""
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
"""Settings by which transformers chooses other tokens, each with the value that switches it off."""
_UNSUPPORTED_IN_SAMPLING = {"min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Pass it as `model` to `lm_eval.simple_evaluate`. It builds and answers requests as lm-eval's `HFLM` does."""

    def __init__(self, sim: Simulation, tokenizer: Any = None, *, context: int | None = None, seed: int = 0) -> None:
        """`tokenizer` is hwsim's or a Hugging Face one. A program that `hwsim run` saved has its own."""
        super().__init__()
        facts = sim.program.metadata
        if "eos" not in facts or is_encoder_decoder(sim.program):
            raise ModelError("the program is not that of a causal language model")
        if tokenizer is None and not facts.get("tokenizer"):
            raise ModelError("the program holds no tokenizer; pass the model's")
        if not isinstance(tokenizer, Tokenizer):
            is_own = tokenizer is None
            tokenizer = Tokenizer.from_dict(facts["tokenizer"]) if is_own else Tokenizer.from_transformers(tokenizer)
        length = context or facts["context"]
        if not length or not 2 <= length <= (facts["context"] or length):
            raise ModelError(f"context must be from 2 to the model's own, {facts['context'] or 'which it omits'}")
        self.sim, self.max_length, self.seed, self._generated = sim, int(length), seed, 0
        self._tokenizer: Tokenizer = replace(tokenizer, context=None)

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty prompt."""
        tokenizer = self._tokenizer
        for token in (tokenizer.bos_id, tokenizer.eos_id, *tokenizer.start_ids):
            if token is not None:
                return int(token)
        raise ModelError("the tokenizer names no BOS or EOS to start a text with; pass the model's own to HarnessModel")

    @property
    def tokenizer_name(self) -> str:
        """The harness keys its cache of chat prompts by it."""
        return hashlib.sha256(repr(self._tokenizer.to_dict()).encode()).hexdigest()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return (self._tokenizer.chat or {}).get("chat_template") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokenizer.chat_text(chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids: list[int] = self._tokenizer.ids(string).tolist()
        if add_special_tokens is None:
            starts = {self._tokenizer.bos_id, *self._tokenizer.start_ids[:1].tolist()}
            add_special_tokens = not (ids and ids[0] in starts)
        return self._tokenizer.encode(string)[0]["input_ids"].tolist() if add_special_tokens else ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results = []
        last: tuple[list[int], torch.Tensor] | None = None
        for texts, prompt, answer in tqdm(requests, "Scoring", disable=disable_tqdm):
            if not 0 < len(answer) <= self.max_length:
                raise DataError(f"an answer has {len(answer):,} tokens; it needs from 1 to {self.max_length:,}")
            ids = (prompt + answer)[-self.max_length - 1 : -1]
            # A question's choices of one token each share a run.
            if last is None or (last[0], len(last[1])) != (ids, len(answer)):
                last = ids, self._last_logits(ids, len(answer))
            results.append(_scored(last[1], answer))
            self.cache_hook.add_partial("loglikelihood", texts, results[-1])
        return results

    def _last_logits(self, ids: list[int], count: int) -> torch.Tensor:
        if has_cache(self.sim.program):
            return self.sim.step(ids, logits_to_keep=count)[0][0]
        return self.sim.logits(ids)[0, -count:]

    def loglikelihood_rolling(self, requests: Iterable[Any], disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in tqdm(requests, "Scoring texts", disable=disable_tqdm):
            ids = self.tok_encode(request.args[0])
            windows = map(
                make_disjoint_window, get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            )
            scores = (_scored(self._last_logits((seen + new)[:-1], len(new)), new)[0] for seen, new in windows)
            results.append(sum(scores, 0.0))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Iterable[Any], disable_tqdm: bool = False) -> list[str]:
        results = []
        for request in tqdm(requests, "Generating", disable=disable_tqdm):
            results.append(self._answer(request.args[0], dict(normalize_gen_kwargs(request.args[1]))))
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results

    def _answer(self, prompt: str, options: dict[str, Any]) -> str:
        stops, count = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        if self.eot_token_id is not None:
            stops.append(self._tokenizer.text(np.array([self.eot_token_id]), special_tokens=True))
        total = options.pop("max_length", None)
        settings = _sampling(options, self.sim.program.metadata.get("generation", {}))
        settings |= {key: options[key] for key in options.keys() & _UNSUPPORTED.keys()}
        if count >= self.max_length:
            raise DataError(f"max_gen_toks is {count:,}, which leaves no prompt in a context of {self.max_length:,}")
        ids = (self.tok_encode(prompt) or [self.prefix_token_id])[count - self.max_length :]
        count = count if total is None else total - len(ids)

        def has_stopped(tokens: Array) -> bool:
            text = self._tokenizer.text(tokens[0, len(ids) :], special_tokens=True)
            return any(stop in text for stop in stops)

        # Repeats of one question must get other draws.
        number, self._generated = self._generated, self._generated + 1
        settings |= {"attention_mask": np.ones(len(ids), bool), "seed": self.seed, "first_sample": number}
        tokens = self.sim.generate(ids, count, until=has_stopped, **settings)
        return str(postprocess_generated_text(self._tokenizer.text(tokens.numpy()[0, len(ids) :]), stops, None))


def _sampling(of_task: dict[str, Any], of_model: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`. As in transformers, a task's settings override the model's generation config."""
    if unknown := of_task.keys() - {"do_sample", *_SAMPLING, *_UNSUPPORTED, *_UNSUPPORTED_IN_SAMPLING}:
        raise DataError(f"the task sets {min(unknown)}, which the simulation's generate does not have")
    settings = _SAMPLING | {key: value for key, value in of_model.items() if value is not None} | of_task
    is_sampled = settings["do_sample"] and settings["temperature"]
    for key, off in (_UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if is_sampled else {})).items():
        if settings.get(key) not in (None, off, []):
            raise DataError(
                f"the {'task' if key in of_task else 'model'} sets {key}, which the simulation's generate does not "
                f"have; pass gen_kwargs={ {key: off} } here, and to the model that you compare with"
            )
    return {key: settings[key] for key in _SAMPLING if settings[key]} if is_sampled else {}


def _scored(logits: torch.Tensor, answer: list[int]) -> tuple[float, bool]:
    """The answer's log-likelihood, and whether greedy decoding gives it."""
    targets = torch.tensor(answer)
    return log_likelihood(logits, targets), bool((logits.argmax(-1) == targets).all())
