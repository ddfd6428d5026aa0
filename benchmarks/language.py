"""SmolLM2-135M on WikiText-2: perplexity, KL divergence and next-token agreement on several accelerators."""

import argparse
import time
from pathlib import Path

import torch

import hwsim
from benchmarks.names import SMOLLM
from benchmarks.tables import print_table
from hwsim.cli.terminal import progress, tell
from hwsim.compiler import compressed
from hwsim.frontend.capture import Capture
from hwsim.graph.tables import share
from hwsim.models.corpus import WINDOW, open_corpus
from hwsim.models.perplexity import perplexity
from hwsim.models.sources import load_model

FOUR_BITS = {"layers.kind:linear.weights.format": "int4", "layers.kind:linear.weights.granularity": 64}
# The preset, its changes and the methods.
ROWS = {
    "w8a8": ("int8-llm", {}, []),
    "w8a8-smoothquant": ("int8-llm", {}, ["smoothquant"]),
    "w4a8": ("int8-llm", FOUR_BITS, []),
    "w4a8-gptq": ("int8-llm", FOUR_BITS, ["gptq"]),
    "mxfp8": ("mxfp8", {}, []),
    "mxfp4": ("mxfp8", {"inputs.format": "mxfp4", "weights.format": "mxfp4"}, []),
    "h100-fp8": ("h100-fp8", {}, []),
}
PROMPT_TOKENS = NEW_TOKENS = 16


def decodes_alike(sim: hwsim.Simulation, prompt: torch.Tensor) -> bool:
    """Whether each step with the cache gives the logits of one pass over the whole text, to the bit."""
    logits, cache = sim.step(prompt)
    steps, text = [logits], prompt
    for _ in range(NEW_TOKENS):
        text = torch.cat([text, logits.argmax(-1)], 1)
        logits, cache = sim.step(text[:, -1:], cache)
        steps.append(logits)
    return torch.equal(torch.cat(steps, 1), sim.step(text, logits_to_keep=len(steps))[0])


def figure(x: float | None, style: str) -> str:
    return "not finite" if x is None else format(x, style)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a folder that holds wikitext2-test.txt and wikitext2-valid.txt")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--context", type=int, default=WINDOW, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--calibration-windows", type=int, default=16)
    given = parser.parse_args()

    model = load_model(given.model)
    data, calibration = (
        open_corpus(given.text / f"wikitext2-{split}.txt", model.tokenizer, given.context).take(count)
        for split, count in (("test", given.windows), ("valid", given.calibration_windows))
    )
    prompt = torch.from_numpy(next(data.batches(1))[0]["input_ids"][:, :PROMPT_TOKENS])
    capture, rows = Capture(model.module, calibration.batches(1)), []
    capture.keep_batches()
    for name in given.rows:
        (preset, changes, methods), began = ROWS[name], time.perf_counter()
        sim = compressed(capture.copy() if methods else capture, hwsim.accelerator(preset, changes), methods, progress)
        compiling = time.perf_counter() - began
        with progress(name, len(data)) as advance:
            scores = perplexity(sim, data, model.module, advance)
        exact, found = scores.float_model, scores.simulated
        if not rows:
            rows.append(["float", f"{exact.perplexity:.2f}", "", "", "", "", "", f"{exact.seconds:.0f}"])
        rows.append(
            [
                name,
                figure(found.perplexity, ".2f"),
                figure(found.perplexity and found.perplexity / exact.perplexity - 1, "+.1%"),
                figure(scores.kl_divergence, ".4f"),
                share(scores.agreement),
                "yes" if decodes_alike(sim, prompt) else "no",
                f"{compiling:.0f}",
                f"{found.seconds:.0f}",
            ]
        )
        tell("  ".join(rows[-1]))
        del sim
    headings = ["perplexity", "change", "KL", "agreement", "cache exact", "compile s", "run s"]
    print_table([f"{scores.tokens:,} tokens", *headings], rows)


if __name__ == "__main__":
    main()
