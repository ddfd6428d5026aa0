"""Run every benchmark, or the named ones, each in a process of its own, and print their tables as Markdown."""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

# The arguments of each run. One in capitals is a folder of real data.
RUNS: dict[str, list[list[str]]] = {
    "speed": [[]],
    "fingerprints": [[]],
    "startup": [[]],
    "source_check": [[]],
    "scaling": [["PHOTOS", "TEXT"]],
    "formats": [[]],
    "datapaths": [[]],
    "pe": [[]],
    "dumps": [[]],
    "identify": [["TENSOR_CORES"]],
    "rtl": [["PHOTOS"]],
    "accuracy": [["PHOTOS"]],
    "format_accuracy": [["PHOTOS"]],
    "pt2e": [["PHOTOS"]],
    "analog_speed": [[]],
    "analog_ir_drop": [[]],
    "analog_accuracy": [["PHOTOS", "adc"], ["PHOTOS", "drift"]],
    "torch_ao": [["PHOTOS"]],
    "onnx_models": [["PHOTOS"]],
    "integer_only": [["DATA"]],
    "reconstruction": [["PHOTOS"]],
    "training": [[]],
    "pruning": [[]],
    "language": [["TEXT"]],
    "language_speed": [[]],
    "sweep": [["PHOTOS"]],
    "size": [["PHOTOS"]],
}
_INSIDE_DATA = {"PHOTOS": "photos", "TENSOR_CORES": "tensor-cores", "TEXT": "text"}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(RUNS)}")
    parser.add_argument("--data", type=Path, help="a folder that holds photos/, tensor-cores/ and text/")
    for name in _INSIDE_DATA.values():
        parser.add_argument(f"--{name}", type=Path, help="that folder, if it lies elsewhere")
    given = parser.parse_args(arguments)
    if unknown := [name for name in given.names if name not in RUNS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(RUNS)}")
    folders = {"DATA": given.data} | {
        key: getattr(given, key.lower()) or (given.data and given.data / name) for key, name in _INSIDE_DATA.items()
    }
    unfinished = []
    for name in given.names or RUNS:
        for words in RUNS[name]:
            print(f"## {shlex.join(['python', '-m', f'benchmarks.{name}', *words])}\n", flush=True)
            if missing := [
                word for word in words if word in folders and not (folders[word] and folders[word].is_dir())
            ]:
                unfinished.append(f"{name} (no folder for {missing[0]}; see --data)")
            elif subprocess.run(
                [sys.executable, "-m", f"benchmarks.{name}", *(str(folders.get(word, word)) for word in words)]
            ).returncode:
                unfinished.append(f"{name} (failed)")
    if unfinished:
        print("Not measured:", *dict.fromkeys(unfinished), sep="\n  ", file=sys.stderr)
    return int(bool(unfinished))


if __name__ == "__main__":
    sys.exit(main())
