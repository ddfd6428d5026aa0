"""What comparing the captured graph with the model adds to compiling ResNet-18, in CPU time on one thread."""

import statistics
import time
from unittest.mock import patch

import torch

import hwsim
from benchmarks.tables import print_table
from hwsim.frontend import capture
from hwsim.models.resnet import ResNet

ROUNDS = 3


def main() -> None:
    torch.set_num_threads(1)
    hwsim.set_threads(1)
    model, rows = ResNet().eval(), []
    for samples in (8, 64):
        batches, times = torch.randn(samples, 3, 224, 224).split(8), []
        for _ in range(ROUNDS):
            times.append(_compile_seconds(model, batches))
        rest, check = (statistics.median(column) for column in zip(*times, strict=True))
        rows.append([str(samples), f"{rest:.2f}", f"{check:.2f}", f"{check / rest:.1%}"])
    print_table(["Calibration images", "CPU seconds without the check", "The check", "Added"], rows)


def _compile_seconds(model: torch.nn.Module, batches: tuple[torch.Tensor, ...]) -> tuple[float, float]:
    """(all but the check, the check)."""
    checked, spent = capture._checked, []

    def timed(*arguments: object) -> object:
        began = time.process_time()
        result = checked(*arguments)  # type: ignore[arg-type]
        spent.append(time.process_time() - began)
        return result

    with patch.object(capture, "_checked", timed):
        began = time.process_time()
        hwsim.compile(model, "int8", batches)
    return time.process_time() - began - sum(spent), sum(spent)


if __name__ == "__main__":
    main()
