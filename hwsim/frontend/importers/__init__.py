"""Models that were quantized elsewhere, rewritten as modules that torch.export can capture."""

from typing import Any


def imported(model: Any, example: Any) -> Any:
    """The model with `frontend.quantizers` in place of its own; the model itself if no importer takes it.

    `example` is what `compile` was given as one, or its first calibration batch; it may be None.
    """
    return model
