"""The work of a whole request to a language model: its prefill, and all of its decode steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from hwsim.arith.arrays import Array
from hwsim.graph.executor import Counting, Event
from hwsim.graph.tables import short

if TYPE_CHECKING:
    from hwsim.graph.report import Tally


@dataclass(frozen=True)
class Work:
    macs: int
    cycles: int | None


@dataclass(frozen=True)
class Request:
    """The mean of the `count` rows that `generate` has run, each as if it ran alone."""

    count: int
    prompt_tokens: float | None
    """For an encoder-decoder, the encoder's. None if that does not read token ids."""
    new_tokens: float
    prefill: Work
    """All up to the first new token, an encoder included."""
    decode: Work
    """The steps that give the other tokens."""
    total: Work

    @classmethod
    def of(cls, sums: Counter[str]) -> "Request | None":
        if not (count := sums["requests"]):
            return None

        def mean(key: str, *phases: str) -> int:
            return sum(round(Fraction(sums[f"{phase}.{key}"]) / count) for phase in phases)

        def work(*phases: str) -> Work:
            return Work(mean("macs", *phases), None if sums["untimed"] else mean("cycles", *phases))

        tokens = sums["prompt_tokens"] / count or None, sums["new_tokens"] / count
        return cls(count, *tokens, work("prefill"), work("decode"), work("prefill", "decode"))

    def lines(self) -> list[str]:
        def tokens(count: float, kind: str) -> str:
            return f"{count:,.1f}".removesuffix(".0") + f" {kind} token{'s' * (count != 1)}"

        which = "The request" if self.count == 1 else f"The mean of {self.count:,} requests"
        prompt = "" if self.prompt_tokens is None else f"{tokens(self.prompt_tokens, 'prompt')} and "
        parts = {"prefill": self.prefill, "decode": self.decode, "total": self.total}
        return [f"{which}, with {prompt}{tokens(self.new_tokens, 'new')}:"] + [
            f"  {name:8}{short(x.macs):>8} MACs" + ("" if x.cycles is None else f"{short(x.cycles):>10} cycles")
            for name, x in parts.items()
        ]


class Meter(Counting):
    """Watches the steps of one batch of requests, and adds their work to a tally, which also sees every event."""

    def __init__(self, tally: "Tally") -> None:
        self.tally, self._is_prefill, self._step = tally, True, Counter[str]()

    def __call__(self, event: Event) -> None:
        self.tally(event, ends_samples=False)
        if event.step.result is not None:
            macs, cycles = self.tally.work_of(event)
            self._step.update(macs=macs, cycles=cycles or 0, untimed=cycles is None)

    def known_bits(self, layer: str) -> int:
        return self.tally.known_bits(layer)

    def saw(self, inputs: Sequence[Array]) -> None:
        self.tally.saw(inputs)

    def finish_step(self, going: int, rows: int, prompt_tokens: int) -> None:
        """Of the batch's rows, only those that have not ended count."""
        phase, step = "prefill" if self._is_prefill else "decode", self._step
        sums = {f"{phase}.{key}": step[key] * going // rows for key in ("macs", "cycles")}
        sums |= {"new_tokens": going, "untimed": step["untimed"]}
        if self._is_prefill:
            sums |= {"requests": rows, "prompt_tokens": rows * prompt_tokens}
        self.tally.add_to_requests(sums)
        self._is_prefill, self._step = False, Counter()
