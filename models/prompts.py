"""A language model's reply to one prompt, beside the float model's."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Group
from rich.text import Text

from hwsim.arith.arrays import Array
from hwsim.errors import DataError, printable
from hwsim.frontend.generation import float_generate
from hwsim.frontend.generation_config import unsupported
from hwsim.frontend.simulation import Simulation
from hwsim.graph.cache import is_encoder_decoder
from hwsim.graph.request import Request
from hwsim.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch.nn import Module

NEW_TOKENS = 32


def prompt_ids(tokenizer: Tokenizer, prompt: str, is_chat: bool, for_encoder: bool, prefix: str = "") -> Array:
    """A prompt's tokens. In a chat it is the user's message. An encoder also gets the tokens that end a text."""
    if not len(tokenizer.ids(prompt)):
        raise DataError("--prompt is empty")
    prompt = prefix + " " * bool(prefix and not prefix[-1].isspace()) + prompt
    if is_chat:
        return tokenizer.ids(tokenizer.chat_text([{"role": "user", "content": prompt}]))
    if not for_encoder:
        return tokenizer.prompt_ids(prompt)
    tokens, was_cut = tokenizer.encode(prompt)
    if was_cut:
        raise DataError(f"--prompt does not fit the model's context of {tokenizer.context:,} tokens")
    return tokens["input_ids"]


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int]
    seconds: float


@dataclass(frozen=True)
class Replies:
    prompt: str
    is_continuation: bool
    simulated: Reply
    float_model: Reply | None
    request: Request | None

    def to_dict(self) -> dict[str, Any]:
        others = {"float": self.float_model, "request": self.request}
        return {"prompt": self.prompt, **asdict(self.simulated)} | {key: x and asdict(x) for key, x in others.items()}

    def view(self, with_request: bool) -> Group:
        parts = []
        for side, reply in (("Float", self.float_model), ("Simulated", self.simulated)):
            if reply is not None:
                text = self.prompt * self.is_continuation + reply.text
                parts.append(Text(f"{side}, {len(reply.ids):,} new tokens in {reply.seconds:.2f} s:", "bold"))
                parts.append(Text("\n".join(map(printable, text.split("\n"))) + "\n"))
        if self.float_model is not None:
            ours, theirs = self.simulated.ids, self.float_model.ids
            same = sum(takewhile(bool, map(eq, ours, theirs)))
            parts.append(
                Text("The tokens are the same.\n" if ours == theirs else f"They part at new token {same + 1}.\n")
            )
        if with_request and self.request is not None:
            parts.append(Text("\n".join([*self.request.lines(), ""])))
        return Group(*parts)


def replies(
    sim: Simulation, model: "Module | None", prompt: str, is_chat: bool, count: int | None, progress: Callable[..., Any]
) -> Replies:
    """Generate greedily. The simulation's report is then that of this request."""
    facts, has_encoder = sim.program.metadata, is_encoder_decoder(sim.program)
    tokenizer = Tokenizer.from_dict(facts["tokenizer"])
    ids = prompt_ids(tokenizer, prompt, is_chat, has_encoder, facts.get("prefix") or "")[None].astype(np.int64)
    inputs, skipped = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, 1 if has_encoder else ids.shape[1]

    room = (facts["context"] or math.inf) - skipped
    count = count or int(max(min(NEW_TOKENS, room), 1))

    def reply(generate: Callable[[], Any]) -> Reply:
        began = time.perf_counter()
        whole = generate()[0].numpy()
        # Decoded alone, a continuation could lose the space before it.
        continued = tokenizer.text(whole).removeprefix(tokenizer.text(whole[:skipped]))
        text = tokenizer.text(whole[skipped:]).strip() if has_encoder or is_chat else continued
        return Reply(text, whole[skipped:].tolist(), time.perf_counter() - began)

    sim.reset()
    greedy = unsupported(facts.get("generation", {}))
    with progress("Generating", count) as advance:
        simulated = reply(lambda: sim.generate(inputs, count, until=lambda _: advance(1), **greedy))
    exact = None if model is None else reply(lambda: float_generate(model, inputs, count))
    return Replies(prompt, not (has_encoder or is_chat), simulated, exact, sim.report().request)
