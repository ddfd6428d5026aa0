"""A language model on `int8-llm`: speed beside torch float32, and the memory of compiling."""

import argparse
import inspect
import os
import subprocess
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Cache

import hwsim
from benchmarks.common import median_seconds
from benchmarks.names import SMOLLM
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads
from hwsim.formats import QTensor

PROMPT_TOKENS, NEW_TOKENS = 512, 8


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def text(model: Any, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))


def compiled(model: Any) -> Any:
    return hwsim.compile(model, "int8-llm", [text(model, PROMPT_TOKENS)])


@torch.no_grad()
def speed(model: Any, sim: Any) -> None:
    prompt, new = text(model, PROMPT_TOKENS + NEW_TOKENS).split(PROMPT_TOKENS, 1)
    # transformers has renamed it.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    float_cache = next(x for x in model(prompt, logits_to_keep=1).values() if isinstance(x, Cache))
    own_cache = sim.step(prompt)[1]

    def decode_in_float() -> None:
        for token in new.split(1, 1):
            model(token, **{keyword: float_cache})
        float_cache.crop(-NEW_TOKENS)

    def decode() -> None:
        cache = own_cache
        for token in new.split(1, 1):
            cache = sim.step(token, cache)[1]

    jobs = [
        (f"prefill of {PROMPT_TOKENS} tokens", lambda: model(prompt, logits_to_keep=1), lambda: sim.step(prompt), 1, 3),
        ("each token after those", decode_in_float, decode, NEW_TOKENS, 5),
    ]
    rows = []
    for job, in_float, simulated, steps, rounds in jobs:
        for threads in (1, 2):
            use_threads(threads)
            peer, own = (1000 * seconds / steps for seconds in median_seconds([in_float, simulated], rounds))
            rows.append([job, str(threads), f"{own:,.0f}", f"{peer:,.0f}", f"{own / peer:.2f}"])
    print_table(["SmolLM2 on `int8-llm`", "Threads", "hwsim, ms", "torch, ms", "Times torch's time"], rows)


def peak_bytes_of_compiling(name: str) -> int:
    """Of a whole process, with its imports and the float model."""
    process = subprocess.Popen([sys.executable, "-m", "benchmarks.language_speed", name, "--only-compile"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("compiling failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory(model: Any, sim: Any, peak: int) -> None:
    floats = sum(x.nbytes for x in model.parameters())
    codes = sum(b.stored.nbytes for node in sim.program.layers if isinstance(b := node.args[1], QTensor))
    row = [f"{size / 1e9:.2f}" for size in (floats, codes, peak)]
    print_table(["Float model, GB", "Its codes, GB", "Peak of compiling, GB"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--only-compile", action="store_true", help="the process whose memory is measured")
    options = parser.parse_args()
    if options.only_compile:
        compiled(load(options.model))
        return
    # First, since a child's peak starts at the size of its parent.
    peak = peak_bytes_of_compiling(options.model)
    model = load(options.model)
    sim = compiled(model)
    speed(model, sim)
    memory(model, sim, peak)


if __name__ == "__main__":
    main()
