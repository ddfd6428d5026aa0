"""Single operations on the four runtime presets, beside the runtimes' own kernels."""

import numpy as np

from benchmarks.tables import print_table
from tests.support.runtimes import OPERATIONS, PRESETS, draw, for_preset, in_hwsim, in_runtime

SEEDS = 8


def differences(preset: str, operation: str, seed: int) -> np.ndarray:
    case = for_preset(preset, draw(operation, np.random.default_rng(seed), size=4))
    if preset == "onnxruntime" and operation.startswith("linear") and seed % 2:
        case.constants["bias_codes"][:] = 0  # For QLinearMatMul.
    return (in_hwsim(preset, case) != in_runtime(preset, case)).ravel()


def main() -> None:
    rows = []
    for operation in OPERATIONS:
        found = [np.concatenate([differences(preset, operation, seed) for seed in range(SEEDS)]) for preset in PRESETS]
        rows.append([operation.replace("_", " "), f"{min(map(len, found)):,}", *(f"{x.sum():,}" for x in found)])
    print_table(["Operation", "Outputs", "Differing on `qnnpack`", "`fbgemm`", "`x86`", "`onnxruntime`"], rows)


if __name__ == "__main__":
    main()
