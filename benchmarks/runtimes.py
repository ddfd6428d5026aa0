"""Single operations on the runtimes' presets, beside the runtimes' own kernels."""

import numpy as np

from benchmarks.tables import print_table
from tests.support import tflite_operators
from tests.support.runtimes import OPERATIONS, PRESETS, draw, for_preset, in_hwsim, in_runtime

SEEDS = 8
TFLITE_OUTPUTS, TFLITE_SIZE = 1_000_000, 5000


def differences(preset: str, operation: str, seed: int) -> np.ndarray:
    case = for_preset(preset, draw(operation, np.random.default_rng(seed), size=4))
    if preset == "onnxruntime" and operation.startswith("linear") and seed % 2:
        case.constants["bias_codes"][:] = 0  # For QLinearMatMul.
    return (in_hwsim(preset, case) != in_runtime(preset, case)).ravel()


def tflite_row(name: str) -> list[str]:
    counts = {}
    for kind in tflite_operators.OPERATORS[name][1]:
        operators = outputs = differing = 0
        while outputs < TFLITE_OUTPUTS:
            found, expected = tflite_operators.both(name, kind, operators, TFLITE_SIZE)
            operators, outputs, differing = operators + 1, outputs + found.size, differing + (found != expected).sum()
        counts[kind] = operators, outputs, differing
    return [name, ", ".join(counts), *(f"{sum(column):,}" for column in zip(*counts.values(), strict=True))]


def main() -> None:
    rows = []
    for operation in OPERATIONS:
        found = [np.concatenate([differences(preset, operation, seed) for seed in range(SEEDS)]) for preset in PRESETS]
        rows.append([operation.replace("_", " "), f"{min(map(len, found)):,}", *(f"{x.sum():,}" for x in found)])
    print_table(["Operation", "Outputs", "Differing on `qnnpack`", "`fbgemm`", "`x86`", "`onnxruntime`"], rows)
    rows = [tflite_row(name) for name in tflite_operators.OPERATORS]
    print_table(["TFLite's operator", "Types", "Random operators", "Outputs", "Differing from LiteRT"], rows)


if __name__ == "__main__":
    main()
