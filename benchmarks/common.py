"""What the benchmarks share."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hwsim.cli.preparation import use_threads
from hwsim.models.data import Dataset, open_dataset
from hwsim.models.sources import LoadedModel


def photos_folder(description: str | None) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("photos", type=Path, help="a folder that holds eval/ and calibration/")
    return parser.parse_args().photos


def open_photos(folder: Path, model: LoadedModel) -> tuple[Dataset, Dataset]:
    """(calibration, evaluation)."""
    return open_dataset(folder / "calibration", model.preprocess), open_dataset(folder / "eval", model.preprocess)


def median_seconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The calls take turns, so that a noisy moment falls on all of them. The first round only warms up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, own in zip(calls, times, strict=True):
            time.sleep(0.02)  # torch's threads spin for a while after their work.
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own[1:]) for own in times]


def in_turns(peer: Callable[[], object], own: Callable[[], object], rounds: int) -> list[float]:
    """The seconds of both on one thread, and then on two. All four take turns."""
    calls = [call for threads in (1, 2) for job in (peer, own) for call in (partial(use_threads, threads), job)]
    return median_seconds(calls, rounds)[1::2]
