"""SmolLM2-135M on WikiText-2: perplexity, KL divergence and next-token agreement on several accelerators."""

import argparse
from pathlib import Path
from typing import Any

import torch

import hwsim
from benchmarks.names import SMOLLM
from benchmarks.tables import print_table
from hwsim.cli.terminal import progress
from hwsim.compiler import compressed
from hwsim.frontend.capture import Capture
from hwsim.models.corpus import WINDOW, open_corpus
from hwsim.models.perplexity import perplexity
from hwsim.models.sources import load_model

FOUR_BITS = {"layers.kind:linear.weights.format": "int4", "layers.kind:linear.weights.granularity": 64}
# The preset, its changes and the methods.
ROWS = {
    "`int8-llm`": ("int8-llm", {}, []),
    "with `smoothquant`": ("int8-llm", {}, ["smoothquant"]),
    "`int8-llm`, int4 weights in groups of 64": ("int8-llm", FOUR_BITS, []),
    "with `gptq`": ("int8-llm", FOUR_BITS, ["gptq"]),
    "`h100-fp8`": ("h100-fp8", {}, []),
    "`mxfp8`": ("mxfp8", {}, []),
    "MXFP4 for both operands": ("mxfp8", {"inputs.format": "mxfp4", "weights.format": "mxfp4"}, []),
}
PROMPT_TOKENS = NEW_TOKENS = 16


class Remembering(torch.nn.Module):
    """A float model that runs each window only once."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.outputs = model, dict[bytes, Any]()

    def forward(self, ids: torch.Tensor, **options: Any) -> Any:
        if (key := ids.numpy().tobytes()) not in self.outputs:
            self.outputs[key] = self.model(ids, **options)
        return self.outputs[key]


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
    capture, in_float, rows = Capture(model.module, calibration.batches(1)), Remembering(model.module), []
    capture.keep_batches()
    for name, (preset, changes, methods) in ROWS.items():
        sim = compressed(capture.copy() if methods else capture, hwsim.accelerator(preset, changes), methods, progress)
        with progress(name, len(data)) as advance:
            scores = perplexity(sim, data, in_float, advance)
        exact, found = scores.float_model.perplexity, scores.simulated.perplexity
        rows.append(
            [
                name,
                figure(found, ".2f"),
                figure(found and found / exact - 1, "+,.1%"),
                figure(scores.kl_divergence, ".3f"),
                figure(scores.agreement, ".1%"),
                "yes" if decodes_alike(sim, prompt) else "no",
            ]
        )
        del sim
    print_table(
        ["Hardware", "Perplexity", "Change", "KL", "Agreement", "Cache gives the same logits"],
        [["float32", f"{exact:.2f}", "", "", "", ""], *rows],
    )


if __name__ == "__main__":
    main()
