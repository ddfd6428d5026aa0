"""Compile a tiny model of every architecture that transformers lists, and compare it with its float self at 16 bits."""

import argparse
import fnmatch
import gc
import json
import multiprocessing
import os
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers

import hwsim
from benchmarks.architectures import TASKS, build, inputs_for, listed
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads
from hwsim.errors import first_line
from hwsim.io.writing import replacing

# The headroom keeps the steps of generation, which calibration has not seen, from being clipped.
HEADROOM = 2
MOST_ERROR = 0.03
"""The largest error of any output, as a share of how much that output differs between two inputs."""
_CPU_SECONDS, _MEMORY_BYTES = 240, 8 << 30
_NEW_TOKENS = 3


class Outcome(StrEnum):
    NOT_BUILT = "not built"
    NOT_EXPORTED = "not exported"
    FOLLOWS = "follows"
    SENSITIVE = "needs 24 bits"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"


Result = tuple[Outcome, str]


def _error(found: torch.Tensor, expected: torch.Tensor, other: torch.Tensor) -> float:
    """`other` is float's result for other inputs. Infinities, and the huge numbers that stand for them, must match."""
    is_number = expected.abs() < 1e30
    if found.shape != expected.shape or (is_number != (found.abs() < 1e30)).any():
        return torch.inf
    change = (expected - other)[is_number & (other.abs() < 1e30)].norm()
    return float((found - expected)[is_number].norm() / (change or expected[is_number].norm() or 1))


def _floats(output: Any) -> dict[str, torch.Tensor]:
    return {key: x for key, x in output.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}


def _chip(bits: int) -> hwsim.Accelerator:
    operands = {"format": f"int{bits}", "calibration": "minmax"}
    activations = operands | {"headroom": HEADROOM}
    return hwsim.accelerator(
        "int8", {"accumulator.bits": 2 * bits + 16, "weights": operands, "inputs": activations, "outputs": activations}
    )


def _compared(name: str, model: Any, bits: int = 16) -> Result:
    """The graph is traced on other inputs than it is tried on. Both calibrate it, since clipping is no fault."""
    example, inputs, others = (inputs_for(name, model, samples) for samples in (4, 3, 3))
    sim = hwsim.compile(model, _chip(bits), [example, inputs])
    found, expected, other = (_floats(x) for x in (sim(**inputs), model(**inputs), model(**others)))
    errors = {key: _error(x, expected[key], other[key]) for key, x in found.items()}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > MOST_ERROR or found.keys().isdisjoint(["logits", next(iter(expected))]):
        return Outcome.WRONG, f"{worst} is off by {errors[worst]:.2%}"
    if name.startswith("language/") and not _generates_greedily(sim, model, inputs["input_ids"][:1]):
        return Outcome.WRONG, "it generates tokens that float does not rank first"
    return Outcome.FOLLOWS, f"{worst} is off by {errors[worst]:.2%}"


def _generates_greedily(sim: Any, model: Any, prompt: torch.Tensor) -> bool:
    """Whether each new token is float's best after the ones before it, or all but ties with that."""
    ids = sim.generate(prompt, max_new_tokens=_NEW_TOKENS, forced_eos_token_id=None)
    logits = (model(input_ids=ids[:, :n]).logits[0, -1] for n in range(prompt.shape[1], ids.shape[1]))
    return all(
        x.max() - x[token] <= MOST_ERROR * x.std() for x, token in zip(logits, ids[0, prompt.shape[1] :], strict=True)
    )


def _with_hwsim(name: str, model: Any) -> Result:
    try:
        outcome, detail = _compared(name, model)
        is_only_noise = outcome is Outcome.WRONG and _compared(name, model, 24)[0] is Outcome.FOLLOWS
        return Outcome.SENSITIVE if is_only_noise else outcome, detail
    except hwsim.HwsimError as error:
        return Outcome.REFUSED, str(error)


def _with_torch_export(name: str, model: Any) -> Result:
    """The easiest case: fixed shapes, and no cache among the outputs."""
    options = {"use_cache": False} if model.can_generate() else {}
    torch.export.export(model, (), inputs_for(name, model, 2) | options, strict=False)
    return Outcome.FOLLOWS, ""


def _child(name: str, trial: Callable[[str, Any], Result], pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for stream in (sys.stdout, sys.stderr):  # A failed export prints whole graphs.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    failure = Outcome.NOT_BUILT
    try:
        model, failure = build(name), Outcome.CRASHED
        with torch.no_grad():
            pipe.send(trial(name, model))
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        pipe.send(
            (failure, f"{type(error).__name__}: {first_line(error)} ({Path(where.filename).name}:{where.lineno})")
        )


def _forked(name: str, trial: Callable[[str, Any], Result]) -> Result:
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_child, args=(name, trial, writer))
    child.start()
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        child.join()
        return Outcome.CRASHED, signal.strsignal(abs(child.exitcode))
    finally:
        child.join()


def surveyed(name: str) -> dict[str, Any]:
    before = os.times()
    outcome, detail = _forked(name, _with_hwsim)
    if outcome is Outcome.REFUSED and _forked(name, _with_torch_export)[0] is not Outcome.FOLLOWS:
        outcome = Outcome.NOT_EXPORTED
    seconds = sum(os.times()[2:4]) - sum(before[2:4])
    return {"outcome": outcome, "detail": detail, "cpu_seconds": round(seconds, 1)}


def _warm_up() -> None:
    """Load once what every child would load. Forking is safe only while no library has started threads."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    use_threads(1)
    with torch.no_grad():
        _compared("language/gpt2", build("language/gpt2"))
    gc.freeze()


def print_tables(results: dict[str, dict[str, Any]]) -> None:
    rows = []
    for task in (*TASKS, "all"):
        counts = Counter(x["outcome"] for name, x in results.items() if task in ("all", name.partition("/")[0]))
        exported = counts.total() - counts[Outcome.NOT_BUILT] - counts[Outcome.NOT_EXPORTED]
        share = f"{counts[Outcome.FOLLOWS] / exported:.0%}" if exported else ""
        rows.append([task, str(counts.total()), *(str(counts[outcome]) for outcome in Outcome), share])
    print_table(
        [
            "Task",
            "Listed",
            "Not built",
            "Not exported",
            "Follow float",
            "Need 24 bits",
            "Refused",
            "Wrong",
            "Crashed",
            "Share",
        ],
        rows,
    )
    others = [(outcome, [name for name, x in results.items() if x["outcome"] == outcome]) for outcome in Outcome]
    rows = [[outcome, ", ".join(names)] for outcome, names in others if names and outcome is not Outcome.FOLLOWS]
    print_table(["Outcome", "Architectures"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns such as 'detection/*' or '*/t5'")
    parser.add_argument(
        "--results", type=Path, help="a JSON file that keeps each result; those in it are not run again"
    )
    parser.add_argument("--again", nargs="+", default=[], choices=list(Outcome), help="run these outcomes again")
    given = parser.parse_args()
    names = [name for name in listed() if any(map(partial(fnmatch.fnmatch, name), given.names))]
    if not names:
        parser.error(f"no architecture matches; names begin with {', '.join(TASKS)}, and a slash")
    results = json.loads(given.results.read_bytes()) if given.results and given.results.exists() else {}
    waiting = [name for name in names if name not in results or results[name]["outcome"] in given.again]
    if waiting:
        _warm_up()
    for name in waiting:
        results[name] = surveyed(name)
        print(name, *results[name].values(), sep="  ", file=sys.stderr, flush=True)
        if given.results:
            with replacing(given.results) as path:
                path.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print_tables({name: results[name] for name in names})


if __name__ == "__main__":
    main()
