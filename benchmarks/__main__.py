"""Run the benchmarks, each in a process of its own, and print their tables as Markdown."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.tables import DOCS, write_tables

# Each benchmark, with the folders of real data that it takes. Timings run one at a time, and need an idle machine.
TIMINGS: dict[str, list[str]] = {
    "machine": [],
    "speed": [],
    "language_speed": [],
    "startup": [],
    "datapaths": [],
    "vendors": [],
    "analog_speed": [],
    "pe": [],
    "formats": [],
    "dumps": [],
    "sweep": ["photos"],
    "designs": ["photos"],
    "faults": ["photos"],
    "scaling": ["photos", "text"],
}
# These measure no wall time, so they run side by side, on one thread each. The longest start first.
RESULTS: dict[str, list[str]] = {
    "survey": [],
    "tasks": ["photos"],
    "accuracy": ["photos", "text"],
    "language": ["text"],
    "analog_accuracy": ["photos"],
    "reconstruction": ["photos"],
    "rtl": ["photos"],
    "scalesim": [],
    "rtl_faults": [],
    "identify": ["tensor-cores"],
    "training": [],
    "pt2e": ["photos"],
    "onnx_models": ["photos"],
    "torch_ao": ["photos"],
    "tflite_models": ["photos", "models"],
    "memory": [],
    "pruning": [],
    "size": ["photos"],
    "runtimes": [],
    "source_check": [],
    "analog_ir_drop": [],
}
RUNS = TIMINGS | RESULTS
GROUPS = {"timings": TIMINGS, "results": RESULTS}
_FOLDERS = "models", "photos", "tensor-cores", "text"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}


def run(name: str, folders: dict[str, Path | None]) -> tuple[str, str | None]:
    """What the benchmark printed, under a title with its time, and its failure if it had one."""
    if missing := [key for key in RUNS[name] if not (folders[key] and folders[key].is_dir())]:
        return "", f"{name} has no folder of {missing[0]}; see --data"
    command = [sys.executable, "-m", f"benchmarks.{name}", *(folders[key] for key in RUNS[name])]
    environment = os.environ | {"PYTHONUTF8": "1"} | (_ONE_THREAD if name in RESULTS else {})
    began = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", env=environment)
    title = f"## {name}, {time.perf_counter() - began:.0f} seconds"
    return f"{title}\n\n{done.stdout}", f"{name} failed" if done.returncode else None


def run_all(names: set[str], folders: dict[str, Path | None], jobs: int) -> Iterator[tuple[str, str | None]]:
    yield from (run(name, folders) for name in TIMINGS if name in names)
    pool = ThreadPoolExecutor(jobs)
    try:
        for future in as_completed([pool.submit(run, name, folders) for name in RESULTS if name in names]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not start the next ones.


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"timings, results, or some of {', '.join(RUNS)}; all unless given")
    parser.add_argument("--write", action="store_true", help="also replace the manual's tables")
    parser.add_argument("--jobs", type=int, default=2, help="how many of the results run at once")
    parser.add_argument("--data", type=Path, help="a folder that holds models/, photos/, tensor-cores/ and text/")
    for key in _FOLDERS:
        parser.add_argument(f"--{key}", dest=key, type=Path, help="that folder, if it lies elsewhere")
    given = parser.parse_args(arguments)
    names = {name for word in given.names or GROUPS for name in GROUPS.get(word, [word])}
    if unknown := sorted(names - set(RUNS)):
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(GROUPS | RUNS)}")
    folders = {key: getattr(given, key) or (given.data and given.data / key) for key in _FOLDERS}
    failures = []
    for printed, failure in run_all(names, folders, given.jobs):
        print(printed, end="", flush=True)
        homeless = write_tables(printed, DOCS) if given.write else []
        failures += filter(None, [failure, *(f"the manual needs exactly one table headed {key}" for key in homeless)])
    if failures:
        print("Unfinished:", *failures, sep="\n  ", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
