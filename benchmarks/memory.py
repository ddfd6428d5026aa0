"""The peak memory of a process that builds a Llama of a billion parameters, compiles it and scores 512 tokens.

The float model stays in memory throughout. It has the shape of Llama-3.2-1B, and random weights.
"""

import argparse
import resource
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import hwsim
from benchmarks.tables import print_table
from hwsim.models.dataset import Dataset
from hwsim.models.perplexity import perplexity

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
LAYERS, TOKENS = 16, 512


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=parser.parse_args().layers, **SHAPE)).eval()
    weights = sum(x.nbytes for x in model.parameters())
    calibration, text = torch.randint(SHAPE["vocab_size"], (2, 1, TOKENS))
    peaks = {"Building the float model": peak_bytes()}
    sim = hwsim.compile(model, "int8-llm", calibration=[calibration])
    peaks["Compiling it for `int8-llm`"] = peak_bytes()
    perplexity(sim, Dataset.from_arrays(text.numpy()))
    peaks[f"Scoring {TOKENS} tokens"] = peak_bytes()
    rows = [[stage, f"{peak / 1e9:.2f}", f"{peak / weights:.2f}"] for stage, peak in peaks.items()]
    print_table(["Llama, 1B parameters", "Peak GB so far", "Times the float32 weights"], rows)


if __name__ == "__main__":
    main()
