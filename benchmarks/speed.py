"""hwsim beside ONNX Runtime's static int8 inference and torch float32, in the same run and on the same threads."""

import argparse
import hashlib
import tempfile
import timeit
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quant_pre_process

import hwsim
from benchmarks.common import in_turns, median_seconds
from benchmarks.machine import has_vnni
from benchmarks.names import RESNET, RESNET_50, VIT
from benchmarks.tables import print_table
from hwsim.cli.preparation import use_threads
from hwsim.compiler import compressed
from hwsim.frontend.capture import Capture
from hwsim.models.outputs import logits_of
from hwsim.models.sources import load_model
from hwsim.models.zoo import BUILTIN, load_digits
from tests.support.onnx_models import exported, quantized

SIZE = 1024
SATURATING = ("int8", {"accumulator.bits": 16})
DATAPATHS = {
    "exact int8": ("int8", {}),
    "saturating to 16 bits after every product": SATURATING,
    "`gemmini-os`": ("gemmini-os", {}),
    "products truncated by 4 bits": ("int8", {"product.drop_bits": 4}),
}
IMAGES = torch.randn(16, 3, 224, 224, generator=torch.Generator().manual_seed(0))
MOBILENET = "MobileNetV2"
# The model, the operators that ONNX Runtime is fastest at quantizing (None for all), and the rounds.
BESIDE_ONNX_RUNTIME = {
    "ResNet-18": (RESNET, None, 9),
    "ResNet-50": (RESNET_50, None, 5),
    "ViT-B": (VIT, ["MatMul", "Gemm", "Conv"], 3),
    "MobileNetV2": (MOBILENET, None, 9),
}
BESIDE_TORCH = {
    "ResNet-18, saturating 16-bit accumulator": (RESNET, SATURATING, 5),
    "ResNet-18 on `h100-fp8`": (RESNET, ("h100-fp8", {}), 3),
    "ViT-B on `int8-only`": (VIT, ("int8-only", {}), 3),
    "`digits-vit` on `int8`": ("digits-vit", ("int8", {}), 31),
}


def matmul(kernels: str) -> None:
    a, b = np.random.default_rng(0).integers(-128, 128, (2, SIZE, SIZE), np.int8)
    floats = torch.tensor(a).float(), torch.tensor(b).float()
    rows = []
    for name, description in DATAPATHS.items():
        chip = hwsim.accelerator(*description, kernels=kernels)
        peer, own, peer_2, own_2 = in_turns(partial(torch.matmul, *floats), lambda on=chip: on.matmul(a, b).values, 15)
        ratios = peer / own, peer_2 / own_2, own / own_2, peer / peer_2
        rows.append([name, f"{chip.matmul(a, b).overflows:,}", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(
        [
            "`chip.matmul`, 1024³",
            "Overflows",
            "Times torch's speed, 1 thread",
            "2 threads",
            "Gain from a second thread",
            "torch's gain",
        ],
        rows,
    )


def scoreboard(kernels: str) -> None:
    chip, rows = hwsim.accelerator("int8", kernels=kernels), []
    for dtype in (np.int64, np.int32):
        a, b = np.random.default_rng(0).integers(-128, 128, (2, 16, 16), dtype)
        jobs = partial(np.matmul, a, b), lambda a=a, b=b: chip.matmul(a, b).values
        peer, own = median_seconds([partial(timeit.timeit, job, number=1000) for job in jobs], 15)
        rows.append([np.dtype(dtype).name, f"{own * 1000:.0f}", f"{own / peer:.0f}"])
    print_table(["`chip.matmul`, 16³, on", "Microseconds", "Times numpy's time"], rows)


def mobilenet(x: torch.Tensor) -> torch.nn.Module:
    """With random weights. BatchNorm takes x's statistics, or the activations would die out."""
    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(x)
    return model.eval()


@cache
def captured(name: str) -> tuple[torch.nn.Module, torch.Tensor, Capture]:
    """The float model, a batch for it, and its capture."""
    x = torch.from_numpy(load_digits("test")[0][: len(IMAGES)]) if name in BUILTIN else IMAGES
    model = mobilenet(x) if name == MOBILENET else load_model(name).module
    return model, x, Capture(model, [x])


def static_int8(model: torch.nn.Module, x: torch.Tensor, operators: list[str] | None) -> bytes:
    """uint8 activations by int8 weights, which VNNI multiplies directly, after the optimizations that it advises."""
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder, "optimized.onnx")
        quant_pre_process(exported(model, {"x": x[:2]}, opset=20), optimized, skip_symbolic_shape=True)
        graph = onnx.load(optimized)
    graph = quantized(graph, [{"x": x[:2].numpy()}], "QDQ", per_channel=True, op_types_to_quantize=operators)
    return graph.SerializeToString()


def on_onnx_runtime(graph: bytes, x: torch.Tensor, threads: int) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Its threads may spin between operators, but not into the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {"x": x.numpy()})


def equal_hashes(sim: hwsim.Simulation, x: torch.Tensor) -> list[str]:
    """A hash of the outputs and of every count in the report, on one thread and on two. They must be equal."""
    found = []
    for threads in (1, 2):
        use_threads(threads)
        sim.reset()
        found.append(hashlib.sha256(logits_of(sim(x)).tobytes() + repr(sim.report().to_dict()).encode()).hexdigest())
    if found[0] != found[1]:
        raise SystemExit(f"a second thread changes the outputs or the counts of {sim}")
    return [digest[:8] for digest in found]


@torch.no_grad()
def networks(kernels: str) -> None:
    rows = []
    for title, (name, operators, rounds) in BESIDE_ONNX_RUNTIME.items():
        model, x, capture = captured(name)
        sim, graph = compressed(capture, hwsim.accelerator(kernels=kernels), ()), static_int8(model, x, operators)
        calls = []
        for threads in (1, 2):
            calls += partial(use_threads, threads), partial(sim, x), on_onnx_runtime(graph, x, threads)
            calls.append(partial(model, x))
        seconds = np.reshape(median_seconds(calls, rounds), (2, 4))[:, 1:]
        gains = ["", ""], [f"{gain:.2f}" for gain in seconds[0, :2] / seconds[1, :2]]
        for threads, times, gain, digest in zip("12", seconds, gains, equal_hashes(sim, x), strict=True):
            figures = *(f"{1e3 * each:,.0f}" for each in times), *(f"{ratio:.2f}" for ratio in times[0] / times[1:])
            rows.append([title, threads, *figures, *gain, digest, "yes" if has_vnni() else "no"])
    print_table(
        [
            "Batch of 16 on `int8`",
            "Threads",
            "hwsim, ms",
            "ONNX Runtime, ms",
            "torch, ms",
            "Times ONNX Runtime's time",
            "Times torch's time",
            "hwsim's gain",
            "ONNX Runtime's gain",
            "Hash of outputs and counts",
            "VNNI",
        ],
        rows,
    )


@torch.no_grad()
def other_networks(kernels: str) -> None:
    rows = []
    for title, (name, description, rounds) in BESIDE_TORCH.items():
        model, x, capture = captured(name)
        sim = compressed(capture, hwsim.accelerator(*description, kernels=kernels), ())
        peer, own, peer_2, own_2 = in_turns(partial(model, x), partial(sim, x), rounds)
        ratios = (f"{ratio:.2f}" for ratio in (own / peer, own_2 / peer_2, own / own_2))
        rows.append([title, *ratios, equal_hashes(sim, x)[0]])
    print_table(
        ["Batch of 16", "Times torch's time, 1 thread", "2 threads", "Gain from a second thread", "Hash on both"], rows
    )


PARTS = {part.__name__: part for part in (networks, other_networks, matmul, scoreboard)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all unless given")
    parser.add_argument("--kernels", default="vector")
    given = parser.parse_args()
    for part in given.parts or PARTS:
        PARTS[part](given.kernels)
