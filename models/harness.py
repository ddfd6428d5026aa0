"""A simulated language model for lm-evaluation-harness, which brings the tasks and grades them."""

from collections.abc import Iterable
from typing import Any

import torch

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, ModelError, needing_extra
from hwsim.frontend.simulation import Simulation
from hwsim.graph.cache import has_cache
from hwsim.models.perplexity import log_likelihood
from hwsim.models.tokenizer import Tokenizer

with needing_extra("lm-eval", "the adapter for lm-evaluation-harness"):
    from lm_eval.api.model import TemplateLM
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
    from tqdm import tqdm

_SAMPLING = ("temperature", "top_k", "top_p")


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Pass it as `model` to `lm_eval.simple_evaluate`. A prompt that is too long loses its beginning."""

    def __init__(self, sim: Simulation, tokenizer: Any = None, *, context: int | None = None, seed: int = 0) -> None:
        """`tokenizer` is hwsim's or a Hugging Face one. A program that `hwsim run` saved has its own."""
        super().__init__()
        facts = sim.program.metadata
        if "eos" not in facts:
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
        self._tokenizer: Tokenizer = tokenizer

    @property
    def eot_token_id(self) -> int:
        if not (ends := self.sim.program.metadata["eos"]):
            raise ModelError("the model names no end-of-text token, with which a text without a prompt starts")
        return int(ends[0])

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.start_ids
        return int(start[0]) if len(start) else self.eot_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        start = [] if add_special_tokens is False else self._tokenizer.start_ids.tolist()
        return [*start, *self._tokenizer.ids(string).tolist()]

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
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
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
        sampling = {key: value for key in _SAMPLING if (value := options.pop(key, None))}
        if options.pop("do_sample"):
            sampling.setdefault("temperature", 1.0)
        else:
            sampling = {}
        if options:
            raise DataError(f"the task sets {min(options)}, which the simulation's generate does not have")
        if count >= self.max_length:
            raise DataError(f"max_gen_toks is {count:,}, which leaves no prompt in a context of {self.max_length:,}")
        ids = (self.tok_encode(prompt) or [self.prefix_token_id])[count - self.max_length :]

        def new_text(tokens: Array) -> str:
            return self._tokenizer.text(tokens[0, len(ids) :])

        def has_stopped(tokens: Array) -> bool:
            return any(stop in new_text(tokens) for stop in stops)

        # Repeats of one question must get other draws.
        number, self._generated = self._generated, self._generated + 1
        tokens = self.sim.generate(ids, count, seed=self.seed, until=has_stopped, first_sample=number, **sampling)
        text = new_text(tokens.numpy())
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _scored(logits: torch.Tensor, answer: list[int]) -> tuple[float, bool]:
    """Its log-likelihood, and whether greedy decoding gives it."""
    targets = torch.tensor(answer)
    return log_likelihood(logits, targets), bool((logits.argmax(-1) == targets).all())
